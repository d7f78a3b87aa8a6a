"""How the ranks' hosts exchange small messages, and fail together."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from lightning_safety.diagnosis.ranks import name_ranks

T = TypeVar("T")
_PORTABLE_ERRORS = (FileNotFoundError, PermissionError, OSError, ValueError)


class HostGroup:
    """A gloo group of all ranks. Its messages never queue behind the device's work, and never wait for it.

    Making one is a collective call. Without a process group it sends nothing, nor among the ranks of torch's fake
    process group, which all say what this one does. A single rank makes no group, unless ``even_alone`` is set.
    """

    def __init__(self, timeout: timedelta | None = None, even_alone: bool = False) -> None:
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        sends = even_alone or (self.size > 1 and dist.get_backend() != "fake")
        self.group = dist.new_group(backend="gloo", timeout=timeout) if sends else None

    def exchange(self, values: Sequence[float]) -> list[list[float]]:
        """Every rank's values, by rank. All ranks pass equally many; integers are exact up to 2**53."""
        if self.group is None:
            return [list(values) for _ in range(self.size)]
        sent = np.array([values], dtype=np.float64).repeat(self.size, 0)
        received = np.empty_like(sent)
        # This takes one hop, where gloo's all-gather goes round a ring and takes a hop for each rank.
        dist.all_to_all_single(torch.from_numpy(received), torch.from_numpy(sent), group=self.group)
        return received.tolist()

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

    @contextmanager
    def fail_together(self, explain: Callable[[Exception], Exception] = lambda error: error) -> Iterator[None]:
        """If the block raises on any rank, all raise the same error: what ``explain`` makes of the lowest rank's."""
        cause = failure = None
        try:
            yield
        except Exception as error:
            cause, explained = error, explain(error)
            failure = _portable_type(explained), str(explained)
        if self.any([failure is not None])[0]:
            _raise_first(self.gather(failure), cause)

    def each(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result of ``work``, by rank. The ranks fail together."""
        cause = result = failure = None
        try:
            result = work()
        except Exception as error:
            cause, failure = error, (_portable_type(error), str(error))
        results, failures = zip(*self.gather((result, failure)), strict=True)
        _raise_first(failures, cause)
        return list(results)

    def first(self, work: Callable[[], T]) -> T:
        """As ``each``, for what rank 0 does alone."""
        return self.each(lambda: work() if self.rank == 0 else None)[0]  # type: ignore[return-value]


def checkpoint_hosts(name: str, timeout: timedelta | None = None) -> HostGroup:
    """The host group of that name, which one thread uses at a time. A later Trainer gets the same one.

    It is not the mesh's, where a save on only some ranks would be mistaken for a sync check. It has a gloo group on a
    single rank too, since ``torch.distributed.checkpoint`` would otherwise use the default group, beside training.
    """
    return _checkpoint_hosts(name, timeout, dist.group.WORLD)


@cache
def _checkpoint_hosts(_name: str, timeout: timedelta | None, _world: object) -> HostGroup:
    return HostGroup(timeout, even_alone=True)


def _raise_first(everyone: Sequence[tuple[type[Exception], str] | None], cause: Exception | None) -> None:
    if failures := {rank: failure for rank, failure in enumerate(everyone) if failure}:
        kind, message = failures[min(failures)]
        where = "" if len(failures) == len(everyone) else f" (on {name_ranks(list(failures))})"
        raise kind(message + where) from cause


def _portable_type(error: Exception) -> type[Exception]:
    """The nearest type that another rank can build from a message alone, as it can all of this package's."""
    for kind in type(error).__mro__:
        if kind in _PORTABLE_ERRORS or kind.__module__.startswith("lightning_safety."):
            return kind
    return RuntimeError


def ranks_by(values: Iterable[T]) -> dict[T, list[int]]:
    """The ranks that have each value, given every rank's."""
    ranks = defaultdict(list)
    for rank, value in enumerate(values):
        ranks[value].append(rank)
    return ranks
