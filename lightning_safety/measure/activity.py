"""Whether a process is at work, where no hook says so."""

import os
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

BUSY_SHARE = 0.05  # of a core; the threads of a rank that waits take less
BUSY_BYTES = 10_000  # a second, read or written
SHORTEST_SPAN = 1.0  # seconds; CPU time is counted in hundredths


class Activity:
    """Of this process and its children, which may download or prepare data for it. Our own threads do not count."""

    def __init__(self) -> None:
        self._last = self._active = time.monotonic()
        self._counts: dict[int, tuple[float, int]] = {}
        self._stack: list[str] = []

    def dormant_for(self, stack: list[str]) -> float:
        """The seconds since it last computed, read or wrote, or was somewhere other than at ``stack``."""
        now = time.monotonic()
        if stack != self._stack:
            self._active, self._stack = now, stack
        if (span := now - self._last) >= SHORTEST_SPAN:
            counts = _counts()
            seconds, moved = (
                sum(count[kind] - self._counts.get(key, (0, 0))[kind] for key, count in counts.items())
                for kind in (0, 1)
            )
            if seconds > BUSY_SHARE * span or moved > BUSY_BYTES * span:
                self._active = now
            self._last, self._counts = now, counts
        return max(0, self._last - self._active)


def _counts() -> dict[int, tuple[float, int]]:
    """The CPU seconds and the bytes so far, by process. This one's include its threads and children that have ended."""
    process, counts = psutil.Process(), {}
    for child in process.children(recursive=True):
        with suppress(psutil.Error):
            if child.environ().get("LOCAL_RANK") in (None, os.environ.get("LOCAL_RANK")):  # not another rank
                counts[child.pid] = sum(child.cpu_times()[:4]), _bytes_moved(str(child.pid))
    ours = {thread.native_id for thread in threading.enumerate() if thread.name.startswith("lightning_safety ")}
    ours |= {thread.id for thread in process.threads() if _serves_the_store(thread.id)}
    seconds = sum(thread.user_time + thread.system_time for thread in process.threads() if thread.id in ours)
    moved = sum(_bytes_moved(f"self/task/{thread}") for thread in ours)
    return counts | {process.pid: (sum(process.cpu_times()[:4]) - seconds, _bytes_moved("self") - moved)}


def _serves_the_store(thread: int) -> bool:
    """On rank 0, it answers all the ranks that wait."""
    with suppress(OSError):
        return Path(f"/proc/self/task/{thread}/comm").read_text().startswith("pt_tcpstore")
    return False


def _bytes_moved(task: str) -> int:
    """Through system calls, and through the pages of mapped files. Only Linux tells."""
    with suppress(OSError):
        counters = (line.split(": ") for line in Path("/proc", task, "io").read_text().splitlines())
        return sum(int(value) for name, value in counters if name in ("rchar", "wchar", "read_bytes"))
    return 0
