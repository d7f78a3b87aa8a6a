"""The optimizer that ``LightningCLI`` builds from its ``optimizer:`` section, before any strategy has run."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import LightningModule


@contextmanager
def cli_optimizer_follows(module: LightningModule) -> Iterator[None]:
    """Goes around the sharding, and gives that optimizer the new parameters in place of the old.

    Meanwhile it holds their names, so that each block's full weights are still freed as soon as it is sharded.
    """
    configure = getattr(module.configure_optimizers, "__func__", None)  # a partial, which the CLI binds to the module
    optimizer = getattr(configure, "keywords", {}).get("optimizer")
    if optimizer is None or optimizer.state:  # a state made for whole weights does not fit shards
        yield
        return
    _swap(optimizer, {parameter: name for name, parameter in module.named_parameters()})
    try:
        yield
    finally:
        _swap(optimizer, dict(module.named_parameters()))


def _swap(optimizer: Any, replacements: dict[Any, Any]) -> None:
    for group in optimizer.param_groups:
        group["params"][:] = [replacements.get(held, held) for held in group["params"]]
