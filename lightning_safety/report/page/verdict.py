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
from lightning_safety.report.reading import Attempt, Run

TROUBLES = {"skip": "skipped step", "spike": "spike", "rollback": "rollback"}
_QUIET_SECONDS = 60.0  # for which a live run may write nothing, if its steps are short
_NOTICEABLE_LAG = 0.05  # of a step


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
        return "No skipped step, spike, rollback or restart is on record."
    return f"On the way it had {' and '.join(filter(None, [', '.join(parts[:-1]), parts[-1]]))}."


def slow_ranks(run: Run) -> list[SlowRank] | None:
    """The ranks that the others waited for, the most frequent first. None if that was not measured."""
    names = ("throughput/slowest_rank", "throughput/slowest_rank_lag_sec", "throughput/step_time_sec")
    if not all(name in run.series for name in names):
        return None
    by_step = [dict(zip(run.series[name].steps, run.series[name].values, strict=True)) for name in names]
    rows = np.array([[each[step] for each in by_step] for step in set.intersection(*map(set, by_step))]).reshape(-1, 3)
    late = rows[(rows[:, 1] > _NOTICEABLE_LAG * rows[:, 2]) & np.isfinite(rows[:, 0])]
    return [
        SlowRank(int(rank), times / len(rows), float(np.median(late[late[:, 0] == rank, 1])))
        for rank, times in Counter(late[:, 0]).most_common(5)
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
