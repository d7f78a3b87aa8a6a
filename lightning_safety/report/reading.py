"""Reading a run's record, also while it is written. A line that a kill or a full disk has torn is passed over."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import numpy as np

from lightning_safety.report.writing import FOLDER, SUFFIX, VERSION

TROUBLES = {"skip": "skipped step", "spike": "spike", "rollback": "rollback", "warning": "warning"}
_BLOCK = 2**18
_EVENT = re.compile(rb'\{"event":.*')


@dataclass(frozen=True)
class Event:
    """Something that happened. ``fields`` holds what is particular to its kind."""

    kind: str
    step: int
    time: float
    message: str
    fields: dict[str, Any]


@dataclass(frozen=True)
class Series:
    """One figure, in the order of writing. A step that was run again after a restart is there once for each time."""

    steps: np.ndarray
    values: np.ndarray  # NaN where the figure was not finite
    attempts: np.ndarray  # the index in ``Run.attempts``
    kept: np.ndarray  # False where a skip, a rollback or a restart has thrown the step's update away


@dataclass(frozen=True)
class Attempt:
    """One call of ``fit``."""

    path: Path
    start: Event

    @cached_property
    def events(self) -> list[Event]:
        lines = (line for block in _blocks(self.path) for line in _EVENT.findall(block))
        return [event for line in lines if (event := _event(line))]

    def last(self, kind: str) -> Event | None:
        return next((event for event in reversed(self.events) if event.kind == kind), None)

    @property
    def outcome(self) -> str | None:
        """``finished``, or one of the causes that ``diagnose`` knows. None while it runs, and after a kill."""
        return str(end.fields.get("outcome")) if (end := self.last("end")) else None

    @cached_property
    def columns(self) -> dict[str, np.ndarray]:
        """For each name, a row of steps above a row of values."""
        parts = defaultdict(list)
        for block in _blocks(self.path):
            for names, table in _tables(block):
                for index, name in enumerate(names):
                    parts[name].append(table[:, [names.index("step"), index]].T)
        return {name: np.concatenate(pieces, axis=1) for name, pieces in parts.items() if name != "step"}

    @property
    def last_heard(self) -> tuple[int, float]:
        """The last step that it is known to have ended, or the one before its first, and when it last wrote."""
        step, heard = (self.last("train") or self.start).step - 1, max(event.time for event in self.events)
        if "time" in self.columns:
            steps, times = self.columns["time"]
            step, heard = int(steps[-1]), float(np.fmax(heard, times[-1]))
        return step, heard


@dataclass(frozen=True)
class Run:
    """All attempts at one run, the earliest first."""

    folder: Path
    attempts: list[Attempt]

    @property
    def events(self) -> list[Event]:
        return [event for attempt in self.attempts for event in attempt.events]

    @cached_property
    def series(self) -> dict[str, Series]:
        parts, undone = defaultdict(list), np.fromiter(self._undone(), np.int64)
        for index, (attempt, horizon) in enumerate(zip(self.attempts, self._horizons(), strict=True)):
            for name, (steps, values) in attempt.columns.items():
                steps = steps.astype(np.int64)
                kept = (steps < horizon) & ~np.isin(steps, undone)
                kept &= steps <= np.minimum.accumulate(steps[::-1])[::-1]  # the Tuner takes its trial steps back
                parts[name].append((steps, values, np.full(len(steps), index), kept))
        return {name: Series(*map(np.concatenate, zip(*pieces, strict=True))) for name, pieces in parts.items()}

    def _horizons(self) -> list[float]:
        """For each attempt, the first step that a later one has taken up again."""
        firsts = [train.step if (train := attempt.last("train")) else math.inf for attempt in self.attempts]
        return [min(firsts[index + 1 :], default=math.inf) for index in range(len(firsts))]

    def _undone(self) -> Iterator[int]:
        """Skipped and rolled-back steps. A restart from before either event takes the event back."""
        for attempt, horizon in zip(self.attempts, self._horizons(), strict=True):
            for event in attempt.events:
                if event.kind in ("skip", "rollback") and event.step < horizon:
                    first = event.fields.get("to_step", event.step)
                    yield from range(first, event.step + 1) if isinstance(first, int) else ()


def read_run(path: Path) -> Run:
    """The run that was last worked on under a ``default_root_dir``, or the one whose own folder this is."""
    root = path.parent if path.name == FOLDER else path
    for folder in [path] if path.parent.name == FOLDER else run_folders(root):
        if (run := read_folder(folder)).attempts:
            return run
    raise FileNotFoundError(
        f"{path} holds no record of a run. Name the default_root_dir of a Trainer that had safety_callbacks()."
    )


def run_folders(root: Path) -> list[Path]:
    """The folders of the runs under a ``default_root_dir``, with the one that was last worked on first."""
    files = sorted((root / FOLDER).glob(f"*/*{SUFFIX}"), key=lambda file: file.name, reverse=True)
    return list(dict.fromkeys(file.parent for file in files))


def read_folder(folder: Path) -> Run:
    """This reads each attempt's first line alone. The rest is read when it is first asked for."""
    attempts = []
    for path in sorted(folder.glob(f"*{SUFFIX}")):
        with path.open("rb") as file:
            start = _event(file.readline(_BLOCK))
        if start is None or start.kind != "start":
            continue
        if (version := start.fields.get("version")) != VERSION:
            raise ValueError(
                f"{path} is in version {version} of the record's format, and this release reads version {VERSION}. "
                "Upgrade lightning-safety."
            )
        attempts.append(Attempt(path, start))
    return Run(folder, attempts)


def _blocks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            yield block + file.readline()


def _event(line: bytes) -> Event | None:
    with suppress(ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        entry = json.loads(line)
        kind, step, time, message = (entry.pop(key) for key in ("event", "step", "time", "message"))
        return Event(str(kind), int(step), float(time), str(message), entry)
    return None


def _tables(block: bytes) -> Iterator[tuple[tuple[str, ...], np.ndarray]]:
    """Each stretch of lines with the same names, as a matrix."""
    try:
        entries = json.loads(b"[%s]" % block.strip().replace(b"\n", b","))  # four times as fast as line by line
    except (ValueError, RecursionError):
        entries = list(_each_whole(block))
    entries = [entry for entry in entries if type(entry) is dict and "event" not in entry and "step" in entry]
    for names, stretch in groupby(entries, tuple):
        rows = list(chain.from_iterable(map(dict.values, stretch)))
        with suppress(ValueError, TypeError, OverflowError):
            table = np.array(rows, np.float64).reshape(-1, len(names))
            if np.isfinite(table[:, names.index("step")]).all():
                yield names, table


def _each_whole(block: bytes) -> Iterator[Any]:
    for line in block.splitlines():
        with suppress(ValueError, RecursionError):
            yield json.loads(line)
