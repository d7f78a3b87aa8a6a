"""What FSDP alone would get wrong about gradients: their hooks, unused weights, and parameters that it does not shard.

FSDP's backward goes around the shards, so autograd never calls their hooks. We call them after the reduction, with what
one process would show them: this backward's whole gradient, over all ranks, as a plain tensor. That costs one
all-gather for each hooked parameter.
"""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_safety.compat.torch.autograd import gradient_hooks
from lightning_safety.compat.torch.sharding import fsdp
from lightning_safety.compat.torch.sharding.dtensor import full, spread_like
from lightning_safety.distributed.mesh import Mesh
from lightning_safety.distributed.steady_state import Routine
from lightning_safety.distributed.sync_check import Message, Phase, Replies, expected_check, routine_check


def is_hooked(parameter: nn.Parameter) -> bool:
    """FSDP calls the hooks that follow accumulation by itself, but for parameters that every rank keeps whole."""
    on_gradient, on_parameter = gradient_hooks(parameter)
    return bool(on_gradient or (on_parameter and not isinstance(parameter, DTensor)))


def hooked_anywhere(parameters: Sequence[nn.Parameter], mesh: Mesh) -> list[nn.Parameter]:
    """Those with a hook on any rank, since loggers watch on rank 0 alone. A collective call."""
    mine = list(map(is_hooked, parameters))
    return list(compress(parameters, _on_any_rank(mine, expected_check(mesh, _about(mine)), mesh)))


def _about(flags: list[bool]) -> Message:
    return Message(Phase.BACKWARD, settings=zlib.crc32(bytes(flags)))


def _on_any_rank(flags: list[bool], replies: Replies, mesh: Mesh) -> list[bool]:
    return mesh.hosts.any(flags) if replies.differ("settings") else flags


@contextmanager
def gradients_set_aside(parameters: Sequence[nn.Parameter]) -> Iterator[list[Tensor | None]]:
    """Within the block these parameters have no hooks and no gradients. The list is filled with those that they get."""
    hooks = [(kept, dict(kept)) for parameter in parameters for kept in gradient_hooks(parameter) if kept]
    earlier, new = [parameter.grad for parameter in parameters], list[Tensor | None]()
    for kept, _ in hooks:
        kept.clear()
    for parameter in parameters:
        parameter.grad = None
    try:
        yield new
    finally:
        for kept, contents in hooks:
            kept.update(contents)
        for parameter, gradient in zip(parameters, earlier, strict=True):
            new.append(parameter.grad)
            parameter.grad = gradient


@contextmanager
def hooks_called(parameters: Sequence[nn.Parameter]) -> Iterator[None]:
    """Goes around a backward. All ranks pass the same parameters."""
    with gradients_set_aside(parameters) as gradients:
        yield
    for parameter, gradient in zip(parameters, gradients, strict=True):
        if gradient is not None:
            _accumulate(parameter, gradient)


@torch.no_grad()
def _accumulate(parameter: nn.Parameter, gradient: Any) -> None:
    on_gradient, on_parameter = (list((hooks or {}).values()) for hooks in gradient_hooks(parameter))
    whole = full(gradient)
    for hook in on_gradient:
        whole = whole if (changed := hook(whole)) is None else changed
    gradient = spread_like(whole, gradient) if isinstance(gradient, DTensor) else whole
    parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)
    for hook in on_parameter:
        hook(parameter)


class Usage:
    """A weight that some ranks used counts as zero on the others. One that none used has no gradient, so no decay."""

    def __init__(self, units: Sequence[nn.Module], mesh: Mesh) -> None:
        self._mesh = mesh
        self._used: set[nn.Parameter] = set()
        if mesh.topology.world_size > 1:
            for unit in units:
                fsdp.reduce_missing_gradients(unit, self._used.add)

    @contextmanager
    def during_backward(self, parameters: Sequence[nn.Parameter]) -> Iterator[None]:
        had_gradient = [parameter.grad is not None for parameter in parameters]
        self._used.clear()
        yield
        if self._mesh.topology.world_size == 1:
            return
        mine = [p in self._used if isinstance(p, DTensor) else p.grad is not None for p in parameters]
        trained = [parameter.requires_grad for parameter in parameters]
        replies = routine_check(self._mesh, Routine.USAGE, _about(mine), has_news=mine != trained)
        # A rank that has gone on without a word has used them all.
        anywhere = trained if replies is None else _on_any_rank(mine, replies, self._mesh)
        for parameter, had, used in zip(parameters, had_gradient, anywhere, strict=True):
            if not used and not had:
                parameter.grad = None
            elif used and not isinstance(parameter, DTensor):
                # What earlier micro-batches left is already equal on all ranks, and survives the mean.
                gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                dist.all_reduce(gradient)
                parameter.grad = gradient / self._mesh.topology.world_size
