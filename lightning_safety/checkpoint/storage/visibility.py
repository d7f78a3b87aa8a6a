"""Seeing what another machine has just made. NFS and bucket mounts may remember a missing name for a minute."""

import os
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from lightning_safety.checkpoint.storage.paths import AnyPath

PATIENCE = 75  # seconds: nfs(5) lets a client keep a folder's attributes, and so its missing names, for 60


def look_again(path: AnyPath) -> None:
    """Opening a folder has an NFS client ask the server about it, and forget its missing names if it has changed."""
    if isinstance(path, Path) and not os.path.lexists(path):
        for parent in reversed(path.parents):
            with suppress(OSError):
                os.scandir(parent).close()


def is_visible(path: AnyPath) -> bool:
    """Whether this rank can see what rank 0 sees. It waits only while the file system itself says that it is there."""
    look_again(path)
    if not isinstance(path, Path) or path.exists():
        return path.exists()
    with ExitStack() as undo:
        for name in (*reversed(path.parents), path):
            if _could_make(name):
                undo.callback(remove_if_empty, name)
                if name == path:
                    return False
        if is_there := path.exists():  # a mounted bucket lets us make a folder that it has, and then shows its contents
            undo.pop_all()
        return is_there


def require_visible(made_by_rank_zero: AnyPath) -> None:
    if not is_visible(made_by_rank_zero):
        raise OSError("Not every rank can see what rank 0 writes there")


def make_folder(folder: AnyPath) -> None:
    """``mkdir(exist_ok=True)`` alone would fail on a folder that is there, but hidden."""
    look_again(folder)
    if isinstance(folder, Path):
        for name in (*reversed(folder.parents), folder):
            _could_make(name)
    folder.mkdir(parents=True, exist_ok=True)


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _could_make(folder: Path) -> bool:
    """No cache answers ``mkdir``. So it tells a hidden name from one that this machine does not share."""
    deadline = time.monotonic() + PATIENCE
    while not os.path.lexists(folder) and time.monotonic() < deadline:
        try:
            folder.mkdir()
            return True
        except FileExistsError:
            time.sleep(0.1)
        except OSError:
            break
    return False
