"""Whether a process is at work, where no hook says so."""

import os
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

BUSY_SHARE = 0.05  # of a core; the threads of a rank that waits take less
BUSY_BYTES = 10_000  # a second, read or written


class Activity:
    """Of this process and its children, which may download or prepare data for it. The asking thread does not count."""

    def __init__(self) -> None:
        self._last = self._active = time.monotonic()
        self._counts: dict[int, tuple[float, float]] = {}
        self._stack: list[str] = []

    def dormant_for(self, stack: list[str]) -> float:
        """The seconds since it last computed, read or wrote, or was somewhere other than at ``stack``."""
        now, process, counts = time.monotonic(), psutil.Process(), {}
        for child in process.children(recursive=True):
            with suppress(psutil.Error):
                if child.environ().get("LOCAL_RANK") in (None, os.environ.get("LOCAL_RANK")):  # not another rank
                    counts[child.pid] = sum(child.cpu_times()[:4]), _bytes_moved(str(child.pid))
        mine = _bytes_moved(f"self/task/{threading.get_native_id()}")
        counts[os.getpid()] = sum(process.cpu_times()[:4]) - time.thread_time(), _bytes_moved("self") - mine
        seconds, moved = (
            sum(count[kind] - self._counts.get(pid, (0, 0))[kind] for pid, count in counts.items()) for kind in (0, 1)
        )
        span = now - self._last
        if stack != self._stack or seconds > BUSY_SHARE * span or moved > BUSY_BYTES * span:
            self._active = now
        self._last, self._counts, self._stack = now, counts, stack
        return now - self._active


def _bytes_moved(task: str) -> int:
    """Through system calls, and through the pages of mapped files. Only Linux tells."""
    with suppress(OSError):
        counters = (line.split(": ") for line in Path("/proc", task, "io").read_text().splitlines())
        return sum(int(value) for name, value in counters if name in ("rchar", "wchar", "read_bytes"))
    return 0
