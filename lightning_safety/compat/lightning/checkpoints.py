"""Where ``ModelCheckpoint`` goes to the file system itself, past the strategy."""

import os
import sys
from collections.abc import Callable, Mapping
from copy import copy
from datetime import datetime, timezone
from functools import partial, wraps
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Protocol

from fsspec.core import url_to_fs
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector

from lightning_safety.compat.lightning.namespaces import either, in_both

if TYPE_CHECKING:
    from lightning_safety.checkpoint.storage.paths import AnyPath

BOOKKEEPING = (
    "best_k_models",
    "best_model_path",
    "best_model_score",
    "kth_best_model_path",
    "kth_value",
    "last_model_path",
    "_last_checkpoint_saved",
)
SAVES, REMOVAL = ("_save_topk_checkpoint", "_save_last_checkpoint"), "_remove_checkpoint"


class CheckpointStore(Protocol):
    """What answers in place of the file system."""

    def find_last(self, folders: Mapping[str, str], by_name: Callable[[], set[str]]) -> set[str]: ...

    def find_requeue(self, highest: str) -> str | None: ...

    def has(self, filepath: str) -> bool: ...

    def may_remove(self, filepath: str, folder: str) -> bool: ...

    def link(self, filepath: str, to: str) -> None: ...


def route_through(store_of: Callable[[Strategy], CheckpointStore | None]) -> None:
    """Have every ``ModelCheckpoint`` ask its strategy's store. Under a strategy that has none, it works as ever.

    This is done to the class, since ``ckpt_path="last"`` is resolved before a strategy gets to see the callbacks.
    """
    in_both(ModelCheckpoint, partial(_route, store_of))
    in_both(ModelCheckpoint, partial(_route_file_urls, store_of))
    in_both(_CheckpointConnector, partial(_route_connector, store_of))
    forget_failed_saves(lambda trainer, _: store_of(trainer.strategy) is not None)


