"""The strategy."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any, Literal

import torch
from lightning.fabric.plugins.collectives.torch_collective import default_pg_timeout
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.precision import Precision
from lightning.pytorch.strategies import StrategyRegistry
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from lightning.pytorch.utilities.types import STEP_OUTPUT
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_safety.compat.lightning.cli import cli_optimizer_follows
from lightning_safety.compat.lightning.trainer import avoid_inference_mode, training_loaders
from lightning_safety.compat.nemo import is_automodel, undo_peft_takeover
from lightning_safety.parallel.loss.fused import try_losses
from lightning_safety.parallel.options import Options
from lightning_safety.strategies.checkpointing import CheckpointingStrategy
from lightning_safety.strategies.precision import ShardedPrecision
from lightning_safety.strategies.preparation import (
    earlier_preparation,
    prepare,
    trained_parameters,
    wake_trained_models,
)
from lightning_safety.strategies.remedies import refuse_adafactor
from lightning_safety.strategies.steps import Steps
from lightning_safety.strategies.sync.checks import SyncChecks
from lightning_safety.strategies.sync.repeated_batches import RepeatedBatches
from lightning_safety.strategies.trainer_arguments import (
    asks_for_background_saves,
    check_callbacks,
    sharded_precision,
    sync_layers,
)


class FSDP2SafeStrategy(CheckpointingStrategy):
    """FSDP2 with tensor, sequence and context parallelism, for a LightningModule that stays as it is.

    The weight update is that of one plain process on the same global batch. A layout that cannot give it raises a
    ``ValueError`` on every rank, before the first step.

    Args:
        tensor_parallel_size: Ranks that split each block's heads and MLP.
        context_parallel_size: Ranks that split the sequence. The ranks that are left are data-parallel.
        replicate_size: Copies of the sharded model (HSDP), usually one per node.
        sequence_parallel: Between blocks, split the sequence over the tensor-parallel ranks too.
        activation_checkpointing: Recompute each block in backward. ``"selective"`` keeps the results of attention.
        cpu_offload: Keep weights, gradients and optimizer state on the host.
        reshard_after_forward: Free each block's gathered weights after forward, and gather them again in backward.
        loss_weighting: ``"token"`` weights each micro-batch by its labels; ``"batch"`` takes DDP's mean of means.
        fused_loss: Never build the full logits. ``outputs.logits`` is None when ``labels`` is passed.
        compile: ``torch.compile`` each block.
        wrap: The classes of the blocks to shard one by one, or their names. By default they are found.
        tensor_parallel_plan: Module patterns and their styles, such as ``"colwise"``, over the model's own plan.
        verify: Prove a split layout on a small twin of the model before the first step.
        async_checkpoint: Write checkpoints in the background.
        timeout: For every collective of every process group, in seconds or as a ``timedelta``.
        process_group_backend: By default NCCL on GPUs, and gloo on CPUs.
    """

    strategy_name = "fsdp2_safe"
    _sync_checks: SyncChecks | None = None

    def __init__(
        self,
        *,
        tensor_parallel_size: int = 1,
        context_parallel_size: int = 1,
        replicate_size: int = 1,
        sequence_parallel: bool = False,
        activation_checkpointing: bool | Literal["selective"] = False,
        cpu_offload: bool = False,
        reshard_after_forward: bool = True,
        loss_weighting: Literal["token", "batch"] = "token",
        fused_loss: bool = False,
        compile: bool = False,
        wrap: type[nn.Module] | str | Iterable[type[nn.Module] | str] | None = None,
        tensor_parallel_plan: Mapping[str, str] | None = None,
        verify: bool = True,
        async_checkpoint: bool = False,
        timeout: float | timedelta | None = default_pg_timeout,
        process_group_backend: str | None = None,
    ) -> None:
        for name, switch in {"verify": verify, "async_checkpoint": async_checkpoint}.items():
            if not isinstance(switch, bool):
                raise ValueError(f"{name} must be True or False, not {switch!r}.")
        if loss_weighting not in ("token", "batch"):
            raise ValueError(f"loss_weighting must be 'token' or 'batch', not {loss_weighting!r}.")
        options = Options(
            tensor_parallel_size=tensor_parallel_size,
            context_parallel_size=context_parallel_size,
            replicate_size=replicate_size,
            sequence_parallel=sequence_parallel,
            activation_checkpointing=activation_checkpointing,
            cpu_offload=cpu_offload,
            reshard_after_forward=reshard_after_forward,
            fused_loss=fused_loss,
            compile=compile,
            wrap=None if wrap is None else (wrap,) if isinstance(wrap, type | str) else tuple(wrap),
            tensor_parallel_plan=dict(tensor_parallel_plan or {}),
        )
        super().__init__(options, _as_timedelta(timeout), process_group_backend)
        self._loss_weighting, self._verify, self._async_checkpoint = loss_weighting, verify, async_checkpoint

    @property
    @override
    def precision_plugin(self) -> ShardedPrecision:
        return self._sharded_precision

    @precision_plugin.setter
    def precision_plugin(self, chosen: Precision | None) -> None:
        self._sharded_precision = sharded_precision(chosen or Precision())

    @override
    def setup_environment(self) -> None:
        trainer = self._module.trainer
        self._async_checkpoint |= asks_for_background_saves(trainer)
        if trainer.state.fn == TrainerFn.FITTING:
            check_callbacks(trainer)
        super().setup_environment()

    @override
    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        yield  # on the host, where Lightning would build the whole model on the device

    @override
    def model_to_device(self) -> None:
        """Nothing to do: each block goes to the device as it is sharded."""

    @override
    def setup(self, trainer: Trainer) -> None:
        module, options = trainer.lightning_module, replace(self._options, precision=self.precision_plugin.precision)
        trainer.accelerator.setup(trainer)
        avoid_inference_mode(trainer)
        if is_automodel(module):
            undo_peft_takeover(trainer)
            self._meet_automodel()

        lines = []
        prepared = earlier_preparation(module, self._mesh, options)
        trains_on_cpus = trainer.training and self.root_device.type == "cpu" and self.world_size > 1
        sync_layers(module, self.layer_sync, prepared is not None, trains_on_cpus)
        if prepared is None:
            with cli_optimizer_follows(module), self._weights_to_follow(module):
                prepared = prepare(module, self._mesh, options, self._verify)
            if options.fused_loss:
                try_losses(module, self._mesh)
            lines += prepared.session.summary + prepared.proofs
        self.announce_device(module)
        self._session = prepared.session
        self.precision_plugin.attach(module, prepared.session)
        by_token = self._loss_weighting == "token"
        self._steps = Steps(trainer, prepared.session, prepared.labels, self.precision_plugin.window, by_token)
        self._repeated_batches = RepeatedBatches(self._mesh)
        if self._mesh.hosts.group is not None:
            self._sync_checks = SyncChecks(trainer, self._mesh, self._wait_for_blocks)

        if trainer.state.fn == TrainerFn.FITTING:
            self.setup_optimizers(trainer)
            refuse_adafactor(self.optimizers)
            lines += wake_trained_models(module, trained_parameters(module, self.optimizers))
        for line in lines:
            rank_zero_info(f"fsdp2_safe  {line}")

    @override
    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        if self._steps.new_epoch():  # only now have the hooks at its start made their metrics
            self._count_metrics_once()
        trainer = self._module.trainer
        checksum = self._repeated_batches.checksum(batch) if trainer.training else None
        batch = self._steps.receive(batch, partial(super().batch_to_device, batch, device, dataloader_idx))
        if checksum is not None:
            self._repeated_batches.compare(checksum, training_loaders(trainer))
        return batch

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> STEP_OUTPUT:
        return self._steps.run(partial(super().training_step, *args, **kwargs))

    @override
    def validation_step(self, *args: Any, **kwargs: Any) -> STEP_OUTPUT:
        return self._steps.run(partial(super().validation_step, *args, **kwargs))

    @override
    def test_step(self, *args: Any, **kwargs: Any) -> STEP_OUTPUT:
        return self._steps.run(partial(super().test_step, *args, **kwargs))

    @override
    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._steps.run(partial(super().predict_step, *args, **kwargs))

    @override
    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        return super().backward(self._steps.weigh(closure_loss), optimizer, *args, **kwargs)

    def _meet_automodel(self) -> None:
        rank_zero_warn(
            "Under this strategy NeMo's AutoResume does not find the checkpoints, and loss_mask does not weight the "
            "loss. Use apply() or AutomodelStrategy from lightning_safety.integrations.nemo."
        )

    def _start_loop(self) -> None:
        self._steps.start_loop()

    on_validation_start = on_test_start = on_predict_start = _start_loop

    @override
    def on_train_start(self) -> None:
        self._start_loop()
        super().on_train_start()

    @override
    def teardown(self) -> None:
        """Leave the shards where they are, for the next run."""
        assert self.cluster_environment is not None
        assert self.accelerator is not None
        if self._sync_checks is not None:
            self._sync_checks.close()
        self._end_run()
        self.cluster_environment.teardown()
        self.accelerator.teardown()


def _as_timedelta(timeout: float | timedelta | None) -> timedelta:
    if timeout is None:
        return default_pg_timeout
    is_seconds = isinstance(timeout, int | float) and not isinstance(timeout, bool) and 0 < timeout < math.inf
    duration = timedelta(seconds=timeout) if is_seconds else timeout  # type: ignore[arg-type]
    if not isinstance(duration, timedelta) or duration <= timedelta(0):
        raise ValueError(f"timeout must be a positive number of seconds or a timedelta, not {timeout!r}.")
    return duration


StrategyRegistry.register(
    FSDP2SafeStrategy.strategy_name,
    FSDP2SafeStrategy,
    description="FSDP2 with tensor, sequence and context parallelism, exact or refused",
    override=True,
)
