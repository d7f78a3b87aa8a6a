"""Telling a restart by the launcher from a start by a person, and a failure that will come again from bad luck."""

import os
import re
import sys
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from lightning_safety.diagnosis import records
from lightning_safety.diagnosis.postmortem import findings_in
from lightning_safety.report.reading import Attempt, Event, Run, read_folder
from lightning_safety.report.writing import Writer

GAVE_UP = "gave_up"
# So many equal failures at one step end a job. A stall has no message to compare, and a divergence has had its tries.
REPEATS, REPEATS_BY_CAUSE = 2, {"hang": 3, "diverged": 1}
_BAD_LUCK = ("killed", "preempted", "network", "hardware")


@dataclass(frozen=True)
class Launch:
    """How a ``fit`` was started. The fields are the keys of ``launch`` in the event ``start``."""

    command: int  # a checksum of the script and its arguments, which may hold secrets
    settings: int  # a checksum of what tells this fit from the others of a sweep
    fit: int  # how many this process has begun before
    slurm_job: str | None
    requeues: int
    torchrun_job: str | None
    restarts: int

    @classmethod
    def of(cls, settings: object, fit: int) -> "Launch":
        read = os.environ.get
        torchrun_job = None
        if "TORCHELASTIC_RESTART_COUNT" in os.environ:
            torchrun_job = read("TORCHELASTIC_RUN_ID", "none")
            if torchrun_job == "none":  # the default, with which the address is fixed and tells jobs apart
                torchrun_job = f"{read('MASTER_ADDR')}:{read('MASTER_PORT')}"
        command, checksum = (zlib.crc32(ascii(each).encode()) for each in (sys.argv, settings))
        requeues, restarts = _number("SLURM_RESTART_COUNT"), _number("TORCHELASTIC_RESTART_COUNT")
        return cls(command, checksum, fit, read("SLURM_JOB_ID"), requeues, torchrun_job, restarts)

    @property
    def can_restart(self) -> bool:
        return self.slurm_job is not None or self.torchrun_job is not None

    def is_like(self, attempt: Attempt) -> bool:
        """Whether that was a fit with the same settings, by the same command in the same job."""
        earlier = _launch_of(attempt)
        if (earlier.get("command"), earlier.get("settings")) != (self.command, self.settings):
            return False
        if self.slurm_job and earlier.get("slurm_job") == self.slurm_job and self.requeues:
            return True
        if not self.torchrun_job or earlier.get("torchrun_job") != self.torchrun_job:
            return False
        launcher = torchrun_process()  # the name may have been another job's before it was started
        return attempt.start.time > launcher.create_time() - 1 if launcher else self.restarts > 0

    def has_restarted_since(self, attempt: Attempt) -> bool:
        earlier = _launch_of(attempt)
        if earlier.get("requeues") != self.requeues:
            return True
        if self.torchrun_job is None or earlier.get("torchrun_job") != self.torchrun_job:
            return False
        return earlier.get("restarts") != self.restarts or has_other_nodes()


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


def earlier_attempts(runs: Iterable[Run], launch: Launch) -> Run | None:
    """Those in whose place the launcher has started this fit.

    None if the job has had two fits that look alike. Their order says little, since a restarted script may leave out
    what it has finished, and a wrong guess would give one the weights of the other.
    """
    found = [(run, attempt) for run in runs for attempt in run.attempts if launch.is_like(attempt)]
    attempts = [attempt for _, attempt in found]
    is_one_fit = sum(not attempt.start.fields.get("is_restart") for attempt in attempts) == 1
    if not is_one_fit or any(_launch_of(attempt).get("fit") != launch.fit for attempt in attempts):
        return None
    return replace(found[0][0], attempts=attempts) if launch.has_restarted_since(attempts[-1]) else None


def note_if_caught(record: Path) -> None:
    """For a process that begins another fit. If this one has failed, then that did not end the script."""
    for attempt in read_folder(record.parent).attempts:
        if attempt.path == record and (end := attempt.last("end")) and attempt.outcome != "finished":
            writer = Writer(record)
            writer.event("caught", end.step, time=end.time)
            writer.close()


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


def repeated_failure(job: Run) -> tuple[Event, int] | None:
    """The end that the latest attempts have all come to, and how often, if that is often enough to give up."""
    same: list[Event] = []
    furthest = -1  # of the later attempts. One that got past the failure's step shows that it was no obstacle.
    for attempt in reversed(job.attempts):
        end = attempt.last("end")
        if end is None or "failure" not in end.fields or attempt.last("caught"):
            furthest = max(furthest, attempt.last_heard[0])
        elif furthest > end.step or (same and end.fields["failure"] != same[0].fields["failure"]):
            break
        else:
            same.append(end)
    if same and len(same) >= REPEATS_BY_CAUSE.get(same[0].fields["outcome"], REPEATS):
        return same[0], len(same)
    return None


def _launch_of(attempt: Attempt) -> dict[str, Any]:
    return launch if isinstance(launch := attempt.start.fields.get("launch"), dict) else {}


def _number(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0
