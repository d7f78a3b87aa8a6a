"""What each ``ModelCheckpoint`` has to know about its folder before training starts."""

import os
from collections.abc import Iterable
from functools import partial

from lightning.pytorch import Trainer

from lightning_safety.checkpoint.storage.folder import follow
from lightning_safety.checkpoint.storage.paths import AnyPath, is_taken, locate
from lightning_safety.checkpoint.storage.trial import can_replace_a_file, try_folder
from lightning_safety.compat.lightning.checkpoints import model_checkpoints, note_step_as_saved
from lightning_safety.distributed.host_group import HostGroup


def try_folders(trainer: Trainer, hosts: HostGroup) -> None:
    for callback in model_checkpoints(trainer):
        if callback.dirpath and (callback.save_top_k or callback.save_last) and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            try_folder(locate(callback.dirpath), hosts)
            if hosts.first(partial(_must_stay, callback.last_model_path, str(callback.dirpath))):
                callback.last_model_path = ""


def _must_stay(last: str, folder: str) -> bool:
    """Whether it is another strategy's file, in whose place nothing can safely put a folder."""
    return last.startswith(folder) and locate(last).is_file() and not can_replace_a_file(locate(folder))


def carry_on_from(trainer: Trainer, path: AnyPath, hosts: HostGroup) -> None:
    """Give the callbacks that wrote the checkpoint at ``path`` what they had learnt by writing it."""
    for callback in model_checkpoints(trainer):
        written = (callback.last_model_path, callback.best_model_path, *callback.best_k_models)
        if hosts.first(partial(_is_among, path, written, str(callback.dirpath))):
            note_step_as_saved(callback, trainer.global_step)
        # Its first checkpoint is written before it has a "last" one, which it would then take for another run's.
        last = os.path.join(callback.dirpath or "", f"{callback.CHECKPOINT_NAME_LAST}{callback.FILE_EXTENSION}")  # noqa: PTH118
        if callback.save_last and not callback.last_model_path and locate(last).parent == path.parent:
            callback.last_model_path = last if hosts.first(partial(is_taken, locate(last))) else ""


def _is_among(path: AnyPath, names: Iterable[str], folder: str) -> bool:
    """Only names in the callback's own folder are looked up. Others are an earlier run's, and may be out of reach."""
    return follow(path) in (follow(locate(name)) for name in names if name and name.startswith(folder))
