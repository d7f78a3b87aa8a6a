"""Reaching the processes that multiprocessing starts without forking this one, as is the default in Python 3.14."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from multiprocessing import forkserver, resource_tracker
from typing import Any

from lightning_safety.compat.intercept import intercepted


@contextmanager
def started_with_blocked(signals: set[int], on_arrival: Callable[[int], None]) -> Iterator[None]:
    """Within the block, such a process has the signals blocked from its birth, and so in every thread.

    Before its work, it calls ``on_arrival`` with the id of the process that started it.
    """
    from multiprocessing import popen_forkserver, popen_spawn_posix  # which only POSIX has

    def launch(stock: Callable[..., None], popen: Any, process: Any) -> None:
        resource_tracker.ensure_running()  # which would unblock SIGTERM as it starts
        process._lightning_safety = _CalledWhenUnpickled(on_arrival, os.getpid())
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
        try:
            stock(popen, process)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def connect(_: object, descriptors: list[int]) -> tuple[int, int]:
        return _fork_server(frozenset(signals)).connect_to_new_process(descriptors)

    with ExitStack() as stack:
        for module in (popen_spawn_posix, popen_forkserver):
            stack.enter_context(intercepted(module.Popen, "_launch", launch))
        stack.enter_context(intercepted(forkserver, "connect_to_new_process", connect))
        yield


@cache
def _fork_server(_blocked: frozenset[int]) -> forkserver.ForkServer:
    """One of our own. The program's may be running without the mask, and would hand it on to later processes."""
    server = forkserver.ForkServer()
    server.set_forkserver_preload(forkserver._forkserver._preload_modules)  # type: ignore[attr-defined]
    return server


class _CalledWhenUnpickled:
    def __init__(self, function: Callable[[int], None], argument: int) -> None:
        self._call = function, (argument,)

    def __reduce__(self) -> tuple[Callable[[int], None], tuple[int]]:
        return self._call
