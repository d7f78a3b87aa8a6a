"""Ways to hear of other ranks without a collective: the job's store, and sockets that close when a process ends."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d


def job_store(prefix: str) -> dist.Store:
    return dist.PrefixStore(prefix, distributed_c10d._get_default_store())


class Connections:
    """A socket to every rank. Making them is a collective call.

    They form a gloo group that torch does not list, so that asking adds nothing to a rank's count of collectives.
    """

    def __init__(self, store: dist.Store, timeout: timedelta) -> None:
        self._gloo = dist.ProcessGroupGloo(store, dist.get_rank(), dist.get_world_size(), timeout)

    def has_ended(self, rank: int) -> bool:
        """It does not wait: gloo refuses at once to begin a receive on a closed socket."""
        try:
            self._gloo.recv([torch.empty(1, device="cpu")], rank, 0)  # type: ignore[attr-defined]
        except RuntimeError:
            return True
        return False
