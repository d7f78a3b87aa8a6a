"""Deciding, alike on all ranks, whether the weights have gone bad, and which snapshot is the one to go back to."""

import math
from copy import deepcopy
from dataclasses import dataclass

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn

from lightning_safety.callbacks._healing.history import History, Snapshot
from lightning_safety.callbacks._healing.saves import Health
from lightning_safety.callbacks._healing.snapshot import state_tensors
from lightning_safety.callbacks._healing.trail import StepBatches, Trail
from lightning_safety.callbacks._shared.weight_guard import ALL_FINITE, WeightGuard
from lightning_safety.distributed.host_group import HostGroup
from lightning_safety.measure.divergence import LATER, MARKED, SHORT, SLIGHT, Case, Comparison, LossWatch, Verdict
from lightning_safety.measure.finite import find_non_finite

BAD_LOSSES = 3  # in a row, after which finite weights are suspected of causing them
ADVERSARIES = 20  # times the margin, where one optimizer's gain may be another's loss
BLIND = 10  # times the margin, where the step cannot be run again and the loss alone has to tell
LEAD = 2  # steps by which a snapshot must precede the first high loss
OLDEST = 1000  # steps, after which a snapshot is no longer kept only because its loss was a little lower


@dataclass(frozen=True)
class Finding:
    snapshot: Snapshot
    reason: str


