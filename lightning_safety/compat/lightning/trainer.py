"""What a strategy needs of Lightning beyond its public hooks."""

import atexit
from datetime import timedelta
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.utilities import distributed
from lightning.fabric.utilities.device_dtype_mixin import _update_properties
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.plugins import LayerSync, Precision
from lightning.pytorch.plugins.environments import ClusterEnvironment
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher
from lightning.pytorch.utilities import rank_zero_only
from torch.nn.modules.batchnorm import _BatchNorm

from lightning_safety.compat.lightning.namespaces import follow, in_both, matching

default_backend = distributed._get_default_process_group_backend_for_device


class LaunchingStrategy(ParallelStrategy):
    """A parallel strategy that starts its own ranks, as ``ddp`` does, unless torchrun or SLURM has."""

    is_distributed = True  # has Lightning add its distributed sampler
    num_nodes = 1

    @property
    def accelerator(self) -> Accelerator | None:
        return self._accelerator

    @accelerator.setter
    def accelerator(self, accelerator: Accelerator) -> None:
        """The first thing that a Trainer gives its strategy, and so what tells which package the Trainer is from."""
        follow(self, accelerator)._accelerator = accelerator

    @property
    def root_device(self) -> torch.device:
        assert self.parallel_devices is not None
        return self.parallel_devices[self.local_rank]

    def set_world_ranks(self) -> None:
        if self.cluster_environment is not None:
            devices = len(self.parallel_devices or ())
            self.cluster_environment.set_global_rank(self.node_rank * devices + self.local_rank)
            self.cluster_environment.set_world_size(self.num_nodes * devices)
        rank_zero_only.rank = self.global_rank  # type: ignore[attr-defined]

    def _configure_launcher(self) -> None:
        assert self.cluster_environment is not None
        devices = len(self.parallel_devices or ())
        if not self.cluster_environment.creates_processes_externally and devices * self.num_nodes > 1:
            self._launcher = _SubprocessScriptLauncher(self.cluster_environment, devices, self.num_nodes)

    @property
    def layer_sync(self) -> LayerSync | None:
        """The plugin that was given, or that ``Trainer(sync_batchnorm=True)`` stands for."""
        return self._layer_sync

    def announce_device(self, module: LightningModule) -> None:
        """Set ``module.device``, as ``module.to`` would, but leave offloaded shards on the host."""
        matching(module, _update_properties)(module, device=self.root_device)


def register(kind: type[LaunchingStrategy], name: str, description: str) -> None:
    """Have the Trainers of both packages take the strategy, by its name or as an instance."""

    def add(parallel: type[ParallelStrategy]) -> None:
        parallel.register(kind)
        registry = import_module(parallel.__module__.removesuffix(".parallel")).StrategyRegistry
        registry.register(name, kind, description=description, override=True)

    in_both(ParallelStrategy, add)


def connect(environment: ClusterEnvironment, backend: str, timeout: timedelta, store: dist.Store) -> None:
    """Make the default process group."""
    if ":nccl" in backend:  # Lightning does this for the plain name "nccl" alone
        atexit.register(distributed._destroy_dist_connection)
    distributed._init_dist_connection(environment, backend, timeout=timeout, store=store)


def all_reduce(tensor: torch.Tensor, group: Any, op: Any) -> torch.Tensor:
    """In place. Lightning sums for a mean only where the backend is "gloo" alone, and older gloo has no mean."""
    if dist.is_initialized() and tensor.is_cpu and isinstance(op, str) and op.lower() in ("mean", "avg"):
        return tensor.copy_(all_reduce(tensor, group, "sum") / dist.get_world_size(group))
    return distributed._sync_ddp_if_available(tensor, group, op)


def before_optimizer_step(plugin: Precision, module: LightningModule, optimizer: Any) -> None:
    """Run the ``on_before_optimizer_step`` hooks, and then the module's gradient clipping."""
    plugin._after_closure(module, optimizer)


def given_checkpoint_io(trainer: Trainer) -> Any:
    """The one among the Trainer's plugins. The strategy's own attribute is also written to by NeMo's callbacks."""
    return trainer._accelerator_connector.checkpoint_io


def is_batch_norm(module: object) -> bool:
    return isinstance(module, _BatchNorm)


def training_loaders(trainer: Trainer) -> list[Any]:
    loaders = trainer.fit_loop._combined_loader
    return [] if loaders is None else loaders.flattened


def avoid_inference_mode(trainer: Trainer) -> None:
    """Evaluate under ``no_grad``: weights that FSDP gathers in inference mode can never be trained again."""
    for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
        loop.inference_mode = False


def out_of_batches(trainer: Trainer) -> bool:
    """Whether the running loop has handed out its last batch."""
    loop: Any = trainer._active_loop
    return loop._data_fetcher is not None and loop._data_fetcher.done
