"""Where each rank's Trainer decides for itself. A point is an object and the name of its method."""

import re
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

Point = tuple[Any, str]


def before_metrics_are_collected(trainer: Trainer) -> list[Point]:
    """These follow the last hook of a batch and of an epoch, in every loop that logs."""
    return [(trainer._logger_connector, "on_batch_end"), (trainer._logger_connector, "on_epoch_end")]


def end_of_batches(trainer: Trainer) -> Point:
    """From here on, logged values are read as the epoch's."""
    return trainer._logger_connector, "epoch_end_reached"


def hooks_that_may_stop(trainer: Trainer) -> list[Point]:
    """These run hooks outside batches and epochs' ends, after which a loop reads ``trainer.should_stop``."""
    fit = trainer.fit_loop
    return [(fit, "on_run_start"), (fit, "on_advance_start"), (fit.epoch_loop.val_loop, "_on_evaluation_end")]


def optimization(trainer: Trainer) -> list[Point]:
    """These run ``training_step``, and the backward and the optimizer's step that go with it."""
    epoch = trainer.fit_loop.epoch_loop
    return [(epoch.automatic_optimization, "run"), (epoch.manual_optimization, "run")]


def timed_validation(trainer: Trainer) -> list[Point]:
    """Where a ``val_check_interval`` that is a duration is compared with the rank's own clock, if there is one."""
    is_timed = getattr(trainer, "_val_check_time_interval", None) is not None
    return [(trainer.fit_loop.epoch_loop, "_should_check_val_fx")] if is_timed else []


def scheduler_monitor(trainer: Trainer) -> Point:
    return trainer.fit_loop.epoch_loop, "_get_monitor_value"


def checkpoint_metrics(callback: ModelCheckpoint) -> Point:
    return callback, "_monitor_candidates"


def stopping_metrics(callback: EarlyStopping) -> Point:
    """It is given the very dict from which the callback then takes its metric."""
    return callback, "_validate_condition_metric"


def metrics_used_by(callback: ModelCheckpoint) -> list[str]:
    """The one that it monitors, and those in the names of its files."""
    named = re.findall(r"\{(.*?)[:}]", f"{callback.filename or ''}{callback.CHECKPOINT_NAME_LAST}")
    return named if callback.monitor is None else [callback.monitor, *named]
