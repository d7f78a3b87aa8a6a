"""Keeping the run's record. All callbacks share one journal for each ``fit``, and only that of rank 0 writes."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_safety.callbacks._shared.records.restarts import Beginning, GaveUp, begin, give_up
from lightning_safety.callbacks._shared.stopping import Preempted, RunStopped
from lightning_safety.callbacks._shared.terminal import sparing_the_bar
from lightning_safety.checkpoint.storage.folder import canonical
from lightning_safety.checkpoint.storage.paths import locate
from lightning_safety.compat.intercept import intercepted
from lightning_safety.compat.lightning.loop import steps
from lightning_safety.compat.lightning.restoring import take_choice
from lightning_safety.report.accounting import KEPT, time_spent
from lightning_safety.report.reading import read_folder
from lightning_safety.report.restarts import GAVE_UP
from lightning_safety.report.writing import VERSION, Writer

# A logged step has a hundred figures. They are recorded once the run has grown by this share since the last time.
THINNING = 1 / 500
SUMMARY_INTERVAL = 300.0  # seconds


class Journal:
    """What a callback may record. This base records nothing: it is the journal of other ranks, and outside ``fit``."""

    def add(self, step: int, values: Mapping[str, float], is_thinned: bool = False) -> None:
        """Figures of one step. Those that are thinned are recorded only together with a logged step's metrics."""

    def event(self, kind: str, step: int, message: str = "", **fields: Any) -> None:
        """Something that happened. A ``skip`` loses its step, and a ``rollback`` those from ``to_step`` on."""

    def reviewed(self, step: int, metrics: Mapping[str, float]) -> None:
        """The monitors have said all that they have to say about this step."""

    def goodput(self) -> float:
        """NaN if it cannot be told."""
        return math.nan


