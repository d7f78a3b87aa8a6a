"""What torch.distributed can tell without a collective call."""

from contextlib import suppress

import torch.distributed as dist
from torch.distributed import distributed_c10d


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


def first_proposal(key: str, proposal: str) -> str:
    """The value that the earliest rank proposed for ``key``. It asks the job's store, and waits for no rank."""
    if not dist.is_initialized():
        return proposal
    return distributed_c10d._get_default_store().compare_set(key, "", proposal).decode()