class Examiner:
    """Every method is a collective call. Snapshots are its business too, since it knows which one to keep."""

    def __init__(self, trainer: Trainer, trail: Trail, hosts: HostGroup, watch: LossWatch, step: int) -> None:
        self._trainer, self._hosts, self._guard = trainer, hosts, WeightGuard(trainer)
        self.history, self.watch = History(trainer, trail, hosts), watch
        self.last = StepBatches(step - 1)
        self.onset: list[StepBatches] = []  # the first step with a high loss, after the one whose update it shows
        self._case: Case | None = None
        self._best: Snapshot | None = None  # at the last comparison
        self._bad_losses = self._calm_steps = self._backwards = 0
        self._patience, self._went_back_at, self._is_starting = 1, -math.inf, True
        self.history.take(step, watch, keep=None)

    def batch_begins(self, step: int) -> None:
        if self._is_starting:  # after a resume, Lightning has only now counted the checkpoint's own step
            self._is_starting, self._oldest.step, self.last = False, step, StepBatches(step - 1)
        self._guard.batch_begins()
        self.history.follow_weights()

    def note(self, step: StepBatches, loss: float, has_bad_loss: bool, backwards: int) -> None:
        """``loss`` is the mean of the ranks that have a finite one, and ``backwards`` the most in one batch."""
        watch, is_high = self.watch, has_bad_loss or (math.isfinite(loss) and self.watch.stands_out(loss))
        self._bad_losses, self._backwards = (self._bad_losses + 1) * has_bad_loss, max(self._backwards, backwards)
        if math.isfinite(loss):
            watch.add(loss)
        is_calm = not (is_high or watch.has_risen(MARKED))
        self._calm_steps = (self._calm_steps + 1) * is_calm
        if not (is_calm or self.onset):
            self.onset = [self.last, step]
        elif self._calm_steps > LEAD and not (self._case and self._case.damage):
            self.onset, self._case = [], None
        self.history.note(step, loss, is_calm)
        self.last = step

    def after_step(self, is_snapshot_due: bool) -> Finding | None:
        """Look as closely as this step calls for."""
        if (self._bad_losses or is_snapshot_due) and (finding := self.non_finite()):
            return finding
        is_overflowing = self._bad_losses > 0 and self._bad_losses % BAD_LOSSES == 0
        if is_overflowing and (finding := self.overflowing()):
            return finding
        number, case = self.last.number, self._case
        is_up = self.watch.has_risen(MARKED if is_snapshot_due else 1) or (case is not None and case.damage is not None)
        if not is_up or self._bad_losses or (case is not None and number < case.due):
            return None
        case = self._case = case or Case(number, self._patience)
        verdict, damage, finding = self._compare()
        if (outcome := case.hear(number, verdict, damage, self.watch.margin)) is Verdict.HEALTHY:
            self.watch.accept()
            self.history.accept_batches()
            self.onset, self._case, self._best, self._calm_steps = [], None, None, 1
        return finding if outcome is Verdict.DIVERGED else None

    def take_snapshot(self) -> bool:
        """Unless the loss has just been high, and nobody has yet looked into why."""
        case, (older, newer) = self._case, (self.history.snapshots[0], self.history.snapshots[-1])
        if (case is None and self.onset and not self._calm_steps) or (case is not None and case.damage is not None):
            return False
        if case is not None:
            keep = self._best if self._best in self.history.snapshots and not case.has_other_data else self._trusted[-1]
        else:
            was_as_good = (
                older.level < newer.level + SLIGHT * self.watch.margin and self.last.number - older.step < OLDEST
            )
            keep = older if was_as_good and self.watch.has_risen(SLIGHT) else newer
        self.history.take(self.last.number + 1, self.watch, keep)
        return True

    def non_finite(self) -> Finding | None:
        has_bad_weight = self._guard.first_bad() != ALL_FINITE
        tensors = dict(enumerate(state_tensors(self._trainer)))
        # A single infinite number is a common start for "the smallest so far".
        has_bad_state = any(kind == "NaN" or tensors[key].ndim for key, kind in find_non_finite(tensors).items())
        weights, state = self._hosts.any([has_bad_weight, has_bad_state])
        if not (weights or state):
            return None
        reason = "the weights were no longer finite" if weights else "the optimizer's state was no longer finite"
        # The loss may have run away long before it overflowed.
        return Finding(self._compare()[2].snapshot if len(self.history.snapshots) > 1 else self._oldest, reason)

    def overflowing(self) -> Finding | None:
        """Steps are being skipped. That is the batches' fault, unless a snapshot does far better on them."""
        verdict, _, finding = self._compare()
        return finding if verdict is Verdict.DIVERGED else None

    def health(self) -> tuple[Health, Finding | None]:
        """Of finite weights that are about to be saved, or to be the run's result. That must be free of any finding."""
        loss = self.history.latest_loss()
        if self.onset or (loss is not None and self.watch.stands_out(loss)):
            verdict, damage, finding = self._compare()
            if verdict is Verdict.DIVERGED or (verdict is Verdict.UNLEARNT and not self._has_other_data):
                return Health.BAD, finding
            if verdict is not Verdict.HEALTHY:
                is_half_healed = self._case and self._case.is_half_healed(verdict, damage, self.watch.margin)
                return Health.DOUBTFUL, finding if is_half_healed else None
        return Health.DOUBTFUL if self.watch.has_risen(SLIGHT) else Health.GOOD, None

    def go_back(self, snapshot: Snapshot) -> None:
        """If the trouble has come straight back, its cause may need longer to pass: wait longer the next time."""
        self.history.restore(snapshot)
        self._patience = 4 * self._patience if self._is_relapse else 2
        self.watch, self._went_back_at = deepcopy(snapshot.watch), self.last.number
        self.onset, self._case, self._bad_losses = [], None, 0

    @property
    def _oldest(self) -> Snapshot:
        return self.history.snapshots[0]

    @property
    def _has_other_data(self) -> bool:
        return self._case is not None and self._case.has_other_data

    @property
    def _began(self) -> int:
        return self.onset[-1].number if self.onset else self.last.number + 1

    @property
    def _is_relapse(self) -> bool:
        return self._began - self._went_back_at <= LATER

    @property
    def _trusted(self) -> list[Snapshot]:
        """The snapshots from before the trouble, or else the oldest."""
        oldest, *others = self.history.snapshots
        return [oldest, *(snapshot for snapshot in others if snapshot.step <= self._began - LEAD)]

    def _choose(self, comparisons: dict[Snapshot, Comparison], by: float) -> Snapshot:
        """The newer one, unless it is worse ``by`` so much, or the trouble came straight back after it was used.

        Then it may hold the cause. But so may the schedule or the data, so the older one has to be about as good.
        """
        older, newer = self._trusted[0], self._trusted[-1]
        before, after = comparisons[older].snapshot, comparisons[newer].snapshot
        has_failed = self._is_relapse and newer.step <= self._went_back_at
        return older if before.beats(after, by) or (has_failed and before.typical < after.typical + by) else newer

    def _compare(self) -> tuple[Verdict, float, Finding]:
        watch, snapshots = self.watch, self.history.snapshots
        margin = watch.margin * (ADVERSARIES if min(self._backwards, len(self._trainer.optimizers)) > 1 else 1)
        if not (comparisons := self.history.compare()):
            return self._judge_blindly(self._trusted[-1], margin)
        self._best = min(snapshots, key=lambda snapshot: comparisons[snapshot].snapshot.typical)
        verdict, damage = max(comparison.verdict(margin) for comparison in comparisons.values())
        target = self._choose(comparisons, SLIGHT * margin)
        now, then = comparisons[target].now.typical, comparisons[target].snapshot.typical
        reason = f"the loss had diverged from {watch.best[0]:.3g} to {now:.3g}, where the snapshot's was {then:.3g}"
        return verdict, damage, Finding(target, reason)

    def _judge_blindly(self, target: Snapshot, margin: float) -> tuple[Verdict, float, Finding]:
        watch = self.watch
        why = self.history.probe.failure or "it fetches its own batches"
        rank_zero_warn(
            f"Rollback cannot run training_step again without gradients ({why}), so it cannot tell divergence from "
            "harder data. It goes back only if the weights are no longer finite, or the loss has tripled and lies "
            "above the run's first."
        )
        is_far = len(watch.losses) >= SHORT and watch.level > max(watch.best[0] + BLIND * margin, watch.first + margin)
        verdict = Verdict.DIVERGED if is_far else Verdict.WORSE if watch.has_risen(MARKED) else Verdict.HEALTHY
        reason = f"the loss had diverged from {watch.best[0]:.3g} to {watch.level:.3g}"
        return verdict, watch.level - watch.best[0], Finding(target, reason)
