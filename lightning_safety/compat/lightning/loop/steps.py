"""What Lightning's training loop knows and does not tell its callbacks."""

import math
from datetime import timedelta
from typing import Any

from lightning.pytorch import Trainer

Method = tuple[Any, str]


def is_accumulating(trainer: Trainer) -> bool:
    """Whether the current batch ends without an optimizer step."""
    return trainer.fit_loop._should_accumulate()


def is_last_of_its_loop(trainer: Trainer) -> bool:
    """During a batch: whether the epoch is known to end with it."""
    is_last_step = trainer.global_step + 1 == trainer.max_steps and not is_accumulating(trainer)
    return is_last_step or trainer.fit_loop.epoch_loop._num_ready_batches_reached()


def logger_step(trainer: Trainer) -> int:
    """The current step as loggers number it. Unlike ``global_step``, it counts one for any number of optimizers."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def steps_left(trainer: Trainer) -> float:
    """The steps after the one that has just ended, or infinity if the run has no known end."""
    by_steps = by_epochs = math.inf
    if trainer.max_steps >= 0 and trainer.global_step:
        by_steps = (trainer.max_steps - trainer.global_step) * (logger_step(trainer) + 1) / trainer.global_step
    batches, window = trainer.num_training_batches, trainer.accumulate_grad_batches
    if trainer.max_epochs is not None and trainer.max_epochs >= 0 and math.isfinite(batches):
        in_this_epoch = math.ceil((batches - trainer.fit_loop.epoch_loop.batch_progress.current.ready) / window)
        by_epochs = in_this_epoch + (trainer.max_epochs - trainer.current_epoch - 1) * math.ceil(batches / window)
    return max(0, min(by_steps, by_epochs))


def interruptions(trainer: Trainer) -> list[Method]:
    """The methods whose time is not training: a save, a validation run, and the hooks at an epoch's start and end."""
    loop = trainer.fit_loop
    between_epochs = [(loop, "on_advance_start"), (loop, "on_advance_end")]
    return [(trainer, "save_checkpoint"), (loop.epoch_loop.val_loop, "run"), *between_epochs]


def batch_is_processed(trainer: Trainer) -> Method:
    """The method that is called after a batch's work, and before any ``on_train_batch_end`` can save or stop."""
    return trainer.fit_loop.epoch_loop.batch_progress, "increment_processed"


def around_fetch(trainer: Trainer) -> tuple[Method, Method]:
    """The methods that are called just before and just after the training loader is asked for a batch."""
    loop = trainer.fit_loop.epoch_loop
    return (loop, "_on_before_fetch"), (loop, "_on_after_fetch")


def collective_timeout(trainer: Trainer) -> timedelta | None:
    return getattr(trainer.strategy, "_timeout", None)


def count_batch_as_done(trainer: Trainer) -> None:
    """For a run that saves in ``on_train_batch_end`` and then stops. Lightning 2.4 would resume one batch early."""
    loop = trainer.fit_loop.epoch_loop
    if not hasattr(loop, "restarted_on_train_batch_end"):
        loop.batch_progress.increment_completed()
        loop._batches_that_stepped += 1
