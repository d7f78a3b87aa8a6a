"""Where ``ModelCheckpoint`` goes to the file system itself, past the strategy."""

import os
from collections.abc import Callable
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import Strategy

from lightning_safety.compat.lightning.namespaces import either, in_both

BOOKKEEPING = (
    "best_k_models",
    "best_model_path",
    "best_model_score",
    "kth_best_model_path",
    "kth_value",
    "last_model_path",
)


class CheckpointStore(Protocol):
    """What answers in place of the file system."""

    def newest(self, *folders: str) -> Path | None: ...

    def was_found_as_last(self, filepath: str) -> bool: ...

    def is_being_saved(self, filepath: str) -> bool: ...

    def link(self, filepath: str, to: str) -> None: ...


def route_through(store_of: Callable[[Strategy], CheckpointStore | None]) -> None:
    """Have every ``ModelCheckpoint`` ask its strategy's store. Under a strategy that has none, nothing changes.

    This is done to the class, since ``ckpt_path="last"`` is resolved before a strategy gets to see the callbacks.
    """
    in_both(ModelCheckpoint, partial(_route, store_of))
    forget_failed_saves(lambda trainer, _: store_of(trainer.strategy) is not None)


def _route(store_of: Callable[[Strategy], CheckpointStore | None], stock: Any) -> None:
    find, link, exists = stock._find_last_checkpoints, stock._link_checkpoint, stock.file_exists
    should_remove = stock._should_remove_checkpoint

    def find_last(callback: Any, trainer: Any) -> set[str]:
        if store := store_of(trainer.strategy):
            # All folders at once, since Lightning would choose among them by their times of change.
            callbacks: list[Any] = [callback, *model_checkpoints(trainer)]
            if newest := store.newest(*{each._ModelCheckpoint__resolve_ckpt_dir(trainer) for each in callbacks}):
                return {str(newest)}
        return find(callback, trainer)

    def link_last(trainer: Any, filepath: str, linkpath: str) -> None:
        if store := store_of(trainer.strategy):
            return store.link(linkpath, to=filepath)
        return link(trainer, filepath, linkpath)

    def file_exists(callback: Any, filepath: str, trainer: Any) -> bool:
        store = store_of(trainer.strategy)
        return (store is not None and store.is_being_saved(filepath)) or exists(callback, filepath, trainer)

    def should_remove_checkpoint(callback: Any, trainer: Any, previous: str, current: str) -> bool:
        """Lightning spares the checkpoint that the user resumed from. One that "last" chose would stay for good."""
        if (store := store_of(trainer.strategy)) and store.was_found_as_last(previous):
            return previous != current and Path(callback.dirpath).absolute() in Path(previous).absolute().parents
        return should_remove(callback, trainer, previous, current)

    stock._find_last_checkpoints, stock._link_checkpoint = find_last, staticmethod(link_last)
    stock.file_exists, stock._should_remove_checkpoint = file_exists, should_remove_checkpoint


def forget_failed_saves(applies: Callable[[Trainer, Exception], bool]) -> None:
    """``ModelCheckpoint`` notes a checkpoint as its best or last before it saves. Undo that after these errors."""

    def guard(save: Callable[..., None]) -> Callable[..., None]:
        def guarded(callback: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
            before = {name: copy(getattr(callback, name, None)) for name in BOOKKEEPING}
            try:
                save(callback, trainer, *args, **kwargs)
            except Exception as error:
                if applies(trainer, error):
                    vars(callback).update(before)
                raise

        return guarded

    def guard_saves(stock: type) -> None:
        for name in ("_save_topk_checkpoint", "_save_last_checkpoint"):
            setattr(stock, name, guard(getattr(stock, name)))

    in_both(ModelCheckpoint, guard_saves)


def model_checkpoints(trainer: Trainer) -> list[ModelCheckpoint]:
    return [callback for callback in trainer.checkpoint_callbacks if isinstance(callback, either(ModelCheckpoint))]


def last_in_folder(callback: ModelCheckpoint) -> str:
    """The latest of ``last.ckpt``, ``last-v1.ckpt`` and so on in the callback's folder, or an empty string."""
    found = Path(callback.dirpath or "").glob(f"{callback.CHECKPOINT_NAME_LAST}*{callback.FILE_EXTENSION}")
    return str(max(found, key=lambda path: path.lstat().st_mtime, default=""))


def before_restore(trainer: Trainer, look: Callable[[Any], None]) -> None:
    """In the run that is starting, call ``look`` with the checkpoint's path, or with None if Lightning found none."""
    connector: Any = trainer._checkpoint_connector

    def resume_start(checkpoint_path: Any = None, *args: Any, **kwargs: Any) -> None:
        del connector.resume_start
        look(checkpoint_path)
        connector.resume_start(checkpoint_path, *args, **kwargs)

    connector.resume_start = resume_start


def carry_on_from(trainer: Trainer, path: Path) -> None:
    """Give the callbacks that wrote the checkpoint at ``path`` what they had learnt by writing it."""
    for callback in model_checkpoints(trainer):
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


def supersedes(path: Path, earlier: Path) -> bool:
    """Whether both were saved for requeues of one run. The one that a run was loaded from may be another run's."""
    is_beside = path.parent.resolve() == earlier.parent.resolve() and path.name != earlier.name
    return is_beside and is_for_requeue(path) and is_for_requeue(earlier)
