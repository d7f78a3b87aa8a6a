"""What the monitors share: one message between the ranks after a step, and one way to log and to stop."""

import math
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from typing_extensions import override

from lightning_safety.callbacks._shared import last_checkpoint
from lightning_safety.callbacks._shared.protocol import StepControl, step_control
from lightning_safety.callbacks._shared.records.journal import journal, open_journal
from lightning_safety.callbacks._shared.reports import RankReport, Reports
from lightning_safety.callbacks._shared.stopping import Stop, stop_together
from lightning_safety.compat.lightning.loop import steps
from lightning_safety.compat.lightning.namespaces import either, extends_both
from lightning_safety.compat.lightning.signals import widen_search_for_last
from lightning_safety.distributed.host_group import HostGroup

UNKNOWN = math.nan


@dataclass
class Step:
    """A step that has ended on all ranks.

    ``is_final`` marks one more round, when training has ended. ``is_shared`` says that the ranks' reports travel.
    """

    trainer: Trainer
    number: int
    is_logged: bool
    is_final: bool = False
    is_shared: bool = True
    metrics: dict[str, float] = field(default_factory=dict)
    stop: Stop | None = None


@extends_both
class Monitor(Callback):
    """A callback that tells the other ranks what it saw in each step, and draws the same conclusion on all of them.

    The reports of all monitors travel together, between the hosts. The last monitor in the Trainer's list sends them.
    They travel only if the step is logged, or a monitor is due or has news, or our strategy is not in its steady state.
    """

    _state_version = 1
    _has_begun = False

    def __init__(self) -> None:
        self._hosts: HostGroup | None = None
        self._control: StepControl | None = None
        self._until_the_end = ExitStack()
        self._explained: set[str] = set()
        self._said: Counter[str] = Counter()  # in this ``fit``, by topic
        self._forget()

    def _forget(self) -> None:
        """Set what checkpoints keep to its first value, as for a ``fit`` that continues no earlier one."""

    def _begin(self, trainer: Trainer) -> None:
        """Set up for one ``fit``. What has to be undone goes on ``_until_the_end``."""

    def _measure(self, step: Step) -> None:
        """Take this step's readings, which may be news."""

    def _is_due(self, step: Step) -> bool:
        """Whether the reports of this step are needed though it is not logged. All ranks must answer alike."""
        return True

    def _has_news(self) -> bool:
        """Whether this rank knows something that the others must hear, at the end of this step or of the next."""
        return False

    def _report(self, step: Step) -> RankReport:
        """What this rank saw. Every rank gives the same keys, with ``UNKNOWN`` where it has no value."""
        return {}

    def _review(self, step: Step, reports: Reports) -> None:
        """Read the ranks' reports, and set the step's ``metrics`` and ``stop``. There are none unless it is shared."""

    def _summary(self) -> str | None:
        """A line for the end of ``fit``."""
        return None

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        last_checkpoint.lasting_callbacks(trainer)  # while they can be told from the others
        self._has_begun = False
        open_journal(trainer, health_summary)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        first = _monitors(trainer)[0]
        self._hosts = HostGroup(steps.collective_timeout(trainer), "monitors") if self is first else first._hosts
        self._control = step_control(trainer)
        if self is first and self._control:
            self._control.listen_for_news(partial(_any_news, trainer))
        self._said.clear()
        if trainer.global_step == 0 and trainer.ckpt_path is None:
            self._forget()
        self._begin(trainer)
        self._has_begun = True

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self is not _monitors(trainer)[-1] or steps.is_accumulating(trainer):
            return
        number, interval = steps.logger_step(trainer), trainer.log_every_n_steps  # type: ignore[attr-defined]
        step = Step(trainer, number, is_logged=interval > 0 and (number + 1) % interval == 0)
        self._exchange_reports(step)
        if step.stop is not None:
            # The step is whole only when everyone has seen it end: a later hook may keep an average of the weights.
            callbacks = _callbacks(trainer)
            for callback in callbacks[callbacks.index(self) + 1 :]:
                if not isinstance(callback, either(Checkpoint)):
                    callback.on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)
            pl_module.on_train_batch_end(outputs, batch, batch_idx)
            if not self._control:  # our strategy keeps its own resume state
                steps.count_batch_as_done(trainer)
            stop_together(trainer, step.stop)

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self is _monitors(trainer)[-1]:
            step = Step(trainer, steps.logger_step(trainer) - 1, is_logged=False, is_final=True)
            self._exchange_reports(step)
            if step.stop is not None:
                stop_together(trainer, step.stop)

    @override
    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._hosts is not None and (line := self._summary()):
            rank_zero_info(line)
        self._end()

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._end()

    def _end(self) -> None:
        self._hosts = self._control = None
        self._until_the_end.close()

    def _exchange_reports(self, step: Step) -> None:
        assert self._hosts is not None
        monitors = _monitors(step.trainer)
        for monitor in monitors:
            monitor._measure(step)
        if not (step.is_logged or step.is_final or any(monitor._is_due(step) for monitor in monitors)):
            control = self._control if self._hosts.size > 1 else None
            step.is_shared = not control.is_quiet() if control else self._hosts.any([_any_news(step.trainer)])[0]
        own = [monitor._report(step) for monitor in monitors]
        shared = Reports.share(self._hosts, own) if step.is_shared else [Reports(self._hosts, {})] * len(own)
        for monitor, reports in zip(monitors, shared, strict=True):
            monitor._review(step, reports)
        journal(step.trainer).reviewed(step.number, step.metrics if step.is_logged else {})
        if step.is_logged:
            _log(step)

    def _explain(self, what: str, why: str) -> None:
        """Say once why a figure is missing."""
        if what not in self._explained:
            self._explained.add(what)
            rank_zero_info(f"{type(self).__name__} leaves out {what}: {why}")

    def _warn(self, topic: str, message: str, most: int = 1) -> None:
        self._said[topic] += 1
        if self._said[topic] <= most:
            is_last_of_many = most > 1 and self._said[topic] == most
            rank_zero_warn(message + " From here on they are only counted." * is_last_of_many)

    def _warn_once(self, step: Step, topic: str, message: str) -> None:
        """Of a trouble that has no event of its own in the run's record."""
        if not self._said[topic]:
            journal(step.trainer).event("warning", step.number, message)
        self._warn(topic, message)

    def _check_version(self, state: dict[str, Any]) -> None:
        if state["version"] > self._state_version:
            raise ValueError(
                f"The checkpoint holds version {state['version']} of {type(self).__name__}'s state, and this release "
                f"reads up to version {self._state_version}. Upgrade lightning-safety."
            )


