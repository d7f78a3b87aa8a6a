"""Noticing a stall, and naming the rank that the others wait for."""

import math
import os
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from itertools import count

import psutil
import torch.distributed as dist
from lightning.pytorch import Trainer

from lightning_safety.callbacks._shared.records.last_words import exit_at_once
from lightning_safety.callbacks._shared.records.recorder import START_UP, Recorder
from lightning_safety.callbacks._shared.records.recording import FINISHING, SAVING, RecordingCallback, recorder_of
from lightning_safety.callbacks._shared.terminal import say
from lightning_safety.callbacks.preemption_checkpoint import request_preemption
from lightning_safety.compat.intercept import intercepted
from lightning_safety.compat.lightning.start import before_connecting, count_nodes, find_rank, has_device
from lightning_safety.compat.torch import flight_recorder
from lightning_safety.diagnosis.evidence import JobSettings
from lightning_safety.diagnosis.hosts import Hosts
from lightning_safety.diagnosis.postmortem import find_behind, findings_in, stall
from lightning_safety.diagnosis.ranking import rank_findings
from lightning_safety.diagnosis.records import Record, read_run
from lightning_safety.diagnosis.rendering import describe, printable
from lightning_safety.distributed.peers import Peers
from lightning_safety.measure.activity import Activity

# Without a timeout, a phase is reported once it has taken ten times as long as it recently did at its slowest.
SLOWNESS = 10
SHORTEST_STALL = 30.0
UNFAMILIAR_STALL = 300.0  # for a phase's first runs, which may compile, download or fill a cache
FROZEN_BEATS = 10  # missed by the thread, past the timeout, before the process ends without it
ABANDONED = 10.0  # how long a rank may stand still after another is gone
MOST_JUDGES = 8  # ranks that read all records while the job may be healthy, or it would read the square of its ranks
LONGEST_RETRY = 90.0  # of torch's attempts to reach a store whose rank came late

_distributed_runs = count()


class Watchdog(RecordingCallback):
    """Reports a stall in the start-up, a step, the loader or a save, with the host and the stack of the rank behind.

    Each rank watches itself from a thread, and reads the others' records under ``default_root_dir`` or in the job's
    store, so it makes no collective call. It turns on NCCL's flight recorder. A rank that stands still after another
    has died, or whose torchrun is gone, exits with status 1. A save that is under way gets to finish first, and so does
    that of ``PreemptionCheckpoint``.

    Args:
        timeout: Seconds, or a ``timedelta``, that one phase of a step, one batch or one save may take before every rank
            exits with status 1. That goes for a first step that compiles, too. Start-up may take longer while it does
            any work, or waits for a rank to call ``fit``. With None the usual times are learned, and a stall is only
            reported.

    Example::

        Trainer(callbacks=[Watchdog(timeout=600)])
    """

    def __init__(self, timeout: float | timedelta | None = None) -> None:
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        is_number = isinstance(seconds, int | float) and not isinstance(seconds, bool)
        if seconds is not None and not (is_number and 0 < seconds < math.inf):
            raise ValueError(f"timeout must be a positive number of seconds, a timedelta or None, not {timeout!r}.")
        self._timeout = seconds

    def _watch(self, trainer: Trainer) -> None:
        meeting_point = find_rank(trainer)
        if not has_device(trainer):  # the strategy is about to say why
            return
        recorder = recorder_of(trainer, is_early=True)
        if meeting_point and not recorder.peers:
            flight_recorder.turn_on()
            run = next(_distributed_runs)
            recorder.peers = Peers(meeting_point, run, recorder.folder.name, recorder.record, count_nodes(trainer))
            recorder.write()
            greet = partial(_connect_and_greet, recorder.peers)
            recorder.until_the_end.enter_context(intercepted(trainer.strategy, "setup_environment", greet))
        watch = _Watch(recorder, self._timeout)
        recorder.on_move, recorder.on_beat = watch.learn, watch.check
        recorder.until_the_end.callback(watch.bound_last_save)


