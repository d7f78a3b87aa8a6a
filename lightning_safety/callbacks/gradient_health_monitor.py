"""Gradient norms, and keeping NaN out of the weights."""

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import numpy as np
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_safety.callbacks._healing.blame import blame
from lightning_safety.callbacks._healing.replay import Outcome, Replay
from lightning_safety.callbacks._healing.trail import trail_of
from lightning_safety.callbacks._shared.monitor import UNKNOWN, Monitor, Step, require_flag, require_positive
from lightning_safety.callbacks._shared.records.journal import journal
from lightning_safety.callbacks._shared.reports import RankReport, Reports
from lightning_safety.callbacks._shared.step_guard import StepGuard
from lightning_safety.callbacks._shared.stopping import Stop, stop_together
from lightning_safety.callbacks._shared.weight_guard import ALL_FINITE, WeightGuard
from lightning_safety.callbacks.rollback import Rollback
from lightning_safety.compat.intercept import intercepted
from lightning_safety.compat.lightning.loop.fetching import step_fetches
from lightning_safety.diagnosis.ranks import name_ranks
from lightning_safety.measure.gradients import GradientNorms
from lightning_safety.measure.spikes import SpikeDetector

MOST_WARNINGS = 10  # of each kind; the counts in the log go on
WEIGHTS_INTERVAL = 100  # steps between looks at the weights, for a bad one that no gradient gives away


@dataclass
class _Seen:
    """What one step has shown so far, which is the same on all ranks."""

    norms: dict[int, GradientNorms] = field(default_factory=dict)
    loss_scale: float | None = None
    non_finite: GradientNorms | None = None
    spike: str | None = None
    replay: Outcome | None = None

    @property
    def may_have_overflowed(self) -> bool:
        return self.loss_scale is not None and self.loss_scale > 1


