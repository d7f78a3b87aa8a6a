"""The Trainer's arguments and plugins that this strategy does not simply pass on: each is honoured or refused."""

from typing import Any

import torch.distributed as dist
from lightning.pytorch import Trainer, callbacks, plugins
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.utilities import rank_zero_warn
from torch import nn

from lightning_safety.compat.lightning.namespaces import either, follow, matching
from lightning_safety.compat.lightning.stock import callbacks_of
from lightning_safety.compat.lightning.trainer import given_checkpoint_io, is_batch_norm
from lightning_safety.strategies.precision import ShardedPrecision

# All that these do follows from their ``precision`` and their ``scaler``.
_PLAIN_PRECISIONS = (
    plugins.MixedPrecision,
    plugins.HalfPrecision,
    plugins.DoublePrecision,
    plugins.FSDPPrecision,
    plugins.DeepSpeedPrecision,
    plugins.Precision,
)


def sharded_precision(chosen: plugins.Precision) -> ShardedPrecision:
    """Our plugin, with the chosen one's precision, scaler and own ``convert_input``."""
    plain = (matching(chosen, kind) for kind in _PLAIN_PRECISIONS)
    is_ours = isinstance(chosen, ShardedPrecision)
    changed = _overridden(chosen, type(chosen) if is_ours else next(kind for kind in plain if isinstance(chosen, kind)))
    if lost := [name for name in changed if name != "convert_input"]:
        raise ValueError(
            f"The precision plugin {type(chosen).__name__} has its own {', '.join(lost)}, which fsdp2_safe would never "
            "call: it casts, scales and clips the sharded weights itself. Use precision='bf16-mixed' or the like, or "
            "MixedPrecision with your own scaler, and move other code into the module's hooks or a callback."
        )
    sharded = follow(ShardedPrecision(chosen), chosen)
    if changed:
        sharded.convert_input = chosen.convert_input  # type: ignore[method-assign]
    return sharded


def asks_for_background_saves(trainer: Trainer) -> bool:
    """``AsyncCheckpointIO`` means ``async_checkpoint=True``. A plugin with its own way to store is refused."""
    plugin, background = given_checkpoint_io(trainer), matching(trainer, plugins.AsyncCheckpointIO)
    is_async = isinstance(plugin, background) and not _overridden(plugin, background)
    plugin = plugin.checkpoint_io if is_async else plugin
    if plugin is not None and _overridden(plugin, matching(trainer, plugins.TorchCheckpointIO)):
        raise ValueError(
            f"The plugin {type(plugin).__name__} would never be called: fsdp2_safe has every rank write its own shards "
            "into a folder. Leave it out, and use async_checkpoint=True to save in the background, or a callback to "
            "copy finished checkpoints elsewhere."
        )
    return is_async


def check_callbacks(trainer: Trainer) -> None:
    """Refuse the one of Lightning's that would fail on the shards, and only at the end of an epoch."""
    for callback in callbacks_of(trainer, "ModelPruning"):
        if "setup" not in _overridden(callback, matching(callback, callbacks.ModelPruning)):
            raise ValueError(
                f"{type(callback).__name__} needs whole weights, and replaces the parameters that it prunes, but each "
                "rank has only shards. Prune the exported model, or multiply the parameters by your own masks in "
                "on_train_batch_end."
            )


def check_hardware(strategy: ParallelStrategy, num_nodes: int) -> None:
    """``devices`` and ``num_nodes`` against the ranks that a launcher has started. Call before they connect."""
    assert strategy.accelerator is not None
    devices, ranks = len(strategy.parallel_devices or ()), strategy.world_size
    asked = f"Trainer(devices={devices}, num_nodes={num_nodes})"
    launched = f"{asked} does not fit the job, whose world size is {ranks}. Start one process for each device"
    if strategy.local_rank >= devices:
        raise ValueError(f"{launched}, or raise devices to the number of processes on a node.")
    if ranks < devices * num_nodes:
        advice = f"{launched} (--nproc-per-node for torchrun, --ntasks-per-node for SLURM), or lower devices."
        if devices != strategy.accelerator.auto_device_count():
            raise ValueError(advice)
        rank_zero_warn(advice)  # it may have been devices="auto"
    if dist.is_initialized() and dist.get_world_size() != ranks:
        raise ValueError(
            f"{asked} makes a world size of {ranks}, but this process is already in a group of {dist.get_world_size()} "
            "ranks. Give every Trainer of a script the same devices, or run this one in a script of its own."
        )
    if strategy.root_device.type == "mps":
        raise ValueError("accelerator='mps' has no collectives, which FSDP needs. Use accelerator='cpu'.")


def sync_layers(module: nn.Module, plugin: plugins.LayerSync | None, is_sharded: bool, on_cpu_ranks: bool) -> None:
    """Honour ``sync_batchnorm=True`` or a ``LayerSync`` plugin."""
    if plugin is None:
        return
    unsynced = [part for part in module.modules() if is_batch_norm(part) and not isinstance(part, nn.SyncBatchNorm)]
    if isinstance(plugin, either(plugins.TorchSyncBatchNorm)) and any(part.training for part in unsynced):
        if is_sharded:
            raise ValueError(
                "sync_batchnorm=True replaces layers, but an earlier run has sharded this module without it. Give it "
                "to the first Trainer too."
            )
        if on_cpu_ranks:
            raise ValueError("sync_batchnorm=True needs GPUs, as torch's SyncBatchNorm does. Leave it out on CPUs.")
    if not is_sharded and plugin.apply(module) not in (module, None):
        raise ValueError(
            f"The plugin {type(plugin).__name__} returns a new module, but fsdp2_safe shards the one that the Trainer "
            "was given. Have apply() change that one in place."
        )


def _overridden(plugin: Any, stock: type) -> list[str]:
    """The public methods of a stock class that this one has replaced."""
    methods = [name for name in dir(stock) if not name.startswith("_") and callable(getattr(stock, name))]
    return [name for name in methods if name in vars(plugin) or getattr(type(plugin), name) != getattr(stock, name)]
