"""Time as the device lives it. Noting a moment never waits for the device; only reading does."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

Moment = Any  # a CUDA event, or seconds on the host's clock


def now(device: torch.device) -> Moment:
    """The moment at which the device has done all that it has been given so far."""
    if device.type != "cuda":
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(device))
    return event


def seconds(start: Moment, end: Moment) -> float:
    if isinstance(end, float):
        return end - start
    start.synchronize()
    end.synchronize()
    return start.elapsed_time(end) / 1000


class Stopwatch:
    """Runs from when it is made, except while paused. Pauses may nest."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._spans: list[tuple[Moment, Moment]] = []
        self._since: Moment | None = now(device)

    @contextmanager
    def paused(self) -> Iterator[None]:
        if self._since is None:
            yield
            return
        self._spans.append((self._since, now(self._device)))
        self._since = None
        yield  # after an error the device may be broken, and is left alone
        self._since = now(self._device)

    def lap(self) -> float:
        """The seconds run since the last lap."""
        end = now(self._device)
        spans, self._spans, self._since = [*self._spans, (self._since, end)], [], end
        return sum(seconds(*span) for span in spans)


class Arrivals:
    """How long after a start that all ranks share this rank reaches each of some points in a step.

    Whole steps take equally long on all ranks, since collectives make the fast ones wait. But a slow rank is the last
    to reach the point just after its delay, and a rank that waits for it is late nowhere.
    """

    POINTS = ("fetched", "batch", "forward", "backward", "end")

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._start: Moment | None = None
        self._spans: dict[str, deque] = {point: deque(maxlen=256) for point in self.POINTS}

    def start(self) -> None:
        self._start = now(self._device)

    def cancel(self) -> None:
        """Leave this step out."""
        self._start = None

    def reach(self, point: str) -> None:
        if self._start is not None:
            self._spans[point].append((self._start, now(self._device)))

    def take(self) -> dict[str, float]:
        """The mean seconds to each point since the last call."""
        means = {}
        for point, spans in self._spans.items():
            means[point] = sum(seconds(*span) for span in spans) / max(1, len(spans))
            spans.clear()
        return means
