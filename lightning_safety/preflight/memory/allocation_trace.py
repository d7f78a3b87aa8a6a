"""The record of a step's allocations: how large each is, what it is for, and when it lives."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from torch import Tensor, UntypedStorage

from lightning_safety.compat.torch.memory import FSDP_NAMESPACES

FOREVER = 2**62
HOST = "host"  # the purpose of what is not on the device
_GRAIN = 512  # bytes; CUDA's caching allocator hands out multiples of it


@dataclass
class Allocation:
    size: int
    purpose: str
    start: int
    end: int = FOREVER


class TooManySteps(Exception):
    """The tracer's deadline has passed."""


class AllocationTracer:
    """Follows every storage from the operator that makes it until its last tensor is gone."""

    def __init__(self, vocabulary: int | None) -> None:
        self.allocations: list[Allocation] = []
        self.now, self.deadline = 0, FOREVER  # in events: operators, allocations and releases
        self._vocabulary = vocabulary
        self._open: dict[int, Allocation] = {}

    def note(self, operator: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        self.now += 1
        if self.now > self.deadline:
            raise TooManySteps
        known = {id(tensor.untyped_storage()) for tensor in inputs}
        for tensor in outputs:
            if id(storage := tensor.untyped_storage()) not in known and id(storage) not in self._open:
                self._begin(storage, "logits" if tensor.shape[-1:] == (self._vocabulary,) else "activations")
                weakref.finalize(storage, self._end, id(storage))
        if operator.namespace in FSDP_NAMESPACES:
            for allocation in self.behind(inputs):
                allocation.purpose = "buffers"

    def behind(self, tensors: Iterable[Tensor]) -> list[Allocation]:
        """The allocations that hold these tensors, each once."""
        keys = {id(tensor.untyped_storage()) for tensor in tensors}
        return [self._open[key] for key in keys if key in self._open]

    def note_host(self, allocate: Callable[[Tensor], Tensor], like: Tensor) -> Tensor:
        """In a dry run the device is the host, so no operator tells them apart."""
        for allocation in self.behind([tensor := allocate(like)]):
            allocation.purpose, allocation.size = HOST, pinned_size(allocation.size)
        return tensor

    def note_resize(self, resize: Callable[[UntypedStorage, int], Any], storage: UntypedStorage, size: int) -> Any:
        """FSDP frees gathered weights, and gathers them again, by resizing their storage. No operator shows that."""
        result = resize(storage, size)
        if id(storage) in self._open:
            self._open[id(storage)].purpose = "buffers"
            self._end(id(storage))
            self._begin(storage, "buffers")
        return result

    def _begin(self, storage: UntypedStorage, purpose: str) -> None:
        self.now += 1
        self._open[id(storage)] = Allocation(-(-storage.nbytes() // _GRAIN) * _GRAIN, purpose, self.now)
        self.allocations.append(self._open[id(storage)])

    def _end(self, key: int) -> None:
        self.now += 1
        self._open.pop(key).end = self.now


def pinned_size(size: int) -> int:
    """torch rounds pinned memory up to a power of two."""
    return 1 << (size - 1).bit_length()


def at_peak(allocations: list[Allocation]) -> tuple[Counter[str], int]:
    """The bytes for each purpose, at the moment when their sum is largest, and that moment."""
    changes = sorted([(a.start, a.size) for a in allocations] + [(a.end, -a.size) for a in allocations])
    _, moment = max(zip(accumulate(change for _, change in changes), (time for time, _ in changes), strict=True))
    return at_moment(allocations, moment), moment


def at_moment(allocations: list[Allocation], moment: int) -> Counter[str]:
    shares: Counter[str] = Counter()
    for allocation in allocations:
        if allocation.start <= moment < allocation.end:
            shares[allocation.purpose] += allocation.size
    return shares
