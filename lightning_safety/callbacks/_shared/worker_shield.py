"""SLURM and torchrun signal loader workers too, and a rank whose worker has died fails before it can save.

torch gives each worker a handler of its own. Blocking the signals is the only way past it that tells who sent them.
"""

import functools
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_shielded: set[int] = set()


@contextmanager
def shielded_workers(signals: set[int]) -> Iterator[None]:
    """A process that is forked within the block obeys these signals only from its parent, or once that is gone."""
    _watch_forks()
    _shielded.update(signals)
    try:
        yield
    finally:
        _shielded.clear()


@functools.cache
def _watch_forks() -> None:
    if hasattr(signal, "sigwaitinfo"):
        os.register_at_fork(after_in_child=_obey_only_the_parent)


def _obey_only_the_parent() -> None:
    signals, parent = set(_shielded), os.getppid()
    # With a preexec_fn, subprocess forks too, on its way to another program.
    if not signals or sys._getframe(1).f_globals is vars(subprocess):
        return

    def wait() -> None:
        received: signal.struct_siginfo | None = signal.sigwaitinfo(signals)
        while (received is None or received.si_pid != parent) and os.getppid() == parent:
            received = signal.sigtimedwait(signals, 1)
        os._exit(0)  # as torch's workers do when their parent ends them

    signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    threading.Thread(target=wait, name="lightning-safety-signals", daemon=True).start()
    _start_programs_unblocked(signals)


def _start_programs_unblocked(signals: set[int]) -> None:
    """A program inherits the mask but not the thread that listens, so nobody could end it."""
    start = subprocess.Popen.__init__

    @functools.wraps(start)
    def start_unblocked(*args: Any, **kwargs: Any) -> None:
        mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)
        try:
            start(*args, **kwargs)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    subprocess.Popen.__init__ = start_unblocked  # type: ignore[method-assign]
