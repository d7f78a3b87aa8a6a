"""What a run of batches held, added up without waiting for the device."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lightning_safety.measure.tokens import Rows

MOST_PENDING = 16


@dataclass(frozen=True)
class Work:
    """Numbers, or tensors on the device. ``padded_tokens`` counts the padding too, and NaN is unknown."""

    samples: Any = 0
    tokens: Any = 0
    padded_tokens: Any = 0
    flops: Any = 0

    def __add__(self, other: "Work") -> "Work":
        return Work(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))


@dataclass(frozen=True)
class Batch:
    """All that is kept of a batch. ``tokens`` is a count that was given, and stands in for that of the rows."""

    samples: int | None
    rows: list[Rows]
    tokens: float | Tensor | None = None
    flops_of: Callable[[Rows], Tensor] | None = None

    def work(self) -> Work:
        tokens: Any = math.nan
        flops: Any = math.nan
        padded_tokens = math.nan
        if self.rows:
            tokens = sum(rows.real.sum() for rows in self.rows)
            padded_tokens = sum(rows.real.numel() for rows in self.rows)
            flops = sum(map(self.flops_of, self.rows)) if self.flops_of else math.nan
        samples = math.nan if self.samples is None else self.samples
        return Work(samples, tokens if self.tokens is None else self.tokens, padded_tokens, flops)


class Tally:
    """Counts many batches at a time: between steps the host's caches are cold, and each small operation is dear."""

    def __init__(self) -> None:
        self._sum = Work()
        self._pending: list[Batch] = []

    def add(self, batch: Batch) -> None:
        self._pending.append(batch)
        if len(self._pending) == MOST_PENDING:
            self._count()

    def take(self) -> Work:
        """The work since the last call. This waits for the device."""
        self._count()
        work, self._sum = self._sum, Work()
        return Work(*map(float, vars(work).values()))

    def _count(self) -> None:
        self._sum = sum((batch.work() for batch in self._pending), self._sum)
        self._pending = []
