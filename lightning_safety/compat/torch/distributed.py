"""torch's functional collectives, which the compiler can trace, and what process groups tell without a collective."""

from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives
from torch import Tensor
from torch.distributed import distributed_c10d

from lightning_safety.compat.intercept import intercepted

_ops = torch.ops._c10d_functional  # only the operators keep their names from release to release


def all_reduce(tensor: Tensor, group: str) -> Tensor:
    return _ops.wait_tensor(_ops.all_reduce(tensor, "sum", group))


def all_gather(tensor: Tensor, group: str, size: int) -> Tensor:
    return _ops.wait_tensor(_ops.all_gather_into_tensor(tensor, size, group))


def reduce_scatter(tensor: Tensor, group: str, size: int) -> Tensor:
    return _ops.wait_tensor(_ops.reduce_scatter_tensor(tensor, "sum", size, group))


def all_to_all(tensor: Tensor, group: str, size: int) -> Tensor:
    shares = [tensor.shape[0] // size] * size
    return all_to_all_rows(tensor, shares, shares, group)


def all_to_all_rows(tensor: Tensor, sent: list[int], received: list[int], group: str) -> Tensor:
    return _ops.wait_tensor(_ops.all_to_all_single(tensor, received, sent, group))


def new_own_group(ranks: list[int], timeout: timedelta | None) -> dist.ProcessGroup:
    """Every rank calls this once, with the members of its own group alone. torch would have it make all the others too.

    torch's own way to do so names a group by how many its members are in, which a user's groups can make differ.
    """

    def name(name_in_turn: Callable[..., str], *_: Any, **__: Any) -> str:
        return f"{name_in_turn(ranks, use_hashed_name=False)}-{ranks[0]}"

    with intercepted(distributed_c10d, "_process_group_name", name):
        return dist.new_group(ranks, timeout, use_local_synchronization=True)


def is_alive(group: dist.ProcessGroup) -> bool:
    """Whether it has not been destroyed."""
    return group in distributed_c10d._world.pg_map


def collectives_begun() -> dict[str, int]:
    """How many collectives this rank has begun in each group. It neither waits nor touches the device."""
    counts = {}
    for group, members in distributed_c10d._world.pg_group_ranks.copy().items():
        if not isinstance(group, dist.ProcessGroup):  # torch's stand-in for the groups that this rank is not in
            continue
        with suppress(RuntimeError):  # a backend that keeps no count, or a group that is being destroyed
            # Disjoint groups that were made together may share a name.
            counts[f"{group.group_name}@{min(members)}"] = group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return counts


def default_collectives_begun() -> int:
    group: Any = distributed_c10d._get_default_group()
    return sum(group._get_backend(device)._get_sequence_number_for_group() for device in group._device_types)


def first_proposal(key: str, proposal: str) -> str:
    """The value that the earliest rank proposed for ``key``. It asks the job's store, and waits for no rank."""
    if not dist.is_initialized():
        return proposal
    return distributed_c10d._get_default_store().compare_set(key, "", proposal).decode()
