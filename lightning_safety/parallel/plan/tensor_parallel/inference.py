"""Tensor-parallel styles from a block's structure, for whatever the model's own plan leaves out.

Split features cost least, but pass only through code that treats heads, or features, one by one. Where that is in
doubt the projections *rejoin*, which is exact around any code.
"""

from collections.abc import Iterator

from torch import nn

from lightning_safety.compat.transformers.attention import uses_attention_interface
from lightning_safety.parallel.plan import traits
from lightning_safety.parallel.plan.anatomy import is_attention, is_experts, mentions
from lightning_safety.parallel.plan.linear import base_layer, features, obstacle
from lightning_safety.parallel.plan.tensor_parallel.styles import (
    COLWISE,
    EXPERTS,
    GATHER_OUTPUT,
    ROWWISE,
    SPLIT_INPUT,
    Style,
    Styles,
    width,
)


def complete_styles(block: nn.Module, own: Styles, hidden: int, size: int) -> Styles:
    """The block's styles, given the model's ``own`` entries, the width between blocks and the number of ranks."""
    styles: Styles = {}
    for parent in _parents(block):
        if is_experts(parent) and width(parent, EXPERTS) % size == 0:
            styles[parent] = EXPERTS
        elif given := {child: own[child] for child in parent.children() if child in own}:
            styles |= _rejoined(given) if any(map(obstacle, given)) or _needs_all_features(parent, given) else given
        else:
            styles |= _infer(parent, hidden, size)
    return styles


def _parents(module: nn.Module) -> Iterator[nn.Module]:
    if base_layer(module) is module and features(module) is None:  # adapters are split with their layer
        yield module
        for name, child in module.named_children():
            if not traits.ROUTER.search(name):
                yield from _parents(child)


def _infer(parent: nn.Module, hidden: int, size: int) -> Styles:
    linears = {
        name: child
        for name, child in parent.named_children()
        # A weight that is used without calling its layer would miss the collectives.
        if not (obstacle(child) or traits.ROUTER.search(name) or mentions(parent, f"{name} weight(?! dtype| device)"))
    }
    styles = {
        child: ROWWISE if traits.CLOSING_PROJECTION.fullmatch(name) and width(child, COLWISE) == hidden else COLWISE
        for name, child in linears.items()
    }
    complete = len(linears) == sum(features(child) is not None for child in parent.children())
    paired = _is_plain_attention(parent, linears, size) if is_attention(parent) else _is_plain_mlp(styles, hidden)
    if not (complete and paired) or _needs_all_features(parent, styles):
        styles = _rejoined(styles)
    return {child: style for child, style in styles.items() if width(child, style) % size == 0}


def _is_plain_attention(attention: nn.Module, linears: dict[str, nn.Module], size: int) -> bool:
    """Separate queries, keys and values, in heads that the ranks can divide."""
    head_size = getattr(attention, "head_dim", None)
    return (
        uses_attention_interface(attention)
        and isinstance(head_size, int)
        and set(linears) - traits.ATTENTION_OUTPUT == traits.QUERY_KEY_VALUE
        and len(linears) == 4
        and all(width(linears[name], COLWISE) % (head_size * size) == 0 for name in traits.QUERY_KEY_VALUE)
    )


def _is_plain_mlp(styles: Styles, hidden: int) -> bool:
    """Out to one inner width, and back by one projection."""
    used, inner = list(styles.values()), {width(child, style) for child, style in styles.items()}
    outer = {width(child, Style(1 - style.dim)) for child, style in styles.items()}
    return used.count(ROWWISE) == 1 < len(used) and len(inner) == 1 and outer == {hidden}


def _needs_all_features(parent: nn.Module, styles: Styles) -> bool:
    """Whether it reshapes by the full number of heads, or has a weight that spans the split features."""
    own = list(parent.parameters(recurse=False))  # in attention these go by head, as sinks do
    if is_attention(parent) and (own or mentions(parent, traits.UNSPLIT_SIZES)):
        return True
    widths = {width(child, style) for child, style in styles.items() if style == COLWISE}
    others = (child for child in parent.children() if child not in styles and features(child) is None)
    spanning = [*own, *(p for child in others for p in child.parameters(recurse=False))]
    return any(parameter.numel() in widths for parameter in spanning)


def _rejoined(styles: Styles) -> Styles:
    return {module: (GATHER_OUTPUT, SPLIT_INPUT)[style.dim] for module, style in styles.items()}
