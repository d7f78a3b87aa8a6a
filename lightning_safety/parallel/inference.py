"""A tensor-parallel plan from a block's structure, for whatever the model's own plan leaves out.

Split features cost least, but pass only through code that treats heads, or features, one by one. Where that is in
doubt the projections *rejoin*, which is exact around any code.
"""

import re
from collections.abc import Iterator

from torch import nn

from lightning_safety.compat.transformers_attention import uses_attention_interface
from lightning_safety.parallel.anatomy import features, is_attention, is_experts, mentions, unadapted
from lightning_safety.parallel.styles import (
    COLWISE,
    EXPERTS,
    GATHER_OUTPUT,
    ROWWISE,
    SPLIT_INPUT,
    Plan,
    Style,
    obstacle,
    width,
)

_CLOSING = re.compile(r"(o|out|output|c|down|dense|proj|w2|wo|fc2|fc_out|dense_4h_to_h)(_proj|_lin)?")
_ROUTERS = re.compile(r"(gate|router)$")
_WHOLE_SIZES = r"(num|n)_(\w+_)?heads?|embed_dim|hidden_size|all_head_size|split_size|inner_dim"


def complete_plan(block: nn.Module, own: Plan, hidden: int, size: int) -> Plan:
    """The block's plan, given the model's ``own`` entries, the width between blocks and the number of peers."""
    plan: Plan = {}
    for parent in _parents(block):
        if is_experts(parent) and width(parent, EXPERTS) % size == 0:
            plan[parent] = EXPERTS
        elif given := {child: own[child] for child in parent.children() if child in own}:
            plan |= _rejoined(given) if any(map(obstacle, given)) or _needs_all_features(parent, given) else given
        else:
            plan |= _infer(parent, hidden, size)
    return plan


def _parents(module: nn.Module) -> Iterator[nn.Module]:
    if unadapted(module) is module and features(module) is None:  # adapters are split with their layer
        yield module
        for name, child in module.named_children():
            if not _ROUTERS.search(name):
                yield from _parents(child)


def _infer(parent: nn.Module, hidden: int, size: int) -> Plan:
    linears = {
        name: child
        for name, child in parent.named_children()
        # A weight that is used without calling its layer would miss the collectives.
        if not (obstacle(child) or _ROUTERS.search(name) or mentions(parent, f"{name} weight(?! dtype| device)"))
    }
    plan = {
        child: ROWWISE if _CLOSING.fullmatch(name) and width(child, COLWISE) == hidden else COLWISE
        for name, child in linears.items()
    }
    complete = len(linears) == sum(features(child) is not None for child in parent.children())
    paired = _is_plain_attention(parent, linears, size) if is_attention(parent) else _is_plain_mlp(plan, hidden)
    if not (complete and paired) or _needs_all_features(parent, plan):
        plan = _rejoined(plan)
    return {child: style for child, style in plan.items() if width(child, style) % size == 0}


def _is_plain_attention(attention: nn.Module, linears: dict[str, nn.Module], size: int) -> bool:
    """Separate queries, keys and values, in heads that the peers can divide."""
    head_size = getattr(attention, "head_dim", None)
    return (
        uses_attention_interface(attention)
        and isinstance(head_size, int)
        and set(linears) - {"o_proj", "out_proj", "dense"} == {"q_proj", "k_proj", "v_proj"}
        and len(linears) == 4
        and all(width(linears[f"{name}_proj"], COLWISE) % (head_size * size) == 0 for name in "qkv")
    )


def _is_plain_mlp(plan: Plan, hidden: int) -> bool:
    """Out to one inner width, and back by one projection."""
    styles, inner = list(plan.values()), {width(child, style) for child, style in plan.items()}
    outer = {width(child, Style(1 - style.dim)) for child, style in plan.items()}
    return styles.count(ROWWISE) == 1 < len(styles) and len(inner) == 1 and outer == {hidden}


def _needs_all_features(parent: nn.Module, plan: Plan) -> bool:
    """Whether it reshapes by the full number of heads, or has a weight that spans the split features."""
    own = list(parent.parameters(recurse=False))  # in attention these go by head, as sinks do
    if is_attention(parent) and (own or mentions(parent, _WHOLE_SIZES)):
        return True
    widths = {width(child, style) for child, style in plan.items() if style == COLWISE}
    others = (child for child in parent.children() if child not in plan and features(child) is None)
    spanning = [*own, *(p for child in others for p in child.parameters(recurse=False))]
    return any(parameter.numel() in widths for parameter in spanning)


def _rejoined(plan: Plan) -> Plan:
    return {module: (GATHER_OUTPUT, SPLIT_INPUT)[style.dim] for module, style in plan.items()}
