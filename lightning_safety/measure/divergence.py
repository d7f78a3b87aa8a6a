"""Telling a loss that has diverged from one that is noisy, or that has met harder data.

``LossWatch`` only raises the alarm. The evidence is a ``Comparison`` of the present weights with a snapshot's on the
same batches, which neither noise nor a change of data can sway. ``Case`` decides when to compare, and when to act.
"""

import math
from dataclasses import dataclass, field
from enum import IntEnum, auto
from itertools import pairwise
from statistics import fmean, median

SHORT, LONG = 10, 50  # steps, over which the loss is smoothed
# A rise counts from this share of the loss, and of the run's first loss: near zero, any wobble is a large share.
RISE, RISE_OF_FIRST = 0.2, 0.1
# Shares of that margin, from which the loss is no longer at its best, and from which that is looked into.
SLIGHT, MARKED = 1 / 8, 1 / 2
GRAVE = 3  # margins. A model that is worse by so many is learning afresh, however fast its loss falls.
ERRORS = 5  # standard errors of a median. The lowest of many medians lies about half as many below the truth.
SOON, LATER = 5, 20  # steps until the next comparison
OTHER_DATA_STAYS, WORSE_STAYS = 60, 500  # steps, after which the higher loss is the run's new level


@dataclass
class LossWatch:
    """Holds the smoothed loss against the lowest that it has been."""

    losses: list[float] = field(default_factory=list)
    changes: list[float] = field(default_factory=list)  # from step to step, outside any rise
    best: list[float] = field(default_factory=lambda: [math.inf, math.inf])  # of the short and the long median
    first: float = 0.0
    count: int = 0

    @property
    def level(self) -> float:
        return median(self.losses[-SHORT:]) if self.losses else math.nan

    @property
    def margin(self) -> float:
        return max(RISE * abs(self.best[0]), RISE_OF_FIRST * abs(self.first))

    def add(self, loss: float) -> None:
        """Take note of a finite loss."""
        is_usual = not self.stands_out(loss)
        if self.losses and is_usual:
            self.changes = [*self.changes[1 - LONG :], abs(loss - self.losses[-1])]
        self.losses, self.count = [*self.losses[1 - LONG :], loss], self.count + 1
        if self.count <= SHORT:
            self.first = min(self.level, self.losses[0])
        is_settling = is_usual and len(self.losses) <= SHORT  # the median of a few may have been low by luck
        self.best[0] = self.level if is_settling else min(self.best[0], self.level)
        if len(self.losses) == LONG:
            self.best[1] = min(self.best[1], median(self.losses))

    def stands_out(self, loss: float) -> bool:
        """Whether a single loss lies far above the usual ones."""
        return not loss <= self.best[0] + max(self.margin, 4 * self._noise)

    def has_risen(self, share: float = 1) -> bool:
        """Whether the smoothed loss is up by this share of the margin, and by more than its noise explains."""
        least, error = share * self.margin, ERRORS * math.sqrt(math.pi / 2) * self._noise
        return any(
            len(self.losses) > width // 2 and median(self.losses[-width:]) > best + max(least, error / math.sqrt(width))
            for width, best in zip((SHORT, LONG), self.best, strict=True)
        )

    def accept(self) -> None:
        """The latest losses are the run's level from now on."""
        self.losses = self.losses[-SHORT // 2 :]
        self.changes = [*self.changes[-SHORT:], *(abs(after - before) for before, after in pairwise(self.losses))]
        self.best = [self.level if self.losses else math.inf, math.inf]

    @property
    def _noise(self) -> float:
        """The standard deviation of one loss. In a normal distribution, the median change is 0.95 of it."""
        return median(self.changes) if self.changes else 0.0


class Verdict(IntEnum):
    """From the best to the worst."""

    HEALTHY = auto()  # no snapshot does better
    OTHER_DATA = auto()  # the weights have lost on the earlier batches, but not on the present ones
    WORSE = auto()  # a snapshot does better, but not by the margin
    UNLEARNT = auto()  # the data is as it was, and the weights have lost what they had learnt since the snapshot
    DIVERGED = auto()  # a snapshot does better by the margin


@dataclass(frozen=True)
class Losses:
    """Of one set of weights, on the latest batches and on some from before the loss rose."""

    present: list[float]
    earlier: list[float]

    @property
    def typical(self) -> float:
        finite = list(filter(math.isfinite, self.present))
        return fmean(finite) if finite else math.inf

    def beats(self, other: "Losses", by: float) -> bool:
        """On nearly all present batches, and on half of them by so much. Anything less may be the luck of the draw."""
        gaps = _gaps(other.present, self.present)
        return sum(gap <= 0 for gap in gaps) <= len(gaps) // 6 and median(gaps) > by


@dataclass(frozen=True)
class Comparison:
    now: Losses
    snapshot: Losses
    level_of_snapshot: float  # the loss when it was taken
    earlier_as_trained: list[float]

    @property
    def gap(self) -> float:
        """By how much the snapshot does better on the present batches."""
        return median(_gaps(self.now.present, self.snapshot.present))

    def verdict(self, margin: float) -> tuple[Verdict, float]:
        """With the size of the damage."""
        gaps = _gaps(self.now.present, self.snapshot.present)
        # A snapshot that wins on the present batches alone has merely been trained on their like more recently.
        on_earlier = median(_gaps(self.now.earlier, self.snapshot.earlier) or gaps)
        if self.gap == math.inf or (self.snapshot.beats(self.now, margin) and on_earlier > margin / 2):
            return Verdict.DIVERGED, self.gap
        forgotten = median(_gaps(self.now.earlier, self.earlier_as_trained) or [0.0])
        if forgotten > 2 * margin and self._is_same_data(forgotten):
            return Verdict.UNLEARNT, forgotten
        if self.snapshot.beats(self.now, SLIGHT * margin) and on_earlier > 0:
            return Verdict.WORSE, self.gap
        return Verdict.OTHER_DATA if forgotten > MARKED * margin else Verdict.HEALTHY, 0.0

    def _is_same_data(self, forgotten: float) -> bool:
        """Both sets of weights find all batches alike, and the loss still means what it meant at the snapshot."""
        now, then = (abs(median(losses.present) - median(losses.earlier)) for losses in (self.now, self.snapshot))
        change_of_loss = median(self.snapshot.earlier) - self.level_of_snapshot
        return now < forgotten / 4 and then < forgotten / 2 and change_of_loss < forgotten / 2


@dataclass
class Case:
    """One rise of the loss, from the first comparison on. ``patience`` stretches the wait for the second."""

    opened: int
    patience: int = 1
    due: int = 0
    damage: float | None = None  # at the last comparison
    has_other_data: bool = False
    has_diverged: bool = False  # at any comparison
    was_half_healed: bool = False  # at the last one

    def is_half_healed(self, verdict: Verdict, damage: float, margin: float) -> bool:
        """Weights that have diverged are not well again as soon as they are just within the margin."""
        return self.has_diverged and not self.has_other_data and verdict is Verdict.WORSE and damage > MARKED * margin

    def hear(self, step: int, verdict: Verdict, damage: float, margin: float) -> Verdict | None:
        """``DIVERGED`` if it is time to go back, ``HEALTHY`` if the loss is to be accepted, and None until then."""
        self.has_other_data |= verdict is Verdict.OTHER_DATA
        if verdict is Verdict.UNLEARNT and self.has_other_data:  # learning other data to the end can look the same
            verdict = Verdict.OTHER_DATA
        before, self.damage, self.due = self.damage, None, step + LATER
        self.has_diverged |= verdict is Verdict.DIVERGED
        was_half_healed, self.was_half_healed = self.was_half_healed, self.is_half_healed(verdict, damage, margin)
        if self.was_half_healed:
            self.damage = damage
            return Verdict.DIVERGED if was_half_healed else None
        if verdict in (Verdict.DIVERGED, Verdict.UNLEARNT):
            is_grave = damage > GRAVE * margin and not self.has_other_data
            if damage == math.inf or (before is not None and (is_grave or damage > before / 2)):  # or it is healing
                return Verdict.DIVERGED
            self.damage = damage
            if verdict is Verdict.DIVERGED and not self.has_other_data:
                self.due = step + SOON * self.patience
            return None
        stays = {Verdict.HEALTHY: 0, Verdict.OTHER_DATA: OTHER_DATA_STAYS, Verdict.WORSE: WORSE_STAYS}[verdict]
        return Verdict.HEALTHY if step - self.opened >= stays else None


def _gaps(losses: list[float], others: list[float]) -> list[float]:
    """A loss that is not finite is worse than any that is, and as bad as another."""
    pairs = ([loss if math.isfinite(loss) else math.inf for loss in pair] for pair in zip(losses, others, strict=True))
    return [0.0 if loss == other else loss - other for loss, other in pairs]
