"""Host memory: the limit that would kill this process, and what the process and its loader workers hold."""

import io
import multiprocessing
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

MEMBERSHIP = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")
UNREADABLE = (OSError, ValueError, KeyError)
_HELD = re.compile(rb"RssAnon:\s+(\d+).*?RssShmem:\s+(\d+)", re.DOTALL)


@dataclass(frozen=True)
class Pool:
    """Memory under one limit, in bytes. ``used`` counts a shared page once, and no cache that can be dropped."""

    name: str
    used: int
    limit: int

    @property
    def headroom(self) -> int:
        return self.limit - self.used


@dataclass(frozen=True)
class Cgroup:
    """A control group of either version. Its readings may raise any of ``UNREADABLE``."""

    folder: Path
    version: int

    @property
    def limit_file(self) -> Path:
        return self.folder / ("memory.limit_in_bytes" if self.version == 1 else "memory.max")

    def limit(self) -> int | None:
        text = self.limit_file.read_text(encoding="utf-8").strip()
        return None if text == "max" else int(text)

    def used(self) -> int:
        words = (self.folder / "memory.stat").read_text(encoding="utf-8").split()
        statistics = dict(zip(words[::2], words[1::2], strict=True))
        # Shared memory is cache too, but cannot be dropped. It is on neither of the lists of file pages.
        if self.version == 1:
            usage, cache = "memory.usage_in_bytes", [statistics["total_active_file"], statistics["total_inactive_file"]]
        else:
            usage, cache = "memory.current", [statistics["active_file"], statistics["inactive_file"]]
            cache.append(statistics.get("slab_reclaimable", "0"))
        return int((self.folder / usage).read_text(encoding="utf-8")) - sum(map(int, cache))


def limiting_cgroups() -> list[Cgroup]:
    """This process's memory cgroup and its ancestors, as far as they allow less than the machine has."""
    found = []
    for line in MEMBERSHIP.read_text(encoding="utf-8").splitlines() if MEMBERSHIP.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, own = CGROUPS / controllers, Path(path.lstrip("/"))
        # A container may be told the host's path while its own cgroup is mounted as the root, which this also finds.
        found += [Cgroup(mount / level, version=1 if controllers else 2) for level in (own, *own.parents)]
    total = psutil.virtual_memory().total
    return [cgroup for cgroup in found if cgroup.limit_file.exists() and (cgroup.limit() or total) < total]


def tightest_pool(cgroups: list[Cgroup]) -> Pool:
    """Of these cgroups and the machine, the one with the least room left."""
    machine = psutil.virtual_memory()
    pools = [Pool(str(cgroup.folder), cgroup.used(), limit) for cgroup in cgroups if (limit := cgroup.limit())]
    pools.append(Pool("machine", machine.total - machine.available, machine.total))
    return min(pools, key=lambda pool: pool.headroom)


class Footprint:
    """What this process holds, plus what each of its workers has gained since it was first seen.

    A forked worker begins with its parent's pages, so adding whole sizes would count those once for each worker.
    """

    def __init__(self) -> None:
        self._first_sizes: dict[int, int] = {}

    def read(self) -> int:
        sizes = {}
        for worker in multiprocessing.active_children():
            with suppress(OSError, psutil.Error):  # it has just ended
                sizes[worker.pid or 0] = _held(worker.pid or 0)
        self._first_sizes = {pid: self._first_sizes.get(pid, size) for pid, size in sizes.items()}
        return _held(os.getpid()) + sum(sizes.values()) - sum(self._first_sizes.values())


def _held(pid: int) -> int:
    """A process's resident bytes, without mapped files where the system tells them apart."""
    if psutil.LINUX:
        with io.FileIO(f"/proc/{pid}/status") as status:  # in every step, so without pathlib's and a buffer's cost
            if sizes := _HELD.search(status.readall()):
                return 1024 * (int(sizes[1]) + int(sizes[2]))
    return psutil.Process(pid).memory_info().rss
