"""Writing to a terminal that has a progress bar on it."""

import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from lightning_utilities.core import rank_zero
from tqdm import tqdm

from lightning_safety.compat.intercept import intercepted


def say(text: str) -> None:
    """From any thread and rank, in one write, which other ranks cannot split. Another rank's bar may end the line."""
    with suppress(OSError, ValueError, RuntimeError):  # the launcher may have taken the pipe with it
        _above_the_bar(lambda: (sys.stderr.write(f"\n{text}\n"), sys.stderr.flush()))


@contextmanager
def sparing_the_bar() -> Iterator[None]:
    """Within the block, warnings and the log's lines go above the progress bar, and not into the middle of it."""
    with ExitStack() as stack:
        stack.enter_context(intercepted(warnings, "showwarning", _above_the_bar))
        for handler in _handlers():
            if isinstance(handler, logging.StreamHandler) and handler.stream in (sys.stdout, sys.stderr):
                stack.enter_context(intercepted(handler, "emit", partial(_emit, handler)))
        yield


def _above_the_bar(write: Callable[..., object], *args: Any, **kwargs: Any) -> None:
    with tqdm.external_write_mode(sys.stderr, nolock=True):  # a stalled thread may hold the lock
        write(*args, **kwargs)


def _emit(handler: logging.StreamHandler, emit: Callable[[logging.LogRecord], None], record: logging.LogRecord) -> None:
    # rich puts its own streams in the place of the standard ones, but a handler still holds those from before.
    stream = handler.stream
    richs = next(
        (each for each in (sys.stdout, sys.stderr) if getattr(each, "rich_proxied_file", None) is stream), None
    )
    if richs is None:
        _above_the_bar(emit, record)
        return
    handler.stream = richs
    try:
        emit(record)
    finally:
        handler.stream = stream


def _handlers() -> set[logging.Handler | None]:
    """Those that our lines and Lightning's can reach."""
    handlers = {logging.lastResort}
    for logger in (rank_zero.log, logging.getLogger("lightning_safety")):
        while logger is not None:
            handlers.update(logger.handlers)
            logger = logger.parent  # type: ignore[assignment]
    return handlers
