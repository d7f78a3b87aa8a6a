"""The gradient of what a step computes from sharded weights, such as a penalty over ``parameters()``.

Backward stops where a sharded tensor was gathered. Once FSDP is done, the gradients that arrived there are averaged
over the ranks, as all gradients are, and taken on to the shards. So their collectives never come between FSDP's, and a
rank whose loss has no use for such a term does not leave the others waiting.
"""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_safety.compat.torch.graph import leaves
from lightning_safety.compat.torch.sharding import fsdp
from lightning_safety.compat.torch.sharding.dtensor import as_gradient, laid_out_like, local
from lightning_safety.compat.torch.sharding.gradients import gradients_of, is_scalar
from lightning_safety.compat.torch.whole_tensors.in_step import computing_with_shards, is_arithmetic_on_weights
from lightning_safety.distributed.mesh import Mesh

_DIFFERENT_OPERANDS = (
    "The loss combines a sharded weight, element by element, with a plain tensor that differs between the ranks. Each "
    "rank would use its own for a part of the weight. Take copies of weights in on_fit_start, when all ranks have rank "
    "0's. If the tensor comes from the batch, combine it with weight.full_tensor()."
)
_ROUNDED = (
    "A step combines sharded weights with those of a block that has already run, as the update of a moving average "
    "does. With reshard_after_forward=False, that block shows copies that are rounded to {} until backward. Do this "
    "before the step's first forward or in on_train_batch_end, or leave reshard_after_forward on."
)
_STRAY = (
    "A term that a step computed from sharded weights was differentiated after that step. Compute it in the step "
    "whose loss it is part of."
)


@dataclass(eq=False)
class _Gathered:
    sharded: DTensor
    weights: list[Tensor]
    is_awaited: bool = False
    gradient: Tensor | None = None

    def let_go(self) -> None:
        """A loss may be kept for long. Were its graph to hold the weights, ``module.to`` could not swap them."""
        del self.sharded, self.weights


class _Stop(torch.autograd.Function):
    """The weights are its inputs, so that the graph shows what is trained, but they get nothing from it."""

    @staticmethod
    def forward(ctx: Any, gathered: _Gathered, whole: Tensor, *_: Tensor) -> Tensor:
        ctx.gathered = gathered
        return whole.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        if not ctx.gathered.is_awaited:
            raise RuntimeError(_STRAY)
        ctx.gathered.gradient = gradient
        return (None,) * len(ctx.needs_input_grad)


def is_penalty(start: Any) -> bool:
    """Whether a node of autograd's graph has its gradient from the weights alone, and not by way of the batch.

    A step may also see gathered copies: as ``head.weight``, or those of a block that keeps them after its forward. The
    model's outputs come from the same copies, so there it takes the operators on the way to tell the two apart.
    """
    pending, seen = [start], {None}
    has_shards = has_copies = may_have_data = False
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        if hasattr(node, "gathered"):
            has_shards = True
        elif hasattr(node, "variable") and node.variable.ndim:
            has_copies = True
            may_have_data |= not isinstance(node.variable, nn.Parameter)
        else:
            may_have_data |= not (is_scalar(node) or is_arithmetic_on_weights(node))
            pending += (earlier for earlier, _ in node.next_functions)
        if has_copies and may_have_data:
            return False
    # A scalar parameter is not sharded, so its own term has no gathering in it.
    return has_shards or has_copies or all(map(is_scalar, seen - {None}))


class Penalties:
    def __init__(self, mesh: Mesh, blocks: Collection[nn.Module]) -> None:
        self._mesh, self._blocks = mesh, blocks
        self._gathered: list[_Gathered] = []
        self._operands: list[Tensor] | None = None  # their sums

    @contextmanager
    def during_step(self, backward_follows: bool, audits: bool) -> Iterator[None]:
        before, self._operands = len(self._gathered), [] if audits else None
        with computing_with_shards(self):
            yield
        if not backward_follows:
            self._forget(before)

    def _forget(self, first: int = 0) -> None:
        while len(self._gathered) > first:
            self._gathered.pop().let_go()

    def connect(self, sharded: DTensor, whole: Tensor) -> Tensor:
        gathered = _Gathered(sharded, [sharded] if sharded.is_leaf else list(leaves([sharded])))
        self._gathered.append(gathered)
        return _Stop.apply(gathered, whole, *gathered.weights)

    def expect_equal(self, operand: Tensor) -> None:
        if self._operands is not None:
            self._operands.append(operand.detach().sum(dtype=torch.float64).to(self._mesh.device))

    def expect_unrounded(self, operand: Tensor) -> None:
        """It is known by its shape, since it may have been scaled or cast on its way here."""
        for block in filter(fsdp.is_gathered, self._blocks):
            for shard, copy in fsdp.copies(block).items():
                if copy.shape == operand.shape and copy.dtype != shard.dtype:
                    raise RuntimeError(_ROUNDED.format(copy.dtype))

    @contextmanager
    def during_backward(self, only_one: bool, inputs: Collection[Tensor] = ()) -> Iterator[None]:
        """Where ``inputs`` are given, no other weight gets a gradient."""
        everything = self._gathered
        for gathered in everything:
            gathered.is_awaited, gathered.gradient = True, None
        with computing_with_shards(None):
            yield
            if everything:
                reached = self._mesh.hosts.any([gathered.gradient is not None for gathered in everything])
                self._compare_operands()
                for gathered, is_reached in zip(everything, reached, strict=True):
                    if is_reached:
                        self._go_on(gathered, set(inputs))
                    gathered.is_awaited, gathered.gradient = False, None
        if only_one:
            self._forget()

    def _go_on(self, gathered: _Gathered, inputs: set[Tensor]) -> None:
        sharded, ranks = gathered.sharded, self._mesh.topology.world_size
        mean = torch.zeros(sharded.shape, dtype=sharded.dtype, device=self._mesh.device)
        if gathered.gradient is not None:
            mean.add_(gathered.gradient.detach(), alpha=1 / ranks)
        dist.all_reduce(mean)
        if not (weights := [w for w in gathered.weights if w.requires_grad and (not inputs or w in inputs)]):
            return
        gradients = gradients_of(sharded, weights, as_gradient(mean, sharded))
        for weight, gradient in zip(weights, gradients, strict=True):
            if gradient is not None:
                if weight.grad is None:
                    weight.grad = torch.zeros_like(weight)
                local(weight.grad).add_(local(laid_out_like(gradient, weight)))

    def _compare_operands(self) -> None:
        if self._operands is not None:
            mine = float(sum(self._operands))
            totals = [total for (total,) in self._mesh.hosts.exchange([mine])]
            if not all(math.isclose(total, totals[0], abs_tol=1e-6) or math.isnan(total) for total in totals):
                raise ValueError(_DIFFERENT_OPERANDS)
