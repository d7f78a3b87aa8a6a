"""Keeping the inputs of recomputed blocks in host memory, from a block's forward until its backward.

The copies run on a side stream. Device memory is allocated on the compute stream alone, and is never let go of until
that stream has been told to wait for the copy, so it cannot be reused under one. That needs no ``record_stream``, with
which memory would pile up while the host runs ahead. On a CPU the same code makes plain copies.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lightning_safety.compat.torch.autograd import edits
from lightning_safety.parallel.runtime.state import ForwardState

# torch rounds pinned memory up to a power of two, and keeps it. Pages of such a size waste nothing, and fit any length.
PAGE_BYTES = 2**25


@contextmanager
def offloaded(hidden: Tensor, state: ForwardState, title: str) -> Iterator[None]:
    """Goes around a checkpointed block. Where autograd would keep its contiguous input, it keeps a copy on the host."""
    copy, before = _HostCopy(hidden, state.last_offloaded()), edits(hidden)
    state.last_offloaded = weakref.ref(copy)
    pending = [(hidden, copy)]  # emptied below, since autograd holds on to the hooks

    def pack(tensor: Tensor) -> Tensor | _HostCopy:
        return next((copy for original, copy in pending if _is_same(tensor, original)), None) or tensor.detach()

    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, _unpack):
            yield
    finally:
        pending.clear()
        _wait_for_copies(hidden.device)
    if edits(hidden) != before:  # autograd does not check what goes through hooks
        raise ValueError(
            f"{title} changes its input in place, so it cannot be recomputed from it. Have it work on a copy, or "
            "train without activation_checkpointing."
        )


def host_page(like: Tensor) -> Tensor:
    return torch.empty_like(like, device="cpu", pin_memory=like.is_cuda)


class _HostCopy:
    """``earlier`` is that of the block before, which backward needs next."""

    _fetched: Tensor | None = None

    def __init__(self, tensor: Tensor, earlier: "_HostCopy | None") -> None:
        self._shape, self._dtype, self._device = tensor.shape, tensor.dtype, tensor.device
        self._earlier = earlier and weakref.ref(earlier)
        parts = _pages(tensor.detach())
        self._pages = list(map(host_page, parts))
        _copy_aside(self._pages, parts, self._device)

    def take(self) -> Tensor:
        self._fetch()
        _wait_for_copies(self._device)
        tensor, self._fetched = self._fetched, None
        if earlier := self._earlier and self._earlier():
            earlier._fetch()
        assert tensor is not None
        return tensor

    def _fetch(self) -> None:
        if self._fetched is None:
            self._fetched = torch.empty(self._shape, dtype=self._dtype, device=self._device)
            _copy_aside(_pages(self._fetched), self._pages, self._device)

    def __del__(self) -> None:
        if self._fetched is not None:  # for a backward that never came
            _wait_for_copies(self._device)


def _unpack(packed: Tensor | _HostCopy) -> Tensor:
    return packed.take() if isinstance(packed, _HostCopy) else packed


def _is_same(tensor: Tensor, original: Tensor) -> bool:
    """A compiled graph may save another tensor over the same memory."""
    if type(tensor) is not type(original) or tensor.untyped_storage() is not original.untyped_storage():
        return False
    return all(fact(tensor) == fact(original) for fact in (Tensor.size, Tensor.stride, Tensor.storage_offset))


def _pages(tensor: Tensor) -> list[Tensor]:
    return list(tensor.view(-1).split(PAGE_BYTES // tensor.itemsize))


def _copy_aside(targets: list[Tensor], sources: list[Tensor], device: torch.device) -> None:
    """The copies start once the compute stream has done all that it has been given, which may still use the memory."""
    backend, side = torch.get_device_module(device), _side_stream(device)
    side.wait_stream(backend.current_stream(device))
    with backend.stream(side):
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source, non_blocking=True)


def _wait_for_copies(device: torch.device) -> None:
    """The compute stream waits, and not the host."""
    torch.get_device_module(device).current_stream(device).wait_stream(_side_stream(device))


@cache
def _side_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream()
