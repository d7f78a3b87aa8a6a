"""The process groups and device meshes of a topology."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from lightning_safety.compat.torch.distributed import new_own_group
from lightning_safety.distributed.host_group import HostGroup
from lightning_safety.distributed.steady_state import SteadyState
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
    ``all_ranks``, where the tensor-parallel ranks count as so many more data-parallel ranks. Experts that are shared
    out ``along_experts`` are sharded over all the other ranks, ``across_experts``.
    """

    topology: Topology
    device: torch.device
    hosts: HostGroup
    all_ranks: DeviceMesh
    across_tensor: DeviceMesh
    along_tensor: DeviceMesh
    tensor: Group
    context: Group
    expert: Group
    across_experts: DeviceMesh
    along_experts: DeviceMesh | None
    checks: Counter[int] = field(default_factory=Counter, compare=False)  # the sync checks so far, by phase
    steady: SteadyState = field(default_factory=SteadyState, compare=False)

    def group_names(self) -> set[str]:
        """Those of the groups in which the model's collectives run."""
        sharding = (self.all_ranks, self.across_tensor, self.across_experts)
        names = {group.group_name for mesh in sharding for group in mesh.get_all_groups()}
        return {self.tensor.name, self.context.name, self.expert.name, *names}


def build_mesh(topology: Topology, device: torch.device, timeout: timedelta | None = None) -> Mesh:
    """Connect the ranks, a collective call. A later Trainer with the same layout gets the same groups."""
    return _build(topology, device, timeout, dist.group.WORLD)


@cache
def _build(topology: Topology, device: torch.device, timeout: timedelta | None, _world: object) -> Mesh:
    # init_device_mesh would give its groups the default timeout of half an hour, and make every other rank's too.
    alone = cache(lambda: new_own_group([topology.rank], timeout))  # for all dimensions of size 1

    def group_along(ranks: torch.Tensor, dim: int) -> dist.ProcessGroup:
        if ranks.shape[dim] == 1:
            return alone()
        rows = ranks.movedim(dim, -1).reshape(-1, ranks.shape[dim])
        return new_own_group(rows[(rows == topology.rank).any(1)].flatten().tolist(), timeout)

    def mesh_of(ranks: torch.Tensor, *names: str) -> DeviceMesh:
        groups = [group_along(ranks, dim) for dim in range(ranks.ndim)]
        return DeviceMesh.from_group(groups, device.type, ranks, mesh_dim_names=names)

    def traceable(group: dist.ProcessGroup) -> Group:
        return Group(group.group_name, group.size(), group.rank())

    hosts = HostGroup(timeout)  # first, since it finds the network for any group of gloo
    replicas, ranks = topology.replicate_size, torch.arange(topology.world_size, device="cpu")
    data = ("replicate", "shard") if replicas > 1 else ("shard",)
    split = mesh_of(ranks.view(replicas, -1, topology.tensor_size), "replicate", "shard", "tensor")
    whole = split if topology.tensor_size == 1 else mesh_of(ranks.view(replicas, -1), "replicate", "shard")
    experts = None
    if topology.expert_size > 1:
        by_expert = ranks.view(replicas, -1, topology.expert_size, topology.tensor_size)
        experts = mesh_of(by_expert.movedim(2, -1).flatten(1, 2), "replicate", "shard", "expert")
    return Mesh(
        topology=topology,
        device=device,
        hosts=hosts,
        all_ranks=whole[data],
        across_tensor=split[data],
        along_tensor=split["tensor"],
        tensor=traceable(split.get_group("tensor")),
        context=traceable(group_along(ranks.view(-1, topology.context_size, topology.tensor_size), 1)),
        expert=traceable(alone() if experts is None else experts.get_group("expert")),
        across_experts=(whole if experts is None else experts)[data],
        along_experts=None if experts is None else experts["expert"],
    )
