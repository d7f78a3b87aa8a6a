"""Where a run's time went."""

from itertools import pairwise

import numpy as np

from lightning_safety.report.reading import Run

KEPT = "steps that were kept"


def time_spent(run: Run) -> dict[str, float]:
    """Seconds by use. They add up to the wall time from the first attempt's start to the record's last line."""
    spans = [(attempt.start.time, attempt.last_heard[1]) for attempt in run.attempts]
    # The system tells a process's start only to the second, so an attempt may seem to overlap the one before it.
    spans[1:] = [(max(start, before), end) for (_, before), (start, end) in pairwise(spans)]
    trains = [attempt.last("train") for attempt in run.attempts]
    spent = {KEPT: 0.0, "steps that were lost": 0.0}
    if steps := run.series.get("seconds"):
        spent = dict(
            zip(spent, (float(np.nansum(steps.values[part])) for part in (steps.kept, ~steps.kept)), strict=True)
        )
    spent |= {
        "start-up": sum(
            max(0.0, (train.time if train else end) - start) for train, (start, end) in zip(trains, spans, strict=True)
        ),
        "saves": _seconds_in(run, "save"),
        "validation": _seconds_in(run, "validation"),
        "between attempts": sum(start - end for (_, end), (start, _) in pairwise(spans)),
    }
    return spent | {"other": max(0.0, spans[-1][1] - spans[0][0] - sum(spent.values()))}


def goodput(spent: dict[str, float]) -> float:
    """The share of the wall time that went into steps that were kept."""
    return spent[KEPT] / (sum(spent.values()) or 1)


def _seconds_in(run: Run, kind: str) -> float:
    seconds = (event.fields.get("seconds") for event in run.events if event.kind == kind)
    return sum(each for each in seconds if isinstance(each, int | float))
