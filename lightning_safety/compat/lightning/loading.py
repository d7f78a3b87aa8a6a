"""Where Lightning reads and writes a checkpoint without our strategy, and takes it for granted that it is one file.

Each ``route_*`` function changes Lightning's classes for good. A function that it is given returns None for whatever
is none of its business, and Lightning's own code then runs as ever.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

from lightning.fabric.utilities.data import has_iterable_dataset
from lightning.fabric.utilities.optimizer import _optimizer_to_device
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.trainer.connectors.data_connector import _get_distributed_sampler
from lightning.pytorch.utilities.data import _update_dataloader
from torch.utils.data import DataLoader, DistributedSampler

from lightning_safety.compat.intercept import intercepted
from lightning_safety.compat.lightning.checkpoints import folders_of_last
from lightning_safety.compat.lightning.loop.samplers import samplers
from lightning_safety.compat.lightning.namespaces import in_both, matching

Checkpoint = dict[str, Any]
optimizer_to_device = _optimizer_to_device


@dataclass
class _AlreadyRead:
    checkpoint: Checkpoint


def route_load_from_checkpoint(
    read: Callable[[Any, Any, Any, Any, Mapping[str, Any]], Checkpoint | None],
    read_rest: Callable[[LightningModule, Any, Any], Checkpoint],
) -> None:
    """``read`` gets the class, the path, ``map_location``, ``hparams_file`` and the other keyword arguments.

    ``read_rest`` gets the module, the path and ``map_location``, once the module has its model.
    """
    on_built: ContextVar[Callable[[Any], None] | None] = ContextVar("on_built", default=None)

    def build(
        stock: Any, cls: Any, path: Any, /, map_location: Any, hparams_file: Any, *args: Any, **given: Any
    ) -> Any:
        def complete(module: Any, hook: Callable[[Checkpoint], None], checkpoint: Checkpoint) -> None:
            checkpoint.update(read_rest(module, path, map_location))
            hook(checkpoint)

        def watch(module: Any) -> None:
            until_loaded.enter_context(intercepted(module, "on_load_checkpoint", partial(complete, module)))

        checkpoint = read(cls, path, map_location, hparams_file, given)
        with ExitStack() as until_loaded:
            until_loaded.callback(on_built.reset, on_built.set(None if checkpoint is None else watch))
            source = path if checkpoint is None else _AlreadyRead(checkpoint)
            return stock(cls, source, map_location, hparams_file, *args, **given)

    def meet(stock: Any, method: str, module: Any, *args: Any) -> bool:
        """The first that Lightning does with the module that it has built is to ask for ``configure_model``."""
        if (watch := on_built.get()) is not None:
            watch(module)
        return stock(method, module, *args)

    def load(stock: Any, source: Any, *args: Any, **kwargs: Any) -> Checkpoint:
        return source.checkpoint if isinstance(source, _AlreadyRead) else stock(source, *args, **kwargs)

    in_both(LightningModule, lambda kind: _wrap(_file_of(kind), "_load_from_checkpoint", build))
    in_both(LightningDataModule, lambda kind: _wrap(_file_of(kind), "_load_from_checkpoint", build))
    in_both(LightningModule, lambda kind: _wrap(_file_of(_file_of(kind)._load_from_checkpoint), "pl_load", load))
    in_both(LightningModule, lambda kind: _wrap(_file_of(_file_of(kind)._load_from_checkpoint), "is_overridden", meet))


def route_ckpt_path(read: Callable[[Strategy, Any], Checkpoint | None]) -> None:
    """For the strategies that read single files."""

    def load(stock: Any, strategy: Strategy, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Checkpoint:
        checkpoint = read(strategy, checkpoint_path)
        return stock(strategy, checkpoint_path, *args, **kwargs) if checkpoint is None else checkpoint

    in_both(Strategy, lambda kind: _wrap(kind, "load_checkpoint", load))


def reads_single_files(strategy: Strategy) -> bool:
    return type(strategy).load_checkpoint is matching(strategy, Strategy).load_checkpoint


def route_last(choose: Callable[[Trainer, dict[str, str]], str | None]) -> None:
    """``choose`` gets the ``folders_of_last``."""

    def find(stock: Any, callback: Any, trainer: Trainer) -> set[str]:
        chosen = choose(trainer, folders_of_last(callback, trainer))
        return {chosen} if chosen else stock(callback, trainer)

    in_both(ModelCheckpoint, lambda kind: _wrap(kind, "_find_last_checkpoints", find))


def route_single_file_saves(around: Callable[[Callable[[Any], None], Any], None]) -> None:
    """``around`` gets a function that writes the file to any path, and the path that was asked for."""

    def save_checkpoint(stock: Any, plugin: Any, checkpoint: Checkpoint, path: Any, *args: Any, **kwargs: Any) -> None:
        """By this name, the watchdog knows a thread that is saving."""
        around(lambda target: stock(plugin, checkpoint, target, *args, **kwargs), path)

    in_both(TorchCheckpointIO, lambda kind: _wrap(kind, "save_checkpoint", save_checkpoint))


@contextmanager
def distributed_order_until(trainer: Trainer, epoch: int) -> Iterator[None]:
    """Up to the end of that epoch, a single device trains in the order that Lightning's sampler gives several."""
    loop: Any = trainer.fit_loop
    put_back: list[Callable[[], None]] = []

    def reordered(loader: Any) -> Any:
        is_eligible = isinstance(loader, DataLoader) and not has_iterable_dataset(loader)
        if not is_eligible or any(isinstance(sampler, DistributedSampler) for sampler in samplers(loader)):
            return loader
        sampler = _get_distributed_sampler(loader, True, trainer.overfit_batches, num_replicas=1, rank=0)  # type: ignore[attr-defined]
        return matching(trainer, _update_dataloader)(loader, sampler)

    def before_first_iterator(stock: Callable[[], None]) -> None:
        if trainer.current_epoch <= epoch:
            loaders = loop._combined_loader
            put_back.append(partial(setattr, loaders, "flattened", loaders.flattened))
            loaders.flattened = [reordered(loader) for loader in loaders.flattened]
        stock()

    def restore() -> None:
        while put_back:
            put_back.pop()()

    def begin_epoch(stock: Callable[[], None]) -> None:
        if trainer.current_epoch > epoch:
            restore()
        stock()

    with (
        intercepted(loop, "_load_combined_loader_states", before_first_iterator),
        intercepted(loop, "on_advance_start", begin_epoch),
    ):
        yield
    restore()


