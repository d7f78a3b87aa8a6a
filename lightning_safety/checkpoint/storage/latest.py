"""Which checkpoint a run goes on from, and that all ranks mean the same one."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from lightning_safety.checkpoint.contents import OPTIMIZERS, rank_file
from lightning_safety.checkpoint.load import read_entries
from lightning_safety.checkpoint.storage.manifest import DATA_PATTERN, MANIFEST, Manifest
from lightning_safety.diagnosis.ranks import name_ranks
from lightning_safety.distributed.host_group import HostGroup, ranks_by


def newest(folders: Iterable[Path]) -> tuple[Path | None, list[str]]:
    """The resumable checkpoint that was saved last, and what is wrong with each damaged one that is passed over.

    A damaged checkpoint is returned, for loading to refuse, if it is known to be the latest or there is no other.
    Nothing is raised here: the ranks are not yet connected, and the others would wait for this one.
    """
    whole: dict[Path, Manifest] = {}
    damaged: dict[Path, str] = {}
    for path in sorted(path for folder in folders for path in folder.glob("[!.]*")):
        try:
            if _is_meant_as_checkpoint(path) and (manifest := Manifest.of(path)).resumable:
                whole[path] = manifest
        except (OSError, ValueError) as error:
            damaged[path] = str(error)
    # Retention spares the name that a run was resumed from, so of a checkpoint's names we give the link.
    best = max(whole, key=lambda path: (whole[path].saved_at, path.is_symlink()), default=None)
    for path in damaged:
        if os.path.isdir(path) and (best is None or _is_ahead_of(path, best / whole[best].data, whole[best].step)):  # noqa: PTH112
            return path, []
    return best, list(damaged.values())


def require_same_checkpoint(path: Path | None, hosts: HostGroup) -> None:
    """Each rank has looked for the checkpoint by itself. One that found none would start afresh, and all would hang."""
    paths, identities = zip(*hosts.gather((path, _identity(path))), strict=True)
    ranks = ranks_by(identities)
    if len(ranks) == 1:
        return
    findings = []
    for identity, group in ranks.items():
        its_path = paths[group[0]]
        what = "no checkpoint" if its_path is None else f"{its_path} ({identity or 'not there'})"
        findings.append(f"{name_ranks(group[:4])}{' and others' * (len(group) > 4)} found {what}")
    raise ValueError(
        f"The ranks do not see the same checkpoint: {'; '.join(findings)}. Keep checkpoints in a folder that all nodes "
        "share, and that no other running job saves to."
    )


def _identity(path: Path | None) -> str | None:
    """What copies of one checkpoint have in common, wherever each node keeps its own."""
    try:
        if path is None or not path.exists():
            return None
        if path.is_file():
            return f"{path.stat().st_size} bytes"
        manifest = Manifest.of(path)
    except (OSError, ValueError) as error:
        return "unreadable" if isinstance(error, OSError) else "damaged"
    return f"step {manifest.step}, {manifest.data}"


def _is_meant_as_checkpoint(path: Path) -> bool:
    if path.suffix == ".ckpt":
        return not path.is_file()
    return os.path.lexists(path / MANIFEST) or any(path.glob(DATA_PATTERN))


def _is_ahead_of(damaged: Path, data: Path, step: int) -> bool:
    """Whether it was written later and got further. Neither is enough: copies get new times, and runs start over."""
    for file in damaged.glob(f"{DATA_PATTERN}/{rank_file(0)}"):
        with suppress(Exception):  # damaged bytes can make an unpickler raise anything
            entries = read_entries(file, lambda name: name in ("global_step", OPTIMIZERS))
            is_later = file.stat().st_mtime >= (data / rank_file(0)).stat().st_mtime
            if is_later and OPTIMIZERS in entries and entries["global_step"] > step:
                return True
    return False
