"""The hooks that tell a rank's recorder where it is."""

import logging
import platform
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch.multiprocessing.spawn import ProcessException, ProcessRaisedException
from typing_extensions import override

from lightning_safety.callbacks._shared.monitor import health_summary
from lightning_safety.callbacks._shared.protocol import step_control
from lightning_safety.callbacks._shared.records.journal import beginning_of, open_journal
from lightning_safety.callbacks._shared.records.reconnecting import connect_afresh
from lightning_safety.callbacks._shared.records.recorder import START_UP, Recorder
from lightning_safety.callbacks._shared.records.restarts import GaveUp, local_root, shared_name
from lightning_safety.compat.intercept import intercepted
from lightning_safety.compat.lightning.loop.fetching import end_of_batch
from lightning_safety.compat.lightning.namespaces import extends_both
from lightning_safety.compat.lightning.start import before_connecting, count_nodes
from lightning_safety.diagnosis import records
from lightning_safety.diagnosis.redaction import redact
from lightning_safety.report.writing import new_name

log = logging.getLogger(__name__)

TRAINING, SAVING, FINISHING = "the training step", "a checkpoint's save", "the end of training"

# Kept here and not on the callbacks, which may be pickled or copied at any time.
_recorders: WeakKeyDictionary[Trainer, Recorder] = WeakKeyDictionary()


def _entering(phase: str, with_batch: bool = False) -> Callable[..., None]:
    """A hook with which this phase begins."""

    def hook(self: Callback, trainer: Trainer, pl_module: LightningModule, *args: Any, **_: Any) -> None:
        if recorder := _recorders.get(trainer):
            # A fit starts up until its first batch: it may yet build its loader, and read past finished batches.
            is_starting = recorder.position[0] == START_UP and trainer.state.fn == TrainerFn.FITTING
            recorder.move(START_UP if is_starting and phase != TRAINING else phase, trainer.global_step)
            recorder.hold(args[0] if with_batch else None)

    return hook


def _within_step(phase: str) -> Callable[..., None]:
    def hook(self: Callback, trainer: Trainer, *_: Any) -> None:
        if recorder := _recorders.get(trainer):
            recorder.move(phase, trainer.global_step, on_trail=False)

    return hook


@extends_both
class RecordingCallback(Callback):
    """Any number of these share one recorder for each ``fit``, ``validate``, ``test`` or ``predict``."""

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        open_journal(trainer, health_summary)
        if (recorder := recorder_of(trainer)).is_early:
            recorder.settle(_folder(trainer))

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if recorder := _recorders.pop(trainer, None):
            recorder.finish()

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        try:
            if isinstance(exception, ProcessException) and trainer not in _recorders:
                _record_for_spawned_rank(trainer, exception)
            elif not isinstance(exception, GaveUp):  # the records to read are those of the attempt before
                recorder_of(trainer).fail(exception)
                self._after_failure(trainer, recorder_of(trainer), exception)
            elif recorder := _recorders.get(trainer):
                recorder.finish()
        except Exception as error:  # whatever is broken by now, our own trouble must not take the run's error's place
            log.warning("Rank %s could not report its failure: %r", trainer.global_rank, error)
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        if self is [callback for callback in callbacks if isinstance(callback, RecordingCallback)][-1]:
            _recorders.pop(trainer, None)

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        recorder_of(trainer).record.layout = _layout(trainer)  # the strategy has only now decided on it

    def _after_failure(self, trainer: Trainer, recorder: Recorder, exception: BaseException) -> None:
        """The rank's last record has been written."""

    on_train_epoch_start = _entering("the start of an epoch")
    on_train_batch_start = _entering(TRAINING, with_batch=True)
    on_before_backward = _within_step("backward")
    on_after_backward = _within_step("the optimizer's step")
    on_train_batch_end = _entering("the wait for a training batch")
    on_train_epoch_end = _entering("the end of an epoch")
    on_train_end = _entering(FINISHING)

    on_validation_start = on_test_start = on_predict_start = _entering("the start of an evaluation")
    on_validation_batch_start = _entering("an evaluation step", with_batch=True)
    on_test_batch_start = on_predict_batch_start = on_validation_batch_start
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _entering("the wait for an evaluation batch")
    on_validation_epoch_end = on_test_epoch_end = on_predict_epoch_end = _entering("the end of an evaluation")


def recorder_of(trainer: Trainer, is_early: bool = False) -> Recorder:
    """The recorder of the run under way, started if need be."""
    if trainer not in _recorders:
        folder = _reports(trainer) / new_name() if is_early else _folder(trainer)
        recorder = Recorder(folder, trainer.global_rank, trainer.world_size, trainer.strategy.root_device, is_early)
        recorder.record.layout, recorder.record.versions = _layout(trainer), _versions()
        recorder.until_the_end.enter_context(intercepted(trainer, "save_checkpoint", partial(_save, recorder, trainer)))
        recorder.until_the_end.enter_context(intercepted(*end_of_batch(trainer), partial(_stay, recorder)))
        _recorders[trainer] = recorder
    return _recorders[trainer]


def _save(recorder: Recorder, trainer: Trainer, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """No hook marks the end of a save, nor the start of one that holds only weights."""
    interrupted = recorder.position[0]
    if interrupted != START_UP:
        recorder.move(SAVING, trainer.global_step)
    save(*args, **kwargs)
    recorder.move(interrupted, trainer.global_step)


def _stay(recorder: Recorder, end_batch: Callable[[], None]) -> None:
    """A rank that has run out of evaluation batches runs no hooks, but it makes progress with the others."""
    end_batch()
    recorder.move(recorder.position[0], recorder.record.step)


def _folder(trainer: Trainer) -> Path:
    beginning = beginning_of(trainer)
    return _reports(trainer) / (beginning.name if beginning else shared_name(trainer))


def _reports(trainer: Trainer) -> Path:
    return local_root(trainer) / records.FOLDER


def _layout(trainer: Trainer) -> dict[str, str | int]:
    layout: dict[str, object] = {"strategy": type(trainer.strategy).__name__, "precision": trainer.precision}
    layout["nodes"] = count_nodes(trainer)
    if control := step_control(trainer):
        layout |= vars(control.options)
    return {name: value for name, value in layout.items() if isinstance(value, str | int)}


def _versions() -> dict[str, str]:
    names = ("torch", "lightning", "pytorch_lightning", "transformers", "peft")
    loaded = [sys.modules[name] for name in names if name in sys.modules]
    return {"python": platform.python_version()} | {module.__name__: str(module.__version__) for module in loaded}


def _record_for_spawned_rank(trainer: Trainer, exception: ProcessException) -> None:
    """Under ``ddp_spawn``, only the parent hears of a rank's exception."""
    runs = sorted(_reports(trainer).glob("*/"))
    if isinstance(exception, ProcessRaisedException) and runs:
        record = records.read(runs[-1] / f"rank{exception.error_index}.json")
        record.errors = [redact(str(exception), ())]
        record.write(runs[-1])


def _prepare_for_restarts(trainer: Trainer) -> None:
    if any(isinstance(callback, RecordingCallback) for callback in trainer.callbacks):  # type: ignore[attr-defined]
        connect_afresh(trainer)


before_connecting(_prepare_for_restarts)
