"""A tensor's fingerprint, which is the same however the tensor is sharded, and on any device.

It is the sum, modulo 2**64, of each element's bits times one odd pseudo-random number for each of its indices. So the
shards' sums add up to the whole tensor's, and a change to any one element changes it. It is no proof of origin.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from lightning_safety.compat.torch.regions import Region
from lightning_safety.distributed.host_group import HostGroup

K = TypeVar("K")
Share = tuple[int, int, int]  # the upper and lower half of a shard's sum, so that adding them is exact, and its size
NO_SHARE: Share = (0, 0, 0)
MISSING: Share = (0, 0, -(2**44))  # of a rank that lacks its part: it outweighs the others' sizes
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CPU_CHUNK, _DEVICE_CHUNK = 2**17, 2**23  # elements at a time: what fits a processor's cache, and keeps a GPU busy


def share_of(values: Tensor, region: Region = ()) -> Share:
    """What the ``values``, which lie in that region of a tensor, add to its fingerprint."""
    if not values.numel():
        return NO_SHARE
    bits = torch.atleast_1d(values.detach()).view(_INTEGERS[values.itemsize])
    total = int(_weighted_sum(bits, [part.start or 0 for part in region] + [0] * bits.ndim)) % 2**64
    return *divmod(total, 2**32), values.numel()


def share_of_whole(values: Tensor) -> Share:
    """Of a tensor whose size the other ranks do not know. It counts as one element."""
    return *share_of(values)[:2], 1


def fingerprints(
    sizes: Mapping[K, int], share: Callable[[K], Share], hosts: HostGroup | None = None
) -> dict[K, str | None]:
    """Of tensors with these numbers of elements, from each rank's ``share``. None for one that no rank has.

    Replicas count once. If they differ, or a part is missing, the result is empty, or no tensor's.
    """
    if hosts is None:
        totals = [share(key) for key in sizes]
    else:
        with hosts.fail_together():
            own = np.array([share(key) for key in sizes], np.int64)
        totals = hosts.reduce(own, np.add).tolist() if sizes else []
    return {key: _joined(*total, size) for (key, size), total in zip(sizes.items(), totals, strict=True)}


def _joined(upper: int, lower: int, counted: int, size: int) -> str | None:
    if not counted:
        return None
    total, rest = divmod((upper * 2**32 + lower) * size, counted)
    return "" if rest or counted < 0 or counted % size else f"{total % 2**64:016x}"


def _weighted_sum(bits: Tensor, starts: Sequence[int]) -> Tensor:
    factors = _factors(bits, 0, starts[0], len(bits))
    if bits.ndim > 2:
        return (torch.stack([_weighted_sum(matrix, starts[1:]) for matrix in bits]) * factors).sum()
    columns = _factors(bits, 1, starts[1], bits.shape[1]) if bits.ndim == 2 else factors.new_ones(1)
    rows = max((_CPU_CHUNK if bits.is_cpu else _DEVICE_CHUNK) // len(columns), 1)
    sums = []
    for chunk in bits.reshape(len(bits), -1).split(rows):
        wide = chunk.long() if chunk.itemsize < 8 else chunk ^ (chunk >> 32)  # or two changes of sign would cancel
        sums.append((wide * columns).sum(1))
    return (torch.cat(sums) * factors).sum()


def _factors(bits: Tensor, dim: int, start: int, count: int) -> Tensor:
    """SplitMix64's constants, as signed numbers. Each dimension, counted from the last, has a sequence of its own."""
    mixed = torch.arange(start, start + count, device=bits.device) + ((bits.ndim - dim) << 40)
    for multiplier in (-0x61C8864680B583EB, -0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15):
        mixed = mixed * multiplier
        mixed ^= mixed >> 31
    return mixed | 1
