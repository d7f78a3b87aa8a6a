"""How the ranks' hosts exchange small messages, and fail together."""

import pickle
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Literal, TypeVar, cast, get_args

import numpy as np
import torch.distributed as dist

from lightning_safety.diagnosis.ranks import name_ranks
from lightning_safety.distributed.channel import open_channel

T = TypeVar("T")
Lane = Literal["steps", "monitors", "checkpoint", "background"]
Combine = Callable[[np.ndarray, np.ndarray], np.ndarray]
_PORTABLE_ERRORS = (FileNotFoundError, PermissionError, OSError, ValueError)
_REDUCE, _GATHER = range(2)


class HostGroup:
    """All ranks' hosts. Their messages never queue behind the device's work, and never wait for it.

    A message takes log2(ranks) hops, where gloo's own collectives go round a ring. All host groups share one channel,
    so only making the first is a collective call. Each lane is a conversation of its own, for one thread at a time: a
    save on only some ranks is not mistaken for a sync check.

    A single rank sends nothing. Nor do the ranks of torch's fake process group, which all say what this one does.
    """

    def __init__(self, timeout: timedelta | None = None, lane: Lane = "steps") -> None:
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self._timeout, self._lane, self._tag = timeout or dist.default_pg_timeout, lane, 2 * get_args(Lane).index(lane)
        sends = self.size > 1 and dist.get_backend() != "fake"
        self.channel = open_channel(self._timeout) if sends else None
        if self.channel is not None:
            self.channel.begun[lane] += 0

    def reduce(self, values: np.ndarray, combine: Combine = np.maximum) -> np.ndarray:
        """All ranks' values in one, by recursive doubling. Every rank gets the same bits.

        ``combine`` must be associative. Its first argument always stands for lower ranks than its second.
        """
        self._begin()
        total, other = np.array(values, order="C"), np.empty(values.shape, values.dtype)
        # The first ranks pair up, so that a power of two is left. Of each pair, the odd rank acts for both.
        pairs = self.size - 2 ** (self.size.bit_length() - 1)
        is_paired = self.rank < 2 * pairs
        if is_paired and self.rank % 2 == 0:
            self._swap(total, self.rank + 1, other, self.rank + 1, _REDUCE)
            return other
        if is_paired:
            self._swap(total, None, other, self.rank - 1, _REDUCE)
            total = np.array(combine(other, total), values.dtype, order="C")
        place = self.rank // 2 if is_paired else self.rank - pairs
        for bit in range(self.size.bit_length() - 1):
            opposite = place ^ (1 << bit)
            peer = 2 * opposite + 1 if opposite < pairs else opposite + pairs
            self._swap(total, peer, other, peer, _REDUCE)
            merged = combine(total, other) if place < opposite else combine(other, total)
            total = np.array(merged, values.dtype, order="C")
        if is_paired:
            self._swap(total, self.rank - 1, other, None, _REDUCE)
        return total

    def any(self, flags: Sequence[bool]) -> list[bool]:
        """For each flag, whether any rank has set it."""
        return self.reduce(np.array(flags, dtype=bool)).tolist()

    def barrier(self) -> None:
        self.any([True])

    def table(self, values: Sequence[float]) -> np.ndarray:
        """Every rank's values, in a row for each rank. All ranks pass equally many; integers are exact up to 2**53.

        The result grows with the ranks, so a step should ``reduce`` instead.
        """
        everyone = self._all_gather(np.array(values, dtype=np.float64), np.full(self.size, len(values)))
        return everyone.reshape(self.size, len(values))

    def exchange(self, values: Sequence[float]) -> list[list[float]]:
        """``table``, as lists."""
        return self.table(values).tolist()

    def gather(self, value: T) -> list[T]:
        """Every rank's value, by rank. It is pickled and takes two messages, so this is not for every step."""
        if self.channel is None:
            return [value] * self.size
        own = np.frombuffer(pickle.dumps(value), np.uint8)
        sizes = self._all_gather(np.array([len(own)]), np.ones(self.size, int))
        return [pickle.loads(part.data) for part in np.split(self._all_gather(own, sizes), sizes.cumsum()[:-1])]

    def gather_to_first(self, value: T) -> list[T]:
        """As ``gather``, up a binomial tree to rank 0. The other ranks get an empty list, and wait for nobody above."""
        if self.channel is None:
            return [value] * self.size
        self._begin()
        values, length = [value], np.zeros(1, int)
        while len(values) + self.rank < self.size and self.rank % (2 * len(values)) == 0:
            self._swap(length, None, length, below := self.rank + len(values), _GATHER)
            self._swap(length, None, received := np.empty(length[0], np.uint8), below, _GATHER)
            values += pickle.loads(received.data)
        if self.rank == 0:
            return values
        sent, above = np.frombuffer(pickle.dumps(values), np.uint8).copy(), self.rank & (self.rank - 1)
        for message in (np.array([len(sent)]), sent):
            self._swap(message, above, length, None, _GATHER)
        return []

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
        result, failure, cause = _attempt(work)
        results, failures = zip(*self.gather((result, failure)), strict=True)
        _raise_first(failures, cause)
        return list(results)

    def first(self, work: Callable[[], T]) -> T:
        """The result of what rank 0 does alone. If that fails, all ranks do."""
        result, failure, cause = _attempt(work) if self.rank == 0 else (None, None, None)
        if self.channel is not None:
            own = np.frombuffer(pickle.dumps((result, failure)) if self.rank == 0 else b"", np.uint8)
            length = self.reduce(np.array([len(own)]))[0]
            result, failure = pickle.loads(self.reduce(own if self.rank == 0 else np.zeros(length, np.uint8)).data)
        if failure is not None:
            _raise_first([failure] + [None] * (self.size - 1), cause)
        return cast(T, result)

    def _all_gather(self, own: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """All ranks' values in a row, by Bruck's algorithm: each hop doubles what a rank has of those after it."""
        self._begin()
        starts = np.concatenate([[0], np.roll(sizes, -self.rank).cumsum()])
        row, known = np.empty(starts[-1], own.dtype), 1
        row[: len(own)] = own
        while known < self.size:
            more = min(known, self.size - known)
            sent, received = row[: starts[more]], row[starts[known] : starts[known + more]]
            self._swap(sent, (self.rank - known) % self.size, received, (self.rank + known) % self.size, _GATHER)
            known += more
        return np.roll(row, sizes[: self.rank].sum())

    def _begin(self) -> None:
        if self.channel is not None:
            self.channel.begun[self._lane] += 1

    def _swap(self, sent: np.ndarray, to: int | None, received: np.ndarray, of: int | None, kind: int) -> None:
        if self.channel is None:
            received[...] = sent
        elif sent.size or received.size:
            self.channel.swap(sent, to, received, of, self._tag + kind, self._timeout)


def _attempt(work: Callable[[], Any]) -> tuple[Any, tuple[type[Exception], str] | None, Exception | None]:
    """The result, or the failure as other ranks can raise it and its cause."""
    try:
        return work(), None, None
    except Exception as error:
        return None, (_portable_type(error), str(error)), error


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
