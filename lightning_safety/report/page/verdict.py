"""What the page says first: how the run ended, or that it has not, and what happened on the way."""

import time
from collections import Counter
from dataclasses import dataclass
from typing import Literal

import numpy as np

from lightning_safety.diagnosis import records
from lightning_safety.diagnosis.advice import CAUSES
from lightning_safety.diagnosis.evidence import Finding
from lightning_safety.diagnosis.postmortem import findings_in
from lightning_safety.diagnosis.ranks import name_ranks
from lightning_safety.report.reading import TROUBLES, Attempt, Run

_QUIET_SECONDS = 60.0  # for which a live run may write nothing, if its steps are short
_NOTICEABLE_LAG = 0.05  # of a step
_OFTEN = 0.1  # of the measurements. Any rank is late now and then.
_STRETCHES, _RISE = 20, 0.2  # the loss's level is the median of a 20th of the run, and has risen if it is up by a fifth


@dataclass(frozen=True)
class Verdict:
    state: Literal["finished", "running", "stopped", "failed"]
    headline: str
    message: str = ""
    findings: tuple[Finding, ...] = ()


@dataclass(frozen=True)
class SlowRank:
    rank: int
    share: float  # of the measurements in which it was the last, by a noticeable lag
    lag: float  # the median of those, in seconds


@dataclass(frozen=True)
class LossLevels:
    first: float
    lowest: float
    step_of_lowest: int
    last: float

    @property
    def has_risen(self) -> bool:
        return self.last - self.lowest > _RISE * max(abs(self.lowest), abs(self.first) / 2)


def judge(run: Run) -> Verdict:
    attempt = run.attempts[-1]
    steps, end = attempt.last_heard[0] + 1, attempt.last("end")
    if attempt.outcome == "finished":
        return Verdict("finished", f"The run finished after {counted(steps, 'step')}.")
    ranks = records.read_run(run.folder.parents[1] / records.FOLDER / attempt.path.stem)
    findings = tuple(findings_in(ranks))
    if end is None and _is_alive(attempt, ranks) and not any(rank.errors or rank.stall for rank in ranks):
        return Verdict("running", f"The run is under way, and has taken {counted(steps, 'step')}.")
    cause = findings[0].cause if findings else attempt.outcome
    message = end.message if end and not findings else ""
    if cause == "preempted":
        return Verdict("stopped", f"The run was told to stop, and did after {counted(steps, 'step')}.", message)
    if cause not in CAUSES:
        silence = "It was killed, or is stuck, and left no word of why."
        return Verdict("failed", f"The run broke off at step {steps:,}.", message or silence)
    where = f" on {name_ranks(findings[0].ranks)}" if findings and findings[0].ranks else ""
    return Verdict("failed", f"The run failed at step {steps:,}: {CAUSES[cause][0]}{where}.", message, findings)


def on_the_way(run: Run) -> str:
    kinds = Counter(event.kind for event in run.events)
    counts = {noun: kinds[kind] for kind, noun in TROUBLES.items()} | {"restart": len(run.attempts) - 1}
    if not (parts := [counted(count, noun) for noun, count in counts.items() if count]):
        return "No skipped step, spike, rollback, warning or restart is on record."
    return f"On the way it had {' and '.join(filter(None, [', '.join(parts[:-1]), parts[-1]]))}."


def loss_levels(run: Run) -> LossLevels | None:
    """Of the steps that were kept. None for a run that is too short to tell its level from noise."""
    if (loss := run.series.get("loss")) is None:
        return None
    counts = loss.kept & np.isfinite(loss.values)
    if (stretches := min(_STRETCHES, counts.sum() // 10)) < 2:
        return None
    levels = [float(np.median(stretch)) for stretch in np.array_split(loss.values[counts], stretches)]
    step = np.median(np.array_split(loss.steps[counts], stretches)[np.argmin(levels)])
    return LossLevels(levels[0], min(levels), int(step), levels[-1])


def slow_ranks(run: Run) -> list[SlowRank] | None:
    """The ranks that the others waited for, the most frequent first. None if that was not measured."""
    names = ("throughput/slowest_rank", "throughput/slowest_rank_lag_sec", "throughput/step_time_sec")
    if not all(name in run.series for name in names) or not run.series[names[1]].values.any():  # as on one device
        return None
    by_step = [dict(zip(run.series[name].steps, run.series[name].values, strict=True)) for name in names]
    rows = np.array([[each[step] for each in by_step] for step in set.intersection(*map(set, by_step))]).reshape(-1, 3)
    late = rows[(rows[:, 1] > _NOTICEABLE_LAG * rows[:, 2]) & np.isfinite(rows[:, 0])]
    return [
        SlowRank(int(rank), times / len(rows), float(np.median(late[late[:, 0] == rank, 1])))
        for rank, times in Counter(late[:, 0]).most_common(5)
        if times > max(1, _OFTEN * len(rows))
    ]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _is_alive(attempt: Attempt, ranks: list[records.Record]) -> bool:
    """By its processes, if they are on this host, or else by how lately it has written."""
    if local := [rank for rank in ranks if rank.is_local]:
        return all(rank.process() for rank in local)
    heard = max([attempt.last_heard[1], *(rank.time for rank in ranks)])
    last_step = attempt.columns["seconds"][1, -1] if "seconds" in attempt.columns else 0.0
    return time.time() - heard < max(_QUIET_SECONDS, 3 * last_step)
