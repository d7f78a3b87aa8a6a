"""One rank's flight recorder, which ``CrashReporter`` and ``Watchdog`` share."""

import faulthandler
import logging
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from itertools import islice
from pathlib import Path
from types import FrameType

import psutil
import torch

from lightning_safety import checkpoint
from lightning_safety.callbacks._shared.records.neighbours import Neighbours
from lightning_safety.callbacks._shared.stopping import Preempted, RunStopped
from lightning_safety.compat.torch.flight_recorder import dumping_into, nccl_status
from lightning_safety.diagnosis import records
from lightning_safety.diagnosis.evidence import Weight
from lightning_safety.diagnosis.flight import gpu_state
from lightning_safety.diagnosis.postmortem import read_errors
from lightning_safety.diagnosis.records import Record
from lightning_safety.diagnosis.redaction import redact
from lightning_safety.distributed.channel import progress
from lightning_safety.distributed.peers import Peers
from lightning_safety.measure import host_memory

log = logging.getLogger(__name__)

START_UP = "start-up"
GIB = 2**30
BEAT = 1.0  # seconds between a rank's writes


class Recorder:
    """Keeps a rank's record on disk current from a thread, so that it is there even if the rank gets no last word.

    The training thread only notes where it is. Nothing here is collective, or waits for the device. While it
    ``is_early``, the ranks have yet to agree on the run's folder, and the given one is made only if there is trouble.
    """

    def __init__(self, folder: Path, rank: int, world_size: int, device: torch.device, is_early: bool = False) -> None:
        self.folder, self.device, self.is_early = folder, device, is_early
        self.peers: Peers | None = None
        self.record = Record(rank, world_size, socket.gethostname(), os.getpid(), psutil.Process().create_time())
        self.record.interval = BEAT * max(1, world_size / 64)  # a job of any size writes at most 64 files a beat
        self.position = (START_UP, time.monotonic())  # one tuple, so that the thread never sees half of a move
        self.batch: object = None
        self.on_beat: Callable[[], None] = lambda: None
        self.on_move: Callable[[str, float], None] = lambda phase, seconds: None
        self.until_the_end = ExitStack()
        self._training_thread = threading.get_ident()
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self._looked_at_batch = 0.0
        self._cgroups = host_memory.limiting_cgroups()
        self._neighbours = Neighbours(rank, world_size)
        self._will_exit = False
        self._trail = os.open(os.devnull, os.O_WRONLY)
        self._is_on_disk = False
        if not is_early:
            self._open(folder)
        self._catches_signals = not faulthandler.is_enabled()  # if it is, the user chose where those stacks go
        if self._catches_signals:
            faulthandler.enable(self._trail)
        self.write()
        self._thread = threading.Thread(target=self._run, name="lightning_safety recorder", daemon=True)
        self._thread.start()

    @property
    def alarm(self) -> Path:
        """One file to look for, in place of every rank's record."""
        return self.folder / "failed"

    def settle(self, folder: Path) -> None:
        """Go on in the folder that the ranks have agreed on."""
        with self._lock:
            if self._is_on_disk:
                with suppress(OSError):
                    self._remove_files()
                    self.folder.rmdir()
            self.is_early = False
            self._open(folder)
        self.until_the_end.enter_context(dumping_into(folder))
        self.write()

    def move(self, phase: str, step: int, on_trail: bool = True) -> None:
        """Note progress."""
        (left, since), now = self.position, time.monotonic()
        if phase == left and step == self.record.step:  # both callbacks report each move
            self.position = (phase, now)
            return
        self.position, self.record.step = (phase, now), step
        self.on_move(left, now - since)
        if on_trail:
            with suppress(OSError):
                os.pwrite(self._trail, f"step {step} in {phase}".ljust(records.POSITION_WIDTH).encode(), 0)

    def hold(self, batch: object) -> None:
        """Note the batch under way, or None. Its shapes are taken now and then, and again if the rank fails."""
        self.batch = batch
        if batch is not None and self.position[1] - self._looked_at_batch > self.record.interval:
            self._looked_at_batch = self.position[1]
            self.record.batch = _shapes(batch)
            if self.device.type == "cuda":  # here, since the allocator's lock would stop the thread in a stall
                self.record.memory = self.record.memory | {
                    "gpu_peak_allocated_gib": torch.cuda.max_memory_allocated(self.device) / GIB,
                    "gpu_peak_reserved_gib": torch.cuda.max_memory_reserved(self.device) / GIB,
                }

    def write(self) -> None:
        """Bring the record up to date. A disk that is full or read-only must not end a healthy run."""
        with self._lock:
            if self._stopped.is_set():
                return
            record, (phase, since) = self.record, self.position
            record.phase, record.idle, record.time = phase, time.monotonic() - since, time.time()
            record.collectives = progress()
            record.gpu = gpu_state(nccl_status()) if self.device.type == "cuda" and record.idle >= BEAT else ""
            if not record.errors:
                frame = sys._current_frames().get(self._training_thread) if record.idle >= record.interval else None
                record.stack = _frames(traceback.walk_stack(frame))[::-1] if frame else []
            with suppress(*host_memory.UNREADABLE):
                pool = host_memory.tightest_pool(self._cgroups)
                record.memory = record.memory | {"host_used_gib": pool.used / GIB, "host_limit_gib": pool.limit / GIB}
            if self.peers:
                self.peers.share()
            if not self._is_on_disk and (record.errors or record.stall):
                self._open(self.folder.with_name((self.peers and self.peers.run_name) or self.folder.name))
            if self._is_on_disk:
                with suppress(OSError):
                    record.write(self.folder)

    def everyone(self) -> list[Record]:
        """All ranks' records. This rank's comes from memory, since a full disk may be the very failure."""
        mine = self.record
        found = [*records.read_run(self.folder), *(self.peers.records() if self.peers else ())]
        newest = {record.rank: record for record in sorted(found, key=lambda record: record.time)}
        # After torchrun's restart, the folder may hold records from before it until every rank has begun again.
        current = {rank: record for rank, record in newest.items() if record.time > mine.process_started}
        return [record for _, record in sorted((current | {mine.rank: mine}).items())]

    def raise_alarm(self) -> None:
        with suppress(OSError):
            self.alarm.touch()

    def hears_alarm(self) -> bool:
        return os.access(self.alarm, os.F_OK) or bool(self.peers and self.peers.hears_alarm)

    def is_saving_in_background(self) -> bool:
        """Whether another thread works on a checkpoint: our strategy's, or that of Lightning's ``AsyncCheckpointIO``.

        Only their stacks can tell, since no hook and no strategy reports the end of such a save.
        """
        ours = f"{checkpoint.__name__}."
        tops = (frame for thread, frame in sys._current_frames().items() if thread != self._training_thread)
        return any(
            frame.f_code.co_name == "save_checkpoint" or str(frame.f_globals.get("__name__")).startswith(ours)
            for top in tops
            for frame, _ in traceback.walk_stack(top)
        )

    def dump_stacks(self) -> None:
        """Add every thread's stack to the trail."""
        faulthandler.dump_traceback(self._trail)

    def exit_if_frozen_for(self, seconds: float) -> None:
        """Dump the stacks and exit unless called again in time. It needs no GIL, which native code may be holding."""
        faulthandler.dump_traceback_later(seconds, exit=True, file=self._trail)
        self._will_exit = True

    def fail(self, error: BaseException) -> None:
        """Write the last record."""
        if self._stopped.is_set():
            return
        chain = _chain(error)
        texts = [leaf for _, leaf in _leaves(self.batch) if isinstance(leaf, str)]
        with self._lock:
            self.record.errors = [redact("".join(traceback.format_exception_only(link)), texts) for link in chain]
            self.record.stack = _frames(traceback.walk_tb(chain[0].__traceback__))
            self.record.batch = _shapes(self.batch) or self.record.batch
            if isinstance(error, RunStopped | Preempted):
                self.record.stopped_for, self.record.blames = error.stop.cause, error.stop.ranks
        if self.peers and self.position[0] == START_UP:
            self.peers.call_the_roll()
        self._note_deaths(self._neighbours.ended())  # a process's sockets close before its end wakes the thread
        self.write()
        self.raise_alarm()
        is_echo = any(item.cause == "network" and item.weight is Weight.ECHO for item in read_errors(self.record))
        if self.peers and is_echo and not self.record.saw_die and (dead := self.peers.watch_for_dead_nodes()):
            self.record.saw_die = dead
            self.write()
        self._stop()

    def finish(self) -> None:
        """Leave nothing behind, but for an empty folder that shows earlier runs' failures to be past."""
        if self._stopped.is_set():
            return
        self._stop()
        with suppress(OSError):
            self._remove_files()
            for earlier in self.folder.parent.iterdir():
                if earlier < self.folder and earlier.is_dir() and not any(earlier.iterdir()):
                    earlier.rmdir()
            if list(self.folder.parent.iterdir()) == [self.folder]:
                self.folder.rmdir()  # fails for all but the last rank
                self.folder.parent.rmdir()

    def _stop(self) -> None:
        with self._lock:
            self._stopped.set()
        self._neighbours.wake()
        self._thread.join()
        self._neighbours.close()
        self.until_the_end.close()
        if self.peers:
            self.peers.close()
        self._cancel_exit()
        if self._catches_signals:
            faulthandler.disable()
        os.close(self._trail)
        self.batch = None

    def _open(self, folder: Path) -> None:
        self.folder, self._is_on_disk = folder, True
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with (folder / f"rank{self.record.rank}.trail").open("wb") as trail:
                os.dup2(trail.fileno(), self._trail, inheritable=False)  # faulthandler knows it by its number
            os.write(self._trail, b" " * records.POSITION_WIDTH + b"\n")
        except OSError as error:
            log.warning("Rank %s will leave no crash record: %s", self.record.rank, error)

    def _remove_files(self) -> None:
        for suffix in ("json", "trail"):
            (self.folder / f"rank{self.record.rank}.{suffix}").unlink()

    def _run(self) -> None:
        next_beat = time.monotonic() + self.record.interval
        try:
            while not self._stopped.is_set():
                self._glance_at_neighbours()
                if time.monotonic() >= next_beat:
                    next_beat = time.monotonic() + self.record.interval
                    if not self.record.errors:
                        self.write()
                        self.on_beat()
                self._neighbours.wait(next_beat - time.monotonic())
        finally:
            self._cancel_exit()  # without this thread, a healthy run would look frozen

    def _cancel_exit(self) -> None:
        if self._will_exit:
            faulthandler.cancel_dump_traceback_later()

    def _glance_at_neighbours(self) -> None:
        """Launchers kill the survivors as silently as the first rank died. Only a witness can tell them apart."""
        if self._is_on_disk:
            self._neighbours.meet(self.folder)
        self._note_deaths(ended := self._neighbours.ended())
        self._neighbours.forget(ended)

    def _note_deaths(self, ranks: list[int]) -> None:
        for rank in ranks:
            if (self.folder / f"rank{rank}.json").exists():  # or else it had finished
                self.record.saw_die = {str(rank): time.time()} | self.record.saw_die
                self.write()
                self.raise_alarm()