def health_summary(trainer: Trainer) -> list[str]:
    """The monitors' lines for the end of ``fit``, as things stand. No other rank and no device is asked."""
    return [line for monitor in _monitors(trainer) if monitor._has_begun and (line := monitor._summary())]


def require_positive(name: str, value: object, kind: type = float) -> None:
    """Refuse a constructor's argument unless it is None or a finite number above zero."""
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, int | kind) or not 0 < value < math.inf:  # type: ignore[operator]
        raise ValueError(f"{name} must be a positive {'integer' if kind is int else 'number'} or None, not {value!r}.")


def require_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be True or False, not {value!r}.")


def _callbacks(trainer: Trainer) -> list[Callback]:
    return trainer.callbacks  # type: ignore[attr-defined]


def _monitors(trainer: Trainer) -> list[Monitor]:
    return [callback for callback in _callbacks(trainer) if isinstance(callback, Monitor)]


def _any_news(trainer: Trainer) -> bool:
    return any(monitor._has_news() for monitor in _monitors(trainer))


def _log(step: Step) -> None:
    # Not through ``LightningModule.log``, which would round a count of tokens to float32 and copy it to the device.
    metrics = {key: float(value) for key, value in step.metrics.items() if math.isfinite(value)}
    if not metrics:
        return
    for logger in step.trainer.loggers:
        logger.log_metrics(dict(metrics), step=step.number)
    values = torch.tensor(list(metrics.values()), dtype=torch.float64, device="cpu").unbind()
    step.trainer.callback_metrics.update(zip(metrics, values, strict=True))
    step.trainer.logged_metrics.update(zip(metrics, values, strict=True))


widen_search_for_last(lambda trainer: last_checkpoint.extra_callbacks(trainer) if _monitors(trainer) else [])
