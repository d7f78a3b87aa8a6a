"""Where the documents and the padding of one batch lie."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_safety.compat.torch.kernels import varlen
from lightning_safety.compat.transformers.masks import Reach
from lightning_safety.distributed.host_group import HostGroup
from lightning_safety.parallel.deferred import rearrange
from lightning_safety.parallel.runtime.documents.attention import DocumentMask


@dataclass(frozen=True, eq=False)
class Padding:
    """Takes the padding out of tensors of rows x tokens, and puts zeros back in its place."""

    rows: int
    length: int
    real: Tensor  # the indices of the real tokens, with the rows end to end
    padded: Tensor
    is_on_the_left: bool

    def fits(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.ndim == 3 and value.shape[:2] == (self.rows, self.length)

    def drop(self, tensor: Tensor, dim: int = 1) -> Tensor:
        """One row of the real tokens, which lie along ``dim``. A tensor with one row, or none, stands for all."""
        if dim == 0:
            return tensor.index_select(0, self.real % self.length)
        if tensor.shape[dim - 1] == 1:
            return tensor.index_select(dim, self.real % self.length)
        return tensor.flatten(dim - 1, dim).unsqueeze(dim - 1).index_select(dim, self.real)

    def restore(self, row: Tensor, reads: "PaddingReads") -> Tensor:
        return rearrange(row, lambda row: _Restore.apply(row, self, reads))


class PaddingReads:
    """Whether a gradient has come back from a position whose result was never computed."""

    def __init__(self) -> None:
        self.found: Tensor | bool = False
        self._backwards = 0

    def after_backward(self, hosts: HostGroup) -> None:
        """A check waits for the device, so it follows only the 1st, 2nd, 4th, 8th..."""
        self._backwards += 1
        if self._backwards.bit_count() == 1:
            self.check(hosts)

    def check(self, hosts: HostGroup) -> None:
        """A collective call, which covers all backwards so far."""
        if hosts.any([bool(self.found)])[0]:
            raise ValueError(
                "The loss uses the model's outputs at the padding, which padding_free=True sets to zero, so the update "
                "would be wrong. Leave those positions out of the loss, and do not divide by them; with left padding, "
                "the last of them predicts a row's first token. Or train without padding_free."
            )


class _Restore(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, row: Tensor, padding: Padding, reads: PaddingReads) -> Tensor:
        ctx.padding, ctx.reads = padding, reads
        whole = row.new_empty(padding.rows, padding.length, row.shape[-1])  # no view, which a caller could not edit
        whole.flatten(0, 1).index_fill_(0, padding.padded, 0).index_copy_(0, padding.real, row[0])
        return whole

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        real = ctx.padding.drop(gradient)
        stray = gradient.flatten(0, 1).index_select(0, ctx.padding.padded).abs_().sum()
        # NaN at the padding alone comes from dividing by its zeros. An overflow of fp16 spreads it everywhere.
        ctx.reads.found = (stray > 0) | (stray.isnan() & real.sum().isfinite()) | ctx.reads.found
        return real, None, None


@dataclass(frozen=True, eq=False)
class Layout:
    bounds: Tensor
    on_device: Tensor
    padding: Padding | None  # if it is dropped

    def mask(self, reach: Reach) -> DocumentMask:
        return DocumentMask(self.bounds, self.on_device, reach, varlen.has_kernel(self.on_device.device))


def find_layout(numbers: Tensor | None, real: Tensor | None, like: Tensor, drops_padding: bool) -> Layout | None:
    """``numbers`` tell a row's documents apart. Padding that stays is a document of its own. This waits for the device.

    None if there is no need, or if a document has padding in its middle, which a window would count.
    """
    shape, device = like.shape[:2], like.device
    is_packed = numbers is not None
    numbers = torch.zeros(shape, dtype=torch.long, device="cpu") if numbers is None else numbers.cpu().expand(shape)
    real = torch.ones(shape, dtype=torch.bool, device="cpu") if real is None else real.cpu().bool()
    names = numbers + 1 + shape[1] * torch.arange(shape[0], device="cpu")[:, None]
    runs, lengths = torch.where(real, names, -names).flatten().unique_consecutive(return_counts=True)
    drops = drops_padding and bool(real.any()) and not real.all()
    if not (is_packed or drops) or len(runs[runs > 0].unique()) < (runs > 0).sum():
        return None
    bounds = F.pad((lengths[runs > 0] if drops else lengths).cumsum(0), (1, 0)).int()
    indices = (places.flatten().nonzero()[:, 0].to(device, non_blocking=True) for places in (real, ~real))
    padding = Padding(shape[0], shape[1], next(indices), next(indices), not real[:, 0].all()) if drops else None
    return Layout(bounds, bounds.to(device, non_blocking=True), padding)
