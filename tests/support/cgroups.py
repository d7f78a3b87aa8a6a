"""Folders that look like the kernel's cgroup files."""

from lightning_safety.measure import host_memory

MIB = 2**20


def mount(monkeypatch, folder, membership):
    """Make ``folder`` stand for /sys/fs/cgroup, and ``membership`` for /proc/self/cgroup."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "membership").write_text(membership)
    monkeypatch.setattr(host_memory, "CGROUPS", folder)
    monkeypatch.setattr(host_memory, "MEMBERSHIP", folder / "membership")


def write_v2(folder, limit, held, cache=0):
    """Sizes are in MiB, and a limit of None is no limit."""
    statistics = f"anon {held * MIB}\nfile {cache * MIB}\nactive_file {cache * MIB // 4}\n"
    statistics += f"inactive_file {cache * MIB * 3 // 4}\nslab_reclaimable 0\n"
    files = {"max": "max" if limit is None else limit * MIB, "current": (held + cache) * MIB, "stat": statistics}
    _write(folder, files)


def write_v1(folder, limit, held, cache=0):
    statistics = f"active_file 0\ntotal_active_file {cache * MIB // 4}\ntotal_inactive_file {cache * MIB * 3 // 4}\n"
    limit = 9223372036854771712 if limit is None else limit * MIB
    _write(folder, {"limit_in_bytes": limit, "usage_in_bytes": (held + cache) * MIB, "stat": statistics})


def _write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / f"memory.{name}").write_text(f"{content}\n")
