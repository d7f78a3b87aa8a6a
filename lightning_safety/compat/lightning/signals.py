"""Lightning's signal handlers, and how it finds the checkpoint of a run that a signal has stopped."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector

from lightning_safety.compat.lightning.namespaces import in_both


def handler_registration(trainer: Trainer) -> tuple[Any, str]:
    """The method that installs Lightning's handlers, after ``on_fit_start``.

    It first notes the handlers of all signals, and Lightning puts those back however the run ends.
    """
    return trainer._signal_connector, "register_signal_handlers"


def sigterm_poll(trainer: Trainer) -> tuple[Any, str] | None:
    """The method by which newer Lightning broadcasts, before every batch, whether its own handler saw a SIGTERM."""
    loop, name = trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor"
    return (loop, name) if hasattr(loop, name) else None


def next_requeue_path(trainer: Trainer) -> str:
    """The checkpoint that Lightning will load by itself when SLURM starts the job again."""
    return trainer._checkpoint_connector.hpc_save_path(trainer.default_root_dir)


def cluster_environment(trainer: Trainer) -> Any:
    """The strategy of a single device has none, though Lightning requeues its job all the same."""
    return trainer._accelerator_connector.cluster_environment


def has_last(callback: ModelCheckpoint, trainer: Trainer) -> bool:
    """Whether ``ckpt_path="last"`` would find anything in this callback's folder."""
    return bool(callback._find_last_checkpoints(trainer))


def widen_search_for_last(extra: Callable[[Trainer], Sequence[Callback]]) -> None:
    """Have ``ckpt_path="last"`` also look in the folder of each ``ModelCheckpoint`` that ``extra`` gives.

    This is done to the class, since the path is resolved before any hook of a callback.
    """
    in_both(_CheckpointConnector, partial(_widen, extra))


def _widen(extra: Callable[[Trainer], Sequence[Callback]], stock: Any) -> None:
    parse = stock._parse_ckpt_path

    def parse_widely(connector: Any, state_fn: Any, ckpt_path: Any, *args: Any, **kwargs: Any) -> Any:
        trainer, callbacks = connector.trainer, connector.trainer.callbacks
        if ckpt_path == "last":
            trainer.callbacks = [*callbacks, *extra(trainer)]
        try:
            return parse(connector, state_fn, ckpt_path, *args, **kwargs)
        finally:
            trainer.callbacks = callbacks

    stock._parse_ckpt_path = parse_widely
