"""How fast memory grows, told apart from noise, from a single jump, and from a sawtooth."""

from dataclasses import dataclass
from heapq import nlargest
from itertools import accumulate, pairwise

# Short windows catch a fast leak in time, and long ones find a slow leak under noise.
WINDOWS = (12, 48, 192, 768, 3072)
# Allocators and caches that warm up grow by less than this.
SMALLEST_RISE = 32 * 2**20


@dataclass(frozen=True)
class Growth:
    """Bytes per step. ``steady_steps`` is how long the growth has been seen to last, and 0 if it may be noise.

    ``burst`` is what a single step may add, which is more than the rate if the memory is taken now and then.
    """

    rate: float
    steady_steps: int = 0
    burst: float = 0.0


class Trend:
    """The latest readings of some memory, one for each step."""

    def __init__(self) -> None:
        self._readings: list[float] = []

    def add(self, size: float) -> None:
        self._readings.append(size)
        del self._readings[: -WINDOWS[-1]]

    def growth(self) -> Growth | None:
        """None until there are enough readings."""
        available = len(self._readings) // 4 * 4
        if available < WINDOWS[0]:
            return None
        steady = None
        for length in sorted({min(window, available) for window in WINDOWS}, reverse=True):
            # A longer window is more precise, and gives way only to a leak that has become much faster.
            if self._is_steady(length) and (steady is None or self._rate(length) > 2 * steady.rate):
                steady = Growth(self._rate(length), length, self._burst(length))
        return steady or Growth(self._rate(min(WINDOWS[1], available)))

    def recent_peak(self) -> float:
        return max(self._readings[-WINDOWS[0] :])

    def _floors(self, length: int) -> list[float]:
        """The lowest reading in each quarter of a window: what was kept, whatever came and went on top of it."""
        window, quarter = self._readings[-length:], length // 4
        return [min(window[start : start + quarter]) for start in range(0, length, quarter)]

    def _rises(self, length: int) -> list[float]:
        first, second, third, last = self._floors(length)
        return sorted([second - first, third - second, last - third])

    def _rate(self, length: int) -> float:
        return self._rises(length)[1] / (length // 4)  # a single jump is in one of three rises, and not their median

    def _burst(self, length: int) -> float:
        """The second largest rise to a new peak, since one jump alone need not come again."""
        peaks = accumulate(self._readings[-length:], max)
        return nlargest(2, (later - earlier for earlier, later in pairwise(peaks)))[1]

    def _is_steady(self, length: int) -> bool:
        if self._readings[-1] - self._readings[-length] < SMALLEST_RISE / 4:  # the usual case, at no cost
            return False
        least, median, _ = self._rises(length)
        if 4 * median < SMALLEST_RISE or least < median / 3:
            return False
        return self._floors(length)[-1] > max(self._readings[-4 * length : -length // 2])
