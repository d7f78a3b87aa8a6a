"""Diagnosing files, folders and standard input."""

import errno
import gzip
import os
import re
import sys
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path

from lightning_safety.diagnosis import flight, records
from lightning_safety.diagnosis.evidence import Evidence, Finding, JobSettings, Weight
from lightning_safety.diagnosis.hosts import Hosts, missing_nodes
from lightning_safety.diagnosis.logs.scan import LogReader
from lightning_safety.diagnosis.postmortem import examine
from lightning_safety.diagnosis.ranking import rank_findings

MOST_BYTES = 8 * 2**30
MOST_FILES = 100_000
STANDARD_INPUT = Path("-")
_CLOCKS_DIFFER = 5  # seconds, at most

# A run's folder also holds weights, data and code, any of which may contain the words of an error.
_LOG_NAME = re.compile(
    r"(?i)(?!vocab|merges)(?:.*\.(?:log|txt|(?:std)?(?:out|err)|output|error|[oe]\d+)|(?!core)[^.]+)(?:\.\d+)?(?:\.gz)?"
)
_RANK_IN_PATH = re.compile(r"(?<![a-z])rank[-_]?(\d{1,7})(?:[./_-][^/]*)?$|attempt_\d+/(\d{1,7})/std\w+\.log$")


def diagnose(paths: Sequence[Path], remark: Callable[[str], None]) -> list[Finding]:
    """The findings in all of ``paths``, taken as one job. ``remark`` is told of whatever is passed over."""
    logs, record_files, dumps = _collect(paths, remark)
    _refuse_past_limit(sum(path.stat().st_size for path in logs if path != STANDARD_INPUT))
    runs, job = _runs(record_files, remark), JobSettings()
    evidence = [item for run in runs for item in examine(run, job, afterwards=True)]
    evidence += _from_dumps(dumps, evidence, remark)
    reader = LogReader(job)
    for path in logs:
        named = _RANK_IN_PATH.search(path.as_posix())
        evidence += reader.read(_blocks(path, remark), int(named[1] or named[2]) if named else None)
    evidence += missing_nodes(evidence)
    return list(map(Hosts(max(runs, key=len, default=[])).locate, rank_findings(evidence, job)))


def _collect(paths: Sequence[Path], remark: Callable[[str], None]) -> tuple[list[Path], list[Path], list[Path]]:
    """The logs, the crash records and the flight recorder's dumps."""
    files: list[Path] = []
    for path in paths:
        if path != STANDARD_INPUT and not path.exists():
            raise FileNotFoundError(errno.ENOENT, "No such file or folder", str(path))
        files += _walk(path, remark) if path != STANDARD_INPUT and path.is_dir() else [path]
    logs: list[Path] = []
    record_files: list[Path] = []
    dumps: list[Path] = []
    for path in dict.fromkeys(files):
        (record_files if records.NAME.fullmatch(path.name) else dumps if flight.is_dump(path) else logs).append(path)
    return logs, record_files, dumps


def _runs(files: list[Path], remark: Callable[[str], None]) -> list[list[records.Record]]:
    """The records of each run. Hosts that share no disk each have a folder for it."""
    folders = defaultdict(list)
    runs: list[dict[int, records.Record]] = []
    for path in files:
        folders[path.parent].append(path)
    for paths in folders.values():
        found = {record.rank: record for record in records.read_all(paths, remark)}
        if run := next((run for run in runs if _belong_together(run, found)), None):
            run |= found
        elif found:
            runs.append(found)
    return [[run[rank] for rank in sorted(run)] for run in runs]


def _belong_together(some: dict[int, records.Record], others: dict[int, records.Record]) -> bool:
    """They are different ranks of one size of job, which ran at the same time."""
    if not others or some.keys() & others.keys():
        return False
    one, other = next(iter(some.values())), next(iter(others.values()))
    overlap = min(one.time, other.time) - max(one.process_started, other.process_started)
    return one.world_size == other.world_size and overlap > -_CLOCKS_DIFFER


def _from_dumps(dumps: list[Path], known: list[Evidence], remark: Callable[[str], None]) -> list[Evidence]:
    """The records come first, since they know why a rank is behind. Only dumps show calls that differ."""
    families = defaultdict(list)
    for path in dumps:
        families[flight.family(path)].append(path)
    found = [item for paths in families.values() for item in flight.examine(flight.read_all(paths, remark))]
    named = [item for item in known if item.ranks and item.weight <= Weight.SUSPECT]
    if any(item.cause != "hang" for item in named):
        return []
    return [item for item in found if item.cause != "hang" or not named]


def _walk(top: Path, remark: Callable[[str], None]) -> Iterator[Path]:
    count = 0
    for parent, folders, names in os.walk(
        top, onerror=lambda error: remark(f"skipped {error.filename}: {error.strerror}")
    ):
        folder = Path(parent)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        if folder.name == records.FOLDER and len(folders) > 1:
            remark(
                f"{folder} holds {len(folders)} runs. This is about the latest; name an earlier one's folder to see it."
            )
            del folders[:-1]
        if (count := count + len(names)) > MOST_FILES:
            raise ValueError(
                f"{top} holds more than {MOST_FILES:,} files, which is the limit. Name the logs or their folder."
            )
        for path in (folder / name for name in sorted(names)):
            is_named_so = _LOG_NAME.fullmatch(path.name) or records.NAME.fullmatch(path.name)
            if (is_named_so and path.is_file()) or flight.is_dump(path):
                yield path


def _blocks(path: Path, remark: Callable[[str], None]) -> Iterator[bytes]:
    opener = gzip.open if path.suffix == ".gz" else open
    size = 0
    with nullcontext(sys.stdin.buffer) if path == STANDARD_INPUT else opener(path, "rb") as file:
        try:
            while block := file.read(2**19):
                _refuse_past_limit(size := size + len(block))  # a pipe or an archive shows its size only now
                yield block
        except (EOFError, zlib.error) as error:
            remark(f"read only the start of {path}: {error}")


def _refuse_past_limit(size: int) -> None:
    if size > MOST_BYTES:
        raise ValueError(
            f"The logs hold more than {MOST_BYTES // 2**30} GiB, which is the limit. Pass their ends, as in: "
            "tail -c 1G job.log | lightning-safety diagnose -"
        )
