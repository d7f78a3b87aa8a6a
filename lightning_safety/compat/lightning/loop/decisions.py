"""Where each rank's Trainer decides for itself. A point is an object and the name of its method."""

import re
from typing import Any

from lightning.pytorch.callbacks import ModelCheckpoint

Point = tuple[Any, str]

CHECKPOINT_METRICS = "_monitor_candidates"  # of ModelCheckpoint
STOPPING_METRICS = "_validate_condition_metric"  # of EarlyStopping, which then takes its metric from the very same dict


class Points:
    def __init__(self, trainer: Any) -> None:
        logs, fit, epoch = trainer._logger_connector, trainer.fit_loop, trainer.fit_loop.epoch_loop
        # These follow the last hook of a batch and of an epoch, in every loop that logs.
        self.end_of_batch, self.end_of_epoch = (logs, "on_batch_end"), (logs, "on_epoch_end")
        self.end_of_batches = logs, "epoch_end_reached"  # from here on, logged values are read as the epoch's
        # These run hooks outside batches and epochs' ends, after which a loop reads ``trainer.should_stop``.
        self.may_stop = [(fit, "on_run_start"), (fit, "on_advance_start"), (epoch.val_loop, "_on_evaluation_end")]
        # These run ``training_step``, and the backward and the optimizer's step that go with it.
        self.optimization = [(epoch.automatic_optimization, "run"), (epoch.manual_optimization, "run")]
        # A ``val_check_interval`` that is a duration is compared with the rank's own clock.
        is_timed = getattr(trainer, "_val_check_time_interval", None) is not None
        self.timed_validation = [(epoch, "_should_check_val_fx")] if is_timed else []
        self.scheduler_monitor = epoch, "_get_monitor_value"


def metrics_used_by(callback: ModelCheckpoint) -> list[str]:
    """The one that it monitors, and those in the names of its files."""
    named = re.findall(r"\{(.*?)[:}]", f"{callback.filename or ''}{callback.CHECKPOINT_NAME_LAST}")
    return named if callback.monitor is None else [callback.monitor, *named]
