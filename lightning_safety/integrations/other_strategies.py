"""Our checkpoints without our strategy: in ``load_from_checkpoint``, on a single device and under DDP.

Importing this teaches Lightning to read them. Any other path is left to Lightning's own code.
"""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.trainer.states import TrainerFn

from lightning_safety.checkpoint.contents import OPTIMIZERS
from lightning_safety.checkpoint.hyperparameters import DISPENSABLE
from lightning_safety.checkpoint.interop.last import last_in
from lightning_safety.checkpoint.interop.whole import device_for, is_ours, read_hyperparameters, read_whole
from lightning_safety.checkpoint.optimizer import set_optimizer_state
from lightning_safety.checkpoint.randomness import was_shuffled_for_ranks
from lightning_safety.checkpoint.storage import folder
from lightning_safety.checkpoint.storage.drafts import Draft
from lightning_safety.checkpoint.storage.paths import AnyPath, locate
from lightning_safety.compat.intercept import intercepted
from lightning_safety.compat.lightning import loading
from lightning_safety.compat.lightning.namespaces import either
from lightning_safety.strategies.checkpointing import METRICS, POSITION, require_same_count, warn_of
from lightning_safety.strategies.precision import ShardedPrecision
from lightning_safety.strategies.resume import Position, ResumeState

_FOR_A_RESUME = (OPTIMIZERS, POSITION, METRICS)
_ABOUT_THE_RUN = ("pytorch-lightning_version", "global_step", "epoch")


def _ours(given: Any) -> AnyPath | None:
    """A web server may answer to any name, and a plugin may have paths of its own that fsspec cannot open."""
    if isinstance(given, str | os.PathLike) and not os.fspath(given).startswith(("http://", "https://")):
        with suppress(ImportError, OSError, ValueError):
            return path if is_ours(path := locate(given)) else None
    return None


def _read_to_build(
    kind: Any, given: Any, map_location: Any, hparams_file: Any, arguments: Mapping[str, Any]
) -> dict[str, Any] | None:
    if (path := _ours(given)) is None:
        return None
    if issubclass(kind, either(LightningDataModule)):
        wanted = (*_ABOUT_THE_RUN, kind.CHECKPOINT_HYPER_PARAMS_NAME, kind.__qualname__)
        checkpoint = read_whole(path, lambda name: name in wanted, device=device_for(map_location))
    else:
        checkpoint = read_whole(path, lambda name: name in (*_ABOUT_THE_RUN, kind.CHECKPOINT_HYPER_PARAMS_NAME))
    if hparams_file is not None or checkpoint.get(kind.CHECKPOINT_HYPER_PARAMS_NAME) in arguments:
        return checkpoint  # all of them are replaced
    entries = kind.CHECKPOINT_HYPER_PARAMS_KEY, kind.CHECKPOINT_HYPER_PARAMS_TYPE
    return checkpoint | read_hyperparameters(path, *entries, arguments)


def _read_for_module(module: LightningModule, given: Any, map_location: Any) -> dict[str, Any]:
    unwanted = (*_ABOUT_THE_RUN, *_FOR_A_RESUME, *DISPENSABLE)
    return read_whole(locate(given), lambda name: name not in unwanted, module, device=device_for(map_location))


def _read_to_restore(strategy: Strategy, given: Any) -> dict[str, Any] | None:
    if (path := _ours(given)) is None:
        return None
    assert strategy.lightning_module is not None
    module, trainer = strategy.lightning_module, strategy.lightning_module.trainer
    is_fitting = trainer.state.fn == TrainerFn.FITTING
    checkpoint = read_whole(path, lambda name: is_fitting or name not in _FOR_A_RESUME, module, trainer.global_rank)
    if ShardedPrecision.__name__ in checkpoint:
        checkpoint[type(strategy.precision_plugin).__qualname__] = checkpoint.pop(ShardedPrecision.__name__)
    if is_fitting:
        _Resume(trainer)
    return checkpoint


class _Resume:
    """Does in one call of ``fit`` what our strategy does for a resume, once the optimizers exist."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._until_teardown = trainer, ExitStack()
        self._intercept("load_optimizer_state_dict", self._load_optimizers)
        self._intercept("teardown", self._teardown)

    def _intercept(self, name: str, around: Callable[..., None]) -> None:
        self._until_teardown.enter_context(intercepted(self._trainer.strategy, name, around))

    def _load_optimizers(self, _: Callable[..., None], checkpoint: Mapping[str, Any]) -> None:
        trainer, optimizers = self._trainer, self._trainer.optimizers
        require_same_count(checkpoint, optimizers)
        for optimizer, state in zip(optimizers, checkpoint[OPTIMIZERS], strict=True):
            set_optimizer_state(optimizer, trainer.lightning_module, state)
            loading.optimizer_to_device(optimizer, trainer.strategy.root_device)
        if POSITION in checkpoint:
            self._go_to(Position(**checkpoint[POSITION]), checkpoint[METRICS])

    def _go_to(self, position: Position, metrics: dict[str, Any]) -> None:
        trainer = self._trainer
        state = ResumeState(trainer, trainer.world_size)
        state.resume(position, metrics)
        self._until_teardown.callback(state.stop)

        def start(on_train_start: Callable[[], None]) -> None:
            on_train_start()
            state.start()

        self._intercept("on_train_start", start)
        # In the loader's own order, the rest of the epoch would repeat some samples and miss others.
        is_within_epoch = position.batches and not position.out_of_batches
        if is_within_epoch and was_shuffled_for_ranks(position.random) and loading.adds_distributed_samplers(trainer):
            self._until_teardown.enter_context(loading.distributed_order_until(trainer, position.epoch))

    def _teardown(self, teardown: Callable[[], None]) -> None:
        self._until_teardown.close()
        teardown()


def _choose_last(trainer: Trainer, folders: Mapping[str, str]) -> str | None:
    """Our newest checkpoint, unless another strategy has carried on from there. Our strategy looks for itself."""
    if not loading.reads_single_files(trainer.strategy):
        return None
    found, passed_over = last_in(folders)
    if found is None or not (is_ours(found) or found.is_file()):
        return None
    warn_of(passed_over)
    return str(found)


def _save_file(write: Callable[[Any], None], given: Any) -> None:
    """Lightning would move the file *into* a folder of the same name. Ours goes only when its successor is whole."""
    if (path := _ours(given)) is None:
        write(given)
        return
    with closing(Draft(path)) as draft:
        if draft.entry is not None:
            write(draft.entry)
            draft.swap_in()
            return
    beside = str(path.parent / f"{path.name}.new")  # where folders cannot be renamed
    write(beside)
    folder.remove(path)
    get_filesystem(beside).mv(beside, str(path))


loading.route_load_from_checkpoint(_read_to_build, _read_for_module)
loading.route_ckpt_path(_read_to_restore)
loading.route_last(_choose_last)
loading.route_single_file_saves(_save_file)
