"""From the loss to the optimizer step: weighting, loss scaling, clipping and skipping, the same on every rank."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins.precision import Precision
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_safety.compat.lightning_trainer import before_optimizer_step
from lightning_safety.compat.torch_autograd import edits, scale_all
from lightning_safety.compat.torch_optimizers import one_mesh_per_group
from lightning_safety.control.topology import Topology
from lightning_safety.measure.gradients import GradientNorms, gradient_norms, local
from lightning_safety.parallel.session import Session
from lightning_safety.parallel.weighting import Window
from lightning_safety.strategies import remedies


class ShardedPrecision(Precision):
    """Takes the place of the plugin that Lightning chose. FSDP casts the weights, so this never does."""

    topology: Topology

    def __init__(self, chosen: Precision) -> None:
        self.precision = chosen.precision
        self.scaler: torch.amp.GradScaler | None = getattr(chosen, "scaler", None)
        self._skipping = False
        self._settled: set[int] = set()
        self._measured: tuple[list[object], GradientNorms] | None = None

    def attach(self, module: nn.Module, session: Session) -> None:
        self._module, self._session = module, session
        self.options = session.options  # for crash records
        self.topology, self.window = session.mesh.topology, Window(session.mesh)

    @override
    def convert_input(self, data: Any) -> Any:
        options = self._session.options
        if options.master_dtype == torch.float32:
            return data
        return apply_to_collection(data, Tensor, lambda x: x.to(options.compute_dtype) if x.is_floating_point() else x)

    @override
    def forward_context(self) -> AbstractContextManager[Any]:
        return self._session.options.autocast(self._session.mesh.device)

    @override
    def backward(self, tensor: Tensor, model: LightningModule, optimizer: Any, *args: Any, **kwargs: Any) -> None:  # type: ignore[override]
        self._settled.clear()
        self._measured = None
        loss = tensor if self.scaler is None else self.scaler.scale(tensor)
        with self._session.backward(loss, only_one=model.automatic_optimization) as loss:
            model.backward(loss, *args, **kwargs)

    @override
    def optimizer_step(self, optimizer: Any, model: LightningModule, closure: Callable[[], Any], **kwargs: Any) -> Any:  # type: ignore[override]
        def evaluate() -> Any:
            loss = closure()
            self._settle(optimizer)
            with remedies.if_shards_fail(remedies.NORMS):
                before_optimizer_step(self, model, optimizer)
            return loss

        self._skipping = False
        pending = [evaluate()]
        if self.scaler is not None:
            self._update_scale(self.scaler, self._norm(optimizer))
        self._settled.discard(id(optimizer))
        self._measured = None
        if self._skipping:
            return pending[0]
        # The step can only be left out once the gradients are known, so the closure's first result is ready-made.
        with one_mesh_per_group(optimizer), remedies.if_shards_fail(remedies.OPTIMIZER):
            return optimizer.step(closure=lambda: pending.pop() if pending else evaluate(), **kwargs)

    def gradient_norms(self) -> GradientNorms:
        parameters = {name: p for name, p in self._module.named_parameters() if p.requires_grad}
        state: list[object] = [p.grad is not None and (id(p.grad), edits(p.grad)) for p in parameters.values()]
        if self._measured is None or self._measured[0] != state:  # a hook may have changed the gradients since
            self._measured = state, gradient_norms(parameters, self._session.mesh.device)
        return self._measured[1]

    def skip_step(self) -> None:
        self._skipping = True

    @override
    def clip_grad_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        self._settle(optimizer)
        _scale(optimizer, (clip_val / (self._norm(optimizer) + 1e-6)).clamp(max=1))

    @override
    def clip_grad_by_value(self, optimizer: Optimizer, clip_val: float) -> None:
        self._settle(optimizer)
        if self.scaler is not None:
            self._norm(optimizer)  # while an overflow still shows
        for gradient in _local_gradients(optimizer):
            gradient.clamp_(-clip_val, clip_val)

    @override
    def state_dict(self) -> dict[str, Any]:
        return {} if self.scaler is None else self.scaler.state_dict()

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.scaler is not None and state_dict:
            self.scaler.load_state_dict(state_dict)

    def _settle(self, optimizer: Any) -> None:
        """Bring the gradients to their true size, once, in one pass."""
        optimizer = getattr(optimizer, "optimizer", optimizer)  # manual optimization hands over Lightning's wrapper
        self._session.rest()
        if id(optimizer) in self._settled:
            return
        self._settled.add(id(optimizer))
        factor = self.window.close()
        if self.scaler is not None:
            loss_scale = self.scaler.scale(torch.ones((), device=self._session.mesh.device))
            factor = (1 if factor is None else factor) / loss_scale
        if factor is not None:
            _scale(optimizer, factor)
            self._measured = None

    def _norm(self, optimizer: Optimizer) -> Tensor:
        """The norm of the gradients that this optimizer owns."""
        norms, owned = self.gradient_norms(), set(self.main_params(optimizer))
        parameters = dict(self._module.named_parameters())
        rows = [row for row, name in enumerate(norms.names) if parameters[name] in owned]
        return norms.total if len(rows) == len(norms.names) else norms.squares[rows].sum().sqrt()

    def _update_scale(self, scaler: torch.amp.GradScaler, norm: Tensor) -> None:
        """Show the scaler the global norm in place of this rank's shards, so that all ranks keep one scale."""
        stand_in = nn.Parameter(torch.zeros_like(norm))
        stand_in.grad = norm.clone()
        scaler.unscale_(torch.optim.SGD([stand_in]))
        scaler.update()
        self._skipping |= not norm.isfinite().item()


def _local_gradients(optimizer: Optimizer) -> Iterator[Tensor]:
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    return (local(parameter.grad).detach() for parameter in parameters if parameter.grad is not None)


def _scale(optimizer: Optimizer, factor: Tensor) -> None:
    gradients = list(_local_gradients(optimizer))
    for device in {gradient.device for gradient in gradients}:  # two, with offload
        scale_all([gradient for gradient in gradients if gradient.device == device], factor)
