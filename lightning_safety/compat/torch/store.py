"""The job's store, through which ranks hear of each other without a collective."""

import torch.distributed as dist
from torch.distributed import distributed_c10d


def job_store(prefix: str) -> dist.Store:
    return dist.PrefixStore(prefix, distributed_c10d._get_default_store())


def store_host(store: dist.Store) -> str | None:
    """The name or address at which this rank reached the store, unless that is a file."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, dist.TCPStore) else None
