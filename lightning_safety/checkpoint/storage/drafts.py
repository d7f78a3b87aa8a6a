"""Changes to one checkpoint. Each takes effect in a single step, so a kill leaves the old state or the new.

A change begins with a hidden *draft* folder beside the checkpoint. New data get a name of their own, and count for
nothing until a manifest names them. Where folders can be renamed, they wait inside the draft, so that nothing half
written is ever seen under a checkpoint's name. In a bucket they are written in place, and the draft only marks them.

Several jobs may work in one folder, and no file lock is used, since buckets and many cluster file systems have none.
Instead, data are never deleted while the draft that they came from exists.
"""

import os
import socket
import time
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

import psutil

from lightning_safety.checkpoint.storage.manifest import (
    DATA_PATTERN,
    DATA_PREFIX,
    FOREIGN_FILES,
    MANIFEST,
    MANIFEST_COPY,
    stated,
)
from lightning_safety.checkpoint.storage.paths import AnyPath, Url, changed_at, is_taken, remove_tree
from lightning_safety.checkpoint.storage.streams import write_file

DRAFT_PREFIX = ".partial-"
OWNER, REPLACED = "owner", "replaced"
ABANDONED_AFTER = 3600  # seconds without a write, after which a draft is debris even if we cannot see its process


class Draft:
    """A change to ``target``. Closing it deletes the data that the manifest does not name by then.

    Those are new data, which go into the folder ``data``, unless the name of existing ones is given.
    """

    def __init__(self, target: AnyPath, data: str | None = None) -> None:
        data = data or f"{DATA_PREFIX}{uuid4().hex[:12]}"
        self.target = target
        self.folder = target.parent / f"{DRAFT_PREFIX}{data.removeprefix(DATA_PREFIX)}-{_machine()}-{os.getpid()}"
        self.folder.mkdir(parents=True)
        try:
            (self.folder / OWNER).write_bytes(os.fsencode(target.name))
        except OSError:
            with suppress(OSError):
                remove_tree(self.folder)
            raise
        # What takes the target's place in a rename, if there are renames.
        self.entry = self.folder / "entry" if isinstance(self.folder, Path) and _can_rename_in(self.folder) else None
        self.data = (self.entry or target) / data
        self._is_in_doubt = False

    def make_room(self) -> AnyPath:
        """Create ``data``."""
        if self.entry is None and isinstance(self.target, Path):
            if self.target.is_symlink():
                self.target.unlink()
            elif self.target.is_file():
                raise FileExistsError("A file has that name, and no folder can replace it safely here. Move it away")
        self.data.mkdir(parents=True)
        return self.data

    def publish(self, manifest: str, files: Iterable[str] = ()) -> None:
        """Make ``data``, which must hold ``files``, the checkpoint at ``target``, in place of any that is there."""
        if self.entry is None:
            self._publish_in_place(manifest.encode(), set(files))
        else:
            self._publish_by_rename(manifest.encode())

    def _publish_in_place(self, manifest: bytes, files: set[str]) -> None:
        if missing := files - {file.name for file in self.data.glob("*")}:
            raise OSError(f"{self.data / min(missing)} was written, but is not there")
        # An upload replaces the manifest whole. A mount may empty it first, and readers then turn to this copy.
        write_file(self.data / MANIFEST_COPY, manifest)
        self._is_in_doubt = True  # a write that has failed may still arrive, so its data must stay for now
        write_file(self.target / MANIFEST, manifest)
        self._is_in_doubt = False
        if isinstance(self.target, Url) and self.target.is_file():  # another strategy's, which would hide the folder
            self.target.unlink()

    def _publish_by_rename(self, manifest: bytes) -> None:
        entry, target = self._on_disk()
        data = entry / self.data.name
        write_file(entry / MANIFEST, manifest)
        _sync(data)
        if not _is_folder(target):
            _sync(entry)
            try:
                self.swap_in()
                return
            except OSError:
                if not (_is_folder(target) and entry.exists()):  # or another job has just come first
                    raise
        # No rename replaces a folder that has files in it. So the new data move in beside the old, and the manifest
        # switches from one to the other.
        data.rename(target / data.name)
        _sync(target)
        (entry / MANIFEST).replace(target / MANIFEST)
        _sync(target)

    def swap_in(self) -> None:
        """Move ``entry`` to ``target``. A folder and a link or file cannot replace each other in one rename."""
        entry, target = self._on_disk()
        if is_taken(target) and (_is_folder(target) or _is_folder(entry)):
            target.rename(entry.with_name(REPLACED))
        entry.replace(target)
        _sync(target.parent)

    def _on_disk(self) -> tuple[Path, Path]:
        assert self.entry is not None
        assert isinstance(self.target, Path)
        return self.entry, self.target

    def close(self) -> None:
        if not self._is_in_doubt:
            with suppress(OSError):  # then the draft stays, for a later sweep
                _clear(self.folder)


