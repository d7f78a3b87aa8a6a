"""A connection of one's own to the job's store. The default group's is locked while any thread waits for a key."""

import os
import socket
from datetime import timedelta

import torch.distributed as dist
from torch.distributed import distributed_c10d

Address = tuple[str, int]
_KNOCK_SECONDS = 3


def store_address() -> Address | None:
    """Where the default group's store listens, or before there is a group, torchrun's."""
    if not dist.is_initialized():
        has_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        return (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])) if has_store else None
    store = distributed_c10d._get_default_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return (store.host, store.port) if isinstance(store, dist.TCPStore) else None


def knock(address: Address) -> None:
    """Raise ``OSError`` unless the store listens. torch would keep trying, and print a page about each failure."""
    socket.create_connection(address, _KNOCK_SECONDS).close()


def connect(address: Address) -> dist.Store:
    """It does not count as one of the ranks that the store waits for."""
    knock(address)
    return dist.PrefixStore("lightning_safety", dist.TCPStore(*address, timeout=timedelta(minutes=1)))
