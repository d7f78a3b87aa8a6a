"""Work that all ranks finish, or all ranks fail."""

from collections.abc import Callable
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch.distributed as dist

from lightning_safety.checkpoint.storage.manifest import DamagedCheckpointError
from lightning_safety.distributed.host_group import name_ranks

T = TypeVar("T")


class Team:
    """All ranks, on the gloo group of that name, which one thread uses at a time. Making one is a collective call."""

    def __init__(self, name: str, timeout: timedelta | None = None) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.group = _group(name, timeout, dist.group.WORLD)

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def each(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. If ``work`` raises anywhere, every rank raises the same error."""
        result = cause = failure = None
        try:
            result = work()
        except Exception as error:
            cause, failure = error, (_kind(error), str(error))
        results, failures = zip(*self.gather((result, failure)), strict=True)
        if ranks := [rank for rank, failure in enumerate(failures) if failure]:
            kind, message = failures[ranks[0]]
            raise kind(message if len(ranks) == self.size else f"{message} (on {name_ranks(ranks)})") from cause
        return list(results)

    def first(self, work: Callable[[], T]) -> T:
        """As ``each``, for what rank 0 does alone."""
        return self.each(lambda: work() if self.rank == 0 else None)[0]  # type: ignore[return-value]


@cache
def _group(name: str, timeout: timedelta | None, _world: object) -> dist.ProcessGroup:
    return dist.new_group(backend="gloo", timeout=timeout)


def _kind(error: Exception) -> type[Exception]:
    """The nearest type that can be built from a message alone."""
    kinds = (DamagedCheckpointError, FileNotFoundError, PermissionError, OSError, ValueError)
    return next((kind for kind in kinds if isinstance(error, kind)), RuntimeError)
