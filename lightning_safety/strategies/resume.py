"""Keeping a run's position in its data and its random numbers, so that a resume goes on as if it had never stopped."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, Literal

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch.utils.data import IterableDataset

from lightning_safety.checkpoint.randomness import random_state, set_random_state
from lightning_safety.compat.lightning.loop.fit import FitLoop
from lightning_safety.compat.lightning.loop.samplers import can_resume_itself, shuffle_once

RandomState = dict[str, Any]
Pending = Literal["validation", "step_schedulers", "epoch_schedulers"] | None


@dataclass(frozen=True)
class Position:
    """A point between two optimizer steps. The fields are part of the checkpoint format."""

    epoch: int
    batches: int  # of this epoch
    total_batches: int
    logger_step: int
    out_of_batches: bool
    pending: Pending  # what the loop had yet to do for the last batch or epoch
    random: RandomState
    # A loader draws its order when its iterator is made, or first read. None if that is still to come.
    random_at_first_iterator: RandomState | None
    random_at_epoch_start: RandomState | None
    loader_states: list[Any] | None
    data_ranks: int  # 0 for another strategy's checkpoint, whose batches are taken to be like this run's
    batch_size: int
    loaded_in: int | None = None  # the epoch in which Lightning last asked for the loaders


class ResumeState:
    """Follows one call of ``fit``.

    Gradients are not saved. So a save in the middle of an accumulation names the step boundary before it, and the
    resumed run does those micro-batches again.
    """

    def __init__(self, trainer: Trainer, data_ranks: int) -> None:
        self._trainer, self._loop, self._data_ranks = trainer, FitLoop(trainer), data_ranks
        self._device = trainer.strategy.root_device
        self._epoch = trainer.current_epoch
        self._loaded_in: int | None = None
        self._random_at_first_iterator: RandomState | None = None
        self._random_at_epoch_start: RandomState | None = None
        self._loader_states: dict[int, list[Any]] = {}  # by the number of batches that had been fetched
        self._boundary: Position | None = None
        self._resuming: Position | None = None
        self._is_moving = False
        self._loop.intercept(self._before_first_iterator, self._begin_epoch, self._end_batch)

    def position(self) -> Position:
        loop, boundary = self._loop, self._boundary
        if not self._is_moving:
            return boundary or replace(self._here(), batches=0, out_of_batches=False)
        if boundary is None or (loop.is_between_steps and loop.counters["total_batches"] > boundary.total_batches):
            return self._here("step_schedulers" if self._trainer.validating else "validation")
        if boundary.out_of_batches and not boundary.pending and loop.epochs_ended > boundary.epoch:
            return replace(
                boundary,
                epoch=boundary.epoch + 1,
                batches=0,
                out_of_batches=False,
                pending="epoch_schedulers" if self._trainer.current_epoch == boundary.epoch else None,
                random=self._random(),
                random_at_first_iterator=self._random_at_first_iterator,
                random_at_epoch_start=None,
                loaded_in=self._loaded_in,
            )
        return boundary  # also when max_steps has cut the epoch short, and Lightning counts it as ended

    def resume(self, position: Position, metrics: dict[str, Any]) -> None:
        self._boundary = self._resuming = position
        self._metrics = metrics
        self._is_moving = False
        self._loop.set_totals(position.epoch, position.total_batches, position.logger_step)
        self._loop.forget_loaders()
        self._loaded_in = None
        if self._trainer.reload_dataloaders_every_n_epochs and position.loaded_in is not None:  # type: ignore[attr-defined]
            self._loop.set_up_loaders_as_in(position.loaded_in)

    def start(self) -> None:
        """After the sanity check and the ``on_train_start`` hooks, which the first run had behind it."""
        if (position := self._resuming) is not None:
            self._set_random(position.random)
            self._trainer.callback_metrics.update(self._metrics)
            if position.pending == "epoch_schedulers":
                self._loop.end_previous_epoch()

    def stop(self) -> None:
        """Hold the position for saves after ``fit``, whatever draws random numbers in between."""
        self._boundary, self._is_moving = self.position(), False
        self._loop.release()

    def _before_first_iterator(self) -> None:
        for loader in self._loop.loaders:
            shuffle_once(loader)
        if self._resuming is not None and self._loaded_in is None:  # a reload may follow before the epoch begins
            self._loop.forget_restart()
            self._resuming = position = self._for_this_layout(self._resuming)
            self._set_random(position.random_at_first_iterator)
            if self._wants_state_early(position):
                self._set_loader_states(position)
        self._loaded_in, self._random_at_first_iterator = self._trainer.current_epoch, self._random()

    def _begin_epoch(self, make_iterator: Callable[[], None]) -> None:
        position, self._resuming = self._resuming, None
        if position is not None:
            self._set_random(position.random_at_epoch_start)
            if not self._wants_state_early(position):
                self._set_loader_states(position)
        self._epoch, self._random_at_epoch_start = self._trainer.current_epoch, self._random()
        self._loader_states = {}
        if self._boundary is not None and self._boundary.loader_states is not None and not self._loop.has_length:
            self._loader_states[0] = self._boundary.loader_states  # by the time we can look, it has read ahead
        make_iterator()
        self._is_moving = True
        if position is not None and position.random_at_epoch_start is not None:
            self._catch_up(position)
        else:
            self._boundary = self._here()

    def _catch_up(self, position: Position) -> None:
        by_reading = position.loader_states is None and not position.out_of_batches
        if by_reading and position.batches:
            rank_zero_info(f"fsdp2_safe  reading past the {position.batches} batches of this epoch that are done")
        self._loop.skip(position.batches, by_reading, position.out_of_batches)
        if position.loader_states is not None:
            self._loader_states[position.batches] = position.loader_states
            if position.out_of_batches and not self._loop.has_length:  # it has read ahead, into the next epoch
                self._set_loader_states(position)
        self._set_random(position.random)
        self._boundary = None
        if position.pending == "validation":
            self._loop.end_batch()
            return
        if position.pending == "step_schedulers":
            self._loop.end_batch_after_validation()
        self._boundary = self._here()

    def _end_batch(self, validate_if_due: Callable[[], None]) -> None:
        if not self._loop.is_between_steps:
            validate_if_due()
            self._note_loader_states()
        elif self._loop.validates_only_to_stop:  # and draws random numbers that an unbroken run would not
            here = self._here()
            self._boundary = replace(here, logger_step=here.logger_step + 1)
            validate_if_due()
        else:
            validate_if_due()
            self._boundary = self._here()

    def _here(self, pending: Pending = None) -> Position:
        self._note_loader_states()
        counters = self._loop.counters
        return Position(
            epoch=self._epoch,
            **counters,
            out_of_batches=self._loop.is_out_of_batches,
            pending=pending,
            random=self._random(),
            random_at_first_iterator=self._random_at_first_iterator,
            random_at_epoch_start=self._random_at_epoch_start,
            loader_states=None if self._loop.was_cut_short else self._loader_states.get(counters["batches"]),
            data_ranks=self._data_ranks,
            batch_size=self._batch_size,
            loaded_in=self._loaded_in,
        )

    def _note_loader_states(self) -> None:
        """Lightning reads one batch ahead in a loader without a length, so the state before that is kept too."""
        if self._is_moving and self._are_loaders_stateful and (fetched := self._loop.fetched) is not None:
            self._loader_states = {count: state for count, state in self._loader_states.items() if count >= fetched - 1}
            self._loader_states[fetched] = [deepcopy(loader.state_dict()) for loader in self._loop.loaders]

    def _wants_state_early(self, position: Position) -> bool:
        """Whether the loader's state belongs to the iterator that Lightning makes before the first epoch.

        Epoch 0 uses that one. Later epochs make their own, but a loader with a length is never read to its end, so at
        an epoch's end its state is that of a spent iterator, which the first one takes up.
        """
        is_epoch_end = position.random_at_epoch_start is None
        return position.epoch == 0 or (is_epoch_end and self._loop.has_length)

    def _set_loader_states(self, position: Position) -> None:
        for loader, state in zip(self._loop.loaders, position.loader_states or [], strict=False):
            loader.load_state_dict(deepcopy(state))

    def _for_this_layout(self, position: Position) -> Position:
        """The same position in the data, counted in this run's batches."""
        if not self._are_loaders_stateful:
            position = replace(position, loader_states=None)
        if (position.data_ranks, position.batch_size) in ((self._data_ranks, self._batch_size), (0, 0)):
            return position
        is_within_epoch = position.batches and not position.out_of_batches
        has_stream = any(isinstance(getattr(each, "dataset", None), IterableDataset) for each in self._loop.loaders)
        if is_within_epoch and has_stream and position.data_ranks != self._data_ranks:
            rank_zero_warn(
                f"The checkpoint was saved within an epoch by {position.data_ranks} data-parallel ranks, and this run "
                f"has {self._data_ranks}. It skips as many samples of the stream as were done. If each rank read its "
                "own files or shards, these are other samples, so this epoch repeats some and leaves some out. To "
                "avoid that, resume with as many ranks, or from a checkpoint at an epoch's end."
            )
        done = position.batches * position.data_ranks * position.batch_size
        batches, repeated = divmod(done, self._data_ranks * self._batch_size)
        if repeated and not position.out_of_batches:
            rank_zero_warn(
                f"The checkpoint was saved {done} samples into the epoch, which is no whole number of this run's "
                f"batches of {self._data_ranks} x {self._batch_size}. The last {repeated} are trained on again."
            )
        return replace(position, batches=batches, loader_states=None)

    @property
    def _are_loaders_stateful(self) -> bool:
        return all(map(can_resume_itself, self._loop.loaders))

    @property
    def _batch_size(self) -> int:
        owners = [owner for loader in self._loop.loaders for owner in (loader, getattr(loader, "batch_sampler", None))]
        return next(filter(None, (getattr(owner, "batch_size", None) for owner in owners)), 1)

    def _random(self) -> RandomState:
        return random_state(self._device, self._loop.loaders)

    def _set_random(self, state: RandomState | None) -> None:
        if state is not None:
            set_random_state(state, self._device, self._loop.loaders)
