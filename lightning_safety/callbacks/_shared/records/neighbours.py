"""Noticing at once that the process of a neighbouring rank has ended, at no cost while it lives."""

import os
import select
from contextlib import suppress
from pathlib import Path

import psutil

from lightning_safety.diagnosis import records

_GLANCE = 0.1  # seconds between looks, where the system cannot wake us; a launcher may kill the witnesses soon after


class Neighbours:
    """The ranks next to this one, as far as they run on this host. Any thread may call ``wake`` and ``ended``."""

    def __init__(self, rank: int, world_size: int) -> None:
        self._unmet = {other for other in (rank - 1, rank + 1) if 0 <= other < world_size}
        self._processes: dict[int, psutil.Process] = {}
        self._descriptors: dict[int, int] = {}  # by rank; each becomes readable when that process ends
        self._woken, self._waker = os.pipe()

    def wait(self, seconds: float) -> None:
        """Returns early if a neighbour may have ended, or after ``wake``."""
        if self._unmet or len(self._descriptors) < len(self._processes):
            seconds = min(seconds, _GLANCE)
        poll = select.poll()  # ``select.select`` takes no descriptor above 1023
        for descriptor in (self._woken, *self._descriptors.values()):
            poll.register(descriptor, select.POLLIN)
        poll.poll(1000 * max(0.0, seconds))

    def wake(self) -> None:
        os.write(self._waker, b"\n")

    def meet(self, folder: Path) -> None:
        """Find their processes by the records in this folder."""
        for rank in list(self._unmet):
            for record in records.read_all([folder / f"rank{rank}.json"], lambda _: None):
                self._unmet.remove(rank)
                if process := record.process():
                    self._processes[rank] = process
                    with suppress(AttributeError, OSError):  # only Linux has these, from 5.3 on
                        self._descriptors[rank] = os.pidfd_open(process.pid)

    def ended(self) -> list[int]:
        return [rank for rank, process in self._processes.copy().items() if not records.is_alive(process)]

    def forget(self, ranks: list[int]) -> None:
        for rank in ranks:
            del self._processes[rank]
            if rank in self._descriptors:
                os.close(self._descriptors.pop(rank))

    def close(self) -> None:
        for descriptor in (self._woken, self._waker, *self._descriptors.values()):
            os.close(descriptor)
