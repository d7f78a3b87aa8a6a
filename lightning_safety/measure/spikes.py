"""Gradient norms that stand far above the usual ones."""

import math
from dataclasses import dataclass, field
from statistics import median

HISTORY = 128
LEAST_HISTORY = 16
LEAST_RATIO = 3  # on a very smooth run, many deviations are still a harmless change
DEVIATIONS = 6
NEW_LEVEL_AFTER = 5
DEVIATION_PER_MAD = 1.4826  # of a normal distribution


@dataclass
class SpikeDetector:
    """Judges each norm by the median and the median deviation of the logarithms of earlier ones.

    Spikes stay out of the history, where they would widen the threshold. Several in a row are the run's new level, and
    the history starts again from them.
    """

    history: list[float] = field(default_factory=list)
    in_a_row: list[float] = field(default_factory=list)

    @property
    def usual(self) -> float:
        return math.exp(median(self.history))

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
        if len(self.history) < LEAST_HISTORY:
            return False
        centre = median(self.history)
        if level - centre < math.log(LEAST_RATIO):
            return False
        return level - centre > DEVIATIONS * DEVIATION_PER_MAD * median(abs(old - centre) for old in self.history)
