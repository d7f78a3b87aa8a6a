"""Keeping the order of a weight's rows, where FSDP has cut what tensor parallelism had split along the same dimension.

Such a weight lies in stripes. Older releases of torch forget that in an operator's result, so that ``weight.T`` or
``weight.abs()`` is gathered with its rows in another order.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard, _dispatch
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils._pytree import tree_map_only


def keep_stripes() -> None:
    """From now on, in this process. A release that tells the two placements apart needs no help."""
    if _StridedShard(0, split_factor=2) == Shard(0):
        propagator: Any = DTensor._op_dispatcher.sharding_propagator
        propagator.propagate = partial(_propagate, propagator.propagate)
        _dispatch.redistribute_local_tensor = partial(_redistribute, _dispatch.redistribute_local_tensor)


def _propagate(stock: Any, operator: Any) -> None:
    stock(operator)
    if any(map(_has_stripes, operator.flat_args_schema)):
        decided, striped = operator.output_sharding, partial(tree_map_only, DTensorSpec, _striped)
        if (wanted := decided.redistribute_schema) is not None:
            wanted = replace(wanted, args_schema=striped(wanted.args_schema))
        operator.output_sharding = replace(
            decided, output_spec=striped(decided.output_spec), redistribute_schema=wanted
        )


def _redistribute(stock: Any, part: Tensor, current: DTensorSpec, wanted: DTensorSpec, **options: Any) -> Tensor:
    """By way of the whole, since undoing one cut alone leaves stripes that would pass for a plain shard."""
    if _has_stripes(current):
        whole = DTensorSpec(current.mesh, (Replicate(),) * current.mesh.ndim, tensor_meta=current.tensor_meta)
        part, current = stock(part, current, whole, **options), whole
    return stock(part, current, wanted, **options)


def _has_stripes(operand: Any) -> bool:
    return any(isinstance(placement, _StridedShard) for placement in getattr(operand, "placements", ()))


def _striped(spec: DTensorSpec) -> DTensorSpec:
    """With later dimensions of the mesh cutting first."""
    placements: list[Any] = list(spec.placements)
    for at, placement in enumerate(placements):
        if isinstance(placement, Shard):
            later = (dim for dim in range(at + 1, len(placements)) if placements[dim].is_shard(placement.dim))
            if (factor := math.prod(map(spec.mesh.size, later))) > 1:
                placements[at] = _StridedShard(placement.dim, split_factor=factor)
    return DTensorSpec(spec.mesh, tuple(placements), tensor_meta=spec.tensor_meta)
