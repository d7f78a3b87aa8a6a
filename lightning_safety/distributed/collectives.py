"""Differentiable collectives.

Each one's backward is its true adjoint: an all-gather's is a reduce-scatter, an all-reduce's is an all-reduce, and a
slice's pads with zeros. The ranks of a model-parallel group then differentiate one function, the sum of their losses.
Their losses are equal, so *the mean over all ranks of each rank's local gradient is the true gradient*, for every
weight and whatever the model does between two collectives. That is why no layer needs a rule of its own, be it a norm
on split heads, half a LoRA pair or a router.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_safety.compat.torch import distributed as raw
from lightning_safety.distributed.mesh import Group


def all_reduce(tensor: Tensor, group: Group) -> Tensor:
    """The sum over the group."""
    return tensor if group.size == 1 else _Collective.apply(tensor, None, None, group.name, group.size)


def all_gather(tensor: Tensor, dim: int, group: Group) -> Tensor:
    """The group's chunks, joined along ``dim``."""
    return tensor if group.size == 1 else _Collective.apply(tensor, None, dim, group.name, group.size)


def reduce_scatter(tensor: Tensor, dim: int, group: Group) -> Tensor:
    """This rank's chunk of the sum over the group."""
    return tensor if group.size == 1 else _Collective.apply(tensor, dim, None, group.name, group.size)


def all_to_all(tensor: Tensor, split: int, join: int, group: Group) -> Tensor:
    """Trade chunks, so that a tensor that was split along ``join`` is split along ``split`` instead."""
    return tensor if group.size == 1 else _Collective.apply(tensor, split, join, group.name, group.size)


def all_to_all_together(tensors: Sequence[Tensor], split: int, join: int, group: Group) -> list[Tensor]:
    """``all_to_all`` of each tensor, in one message if they differ only along ``split``. Dimensions count from 0."""
    if group.size == 1 or len(tensors) == 1:
        return [all_to_all(tensor, split, join, group) for tensor in tensors]
    kinds = [(tensor.dtype, tensor.shape[:split], tensor.shape[split + 1 :]) for tensor in tensors]
    if any(kind != kinds[0] for kind in kinds):
        return [*all_to_all_together(tensors[:-1], split, join, group), all_to_all(tensors[-1], split, join, group)]
    by_rank = [tensor.unflatten(split, (group.size, -1)).movedim(split, 0) for tensor in tensors]
    received = all_to_all(torch.cat(by_rank, split + 1), 0, join + 1, group).squeeze(0)
    return list(received.split([tensor.shape[split] // group.size for tensor in tensors], split))


def all_to_all_rows(rows: Tensor, sent: list[int], received: list[int], group: Group) -> Tensor:
    """Send each rank of the group in turn so many of the rows, and get so many from each."""
    return _Rows.apply(rows, sent, received, group.name)


def with_summed_gradient(tensor: Tensor, group: Group) -> Tensor:
    """A tensor that all ranks have, whose gradient is to be the sum of theirs."""
    return _SharedGradient.apply(tensor, partial(all_reduce, group=group))


def with_true_gradient(tensor: Tensor, *groups: Group) -> Tensor:
    """A tensor that all ranks have, whose gradient is to be the mean of theirs, and so the true one on each."""
    return _SharedGradient.apply(tensor, lambda gradient: mean(gradient, *groups))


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


def _communicate(tensor: Tensor, split: int | None, join: int | None, group: str, size: int) -> Tensor:
    sent = tensor.contiguous() if split is None else _stacked(tensor, split, size)
    if join is None:
        return raw.all_reduce(sent, group) if split is None else raw.reduce_scatter(sent.flatten(0, 1), group, size)
    chunks = raw.all_gather(sent.unsqueeze(0), group, size) if split is None else raw.all_to_all(sent, group, size)
    return _joined(chunks, join)


class _Collective(torch.autograd.Function):
    """A rank sends each other one its chunk along ``split``, or all, and joins what it gets along ``join``, or sums it.

    The adjoint is the same with the two dimensions swapped.
    """

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, split: int | None, join: int | None, group: str, size: int) -> Tensor:
        ctx.split, ctx.join, ctx.group, ctx.size = split, join, group, size
        result = _communicate(tensor, split, join, group, size)
        return result if join is None else result.detach()  # not a view, so that the model may edit it in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _communicate(gradient.detach(), ctx.join, ctx.split, ctx.group, ctx.size), None, None, None, None


class _Rows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: str) -> Tensor:
        ctx.sent, ctx.received, ctx.group = sent, received, group
        return raw.all_to_all_rows(rows.contiguous(), sent, received, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise ValueError(
                "torch.autograd.grad with create_graph=True differentiates the backward pass, which expert "
                "parallelism cannot do. Train without expert_parallel_size."
            )
        return raw.all_to_all_rows(gradient.contiguous(), ctx.received, ctx.sent, ctx.group), None, None, None


class _SharedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, share: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.share = share
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return ctx.share(gradient), None
