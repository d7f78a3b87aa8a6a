"""Finding out whether every rank makes a call, such as one that scripts make on rank 0 alone, before any collective.

A collective cannot find that out: it waits for a rank that sits in a barrier of another group, and cannot be taken
back. A short timeout would fail ranks that are merely late. So the callers meet in the job's store, and look for proof
that a missing rank cannot come: its process has ended, or it has begun a collective that a caller has not. A thread on
each rank posts those counts whenever they have come to rest, so a run that keeps going sends next to nothing.
"""

import json
import logging
import threading
import time
import uuid
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache

import torch.distributed as dist

from lightning_safety.compat.torch.distributed import default_collectives_begun
from lightning_safety.compat.torch.store import job_store
from lightning_safety.diagnosis.ranks import name_ranks
from lightning_safety.distributed.channel import progress
from lightning_safety.distributed.mesh import Mesh
from lightning_safety.distributed.sync_check import RanksOutOfStep

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 60  # of rank 0, with a rank that might still come
_REMINDER_SECONDS, _POST_SECONDS, _POLL_SECONDS = 10.0, 0.5, 0.02
_ALL_CAME, _ENDED = "all came", "ended"
_LONGEST_TRAIL = 2**32


@cache
def rendezvous_of(mesh: Mesh, timeout: timedelta) -> "Rendezvous":
    """A collective call. A later Trainer with the same layout gets the same one."""
    return Rendezvous(mesh, timeout)


