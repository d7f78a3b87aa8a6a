"""Removing and linking the checkpoints in a folder, each in a single step."""

import os
import posixpath
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from lightning_safety.checkpoint.storage.drafts import Draft
from lightning_safety.checkpoint.storage.manifest import DATA_PATTERN, LINK, MANIFEST, MOST_LINKS, pointer, stated
from lightning_safety.checkpoint.storage.paths import AnyPath, is_taken, remove_tree


def remove(path: AnyPath) -> None:
    if not is_taken(path):
        return
    with ExitStack() as drafts:
        names = [data.name for data in path.glob(DATA_PATTERN)]
        draft, *_ = [drafts.enter_context(closing(Draft(path, name))) for name in names or [""]]
        if draft.entry is not None:
            os.rename(str(path), draft.entry)  # noqa: PTH104
            return
        if not path.is_symlink() and (path / MANIFEST).exists():
            (path / MANIFEST).unlink()
        remove_tree(path)


def link(path: AnyPath, to: AnyPath) -> None:
    """A symbolic link or, where there are none, a folder whose manifest points to ``to``."""
    with closing(Draft(path)) as draft:
        if draft.entry is not None and _symlink(draft.entry, os.path.relpath(str(to), str(path.parent))):
            draft.swap_in()
        else:
            draft.publish(pointer(draft.make_room().name, posixpath.relpath(str(to), str(path))))


def link_target(path: AnyPath) -> AnyPath | None:
    """Where a link of either kind leads, in its ``canonical`` form. None for anything else."""
    if isinstance(path, Path) and path.is_symlink():
        return canonical(path.parent / path.readlink())
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError, ValueError, KeyError, TypeError):
        return canonical(path / stated(path)[LINK])
    return None


def follow(path: AnyPath) -> AnyPath:
    """The checkpoint that ``path`` stands for, at the end of all links."""
    for _ in range(MOST_LINKS):
        if (target := link_target(path)) is None:
            break
        path = target
    return canonical(path)


def canonical(path: AnyPath) -> AnyPath:
    """With the links in its folders resolved, as ``ModelCheckpoint`` has them."""
    return path.parent.resolve() / path.name


def is_linked(path: AnyPath) -> bool:
    """Whether a link beside ``path`` leads to it."""
    return canonical(path) in map(link_target, path.parent.glob("[!.]*"))


def _symlink(path: Path, to: str) -> bool:
    with suppress(OSError):
        path.symlink_to(to)
    return path.is_symlink()
