"""FSDP2's mean over ranks, which torch 2.7 gets wrong on gloo.

It asks the backend to average. gloo's reduce-scatter of that release ignores the request and sums, so every gradient
comes out too large by the number of ranks, and its all-reduce refuses. Later releases average.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

_summing: set[dist.ProcessGroup] = set()


def ensure_mean(mesh: DeviceMesh) -> None:
    """Where the backend cannot be trusted to average, have FSDP sum over this mesh, and then divide."""
    if torch.__version__ < "2.8":
        _summing.update(mesh.get_all_groups())
        _patch_fsdp()


@cache
def _patch_fsdp() -> None:
    """These names are looked up only here, since later releases need not have them."""
    from torch.distributed.fsdp._fully_shard import _fsdp_collectives, _fsdp_param_group

    factors = _fsdp_collectives._get_gradient_divide_factors
    _fsdp_collectives._get_gradient_divide_factors = partial(_divide_afterwards, factors)
    _fsdp_param_group.foreach_reduce = partial(_reduce_without_events, _fsdp_collectives.foreach_reduce)


def _divide_afterwards(
    stock: Callable, shards: dist.ProcessGroup, replicas: dist.ProcessGroup | None, *others: Any
) -> Any:
    if shards not in _summing:
        return stock(shards, replicas, *others)
    return 1, shards.size() * (1 if replicas is None else replicas.size())


def _reduce_without_events(stock: Callable, *arguments: Any) -> Any:
    """FSDP keeps the buffer that replicas reduce until its event has passed, and insists on one. A CPU has none."""
    *head, buffer, event, partial_sum = stock(*arguments)
    return *head, None if event is None else buffer, event, partial_sum