class Rendezvous:
    def __init__(self, mesh: Mesh, timeout: timedelta) -> None:
        self._mesh, self._hosts, self._timeout, self._is_met = mesh, mesh.hosts, timeout, False
        if self._hosts.channel is None:
            return
        self._channel = self._hosts.channel
        self._groups = {dist.group.WORLD.group_name, *mesh.group_names()}  # type: ignore[union-attr]
        self._store = job_store(f"lightning_safety/rendezvous/{self._hosts.first(uuid.uuid4)}")
        threading.Thread(target=self._post_progress, name="rendezvous").start()

    @contextmanager
    def of_all_ranks(self, call: str, subject: int = 0) -> Iterator[None]:
        """Enter the block on all ranks, or raise on those that came. ``subject`` is a checksum of what they work on.

        A failure leaves no collective open, so a script that catches it can go on. Blocks inside this one meet no more.
        """
        if self._is_met or self._hosts.channel is None:
            yield
            return
        try:
            verdict = "rank 0 has ended" if self._has_lost_rank_zero() else self._meet(call)
        except dist.DistNetworkError:
            verdict = "rank 0 has ended, or the job's store has"
        if verdict != _ALL_CAME:
            raise RanksOutOfStep(
                f"{call} was not called on every rank: {verdict}. Each rank holds only its shards of the weights. "
                "Call it on every rank, outside `if trainer.is_global_zero` and `rank_zero_only`; only rank 0 writes "
                "files."
            )
        calls = self._hosts.gather((call, subject))
        if odd := [rank for rank, other in enumerate(calls) if other != calls[0]]:
            raise RanksOutOfStep(
                f"Rank 0 called {calls[0][0]}, but {name_ranks(odd)} called {calls[odd[0]][0]} with other weights. "
                "Make the same calls on every rank, on the same model and with the same state_dict."
            )
        self._is_met = True
        try:
            yield
        finally:
            self._is_met = False

    @contextmanager
    def of_rank_zero(self, call: str, subject: str) -> Iterator[None]:
        """Goes around work that rank 0 may do alone. A rank that makes the same call leaves once that work is done."""
        if self._hosts.channel is None:
            yield
            return
        # Calls that only rank 0 has made must not be counted, so they are told apart by where the run is.
        place = f"alone/{call}/{subject}/{default_collectives_begun()}/{sum(self._mesh.checks.values())}"
        key, failure = f"{place}/{self._store.add(f'{place}/by/{self._hosts.rank}', 1)}", ""
        try:
            yield
        except Exception as error:
            failure = f"{call} failed on rank 0: {error}"
            raise
        finally:
            if self._hosts.rank == 0:
                self._store.set(key, failure)
        if self._hosts.rank and (failure := self._wait_for_rank_zero(call, key)):
            raise OSError(failure)

    def all_come(self, is_routine: bool) -> bool:
        """Whether every rank has stopped where this one has, between two sync checks. All that have get one answer.

        A wrong no would change an update or end a healthy job, and a rank that is merely late may be ahead in a group
        of the user's, by another thread or by gloo's sends. So those prove nothing here. A routine check needs no group
        at all, since a rank that leaves it out has moved its place.
        """
        if self._hosts.channel is None:
            return True
        store, start, size = self._store, time.monotonic(), self._hosts.size
        key, proofs = f"at/{self._place}", {"place"} if is_routine else {"place", *self._channel.begun, *self._groups}
        verdict = _ALL_CAME if store.add(f"{key}/count", 1) == size else None
        while verdict is None and not store.check([key]):
            waited = time.monotonic() - start
            time.sleep(min(waited, _POST_SECONDS) / 4)
            if waited > (limit := self._timeout.total_seconds()):
                raise RuntimeError(f"Timed out waiting {1000 * limit:.0f}ms for the other ranks at a sync check.")
            if waited > _POST_SECONDS:  # unless all come, the next rank of at least one that has come does not
                verdict = self._why_not_coming([(self._hosts.rank + 1) % size], proofs)
        return store.compare_set(key, "", verdict or _ALL_CAME).decode() == _ALL_CAME

    @property
    def _place(self) -> int:
        """It grows with each sync check that this rank makes or leaves out."""
        return sum(self._mesh.checks.copy().values()) * _LONGEST_TRAIL + self._mesh.steady.trail

    def _wait_for_rank_zero(self, call: str, key: str) -> str:
        deadline = time.monotonic() + self._timeout.total_seconds()
        with suppress(dist.DistNetworkError):
            while not self._has_lost_rank_zero():
                has_gone_on = self._why_not_coming([0])  # asked first, since it may finish and go on in between
                if self._store.check([key]):
                    return self._store.get(key).decode()
                if has_gone_on:
                    break
                if time.monotonic() > deadline:
                    return f"Rank 0 did not finish {call} within the strategy's timeout."
                time.sleep(_POST_SECONDS)
        return ""

    def _meet(self, call: str) -> str:
        """The first verdict that any rank reaches holds for all, so none goes on while another gives up."""
        store, start = self._store, time.monotonic()
        number = store.add("meeting", 0)
        key = f"{number}/verdict"
        store.set(f"{number}/here/{self._hosts.rank}", "")
        verdict = _ALL_CAME if store.add(f"{number}/count", 1) == self._hosts.size else None
        # Rank 0 is the one with extra work, such as an upload, so the others give it as long as any collective would.
        patience = self._timeout.total_seconds() if self._hosts.rank else PATIENCE_SECONDS
        next_look, reminder = _POST_SECONDS, _REMINDER_SECONDS
        while verdict is None and not store.check([key]):
            time.sleep(_POLL_SECONDS)
            if (waited := time.monotonic() - start) < next_look:
                continue
            # Rank 0 looks after all the others, and they after rank 0, which keeps the store's load linear.
            watched = [0] if self._hosts.rank else range(1, self._hosts.size)
            missing = [rank for rank in watched if not store.check([f"{number}/here/{rank}"])]
            verdict, next_look = self._why_not_coming(missing), waited + _POST_SECONDS
            if verdict is None and waited > patience:
                verdict = f"{name_ranks(missing) if missing else 'some ranks'} did not come within {patience:.0f} s"
            elif verdict is None and missing and waited > reminder:
                log.warning(f"{call} needs every rank, and rank {self._hosts.rank} waits for {name_ranks(missing)}.")
                reminder = float("inf")
        verdict = store.compare_set(key, "", verdict or _ALL_CAME).decode()
        store.compare_set("meeting", str(number), str(number + 1))
        return verdict

    def _why_not_coming(self, missing: list[int], proofs: Container[str] | None = None) -> str | None:
        mine = {key: count for key, count in self._progress().items() if not proofs or key.partition("@")[0] in proofs}
        for rank in missing:
            posted = json.loads(self._store.compare_set(f"progress/{rank}", "", "{}"))  # a get that never waits
            if posted == _ENDED or self._channel.has_ended(rank):
                return f"rank {rank} has ended"
            if any(count > mine.get(group, count) for group, count in posted.items()):
                return f"rank {rank} has gone on to a barrier, a step or another collective"
        return None

    def _progress(self) -> dict[str, int]:
        """A background save's thread may be ahead on any rank, which says nothing of where the script is."""
        return {key: count for key, count in progress().items() if key != "background"} | {"place": self._place}

    def _post_progress(self) -> None:
        """Ends with the script, before the exit handlers, in which NCCL may wait for the other ranks."""
        script, seen, posted = threading.main_thread(), None, None
        while script.is_alive() and self._channel.is_open:
            if seen == (counts := self._progress()) != posted:
                self._post(posted := counts)
            seen = counts
            script.join(_POST_SECONDS)
        self._post(_ENDED)

    def _post(self, value: object) -> None:
        with suppress(RuntimeError):
            if not self._has_lost_rank_zero():
                self._store.set(f"progress/{self._hosts.rank}", json.dumps(value))

    def _has_lost_rank_zero(self) -> bool:
        """The store then is gone too, as a rule, and torch prints a page about each attempt to use it."""
        return self._hosts.rank > 0 and self._channel.has_ended(0)
