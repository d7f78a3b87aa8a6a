"""The strategy's part for Lightning's collectives and for torchmetrics, with every batch counted once."""

import math
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.fabric.plugins.collectives.torch_collective import default_pg_timeout
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors

from lightning_safety.compat.lightning.trainer import all_reduce, default_backend
from lightning_safety.distributed.sync_check import Message, Phase, sync_check
from lightning_safety.parallel.runtime.session import Session

T = TypeVar("T")


def choose_backend(given: str | None, device: torch.device, cpu_offload: bool) -> str:
    """NCCL cannot send offloaded shards, as ``full_tensor()`` would have it do."""
    backend = given or default_backend(device)
    return "cuda:nccl,cpu:gloo" if cpu_offload and backend == "nccl" else backend


def as_timedelta(timeout: float | timedelta | None) -> timedelta:
    if timeout is None:
        return default_pg_timeout
    is_seconds = isinstance(timeout, int | float) and not isinstance(timeout, bool) and 0 < timeout < math.inf
    duration = timedelta(seconds=timeout) if is_seconds else timeout  # type: ignore[arg-type]
    if not isinstance(duration, timedelta) or duration <= timedelta(0):
        raise ValueError(f"timeout must be a positive number of seconds or a timedelta, not {timeout!r}.")
    return duration


class Collectives:
    """The ranks of a model-parallel group see the same batch, so sums and gathers take only its first rank's value."""

    def __init__(self, model_parallel_size: int) -> None:
        self._group_size = model_parallel_size
        self.session: Session | None = None  # once the module is sharded
        self.rows_are_uneven = False  # an evaluation has given some ranks fewer rows than others
        self.has_idle_ranks = False  # in the evaluation batch that is under way

    def barrier(self, device: torch.device) -> None:
        if dist.is_initialized():
            self._wait_for_blocks()
            dist.barrier(device_ids=[device.index] if device.type == "cuda" and "nccl" in dist.get_backend() else None)

    def broadcast(self, value: T, source: int) -> T:
        box = [value]
        if dist.is_initialized():
            self._wait_for_blocks()
            dist.broadcast_object_list(box, source)
        return box[0]

    def reduce(self, tensor: Tensor, group: Any, op: Any) -> Tensor:
        sums = op.lower() == "sum" if isinstance(op, str) else op == dist.ReduceOp.SUM
        if sums and self._repeats_batches(group) and dist.get_rank() % self._group_size:
            tensor.zero_()
        self._wait_for_blocks(group)
        return all_reduce(tensor, group, op)

    def all_gather(self, from_every_rank: Callable[[Tensor], Tensor], tensor: Tensor, group: Any) -> Tensor:
        self._wait_for_blocks(group)
        is_uneven = self.rows_are_uneven and group in (None, dist.group.WORLD)
        gathered = from_every_rank(self._filled(tensor) if is_uneven else tensor)
        return gathered[:: self._group_size] if self._repeats_batches(group) else gathered

    def _filled(self, tensor: Tensor) -> Tensor:
        """The ranks' tensors are stacked, so one with fewer rows repeats its last, much as a sampler does."""
        assert self.session is not None
        own = len(tensor) if tensor.ndim else 0
        replies = sync_check(self.session.mesh, Message(Phase.COLLECTIVE, payload=own))
        if not replies.differ("payload"):
            return tensor
        lengths = replies.by_rank("payload")
        if repeats := sum(max(lengths) - length for length in lengths[:: self._group_size]):
            rank_zero_warn(
                f"self.all_gather stacks the ranks' tensors, so it counts {repeats} of their rows twice to give them "
                "one length. For the metrics of one process, collect rows with torchmetrics.CatMetric."
            )
        if min(lengths) == 0 < max(lengths):  # torch.tensor([]) has neither the shape of a row nor its dtype
            shape, dtype = self.session.mesh.hosts.gather((tensor.shape[1:], tensor.dtype))[lengths.index(max(lengths))]
            tensor = tensor if own else tensor.new_zeros(1, *shape, dtype=dtype)
        if not tensor.ndim or len(tensor) == max(lengths):
            return tensor
        return torch.cat([tensor, *[tensor[-1:]] * (max(lengths) - len(tensor))])

    def count_metrics_once(self, module: LightningModule) -> None:
        if self._group_size == 1:
            return
        holders = (module, *module.trainer.callbacks)  # type: ignore[attr-defined]
        for metric in _metrics_in([value for holder in holders for value in vars(holder).values()]):
            if metric.process_group is None and metric.dist_sync_fn is None:
                metric.dist_sync_fn = partial(_gather_from_first_ranks, self._group_size)

    def _wait_for_blocks(self, group: Any = None) -> None:
        if self.session is not None and group in (None, dist.group.WORLD):
            self.session.wait_for_blocks()
            if self.has_idle_ranks:  # they will never come here, and this is an error in place of a hang
                sync_check(self.session.mesh, Message(Phase.COLLECTIVE))

    def _repeats_batches(self, group: Any) -> bool:
        return dist.is_initialized() and self._group_size > 1 and group in (None, dist.group.WORLD)


def _metrics_in(value: object, depth: int = 4) -> Iterator[Metric]:
    if isinstance(value, torch.nn.Module):
        yield from (module for module in value.modules() if isinstance(module, Metric))
    elif depth and isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _metrics_in(item, depth - 1)


def _gather_from_first_ranks(group_size: int, state: Tensor, group: Any = None) -> list[Tensor]:
    return gather_all_tensors(state, group)[::group_size]
