"""The message by which ranks make sure that they are about to do the same thing.

A collective that only some ranks enter hangs, or adds up unrelated numbers. So wherever they could part ways, all ranks
say where they are. Every message has the same size, so that two ranks in different phases still understand each other,
and can raise an error that names them. What comes back is the range of each field, whose size does not grow with the
ranks. ``steady_state.py`` leaves most checks of a training batch out.
"""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass
from enum import IntEnum
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from lightning_safety.diagnosis.ranks import name_ranks
from lightning_safety.distributed.host_group import HostGroup, ranks_by
from lightning_safety.distributed.mesh import Mesh
from lightning_safety.distributed.steady_state import ALL, Routine


class Phase(IntEnum):
    SETUP = 0
    TRAINING = 1
    VALIDATION = 2
    TEST = 3
    PREDICTION = 4
    CALL = 5
    FORWARD = 6
    OPTIMIZER = 7
    BATCH_END = 8
    EPOCH_END = 9
    MONITOR = 10
    LOOP = 11
    FETCH = 12
    COLLECTIVE = 13
    BACKWARD = 14

    def __str__(self) -> str:
        return {
            self.CALL: "a call of the model outside a step (or a read of a shard)",
            self.FORWARD: "the middle of a step",
            self.OPTIMIZER: "an optimizer's step",
            self.BATCH_END: "the end of a batch",
            self.EPOCH_END: "the syncing of an epoch's logged values",
            self.MONITOR: "a learning rate scheduler or a callback that follows a metric",
            self.LOOP: "the start or end of a loop",
            self.FETCH: "the fetching of a batch",
            self.COLLECTIVE: "a collective such as self.all_gather",
        }.get(self, self.name.lower())


class Message(NamedTuple):
    """What one rank says. The meaning of ``payload`` is up to the phase."""

    phase: int
    out_of_batches: int = 0
    skipping: int = 0
    checksum: int = 0
    seed: int = 0
    payload: int = 0
    stopping: int = 0
    sigterm: int = 0
    logged: int = 0  # a checksum of the keys that wait to be synced
    settings: int = 0  # a checksum of numbers that all ranks are about to act on
    # After forward:
    returned: int = 0  # from an automatic ``training_step``
    vote: int = 0  # a checksum of how the loss is to be weighted; 0 on a rank that has no loss yet
    unhooked: int = 0  # no parameter has a hook, nor can get one before backward
    untouched: int = 0  # none of the user's code can change the gradients between the monitors and their clipping
    order: int = 0  # a checksum of the stacks that have run
    due: int = ALL  # the routine checks that this rank needs


@dataclass(frozen=True)
class Replies:
    """What all ranks have said: the lowest and the highest value of each field, and the checks that any one needs."""

    lowest: Message
    highest: Message
    due: Routine
    _own: Message
    _hosts: HostGroup

    def differ(self, field: str) -> bool:
        return getattr(self.lowest, field) != getattr(self.highest, field)

    def by_rank(self, field: str) -> list[int]:
        """A collective call, for when the values differ. Its cost grows with the ranks."""
        return self._hosts.table([getattr(self._own, field)])[:, 0].astype(int).tolist()


class RanksOutOfStep(RuntimeError):
    """Raised on every rank, instead of a hang or a silent drift."""


def sync_check(mesh: Mesh, message: Message, when: str = "") -> Replies:
    """The ranks' replies, provided that they fit together. ``when`` tells an error's reader the step."""
    if (replies := mesh.steady.interrupt(partial(expected_check, mesh, message, when))) is None:
        own = "got None for a batch" if message.skipping else f"is at {Phase(message.phase)}"
        raise RanksOutOfStep(
            f"The ranks are out of step{when}: rank {mesh.topology.rank} {own}, and others have gone on without it. "
            + (_NO_NONE if message.skipping else _SAME_PHASES)
        )
    return replies


def routine_check(mesh: Mesh, check: Routine, message: Message, has_news: bool, when: str = "") -> Replies | None:
    """A sync check that every training batch has. None if it was left out, also when this rank ``has_news`` alone."""
    return None if mesh.steady.skips(check, has_news, message.phase) else expected_check(mesh, message, when)


def urgent_check(mesh: Mesh, check: Routine, message: Message, when: str = "") -> Replies:
    """A routine check with news that cannot wait."""
    return routine_check(mesh, check, message, True, when) or sync_check(mesh, message, when)


def expected_check(mesh: Mesh, message: Message, when: str = "") -> Replies:
    """A sync check to which the other ranks are known to be on their way, even in the steady state."""
    mesh.checks[message.phase] += 1
    trail, mesh.steady.trail = mesh.steady.trail, 0
    group = mesh.topology.data_rank << _CHECKSUM_BITS
    own = np.array([*message._replace(checksum=group + message.checksum), trail], np.int64)
    merged = mesh.hosts.reduce(np.concatenate([own, -own, [False]]), _merge).tolist()
    *highest, longest_trail = merged[:_WIDTH]
    *lowest, shortest_trail = (-value for value in merged[_WIDTH:-1])
    replies = Replies(Message(*lowest), Message(*highest), Routine(highest[_DUE]), message, mesh.hosts)
    if (
        merged[-1]
        or shortest_trail < longest_trail
        or any(map(replies.differ, ("phase", "out_of_batches", "skipping")))
        or (replies.differ("returned") and not replies.differ("payload"))  # no rank needs a block any more
    ):
        mesh.steady.follow(ALL)
        raise RanksOutOfStep(f"The ranks are out of step{when}: {_explain(mesh, replies, trail)}")
    return replies