class GradientHealthMonitor(Monitor):
    """Logs gradient norms, and skips on all ranks a step whose gradient is not finite on any.

    Weights that become non-finite in another way, such as by a NaN learning rate, stop the run and are never saved.
    The batch of a skipped step or a spike is kept in ``suspect_batches/`` under ``default_root_dir``.

    ======================  ==========================================================================
    ``grad/``
    ======================  ==========================================================================
    ``norm``                of the whole model, unscaled and before clipping
    ``max_norm``            the largest finite one since the last logged step
    ``block_norm/<block>``  the norm of each block, such as ``model.layers.3``
    ``skipped_steps``       so far, those of the fp16 loss scaler included
    ``spikes``              so far: steps whose norm stood far above the recent ones
    ``loss_scale``          the fp16 loss scaler's, where there is one
    ======================  ==========================================================================

    Args:
        max_consecutive_skips: This many non-finite steps in a row stop the run. With None, no number of them does.
        skip_spikes: Skip a spike's step too, rather than only report it.
        replay: Repeat the forward and backward of such a step with the same random state. Another result points at
            that rank's hardware, and the same result at the data or the model.

    >>> trainer = Trainer(callbacks=[GradientHealthMonitor(skip_spikes=True)])
    """

    def __init__(
        self, *, max_consecutive_skips: int | None = 10, skip_spikes: bool = False, replay: bool = False
    ) -> None:
        super().__init__()
        require_positive("max_consecutive_skips", max_consecutive_skips, int)
        require_flag("skip_spikes", skip_spikes)
        require_flag("replay", replay)
        self.max_consecutive_skips = max_consecutive_skips
        self.skip_spikes = skip_spikes
        self.replay = replay

    @override
    def _forget(self) -> None:
        self._skipped = self._spikes = 0
        self._detectors: dict[int, SpikeDetector] = defaultdict(SpikeDetector)  # one for each optimizer

    @override
    def state_dict(self) -> dict[str, Any]:
        norms = {str(index): asdict(detector) for index, detector in self._detectors.items()}
        return {"version": self._state_version, "skipped_steps": self._skipped, "spikes": self._spikes, "norms": norms}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._check_version(state_dict)
        self._forget()
        self._skipped, self._spikes = state_dict["skipped_steps"], state_dict["spikes"]
        for index, detector in state_dict["norms"].items():
            self._detectors[int(index)] = SpikeDetector(list(detector["history"]), list(detector["in_a_row"]))

    @override
    def _begin(self, trainer: Trainer) -> None:
        self._guard, self._weights = StepGuard(trainer, self._until_the_end), WeightGuard(trainer)
        self._trail = self._until_the_end.enter_context(trail_of(trainer))
        for name in ("_guard", "_weights", "_trail", "_replay"):
            self._until_the_end.callback(vars(self).pop, name, None)
        save = partial(self._save_if_finite, trainer)
        self._until_the_end.enter_context(intercepted(trainer.strategy, "save_checkpoint", save))
        self._seen, self._in_a_row, self._largest = _Seen(), 0, -math.inf
        self._sees_gradients = not trainer.strategy.handles_gradient_accumulation
        if not self._sees_gradients:
            self._explain("its checks of gradients", f"{type(trainer.strategy).__name__} keeps them to itself.")
        can_replay = (
            self._sees_gradients and trainer.lightning_module.automatic_optimization and not step_fetches(trainer)
        )
        self._replay = Replay(trainer, self._trail, self._until_the_end) if self.replay and can_replay else None
        if self.replay and not can_replay:
            self._explain("replays", "a step that fetches its own batches, or steps the optimizer, cannot be repeated.")

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._weights.batch_begins()
        if self._sees_gradients:
            self._guard.batch_begins()

    @override
    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        self._guard.backward_begins()

    @override
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if not self._sees_gradients or self._guard.is_searching:
            return
        norms = self._guard.norms(optimizer)
        judge = partial(self._judge, trainer.optimizers.index(optimizer) if optimizer in trainer.optimizers else -1)
        if self.skip_spikes or self._replay or not self._guard.postpone(optimizer, norms, judge):
            judge(norms)
        if self._replay:
            self._replay_if_suspect(optimizer)

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if hasattr(self, "_weights"):
            with suppress(RuntimeError):  # a device that has failed must not bury the run's own error
                self._weights.cancel_saves_on_exception()
        super().on_exception(trainer, pl_module, exception)

    @override
    def _is_due(self, step: Step) -> bool:
        # Bad weights nearly always spoil the next gradient, so a healthy step need not wait to read them.
        return self._seen.non_finite is not None or (step.number + 1) % WEIGHTS_INTERVAL == 0

    @override
    def _report(self, step: Step) -> RankReport:
        self._guard.batch_ended()
        own, reads_weights = self._trail.of(step.number), step.is_final or self._is_due(step)
        return {
            "loss": own.loss if own.loss is not None else UNKNOWN,
            "bad_loss": own.has_bad_loss,
            "bad_weight": self._weights.first_bad() if reads_weights else ALL_FINITE,
        }

    @override
    def _review(self, step: Step, reports: Reports) -> None:
        seen, self._seen = self._seen, _Seen()
        self._spikes += seen.spike is not None
        self._skipped += seen.non_finite is not None or (seen.spike is not None and self.skip_spikes)
        if seen.spike is not None:
            self._after_spike(step, seen)
        if seen.non_finite is not None:
            self._after_non_finite(step, seen, np.flatnonzero(reports.by_rank("bad_loss")).tolist())
        elif seen.norms:
            self._in_a_row = 0
        if reports and reports.highest("bad_weight") != ALL_FINITE and not self._is_rescued(step):
            step.stop = self._weights.verdict(reports.by_rank("bad_weight")[0].tolist())
        if not step.is_final:
            self._record(step, seen, reports)

    @override
    def _summary(self) -> str | None:
        usual = [f"usual norm {detector.usual:.3g}" for detector in self._detectors.values() if detector.history]
        counts = [f"skipped steps {self._skipped}", f"spikes {self._spikes}"]
        return f"Gradients: {', '.join(usual + counts)}" if self._sees_gradients else None

    def _save_if_finite(self, trainer: Trainer, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """This raises, since whoever has asked for a checkpoint goes on to remove the one before it."""
        assert self._hosts is not None
        if stop := self._weights.verdict([first for (first,) in self._hosts.exchange([self._weights.first_bad()])]):
            stop_together(trainer, stop)
        save(*args, **kwargs)

    def _judge(self, index: int, norms: GradientNorms) -> None:
        """Keep or skip the step of the optimizer with this index."""
        seen = self._seen
        seen.norms[index] = norms
        norm, seen.loss_scale = float(norms.total), self._guard.loss_scale
        if not math.isfinite(norm):
            seen.non_finite = norms
            # The scaler's skips are part of a healthy run, whose schedule stays as it would be without us.
            self._guard.skip(hold_schedules=seen.loss_scale is None)
            return
        if is_spike := self._detectors[index].is_spike(norm):
            blocks = norms.squares_by_block()
            seen.spike = (
                f"its gradient norm is {norm:.3g}, against a usual {self._detectors[index].usual:.3g}, and is largest "
                f"in {max(blocks, key=blocks.__getitem__)}"
            )
        if is_spike and self.skip_spikes:
            self._guard.skip(hold_schedules=True)
        else:
            self._guard.keep()

    def _replay_if_suspect(self, optimizer: Optimizer) -> None:
        """Of several non-finite steps in a row, only the first."""
        assert self._hosts is not None
        seen = self._seen
        is_suspect = seen.spike is not None or (seen.non_finite is not None and not self._in_a_row)
        if is_suspect and seen.spike is None and seen.may_have_overflowed:
            is_suspect = self._hosts.any([self._trail.step.has_bad_loss])[0]
        if is_suspect and self._replay is not None:
            seen.replay = self._replay.run(optimizer, self._hosts)

    def _blame(self, step: Step, seen: _Seen, kind: str, ranks: list[int]) -> tuple[str, dict[str, Any]]:
        """Whose fault it was, in sentences and for the run's record."""
        assert self._hosts is not None
        suspects = (seen.replay.ranks if seen.replay else []) or ranks
        culprit = blame(step.trainer, self._hosts, kind, [self._trail.of(step.number)], suspects)
        if seen.replay is None:
            return str(culprit), culprit.for_the_record()
        verdict = "another result" if seen.replay.ranks else "the same result"
        return f"{culprit} {seen.replay}", culprit.for_the_record() | {"replay": verdict}

    def _after_spike(self, step: Step, seen: _Seen) -> None:
        whose, fields = self._blame(step, seen, "spike", [])
        outcome = "It was skipped." if self.skip_spikes else "GradientHealthMonitor(skip_spikes=True) skips these."
        message = f"Step {step.number} is a spike: {seen.spike}. {outcome} {whose}"
        self._warn("spike", message, MOST_WARNINGS)
        for kind in ["spike", "skip"] if self.skip_spikes else ["spike"]:
            journal(step.trainer).event(kind, step.number, message, **fields)

    def _after_non_finite(self, step: Step, seen: _Seen, bad_losses: list[int]) -> None:
        assert seen.non_finite is not None
        if seen.may_have_overflowed and not bad_losses:
            message = f"The fp16 loss scaler skipped step {step.number} to lower its scale from {seen.loss_scale:g}."
            journal(step.trainer).event("skip", step.number, message)
            self._said["overflow"] += 1
            if self._said["overflow"] == 1:
                rank_zero_info(f"{message} That is normal; grad/skipped_steps and grad/loss_scale show how it goes on.")
            return
        self._in_a_row += 1
        loss = f"The loss was not finite on {name_ranks(bad_losses)}." if bad_losses else "The loss was finite."
        whose, fields = self._blame(step, seen, "skip", bad_losses)
        finding = f"{_bad_blocks(seen.non_finite)}. {loss}"
        message = f"Step {step.number} was skipped on all ranks: its gradient is not finite in {finding} {whose}"
        journal(step.trainer).event("skip", step.number, message, **fields)
        if self._in_a_row == 1:
            self._warn("skip", message, MOST_WARNINGS)
        if self._in_a_row == self.max_consecutive_skips and not self._is_rescued(step) and step.stop is None:
            message = (
                f"Stopped at step {step.number}: {self._in_a_row} steps in a row had a non-finite gradient, the last "
                f"in {finding} None of them reached the weights. Check those batches, lower the learning rate, or "
                "use bf16 rather than fp16, and resume from a checkpoint."
            )
            step.stop = Stop("non_finite", bad_losses, message, save=False)

    def _is_rescued(self, step: Step) -> bool:
        callbacks = step.trainer.callbacks  # type: ignore[attr-defined]
        if is_rescued := any(callback._rescue(step) for callback in callbacks if isinstance(callback, Rollback)):
            self._in_a_row = 0
        return is_rescued

    def _record(self, step: Step, seen: _Seen, reports: Reports) -> None:
        """The loss is the ranks' mean where their reports have travelled, and otherwise that of rank 0."""
        own, figures = self._trail.of(step.number).loss, _figures(seen)
        each_step = {} if own is None else {"loss": reports.mean("loss") if reports else own}
        if (norm := figures.get("grad/norm")) is not None:
            each_step["grad/norm"] = norm
            self._largest = max(self._largest, norm) if math.isfinite(norm) else self._largest
        journal(step.trainer).add(step.number, each_step | (figures if seen.spike is not None else {}))
        if step.is_logged and self._sees_gradients:
            counts = {"grad/skipped_steps": self._skipped, "grad/spikes": self._spikes}
            step.metrics |= counts | figures | {"grad/max_norm": self._largest}
            self._largest = -math.inf


def _figures(seen: _Seen) -> dict[str, float]:
    squares: dict[str, float] = defaultdict(float)
    for norms in seen.norms.values():
        for block, square in norms.squares_by_block().items():
            squares[block] += square
    figures = {f"grad/block_norm/{block}": math.sqrt(square) for block, square in squares.items()}
    if squares:
        figures["grad/norm"] = math.sqrt(sum(squares.values()))
    if seen.loss_scale is not None:
        figures["grad/loss_scale"] = seen.loss_scale
    return figures


def _bad_blocks(norms: GradientNorms) -> str:
    blocks = norms.squares_by_block()
    # If no single block is to blame, their sum has overflowed.
    bad = [block for block, square in blocks.items() if not math.isfinite(square)] or list(blocks)
    if len(bad) == 1:
        return bad[0]
    return f"{len(bad)} of {len(blocks)} blocks, from {bad[0]} to {bad[-1]}, where backward met it first"
