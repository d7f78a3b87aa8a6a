"""Giving each branch of a block as much of a split sequence as it needs.

Norms and unsplit MLPs treat each token by itself, and work on the rank's piece. Attention, and an MLP whose width is
split, need the pieces of all tensor-parallel peers. Whatever else mixes tokens gets the whole sequence.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from lightning_safety.compat.torch_hooks import after_forward, before_forward
from lightning_safety.parallel.anatomy import attention_modules, needs_whole_sequence
from lightning_safety.parallel.collectives import gather, piece
from lightning_safety.parallel.sequence import Cut
from lightning_safety.parallel.structure import Stack, has_forward
from lightning_safety.parallel.styles import COLWISE, ROWWISE, Plan
from lightning_safety.parallel.wrapping import Arguments, Signature

_CROSS_ATTENTION = re.compile("cross_?att|encoder_att")


def whole_branches(block: nn.Module) -> list[nn.Module]:
    """The branches that every rank runs on the whole sequence."""
    return [b for name, b in _branches(block) if needs_whole_sequence(b) or _CROSS_ATTENTION.search(name)]


def attention_on_pieces(block: nn.Module) -> set[nn.Module]:
    """The attention modules that see only their context-parallel rank's tokens."""
    return set(attention_modules(block)).difference(*map(attention_modules, whole_branches(block)))


def feed_branches(block: nn.Module, plan: Plan, stack: Stack, cut: Cut) -> set[nn.Module]:
    """Returns the row-wise projections that must leave each peer just its piece of their sum."""
    whole, scattering = whole_branches(block), set()
    for _, branch in _branches(block):
        if branch in whole:
            _change_input(branch, stack, lambda part: cut.join(part, stack.length or 0))
            _change_output(branch, stack, cut.piece)
            continue
        split = [module for module in branch.modules() if module in plan]
        if cut.tensor.size == 1 or not (split or attention_modules(branch)):
            continue
        styles = {plan[module] for module in split}
        closing = [module for module in split if plan[module].dim == 1 or plan[module].routed]
        # Where the sum is the branch's result, summing and cutting are one collective, at half the traffic.
        scatters = len(closing) == 1 and closing[0] in (branch, *branch.children()) and plan[closing[0]].dim == 1
        if styles != {ROWWISE}:  # which would be the second half of a pair, and get gathered tokens from the first
            _change_input(branch, stack, lambda part: gather(part, _tokens(part), cut.tensor), residuals=not scatters)
        if scatters:
            scattering.update(closing)
        elif styles != {COLWISE}:
            _change_output(branch, stack, lambda share: piece(share, _tokens(share), cut.tensor))
    return scattering


def _branches(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        yield from [(name, child)] if has_forward(child) else _branches(child)


def _tokens(hidden: Tensor) -> int:
    """The dimension of the tokens. Some blocks put the rows one after another."""
    return int(hidden.ndim > 2)


def _change_input(branch: nn.Module, stack: Stack, change: Callable[[Tensor], Tensor], residuals: bool = True) -> None:
    """Change the hidden states, as often as they are passed, and with ``residuals`` what the branch adds to them."""
    signature = Signature(branch)

    def hook(_: nn.Module, args: Any, kwargs: Any) -> Arguments | None:
        if stack.length is None:
            return None
        hidden = signature.first(args, kwargs)
        changed = change(hidden)

        def convert(name: str, value: Any) -> Any:
            if "residual" in name and _alike(value, hidden):
                return change(value) if residuals else value
            return changed if value is hidden else value

        return signature.map(convert, args, kwargs)

    before_forward(branch, hook)


def _change_output(branch: nn.Module, stack: Stack, change: Callable[[Tensor], Tensor]) -> None:
    """Change the hidden states, and a residual that is returned beside them."""
    signature = Signature(branch)

    def hook(_: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        if stack.length is None:
            return output
        hidden = signature.first(args, kwargs)

        def convert(value: Tensor) -> Tensor:
            flattened = value.ndim < hidden.ndim
            return change(value.unflatten(0, hidden.shape[:2])).flatten(0, 1) if flattened else change(value)

        if isinstance(output, Tensor):
            return convert(output)
        return type(output)(convert(value) if _alike(value, output[0]) else value for value in output)

    after_forward(branch, hook)


def _alike(value: Any, hidden: Tensor) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.shape == hidden.shape
