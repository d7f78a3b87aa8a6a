"""Leaving out the sync checks at which no rank has anything to say.

One message is always sent: the one after forward, where the ranks have to wait for each other anyway. It names the
routine checks that are *due* until the next one. At the others, a rank without news goes on without a word.

A rank that does have news there cannot send it, since the others may never listen. It asks the job's store whether all
ranks have stopped at the same place, as they do when all run the same code, and then the check is made after all. If
any has gone on, the news waits for the next message. Either way that check is due for a while.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from enum import IntFlag, auto
from threading import Thread
from typing import TypeVar

T = TypeVar("T")

DELIVERY_SECONDS = 20  # for an error to reach ranks that have gone on
# A check that news came unannounced to stays due so much longer, up to so many batches.
_BACKOFF, _LONGEST_HOLD = 4, 4096


class Routine(IntFlag):
    """The sync checks of a training batch, in their order from the message after forward to the next."""

    USAGE = auto()  # of weights, after backward
    OPTIMIZER = auto()
    MONITORS = auto()
    BATCH_END = auto()
    FETCH = auto()
    BATCH = auto()
    STACKS = auto()  # one before each


NONE, ALL = Routine(0), Routine(sum(Routine))
_HEARD_BEFORE_FORWARD = ALL & ~(Routine.MONITORS | Routine.STACKS)  # the monitors have a lane of their own


class SteadyState:
    """Which checks are due. That is the same on all ranks, and outside of training it is all of them."""

    def __init__(self) -> None:
        self._all_come: Callable[[bool], bool] = lambda is_routine: True
        self._join_forward: Callable[[], None] = lambda: None
        self.monitors_have_news: Callable[[], bool] = lambda: False
        self.reset()

    @contextmanager
    def during_run(self, all_come: Callable[[bool], bool], join_forward: Callable[[], None]) -> Iterator[None]:
        """``all_come`` tells whether every rank has stopped where this one has. ``join_forward`` serves the others."""
        outer = self._all_come, self._join_forward, self.monitors_have_news  # a callback may run another Trainer
        self._all_come, self._join_forward = all_come, join_forward
        try:
            yield
        finally:
            self._all_come, self._join_forward, self.monitors_have_news = outer
            self.reset()

    def reset(self) -> None:
        self.trail = 0  # grows with each check that is passed, until the next message
        self._news, self._was_interrupted, self._batches = NONE, True, 0
        self._holds, self._due_until = dict.fromkeys(Routine, 1), dict.fromkeys(Routine, 0)
        self.follow(ALL)

    def wanted(self) -> Routine:
        """The checks that this rank needs until the next forward has ended. Ask once after each."""
        self._batches += 1
        wanted = Routine.MONITORS if self.monitors_have_news() else NONE
        for check in self._holds:
            if check in self._news:
                self._due_until[check] = self._batches + self._holds[check]
            if self._due_until[check] > self._batches:
                wanted |= check
        was_interrupted, self._news, self._was_interrupted = self._was_interrupted, NONE, False
        return ALL if was_interrupted else wanted

    def follow(self, due: Routine) -> None:
        """Take the checks that any rank has wanted."""
        self.due, self._ahead = due, due & _HEARD_BEFORE_FORWARD

    def skips(self, check: Routine, has_news: bool, phase: int = 0) -> bool:
        """Whether this check is left out. If it is, the caller keeps its news for the message after forward."""
        self._ahead &= ~check
        if has_news:
            self._news |= check
        if check in self.due:
            return False
        if has_news:
            self._holds[check] = min(_BACKOFF * self._holds[check], _LONGEST_HOLD)
            if self._all_come(True):
                self.due |= check
        self.trail += check.value + phase * (ALL.value + 1)
        return check not in self.due

    def interrupt(self, send: Callable[[], T]) -> T | None:
        """Make a check that is no routine, and so cannot wait. None if other ranks have gone on out of its reach."""
        is_heard = self.due == ALL or self._all_come(False)
        try:
            return send() if is_heard else self._deliver(send)
        finally:
            self._was_interrupted = True
            self.follow(ALL)

    def _deliver(self, send: Callable[[], T]) -> T | None:
        """The ranks have parted. Help the others to their next message, in which they learn of it.

        They may as well wait in a collective of the user's, and torch cannot call a collective off. Hence the thread.
        """
        result: Future[T] = Future()
        self.trail += 1  # or this could pass for a routine check of the same phase

        def deliver() -> None:
            try:
                if not self._ahead:
                    self._join_forward()
                result.set_result(send())
            except Exception as error:
                result.set_exception(error)

        (thread := Thread(target=deliver, name="sync check", daemon=True)).start()
        thread.join(DELIVERY_SECONDS)
        return result.result() if result.done() else None