def _chain(error: BaseException) -> list[BaseException]:
    """The exceptions that led to this one, the oldest first."""
    chain = [error]
    while earlier := error.__cause__ or (None if error.__suppress_context__ else error.__context__):
        if len(chain) == 8:
            break
        chain.insert(0, error := earlier)
    return chain


def _frames(walk: Iterable[tuple[FrameType, int]]) -> list[str]:
    """Locations only: lines of source may hold secrets."""
    return [f"{frame.f_code.co_filename}:{line} in {frame.f_code.co_name}" for frame, line in walk]


def _leaves(batch: object, name: str = "", depth: int = 0) -> Iterator[tuple[str, object]]:
    if not isinstance(batch, Mapping | list | tuple):
        fields = getattr(batch, "__dataclass_fields__", None)
        yield from (
            _leaves({key: getattr(batch, key, None) for key in fields}, name, depth) if fields else [(name, batch)]
        )
    elif depth < 4 and not (isinstance(batch, list | tuple) and batch and isinstance(batch[0], int | float)):
        for key, item in batch.items() if isinstance(batch, Mapping) else enumerate(batch):
            yield from _leaves(item, f"{name}.{key}".lstrip("."), depth + 1)


def _shapes(batch: object) -> dict[str, list[int]]:
    tensors = ((name, leaf) for name, leaf in _leaves(batch) if isinstance(leaf, torch.Tensor) and not leaf.is_nested)
    return {name or "batch": list(tensor.shape) for name, tensor in islice(tensors, 32)}
