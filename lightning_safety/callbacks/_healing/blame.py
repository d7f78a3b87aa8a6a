"""Naming the rank and the batch behind a bad step, and keeping that batch for the user to look at."""

import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from itertools import islice
from os import PathLike
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_safety.callbacks._healing.trail import Batch, StepBatches
from lightning_safety.checkpoint.storage.paths import locate
from lightning_safety.compat.torch.sharding.dtensor import local
from lightning_safety.diagnosis.ranks import name_ranks
from lightning_safety.distributed.host_group import HostGroup

FOLDER, VERSION = "suspect_batches", 1
MOST_RANKS = 4  # that keep their batches of one step
MOST_FILES = 20  # of each kind in the folder
MOST_BYTES = 8 * 2**20  # in each
STANDS_OUT = 1.5  # times the lower median of the ranks' losses
_ITEM_BYTES, _TENSOR_BYTES, _DEEPEST = 16, 256, 8


@dataclass(frozen=True)
class Blame:
    """``ranks`` is empty if none stands out. ``batches`` are the places of those of the first rank that is named."""

    ranks: list[int]
    epoch: int
    batches: list[int]
    files: list[str]
    failure: str = ""

    def __str__(self) -> str:
        if not self.batches:
            return ""
        first, last = self.batches[0], self.batches[-1]
        place = f"batch {first}" if first == last else f"batches {first} to {last}"
        who = f"on {name_ranks(self.ranks)}" if self.ranks else "and no rank's loss stands out"
        kept = f" See {self.files[0]}{' and the files beside it' * (len(self.files) > 1)}." if self.files else ""
        return f"That was {place} of epoch {self.epoch}{',' * (not self.ranks)} {who}.{kept}{self.failure}"

    def for_the_record(self) -> dict[str, Any]:
        return {"ranks": self.ranks, "epoch": self.epoch, "batch_idx": self.batches, "batch": "".join(self.files[:1])}


def blame(
    trainer: Trainer, hosts: HostGroup, kind: str, steps: Sequence[StepBatches], ranks: Sequence[int] = ()
) -> Blame:
    """All ranks call this. Unless the ``ranks`` are known, their losses decide. The last step names the files."""
    batches = [(step.number, batch) for step in steps for batch in step.batches]
    if not ranks:
        ranks = next(filter(None, (_standing_out(hosts, step) for step in steps)), [])
    keepers = list(ranks or range(hosts.size))[:MOST_RANKS]
    folder = locate(trainer.default_root_dir) / FOLDER
    file = folder / f"{kind}-step={steps[-1].number}-rank={hosts.rank}.pt"
    written = failure = ""
    try:
        is_wanted = bool(batches) and hosts.rank in keepers
        has_room = is_wanted and len(list(folder.glob(f"{kind}-*.pt"))) + keepers.index(hosts.rank) < MOST_FILES
        if is_wanted and not has_room and hosts.rank == keepers[0]:
            failure = f" The batch was not kept, since {folder} holds {MOST_FILES} of this kind. Delete some."
    except Exception as error:  # a store's errors are its own
        has_room, failure = False, f" The batch could not be kept: {error}"
    hosts.any([has_room])  # all have counted before any writes
    try:
        if has_room:
            folder.mkdir(parents=True, exist_ok=True)
            file.write_bytes(_contents(kind, steps[-1].number, hosts.rank, batches))
            written = str(file)
    except Exception as error:  # whatever is in the batch, that must not end the run
        failure = f" The batch could not be kept: {error}"
    own = (written, failure, [(batch.epoch, batch.index) for _, batch in batches]) if hosts.rank in keepers else None
    files, failures, (places, *_) = zip(*filter(None, hosts.gather(own)), strict=True)
    epoch = places[-1][0] if places else trainer.current_epoch
    indices = [index for its_epoch, index in places if its_epoch == epoch]
    return Blame(list(ranks), epoch, indices, list(filter(None, files)), max(failures))


def _standing_out(hosts: HostGroup, step: StepBatches) -> list[int]:
    worst = hosts.table([math.inf if step.has_bad_loss else max(step.losses, default=0.0)])[:, 0]
    if len(worst) == 1 or np.isinf(worst).any():
        return np.flatnonzero(np.isinf(worst) | (len(worst) == 1)).tolist()
    usual = np.sort(worst)[(len(worst) - 1) // 2]
    return np.flatnonzero(worst - usual > (STANDS_OUT - 1) * abs(usual)).tolist()


def _contents(kind: str, step: int, rank: int, batches: list[tuple[int, Batch]]) -> bytes:
    """The batches with the highest losses get their room first."""
    entries = [{"step": n, "epoch": batch.epoch, "batch_idx": batch.index, "loss": batch.loss} for n, batch in batches]
    room = MOST_BYTES
    order = np.argsort([-np.nan_to_num(batch.loss, nan=math.inf) for _, batch in batches], kind="stable")
    for entry, batch in ((entries[index], batches[index][1]) for index in order):
        plain = _Plain(room, share=min(1, 0.9 * max(room, 0) / max(batch.size, 1)))
        entry["batch"] = plain.of(batch.arguments[0]) if batch.arguments else None
        entry["is_whole"], room = plain.is_whole and bool(batch.arguments), plain.room
    buffer = io.BytesIO()
    torch.save({"version": VERSION, "kind": kind, "step": step, "rank": rank, "batches": entries}, buffer)
    return buffer.getvalue()


class _Plain:
    """Turns a batch into what ``torch.load(weights_only=True)`` reads. Each tensor keeps that ``share`` of its rows."""

    def __init__(self, room: int, share: float) -> None:
        self.room, self._share, self.is_whole = room, share, True

    def of(self, value: Any, depth: int = 0) -> Any:
        self.room -= _ITEM_BYTES
        if isinstance(value, np.ndarray | np.generic):
            value = (
                torch.from_numpy(np.array(value, value.dtype.char)) if value.dtype.kind in "biufc" else value.tolist()
            )
        if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested:
            return self._rows(local(value).as_subclass(Tensor))
        if value is None or type(value) in (bool, int, float):
            return value
        if depth < _DEEPEST and isinstance(value, list | tuple) and not hasattr(value, "_asdict"):
            return [self.of(item, depth + 1) for item in self._while_there_is_room(value)]
        if depth < _DEEPEST and (named := _named_parts(value)):
            return {self.of(str(key)): self.of(named[key], depth + 1) for key in self._while_there_is_room(named)}
        text = "".join(islice(whole := str(value), max(self.room, 0) // 4))
        self.room -= len(text.encode(errors="replace"))
        self.is_whole &= len(text) == len(whole)
        return text

    def _rows(self, tensor: Tensor) -> Tensor | None:
        self.room -= _TENSOR_BYTES
        if tensor.ndim and len(tensor):
            fitting = max(self.room, 0) // max(tensor[0].numel() * tensor.itemsize, 1)
            rows = min(math.ceil(self._share * len(tensor)), fitting)
            self.is_whole &= rows == len(tensor)
            tensor = tensor[:rows]
        self.room -= tensor.numel() * tensor.itemsize
        return tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)  # a view would take its base along

    def _while_there_is_room(self, items: Any) -> Any:
        for item in items:
            if self.room <= 0:
                self.is_whole = False
                return
            yield item


def _named_parts(value: Any) -> Mapping | None:
    if isinstance(value, Mapping):
        return value
    if is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return value._asdict()
    return None if isinstance(value, str | Tensor | PathLike) else getattr(value, "__dict__", None)
