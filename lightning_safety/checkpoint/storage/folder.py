"""Changes to a folder of checkpoints. Each takes effect in one rename, so a kill leaves the old state or the new.

What is half written or half deleted lies in a hidden *draft* folder beside the checkpoints. Several jobs may work in
one folder, and no file lock is used, since many cluster file systems have none, or only within each node. Instead, data
are never deleted while the draft that they came from exists, and a draft is renamed before anyone else clears it.
"""

import os
import shutil
import socket
import time
import zlib
from contextlib import closing, suppress
from pathlib import Path
from uuid import uuid4

import psutil

from lightning_safety.checkpoint.storage.manifest import DATA_PATTERN, DATA_PREFIX, MANIFEST, Manifest

DRAFT_PREFIX = ".partial-"
OWNER, REPLACED = "owner", "replaced"
ABANDONED_AFTER = 3600  # seconds without a write, after which a draft is debris even if we cannot see its process


class Draft:
    """Room in which to prepare a change to ``target``. Closing it deletes all that was not published."""

    def __init__(self, target: Path) -> None:
        token = uuid4().hex[:12]
        self.target = target
        self.folder = target.parent / f"{DRAFT_PREFIX}{token}-{_machine()}-{os.getpid()}"
        self.entry = self.folder / "entry"
        self.data = self.entry / f"{DATA_PREFIX}{token}"
        self.folder.mkdir(parents=True)
        try:
            (self.folder / OWNER).write_bytes(os.fsencode(target.name))
        except OSError:
            shutil.rmtree(self.folder, ignore_errors=True)
            raise

    def publish(self, manifest: Manifest) -> None:
        """Make the files in ``data`` the checkpoint at ``target``, in place of any that is there."""
        write_file(self.entry / MANIFEST, manifest.to_json().encode())
        _sync(self.data)
        if not _is_folder(self.target):
            _sync(self.entry)
            try:
                self.swap_in()
                return
            except OSError:
                if not (_is_folder(self.target) and self.entry.exists()):  # or another job has just come first
                    raise
        # No rename replaces a folder that has files in it. So the new data move in beside the old, and the manifest
        # switches from one to the other.
        self.data.rename(self.target / self.data.name)
        _sync(self.target)
        (self.entry / MANIFEST).replace(self.target / MANIFEST)
        _sync(self.target)

    def swap_in(self) -> None:
        """Move ``entry`` to ``target``. A folder and a link or file cannot replace each other in one rename."""
        if os.path.lexists(self.target) and (_is_folder(self.target) or _is_folder(self.entry)):
            self.target.rename(self.folder / REPLACED)
        self.entry.replace(self.target)
        _sync(self.target.parent)

    def close(self) -> None:
        _clear(self.folder)


def remove(path: Path) -> None:
    if os.path.lexists(path):
        with closing(Draft(path)) as draft:
            path.rename(draft.entry)


def link(path: Path, to: Path) -> None:
    with closing(Draft(path)) as draft:
        draft.entry.symlink_to(os.path.relpath(to, path.parent))
        draft.swap_in()


def is_linked(path: Path) -> bool:
    """Whether a link beside ``path`` leads to it."""
    return any(other != path and other.resolve() == path.resolve() for other in path.parent.glob("*"))


def sweep(folder: Path) -> None:
    """Delete what killed jobs left in ``folder``."""
    for draft in list(folder.glob(f"{DRAFT_PREFIX}*")):
        with suppress(OSError):  # its owner, or another job, has cleared it meanwhile
            if _is_abandoned(draft):
                # If its owner lives after all, that one's save now fails, and cannot publish half of its files.
                _clear(draft.rename(folder / f"{DRAFT_PREFIX}{uuid4().hex[:12]}"))


def require_visible(made_by_rank_zero: Path) -> None:
    """NFS remembers for a minute that a name did not exist, unless the folder that holds it is opened again."""
    if not made_by_rank_zero.is_dir():
        for parent in reversed(made_by_rank_zero.parents):
            with suppress(OSError):
                os.scandir(parent).close()
    if not made_by_rank_zero.is_dir():
        raise OSError("Not every rank can see what rank 0 writes there")


def write_file(file: Path, content: bytes) -> None:
    with file.open("wb") as stream:
        stream.write(content)
        stream.flush()
        os.fsync(stream.fileno())


def _clear(draft: Path) -> None:
    """Delete the data that the draft's target no longer names, or never came to name, and then the draft."""
    with suppress(OSError, ValueError):
        target = draft.parent / os.fsdecode((draft / OWNER).read_bytes())
        if os.path.lexists(draft / REPLACED) and not os.path.lexists(target):  # between the two renames of swap_in
            (draft / REPLACED).rename(target)
        # In this order: data whose draft is gone can no longer become current, so the manifest's word is then final.
        without_draft = [data for data in target.glob(DATA_PATTERN) if _drafts_of(data, draft.parent) <= {draft}]
        current = Manifest.of(target).data
        for data in without_draft:
            if data.name != current:
                shutil.rmtree(data)
    shutil.rmtree(draft, ignore_errors=True)


def _drafts_of(data: Path, folder: Path) -> set[Path]:
    return set(folder.glob(f"{DRAFT_PREFIX}{data.name.removeprefix(DATA_PREFIX)}*"))


def _is_abandoned(draft: Path) -> bool:
    match draft.name.removeprefix(DRAFT_PREFIX).split("-"):
        case [_, machine, pid] if pid.isdecimal():
            if machine == _machine() and not _is_running(int(pid)):
                return True
            return time.time() - max(path.lstat().st_mtime for path in (draft, *draft.rglob("*"))) > ABANDONED_AFTER
    return True


def _machine() -> str:
    """The same for processes that can see each other's ids. Containers may share a host name and still not do that."""
    namespace = Path("/proc/self/ns/pid")
    return f"{zlib.crc32(f'{socket.gethostname()} {namespace.exists() and namespace.readlink()}'.encode()):08x}"


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return not isinstance(error, psutil.NoSuchProcess)


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _sync(folder: Path) -> None:
    """Make the folder's entries outlast a power cut, where the file system can."""
    descriptor = os.open(folder, os.O_RDONLY)
    with suppress(OSError):
        os.fsync(descriptor)
    os.close(descriptor)
