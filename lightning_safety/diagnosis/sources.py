"""Diagnosing files, folders and standard input."""

import errno
import gzip
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path

from lightning_safety.diagnosis import records
from lightning_safety.diagnosis.evidence import Finding, JobSettings
from lightning_safety.diagnosis.logs.scan import LogReader
from lightning_safety.diagnosis.postmortem import examine
from lightning_safety.diagnosis.ranking import rank_findings

MOST_BYTES = 8 * 2**30
MOST_FILES = 100_000
STANDARD_INPUT = Path("-")

# A run's folder also holds weights, data and code, any of which may contain the words of an error.
_LOG_NAME = re.compile(
    r"(?i)(?!vocab|merges)(?:.*\.(?:log|txt|(?:std)?(?:out|err)|output|error|[oe]\d+)|(?!core)[^.]+)(?:\.\d+)?(?:\.gz)?"
)
_RANK_IN_PATH = re.compile(r"(?<![a-z])rank[-_]?(\d{1,7})(?:[./_-][^/]*)?$|attempt_\d+/(\d{1,7})/std\w+\.log$")


def diagnose(paths: Sequence[Path], remark: Callable[[str], None]) -> list[Finding]:
    """The findings in all of ``paths``, taken as one job. ``remark`` is told of whatever is passed over."""
    logs, runs = _collect(paths, remark)
    _refuse_past_limit(sum(path.stat().st_size for path in logs if path != STANDARD_INPUT))
    job, evidence = JobSettings(), []
    for run in runs:
        evidence += examine(records.read_all(run, remark), job)
    reader = LogReader(job)
    for path in logs:
        named = _RANK_IN_PATH.search(path.as_posix())
        evidence += reader.read(_blocks(path, remark), int(named[1] or named[2]) if named else None)
    return rank_findings(evidence, job)


def _collect(paths: Sequence[Path], remark: Callable[[str], None]) -> tuple[list[Path], list[list[Path]]]:
    """The logs, and the records of each run."""
    files: list[Path] = []
    for path in paths:
        if path != STANDARD_INPUT and not path.exists():
            raise FileNotFoundError(errno.ENOENT, "No such file or folder", str(path))
        files += _walk(path, remark) if path != STANDARD_INPUT and path.is_dir() else [path]
    runs: dict[Path, list[Path]] = {}
    logs: list[Path] = []
    for path in dict.fromkeys(files):
        (runs.setdefault(path.parent, []) if records.NAME.fullmatch(path.name) else logs).append(path)
    return logs, list(runs.values())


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
        for name in sorted(names):
            if (_LOG_NAME.fullmatch(name) or records.NAME.fullmatch(name)) and (folder / name).is_file():
                yield folder / name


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
