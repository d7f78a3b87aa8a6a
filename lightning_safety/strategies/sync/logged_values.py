"""``self.log(sync_dist=True)``, with values matched by their keys.

Lightning reduces each value as it comes, so ranks that log other keys, or in another order, mix them up or hang. Here
the values wait for the next sync check, and then travel in one collective. A key is reduced over the ranks that logged
it, and every rank gets the result.
"""

import math

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_safety.compat.lightning.loop.results import METRIC, Entry, Results
from lightning_safety.diagnosis.ranks import name_ranks
from lightning_safety.distributed.mesh import Mesh
from lightning_safety.distributed.sync_check import RanksOutOfStep, checksum


def fingerprint(pending: dict[str, Entry]) -> int:
    return checksum(sorted((key, entry.reduction) for key, entry in pending.items()))


def match_keys(results: Results, pending: dict[str, Entry], mesh: Mesh, more_to_come: bool) -> dict[str, Entry]:
    """The keys to sync now, for ranks whose pending keys differ. With ``more_to_come``, a rank may yet log the rest."""
    holders: dict[str, dict[int, Entry]] = {}
    for rank, entries in enumerate(mesh.hosts.gather({key: results.portable(e) for key, e in pending.items()})):
        for key, entry in entries.items():
            holders.setdefault(key, {})[rank] = entry
    common = {key: held for key, held in holders.items() if len(held) == mesh.hosts.size}
    if more_to_come and common:
        holders = common

    for held in holders.values():
        if len({entry.reduction for entry in held.values()}) > 1:
            found = ", ".join(f"as {entry.reduction} on rank {rank}" for rank, entry in held.items())
            raise RanksOutOfStep(f"{_first(held).name!r} is logged {found}. Log it with one reduce_fx on all ranks.")
    failures = mesh.hosts.any([not (key in pending or results.adopt(key, _first(holders[key]))) for key in holders])
    if stuck := [held for held, failed in zip(holders.values(), failures, strict=True) if failed]:
        found = " and ".join(f"{_first(held).name!r} on {name_ranks(list(held))}" for held in stuck)
        raise RanksOutOfStep(
            f"Only some ranks log these torchmetrics objects, which need all ranks to compute: {found}. Update and "
            "log them on every rank, or build them with sync_on_compute=False."
        )
    return {key: _first(held) for key, held in holders.items()}


def sync_values(results: Results, entries: dict[str, Entry], mesh: Mesh) -> None:
    """A collective call, with the same entries on all ranks. Nothing here waits for the device."""
    if plain := sorted(key for key, entry in entries.items() if entry.reduction != METRIC):
        mine = torch.stack([results.share(key) for key in plain])
        everyone = mine.new_empty(mesh.hosts.size, *mine.shape)
        dist.all_gather_into_tensor(everyone.flatten(end_dim=1), mine)
        for key, shares in zip(plain, everyone.unbind(1), strict=True):
            values, weights = shares.T.unflatten(1, (-1, mesh.topology.model_parallel_size))
            results.set(key, _reduce(entries[key].reduction, values, weights))
    for key in sorted(entries.keys() - plain):
        results.compute(key)


def _reduce(reduction: str, values: Tensor, weights: Tensor) -> Tensor:
    """Each row is a model-parallel group, whose ranks saw the same batch. A sum takes the first that has a value."""
    if reduction == "mean":
        return values.sum() / weights.sum()
    if reduction == "sum":
        return values.gather(1, weights.argmax(1, keepdim=True)).sum()
    if reduction == "min":
        return values.masked_fill(weights == 0, math.inf).min()
    return values.masked_fill(weights == 0, -math.inf).max()


def _first(held: dict[int, Entry]) -> Entry:
    return next(iter(held.values()))
