"""The strategy."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any, Literal, TypeVar

import torch
from lightning.fabric.plugins.collectives.torch_collective import default_pg_timeout
from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins.precision import Precision
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from lightning.pytorch.utilities.types import STEP_OUTPUT
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_safety.checkpoint.contents import WEIGHTS
from lightning_safety.checkpoint.hf.pretrained import streaming
from lightning_safety.checkpoint.hf.sharded.methods import adapt_methods
from lightning_safety.checkpoint.load import set_weights
from lightning_safety.checkpoint.optimizer import optimizer_state
from lightning_safety.compat.lightning.checkpoints import route_through
from lightning_safety.compat.lightning.cli import cli_optimizer_follows
from lightning_safety.compat.lightning.trainer import LaunchingStrategy, avoid_inference_mode, connect, register
from lightning_safety.compat.nemo import is_automodel, undo_peft_takeover
from lightning_safety.compat.torch import flight_recorder
from lightning_safety.distributed.mesh import build_mesh
from lightning_safety.distributed.network import meet
from lightning_safety.distributed.rendezvous import rendezvous_of
from lightning_safety.parallel.loss.fused import try_losses
from lightning_safety.parallel.loss.missing_logits import explain_missing_logits
from lightning_safety.parallel.options import Options
from lightning_safety.strategies import preparation, remedies, trainer_arguments
from lightning_safety.strategies.checkpointing import Checkpoints, PathLike, with_ties_once
from lightning_safety.strategies.collectives import Collectives, as_timedelta, choose_backend
from lightning_safety.strategies.precision import ShardedPrecision
from lightning_safety.strategies.steps import Steps
from lightning_safety.strategies.stock.callbacks import StockCallbacks, drop_outdated_averages
from lightning_safety.strategies.sync.checks import SyncChecks
from lightning_safety.strategies.sync.epochs import EvenEpochs
from lightning_safety.strategies.sync.evaluation import EachRowOnce

T = TypeVar("T")


class FSDP2SafeStrategy(LaunchingStrategy):
    """FSDP2 with tensor, sequence and context parallelism, for a LightningModule that stays as it is.

    The weight update is that of one plain process on the same global batch. A layout that cannot give it raises a
    ``ValueError`` on every rank, before the first step. One that ``verify`` cannot try trains after a warning.

    Args:
        tensor_parallel_size: Ranks that split each block's heads and MLP.
        context_parallel_size: Ranks that split the sequence. The ranks that are left are data-parallel.
        expert_parallel_size: Ranks that share out the experts. They are among the data- and context-parallel ones.
        replicate_size: Copies of the sharded model (HSDP), usually one per node.
        sequence_parallel: Between blocks, split the sequence over the tensor-parallel ranks too.
        activation_checkpointing: Recompute each block in backward. ``"selective"`` keeps the results of attention.
            ``"offload"`` keeps the blocks' inputs in host memory, and runs the MLP in tiles.
        cpu_offload: Keep weights, gradients and optimizer state on the host.
        reshard_after_forward: Free each block's gathered weights after forward, and gather them again in backward.
        loss_weighting: ``"token"`` weights each micro-batch by its labels; ``"batch"`` takes DDP's mean of means.
        fused_loss: Never build the full logits. ``outputs.logits`` is None when ``labels`` is passed.
        compile: ``torch.compile`` each block.
        padding_free: Drop the padding inside the model. Outputs keep their shape, with zeros at the padding.
        float8: Multiply in float8 in the blocks' linear layers, which is not exact. True, or a recipe of torchao.
        wrap: The classes of the blocks to shard one by one, or their names. By default they are found.
        tensor_parallel_plan: Module patterns and their styles, such as ``"colwise"``, over the model's own plan.
        verify: Prove a split layout on a small twin of the model before the first step.
        async_checkpoint: Write checkpoints in the background.
        exclude_frozen_parameters: Leave a frozen base out of checkpoints, where its own files still hold it.
        timeout: For every collective of every process group, in seconds or as a ``timedelta``.
        process_group_backend: By default NCCL on GPUs, and gloo on CPUs and for offloaded tensors.
    """

    strategy_name = "fsdp2_safe"
    _checkpoints_class = Checkpoints

    def __init__(
        self,
        *,
        tensor_parallel_size: int = 1,
        context_parallel_size: int = 1,
        expert_parallel_size: int = 1,
        replicate_size: int = 1,
        sequence_parallel: bool = False,
        activation_checkpointing: bool | Literal["selective", "offload"] = False,
        cpu_offload: bool = False,
        reshard_after_forward: bool = True,
        loss_weighting: Literal["token", "batch"] = "token",
        fused_loss: bool = False,
        compile: bool = False,
        padding_free: bool = False,
        float8: bool | str = False,
        wrap: type[nn.Module] | str | Iterable[type[nn.Module] | str] | None = None,
        tensor_parallel_plan: Mapping[str, str] | None = None,
        verify: bool = True,
        async_checkpoint: bool = False,
        exclude_frozen_parameters: bool = True,
        timeout: float | timedelta | None = default_pg_timeout,
        process_group_backend: str | None = None,
    ) -> None:
        saving = {"async_checkpoint": async_checkpoint, "exclude_frozen_parameters": exclude_frozen_parameters}
        for name, switch in {"verify": verify, **saving}.items():
            if not isinstance(switch, bool):
                raise ValueError(f"{name} must be True or False, not {switch!r}.")
        if loss_weighting not in ("token", "batch"):
            raise ValueError(f"loss_weighting must be 'token' or 'batch', not {loss_weighting!r}.")
        super().__init__()
        self._options = Options(
            tensor_parallel_size=tensor_parallel_size,
            context_parallel_size=context_parallel_size,
            expert_parallel_size=expert_parallel_size,
            replicate_size=replicate_size,
            sequence_parallel=sequence_parallel,
            activation_checkpointing=activation_checkpointing,
            cpu_offload=cpu_offload,
            reshard_after_forward=reshard_after_forward,
            fused_loss=fused_loss,
            compile=compile,
            padding_free=padding_free,
            float8=float8,
            wrap=None if wrap is None else (wrap,) if isinstance(wrap, type | str) else tuple(wrap),
            tensor_parallel_plan=dict(tensor_parallel_plan or {}),
        )
        self._loss_weighting, self._verify = loss_weighting, verify
        self._timeout, self._backend = as_timedelta(timeout), process_group_backend
        self._collectives = Collectives(tensor_parallel_size * context_parallel_size)
        self._checkpoints = self._checkpoints_class(async_checkpoint, exclude_frozen_parameters)
        self._until_teardown = ExitStack()
        self._stock_callbacks = StockCallbacks()

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    # Setting up, in the order of Lightning's calls

    @property
    @override
    def precision_plugin(self) -> ShardedPrecision:
        return self._sharded_precision

    @precision_plugin.setter
    def precision_plugin(self, chosen: Precision | None) -> None:
        self._sharded_precision = trainer_arguments.sharded_precision(chosen or Precision())

    @override
    def tensor_init_context(self, empty_init: bool | None = None) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()  # on the host, where Lightning would build the whole model on the device

    @override
    def setup_environment(self) -> None:
        assert self.cluster_environment is not None
        trainer = self._module.trainer
        self._stock_callbacks.start_run(trainer)
        self._checkpoints.in_background |= trainer_arguments.asks_for_background_saves(trainer)
        if trainer.state.fn == TrainerFn.FITTING:
            trainer_arguments.check_callbacks(trainer)
        self.set_world_ranks()
        trainer_arguments.check_hardware(self, self.num_nodes)
        super().setup_environment()
        reset_seed()
        topology = self._options.topology(self.global_rank, self.world_size)
        backend = choose_backend(self._backend, self.root_device, self._options.cpu_offload)
        if not torch.distributed.is_initialized():
            flight_recorder.turn_on()
            main = self.cluster_environment.main_address, self.cluster_environment.main_port
            store = meet(*main, self.global_rank, self.world_size, self._timeout, uses_gloo="gloo" in backend)
            connect(self.cluster_environment, backend, self._timeout, store)
        self._mesh = build_mesh(topology, self.root_device, self._timeout)
        self._checkpoints.start_run(trainer, topology, self._timeout)

    @override
    def model_sharded_context(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return streaming()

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
        prepared = preparation.earlier_preparation(module, self._mesh, options)
        trains_on_cpus = trainer.training and self.root_device.type == "cpu" and self.world_size > 1
        trainer_arguments.sync_layers(module, self.layer_sync, prepared is not None, trains_on_cpus)
        if prepared is None:
            shard_device = torch.device("cpu") if options.cpu_offload else self.root_device
            with cli_optimizer_follows(module), self._checkpoints.pretrained_weights_follow(shard_device):
                prepared = preparation.prepare(module, self._mesh, options, self._verify)
            adapt_methods(module, prepared.session, self._timeout)
            if options.fused_loss:
                try_losses(module, self._mesh)
            lines += prepared.session.summary + prepared.proofs
        self.announce_device(module)
        session = self._collectives.session = prepared.session
        self.precision_plugin.attach(session)
        self._stock_callbacks.after_sharding(session)
        checks = None
        if self.world_size > 1:
            checks = SyncChecks(trainer, self._mesh, session.wait_for_blocks)
            self._until_teardown.callback(checks.close)
        all_come = rendezvous_of(self._mesh, self._timeout).all_come
        self._until_teardown.enter_context(self._mesh.steady.during_run(all_come, session.join_forward))
        by_token = self._loss_weighting == "token"
        self._steps = Steps(trainer, session, prepared.labels, self.precision_plugin.window, by_token, checks)
        if self._mesh.topology.data_size > 1:
            EvenEpochs(trainer, self._mesh, self._until_teardown)
            EachRowOnce(trainer, self._mesh, self._steps.idle, self._collectives, self._until_teardown)

        if trainer.state.fn == TrainerFn.FITTING:
            self.setup_optimizers(trainer)
            lines += self.precision_plugin.admit(self.optimizers)
            lines += preparation.set_train_mode(module, preparation.trained_parameters(module, self.optimizers))
        for line in lines:
            rank_zero_info(f"fsdp2_safe  {line}")

    def _meet_automodel(self) -> None:
        rank_zero_warn(
            "Under this strategy NeMo's AutoResume does not find the checkpoints, and loss_mask does not weight the "
            "loss. Use apply() or AutomodelStrategy from lightning_safety.integrations.nemo."
        )

    @property
    @override
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        topology = self._options.topology(self.global_rank, self.world_size)
        return {"num_replicas": topology.data_size, "rank": topology.data_rank}

    # The loops and their steps

    def _start_loop(self) -> None:
        self._steps.start_loop()

    on_validation_start = on_test_start = on_predict_start = _start_loop

    @override
    def on_train_start(self) -> None:
        self._start_loop()
        self._checkpoints.start_training(self._until_teardown)
        self._stock_callbacks.start_training()

    @override
    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        if self._steps.new_epoch():  # only now have the hooks at its start made their metrics
            self._collectives.count_metrics_once(self._module)
        return self._steps.receive(batch, partial(super().batch_to_device, batch, device, dataloader_idx))

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._checkpoints.raise_failed_save()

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
        loss = self._steps.weigh(closure_loss)
        with remedies.if_shards_fail(remedies.SHARDS):  # in the hooks before and after
            return super().backward(loss, optimizer, *args, **kwargs)

    @override
    def on_train_end(self) -> None:
        self._checkpoints.end_training()
        self._steps.end_training()

    @override
    def on_exception(self, exception: BaseException) -> None:
        explain_missing_logits(exception, self._options)  # to a hook that was handed the step's outputs

    @override
    def teardown(self) -> None:
        """Leave the shards where they are, for the next run."""
        assert self.cluster_environment is not None
        assert self.accelerator is not None
        self._until_teardown.close()
        self._stock_callbacks.end_run()
        self._checkpoints.end_run()
        self.cluster_environment.teardown()
        self.accelerator.teardown()

    # Collectives

    @override
    def barrier(self, name: str | None = None) -> None:
        self._collectives.barrier(self.root_device)

    @override
    def broadcast(self, obj: T, src: int = 0) -> T:
        return self._collectives.broadcast(obj, src)

    @override
    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        return self._collectives.reduce(tensor, group, reduce_op) if isinstance(tensor, Tensor) else tensor

    @override
    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        votes = torch.tensor(int(decision), device=self.root_device)
        return bool(self.reduce(votes, reduce_op="min" if all else "max"))

    @override
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        return self._collectives.all_gather(
            partial(super().all_gather, group=group, sync_grads=sync_grads), tensor, group
        )

    # Checkpoints

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        drop_outdated_averages(self._module.trainer)  # they are about to take the place of this
        return with_ties_once(self._module)

    @override
    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return optimizer_state(getattr(optimizer, "optimizer", optimizer), self._module)

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: PathLike, storage_options: Any = None) -> None:
        if storage_options is not None:
            raise TypeError("fsdp2_safe takes no storage_options. Leave them out.")
        self._checkpoints.save(checkpoint, filepath, self.precision_plugin.saves_in_foreground)

    @override
    def remove_checkpoint(self, filepath: PathLike) -> None:
        self._checkpoints.remove(filepath)

    @property
    @override
    def restore_checkpoint_after_setup(self) -> bool:
        return True

    @override
    def load_checkpoint(self, checkpoint_path: PathLike, weights_only: bool | None = None) -> dict[str, Any]:
        return self._checkpoints.load(checkpoint_path)

    @override
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        set_weights(self._module, checkpoint[WEIGHTS], strict)

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        self._checkpoints.resume(checkpoint, self.optimizers)


route_through(lambda strategy: strategy._checkpoints if isinstance(strategy, FSDP2SafeStrategy) else None)
register(
    FSDP2SafeStrategy,
    FSDP2SafeStrategy.strategy_name,
    description="FSDP2 with tensor, sequence and context parallelism, exact or refused",
)
