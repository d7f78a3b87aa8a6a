"""What ``Rollback`` can go back to, and the batches on which it is tried."""

import math
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field

import numpy as np
import torch
from lightning.pytorch import Trainer

from lightning_safety.callbacks._healing.probe import Probe
from lightning_safety.callbacks._healing.snapshot import Changing, OptimizerStates, Weights
from lightning_safety.callbacks._healing.trail import Batch, StepBatches, Trail
from lightning_safety.distributed.host_group import HostGroup
from lightning_safety.measure.divergence import Comparison, Losses, LossWatch

PRESENT, EARLIER = 6, 3  # batches
SPACING = 10  # steps between the earlier ones, so that a short burst of odd data does not pass for the run's own
MOST_BYTES = 128 * 2**20  # of each of the two, unless one batch takes more


@dataclass(eq=False)
class Snapshot:
    """``step`` is the first step whose update it lacks, and ``level`` the loss about then."""

    step: int = 0
    global_step: int = 0
    level: float = math.inf
    watch: LossWatch = field(default_factory=LossWatch)
    weights: Weights = field(default_factory=Weights)
    optimizers: OptimizerStates = field(default_factory=OptimizerStates)


class History:
    """At most two snapshots, the older first. Trouble is noticed late, so the newer one may already hold some."""

    def __init__(self, trainer: Trainer, trail: Trail, hosts: HostGroup) -> None:
        self._trainer, self._hosts, self._changing = trainer, hosts, Changing(trainer)
        self.probe = Probe(trainer, trail, self._changing, hosts)
        self.snapshots: list[Snapshot] = []
        self._present: list[Batch] = []
        self._earlier: list[Batch] = []

    def follow_weights(self, frozen_too: bool = False) -> None:
        """A weight that is thawed now has been as it is since before the snapshots."""
        new = self._changing.newly_trained() + (self._changing.newly_written() if frozen_too else [])
        for snapshot in self.snapshots if new else ():
            snapshot.weights.add(new)

    def note(self, step: StepBatches, loss: float, is_calm: bool) -> None:
        if self.snapshots[-1].level == math.inf and math.isfinite(loss):
            self.snapshots[-1].level = loss
        if batch := next((batch for batch in step.batches if batch.arguments and batch.backwards), None):
            self._present = _latest([*self._present, batch], PRESENT)
            if is_calm and (len(self._earlier) < EARLIER or step.number % SPACING == 0):
                self._earlier = _latest([*self._earlier, batch], EARLIER)

    def accept_batches(self) -> None:
        self._earlier = self._present[-EARLIER:]

    @torch.inference_mode(False)
    def take(self, step: int, watch: LossWatch, keep: Snapshot | None) -> None:
        """In the place of the snapshot that is not to be kept."""
        self.follow_weights(frozen_too=True)
        new = next((snapshot for snapshot in self.snapshots if snapshot is not keep), None) or Snapshot()
        new.step, new.global_step, new.watch = step, self._trainer.global_step, deepcopy(watch)
        new.level = watch.level if watch.losses else math.inf
        new.weights.take(self._changing)
        new.optimizers.take(self._trainer)
        self.snapshots = [new] if keep is None else [keep, new]

    @torch.inference_mode(False)
    def restore(self, snapshot: Snapshot) -> None:
        snapshot.weights.restore(self._trainer)
        snapshot.optimizers.restore(self._trainer)
        self.snapshots = self.snapshots[: self.snapshots.index(snapshot) + 1]

    def most_bytes(self) -> int:
        """Two snapshots, and the present weights during a probe. State that is yet to be made is reckoned as Adam's."""
        weights, state = self.snapshots[0].weights.size, self.snapshots[0].optimizers.size
        return 3 * weights + 2 * (state or self._changing.adam_bytes())

    def latest_loss(self) -> float | None:
        """Of the present weights, on which no step has yet shown anything."""
        present, _ = self._batches()
        rows = self.probe.losses(present[:1]) if present else None
        return rows[0][0] if rows else None

    def compare(self) -> dict[Snapshot, Comparison]:
        """Empty if the step cannot be run again."""
        present, earlier = self._batches()
        weights = [snapshot.weights for snapshot in self.snapshots]
        if not present or (rows := self.probe.losses([*present, *earlier], weights)) is None:
            return {}
        now, *then = (Losses(row[: len(present)], row[len(present) :]) for row in rows)
        as_trained = self.probe.means(np.array([batch.loss for batch in earlier])).tolist() if earlier else []
        return {
            snapshot: Comparison(now, losses, snapshot.level, as_trained)
            for snapshot, losses in zip(self.snapshots, then, strict=True)
        }

    def _batches(self) -> tuple[list[Batch], list[Batch]]:
        """As many as every rank has, the latest first."""
        present, earlier = self._hosts.reduce(np.array([len(self._present), len(self._earlier)]), np.minimum)
        return self._present[::-1][:present], self._earlier[::-1][:earlier]


def _latest(batches: Sequence[Batch], most: int) -> list[Batch]:
    return list(batches[-max(1, min(most, MOST_BYTES // max(batches[-1].size, 1))) :])
