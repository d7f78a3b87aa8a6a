"""The record's format, and appending to it.

Each attempt at a run has one file, ``run_records/<run>/<attempt>.jsonl``, and both names sort by time. A line is one
JSON object, of one of two kinds:

- An event has ``event`` as its first key, then ``step``, ``time``, ``message`` and fields of its own. A file's first
  line is the event ``start``, which has the format's ``version``.
- Any other line has a ``step`` and numbers by name, with ``null`` for one that is not finite. A step may have several.

Readers pass over events and names that they do not know, so adding one needs no new version.
"""

import json
import logging
import math
import secrets
import time
from collections.abc import Mapping
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, BinaryIO

log = logging.getLogger(__name__)

FOLDER = "run_records"
SUFFIX = ".jsonl"
VERSION = 1

_encode = json.JSONEncoder(separators=(",", ":"), default=str, skipkeys=True).encode


def new_name() -> str:
    """For a run or an attempt: unlike that of any other job in the same folder, and in the order of starting."""
    return f"{datetime.now(timezone.utc):%Y%m%d-%H%M%S.%f}-{secrets.token_hex(2)}"


class Writer:
    """Appends each line with one system call, so that it outlives a kill. A line that the disk refuses is lost."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.is_whole = True
        self._file: BinaryIO | None = None
        self._may_be_torn = False
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("ab", buffering=0)
            self._may_be_torn = self._file.tell() > 0
        except OSError as error:
            self._lose(error)

    def event(self, kind: str, step: int, message: str = "", **fields: Any) -> None:
        self._append({"event": kind, "step": step, "time": round(time.time(), 3), "message": message} | fields)

    def values(self, step: int, values: Mapping[str, float]) -> None:
        self._append({"step": step} | {name: _short(float(value)) for name, value in values.items()})

    def close(self) -> None:
        file, self._file = self._file, None
        try:
            if file is not None:
                file.close()
        except OSError as error:  # NFS may tell of a full disk only now
            self._lose(error)

    def _append(self, entry: dict[str, Any]) -> None:
        if self._file is None:
            return
        line = b"\n" * self._may_be_torn + _encode(entry).encode() + b"\n"
        try:
            self._may_be_torn = self._file.write(line) != len(line)
        except OSError as error:
            self._may_be_torn = True
            self._lose(error)

    def _lose(self, error: OSError) -> None:
        if self.is_whole:
            log.warning("The run goes on, but its record in %s will have gaps: %s", self.path.parent, error)
        self.is_whole = False


def _short(value: float) -> float | None:
    """Six digits, but for counts and clock times, which need all of theirs."""
    if not math.isfinite(value):
        return None
    return round(value, 3) if abs(value) >= 1000 else float(f"{value:.6g}")
