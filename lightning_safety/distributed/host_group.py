"""Small messages between the ranks' hosts."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


class HostGroup:
    """A gloo group of all ranks. Its messages never queue behind the device's work, and never wait for it.

    Making one is a collective call. Without a process group, or on one rank, it sends nothing. Nor does it among
    the imagined ranks of torch's fake process group, which all say what this one does.
    """

    def __init__(self, timeout: timedelta | None = None) -> None:
        self.size = dist.get_world_size() if dist.is_initialized() else 1
        alone = self.size == 1 or dist.get_backend() == "fake"
        self.group = None if alone else dist.new_group(backend="gloo", timeout=timeout)

    def exchange(self, values: Sequence[float]) -> list[list[float]]:
        """Every rank's values, by rank. All ranks pass equally many; integers are exact up to 2**53."""
        if self.group is None:
            return [list(values) for _ in range(self.size)]
        mine = torch.tensor(values, dtype=torch.float64, device="cpu")
        everyone = mine.new_empty(self.size, len(values))
        dist.all_gather(list(everyone), mine, group=self.group)
        return everyone.tolist()

    def gather(self, value: T) -> list[T]:
        """Every rank's value, by rank. It is pickled and takes two messages, so this is not for every step."""
        values: list[Any] = [value] * self.size
        if self.group is not None:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def any(self, flags: Sequence[bool]) -> list[bool]:
        """For each flag, whether any rank has set it."""
        merged = torch.tensor(flags, dtype=torch.uint8, device="cpu")
        if self.group is not None:
            dist.all_reduce(merged, dist.ReduceOp.MAX, group=self.group)
        return merged.bool().tolist()


def name_ranks(ranks: Sequence[int]) -> str:
    """``rank 1``, or ``ranks 0, 2, 3``."""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
