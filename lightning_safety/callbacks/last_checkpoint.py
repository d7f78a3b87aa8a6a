"""Where a stopping run saves, so that the next one finds the checkpoint with ``ckpt_path="last"``.

Lightning looks only in the folders of the Trainer's ``ModelCheckpoint`` callbacks. There may be none, and by default
the folder is that of the logger's version, which is new in every run. Then we use a folder that stays.
"""

import itertools
import os
from pathlib import Path
from weakref import WeakSet

import torch
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_safety.compat.lightning_signals import has_last

_follow_the_logger: WeakSet[ModelCheckpoint] = WeakSet()


def lasting_keepers(trainer: Trainer) -> list[ModelCheckpoint]:
    """The callbacks whose folder is the same in the next run. This can be told only before their first ``setup``."""
    keepers = [callback for callback in trainer.checkpoint_callbacks if isinstance(callback, ModelCheckpoint)]
    _follow_the_logger.update(keeper for keeper in keepers if keeper.dirpath is None and trainer.loggers)
    return [keeper for keeper in keepers if keeper not in _follow_the_logger]


def stand_in_keeper(trainer: Trainer) -> ModelCheckpoint | None:
    """One for ``default_root_dir/checkpoints``, unless the Trainer has a lasting one of its own."""
    return None if lasting_keepers(trainer) else ModelCheckpoint(f"{trainer.default_root_dir}/checkpoints")


def extra_keepers(trainer: Trainer) -> list[ModelCheckpoint]:
    """Where else ``ckpt_path="last"`` has to look.

    A checkpoint in a folder that stays may have been overtaken by a run that saved under its logger's version.
    """
    extra = [stand_in] if (stand_in := stand_in_keeper(trainer)) else []
    follows = any(keeper in _follow_the_logger for keeper in trainer.checkpoint_callbacks)
    if not (follows and any(has_last(keeper, trainer) for keeper in extra + lasting_keepers(trainer))):
        return extra
    root = f"{trainer.loggers[0].save_dir or trainer.default_root_dir}/{trainer.loggers[0].name}"
    versions = files.ls(root, detail=False) if (files := get_filesystem(root)).isdir(root) else []
    return extra + [ModelCheckpoint(f"{root}/{Path(version).name}/checkpoints") for version in versions]


def save_last(trainer: Trainer) -> str:
    """Save under the name that a ``ModelCheckpoint`` gives its last checkpoint. All ranks call this."""
    keeper = stand_in_keeper(trainer) or max(lasting_keepers(trainer), key=lambda keeper: bool(keeper.save_last))
    figures = trainer.callback_metrics | {
        "epoch": torch.tensor(trainer.current_epoch),
        "step": torch.tensor(trainer.global_step),
    }
    # Only this run's own is overwritten, and never a link, which stands for a checkpoint that is to be kept.
    is_link = keeper.save_last == "link"
    own = [] if is_link else [keeper.last_model_path, os.fspath(trainer.ckpt_path or "")]
    for version in itertools.chain([None], itertools.count(keeper.STARTING_VERSION)):
        path = keeper.format_checkpoint_name(figures, keeper.CHECKPOINT_NAME_LAST, version)
        if path in own or not keeper.file_exists(path, trainer):
            break
    if not is_link:
        keeper.last_model_path = path
    trainer.save_checkpoint(path, weights_only=False)
    return path
