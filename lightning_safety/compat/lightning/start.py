"""The start of a run, before any hook of a callback."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.connectors.callback_connector import _CallbackConnector

from lightning_safety.compat.lightning.namespaces import in_both


def before_connecting(notify: Callable[[Trainer], None]) -> None:
    """In every run, tell ``notify`` once the callbacks are final, just before the strategy connects the ranks."""

    def extend(connector: Any) -> None:
        attach = connector._attach_model_logging_functions

        @wraps(attach)
        def attach_and_notify(self: Any) -> None:
            attach(self)
            notify(self.trainer)

        connector._attach_model_logging_functions = attach_and_notify

    in_both(_CallbackConnector, extend)


def find_rank(trainer: Trainer) -> tuple[str, int] | None:
    """Make ``trainer.global_rank`` right ahead of the strategy, and return the address at which the ranks will meet."""
    strategy: Any = trainer.strategy
    if not hasattr(strategy, "set_world_ranks") or strategy.cluster_environment is None:
        return None
    strategy.set_world_ranks()
    environment = strategy.cluster_environment
    try:
        return (environment.main_address, environment.main_port) if trainer.world_size > 1 else None
    except NotImplementedError:  # XLA's ranks meet at no address
        return None


def count_nodes(trainer: Trainer) -> int:
    """Our strategy also runs a job whose launcher has started more nodes than the Trainer was told of."""
    return max(trainer.num_nodes, trainer.world_size // trainer.num_devices)


def has_device(trainer: Trainer) -> bool:
    """False for a rank too many on its node."""
    try:
        return trainer.strategy.root_device is not None
    except IndexError:
        return False