def is_unfinished(path: AnyPath) -> bool:
    """Whether this is no checkpoint, but a folder in a bucket whose first save or whose removal has not ended."""
    if (path / MANIFEST).exists() or not path.is_dir():
        return False
    marked = {_data_name(draft) for draft in path.parent.glob(f"{DRAFT_PREFIX}*") if _target_of(draft) == path}
    return bool(marked) and {entry.name for entry in path.glob("*")} <= marked


def sweep(folder: AnyPath) -> None:
    """Delete what killed jobs left in ``folder``."""
    drafts: list[AnyPath] = []
    with suppress(OSError):
        drafts += folder.glob(f"{DRAFT_PREFIX}*")
    for draft in drafts:
        with suppress(OSError):  # its owner, or another job, has cleared it meanwhile
            if _is_abandoned(draft):
                _clear(_taken_over(draft))


def _taken_over(draft: AnyPath) -> AnyPath:
    """If its owner lives after all, that one's save now fails. Without renames, it fails on finding its files gone."""
    if isinstance(draft, Path):
        with suppress(OSError):
            token = _data_name(draft).removeprefix(DATA_PREFIX)
            return draft.rename(draft.with_name(f"{DRAFT_PREFIX}{token}-{uuid4().hex[:12]}"))
    return draft


def _clear(draft: AnyPath) -> None:
    """Delete the data that the draft's target no longer names, or never came to name, and then the draft."""
    if target := _target_of(draft):
        if isinstance(draft, Path) and is_taken(draft / REPLACED) and not is_taken(target):  # in the midst of swap_in
            (draft / REPLACED).rename(str(target))
        # In this order: data whose draft is gone can no longer become current, so the manifest's word is then final.
        without_draft = [data for data in target.glob(DATA_PATTERN) if _drafts_of(data, draft.parent) <= {draft}]
        try:
            current = stated(target)["data"]
            unnamed = [data for data in without_draft if data.name != current]
            if current == _data_name(draft):  # it may have been saved over another strategy's folder
                unnamed += [file for pattern in FOREIGN_FILES for file in target.glob(pattern)]
        except (FileNotFoundError, NotADirectoryError):  # any others have lost their manifest, and may yet be rescued
            unnamed = [data for data in without_draft if data.name == _data_name(draft)]
        except (ValueError, KeyError, TypeError):
            unnamed = []
        for data in unnamed:
            remove_tree(data)
        with suppress(OSError):
            if target.is_dir() and not any(target.iterdir()):
                target.rmdir()
    remove_tree(draft)


def _target_of(draft: AnyPath) -> AnyPath | None:
    with suppress(FileNotFoundError, NotADirectoryError):
        if name := os.fsdecode((draft / OWNER).read_bytes()):
            return draft.parent / name
    return None


def _data_name(draft: AnyPath) -> str:
    return DATA_PREFIX + draft.name.removeprefix(DRAFT_PREFIX).partition("-")[0]


def _drafts_of(data: AnyPath, folder: AnyPath) -> set[AnyPath]:
    return set(folder.glob(f"{DRAFT_PREFIX}{data.name.removeprefix(DATA_PREFIX)}*"))


def _is_abandoned(draft: AnyPath) -> bool:
    match draft.name.removeprefix(DRAFT_PREFIX).split("-"):
        case [_, machine, pid] if pid.isdecimal():
            if machine == _machine() and not _is_running(int(pid)):
                return True
            written = [draft]
            if target := _target_of(draft):
                written += target.glob(_data_name(draft))
            return time.time() - max(map(changed_at, written)) > ABANDONED_AFTER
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


def _can_rename_in(folder: Path) -> bool:
    """Some bucket mounts rename nothing, and some only files and empty folders."""
    try:
        (trial := folder / "trial").mkdir()
        (trial / "old").touch()
        (trial / "old").replace(trial / "new")
        trial.rename(folder / "tried")
    except OSError:
        return False
    return True


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _sync(folder: Path) -> None:
    """Make the folder's entries outlast a power cut, where the file system can."""
    descriptor = os.open(folder, os.O_RDONLY)
    with suppress(OSError):
        os.fsync(descriptor)
    os.close(descriptor)
