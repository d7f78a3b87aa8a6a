"""Keeping FSDP's collectives in step when ranks run different parts of the module.

One rank has images and another has none; one has finished generating and another has not. Before a stack of blocks
runs, the ranks say which one they need. Those that need another, or none, *sit in*: they gather and free its weights
with the rest, and later add zeros to its gradients. Autograd runs backward in the reverse order of forward, so that
stays in step too.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_safety.compat import torch_fsdp
from lightning_safety.compat.torch_autograd import in_backward
from lightning_safety.control.channel import name_ranks
from lightning_safety.control.mesh import Mesh
from lightning_safety.control.roll_call import Place, RanksOutOfStep, Report, roll_call
from lightning_safety.parallel.structure import Stack

_DONE = 2**40  # above every wish for a block; a payload is added to it
_IN_SIDE_BACKWARD = 2**50  # above that; the block that it has reached is added
# FSDP reduces a block's gradients at once if its inputs need gradients too, and otherwise at the end of backward.
_NO_GRADIENTS, _WEIGHT_GRADIENTS, _INPUT_GRADIENTS = _MODES = range(3)


class Turns:
    def __init__(self, stacks: Sequence[Stack], mesh: Mesh) -> None:
        self._mesh = mesh
        self._blocks: list[nn.Module] = []
        self._ends: list[int] = []  # for each block, where the run that it is part of ends
        for stack in stacks:
            start, count = len(self._blocks), len(stack.blocks)
            self._blocks += stack.blocks.values()
            self._ends += [start + (count if stack.runs_as_one else index + 1) for index in range(count)]
        self._places = {block: index for index, block in enumerate(self._blocks)}
        self._granted: int | None = None
        self._stand_ins: list[Tensor] = []
        self._results: list[Tensor] = []
        if mesh.topology.data_size > 1:
            for block in self._blocks:
                block.register_forward_pre_hook(self._wait_for_turn, prepend=True, with_kwargs=True)
                block.register_forward_hook(self._note_result)

    def finish(self, payload: int = 0) -> list[int]:
        """Sit in until every rank is done. Returns what each of them passed."""
        return [wish - _DONE for wish in self._sit_in_until(_DONE + payload)]

    def differentiate(self, block: nn.Module) -> None:
        """A backward that is not the step's own has reached a block. No rank can sit in for that."""
        self._sit_in_until(_IN_SIDE_BACKWARD + self._places[block])

    def forget_results(self) -> None:
        """A backward has freed their graph."""
        self._results = []

    def loose_ends(self, with_results: bool) -> list[Tensor]:
        """What backward must reach even if this rank's loss does not depend on it, because another rank's may."""
        ends = self._stand_ins + self._results * with_results
        self._stand_ins, self._results, self._granted = [], [], None
        return ends

    def _wait_for_turn(self, block: nn.Module, args: Any, kwargs: Any) -> None:
        if in_backward():
            return
        index = self._places[block]
        if index != self._granted:
            needy = _needing_gradients([*args, *kwargs.values()])
            mode = _NO_GRADIENTS if not torch.is_grad_enabled() else _INPUT_GRADIENTS if needy else _WEIGHT_GRADIENTS
            self._sit_in_until(index * len(_MODES) + mode)
        self._granted = index + 1 if index + 1 < self._ends[index] else None

    def _note_result(self, _: nn.Module, __: Any, output: Any) -> None:
        if self._granted is None and not in_backward():
            self._results += _needing_gradients([output])

    def _sit_in_until(self, wish: int) -> list[int]:
        while True:
            wishes = [report.wish for report in roll_call(self._mesh, Report(Place.FORWARD, wish=wish))]
            if (first := min(wishes)) != max(wishes) >= _IN_SIDE_BACKWARD:
                ranks = [rank for rank, other in enumerate(wishes) if other == max(wishes)]
                raise RanksOutOfStep(
                    f"The ranks are out of step: only {name_ranks(ranks)} took torch.autograd.grad through this part "
                    "of the model. The weights are sharded, so every rank must take it, through the same blocks."
                )
            if first == wish or first >= _DONE:
                return wishes
            self._sit_in(*divmod(first, len(_MODES)))

    def _sit_in(self, index: int, mode: int) -> None:
        token = torch.zeros((), device=self._mesh.device, requires_grad=mode == _INPUT_GRADIENTS)
        with torch.set_grad_enabled(mode != _NO_GRADIENTS):
            for block in self._blocks[index : self._ends[index]]:
                (token,) = torch_fsdp.enter(block, token)
                trained = any(parameter.requires_grad for parameter in block.parameters())
                token = torch_fsdp.leave(block, token + torch.zeros_like(token, requires_grad=trained))
        self._stand_ins += _needing_gradients([token])


class Tie(torch.autograd.Function):
    """The loss as it is, but backward also visits the other tensors: with no gradient, so with no arithmetic."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, *others: Tensor) -> Tensor:
        ctx.others = len(others)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient, *[None] * ctx.others


def _needing_gradients(values: Any) -> list[Tensor]:
    if isinstance(values, Tensor):
        return [values] if values.requires_grad else []
    items = values.values() if isinstance(values, dict) else values if isinstance(values, tuple | list) else ()
    return [tensor for item in items for tensor in _needing_gradients(item)]