class _Watch:
    """One run's watch. ``learn`` runs in the training thread, as does ``bound_last_save``; all else in others."""

    def __init__(self, recorder: Recorder, timeout: float | None) -> None:
        self.recorder, self.record, self.timeout = recorder, recorder.record, timeout
        self.durations: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=100))
        self.launcher = os.getppid() if dist.is_torchelastic_launched() else None
        self.noticed: tuple[str, float] | None = None  # the position at which a stall was first seen
        self.suspected: float | None = None  # since when the records have shown a start-up that does nothing
        self.orphaned: float | None = None  # when the launcher was first missed
        self.activity = Activity()
        self.last_beat = self.awake_since = time.monotonic()

    def learn(self, phase: str, seconds: float) -> None:
        self.durations[phase].append(seconds)
        if phase == START_UP and self.recorder.position[0] != START_UP:
            self._postpone_exit()
            self.record.absent, self.record.dormant = [], 0.0
            if peers := self.recorder.peers:
                peers.end_start_up()

    def check(self) -> None:
        phase, since = position = self.recorder.position
        idle = time.monotonic() - since
        timeout = self.timeout if phase != START_UP else None
        if timeout:
            self._postpone_exit()
        if self.launcher not in (None, os.getppid()):
            self._exit_as_orphan(phase, idle)
        if self.record.stall and position != self.noticed:
            self.record.stall, self.record.blames = {}, []
            self.recorder.write()
            if _is_judge(self.record):
                say(f"Watchdog: rank {self.record.rank} is moving again.")
        if idle > ABANDONED and (idle > self._save_limit() or not self._is_saving()):
            self._exit_if_abandoned()
        if phase == START_UP:
            self._check_start_up(idle)
        if idle > self._limit(phase) and not self.record.stall:
            if position == self.noticed:
                self._report(idle, is_fatal=timeout is not None)
            self.noticed = position  # one more beat, in which all records come to show the stall

    def bound_last_save(self) -> None:
        """A rank that has failed waits for its background save after the recorder's thread has ended."""

        def watch() -> None:
            deadline = time.monotonic() + self._save_limit()
            while self.recorder.is_saving_in_background():
                if time.monotonic() > deadline:
                    exit_at_once(f"Watchdog: rank {self.record.rank} exits, since it has failed and its save is stuck.")
                time.sleep(self.record.interval)

        if self.record.errors and self.recorder.is_saving_in_background():
            threading.Thread(target=watch, name="lightning_safety watchdog", daemon=True).start()

    def _limit(self, phase: str) -> float:
        if phase == START_UP:  # the ranks' imports alone may differ by many seconds
            return max(self.timeout, SHORTEST_STALL) if self.timeout else UNFAMILIAR_STALL
        return self.timeout or self._usual_limit(phase)

    def _check_start_up(self, idle: float) -> None:
        is_still = idle > self.record.interval
        if is_still and self.record.rank == 0 and self.recorder.peers:
            self.recorder.peers.call_the_roll()  # on every beat, since the store may end when torch gives up
        if self.timeout:
            self.record.dormant = min(idle, self.activity.dormant_for(self.record.stack)) if is_still else 0.0
            now, limit = time.monotonic(), self._limit(START_UP)
            if now - self.last_beat > 2 * self.record.interval + limit / 2:  # native code has held the GIL
                self.awake_since = now
            self.last_beat = now
            suspected, self.suspected = self.suspected or now, None
            if self.record.stall and now - self.awake_since > limit and self._start_up_has_failed(limit, suspected):
                self._report(idle, is_fatal=True)

    def _start_up_has_failed(self, limit: float, suspected: float) -> bool:
        """A download or the preparing of data may take any time, so a slow rank is not enough.

        Nor is one that has yet to come, since nothing tells what it does. The process group's timeout limits that wait.
        """
        if self.record.cut_off > limit:
            return True
        if not (_is_judge(self.record) or self.recorder.hears_alarm()):
            return False
        everyone = self._call_everyone()
        if any(record.stall.get("is_fatal") for record in everyone):
            return True
        since_any_moved = min(record.idle + time.time() - record.time for record in everyone)
        is_connecting = self.record.world_size > 1 and not dist.is_initialized()
        if len(everyone) < self.record.world_size or since_any_moved < limit + LONGEST_RETRY * is_connecting:
            return False
        # A rank that waits in NCCL keeps a core busy, so only those that are waited for count.
        behind = set(find_behind(everyone))
        if not all(_does_nothing(each, everyone, limit) for each in everyone if each.rank in behind or not behind):
            return False
        # As a long wait ends, the records of those that waited are a beat old, and show them behind and dormant.
        self.suspected = suspected
        return self.last_beat - suspected > max(3 * self.record.interval, SHORTEST_STALL / 3)

    def _call_everyone(self) -> list[Record]:
        if self.recorder.peers and self.recorder.position[0] == START_UP:
            self.recorder.peers.call_the_roll()
        return self.recorder.everyone()

    def _is_saving(self) -> bool:
        return self.recorder.position[0] in (SAVING, FINISHING) or self.recorder.is_saving_in_background()

    def _save_limit(self) -> float:
        """How long a run that is over waits for a save."""
        return self.timeout or max(UNFAMILIAR_STALL, self._usual_limit(SAVING))

    def _exit_as_orphan(self, phase: str, idle: float) -> None:
        """torchrun dies of the SIGUSR1 that warns of a preemption, and the ranks may or may not have got it too."""
        will_save, is_news = request_preemption(), self.orphaned is None
        self.orphaned = self.orphaned or time.monotonic()
        if will_save and is_news:
            say(f"Watchdog: the launcher of rank {self.record.rank} is gone, which counts as a SIGTERM.")
        if self._is_saving():
            is_over = (idle if will_save else time.monotonic() - self.orphaned) > self._save_limit()
        else:
            is_over = not will_save or idle > self._usual_limit(phase, unfamiliar=SHORTEST_STALL)
        if is_over:
            exit_at_once(f"Watchdog: rank {self.record.rank} exits, since its launcher is gone.")

    def _postpone_exit(self) -> None:
        if self.timeout:
            self.recorder.exit_if_frozen_for(self.timeout + FROZEN_BEATS * self.record.interval)

    def _usual_limit(self, phase: str, unfamiliar: float | None = None) -> float:
        durations = list(self.durations.get(phase, ()))[1:]
        return max(SHORTEST_STALL, SLOWNESS * max(durations)) if durations else unfamiliar or UNFAMILIAR_STALL

    def _exit_if_abandoned(self) -> None:
        if not self.recorder.hears_alarm():
            return
        everyone = self.recorder.everyone()
        witnessed = {rank for record in everyone for rank in record.saw_die}
        if gone := [record.rank for record in everyone if record.errors or str(record.rank) in witnessed]:
            causes = [describe(first, "First cause") for first in findings_in(everyone)[:1]]
            left = f"Watchdog: rank {self.record.rank} exits, left by {printable(Hosts(everyone).name(gone))}."
            exit_at_once("\n".join([left, *causes]))

    def _report(self, idle: float, is_fatal: bool) -> None:
        if is_fatal:
            self._exit_if_abandoned()
        elif not _is_judge(self.record):
            self._note_stall(idle, is_fatal)
            return
        everyone, earlier = self._call_everyone(), self.record.stall
        # In a large job, only the first ranks to ask get all records, and the others take their word.
        told = next((record.blames for record in everyone if record.stall and record.blames), None)
        self.record.blames = told if told and not earlier else find_behind(everyone)
        now = self._note_stall(idle, is_fatal)
        stalls = [record.stall for record in self.recorder.everyone() if is_fatal or _is_judge(record)]
        alike = [other for other in stalls if other and other.get("is_fatal", True) == is_fatal]
        if all(now <= other["time"] for other in alike) and now - earlier.get("time", 0) > SHORTEST_STALL:
            say(self._describe(everyone))
        if is_fatal:
            self.recorder.raise_alarm()
            time.sleep(2 * self.record.interval)  # the others dump their stacks before they see a connection close
            self._kill_frozen()
            self._dump_collectives()
            exit_at_once(f"Watchdog: rank {self.record.rank} exits after its timeout of {self.timeout:g} s.")

    def _note_stall(self, idle: float, is_fatal: bool) -> float:
        self.record.stall = {"seconds": idle, "time": (now := time.time()), "is_fatal": is_fatal}
        self.recorder.write()
        self.recorder.dump_stacks()
        return now

    def _describe(self, everyone: list[Record]) -> str:
        hosts, behind = Hosts(everyone), self.record.blames
        lost = hosts.never_arrived() or hosts.cut_off()
        lines = [describe(rank_findings([lost or stall(everyone, behind, self.record)], JobSettings())[0], "Watchdog")]
        shown = next((record for record in everyone if record.rank in behind), self.record)
        if shown.stack and not lost:
            lines += [f"  The stack of rank {shown.rank}, the innermost call last:"]
            lines += [f"    {printable(frame)}" for frame in shown.stack[-12:]]
        return "\n".join([*lines, f"  All threads' stacks are in {printable(str(self.recorder.folder))}/rank*.trail"])

    def _dump_collectives(self) -> None:
        if self.record.world_size > 1:
            self.recorder.exit_if_frozen_for(SHORTEST_STALL)  # CUDA may never answer
            with suppress(OSError, RuntimeError):
                flight_recorder.dump(self.recorder.folder, self.record.rank)

    def _kill_frozen(self) -> None:
        """A stopped process cannot end itself."""
        for record in read_run(self.recorder.folder):
            with suppress(psutil.Error):
                if (process := record.process()) and process.status() == psutil.STATUS_STOPPED:
                    process.kill()


def _connect_and_greet(peers: Peers, connect: Callable[[], None]) -> None:
    """The store may have begun only now, and ``prepare_data`` may hold the GIL before the next beat."""
    connect()
    peers.greet()


def _is_judge(record: Record) -> bool:
    return record.rank % math.ceil(record.world_size / MOST_JUDGES) == 0


def _does_nothing(record: Record, everyone: list[Record], limit: float) -> bool:
    """A long call that holds the GIL, such as ``json.load``, silences a rank too. Only its own host can see that."""
    if record.time >= (awake := time.time() - limit):
        return record.dormant > limit
    if not record.is_local:
        return all(other.host != record.host or other.time < awake for other in everyone)
    with suppress(psutil.Error):
        if process := record.process():
            return process.status() not in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
    return True


def _watch_from_the_start(trainer: Trainer) -> None:
    """``Callback.setup`` comes only after the ranks have connected and prepared their data."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, Watchdog):
            callback._watch(trainer)


before_connecting(_watch_from_the_start)
