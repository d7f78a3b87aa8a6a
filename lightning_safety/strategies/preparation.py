"""Getting a LightningModule ready: sharded once, however many runs it goes through, and in the right mode."""

from collections.abc import Sequence
from dataclasses import dataclass

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torchmetrics import Metric

from lightning_safety.compat.transformers.models import find_models, is_model
from lightning_safety.distributed.mesh import Mesh
from lightning_safety.parallel.copies import allow_copies, snapshot
from lightning_safety.parallel.loss.token_mean import LabelCounter
from lightning_safety.parallel.options import Options
from lightning_safety.parallel.parallelize import parallelize
from lightning_safety.parallel.plan import traits
from lightning_safety.parallel.plan.module import replicated_parameters
from lightning_safety.parallel.runtime.handover import handed_over
from lightning_safety.parallel.runtime.session import Session
from lightning_safety.preflight.verify import verify

_KEY = "_fsdp2_safe"


@dataclass(frozen=True)
class Prepared:
    session: Session
    labels: LabelCounter
    proofs: list[str]


def earlier_preparation(module: LightningModule, mesh: Mesh, options: Options) -> Prepared | None:
    """What an earlier ``fit``, ``validate``, ``test`` or ``predict`` made of the module, if there was one."""
    prepared: Prepared | None = vars(module).get(_KEY)
    if prepared is None:
        return None
    if (prepared.session.options, prepared.session.mesh.topology) != (options, mesh.topology):
        raise ValueError(
            "This module is already sharded, with other options or another precision. Use the same ones, or build a "
            "new module and load a checkpoint into it."
        )
    whole = replicated_parameters(module)
    if new := [name for name, p in module.named_parameters() if not isinstance(p, DTensor) and p not in whole]:
        raise ValueError(
            f"{new[0]} was made after the module had been sharded. Lightning calls configure_model before every run: "
            "have it return at once if the model exists."
        )
    return prepared


def prepare(module: LightningModule, mesh: Mesh, options: Options, prove: bool) -> Prepared:
    is_split, classes = mesh.topology.model_parallel_size > 1, {type(part).__name__ for part in module.modules()}
    for step in ("training_step", "validation_step", "test_step", "predict_step"):
        if is_split and is_param_in_hook_signature(getattr(module, step), "dataloader_iter", True):
            raise ValueError(
                f"{step} takes dataloader_iter, so we cannot make sure that the ranks of a model-parallel group get "
                "the same batch. Have it take the batch."
            )
    if options.tensor_parallel_size > 1 and traits.PREFIX_ENCODER in classes:
        raise ValueError(
            "Prefix tuning makes keys and values for all heads, which tensor parallelism splits. Use LoRA or prompt "
            "tuning, or train without tensor_parallel_size."
        )
    for metric in module.modules():
        if isinstance(metric, Metric):  # its states are neither parameters nor buffers
            metric.to(mesh.device)
    proofs = verify(module, mesh, options) if prove and options.needs_proof else []
    before = snapshot(module)
    with handed_over(module):
        session = parallelize(module, mesh, options)
    prepared = vars(module)[_KEY] = Prepared(session, LabelCounter(module), proofs)
    allow_copies(before, session)
    return prepared


def trained_parameters(module: nn.Module, optimizers: Sequence[Optimizer]) -> set[nn.Parameter]:
    """What the optimizers hold, provided that the module computes with it."""
    held = {p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}
    if strangers := held - set(module.parameters()):
        raise ValueError(
            f"The optimizer holds {len(strangers)} tensors that are not parameters of the sharded module, so they "
            "would not be trained. Sharding replaces the parameters: collect them inside configure_optimizers, not "
            "before, and make whatever is trained a part of the module."
        )
    return held


def set_train_mode(module: nn.Module, trained: set[nn.Parameter]) -> list[str]:
    """Put the models that are trained into train mode; transformers loads them in eval mode. Frozen ones stay."""

    def is_trained(model: nn.Module) -> bool:
        return any(parameter.requires_grad and parameter in trained for parameter in model.parameters())

    in_eval_mode = [model for model in find_models(module) if not model.training and is_trained(model)]
    for model in in_eval_mode:
        model.train()
        for part in model.modules():
            if is_model(part) and not is_trained(part):
                part.eval()
    return [f"{type(model).__name__} came in eval mode, and was put into train mode" for model in in_eval_mode]
