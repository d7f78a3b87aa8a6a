"""Saying which rank failed first, and why."""

import time

from lightning.pytorch import LightningModule, Trainer
from typing_extensions import override

from lightning_safety.callbacks._shared.records import last_words
from lightning_safety.callbacks._shared.records.recorder import Recorder
from lightning_safety.callbacks._shared.records.recording import RecordingCallback, recorder_of
from lightning_safety.callbacks._shared.stopping import Preempted, RunStopped
from lightning_safety.callbacks._shared.terminal import say
from lightning_safety.diagnosis.evidence import Weight
from lightning_safety.diagnosis.postmortem import findings_in, read_errors
from lightning_safety.diagnosis.rendering import describe, printable


class CrashReporter(RecordingCallback):
    """Leaves a record of every rank that fails, and prints the first cause ahead of the tracebacks.

    A job that fails ends with that cause again, the monitors' summary and the checkpoint to resume from.

    Records lie in ``crash_reports/`` under ``default_root_dir``, where ``lightning-safety diagnose`` finds them. Each
    holds the step, the phase, the traceback, the batch's shapes, the layout, the versions and the last memory figures.
    They are written while the run is healthy too, so a rank that gets a SIGKILL or a segfault is named as well, and a
    run that ends well removes them. After a failure it makes no collective call, and none into CUDA.

    Example::

        Trainer(callbacks=[CrashReporter()])
    """

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        last_words.prepare(trainer, recorder_of(trainer))

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        last_words.forget()
        super().teardown(trainer, pl_module, stage)

    @override
    def _after_failure(self, trainer: Trainer, recorder: Recorder, exception: BaseException) -> None:
        words, mine = last_words.prepare(trainer, recorder), recorder.record
        if isinstance(exception, Preempted):  # a ``SystemExit``, after which Python prints nothing
            if mine.rank == 0:
                words.say()
        elif isinstance(exception, RunStopped):  # which explains itself, alike on all ranks
            words.follow(exception, is_echo=False, is_repeat=mine.rank > 0)
        elif not isinstance(exception, KeyboardInterrupt):
            _report(recorder, exception, words)


def _report(recorder: Recorder, exception: BaseException, words: last_words.LastWords) -> None:
    mine = recorder.record
    is_echo = all(item.weight > Weight.ERROR for item in read_errors(mine))
    if is_echo and mine.world_size > 1:
        time.sleep(0.5)  # a dying process closes its connections a moment before it is gone
    first = findings_in(recorder.everyone())[0]
    is_anothers = bool(first.ranks) and mine.rank not in first.ranks
    is_repeat = mine.rank in first.ranks and mine.rank != min(first.ranks)
    words.follow(exception, is_echo and is_anothers, is_repeat)
    where = f"  All ranks' records: lightning-safety diagnose {printable(str(recorder.folder))}"
    if is_anothers:
        kind = "is only an echo" if is_echo else "came later"
        text = f"CrashReporter: the error of rank {mine.rank} {kind}.\n{describe(first, 'First cause')}\n{where}"
    elif first.cause == "network" and is_echo:
        text = f"CrashReporter: the error of rank {mine.rank} is probably an echo of a rank that left.\n{where}"
    elif is_repeat:
        text = f"CrashReporter: rank {mine.rank} failed in the same way as rank {min(first.ranks)} ({first.cause})."
    else:
        text = f"{describe(first, 'CrashReporter')}\n{where}"
    if not words.are_told:
        say(f"{text}\n")
