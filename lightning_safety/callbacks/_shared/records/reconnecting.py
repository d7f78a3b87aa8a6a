"""Connecting the ranks of another strategy, in a job that torchrun restarts.

torchrun's store outlives its workers. A restarted rank that is ahead of another would read that one's old address
there, and fail or hang.
"""

import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch.distributed as dist
from lightning.pytorch import Trainer

from lightning_safety.compat.intercept import intercepted
from lightning_safety.distributed.network import meet


def connect_afresh(trainer: Trainer) -> None:
    """Have the strategy make its process group in an unused part of the store. Call this just before it does."""
    may_restart = os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
    if not may_restart or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True" or dist.is_initialized():
        return
    once = ExitStack()

    def set_up(stock: Callable[[], None]) -> None:
        with once, intercepted(dist, "init_process_group", _with_a_fresh_store):
            stock()

    once.enter_context(intercepted(trainer.strategy, "setup_environment", set_up))


def _with_a_fresh_store(init_process_group: Callable[..., None], *args: Any, **options: Any) -> None:
    rank, size = options.get("rank", -1), options.get("world_size", -1)
    if rank >= 0 and size > 1 and len(args) <= 1 and not options.keys() & {"store", "init_method"}:
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        timeout = options.get("timeout") or dist.default_pg_timeout
        options["store"] = meet(address, port, rank, size, timeout, uses_gloo=False)
    init_process_group(*args, **options)