class _Writing(Journal):
    def __init__(
        self, trainer: Trainer, beginning: Beginning, health: Callable[[Trainer], list[str]], until_the_end: ExitStack
    ) -> None:
        self._trainer, self._folder, self._health = trainer, beginning.folder, health
        self._writer = Writer(beginning.record)
        self._pending: dict[int, dict[str, float]] = defaultdict(dict)
        self._thinned: dict[str, float] = {}
        self._rate: dict[str, float] = {}
        self._step, self._last_in_full, self._summarized = -1, -math.inf, time.monotonic()
        self._step_began: float | None = None  # moved on by each pause, and None before the first batch
        self._paused = self._kept = self._last_seconds = 0.0
        self._began = beginning.time
        self._outcome = ("finished", "")
        self._writer.event("start", 0, time=round(beginning.time, 3), version=VERSION, **beginning.fields)
        until_the_end.callback(self._end)
        save, validation, *between_epochs = steps.interruptions(trainer)
        wrapped: list[tuple[tuple[Any, str], Callable[..., Any]]] = [
            ((trainer.strategy, "on_train_batch_start"), self._batch_begins),
            (steps.batch_is_processed(trainer), self._batch_ends),
            (save, self._save),
            (validation, self._validate),
            *((method, self._pause) for method in between_epochs),
            ((trainer.strategy, "on_exception"), self._fail),
        ]
        for method, around in wrapped:
            until_the_end.enter_context(intercepted(*method, around))

    def add(self, step: int, values: Mapping[str, float], is_thinned: bool = False) -> None:
        (self._thinned if is_thinned else self._pending[step]).update(values)

    def event(self, kind: str, step: int, message: str = "", **fields: Any) -> None:
        self._flush()
        self._writer.event(kind, step, message, **fields)
        if kind == "skip":
            self._kept, self._last_seconds = self._kept - self._last_seconds, 0.0
        elif kind == "rollback":
            self._count_again()

    def reviewed(self, step: int, metrics: Mapping[str, float]) -> None:
        if metrics and not 0 <= step - self._last_in_full < step * THINNING:
            self._last_in_full = step
            given_each_step = self._pending[step].keys() | {"loss", "grad/norm"}
            figures = {**self._thinned, **metrics}.items()
            self.add(
                step, {name: value for name, value in figures if math.isfinite(value) and name not in given_each_step}
            )
        self._flush()
        if metrics and time.monotonic() - self._summarized > SUMMARY_INTERVAL:
            self._summarize()

    def goodput(self) -> float:
        return self._kept / (time.time() - self._began)

    def _batch_begins(self, method: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self._step_began is None or steps.logger_step(self._trainer) <= self._step:  # the Tuner has gone back
            self._step = steps.logger_step(self._trainer) - 1
            self.event("train", self._step + 1)
            self._count_again()
            self._step_began = time.perf_counter()
        self._rate = _learning_rate(self._trainer)
        method(*args, **kwargs)

    def _batch_ends(self, method: Callable[[], None]) -> None:
        method()
        if self._step_began is not None and not steps.is_accumulating(self._trainer):
            self._flush()
            now, self._step = time.perf_counter(), steps.logger_step(self._trainer)
            self._last_seconds, self._step_began = now - self._step_began, now
            self._kept += self._last_seconds
            self.add(self._step, {"time": time.time(), "seconds": self._last_seconds, **self._rate})

    @contextmanager
    def _outside_steps(self) -> Iterator[dict[str, Any]]:
        """Gives the block's own ``seconds`` afterwards, without those of such a block inside it."""
        self._flush()
        began, paused_before = time.perf_counter(), self._paused
        own: dict[str, Any] = {}
        yield own
        seconds = time.perf_counter() - began - (self._paused - paused_before)
        self._paused += seconds
        if self._step_began is not None:  # or else it is part of the start-up
            self._step_began += seconds
            own["seconds"] = round(seconds, 4)

    def _pause(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._outside_steps():
            return method(*args, **kwargs)

    def _validate(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._outside_steps() as own:
            results = method(*args, **kwargs)
        if own:
            self.add(self._step, _validation_loss(results))
            self.event("validation", self._step, **own)
        return results

    def _save(self, method: Callable[..., None], filepath: Any, *args: Any, **kwargs: Any) -> None:
        with self._outside_steps() as own:
            method(filepath, *args, **kwargs)
        is_resumable = not (args[0] if args else kwargs.get("weights_only"))
        self.event("save", self._step, path=str(canonical(locate(filepath))), resumable=is_resumable, **own)
        self._summarize()

    def _fail(self, method: Callable[[BaseException], None], error: BaseException) -> None:
        if isinstance(error, GaveUp):
            self._outcome = (GAVE_UP, error.stop.message)
        elif isinstance(error, RunStopped | Preempted):
            self._outcome = (error.stop.cause, error.stop.message)
        elif isinstance(error, KeyboardInterrupt):
            self._outcome = ("preempted", "It was interrupted from the keyboard.")
        else:
            self._outcome = ("exception", type(error).__name__)  # the crash records have the message, without secrets
        method(error)

    def _end(self) -> None:
        outcome, message = self._outcome
        self._summarize()
        self.event("end", max(0, self._step), message, outcome=outcome)
        self._writer.close()

    def _summarize(self) -> None:
        self._summarized = time.monotonic()
        if self._step_began is not None and (lines := self._health(self._trainer)):
            self.event("summary", self._step, "\n".join(lines))

    def _flush(self) -> None:
        while self._pending:
            step = min(self._pending)
            self._writer.values(step, self._pending.pop(step))

    def _count_again(self) -> None:
        """Take the kept steps' seconds from the record, after something that has made many of them worthless."""
        self._kept = math.nan if self._step >= 0 else 0.0
        with suppress(OSError, ValueError):
            if self._writer.is_whole and (run := read_folder(self._folder)).attempts:
                self._kept, self._began = time_spent(run)[KEPT], run.attempts[0].start.time


@dataclass
class _Fit:
    beginning: Beginning
    journal: Journal
    until_the_end: ExitStack
    is_open: bool = True


_NONE = Journal()
_fits: WeakKeyDictionary[Trainer, _Fit] = WeakKeyDictionary()  # the latest of each Trainer


def journal(trainer: Trainer) -> Journal:
    """The journal of the ``fit`` under way."""
    return fit.journal if (fit := _fits.get(trainer)) else _NONE


def beginning_of(trainer: Trainer) -> Beginning | None:
    """How the ``fit`` under way began."""
    return fit.beginning if (fit := _fits.get(trainer)) and fit.is_open else None


def open_journal(trainer: Trainer, health: Callable[[Trainer], list[str]]) -> None:
    """For a callback's ``setup``, on all ranks. The journal closes itself when the strategy is torn down."""
    if (choice := take_choice(trainer)) is None:
        return
    if earlier := _fits.get(trainer):
        earlier.until_the_end.close()  # an error in ``on_exception`` skips the teardown
    until_the_end = ExitStack()
    beginning = begin(trainer, choice, earlier.beginning.folder if earlier else None, until_the_end)
    _fits[trainer] = fit = _Fit(beginning, _NONE, until_the_end)
    until_the_end.callback(vars(fit).update, journal=_NONE, is_open=False)
    if trainer.is_global_zero:
        fit.journal = _Writing(trainer, beginning, health, until_the_end)
        if trainer.progress_bar_callback:
            until_the_end.enter_context(sparing_the_bar())

    def close(teardown: Callable[[], None]) -> None:
        with until_the_end:
            teardown()

    until_the_end.enter_context(intercepted(trainer.strategy, "teardown", close))
    if beginning.refusal:
        give_up(trainer, beginning.refusal)


def _learning_rate(trainer: Trainer) -> dict[str, float]:
    """That of the first group, unless it would take a wait for the device."""
    groups = (group for optimizer in trainer.optimizers for group in optimizer.param_groups)
    rate = next(groups, {}).get("lr")
    return {"lr": float(rate)} if isinstance(rate, float) or (isinstance(rate, Tensor) and rate.is_cpu) else {}


def _validation_loss(results: list[dict[str, Any]]) -> dict[str, float]:
    """The first metric that is called a loss."""
    losses = (value for metrics in results for name, value in metrics.items() if "loss" in name.lower())
    loss = next((loss for loss in losses if isinstance(loss, Tensor) and loss.numel() == 1), None)
    return {} if loss is None else {"validation_loss": loss.item()}
