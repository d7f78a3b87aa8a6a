"""Lightning's fit loop, as far as a resume has to read and set its position.

Lightning's own restart differs from version to version, and none goes on from the batch at which a run stopped. So we
turn it off, start the epoch as a new one, and move its counters and its loader forward ourselves.
"""

import math
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from typing import Any

from lightning.pytorch import Trainer

Around = Callable[[Callable[[], None]], None]


class FitLoop:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._fit: Any = trainer.fit_loop
        self._epoch: Any = trainer.fit_loop.epoch_loop

    def intercept(self, before_first_iterator: Callable[[], None], begin_epoch: Around, end_batch: Around) -> None:
        """``begin_epoch`` goes around the making of an epoch's iterator, which for epoch 0 was made earlier.

        ``end_batch`` goes around what follows ``on_train_batch_end``: validation, and the plateau schedulers.
        """
        self.release()
        begin, end, load = self._epoch.on_run_start, self._epoch.on_advance_end, self._fit._load_combined_loader_states

        def load_loader_states() -> None:
            before_first_iterator()
            load()

        self._fit._load_combined_loader_states = load_loader_states
        self._epoch.on_run_start = lambda fetcher: begin_epoch(partial(begin, fetcher))
        self._epoch.on_advance_end = lambda fetcher: end_batch(partial(end, fetcher))

    def release(self) -> None:
        vars(self._fit).pop("_load_combined_loader_states", None)
        vars(self._fit).pop("setup_data", None)
        vars(self._epoch).pop("on_run_start", None)
        vars(self._epoch).pop("on_advance_end", None)

    @property
    def loaders(self) -> list[Any]:
        return self._fit._combined_loader.flattened if self._fit._combined_loader is not None else []

    @property
    def has_length(self) -> bool:
        return all(math.isfinite(limit) for limit in self._fit._combined_loader.limits)

    @property
    def fetched(self) -> int | None:
        """Batches that the loader has given in this epoch: one more than were trained on, if it has no length."""
        return None if self._fit._data_fetcher is None else self._fit._data_fetcher.fetched

    @property
    def counters(self) -> dict[str, int]:
        """The batches done in this epoch and in all, and the loggers' step."""
        progress = self._epoch.batch_progress
        return {
            "batches": progress.current.processed,
            "total_batches": progress.total.processed,
            "logger_step": self._epoch._batches_that_stepped,
        }

    @property
    def epochs_ended(self) -> int:
        """Unlike ``trainer.current_epoch``, this counts the epoch from the start of ``on_train_epoch_end`` on."""
        return self._fit.epoch_progress.current.processed

    @property
    def is_between_steps(self) -> bool:
        progress = self._epoch.batch_progress.current
        return progress.ready == progress.processed and not self._epoch._should_accumulate()

    @property
    def is_out_of_batches(self) -> bool:
        return self._epoch._num_ready_batches_reached()

    @property
    def was_cut_short(self) -> bool:
        """Whether the epoch has ended in the middle of this rank's stream, because another rank's has ended."""
        return self.is_out_of_batches and (self.fetched or 0) > self.counters["batches"]

    @property
    def validates_only_to_stop(self) -> bool:
        """Whether the validation after this batch runs only because the Trainer was told to stop."""
        if not self._trainer.should_stop:
            return False
        self._trainer.should_stop = False
        is_due = self._epoch._should_check_val_fx(self._fit._data_fetcher)
        self._trainer.should_stop = True
        return not is_due

    def forget_restart(self) -> None:
        self._fit._combined_loader_states_to_load = []
        for loop in (self._fit, self._epoch, self._epoch.val_loop):
            loop._restarting = loop._loaded_from_state_dict = loop._resuming_from_checkpoint = False

    def forget_loaders(self) -> None:
        """Have them set up again, if ``trainer.estimated_stepping_batches`` has done that before the restore."""
        if self._fit._data_fetcher is not None:
            self._fit._data_fetcher.teardown()
        self._fit._combined_loader = self._fit._data_fetcher = None

    def set_up_loaders_as_in(self, epoch: int) -> None:
        """Have the next call of ``train_dataloader`` take place in an earlier epoch, from which reloads then count."""

        def set_up() -> None:
            del self._fit.setup_data
            progress = self._fit.epoch_progress.current
            now, progress.completed = progress.completed, epoch
            try:
                self._fit.setup_data()
            finally:
                progress.completed = now

        self._fit.setup_data = set_up

    def set_totals(self, epoch: int, total_batches: int, logger_step: int) -> None:
        _set_all(self._fit.epoch_progress.total, epoch)
        _set_all(self._fit.epoch_progress.current, epoch)
        _set_all(self._epoch.batch_progress.total, total_batches)
        self._epoch._batches_that_stepped = logger_step

    def skip(self, batches: int, by_reading: bool, to_the_end: bool) -> None:
        """Count the epoch's first batches as done. Unless the loader is past them already, read and drop them."""
        fetcher = self._fit._data_fetcher
        if by_reading:
            for _ in range(batches):
                next(getattr(fetcher, "iterator_wrapper", fetcher), None)  # the wrapper is a step's dataloader_iter
        else:
            fetcher.fetched += batches
        _set_all(self._epoch.batch_progress.current, batches)
        self._epoch.batch_progress.is_last_batch = to_the_end

    def end_batch(self) -> None:
        self._epoch.on_advance_end(self._fit._data_fetcher)

    def end_batch_after_validation(self) -> None:
        self._epoch.update_lr_schedulers("step", update_plateau_schedulers=True)
        self._epoch._batches_that_stepped += 1

    def end_previous_epoch(self) -> None:
        """What is left to do after ``on_train_epoch_end``."""
        self._fit.epoch_progress.current.completed -= 1
        self._epoch.update_lr_schedulers("epoch", update_plateau_schedulers=True)
        self._fit.epoch_progress.current.completed += 1


def _set_all(tracker: Any, value: int) -> None:
    for field in fields(tracker):
        setattr(tracker, field.name, value)
