"""Gradient norms that are right however the parameters are spread over the ranks."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor


@dataclass(frozen=True)
class GradientNorms:
    """The squared 2-norm of each named parameter's whole gradient: the same on every rank, and still on the device."""

    names: list[str]
    squares: Tensor

    @property
    def total(self) -> Tensor:
        return self.squares.sum().sqrt()


def local(tensor: Tensor) -> Tensor:
    """The part of a tensor that this rank holds."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@torch.no_grad()
def gradient_norms(parameters: Mapping[str, Tensor], device: torch.device) -> GradientNorms:
    """Measure with one all-reduce on ``device``. A parameter without a gradient counts as zero.

    Every rank passes the same names. A plain tensor is taken to be the same on all ranks.
    """
    world_size = dist.get_world_size() if dist.is_initialized() else 1
    gradients = [parameter.grad for parameter in parameters.values()]
    present = [index for index, gradient in enumerate(gradients) if gradient is not None and local(gradient).numel()]
    squares = torch.zeros(len(gradients), dtype=torch.float32, device=device)
    if present:
        norms = torch._foreach_norm([local(gradients[index]) for index in present], 2, dtype=torch.float32)
        # Each element is held by world_size / pieces ranks, and the sum over ranks must count it once.
        shares = torch.tensor([_pieces(gradients[index]) / world_size for index in present])
        squares[torch.tensor(present).to(device, non_blocking=True)] = torch.stack(norms).to(
            device
        ).square() * shares.to(device, non_blocking=True)
    if world_size > 1:
        dist.all_reduce(squares)
    return GradientNorms(list(parameters), squares)


def _pieces(tensor: Tensor) -> int:
    if not isinstance(tensor, DTensor):
        return 1
    sizes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, placement in sizes if not placement.is_replicate())
