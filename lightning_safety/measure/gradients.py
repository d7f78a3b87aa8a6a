"""Gradient norms that are right however the parameters are spread over the ranks."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from functools import cache

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate

from lightning_safety.compat.torch.sharding.gradients import norms, unwrapped_name


@dataclass(frozen=True)
class GradientNorms:
    """The squared 2-norm of each named parameter's whole gradient: the same on every rank, and still on the device."""

    names: list[str]
    squares: Tensor

    @property
    def total(self) -> Tensor:
        return self.squares.sum().sqrt()

    def of(self, names: Container[str]) -> "GradientNorms":
        """The norms of only these parameters."""
        rows = [row for row, name in enumerate(self.names) if name in names]
        if len(rows) == len(self.names):
            return self
        return GradientNorms([self.names[row] for row in rows], self.squares[rows])

    def send_to_host(self) -> Callable[[], "GradientNorms"]:
        """Start a copy. The function that is returned waits for it, but not for what the device was given later."""
        if not self.squares.is_cuda:
            return lambda: self
        copy = self.squares.to("cpu", non_blocking=True)
        done = torch.cuda.current_stream(self.squares.device).record_event()

        def receive() -> GradientNorms:
            done.synchronize()
            return GradientNorms(self.names, copy)

        return receive

    def squares_by_block(self) -> dict[str, float]:
        """The same, summed over each block and in the order of the names. This waits for the device."""
        blocks: dict[str, float] = defaultdict(float)
        for name, square in zip(self.names, self.squares.tolist(), strict=True):
            blocks[block_of(name)] += square
        return dict(blocks)


@cache
def block_of(parameter_name: str) -> str:
    """The first numbered module that a parameter lies in, such as ``model.layers.3``, or else its own module."""
    name = unwrapped_name(parameter_name)
    numbered = re.match(r"(.*?\b\d+)\.", name)
    return numbered[1] if numbered else name.rpartition(".")[0] or name


@torch.no_grad()
def gradient_norms(
    parameters: Mapping[str, Tensor], device: torch.device, shard_counts: Mapping[Tensor, int] | None = None
) -> GradientNorms:
    """Measure with one all-reduce on ``device``. A parameter without a gradient counts as zero.

    Every rank passes the same names. A plain tensor is taken to be the same on all ranks, unless ``shard_counts`` says
    that it is one of so many pieces.
    """
    world_size = dist.get_world_size() if dist.is_initialized() else 1
    alike: dict[tuple[torch.device, torch.dtype], list[tuple[int, Tensor, float]]] = defaultdict(list)
    count_pieces = cache(_count_pieces)  # many gradients share a few layouts
    for index, parameter in enumerate(parameters.values()):
        if parameter.grad is None:
            continue
        values, pieces = _own_values(parameter.grad, count_pieces)
        if shard_counts:
            pieces = shard_counts.get(parameter, pieces)
        if values.numel():
            # Each element is held by world_size / pieces ranks, and the sum over ranks must count it once.
            alike[values.device, values.dtype].append((index, values, pieces / world_size))
    squares = torch.zeros(len(parameters), dtype=torch.float32, device=device)
    for group in alike.values():
        indices, tensors, shares = zip(*group, strict=True)
        weighted = _squares(list(tensors)).to(device, torch.float32) * _sent(shares, torch.float32, device)
        squares.index_copy_(0, _sent(indices, torch.int64, device), weighted)
    if world_size > 1:
        dist.all_reduce(squares)
    return GradientNorms(list(parameters), squares)


def _own_values(gradient: Tensor, count_pieces: Callable[..., int | None]) -> tuple[Tensor, int]:
    """This rank's values of a gradient, and how many such pieces make the whole."""
    if not isinstance(gradient, DTensor):
        values = gradient.coalesce().values() if gradient.is_sparse else gradient
        return (torch.view_as_real(values.resolve_conj()) if values.is_complex() else values), 1
    if (pieces := count_pieces(gradient.device_mesh, gradient.placements)) is None:
        # The gradient is the sum of the ranks' values, and its norm does not follow from theirs.
        summed = [Replicate() if placement.is_partial() else placement for placement in gradient.placements]
        return _own_values(gradient.redistribute(placements=summed), count_pieces)
    return gradient.to_local(), pieces


def _count_pieces(mesh: DeviceMesh, placements: tuple[Placement, ...]) -> int | None:
    if any(placement.is_partial() for placement in placements):
        return None
    return math.prod(size for size, place in zip(mesh.shape, placements, strict=True) if not place.is_replicate())


def _squares(tensors: list[Tensor]) -> Tensor:
    if tensors[0].is_cpu and tensors[0].dtype == torch.float32:
        # On the CPU a dot product is faster than torch's norm, and loses fewer digits on a large tensor.
        return torch.stack([torch.dot(flat := tensor.reshape(-1), flat) for tensor in tensors])
    return torch.stack(norms(tensors, torch.promote_types(tensors[0].dtype, torch.float32))).square()


def _sent(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)
