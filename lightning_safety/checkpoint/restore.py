"""Reading one of our checkpoints into a sharded module, on all ranks."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import torch

from lightning_safety.checkpoint.base.completion import ShardsWithBase
from lightning_safety.checkpoint.base.four_bit import require_same_formats
from lightning_safety.checkpoint.contents import (
    LIKE,
    OPTIMIZERS,
    TENSOR,
    WEIGHTS,
    Location,
    is_stand_in,
    rank_file,
    replace_leaves,
)
from lightning_safety.checkpoint.hf.adapters import compare_adapters
from lightning_safety.checkpoint.load import read_entries, require_same_model, room_for
from lightning_safety.checkpoint.storage.manifest import DamagedCheckpointError, Manifest
from lightning_safety.checkpoint.storage.paths import AnyPath
from lightning_safety.checkpoint.storage.shards import Shards
from lightning_safety.distributed.host_group import HostGroup
from lightning_safety.distributed.topology import Topology


def read_checkpoint(
    path: AnyPath,
    module: torch.nn.Module,
    hosts: HostGroup,
    topology: Topology,
    strict: bool,
    leave_out: Collection[str] = (),
) -> dict[str, Any]:
    """The checkpoint dictionary. Its weights are read straight into the module, once all is known to be in order."""
    weights = module.state_dict()
    while True:
        manifest = hosts.first(lambda: Manifest.of(path))
        try:
            with hosts.fail_together():
                manifest.verify(path, sorted(manifest.files)[hosts.rank :: hosts.size])
            with hosts.fail_together():
                own_file = path / manifest.data / rank_file(_predecessor(manifest, topology))
                entries = read_entries(own_file, lambda name: name not in leave_out)
                shards = ShardsWithBase(path, manifest, module)
                stored = {
                    name: shards.meta_tensor(value[TENSOR]) if is_stand_in(value) else value
                    for name, value in entries.get(WEIGHTS, {}).items()
                }
                require_same_formats(module, stored, partial(_read_weight, entries, shards))
                require_same_model(path, stored, weights, strict)
                compare_adapters(path, manifest, module, is_resume=OPTIMIZERS not in leave_out)
                checkpoint, targets = _with_room(entries, shards, weights)
            shards.find_base(targets, hosts)
            with hosts.fail_together():
                shards.read_into(targets)
            return checkpoint
        except (DamagedCheckpointError, FileNotFoundError):
            if hosts.first(lambda: Manifest.of(path)) == manifest:  # or else another job has saved over it meanwhile
                raise


def _read_weight(entries: Mapping[str, Any], shards: Shards, name: str) -> torch.Tensor:
    return shards.read(entries[WEIGHTS][name][TENSOR])


def _with_room(entries: dict[str, Any], shards: Shards, weights: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The entries with a tensor for each stand-in, and those tensors by key, still to be read into."""
    targets: dict[str, Any] = {}

    def make_room(location: Location, value: Any) -> Any:
        if not is_stand_in(value):
            return value
        key, weight = value[TENSOR], weights.get(value[LIKE])
        if key not in targets:
            is_weight = location[0] == WEIGHTS and weight is not None
            targets[key] = weight if is_weight else room_for(shards.meta_tensor(key), weight)
        return targets[key]

    return replace_leaves(entries, make_room), targets


def _predecessor(manifest: Manifest, topology: Topology) -> int:
    """The rank whose own state this one takes over: itself in the same layout, else one that had the same data."""
    if (manifest.ranks, manifest.peers) == (topology.world_size, topology.model_parallel_size):
        return topology.rank
    return topology.data_rank * manifest.peers % manifest.ranks
