"""Changes to a folder of checkpoints. Each takes effect in one rename, so a kill leaves the old state or the new.

What is half written or half deleted lies in a hidden *draft* folder beside the checkpoints. Its owner holds a lock
that ends with the process, which tells the debris of a dead job from the work of a live one.
"""

import fcntl
import os
import shutil
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

from lightning_safety.checkpoint.manifest import DATA_PREFIX, MANIFEST, Manifest

DRAFT_PREFIX = ".partial-"
OWNER, REPLACED = "owner", "replaced"


class Draft:
    """Room in which to prepare a change to ``target``. Closing it deletes all that was not published."""

    def __init__(self, target: Path) -> None:
        token = uuid4().hex[:12]
        self.target = target
        self.folder = target.parent / f"{DRAFT_PREFIX}{token}"
        self.entry = self.folder / "entry"
        self.data = self.entry / f"{DATA_PREFIX}{token}"
        self.folder.mkdir(parents=True)
        try:
            self._owner = (self.folder / OWNER).open("wb", buffering=0)
            with suppress(OSError):  # some cluster file systems have no locks
                fcntl.lockf(self._owner, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._owner.write(os.fsencode(target.name))
        except OSError:
            shutil.rmtree(self.folder, ignore_errors=True)
            raise

    def publish(self, manifest: Manifest) -> None:
        """Make the files in ``data`` the checkpoint at ``target``, in place of any that is there."""
        write_file(self.entry / MANIFEST, manifest.to_json().encode())
        _sync(self.data)
        if _is_folder(self.target):
            # No rename replaces a folder that has files in it. So the new data move in beside the old, and the
            # manifest switches from one to the other.
            self.data.rename(self.target / self.data.name)
            _sync(self.target)
            (self.entry / MANIFEST).replace(self.target / MANIFEST)
            _sync(self.target)
        else:
            _sync(self.entry)
            self.swap_in()

    def swap_in(self) -> None:
        """Move ``entry`` to ``target``. A folder and a link or file cannot replace each other in one rename."""
        if os.path.lexists(self.target) and (_is_folder(self.target) or _is_folder(self.entry)):
            self.target.rename(self.folder / REPLACED)
        self.entry.replace(self.target)
        _sync(self.target.parent)

    def close(self) -> None:
        self._owner.close()
        _clear(self.folder)


def remove(path: Path) -> None:
    if os.path.lexists(path):
        draft = Draft(path)
        try:
            path.rename(draft.entry)
        finally:
            draft.close()


def link(path: Path, to: Path) -> None:
    draft = Draft(path)
    try:
        draft.entry.symlink_to(os.path.relpath(to, path.parent))
        draft.swap_in()
    finally:
        draft.close()


def is_linked(path: Path) -> bool:
    """Whether a link beside ``path`` leads to it."""
    return any(other != path and other.resolve() == path.resolve() for other in path.parent.glob("*"))


def sweep(folder: Path) -> None:
    """Delete what killed jobs left in ``folder``. This process must have no draft open there."""
    for draft in folder.glob(f"{DRAFT_PREFIX}*"):
        if not _is_in_use(draft):
            _clear(draft)


def newest(folder: Path) -> list[Path]:
    """The names of the checkpoint in ``folder`` that was saved last and can be resumed: its own, and links to it."""
    times = {}
    for file in folder.glob(f"*/{MANIFEST}"):
        try:
            if (manifest := Manifest.of(file.parent)).resumable:
                times[file.parent] = manifest.saved_at
        except ValueError:  # passing over it would silently go back in time; loading it says what is wrong
            times[file.parent] = file.stat().st_mtime
    return sorted(path for path, time in times.items() if time == max(times.values()))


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
        current = Manifest.of(target).data
        for data in target.glob(f"{DATA_PREFIX}{'[0-9a-f]' * 12}"):
            if data.name != current:
                shutil.rmtree(data)
    shutil.rmtree(draft, ignore_errors=True)


def _is_in_use(draft: Path) -> bool:
    try:
        with (draft / OWNER).open("r+b") as owner:
            fcntl.lockf(owner, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError | PermissionError)
    return False


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _sync(folder: Path) -> None:
    """Make the folder's entries outlast a power cut, where the file system can."""
    descriptor = os.open(folder, os.O_RDONLY)
    with suppress(OSError):
        os.fsync(descriptor)
    os.close(descriptor)
