"""Trying a folder before step 1, so that one that cannot take checkpoints does not fail hours into the run."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from lightning_safety.checkpoint.storage import folder
from lightning_safety.distributed.host_group import HostGroup


class UnusableFolderError(OSError, ValueError):
    """The file system's failure, and a refusal of the run's settings."""


def try_folder(parent: Path, hosts: HostGroup, links: bool) -> None:
    """Do on all ranks what a save does, with a few bytes, and leave nothing behind."""
    try:
        with ExitStack() as cleanup:
            room = hosts.first(lambda: cleanup.enter_context(trial_room(parent, links)))
            with hosts.fail_together(), _needing("Use a folder that all nodes share and can write to"):
                folder.require_visible(room)
                folder.write_file(room / str(hosts.rank), b"trial")
            hosts.first(cleanup.close)
    except OSError as error:
        raise UnusableFolderError(f"The folder {parent} cannot take checkpoints: {error}") from None


@contextmanager
def trial_room(parent: Path, links: bool = False) -> Iterator[Path]:
    """A temporary folder in ``parent``, in which this process has been able to write, rename and, if asked, link."""
    with ExitStack() as cleanup:
        with _needing("Use a folder that is writable and has room"):
            for new in reversed([path for path in (parent, *parent.parents) if not path.exists()]):
                cleanup.callback(_remove_if_empty, new)
            draft = cleanup.enter_context(closing(folder.Draft(parent / "trial")))
            draft.data.mkdir(parents=True)
            for name in ("old", "new"):
                folder.write_file(draft.data / name, b"trial")
        with _needing("A save needs renames, which bucket mounts often lack: use a disk or a network file system"):
            (draft.data / "new").replace(draft.data / "old")
            room = draft.data.rename(draft.folder / "room")
        if links:
            with _needing('save_last="link" needs symbolic links: use save_last=True'):
                (room / "link").symlink_to("old")
        yield room


@contextmanager
def _needing(remedy: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(f"{error.strerror or error}. {remedy}.") from error


def _remove_if_empty(path: Path) -> None:
    with suppress(OSError):
        path.rmdir()
