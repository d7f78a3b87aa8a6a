"""Where ``ModelCheckpoint`` goes to the file system itself, past the strategy."""

import os
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint


def route_through(kind: Any) -> None:
    """Under a strategy of this kind, have every ``ModelCheckpoint`` ask it. Under any other, nothing changes.

    This is done to the class, since ``ckpt_path="last"`` is resolved before a strategy gets to see the callbacks.
    """
    stock: Any = ModelCheckpoint
    find, link, exists = stock._find_last_checkpoints, stock._link_checkpoint, stock.file_exists

    def find_last(callback: Any, trainer: Any) -> set[str]:
        if isinstance(trainer.strategy, kind):
            folder = callback._ModelCheckpoint__resolve_ckpt_dir(trainer)
            if newest := trainer.strategy._newest_checkpoint(folder):
                return {str(newest)}
        return find(callback, trainer)

    def link_last(trainer: Any, filepath: str, linkpath: str) -> None:
        if isinstance(trainer.strategy, kind):
            return trainer.strategy._link_checkpoint(linkpath, to=filepath)
        return link(trainer, filepath, linkpath)

    def file_exists(callback: Any, filepath: str, trainer: Any) -> bool:
        is_coming = isinstance(trainer.strategy, kind) and trainer.strategy._is_being_saved(filepath)
        return is_coming or exists(callback, filepath, trainer)

    stock._find_last_checkpoints, stock._link_checkpoint = find_last, staticmethod(link_last)
    stock.file_exists = file_exists


def carry_on_from(trainer: Trainer, path: Path) -> None:
    """Give the callbacks that wrote the checkpoint at ``path`` what they had learnt by writing it."""
    for callback in trainer.checkpoint_callbacks:
        if not isinstance(callback, ModelCheckpoint):
            continue
        written = (callback.last_model_path, callback.best_model_path, *callback.best_k_models)
        if path.resolve() in (Path(name).resolve() for name in written if name):
            callback._last_global_step_saved = trainer.global_step  # or it would save this step again
        # Its first checkpoint is written before it has a "last" one, which it would then take for another run's.
        last = f"{callback.dirpath}{os.sep}{callback.CHECKPOINT_NAME_LAST}{callback.FILE_EXTENSION}"
        if callback.save_last and not callback.last_model_path and Path(last).parent == path.parent:
            callback.last_model_path = last if os.path.lexists(last) else ""


def is_for_requeue(path: Path) -> bool:
    """Whether Lightning's SLURM handler saves here, and will have the job killed as soon as the call returns."""
    return path.name.startswith("hpc_ckpt_")
