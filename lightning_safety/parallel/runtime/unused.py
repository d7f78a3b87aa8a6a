"""The gradients that FSDP alone would get wrong: of weights that ranks did not use, and of single numbers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from lightning_safety.compat.torch import fsdp
from lightning_safety.distributed.mesh import Mesh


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
        for parameter, had, used in zip(parameters, had_gradient, self._mesh.hosts.any(mine), strict=True):
            if not used and not had:
                parameter.grad = None
            elif used and not isinstance(parameter, DTensor):
                # What earlier micro-batches left is already equal on all ranks, and survives the mean.
                gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                dist.all_reduce(gradient)
                parameter.grad = gradient / self._mesh.topology.world_size
