"""The message by which ranks make sure that they are about to do the same thing.

A collective that only some ranks enter hangs, or adds up unrelated numbers. So before each batch, and wherever else
they could part ways, all ranks say where they are. Every message has the same size, so that two ranks in different
phases still understand each other, and can raise an error that names them.
"""

import zlib
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch

from lightning_safety.diagnosis.ranks import name_ranks
from lightning_safety.distributed.host_group import ranks_by
from lightning_safety.distributed.mesh import Mesh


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
    logged: int = 0  # a checksum of the keys that wait to be synced
    settings: int = 0  # a checksum of numbers that all ranks are about to act on


class RanksOutOfStep(RuntimeError):
    """Raised on every rank, instead of a hang or a silent drift."""


def sync_check(mesh: Mesh, message: Message, when: str = "") -> list[Message]:
    """Every rank's message, provided that they fit together. ``when`` tells an error's reader the step."""
    mesh.checks[message.phase] += 1
    rows = mesh.hosts.exchange(message)
    if rows.count(rows[0]) == len(rows):  # the usual case, which must stay cheap among a thousand ranks
        return [Message(*map(int, rows[0]))] * len(rows)
    messages = [Message(*map(int, row)) for row in rows]
    if len(phases := ranks_by(message.phase for message in messages)) > 1:
        found = " and ".join(f"{name_ranks(ranks)} at {Phase(phase)}" for phase, ranks in phases.items())
        raise RanksOutOfStep(
            f"The ranks are out of step{when}: {found}. The weights are sharded, so every rank must run the same "
            "loops, step the same optimizers and schedulers, and make every call of the model outside a step."
        )
    if len(ended := ranks_by(message.out_of_batches for message in messages)) > 1:
        raise RanksOutOfStep(
            f"The ranks are out of step{when}: {name_ranks(ended[True])} ran out of {Phase(message.phase)} batches "
            f"before {name_ranks(ended[False])}. Give every rank the same number of batches, or have the step take "
            "a batch rather than dataloader_iter."
        )
    if len(skipping := ranks_by(message.skipping for message in messages)) > 1:
        raise RanksOutOfStep(
            f"The ranks are out of step{when}: {name_ranks(skipping[True])} got None for a batch, which skips the "
            f"step, but {name_ranks(skipping[False])} did not. Yield a batch whose labels are all -100 instead."
        )
    size = mesh.topology.model_parallel_size
    for first in range(0, len(messages), size):
        if len({message.checksum for message in messages[first : first + size]}) > 1:
            raise RanksOutOfStep(
                f"The ranks are out of step{when}: {name_ranks(range(first, first + size))} got different batches, "
                "but tensor- and context-parallel ranks must work on the same one. Split the data by "
                "trainer.distributed_sampler_kwargs (rank, num_replicas), not by the global rank, and seed shuffling "
                "and augmentation from that rank too."
            )
    return messages


def set_on_any_rank(mesh: Mesh, phase: Phase, flags: list[bool]) -> list[bool]:
    """For each flag, whether any rank has set it. A sync check comes first, and is all it takes if they agree."""
    messages = sync_check(mesh, Message(phase, settings=zlib.crc32(bytes(flags))))
    return flags if len({message.settings for message in messages}) == 1 else mesh.hosts.any(flags)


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
