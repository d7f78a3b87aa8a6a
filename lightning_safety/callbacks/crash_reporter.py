"""Saying which rank failed first, and why."""

import sys
import time

from typing_extensions import override

from lightning_safety.callbacks._shared.recorder import Recorder
from lightning_safety.callbacks._shared.recording import RecordingCallback
from lightning_safety.callbacks._shared.stopping import Preempted, RunStopped
from lightning_safety.diagnosis.evidence import Weight
from lightning_safety.diagnosis.postmortem import findings_in, read_errors
from lightning_safety.diagnosis.rendering import describe, printable


class CrashReporter(RecordingCallback):
    """Leaves a record of every rank that fails, and prints the first cause ahead of the tracebacks.

    Records lie in ``crash_reports/`` under ``default_root_dir``, where ``lightning-safety diagnose`` finds them. Each
    holds the step, the phase, the traceback, the batch's shapes, the layout, the versions and the last memory figures.
    They are written while the run is healthy too, so a rank that gets a SIGKILL or a segfault is named as well, and a
    run that ends well removes them. It makes no collective call, and none into CUDA after a failure.

    Example::

        Trainer(callbacks=[CrashReporter()])
    """

    @override
    def _after_failure(self, recorder: Recorder, exception: BaseException) -> None:
        if not isinstance(exception, KeyboardInterrupt | RunStopped | Preempted):  # these need no explanation
            sys.stderr.write(f"\n{_report(recorder)}\n\n")  # one write, which other ranks cannot split
            sys.stderr.flush()


def _report(recorder: Recorder) -> str:
    mine = recorder.record
    is_echo = all(item.weight > Weight.ERROR for item in read_errors(mine))
    if is_echo and mine.world_size > 1:
        time.sleep(0.5)  # a dying process closes its connections a moment before it is gone
    first = findings_in(recorder.everyone())[0]
    where = f"  All ranks' records: lightning-safety diagnose {printable(str(recorder.folder))}"
    if first.ranks and mine.rank not in first.ranks:
        kind = "is only an echo" if is_echo else "came later"
        return f"CrashReporter: the error of rank {mine.rank} {kind}.\n{describe(first, 'First cause')}\n{where}"
    if first.cause == "network" and is_echo:
        return f"CrashReporter: the error of rank {mine.rank} is probably an echo of a rank that left.\n{where}"
    if first.ranks and mine.rank != min(first.ranks):
        return f"CrashReporter: rank {mine.rank} failed in the same way as rank {min(first.ranks)} ({first.cause})."
    return f"{describe(first, 'CrashReporter')}\n{where}"
