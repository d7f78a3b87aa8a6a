"""Trying a folder before step 1, so that one that cannot take checkpoints does not fail hours into the run."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from lightning_safety.checkpoint.storage.drafts import Draft
from lightning_safety.checkpoint.storage.paths import AnyPath
from lightning_safety.checkpoint.storage.streams import write_file
from lightning_safety.checkpoint.storage.visibility import remove_if_empty, require_visible
from lightning_safety.distributed.host_group import HostGroup


class UnusableFolderError(OSError, ValueError):
    """The file system's failure, and a refusal of the run's settings."""


def try_folder(parent: AnyPath, hosts: HostGroup) -> None:
    """Do on all ranks what a save does, with a few bytes, and leave nothing behind."""
    try:
        with ExitStack() as cleanup:
            draft = hosts.first(lambda: cleanup.enter_context(trial_draft(parent)))
            with hosts.fail_together(), _needing("Use a folder that all nodes share and can write to"):
                require_visible(draft.folder)
                write_file(draft.folder / str(hosts.rank), b"trial")
            hosts.first(cleanup.close)
    except OSError as error:
        raise UnusableFolderError(f"The folder {parent} cannot take checkpoints: {error}") from None


def can_replace_a_file(parent: AnyPath) -> bool:
    """Whether a checkpoint can safely take a file's place: by a rename, or in a store where both can have one name."""
    with trial_draft(parent) as draft:
        if isinstance(parent, Path):
            return draft.entry is not None
        write_file(file := draft.folder / "file", b"trial")
        try:
            (file / "data").mkdir(parents=True)
            write_file(file / "data" / "file", b"trial")
        except OSError:
            return False
        file.unlink()
        return True


@contextmanager
def trial_draft(parent: AnyPath) -> Iterator[Draft]:
    """A draft in ``parent``, in which this process has been able to write, replace and delete a file."""
    with ExitStack() as cleanup:
        if isinstance(parent, Path):
            remedy = "Use a folder that is writable and has room"
        else:
            remedy = "Check the URL, and that this job has credentials that may write there"
        with _needing(remedy):
            if isinstance(parent, Path):
                for new in reversed([path for path in (parent, *parent.parents) if not path.exists()]):
                    cleanup.callback(remove_if_empty, new)
            draft = cleanup.enter_context(closing(Draft(parent / ".trial")))
            write_file(file := draft.folder / "file", b"trial")
        with _needing("Saves replace and delete files: allow both, in the bucket's policy and in the mount's options"):
            write_file(file, b"again")
            file.unlink()
        yield draft


@contextmanager
def _needing(remedy: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(f"{str(error.strerror or error).rstrip('.')}. {remedy}.") from error
