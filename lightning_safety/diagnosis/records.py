"""The record that each rank keeps of itself, in ``crash_reports/<run>/rank<N>.json``.

Beside it lies ``rank<N>.trail``: one line with the rank's position, cheap enough to rewrite in every step, and then
the stacks that Python writes at a fatal signal or a stall. A run that ends well removes both.
"""

import json
import os
import re
import socket
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from types import GenericAlias
from typing import get_args, get_origin

import psutil

FOLDER = "crash_reports"
VERSION = 1
NAME = re.compile(r"rank\d+\.json")
POSITION_WIDTH = 64
_LARGEST = 2**20


@dataclass
class Record:
    """The fields are the file's keys. Readers ignore keys that they do not know, so adding one needs no new version."""

    rank: int
    world_size: int
    host: str
    pid: int
    process_started: float
    version: int = VERSION
    time: float = 0.0  # of writing; a live rank rewrites its record every ``interval`` seconds
    interval: float = 1.0
    step: int = 0
    phase: str = "start-up"
    idle: float = 0.0  # seconds since the last sign of progress
    layout: dict[str, str | int] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    batch: dict[str, list[int]] = field(default_factory=dict)  # shapes
    memory: dict[str, float] = field(default_factory=dict)
    collectives: dict[str, int] = field(default_factory=dict)  # how many this rank has begun, by group
    stack: list[str] = field(default_factory=list)  # where it raised, or where it is idle; the innermost call last
    errors: list[str] = field(default_factory=list)  # the chain of exceptions, the oldest first
    stall: dict[str, float] = field(default_factory=dict)  # ``seconds``, the ``time`` of noticing, and ``is_fatal``
    stopped_for: str = ""  # the cause, if all ranks agreed to stop
    blames: list[int] = field(default_factory=list)  # the ranks at fault for the stall or the stop
    saw_die: dict[str, float] = field(default_factory=dict)  # when it saw which rank's process vanish
    fatal_signal: str = ""  # from the trail
    hosts: list[str] = field(default_factory=list)  # the job's, by node; in the record of each node's first rank
    absent: list[int] = field(default_factory=list)  # the ranks that have not begun this run
    cut_off: float = 0.0  # seconds for which the job's store has been out of reach
    dormant: float = 0.0  # seconds of the start-up for which it has neither computed, read nor written
    gpu: str = ""  # where its GPU is, while the rank stands still

    def as_text(self) -> str:
        return json.dumps(vars(self), indent=1)

    def write(self, folder: Path) -> None:
        """Replace the file in one move, so that a kill never leaves half of it."""
        draft, file = folder / f"rank{self.rank}.draft", folder / f"rank{self.rank}.json"
        draft.write_text(text := self.as_text(), encoding="utf-8")
        try:
            draft.replace(file)
        except OSError:  # a mounted bucket has no renames, but uploads a file whole
            file.write_text(text, encoding="utf-8")

    def process(self) -> psutil.Process | None:
        """The rank's process, if it is alive on this host and its id has not passed to another."""
        try:
            process = psutil.Process(self.pid)
            is_same = self.is_local and abs(process.create_time() - self.process_started) < 2
            return process if is_same and is_alive(process) else None
        except (psutil.Error, ValueError, OverflowError):
            return None

    def is_silent_at(self, moment: float) -> bool:
        """Whether it had stopped writing by then, without a word of why."""
        return not (self.errors or self.stall) and moment - self.time > 2 * self.interval + 1

    @property
    def is_local(self) -> bool:
        return self.host == socket.gethostname()


def is_alive(process: psutil.Process) -> bool:
    if os.access(f"/proc/{process.pid}/exe", os.F_OK):  # asked ten times a second, and this costs a quarter as much
        return True
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def read_run(folder: Path, remark: Callable[[str], None] = lambda _: None) -> list[Record]:
    """The records in one run's folder, by rank. One that cannot be read is skipped with a remark."""
    return read_all([path for path in folder.glob("rank*.json") if NAME.fullmatch(path.name)], remark)


def read_all(paths: list[Path], remark: Callable[[str], None]) -> list[Record]:
    records = []
    for path in paths:
        try:
            records.append(read(path))
        except (OSError, ValueError, TypeError, RecursionError) as error:
            remark(f"skipped {path}, which is torn or not a crash record: {error}")
    return sorted(records, key=lambda record: record.rank)


def read(path: Path) -> Record:
    with path.open(encoding="utf-8-sig") as file:
        record = parse(file.read(_LARGEST))
    if not record.errors and (trail := path.with_suffix(".trail")).exists():
        with trail.open(encoding="utf-8", errors="replace") as file:
            _add_trail(record, file.read(_LARGEST))
    return record


def parse(text: str) -> Record:
    stored = json.loads(text)
    if not isinstance(stored, dict) or stored.get("version") != VERSION:
        raise ValueError(f"this release reads version {VERSION} of the format")
    known = {spec.name: spec.type for spec in fields(Record) if spec.name in stored}
    if wrong := [name for name, kind in known.items() if not _conforms(stored[name], kind)]:
        raise ValueError(f"{wrong[0]!r} has the wrong type")
    return Record(**{name: stored[name] for name in known})


def _conforms(value: object, kind: type | GenericAlias | object) -> bool:
    if get_origin(kind) is dict:
        return isinstance(value, dict) and all(_conforms(item, get_args(kind)[1]) for item in value.values())
    if get_origin(kind) is list:
        return isinstance(value, list) and all(_conforms(item, get_args(kind)[0]) for item in value)
    return isinstance(value, int | float if kind is float else kind)  # type: ignore[arg-type]


def _add_trail(record: Record, trail: str) -> None:
    # The trail is the more recent of the two, unless the rank has sat still since, and then it is the coarser.
    position = re.match(r"step (\d{1,18}) in (.+)", trail)
    if position and (record.idle < record.interval or int(position[1]) > record.step):
        record.step, record.phase = int(position[1]), position[2].strip()
    if fatal := re.search(r"Fatal Python error: (.+)", trail):
        record.fatal_signal = fatal[1]
        record.stack = _stack(trail[fatal.end() :].partition("Current thread")[2].partition("\n\n")[0])
    elif not record.stall.get("is_fatal") and (frozen := re.search(r"Timeout \((\d+):(\d+):(\d+)", trail)):
        # Native code held the GIL until the end.
        hours, minutes, seconds = map(int, frozen.groups())
        record.stall = {"seconds": 3600 * hours + 60 * minutes + seconds, "time": record.time}
        record.blames, record.stack = [record.rank], _stack(trail.rpartition("\nThread ")[2])


def _stack(dump: str) -> list[str]:
    frames = re.findall(r'File "(.*)", line (\d+) in (.*)', dump)
    return [f"{file}:{line} in {function}" for file, line, function in reversed(frames)]