def adds_distributed_samplers(trainer: Trainer) -> bool:
    """Whether it would, if it had several devices."""
    return trainer._accelerator_connector.use_distributed_sampler


def progress_within_epoch(checkpoint: Mapping[str, Any], accumulated: int) -> dict[str, int] | None:
    """The last optimizer step, by the loops' state. None at an epoch's end, and if the loaders know their own place.

    Lightning would count on from there, but read the epoch's first batches again and leave out its last ones.
    """
    if (fit := checkpoint.get("loops", {}).get("fit_loop")) is None or fit["state_dict"].get("combined_loader"):
        return None
    batches, epochs = fit["epoch_loop.batch_progress"], fit["epoch_progress"]["current"]
    if batches["is_last_batch"] or not (done := batches["current"]["processed"]):
        return None
    has_left_the_epoch = epochs["processed"] == epochs["started"]  # as when max_steps has cut it short
    unstepped = done % accumulated
    logged = fit["epoch_loop.state_dict"].get("_batches_that_stepped", 0)
    return {
        "epoch": epochs["started"] - 1,
        "batches": done - unstepped,
        "total_batches": batches["total"]["processed"] - unstepped,
        "logger_step": logged + (not has_left_the_epoch and not unstepped),
    }


def progress_at_epoch_end(checkpoint: Mapping[str, Any], trainer: Trainer) -> dict[str, int] | None:
    """The start of the next epoch, if the checkpoint is from after an epoch's last batch and Lightning would miss it.

    Lightning 2.4 would train on a batch of the finished epoch again. With ``max_steps``, later ones still go through
    an epoch that has ended once more, count it twice, and so shuffle the next one otherwise.
    """
    if (fit := checkpoint.get("loops", {}).get("fit_loop")) is None or fit["state_dict"].get("combined_loader"):
        return None
    batches, epochs = fit["epoch_loop.batch_progress"], fit["epoch_progress"]["current"]
    if not batches["is_last_batch"] or batches["current"]["ready"] != batches["current"]["processed"]:
        return None
    has_left_the_epoch = epochs["processed"] == epochs["started"]
    counts_twice = has_left_the_epoch and trainer.max_steps != -1
    if hasattr(trainer.fit_loop.epoch_loop, "restarted_on_train_batch_end") and not counts_twice:
        return None
    logged = fit["epoch_loop.state_dict"].get("_batches_that_stepped", 0)
    return {
        "epoch": epochs["started"],
        "batches": 0,
        "total_batches": batches["total"]["processed"],
        "logger_step": logged + (not has_left_the_epoch),
    }


def _file_of(thing: Any) -> Any:
    return sys.modules[thing.__module__]


def _wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    stock = getattr(owner, name)

    @wraps(stock)
    def call(*args: Any, **kwargs: Any) -> Any:
        return around(stock, *args, **kwargs)

    setattr(owner, name, call)
