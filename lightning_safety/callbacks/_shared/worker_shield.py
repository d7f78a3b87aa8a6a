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
from contextlib import ExitStack, contextmanager
from typing import Any

import psutil

from lightning_safety.compat.processes import started_with_blocked

_shielded: set[int] = set()


@contextmanager
def shielded_workers(signals: set[int]) -> Iterator[None]:
    """A worker that starts within the block obeys these signals only from this process, or once that is gone."""
    with ExitStack() as stack:
        if hasattr(signal, "sigwaitinfo"):
            _watch_forks()
            _shielded.update(signals)
            stack.callback(_shielded.clear)
            stack.enter_context(started_with_blocked(signals, functools.partial(_obey_only, signals)))
        yield


@functools.cache
def _watch_forks() -> None:
    os.register_at_fork(after_in_child=_after_fork)


def _after_fork() -> None:
    # With a preexec_fn, subprocess forks too, on its way to another program.
    if _shielded and sys._getframe(1).f_globals is not vars(subprocess):
        _obey_only(set(_shielded), os.getppid())


def _obey_only(signals: set[int], owner: int) -> None:
    parent = os.getppid()  # the owner, or its fork server

    def is_owned() -> bool:
        return os.getppid() == parent and psutil.pid_exists(owner)

    def wait() -> None:
        received: signal.struct_siginfo | None = signal.sigwaitinfo(signals)
        while (received is None or received.si_pid != owner) and is_owned():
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
