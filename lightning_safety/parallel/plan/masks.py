"""Whether documents can be kept apart in a model, and whether that takes a mask of tokens x tokens."""

import ast
import inspect
import textwrap
from collections.abc import Iterator, Sequence
from functools import cache
from operator import attrgetter
from typing import Any

from torch import nn

from lightning_safety.compat.transformers.attention import uses_attention_interface
from lightning_safety.compat.transformers.config import attention_of
from lightning_safety.compat.transformers.masks import IMPLEMENTATIONS, can_defer_masks
from lightning_safety.compat.transformers.models import setting
from lightning_safety.parallel.plan import traits
from lightning_safety.parallel.plan.anatomy import attention_modules, mentions
from lightning_safety.parallel.plan.structure import Stack, find_stacks


def text_stacks(module: nn.Module, model: Any) -> list[Stack]:
    """The model's own layers that work on text, whichever blocks are sharded."""
    stacks = [stack for stack in find_stacks(module) if stack.model is model]
    return [stack for stack in stacks if "input_ids" in inspect.signature(stack.base.forward).parameters]


def carried_state(stacks: Sequence[Stack]) -> str | None:
    for part in (part for stack in stacks for layer in stack.blocks.values() for part in layer.modules()):
        if isinstance(part, nn.Conv1d | nn.RNNBase) or traits.MASKLESS_MIXERS.search(type(part).__name__):
            return f"its {type(part).__name__} carries state from token to token"
    return None


def why_mask_is_needed(model: Any, stacks: Sequence[Stack]) -> str | None:
    """None if attention can go document by document, with no mask."""
    if len(stacks) != 1 or getattr(model.config, "is_encoder_decoder", False):
        return (
            "it has more than one stack of layers for text, as encoder-decoder models do"
            if stacks
            else "it has no layers that work on text"
        )
    config = stacks[0].base.config
    if obstacle := carried_state(stacks):
        return obstacle
    if not can_defer_masks():
        return "it builds its masks itself, as all models do before transformers 4.53"
    if (attention := attention_of(config)) not in IMPLEMENTATIONS:
        return f"it uses {attention}, and not attn_implementation='sdpa', which has a variable-length flash kernel too"
    if setting(config, "attention_chunk_size") or getattr(config, "add_cross_attention", False):
        return "its attention goes by chunks of a row, or to another sequence"
    for layer in stacks[0].blocks.values():
        names = [name for name in _parameters(layer) if name in traits.MASKS]
        if user := next(filter(None, (_user_of(layer, name) for name in names)), None if names else layer):
            return f"its {type(user).__name__} does not leave the mask to one of transformers' attention functions"
        # Llama 4's temperature changes only after thousands of tokens, where no proof on short rows would see it.
        for part in attention_modules(layer):
            if getattr(part, "is_causal", False) and mentions(part, "arange"):
                return f"its {type(part).__name__} counts tokens from the start of a row"
    return None


def _user_of(module: nn.Module, mask: str) -> nn.Module | None:
    """The module that does more with this argument than to pass it on, down to an attention function."""
    if (tree := _code(type(module).forward)) is None:
        return module
    nodes = list(_reachable(tree, module))
    uses = {node for node in nodes if isinstance(node, ast.Name) and node.id == mask and isinstance(node.ctx, ast.Load)}
    uses -= {
        node.left for node in nodes if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Is | ast.IsNot)
    }
    for choice in (node for node in nodes if isinstance(node, ast.Assign) and isinstance(node.value, ast.IfExp)):
        if ast.unparse(choice.targets[0]) == mask:  # between this mask and that of cross-attention, as in BERT
            uses -= {choice.value.body, choice.value.orelse}  # type: ignore[attr-defined]
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        passed = {
            place: value
            for place, value in [*enumerate(call.args), *((k.arg, k.value) for k in call.keywords)]
            if value in uses
        }
        if not passed:
            continue
        if ast.unparse(call.func) == traits.ATTENTION_FUNCTION and uses_attention_interface(module):
            uses -= {value for place, value in passed.items() if place in (4, "attention_mask")}
        elif (callee := _attribute(call.func, module)) is None:  # a branch for another config, such as cross-attention
            uses -= set(passed.values())
        elif isinstance(callee, nn.Module):
            names = _parameters(callee)
            for place, value in passed.items():
                name = names[place] if isinstance(place, int) and place < len(names) else place
                if user := _user_of(callee, name) if name in names else callee:
                    return user
                uses.discard(value)
    return module if uses else None


def _reachable(node: ast.AST, module: nn.Module) -> Iterator[ast.AST]:
    """Without the branches that a switch of the module turns off, as GPT-2's ``reorder_and_upcast_attn`` does."""
    yield node
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.If):
        is_and = isinstance(node.test, ast.BoolOp) and isinstance(node.test.op, ast.And)
        if any(_attribute(test, module) is False for test in (node.test.values if is_and else [node.test])):  # type: ignore[attr-defined]
            children = [node.test, *node.orelse]
    for child in children:
        yield from _reachable(child, module)


def _attribute(node: ast.AST, module: nn.Module) -> Any:
    """The value of ``self.a.b``: None if the module has none, and the node itself if it is any other expression."""
    owner, _, path = ast.unparse(node).partition(".")
    if owner != "self" or not path.replace(".", "").isidentifier():
        return node
    try:
        return attrgetter(path)(module)
    except AttributeError:
        return None


def _parameters(module: nn.Module) -> list[str]:
    parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
    return [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]


@cache
def _code(forward: Any) -> ast.AST | None:
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(forward)))
    except (OSError, TypeError, SyntaxError):  # as for a class that was typed at a prompt
        return None
