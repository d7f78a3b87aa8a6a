"""Gradient norms that stand far above the usual ones."""

import math
from dataclasses import dataclass, field
from statistics import median

HISTORY = 128
RECENT = 8  # the norms that tell where the run is now
LEAST_HISTORY = 3
# On a very smooth run many deviations are still a harmless change, and a gradual climb is never a spike.
LEAST_RATIO = 3
DEVIATIONS = 6
# A short history says little about the noise, so n norms allow at least a rise of exp(DOUBT / n): 150 times after 4.
DOUBT = 20
NEW_LEVEL_AFTER = 5
DEVIATION_PER_MAD = 1.4826  # of a normal distribution


@dataclass
class SpikeDetector:
    """Judges the logarithm of each norm by how far it lies above the latest ones, against the noise around the trend.

    Spikes stay out of the history, where they would widen the threshold. Several in a row are the run's new level, and
    the history starts again from them.
    """

    history: list[float] = field(default_factory=list)
    in_a_row: list[float] = field(default_factory=list)

    @property
    def usual(self) -> float:
        return math.exp(median(self.history[-RECENT:]))

    def is_spike(self, norm: float) -> bool:
        """Takes note of a finite norm, and judges it."""
        if norm == 0:
            return False
        level = math.log(norm)
        if not self._stands_out(level):
            self.history, self.in_a_row = [*self.history[1 - HISTORY :], level], []
            return False
        self.in_a_row.append(level)
        if len(self.in_a_row) < NEW_LEVEL_AFTER:
            return True
        self.history, self.in_a_row = self.in_a_row, []
        return False

    def _stands_out(self, level: float) -> bool:
        history, count = self.history, len(self.history)
        if count < LEAST_HISTORY or level - max(history[-RECENT:]) < math.log(LEAST_RATIO):
            return False
        excess = level - _expected(history)
        if excess < max(math.log(LEAST_RATIO), DOUBT / count):
            return False
        # Second differences are free of any trend, and have 6 times the variance of the noise. A few may understate it.
        bends = (abs(history[i - 2] - 2 * history[i - 1] + history[i]) for i in range(2, count))
        deviation = DEVIATION_PER_MAD * median(bends) / math.sqrt(6)
        # They are also blind to slow swings, which show in how far one norm in ten has been above what was expected.
        excesses = sorted(history[i] - _expected(history[:i]) for i in range(2, count))
        return excess > max(DEVIATIONS * deviation * (1 + 4 / count), 3 * excesses[len(excesses) * 9 // 10 - 1])


def _expected(levels: list[float]) -> float:
    """The median of the latest levels, carried on to the next step if they are rising. A fall may end at any time."""
    width = min(RECENT, len(levels) // 2)
    earlier, latest = median(levels[-2 * width : -width]), median(levels[-width:])
    return latest + max(0.0, latest - earlier) * (width + 1) / (2 * width)
