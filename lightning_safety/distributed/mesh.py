"""The process groups and device meshes of a topology."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from lightning_safety.distributed.host_group import HostGroup
from lightning_safety.distributed.topology import Topology


@dataclass(frozen=True)
class Group:
    """A process group as the compiler can trace it: by name."""

    name: str
    size: int
    rank: int


@dataclass(frozen=True)
class Mesh:
    """One rank's connections.

    A block that tensor parallelism splits is sharded over ``across_tensor``. All other weights are sharded over
    ``all_ranks``, where the tensor-parallel ranks count as so many more data-parallel ranks.
    """

    topology: Topology
    device: torch.device
    hosts: HostGroup
    all_ranks: DeviceMesh
    across_tensor: DeviceMesh
    along_tensor: DeviceMesh
    tensor: Group
    context: Group
    checks: Counter[int] = field(default_factory=Counter, compare=False)  # the sync checks so far, by phase


def build_mesh(topology: Topology, device: torch.device, timeout: timedelta | None = None) -> Mesh:
    """Connect the ranks, a collective call. A later Trainer with the same layout gets the same groups."""
    return _build(topology, device, timeout, dist.group.WORLD)


@cache
def _build(topology: Topology, device: torch.device, timeout: timedelta | None, _world: object) -> Mesh:
    # init_device_mesh would give its groups the default timeout of half an hour.
    def own_group(members: torch.Tensor) -> dist.ProcessGroup:
        return dist.new_subgroups_by_enumeration(members.tolist(), timeout=timeout)[0]

    # Each rank takes part in making every rank's group, so all dimensions of size 1 share theirs.
    alone = cache(lambda: own_group(torch.arange(topology.world_size, device="cpu")[:, None]))

    def group_along(ranks: torch.Tensor, dim: int) -> dist.ProcessGroup:
        return alone() if ranks.shape[dim] == 1 else own_group(ranks.movedim(dim, -1).flatten(end_dim=-2))

    def mesh_of(ranks: torch.Tensor, *names: str) -> DeviceMesh:
        groups = [group_along(ranks, dim) for dim in range(ranks.ndim)]
        return DeviceMesh.from_group(groups, device.type, ranks, mesh_dim_names=names)

    def traceable(group: dist.ProcessGroup) -> Group:
        return Group(group.group_name, group.size(), group.rank())

    replicas, ranks = topology.replicate_size, torch.arange(topology.world_size, device="cpu")
    data = ("replicate", "shard") if replicas > 1 else ("shard",)
    split = mesh_of(ranks.view(replicas, -1, topology.tensor_size), "replicate", "shard", "tensor")
    whole = split if topology.tensor_size == 1 else mesh_of(ranks.view(replicas, -1), "replicate", "shard")
    return Mesh(
        topology=topology,
        device=device,
        hosts=HostGroup(timeout),
        all_ranks=whole[data],
        across_tensor=split[data],
        along_tensor=split["tensor"],
        tensor=traceable(split.get_group("tensor")),
        context=traceable(group_along(ranks.view(-1, topology.context_size, topology.tensor_size), 1)),
    )