_CHECKSUM_BITS = 32
_WIDTH, _CHECKSUM, _DUE = len(Message._fields) + 1, Message._fields.index("checksum"), Message._fields.index("due")
_SAME_PHASES = (
    "The weights are sharded, so every rank must run the same loops, step the same optimizers and schedulers, and make "
    "every call of the model outside a step."
)
_NO_NONE = "Yield a batch whose labels are all -100 instead."


def _merge(lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Of two neighbouring runs of ranks: the values, their negatives, and whether a group's batches differ."""
    merged = np.maximum(lower, upper)
    merged[_DUE] = lower[_DUE] | upper[_DUE]
    # A checksum begins with the number of its model-parallel group, so these are of the two ranks at the border.
    last, first = int(lower[_CHECKSUM]), -int(upper[_WIDTH + _CHECKSUM])
    merged[-1] |= last != first and last >> _CHECKSUM_BITS == first >> _CHECKSUM_BITS
    return merged


def _explain(mesh: Mesh, replies: Replies, trail: int) -> str:
    """A collective call."""
    phases = ranks_by(replies.by_rank("phase"))
    if replies.differ("skipping") and phases.keys() <= {Phase.TRAINING, Phase.FORWARD}:
        skipping = ranks_by(replies.by_rank("skipping"))
        return (
            f"{name_ranks(skipping[True])} got None for a batch, which skips the step, but "
            f"{name_ranks(skipping[False])} did not. {_NO_NONE}"
        )
    if len(phases) > 1:
        found = " and ".join(f"{name_ranks(ranks)} at {Phase(phase)}" for phase, ranks in phases.items())
        return f"{found}. {_SAME_PHASES}"
    if replies.differ("out_of_batches"):
        ended = ranks_by(replies.by_rank("out_of_batches"))
        return (
            f"{name_ranks(ended[True])} ran out of {Phase(replies.lowest.phase)} batches before "
            f"{name_ranks(ended[False])}. Give every rank the same number of batches, or have the step take a batch "
            "rather than dataloader_iter."
        )
    if len(ways := ranks_by(mesh.hosts.gather(trail))) > 1:
        one, other, *_ = map(name_ranks, ways.values())
        return f"since the last forward, {one} and {other} went through different parts of a batch. {_SAME_PHASES}"
    if replies.differ("returned"):
        returned = ranks_by(replies.by_rank("returned"))
        return (
            f"{name_ranks(returned[False])} began a backward or a collective inside training_step, and "
            f"{name_ranks(returned[True])} returned without it. Every rank must make those calls."
        )
    size = mesh.topology.model_parallel_size
    groups = np.reshape(replies.by_rank("checksum"), (-1, size))
    first = size * int(np.ptp(groups, axis=1).nonzero()[0][0])
    return (
        f"{name_ranks(range(first, first + size))} got different batches, but tensor- and context-parallel ranks must "
        "work on the same one. Split the data by trainer.distributed_sampler_kwargs (rank, num_replicas), not by the "
        "global rank, and seed shuffling and augmentation from that rank too."
    )


def checksum(batch: object, total: int = 0) -> int:
    """A checksum of the tensors, arrays, numbers and texts in a batch."""
    if isinstance(batch, torch.Tensor):
        data = as_bytes(batch.detach().cpu().to_dense().contiguous())
        return zlib.crc32(data.numpy().data, checksum(tuple(batch.shape), total))
    if isinstance(batch, np.ndarray | np.generic):
        return checksum(batch.tolist(), total) if batch.dtype == object else zlib.crc32(batch.tobytes(), total)
    if isinstance(batch, str | bytes | int | float):
        return zlib.crc32(ascii(batch).encode(), total)
    if isinstance(batch, Mapping):
        return checksum([batch[key] for key in sorted(batch, key=str)], total)
    if isinstance(batch, list | tuple):
        for item in batch:
            total = checksum(item, total)
        return total
    if is_dataclass(batch):
        return checksum([getattr(batch, field.name) for field in fields(batch)], total)
    attributes = getattr(batch, "__dict__", {})
    return checksum([value for value in attributes.values() if isinstance(value, torch.Tensor)], total)


def as_bytes(contiguous: torch.Tensor) -> torch.Tensor:
    """A flat view. ``flatten`` would not do: a single element counts as contiguous whatever its stride."""
    return contiguous.as_strided((contiguous.numel(),), (1,)).view(torch.uint8)
