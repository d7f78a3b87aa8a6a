"""Going back to a snapshot when a run has diverged."""

import math
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from typing_extensions import override

from lightning_safety.callbacks._healing.blame import blame
from lightning_safety.callbacks._healing.examiner import Examiner, Finding
from lightning_safety.callbacks._healing.saves import Health, SaveGuard
from lightning_safety.callbacks._healing.trail import trail_of
from lightning_safety.callbacks._shared.monitor import Monitor, Step
from lightning_safety.callbacks._shared.records.journal import journal
from lightning_safety.callbacks._shared.reports import Reports
from lightning_safety.callbacks._shared.stopping import Stop, stop_together
from lightning_safety.compat.lightning.loop import steps
from lightning_safety.measure.divergence import LossWatch


class Rollback(Monitor):
    """Puts weights and optimizer state back to a snapshot when the loss has diverged, or they are no longer finite.

    The run goes on with the data that follows, and with its step count and schedule. Each rank keeps two snapshots of
    its own shards in host memory. To tell divergence from harder data, ``training_step`` is run again on a few
    batches, without gradients and without a trace.

    ==================  ======
    ``grad/rollbacks``  so far
    ==================  ======

    Args:
        every_n_steps: The optimizer steps between snapshots.
        max_rollbacks: After so many, the next divergence stops the run. With None, no number of them does.

    >>> trainer = Trainer(callbacks=[Rollback(every_n_steps=50)])
    """

    def __init__(self, every_n_steps: int = 100, max_rollbacks: int | None = 3) -> None:
        super().__init__()
        if type(every_n_steps) is not int or every_n_steps < 1:
            raise ValueError(f"every_n_steps must be a positive integer, not {every_n_steps!r}.")
        if max_rollbacks is not None and (type(max_rollbacks) is not int or max_rollbacks < 0):
            raise ValueError(f"max_rollbacks must be an integer from 0 up or None, not {max_rollbacks!r}.")
        self.every_n_steps = every_n_steps
        self.max_rollbacks = max_rollbacks

    @override
    def _forget(self) -> None:
        self._rollbacks: list[dict[str, Any]] = []
        self._watch = LossWatch()

    @override
    def state_dict(self) -> dict[str, Any]:
        rollbacks = [dict(rollback) for rollback in self._rollbacks]
        return {"version": self._state_version, "rollbacks": rollbacks, "loss": asdict(self._watch)}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._check_version(state_dict)
        self._rollbacks, self._watch = list(state_dict["rollbacks"]), LossWatch(**state_dict["loss"])

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit" and trainer.strategy.handles_gradient_accumulation:
            raise ValueError(
                f"Rollback cannot work under {type(trainer.strategy).__name__}, which keeps the master weights and the "
                "optimizer's state to itself. Use strategy='fsdp2_safe' or DDP, or leave Rollback out."
            )

    @override
    def _begin(self, trainer: Trainer) -> None:
        assert self._hosts is not None
        self._trail = self._until_the_end.enter_context(trail_of(trainer))
        self._trail.copies = True
        self._examiner = Examiner(trainer, self._trail, self._hosts, self._watch, steps.logger_step(trainer))
        health, heal = partial(self._health, trainer), partial(self._heal_now, trainer)
        self._saves = SaveGuard(trainer, health, heal, self._until_the_end)
        self._judged: tuple[Health, Finding | None] | None = None  # for saves, until the weights change
        self._healed_in: Step | None = None
        self._is_in_batch, self._is_first_step, self._is_snapshot_due = False, True, False
        self._until_the_end.callback(self._let_go)
        self._state_memory()

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._is_in_batch, self._judged = True, None
        self._examiner.batch_begins(steps.logger_step(trainer))
        if batch_idx == 0:
            self._examiner.history.probe.note_modes()

    @override
    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._is_in_batch = False
        super().on_train_batch_end(trainer, *args, **kwargs)

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """``EarlyStopping`` would end the run on the metric of weights that are not finite."""
        if self._hosts is not None and (finding := self._examiner.non_finite()):
            self._heal_now(trainer, finding)

    @override
    def _is_due(self, step: Step) -> bool:
        return False  # the mean of the loss takes a message of its own, which does not grow with the ranks

    @override
    def _review(self, step: Step, reports: Reports) -> None:
        if self._healed_in is not step:
            self._heal(step, self._at_the_end(step.trainer) if step.is_final else self._after_step(step))
        if step.is_final:
            self._saves.end_doubt()
        step.metrics["grad/rollbacks"] = len(self._rollbacks)

    @override
    def _summary(self) -> str | None:
        return f"Rollbacks: {len(self._rollbacks)}{self._history()}"

    def _rescue(self, step: Step) -> bool:
        """For a monitor that is about to stop the run over what is not finite: whether that has been seen to."""
        if self._healed_in is not step:
            self._note(step)
            self._heal(step, self._examiner.non_finite() or self._examiner.overflowing())
        return self._healed_in is step

    def _note(self, step: Step) -> None:
        assert self._hosts is not None
        if self._examiner.last.number == step.number:
            return
        own = self._trail.of(step.number)
        finite = [loss for loss in own.losses if math.isfinite(loss)]
        is_several = any(len(batch.backwards) > 1 for batch in own.batches)
        sums = self._hosts.reduce(np.array([sum(finite), len(finite), own.has_bad_loss, is_several], float), np.add)
        total, count, bad, several = sums.tolist()
        self._examiner.note(own, total / count if count else math.nan, bad > 0, 1 + (several > 0))

    def _after_step(self, step: Step) -> Finding | None:
        examiner = self._examiner
        self._note(step)
        if self._is_first_step:
            self._is_first_step = False
            examiner.history.follow_weights(frozen_too=True)
        self._is_snapshot_due |= (step.number + 1) % self.every_n_steps == 0
        finding = examiner.after_step(self._is_snapshot_due)
        if self._is_snapshot_due and (finding or examiner.take_snapshot()):
            self._is_snapshot_due = False
        return finding

    def _at_the_end(self, trainer: Trainer) -> Finding | None:
        """There are no more steps in which the weights could heal."""
        if finding := self._examiner.non_finite():
            return finding
        return self._examiner.health()[1] if self._examiner.onset or self._saves.is_owed else None

    def _health(self, trainer: Trainer) -> Health:
        if self._is_in_batch:  # the step itself saves
            return Health.GOOD
        if self._judged is None:
            if finding := self._examiner.non_finite():
                self._heal_now(trainer, finding)
            self._judged = self._judged or self._examiner.health()
        return self._judged[0]

    def _heal_now(self, trainer: Trainer, finding: Finding | None = None) -> None:
        """Outside a step's review, and by default for what a save has just found."""
        step = Step(trainer, self._examiner.last.number, is_logged=False)
        self._heal(step, finding or (self._judged[1] if self._judged else None))
        if step.stop is not None:
            stop_together(trainer, step.stop)

    def _heal(self, step: Step, finding: Finding | None) -> None:
        if finding is None:
            return
        assert self._hosts is not None
        examiner, snapshot = self._examiner, finding.snapshot
        onset = examiner.onset or [examiner.last]
        culprit = blame(step.trainer, self._hosts, "rollback", onset)
        examiner.go_back(snapshot)
        self._watch, self._healed_in, self._judged = examiner.watch, step, (Health.GOOD, None)
        what = f"{finding.reason}. The trouble showed first in step {onset[-1].number}. {culprit}".rstrip()
        if self.max_rollbacks is not None and len(self._rollbacks) >= self.max_rollbacks:
            message = (
                f"Stopped at step {step.number}: the run diverged after {len(self._rollbacks)} rollbacks"
                f"{self._history()}. This time {what} The weights are back to those from before step {snapshot.step}, "
                f"but no rollback is left to go on with (max_rollbacks={self.max_rollbacks}). Lower the learning rate, "
                "clip the gradients, or look at those batches."
            )
            step.stop = Stop("diverged", culprit.ranks, message)
        else:
            self._rollbacks.append({"step": step.number, "to_step": snapshot.step, "reason": finding.reason})
            message = f"Rolled back from step {step.number} to the snapshot before step {snapshot.step}: {what}"
            rank_zero_warn(message)
        journal(step.trainer).event("rollback", step.number, message, to_step=snapshot.step, **culprit.for_the_record())
        self._saves.after_rollback(snapshot.global_step, saves_next=step.stop is not None and step.stop.save)

    def _history(self) -> str:
        return "".join(f"; from step {r['step']} to {r['to_step']}, since {r['reason']}" for r in self._rollbacks)

    def _state_memory(self) -> None:
        assert self._hosts is not None
        most = float(self._hosts.reduce(np.array([self._examiner.history.most_bytes()], float))[0])
        size = f"{most / 2**30:.1f} GiB" if most >= 2**30 else f"{math.ceil(most / 2**20)} MiB"
        rank_zero_info(
            f"Rollback takes a snapshot every {self.every_n_steps} steps and keeps two, in up to {size} of host memory "
            "for each rank."
        )

    def _let_go(self) -> None:
        del self._trail, self._examiner, self._saves, self._judged, self._healed_in
