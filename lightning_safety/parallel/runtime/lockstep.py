"""Keeping FSDP's collectives in step when ranks run different parts of the module.

One rank has images and another has none; one has finished generating and another has not. Before a stack of blocks
runs, the ranks say which one they need. Those that need another, or none, run a *dummy forward*: they gather and free
its weights with the rest, and later add zeros to its gradients. Autograd runs backward in the reverse order of forward,
so that stays in step too.

In the steady state the ranks do not ask, but follow the order of the last step. One that needs less of it runs dummy
forwards for the rest. One that needs anything else runs them to the order's end, where the others wait, and asks there.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_safety.compat.torch.autograd import in_backward
from lightning_safety.compat.torch.sharding import fsdp
from lightning_safety.diagnosis.ranks import name_ranks
from lightning_safety.distributed.mesh import Mesh
from lightning_safety.distributed.steady_state import Routine
from lightning_safety.distributed.sync_check import Message, Phase, RanksOutOfStep, Replies, checksum, expected_check
from lightning_safety.parallel.plan.structure import Stack

_DONE = 2**40  # above every request for a block
_IN_SIDE_BACKWARD = 2**50  # above that; the block that it has reached is added
# FSDP reduces a block's gradients at once if its inputs need gradients too, and otherwise at the end of backward.
_NO_GRADIENTS, _WEIGHT_GRADIENTS, _INPUT_GRADIENTS = _MODES = range(3)
WAITING = Message(Phase.FORWARD)


class Lockstep:
    def __init__(self, stacks: Sequence[Stack], mesh: Mesh) -> None:
        self._mesh = mesh
        self._blocks: list[nn.Module] = []
        self._ends: list[int] = []  # for each block, where the run that it is part of ends
        for stack in stacks:
            start, count = len(self._blocks), len(stack.blocks)
            self._blocks += stack.blocks.values()
            self._ends += [start + (count if stack.runs_as_one else index + 1) for index in range(count)]
        self._indices = {block: index for index, block in enumerate(self._blocks)}
        self._granted: int | None = None
        self._dummies: list[Tensor] = []
        self._results: list[Tensor] = []
        self.services: dict[nn.Module, Callable[[Tensor, Tensor], Tensor]] = {}  # what else a block's dummy must do
        self.is_needed = mesh.topology.data_size > 1
        # The requests that were granted from a step's start until the ranks first met for anything else.
        self._order: list[int] = []
        self._last_order: list[int] = []
        self._expected: deque[int] = deque()
        self._is_recording = self._ran_dummy = False

    def begin(self) -> None:
        """A step begins."""
        self._last_order, self._order = self._order, []
        self._expected = deque(() if Routine.STACKS in self._mesh.steady.due else self._last_order)
        self._is_recording, self._ran_dummy = True, False

    def leave_order(self) -> None:
        """Serve what is left of the expected order. From here to the step's end, this rank asks for each stack."""
        self._serve_until(None)
        self._is_recording = False

    def finish(self, message: Message = WAITING, when: str = "") -> Replies:
        """Run dummy forwards until every rank is done. Returns what they have said with that."""
        replies = self._wait_for(_DONE, message, when)
        self._is_recording = False
        self._mesh.steady.follow(replies.due | Routine.STACKS if replies.differ("order") else replies.due)
        return replies

    def differentiate(self, block: nn.Module) -> None:
        """A backward that is not the step's own has reached a block. No dummy forward can stand in for that."""
        self._wait_for(_IN_SIDE_BACKWARD + self._indices[block])

    def forget_results(self) -> None:
        """A backward has freed their graph."""
        self._results = []

    def loose_ends(self, with_results: bool) -> list[Tensor]:
        """What backward must reach even if this rank's loss does not depend on it, because another rank's may."""
        ends = self._dummies + self._results * with_results
        self._dummies, self._results, self._granted = [], [], None
        return ends

    def before_block(self, block: nn.Module, args: Any, kwargs: Any) -> None:
        if in_backward():
            return
        index = self._indices[block]
        if index != self._granted:
            needy = _needing_gradients([*args, *kwargs.values()])
            mode = _NO_GRADIENTS if not torch.is_grad_enabled() else _INPUT_GRADIENTS if needy else _WEIGHT_GRADIENTS
            if not self._serve_until(request := index * len(_MODES) + mode):
                self._wait_for(request)
            self._order += [request] * self._is_recording
        self._granted = index + 1 if index + 1 < self._ends[index] else None

    def after_block(self, _: nn.Module, __: Any, output: Any) -> None:
        if self._granted is None and not in_backward():
            self._results += _needing_gradients([output])

    def _serve_until(self, request: int | None) -> bool:
        """Go through the expected order. Returns whether the request has come up in it."""
        while self._expected:
            if (expected := self._expected.popleft()) == request:
                return True
            self._serve(expected)
        return False

    def _wait_for(self, request: int, message: Message = WAITING, when: str = "") -> Replies:
        self._serve_until(None)
        while True:
            is_regular = not self._ran_dummy and self._order == self._last_order
            due = message.due if is_regular else message.due | Routine.STACKS
            own = message._replace(payload=request, order=checksum(str(self._order)), due=due)
            replies = expected_check(self._mesh, own, when)
            if (first := replies.lowest.payload) != (last := replies.highest.payload) >= _IN_SIDE_BACKWARD:
                ranks = [rank for rank, other in enumerate(replies.by_rank("payload")) if other == last]
                raise RanksOutOfStep(
                    f"The ranks are out of step: only {name_ranks(ranks)} took torch.autograd.grad through this part "
                    "of the model. The weights are sharded, so every rank must take it, through the same blocks."
                )
            if first == request or first >= _DONE:
                return replies
            self._serve(first)

    def _serve(self, request: int) -> None:
        self._ran_dummy = True
        self._order += [request] * self._is_recording
        self._dummy_forward(*divmod(request, len(_MODES)))

    def _dummy_forward(self, index: int, mode: int) -> None:
        # In the mode of the ranks that asked for it, whatever this one is in the middle of.
        with torch.inference_mode(False), torch.set_grad_enabled(mode != _NO_GRADIENTS):
            token = torch.zeros((), device=self._mesh.device, requires_grad=mode == _INPUT_GRADIENTS)
            for block in self._blocks[index : self._ends[index]]:
                (token,) = fsdp.enter(block, token)
                trained = any(parameter.requires_grad for parameter in block.parameters())
                inside = self.services.get(block, torch.add)
                token = fsdp.leave(block, inside(token, torch.zeros_like(token, requires_grad=trained)))
        self._dummies += _needing_gradients([token])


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
