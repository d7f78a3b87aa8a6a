"""Differentiable collectives.

Each one's backward is its true adjoint: an all-gather's is a reduce-scatter, an all-reduce's is an all-reduce, and a
slice's pads with zeros. The ranks of a model-parallel group then differentiate one function, the sum of their losses.
Their losses are equal, so *the mean over all ranks of each rank's local gradient is the true gradient*, for every
weight and whatever the model does between two collectives. That is why no layer needs a rule of its own, be it a norm
on split heads, half a LoRA pair or a router.
"""

from typing import Any

import torch
from torch import Tensor

from lightning_safety.compat.torch import distributed as raw
from lightning_safety.distributed.mesh import Group


def all_reduce(tensor: Tensor, group: Group) -> Tensor:
    """The sum over the group."""
    return tensor if group.size == 1 else _AllReduce.apply(tensor, group.name)


def all_gather(tensor: Tensor, dim: int, group: Group) -> Tensor:
    """The group's chunks, joined along ``dim``."""
    return tensor if group.size == 1 else _AllGather.apply(tensor, dim, group.name, group.size)


def reduce_scatter(tensor: Tensor, dim: int, group: Group) -> Tensor:
    """This rank's chunk of the sum over the group."""
    return tensor if group.size == 1 else _ReduceScatter.apply(tensor, dim, group.name, group.size)


def all_to_all(tensor: Tensor, split: int, join: int, group: Group) -> Tensor:
    """Trade chunks, so that a tensor that was split along ``join`` is split along ``split`` instead."""
    return tensor if group.size == 1 else _AllToAll.apply(tensor, split, join, group.name, group.size)


def with_true_gradient(tensor: Tensor, *groups: Group) -> Tensor:
    """A tensor that all ranks have, whose gradient is to be the mean of theirs, and so the true one on each."""
    return _MeanGradient.apply(tensor, groups)


def mean(tensor: Tensor, *groups: Group) -> Tensor:
    for group in groups:
        tensor = all_reduce(tensor, group) / group.size
    return tensor


def local_chunk(tensor: Tensor, dim: int, group: Group) -> Tensor:
    """This rank's chunk, as a copy, so that the whole can be freed."""
    if group.size == 1:
        return tensor
    width = tensor.shape[dim] // group.size
    return tensor.narrow(dim, group.rank * width, width).clone(memory_format=torch.contiguous_format)


def pad(tensor: Tensor, dim: int, multiple: int) -> Tensor:
    """Append zeros until ``multiple`` divides the size along ``dim``."""
    shape = list(tensor.shape)
    shape[dim] = -shape[dim] % multiple
    return torch.cat([tensor, tensor.new_zeros(shape)], dim) if shape[dim] else tensor


def _stacked(tensor: Tensor, dim: int, size: int) -> Tensor:
    """The chunks along ``dim``, one after another in memory, which is how collectives take them."""
    dim %= tensor.ndim
    return tensor.unflatten(dim, (size, -1)).movedim(dim, 0).contiguous()


def _joined(chunks: Tensor, dim: int) -> Tensor:
    dim %= chunks.ndim - 1
    return chunks.movedim(0, dim).flatten(dim, dim + 1).contiguous()


def _all_gather(tensor: Tensor, dim: int, group: str, size: int) -> Tensor:
    return _joined(raw.all_gather(tensor.contiguous().unsqueeze(0), group, size), dim)


def _reduce_scatter(tensor: Tensor, dim: int, group: str, size: int) -> Tensor:
    return raw.reduce_scatter(_stacked(tensor, dim, size).flatten(0, 1), group, size)


def _all_to_all(tensor: Tensor, split: int, join: int, group: str, size: int) -> Tensor:
    return _joined(raw.all_to_all(_stacked(tensor, split, size), group, size), join)


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: str) -> Tensor:
        ctx.group = group
        return raw.all_reduce(tensor.contiguous(), group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return raw.all_reduce(gradient.contiguous(), ctx.group), None


class _MeanGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, groups: tuple[Group, ...]) -> Tensor:
        ctx.groups = groups
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return mean(gradient, *ctx.groups), None


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, dim: int, group: str, size: int) -> Tensor:
        ctx.dim, ctx.group, ctx.size = dim, group, size
        return _all_gather(tensor, dim, group, size).detach()  # not a view, so that the model may edit it in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _reduce_scatter(gradient, ctx.dim, ctx.group, ctx.size), None, None, None


class _ReduceScatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, dim: int, group: str, size: int) -> Tensor:
        ctx.dim, ctx.group, ctx.size = dim, group, size
        return _reduce_scatter(tensor, dim, group, size)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _all_gather(gradient, ctx.dim, ctx.group, ctx.size), None, None, None


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, split: int, join: int, group: str, size: int) -> Tensor:
        ctx.split, ctx.join, ctx.group, ctx.size = split, join, group, size
        return _all_to_all(tensor, split, join, group, size).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _all_to_all(gradient, ctx.join, ctx.split, ctx.group, ctx.size), None, None, None, None
