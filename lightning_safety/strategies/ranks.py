"""Starting the ranks, and Lightning's collectives with every batch counted once."""

from collections.abc import Iterator
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors
from typing_extensions import override

from lightning_safety.compat.lightning import trainer as lightning_trainer
from lightning_safety.distributed.mesh import Mesh, build_mesh
from lightning_safety.distributed.topology import Topology
from lightning_safety.parallel.options import Options
from lightning_safety.parallel.runtime.session import Session
from lightning_safety.strategies.trainer_arguments import check_hardware

T = TypeVar("T")


class MeshStrategy(lightning_trainer.LaunchingStrategy):
    """Tensor- and context-parallel peers see the same batch, so sums and gathers take only their leader's value."""

    _mesh: Mesh
    _session: Session | None = None

    def __init__(self, options: Options, timeout: timedelta, process_group_backend: str | None) -> None:
        super().__init__()
        self._options, self._timeout, self._backend = options, timeout, process_group_backend

    @property
    def _topology(self) -> Topology:
        return self._options.topology(self.global_rank, self.world_size)

    @property
    @override
    def root_device(self) -> torch.device:
        assert self.parallel_devices is not None
        return self.parallel_devices[self.local_rank]

    @property
    @override
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self._topology.data_size, "rank": self._topology.data_rank}

    def set_world_ranks(self) -> None:
        if self.cluster_environment is not None:
            devices = len(self.parallel_devices or ())
            self.cluster_environment.set_global_rank(self.node_rank * devices + self.local_rank)
            self.cluster_environment.set_world_size(self.num_nodes * devices)
        rank_zero_only.rank = self.global_rank  # type: ignore[attr-defined]

    @override
    def setup_environment(self) -> None:
        assert self.cluster_environment is not None
        self.set_world_ranks()
        check_hardware(self, self.num_nodes)
        super().setup_environment()
        reset_seed()
        topology = self._topology
        backend = self._backend or lightning_trainer.default_backend(self.root_device)
        lightning_trainer.connect(self.cluster_environment, backend, timeout=self._timeout)
        self._mesh = build_mesh(topology, self.root_device, self._timeout)

    @override
    def barrier(self, name: str | None = None) -> None:
        if dist.is_initialized():
            self._wait_for_blocks()
            dist.barrier(device_ids=[self.root_device.index] if dist.get_backend() == "nccl" else None)

    @override
    def broadcast(self, obj: T, src: int = 0) -> T:
        box = [obj]
        if dist.is_initialized():
            self._wait_for_blocks()
            dist.broadcast_object_list(box, src)
        return box[0]

    @override
    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        sums = reduce_op.lower() == "sum" if isinstance(reduce_op, str) else reduce_op == dist.ReduceOp.SUM
        if sums and self._spans_peers(group) and not self._topology.is_first_in_group:
            tensor.zero_()
        self._wait_for_blocks(group)
        return lightning_trainer.all_reduce(tensor, group, reduce_op)

    @override
    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        votes = torch.tensor(int(decision), device=self.root_device)
        return bool(self.reduce(votes, reduce_op="min" if all else "max"))

    @override
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        self._wait_for_blocks(group)
        gathered = super().all_gather(tensor, group, sync_grads)
        return gathered[:: self._topology.model_parallel_size] if self._spans_peers(group) else gathered

    def _wait_for_blocks(self, group: Any = None) -> None:
        if self._session is not None and group in (None, dist.group.WORLD):
            self._session.wait_for_blocks()

    def _spans_peers(self, group: Any) -> bool:
        return dist.is_initialized() and self._topology.model_parallel_size > 1 and group in (None, dist.group.WORLD)

    def _count_metrics_once(self) -> None:
        assert self.lightning_module is not None
        if self._topology.model_parallel_size == 1:
            return
        trainer: Any = self.lightning_module.trainer
        held = [value for holder in (self.lightning_module, *trainer.callbacks) for value in vars(holder).values()]
        for metric in _metrics_in(held):
            if metric.process_group is None and metric.dist_sync_fn is None:
                metric.dist_sync_fn = partial(_gather_from_leaders, self._topology.model_parallel_size)


def _metrics_in(value: object, depth: int = 4) -> Iterator[Metric]:
    if isinstance(value, torch.nn.Module):
        yield from (module for module in value.modules() if isinstance(module, Metric))
    elif depth and isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _metrics_in(item, depth - 1)


def _gather_from_leaders(peers: int, state: Tensor, group: Any = None) -> list[Tensor]:
    return gather_all_tensors(state, group)[::peers]
