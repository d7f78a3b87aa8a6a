"""Telling a restart by the launcher from a start by a person, and a failure that will come again from bad luck."""

import os
import re
import sys
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import psutil

from lightning_safety.diagnosis import records
from lightning_safety.diagnosis.postmortem import findings_in
from lightning_safety.report.reading import Attempt, Event, Run
from lightning_safety.report.writing import Writer

GAVE_UP = "gave_up"
# So many equal failures at one step end a job. A stall has no message to compare, so it takes one more.
REPEATS, REPEATED_STALLS = 2, 3
_BAD_LUCK = ("killed", "preempted", "network", "hardware")


@dataclass(frozen=True)
class Launch:
    """How a ``fit`` was started. The fields are the keys of ``launch`` in the event ``start``."""

    command: int  # a checksum of the script and its arguments, which may hold secrets
    fit: int  # how many this process has begun before
    slurm_job: str | None
    requeues: int
    torchrun_job: str | None
    restarts: int

    @classmethod
    def of(cls, fit: int) -> "Launch":
        read = os.environ.get
        torchrun_job = None
        if "TORCHELASTIC_RESTART_COUNT" in os.environ:
            torchrun_job = read("TORCHELASTIC_RUN_ID", "none")
            if torchrun_job == "none":  # the default, with which the address is fixed and tells jobs apart
                torchrun_job = f"{read('MASTER_ADDR')}:{read('MASTER_PORT')}"
        command = zlib.crc32(ascii(sys.argv).encode())
        requeues, restarts = _number("SLURM_RESTART_COUNT"), _number("TORCHELASTIC_RESTART_COUNT")
        return cls(command, fit, read("SLURM_JOB_ID"), requeues, torchrun_job, restarts)

    @property
    def can_restart(self) -> bool:
        return self.slurm_job is not None or self.torchrun_job is not None

    def follows(self, attempt: Attempt) -> bool:
        """Whether the launcher has started this by itself, in the place of that attempt."""
        earlier: Any = attempt.start.fields.get("launch")
        if not isinstance(earlier, dict) or (earlier.get("command"), earlier.get("fit")) != (self.command, self.fit):
            return False
        if self.slurm_job and earlier.get("slurm_job") == self.slurm_job and earlier.get("requeues") != self.requeues:
            return True
        may_be_restart = self.restarts > 0 or has_other_nodes()
        if not (self.torchrun_job and earlier.get("torchrun_job") == self.torchrun_job and may_be_restart):
            return False
        launcher = torchrun_process()  # the name may have been another job's before it was started
        return attempt.start.time > launcher.create_time() - 1 if launcher else self.restarts > 0


def has_other_nodes() -> bool:
    """Then a count of 0 restarts says nothing, since each torchrun counts only the failures of its own node."""
    return _number("GROUP_WORLD_SIZE") > 1


def torchrun_process() -> psutil.Process | None:
    """The launcher of this process, which a wrapper script may stand between."""
    with suppress(psutil.Error):
        for parent in psutil.Process().parents():
            if "TORCHELASTIC_RESTART_COUNT" not in parent.environ():
                words = parent.cmdline()
                is_it = any(
                    re.search(r"(^|/)(torchrun|torch[./]distributed[./](run|launch)(\.py)?)$", w) for w in words
                )
                return parent if is_it else None
    return None


def restarted_run(runs: Iterable[Run], launch: Launch) -> Run | None:
    """The run that this launch goes on with. None if there are two, since a wrong guess would mix their weights."""
    found = [run for run in runs if run.attempts and launch.follows(run.attempts[-1])]
    return found[0] if len(found) == 1 else None


def note_how_it_ended(attempt: Attempt) -> None:
    """Append what all ranks' crash records say. Its own rank 0 may have had no last word, or have seen only an echo."""
    if attempt.outcome in ("finished", "preempted", GAVE_UP):
        return
    everyone = records.read_run(attempt.path.parents[2] / records.FOLDER / attempt.path.stem)
    findings, end = findings_in(everyone), attempt.last("end")
    if not findings and end:
        return
    step, heard = attempt.last_heard
    outcome, message = "killed", "It ended without a word."
    fields: dict[str, object] = {}
    if findings:
        first = findings[0]
        record = next((record for record in everyone if record.rank in first.ranks), everyone[0])
        outcome, message, fields = first.cause, first.evidence, {"ranks": first.ranks}
        if outcome not in _BAD_LUCK or (outcome == "killed" and record.fatal_signal):
            error = re.sub(r"0x\w+|\d+", "#", record.errors[0].strip()[:200]) if record.errors else record.fatal_signal
            fields["failure"] = f"{outcome} at step {record.step}: {error}"
    writer = Writer(attempt.path)
    writer.event("end", max(0, step), message, time=heard, outcome=outcome, **fields)
    writer.close()


def since_launch(run: Run) -> Run:
    """The attempts from the last one that a person has started."""
    by_hand = [index for index, attempt in enumerate(run.attempts) if not attempt.start.fields.get("is_restart")]
    return replace(run, attempts=run.attempts[max(by_hand, default=0) :])


def repeated_failure(job: Run) -> tuple[Event, int] | None:
    """The end that the latest attempts have all come to, and how often, if that is often enough to give up."""
    ends = [end for attempt in job.attempts if (end := attempt.last("end")) and "failure" in end.fields]
    same = list(takewhile(lambda end: end.fields["failure"] == ends[-1].fields["failure"], reversed(ends)))
    if same and len(same) >= (REPEATED_STALLS if same[0].fields["outcome"] == "hang" else REPEATS):
        return same[0], len(same)
    return None


def _number(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0
