"""Which checkpoint a run goes on from, and that all ranks mean the same one."""

from collections.abc import Iterable
from contextlib import suppress

from lightning_safety.checkpoint.contents import OPTIMIZERS, rank_file
from lightning_safety.checkpoint.load import read_entries
from lightning_safety.checkpoint.storage.drafts import is_unfinished
from lightning_safety.checkpoint.storage.folder import follow, link_target
from lightning_safety.checkpoint.storage.manifest import DATA_PATTERN, FOREIGN_REST, MANIFEST, Manifest
from lightning_safety.checkpoint.storage.paths import AnyPath, Url, changed_at, is_taken, size_of
from lightning_safety.checkpoint.storage.visibility import is_visible, look_again
from lightning_safety.diagnosis.ranks import name_ranks
from lightning_safety.distributed.host_group import HostGroup, ranks_by


def newest(folders: Iterable[AnyPath]) -> tuple[AnyPath | None, list[str]]:
    """The resumable checkpoint that was saved last, and what is wrong with each damaged one that is passed over.

    A damaged checkpoint is returned, for loading to refuse, if it is known to be the latest or there is no other.
    A store that fails raises an ``OSError``, since what it holds may well be whole.
    """
    whole: dict[AnyPath, Manifest] = {}
    damaged: dict[AnyPath, str] = {}
    for folder in (folders := list(folders)):
        look_again(folder)
    for path in sorted((path for folder in folders for path in folder.glob("[!.]*")), key=str):
        try:
            if _is_meant_as_checkpoint(path) and (manifest := Manifest.of(path)).resumable:
                whole[path] = manifest
        except (OSError, ValueError) as error:
            if is_outage(path, error):
                raise
            damaged[path] = str(error)
    # Retention spares the name that a run was resumed from, so of a checkpoint's names we give the link.
    best = max(whole, key=lambda path: (whole[path].saved_at, link_target(path) is not None), default=None)
    for path in damaged:
        if _is_there(path) and (best is None or _is_ahead_of(path, best / whole[best].data, whole[best].step)):
            return path, []
    return best, list(damaged.values())


def is_outage(path: AnyPath, error: Exception) -> bool:
    """Whether the error is the store's, and says nothing about the checkpoint."""
    return isinstance(path, Url) and not isinstance(error, ValueError | FileNotFoundError)


def finished_requeue(path: AnyPath) -> AnyPath | None:
    """Lightning resumes a SLURM job from the ``hpc_ckpt_N.ckpt`` with the highest number, even if it is unfinished."""
    if not is_unfinished(path):
        return path
    finished = (other for other in path.parent.glob("hpc_ckpt_*.ckpt") if not is_unfinished(other))
    return max(finished, key=lambda other: (len(other.name), other.name), default=None)


def require_same_checkpoint(path: AnyPath | None, hosts: HostGroup) -> None:
    """Each rank has looked for the checkpoint by itself. One that found none would start afresh, and all would hang."""
    expected = hosts.first(lambda: _identity(path))
    if expected is not None and path is not None:
        with suppress(OSError):
            is_visible(path)  # which waits until this machine has forgotten that it was missing
    own = _identity(path)
    if not hosts.any([own != expected])[0]:
        return
    paths, identities = zip(*hosts.gather((path, own)), strict=True)
    ranks = ranks_by(identities)
    findings = []
    for identity, group in ranks.items():
        its_path = paths[group[0]]
        what = "no checkpoint" if its_path is None else f"{its_path} ({identity or 'not there'})"
        findings.append(f"{name_ranks(group[:4])}{' and others' * (len(group) > 4)} found {what}")
    raise ValueError(
        f"The ranks do not see the same checkpoint: {'; '.join(findings)}. Keep checkpoints in a folder that all nodes "
        "share, and that no other running job saves to."
    )


def _identity(path: AnyPath | None) -> str | None:
    """What copies of one checkpoint have in common, wherever each node keeps its own."""
    try:
        if path is None or not path.exists():
            return None
        if path.is_file():
            return f"{size_of(path)} bytes"
        manifest = Manifest.of(path)
    except (OSError, ValueError) as error:
        return "unreadable" if isinstance(error, OSError) else "damaged"
    return f"step {manifest.step}, {manifest.data}"


def _is_meant_as_checkpoint(path: AnyPath) -> bool:
    if path.is_file() or is_unfinished(path):
        return False
    has_the_name = path.suffix == ".ckpt" and not (path / FOREIGN_REST).is_file()
    return has_the_name or is_taken(path / MANIFEST) or any(path.glob(DATA_PATTERN))


def _is_there(damaged: AnyPath) -> bool:
    with suppress(OSError):
        return follow(damaged).is_dir()
    return False


def _is_ahead_of(damaged: AnyPath, data: AnyPath, step: int) -> bool:
    """Whether it was written later and got further. Neither is enough: copies get new times, and runs start over."""
    for file in damaged.glob(f"{DATA_PATTERN}/{rank_file(0)}"):
        with suppress(Exception):  # damaged bytes can make an unpickler raise anything
            entries = read_entries(file, lambda name: name in ("global_step", OPTIMIZERS))
            is_later = changed_at(file) >= changed_at(data / rank_file(0))
            if is_later and OPTIMIZERS in entries and entries["global_step"] > step:
                return True
    return False
