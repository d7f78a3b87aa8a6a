"""How ranks that share no disk, or have yet to connect, see each other's crash records: through the job's store."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from queue import SimpleQueue

import torch.distributed as dist

from lightning_safety.compat.torch.store_client import Address, connect, knock, store_address
from lightning_safety.diagnosis.hosts import scheduled_hosts
from lightning_safety.diagnosis.records import Record, parse

PATIENCE_SECONDS = 3.0
MOST_READS = 2**16  # records in a minute, by the whole job, which would otherwise read the square of its ranks
Task = Callable[[dist.Store], None]


class Peers:
    """Posts a rank's record, and notes in it what the store tells of the others.

    Args:
        address: Where the store will listen, unless there is a process group already.
        run: Which of the job's runs this is, counted alike on all ranks.
        run_name: This rank's proposal for the folder of a run that fails before its ranks have met.
    """

    def __init__(self, address: Address, run: int, run_name: str, record: Record, nodes: int) -> None:
        self.run_name, self.hears_alarm, self._is_posting = run_name, False, True
        self._record, self._nodes = record, nodes
        self._per_node = max(1, record.world_size // nodes)  # the strategy has yet to check these counts
        self._node, self._place = divmod(record.rank, self._per_node)
        self._knows_hosts = self._has_posted = self._have_all_come = False
        self._unseen = list(range(record.world_size))
        self._last_seen: list[Record] = []
        self._seen_at = 0.0
        self._line = _Line(address, f"peers/{run}")
        if self._place == 0 and nodes > 1 and self._node < nodes:
            record.hosts = scheduled_hosts(nodes, self._node, record.host)

    def share(self) -> None:
        """It does not wait."""
        self._record.cut_off = self._line.silence
        if self._is_posting and self._line.is_free:
            self._line.send(self._post)

    def greet(self) -> None:
        """Wait until the store knows that this rank has come."""
        if not self._has_posted:
            self._line.ask(self._post)

    def end_start_up(self) -> None:
        """All ranks have come. On one node, they need nothing but their folder from now on."""
        self._have_all_come, self._is_posting = True, self._nodes > 1
        self.share()

    def call_the_roll(self) -> None:
        """Note in the record which ranks have not begun this run."""

        def look(store: dist.Store) -> None:
            self._post(store)
            if self._record.rank and not self._may_read_all(store):
                return
            came = {record.rank for record in self._get(store, [f"record/{rank}" for rank in self._unseen])}
            self._record.absent = self._unseen = [rank for rank in self._unseen if rank not in came]

        if self._unseen:
            self._line.ask(look)
        if self._line.is_early and self._record.rank:
            self._record.absent = [0]  # which starts the store

    def records(self) -> list[Record]:
        """As far as the store tells in time. After ``close``, as they were then."""

        def read(store: dist.Store) -> None:
            self._post(store)
            everyone = [f"record/{rank}" for rank in range(self._record.world_size)]
            self._last_seen = self._get(store, everyone if self._may_read_all(store) else ["trouble"])
            self._seen_at = time.time()

        if self._is_posting:
            self._line.ask(read)
        return self._last_seen if self._is_posting and not self._line.silence else []

    def watch_for_dead_nodes(self) -> dict[str, float]:
        """After a connection has closed: the last signs of life from the ranks of nodes that fell silent with it.

        It takes a few seconds if there are any. A large job posts too seldom to tell.
        """
        start, interval, per_node = time.time(), self._record.interval, self._per_node
        verdict_at = start + 2 * interval + 1
        while self._nodes > 1 and interval < PATIENCE_SECONDS and time.time() < verdict_at + interval:
            asked_at, everyone = time.time(), self.records()
            living = {r.rank // per_node for r in everyone if r.errors or r.stall or r.time > start}
            silent = [r for r in everyone if r.rank // per_node not in living and not r.is_silent_at(start)]
            if not silent or self._seen_at < asked_at:
                break
            if asked_at > verdict_at:
                return {str(record.rank): record.time for record in silent}
            time.sleep(interval / 4)
        return {}

    def close(self) -> None:
        if self._record.errors:
            self.records()  # which leaves this rank's last words, and takes the others' along
        elif self._has_posted:  # or else a rank that has finished would seem to have fallen silent
            self._line.ask(lambda store: store.set(f"record/{self._record.rank}", ""))
        self._line.close()

    def _post(self, store: dist.Store) -> None:
        record = self._record
        store.set(f"record/{record.rank}", text := replace(record, hosts=[], absent=[]).as_text())
        if record.errors or record.stall:
            store.set("trouble", text)
        if record.errors or record.saw_die or record.stall.get("is_fatal"):
            store.set("alarm", str(record.time))
        if not self._has_posted:
            attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
            self.run_name, self._has_posted = store.compare_set(f"name/{attempt}", "", self.run_name).decode(), True
        if self._place == 0 and self._nodes > 1 and not self._knows_hosts:
            store.set(f"host/{self._node}", record.host)
            if store.check(keys := [f"host/{node}" for node in range(self._nodes)]):
                record.hosts = [name.decode() for name in store.multi_get(keys)]
                self._knows_hosts = self._have_all_come  # until then, some may be from before a restart
        # A get that never waits. The alarm may be from before a restart.
        self.hears_alarm = float(store.compare_set("alarm", "", "0")) > record.process_started

    def _may_read_all(self, store: dist.Store) -> bool:
        size = self._record.world_size
        return store.add(f"reads/{time.time() // 60}", size) <= max(size, MOST_READS)

    def _get(self, store: dist.Store, keys: list[str]) -> list[Record]:
        """torchrun's store outlives a restart, with the records of the attempt before."""
        keys = keys if store.check(keys) else [key for key in keys if store.check([key])]
        records = [parse(text.decode()) for text in store.multi_get(keys) if text] if keys else []
        return [record for record in records if record.time > self._record.process_started]