def _route(store_of: Callable[[Strategy], CheckpointStore | None], stock: Any) -> None:
    find, link, exists = stock._find_last_checkpoints, stock._link_checkpoint, stock.file_exists
    should_remove, stock_setup = stock._should_remove_checkpoint, stock.setup

    def find_by_name(callback: Any, trainer: Any) -> set[str]:
        """Lightning drops the protocol of a URL here, and then looks for the checkpoint on the local disk."""
        folder, found = str(callback._ModelCheckpoint__resolve_ckpt_dir(trainer)), find(callback, trainer)
        return {os.path.join(folder, os.path.basename(path)) for path in found} if "://" in folder else found  # noqa: PTH118, PTH119

    def find_last(callback: Any, trainer: Any) -> set[str]:
        if store := store_of(trainer.strategy):
            # All folders at once, since Lightning would choose among them by their times of change.
            return store.find_last(folders_of_last(callback, trainer), partial(find_by_name, callback, trainer))
        return find_by_name(callback, trainer)

    @wraps(stock_setup)
    def setup(callback: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
        """Lightning refuses ``save_last="link"`` for a URL."""
        save_last = callback.save_last
        if save_last == "link" and store_of(trainer.strategy):
            callback.save_last = True
        try:
            stock_setup(callback, trainer, *args, **kwargs)
        finally:
            callback.save_last = save_last

    def link_last(trainer: Any, filepath: str, linkpath: str) -> None:
        if store := store_of(trainer.strategy):
            return store.link(linkpath, to=filepath)
        return link(trainer, filepath, linkpath)

    def file_exists(callback: Any, filepath: str, trainer: Any) -> bool:
        store = store_of(trainer.strategy)
        return store.has(filepath) if store else exists(callback, filepath, trainer)

    def should_remove_checkpoint(callback: Any, trainer: Any, previous: str, current: str) -> bool:
        if store := store_of(trainer.strategy):
            return previous != current and store.may_remove(previous, callback.dirpath)
        return should_remove(callback, trainer, previous, current)

    stock._find_last_checkpoints, stock._link_checkpoint = find_last, staticmethod(link_last)
    stock.file_exists, stock._should_remove_checkpoint, stock.setup = file_exists, should_remove_checkpoint, setup


def _route_file_urls(store_of: Callable[[Strategy], CheckpointStore | None], stock: Any) -> None:
    """Lightning takes ``file:///runs`` for a relative path, before the callback knows its strategy."""
    stock_init, stock_resolve = stock._ModelCheckpoint__init_ckpt_dir, stock._ModelCheckpoint__resolve_ckpt_dir

    def init(callback: Any, dirpath: Any, filename: str | None) -> None:
        stock_init(callback, dirpath, filename)
        if str(dirpath).startswith("file://"):
            callback._meant_folders = {callback.dirpath: os.path.realpath(url_to_fs(dirpath)[1])}

    def resolve(callback: Any, trainer: Any) -> Any:
        folder, meant = stock_resolve(callback, trainer), getattr(callback, "_meant_folders", {})
        return meant[folder] if folder in meant and store_of(trainer.strategy) else folder

    stock._ModelCheckpoint__init_ckpt_dir, stock._ModelCheckpoint__resolve_ckpt_dir = init, resolve


def _route_connector(store_of: Callable[[Strategy], CheckpointStore | None], stock: Any) -> None:
    highest = stock._hpc_resume_path.fget

    def requeue_path(connector: Any) -> str | None:
        path, store = highest(connector), store_of(connector.trainer.strategy)
        return store.find_requeue(path) if path and store else path

    stock._hpc_resume_path = property(requeue_path)
    vars(sys.modules[stock.__module__])["get_filesystem"] = _with_times_for_folders


def _with_times_for_folders(candidate: str) -> Any:
    """The connector asks each candidate for "last" when it was changed. In a store, only files can tell."""
    files = get_filesystem(candidate)
    if "://" not in str(candidate) or not files.isdir(candidate):
        return files
    never = datetime.fromtimestamp(0, timezone.utc)
    changed = max(map(files.modified, files.find(candidate, maxdepth=1)), default=never)
    return SimpleNamespace(exists=lambda _: True, modified=lambda _: changed)


def forget_failed_saves(applies: Callable[[Trainer, Exception], bool]) -> None:
    """``ModelCheckpoint`` notes a checkpoint as its best or last before it saves. Undo that after these errors."""

    def guard(save: Callable[..., None]) -> Callable[..., None]:
        def guarded(callback: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
            before = bookkeeping(callback)
            try:
                save(callback, trainer, *args, **kwargs)
            except Exception as error:
                if applies(trainer, error):
                    vars(callback).update(before)
                raise

        return guarded

    def guard_saves(stock: type) -> None:
        for name in SAVES:
            setattr(stock, name, guard(getattr(stock, name)))

    in_both(ModelCheckpoint, guard_saves)


def bookkeeping(callback: ModelCheckpoint) -> dict[str, Any]:
    """A copy of the attributes in which it notes its checkpoints."""
    return {name: copy(getattr(callback, name, None)) for name in BOOKKEEPING}


def model_checkpoints(trainer: Trainer) -> list[ModelCheckpoint]:
    return [callback for callback in trainer.checkpoint_callbacks if isinstance(callback, either(ModelCheckpoint))]


def folders_of_last(callback: ModelCheckpoint, trainer: Trainer) -> dict[str, str]:
    """The folder of this callback and of each of the Trainer's, with the pattern of the names of its "last"."""
    callbacks: list[Any] = [callback, *model_checkpoints(trainer)]
    return {
        each._ModelCheckpoint__resolve_ckpt_dir(trainer): f"{each.CHECKPOINT_NAME_LAST}*{each.FILE_EXTENSION}"
        for each in callbacks
    }


def before_restore(trainer: Trainer, look: Callable[[Any], None]) -> None:
    """In the run that is starting, call ``look`` with the checkpoint's path, or with None if Lightning found none."""
    connector: Any = trainer._checkpoint_connector

    def resume_start(checkpoint_path: Any = None, *args: Any, **kwargs: Any) -> None:
        del connector.resume_start
        look(checkpoint_path)
        connector.resume_start(checkpoint_path, *args, **kwargs)

    connector.resume_start = resume_start


def note_step_as_saved(callback: ModelCheckpoint, step: int) -> None:
    """Keep the callback from saving this step again."""
    callback._last_global_step_saved = step


def is_for_requeue(path: "AnyPath") -> bool:
    """Whether Lightning's SLURM handler saves here, and will have the job killed as soon as the call returns."""
    return path.name.startswith("hpc_ckpt_")


def supersedes(path: "AnyPath", earlier: "AnyPath") -> bool:
    """Whether both were saved for requeues of one run. The one that a run was loaded from may be another run's."""
    is_beside = path.parent.resolve() == earlier.parent.resolve() and path.name != earlier.name
    return is_beside and is_for_requeue(path) and is_for_requeue(earlier)


def end_of_training(trainer: Trainer) -> tuple[Any, str]:
    """The method that calls all ``on_train_end`` hooks, with its owner."""
    return trainer.fit_loop, "on_run_end"
