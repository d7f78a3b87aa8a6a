"""Ending a failed job's output with the cause, the health summary and the checkpoint to resume from.

Of the ranks on a host, one speaks, after the others that have failed are gone. Those that fail later keep silent.
"""

import atexit
import json
import os
import socket
import sys
import time
import traceback
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from types import TracebackType
from typing import NoReturn

from lightning.pytorch import Trainer

from lightning_safety.callbacks._shared.monitor import health_summary
from lightning_safety.callbacks._shared.records.journal import beginning_of
from lightning_safety.callbacks._shared.records.recorder import Recorder
from lightning_safety.callbacks._shared.terminal import say
from lightning_safety.compat.intercept import intercepted
from lightning_safety.compat.lightning.launcher import close_progress_bars, killing_of_ranks, launched_ranks
from lightning_safety.diagnosis.postmortem import findings_in
from lightning_safety.diagnosis.rendering import describe, printable
from lightning_safety.report.reading import read_folder
from lightning_safety.report.summary import where_to_resume

# In seconds: for other failed ranks to end, for this rank to notice a dead one, and then for it to end by itself.
OTHERS_END, NOTICING, OWN_END = 3.0, 1.0, 30.0

_current: "LastWords | None" = None


class LastWords:
    """One rank's. They stay in place after a failure, until the process ends or another run begins."""

    def __init__(self, trainer: Trainer, recorder: Recorder) -> None:
        # Neither the Trainer nor the error is held: a script that catches an OOM has to get its memory back.
        self._trainer, self._recorder = weakref.ref(trainer), recorder
        self._run = beginning.folder if (beginning := beginning_of(trainer)) else None
        self._mark = recorder.folder / f"told-{socket.gethostname()}.mark"  # empty while it is only claimed
        self._has_spoken, self._is_launcher = False, bool(launched_ranks())
        self._in_place = ExitStack()
        if killing := killing_of_ranks():
            self._in_place.enter_context(intercepted(*killing, self._end_the_job))

    @property
    def are_told(self) -> bool:
        with suppress(OSError):
            return self._mark.stat().st_size > 0
        return False

    def follow(self, error: BaseException, is_echo: bool, is_repeat: bool) -> None:
        """Speak at the exit if the script does not catch this error. An echo and a repeat get no traceback."""
        ours = (type(error), id(error))

        def show(stock: Callable[..., None], kind: type, uncaught: BaseException, trace: TracebackType | None) -> None:
            if (kind, id(uncaught)) != ours or not (is_echo or is_repeat):
                stock(kind, uncaught, trace)
            elif is_repeat and not self.are_told:
                say(f"[rank{self._recorder.record.rank}]: {''.join(traceback.format_exception_only(uncaught)).strip()}")
            if ours in [(type(each), id(each)) for each in (uncaught, uncaught.__cause__, uncaught.__context__)]:
                self._leave_for_torchrun(is_echo)
                atexit.register(self.tell)  # which comes after a background save has ended

        self._in_place.enter_context(intercepted(sys, "excepthook", show))

    def tell(self) -> None:
        """Say them, unless that falls to another rank."""
        others = [record for record in self._recorder.everyone() if record.pid != os.getpid() and record.process()]
        if self._has_spoken or any(record.pid == os.getppid() for record in others):  # Lightning's launcher will
            return
        if not self._claim() and not self._is_launcher:
            return
        self._has_spoken, deadline = True, time.monotonic() + OTHERS_END
        while (
            any(record.process() for record in others if record.errors or record.stall) and time.monotonic() < deadline
        ):
            time.sleep(0.05)
        self.say()

    def say(self) -> None:
        """Say them now."""
        if trainer := self._trainer():
            with suppress(OSError, ValueError):
                close_progress_bars(trainer)  # or they would be drawn once more as the process ends
        say(self._compose())
        with suppress(OSError):
            self._mark.write_text("told")

    def _compose(self) -> str:
        lines = [describe(first, "Root cause") for first in findings_in(self._recorder.everyone())[:1]]
        lines += [f"  All ranks' records: lightning-safety diagnose {printable(str(self._recorder.folder))}"]
        if self._run is not None:
            lines += health_summary(trainer) if (trainer := self._trainer()) else []
            with suppress(OSError, ValueError):
                if (run := read_folder(self._run)).attempts:
                    lines.append(where_to_resume(run))
        return "\n".join(lines)

    def _claim(self) -> bool:
        try:
            self._mark.touch(exist_ok=False)
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True

    def _leave_for_torchrun(self, is_echo: bool) -> None:
        """Its own summary comes last, and ends with what the rank that failed first has left in this file."""
        if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
            words, draft = self._compose(), Path(f"{path}.draft")
            details = {"py_callstack": f"\n{words}", "timestamp": str(int(time.time()) + is_echo)}
            with suppress(OSError):
                draft.write_text(json.dumps({"message": {"message": words, "extraInfo": details}}))
                draft.replace(path)

    def _end_the_job(self, kill_all: Callable[[], None]) -> None:
        """In the launcher's thread, which has seen a rank fail, and would kill this one too without a word."""
        time.sleep(NOTICING)
        if self._recorder.record.errors:
            time.sleep(OWN_END)
        try:
            for process in launched_ranks():
                process.kill()
            self.tell()
        except Exception:  # nothing may keep the job alive
            kill_all()
        os._exit(1)


def prepare(trainer: Trainer, recorder: Recorder) -> LastWords:
    """Those of the run that this recorder follows."""
    global _current
    if _current is None or _current._recorder is not recorder:
        forget()
        _current = LastWords(trainer, recorder)
    return _current


def forget() -> None:
    """The run has ended well."""
    global _current
    if _current is not None:
        _current._in_place.close()
    _current = None


def exit_at_once(reason: str) -> NoReturn:
    """From a thread, with status 1. No exception or signal handler reaches a rank that is stuck in native code."""
    try:
        if _current is None or not _current.are_told:
            say(reason)
        if _current is not None:
            _current._leave_for_torchrun(is_echo=False)
            _current.tell()
    finally:
        os._exit(1)