class _Line:
    """A call to the store never returns if the link is down. So a thread makes them all, and nobody waits long."""

    def __init__(self, address: Address, prefix: str) -> None:
        self._address, self._prefix = address, prefix
        self._store: dist.Store | None = None
        self._unanswered: float | None = None  # since when
        self._is_over = self._has_connected = False
        self.is_early = False  # the store's host answers, but the store has yet to start
        self._tasks: SimpleQueue[tuple[Task, threading.Event] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="lightning_safety peers", daemon=True)
        self._thread.start()

    @property
    def silence(self) -> float:
        """For how many seconds the store has been out of reach, if that is more than a delay."""
        seconds = 0.0 if (since := self._unanswered) is None else time.monotonic() - since
        return seconds if seconds > PATIENCE_SECONDS else 0.0

    @property
    def is_free(self) -> bool:
        return self._tasks.empty()

    def send(self, task: Task) -> threading.Event:
        done = threading.Event()
        if self._is_over:
            done.set()
        else:
            self._tasks.put((task, done))
        return done

    def ask(self, task: Task) -> None:
        if not self.silence:
            self.send(task).wait(PATIENCE_SECONDS)

    def close(self) -> None:
        self._is_over = True
        self._tasks.put(None)
        self._thread.join(0 if self.silence else PATIENCE_SECONDS)

    def _work(self) -> None:
        while item := self._tasks.get():
            task, done = item
            if not self._is_over:
                self._unanswered = self._unanswered or time.monotonic()
                with suppress(OSError, RuntimeError, ValueError):
                    self._carry_out(task)
                    self._unanswered = None
            done.set()
        self._store = None

    def _carry_out(self, task: Task) -> None:
        try:
            if self._store is None:
                if (address := store_address() if dist.is_initialized() else self._address) is None:
                    self._is_over = True  # the ranks have met in another way, such as a file
                    return
                self._address = address
                self._store = dist.PrefixStore(self._prefix, connect(address))
                self._has_connected, self.is_early = True, False
            knock(self._address)
            task(self._store)
        except ConnectionRefusedError:  # so the link works, and the store's process has ended or has yet to come
            self._is_over, self.is_early = self._has_connected, not self._has_connected
        except dist.DistError:
            self._store = None
            raise
