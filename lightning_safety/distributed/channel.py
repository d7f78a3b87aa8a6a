"""The one gloo group by which the ranks' hosts talk, however many Trainers, callbacks and threads do so."""

import atexit
import weakref
from collections import Counter
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist

from lightning_safety.compat.torch.distributed import collectives_begun, is_alive
from lightning_safety.compat.torch.store import job_store
from lightning_safety.diagnosis.flight import HOSTS_CHANNEL
from lightning_safety.distributed.network import choose_interface, fresh_store

_NEVER_SENT = 2**30  # a tag


class Channel:
    """A connection to every rank. Making it is a collective call, and it is closed with the default process group."""

    def __init__(self, timeout: timedelta) -> None:
        rank, size = dist.get_rank(), dist.get_world_size()
        choose_interface(fresh_store(job_store("channel"), rank, size, timeout), rank, size, timeout)
        group = dist.new_group(backend="gloo", timeout=timeout, group_desc=HOSTS_CHANNEL)
        self._group = weakref.ref(group)  # torch holds it until it is destroyed
        self.name = group.group_name
        self.begun: Counter[str] = Counter()  # the messages so far, by lane

    @property
    def is_open(self) -> bool:
        return (group := self._group()) is not None and is_alive(group)

    @property
    def group(self) -> dist.ProcessGroup:
        if (group := self._group()) is None:
            raise RuntimeError("The process group has been destroyed, so the ranks can no longer reach each other.")
        return group

    def swap(
        self, sent: np.ndarray, to: int | None, received: np.ndarray, of: int | None, tag: int, timeout: timedelta
    ) -> None:
        """Send to one rank while receiving from one. Messages of different tags pass each other, in any threads."""
        group, works = self.group, []
        if of is not None:
            works.append(group.recv([_bytes(received)], of, tag))
        if to is not None:
            works.append(group.send([_bytes(sent)], to, tag))
        for work in works:
            work.wait(timeout)

    def has_ended(self, rank: int) -> bool:
        """It does not wait: gloo refuses at once to begin a receive on a closed socket."""
        try:
            self.group.recv([torch.empty(1, device="cpu")], rank, _NEVER_SENT)
        except RuntimeError:
            return True
        return False


def _bytes(contiguous: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(contiguous.reshape(-1).view(np.uint8))


_channel: Channel | None = None


def open_channel(timeout: timedelta) -> Channel:
    """The channel of the present default process group. The first call is collective."""
    global _channel
    if _channel is None or not _channel.is_open:
        _channel = Channel(timeout)
    return _channel


def progress() -> dict[str, int]:
    """How many collectives this rank has begun in each process group, and how many messages in each lane."""
    counts, channel = collectives_begun(), _channel
    if channel is None or counts.pop(f"{channel.name}@0", None) is None:  # gloo counts the hops, which differ by rank
        return counts
    return counts | channel.begun.copy()


@atexit.register
def _close() -> None:
    if _channel is not None and _channel.is_open:
        dist.destroy_process_group(_channel.group)
