"""Where a stopping run saves, so that the next one finds the checkpoint with ``ckpt_path="last"``.

Lightning looks only in the folders of the Trainer's ``ModelCheckpoint`` callbacks. There may be none, and by default
the folder is that of the logger's version, which is new in every run. Then we use a folder that stays.
"""

import itertools
import os
from contextlib import suppress
from pathlib import Path
from weakref import WeakKeyDictionary, WeakSet

import torch
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_warn

from lightning_safety.callbacks._shared.protocol import step_control
from lightning_safety.checkpoint.finite import NonFiniteError
from lightning_safety.checkpoint.storage.drafts import Draft, sweep
from lightning_safety.checkpoint.storage.folder import canonical, follow
from lightning_safety.checkpoint.storage.paths import AnyPath, changed_at, locate
from lightning_safety.checkpoint.storage.trial import can_replace_a_file, trial_draft
from lightning_safety.compat.lightning.checkpoints import is_for_requeue, model_checkpoints
from lightning_safety.compat.lightning.namespaces import matching
from lightning_safety.compat.lightning.signals import has_last
from lightning_safety.measure.finite import find_non_finite

_follow_the_logger: WeakSet[ModelCheckpoint] = WeakSet()
# What ckpt_path="last" saw in the fallback's folder: an earlier stop of this run, even if it then chose a later save.
_earlier_stop: WeakKeyDictionary[Trainer, str] = WeakKeyDictionary()


def lasting_callbacks(trainer: Trainer) -> list[ModelCheckpoint]:
    """The callbacks whose folder is the same in the next run. This can be told only before their first ``setup``."""
    callbacks = model_checkpoints(trainer)
    _follow_the_logger.update(callback for callback in callbacks if callback.dirpath is None and trainer.loggers)
    return [callback for callback in callbacks if callback not in _follow_the_logger]


def extra_callbacks(trainer: Trainer) -> list[ModelCheckpoint]:
    """Where else ``ckpt_path="last"`` has to look.

    A checkpoint in a folder that stays may have been overtaken by a run that saved under its logger's version.
    """
    extra = [fallback] if (fallback := _fallback(trainer)) else []
    if fallback:
        _earlier_stop[trainer] = _last_in_folder(fallback)
    follows = any(callback in _follow_the_logger for callback in trainer.checkpoint_callbacks)
    if not (follows and any(has_last(callback, trainer) for callback in extra + lasting_callbacks(trainer))):
        return extra
    root = f"{locate(trainer.loggers[0].save_dir or trainer.default_root_dir)}/{trainer.loggers[0].name}"
    versions = files.ls(root, detail=False) if (files := get_filesystem(root)).isdir(root) else []
    searcher = matching(trainer, ModelCheckpoint)
    return extra + [searcher(f"{root}/{Path(version).name}/checkpoints") for version in versions]


def warn_if_a_stop_cannot_save(trainer: Trainer) -> None:
    """For before step 1. It is no error, since a run that is never stopped does not need the folder."""
    parent = os.fspath(_owner_of_last(trainer).dirpath or "")
    if trainer.is_global_zero and parent:
        try:
            with trial_draft(locate(parent)):
                pass
        except OSError as error:
            rank_zero_warn(f"If this run is preempted, it cannot save a checkpoint in {parent}: {error}")


def save_last(trainer: Trainer) -> str:
    """Save under the name that a ``ModelCheckpoint`` gives its last checkpoint. All ranks call this.

    It takes the place of this run's earlier one, and the callback's next takes its place, so that stops do not pile up.
    """
    if not step_control(trainer):  # our strategy checks every save
        _refuse_nan(trainer)
    callback = _owner_of_last(trainer)
    figures = trainer.callback_metrics | {
        "epoch": torch.tensor(trainer.current_epoch),
        "step": torch.tensor(trainer.global_step),
    }
    own = trainer.strategy.broadcast(_own_names(trainer, callback) if trainer.is_global_zero else [])
    for version in itertools.chain([None], itertools.count(callback.STARTING_VERSION)):
        path = callback.format_checkpoint_name(figures, callback.CHECKPOINT_NAME_LAST, version)
        if canonical(locate(path)) in own or not callback.file_exists(path, trainer):
            break
    previous, callback.last_model_path = callback.last_model_path, path
    try:
        _save_over(trainer, path)
    except Exception:
        callback.last_model_path = previous
        raise
    if previous and previous != path and locate(previous).parent == locate(path).parent:  # the name holds the step
        trainer.strategy.remove_checkpoint(previous)
    return path


def _fallback(trainer: Trainer) -> ModelCheckpoint | None:
    """One for ``default_root_dir/checkpoints``, unless the Trainer has a lasting one of its own."""
    if lasting_callbacks(trainer):
        return None
    return matching(trainer, ModelCheckpoint)(str(locate(trainer.default_root_dir) / "checkpoints"))


def _owner_of_last(trainer: Trainer) -> ModelCheckpoint:
    return _fallback(trainer) or max(lasting_callbacks(trainer), key=lambda callback: bool(callback.save_last))


def _last_in_folder(callback: ModelCheckpoint) -> str:
    """The latest of ``last.ckpt``, ``last-v1.ckpt`` and so on in the callback's folder, or an empty string."""
    with suppress(OSError):  # the search for "last" reports that, on all ranks
        found = locate(callback.dirpath or "").glob(f"{callback.CHECKPOINT_NAME_LAST}*{callback.FILE_EXTENSION}")
        return str(max(found, key=changed_at, default=""))
    return ""


def _own_names(trainer: Trainer, callback: ModelCheckpoint) -> list[AnyPath]:
    """The checkpoints of this run that a stop may save over."""
    own = [canonical(locate(name)) for name in (callback.last_model_path, _earlier_stop.get(trainer)) if name]
    with suppress(OSError):  # the save reports that, on all ranks
        if trainer.ckpt_path:  # after a requeue, a link to the one that the stop saved, or else a copy of it
            own += [canonical(resumed := locate(trainer.ckpt_path)), follow(resumed)]
            is_requeued = is_for_requeue(resumed) and resumed.parent == locate(trainer.default_root_dir)
            if is_requeued and not lasting_callbacks(trainer) and (stopped := _last_in_folder(callback)):
                own.append(canonical(locate(stopped)))
        files = [path for path in own if path.is_file()] if step_control(trainer) else []  # another strategy's
        if files and not can_replace_a_file(locate(callback.dirpath or "")):
            return [path for path in own if path not in files]
    return own


def _save_over(trainer: Trainer, path: str) -> None:
    """Replace a link itself. Other strategies would write through it, over a checkpoint that is to be kept."""
    if step_control(trainer) or not trainer.strategy.broadcast(locate(path).is_symlink()):
        trainer.save_checkpoint(path, weights_only=False)
        return
    draft = None
    if trainer.is_global_zero:
        sweep(locate(path).parent)
        draft = Draft(locate(path))
        if draft.entry is None:  # there are no renames
            draft.target.unlink()
    try:
        trainer.save_checkpoint(trainer.strategy.broadcast((draft and draft.entry) or path), weights_only=False)
        if draft and draft.entry:
            draft.swap_in()
    finally:
        if draft:
            draft.close()


def _refuse_nan(trainer: Trainer) -> None:
    trained = {name: weight for name, weight in trainer.lightning_module.named_parameters() if weight.requires_grad}
    if trainer.strategy.reduce_boolean_decision("NaN" in find_non_finite(trained).values(), all=False):
        raise NonFiniteError("No checkpoint was saved, because the weights hold NaN. Earlier checkpoints are intact.")
