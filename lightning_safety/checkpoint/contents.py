"""A checkpoint dictionary in two parts: the large tensors, which are stored as shards, and everything else."""

import hashlib
import pickle
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from lightning_safety.checkpoint.storage import pickles
from lightning_safety.checkpoint.storage.shards import own_prefix

WEIGHTS, OPTIMIZERS = "state_dict", "optimizer_states"
# What stands in for a tensor that was taken out: {TENSOR: its key, LIKE: the weight it is sharded like}
TENSOR, LIKE = "$tensor", "$like"
Location = tuple[Any, ...]  # the keys and indices that lead to a value


@dataclass
class Contents:
    """One rank's part of a checkpoint. ``tensors`` are the live ones; ``files`` are this rank's own, by name."""

    tensors: dict[str, torch.Tensor]
    files: dict[str, bytes]
    step: int
    resumable: bool
    model_parallel_size: int


def rank_file(rank: int) -> str:
    return f"rank-{rank}.pkl"


def digests(checkpoint: Mapping[str, Any]) -> dict[str, bytes]:
    """Of the weights that every rank holds whole. Buffers, such as BatchNorm's statistics, may differ between them."""
    found = {}

    def note(location: Location, value: Any) -> None:
        if isinstance(value, torch.Tensor) and not isinstance(value, DTensor):
            flat = torch.empty(value.numel(), dtype=value.dtype, device="cpu").copy_(value.detach().flatten())
            found[_key(location)] = hashlib.sha256(flat.view(torch.uint8).numpy().data).digest()

    replace_leaves(checkpoint.get(WEIGHTS, {}), note, (WEIGHTS,))
    return found


def take_apart(
    checkpoint: Mapping[str, Any], rank: int, of_rank_zero: Mapping[str, bytes]
) -> tuple[dict[str, torch.Tensor], bytes]:
    """The weights and every sharded tensor by key, each once however often it occurs, and a pickle of the rest.

    A weight that is not as in rank 0's ``digests`` gets a key of this rank's own.
    """
    own = {key for key, digest in digests(checkpoint).items() if digest != of_rank_zero.get(key)} if rank else set()
    weights = checkpoint.get(WEIGHTS, {})
    by_layout = {_layout(weight): name for name, weight in weights.items() if isinstance(weight, DTensor)}
    tensors: dict[str, torch.Tensor] = {}
    keys: dict[int, str] = {}

    def take(location: Location, value: Any) -> Any:
        if not isinstance(value, torch.Tensor if location[0] == WEIGHTS else DTensor):
            return value
        key = keys.setdefault(id(value), own_prefix(rank) * (_key(location) in own) + _key(location))
        tensors[key] = value.detach()
        named = [part for part in location if isinstance(weights.get(part), torch.Tensor)]
        return {TENSOR: key, LIKE: named[-1] if named else by_layout.get(_layout(value))}

    # Entry by entry, so that one that cannot be read back does not take the others with it.
    entries = {name: pickles.dumps(replace_leaves(value, take, (name,))) for name, value in checkpoint.items()}
    return tensors, pickle.dumps(entries, protocol=4)


def replace_leaves(value: Any, replace: Callable[[Location, Any], Any], location: Location = ()) -> Any:
    """A copy of nested dictionaries, lists and tuples, with ``replace(location, leaf)`` for everything else in them."""
    if type(value) in (dict, OrderedDict) and not is_stand_in(value):
        return type(value)((key, replace_leaves(item, replace, (*location, key))) for key, item in value.items())
    if type(value) in (list, tuple):
        return type(value)(replace_leaves(item, replace, (*location, index)) for index, item in enumerate(value))
    return replace(location, value)


def is_stand_in(value: Any) -> bool:
    return type(value) is dict and TENSOR in value


def _key(location: Location) -> str:
    return "/".join(map(str, location))


def _layout(tensor: torch.Tensor) -> tuple[Any, ...] | None:
    return (tensor.shape, tensor.device_mesh, tensor.placements) if isinstance(tensor, DTensor) else None
