"""From the loss to the optimizer step: weighting, loss scaling, clipping and skipping, the same on every rank."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from functools import cache
from typing import Any
from weakref import WeakSet

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins.precision import Precision
from lightning.pytorch.utilities import rank_zero_warn
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from typing_extensions import override

from lightning_safety.compat.lightning.trainer import before_optimizer_step
from lightning_safety.compat.torch.autograd import was_unscaled
from lightning_safety.compat.torch.sharding.gradients import one_mesh_per_group
from lightning_safety.compat.torch.whole_tensors.gathering import is_ours
from lightning_safety.compat.torch.whole_tensors.in_step import computing_with_shards
from lightning_safety.distributed.steady_state import Routine
from lightning_safety.measure.gradients import GradientNorms, gradient_norms
from lightning_safety.parallel.loss.weighting import Window, local_gradients, scale_gradients
from lightning_safety.parallel.optimizers.kinds import admit, family
from lightning_safety.parallel.own_tokens import own_tokens
from lightning_safety.parallel.runtime.session import Session
from lightning_safety.strategies import remedies

_admitted: WeakSet[Optimizer] = WeakSet()


class ShardedPrecision(Precision):
    """Takes the place of the plugin that Lightning chose. FSDP casts the weights, so this never does."""

    def __init__(self, chosen: Precision) -> None:
        self.precision = chosen.precision
        self.scaler: torch.amp.GradScaler | None = getattr(chosen, "scaler", None)
        self.saves_in_foreground = self._skipping = self._is_before_clipping = False
        self._unscaled: set[int] = set()
        self._before_clamping: Tensor | float = 0.0
        self._measured: GradientNorms | None = None  # by a monitor, if only our own code runs until the clipping

    def attach(self, session: Session) -> None:
        """Begin a run."""
        self._session, self.saves_in_foreground = session, False
        self._is_before_clipping, self._measured = False, None
        self.options = session.options  # for crash records
        self.window = Window(session.mesh)

    def admit(self, optimizers: Iterable[Optimizer]) -> list[str]:
        """Get the run's optimizers ready for shards, or warn of them, or refuse them. Returns start-up lines."""
        _admit_latecomers()
        return [line for optimizer in optimizers for line in _admit(optimizer)]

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
        self._unscaled.clear()
        self._is_before_clipping, self._measured = False, None  # a monitor may repeat the step
        loss = tensor if self.scaler is None else self.scaler.scale(tensor)
        with self._session.backward(loss, only_one=model.automatic_optimization) as loss:
            model.backward(loss, *args, **kwargs)

    @override
    def optimizer_step(self, optimizer: Any, model: LightningModule, closure: Callable[[], Any], **kwargs: Any) -> Any:  # type: ignore[override]
        def evaluate() -> Any:
            self.window.last_factor = None
            loss = closure()
            if isinstance(optimizer, LBFGS) and (factor := self.window.last_factor) is not None:
                loss = torch.where(factor > 0, loss * factor, 0)  # it searches along the loss that has these gradients
            self.unscale_gradients(optimizer)
            self._is_before_clipping = self._session.is_untouched
            with remedies.if_shards_fail(remedies.SHARDS):
                before_optimizer_step(self, model, optimizer)
            self._is_before_clipping, self._measured = False, None
            return loss

        self._skipping = False
        pending = [evaluate()]
        if self.scaler is not None:
            self._update_scale(self.scaler, self._norm(optimizer) + self._before_clamping)
        self._unscaled.discard(id(optimizer))
        self._before_clamping = 0.0
        if self._skipping:
            return pending[0]
        # The step can only be left out once the gradients are known, so the closure's first result is ready-made.
        with computing_with_shards(None), remedies.if_shards_fail(remedies.OPTIMIZER), ExitStack() as regrouped:
            for member in family(optimizer):
                if len(family(member)) == 1:
                    regrouped.enter_context(one_mesh_per_group(member))
            return optimizer.step(closure=lambda: pending.pop() if pending else evaluate(), **kwargs)

    def gradient_norms(self) -> GradientNorms:
        """Measured afresh each time: a hook can change gradients without leaving a trace."""
        parameters = {name: p for name, p in self._session.named_parameters().items() if p.requires_grad}
        norms = gradient_norms(parameters, self._session.mesh.device)
        self._measured = norms if self._is_before_clipping else None
        return norms

    def unscale_gradients(self, optimizer: Any) -> None:
        """Bring the gradients to their true size, once, in one pass."""
        optimizer = getattr(optimizer, "optimizer", optimizer)  # manual optimization hands over Lightning's wrapper
        self._session.rest()
        if id(optimizer) in self._unscaled:
            return
        self._unscaled.add(id(optimizer))
        factor = self.window.close()
        if self.scaler is not None and not was_unscaled(self.scaler, optimizer):
            loss_scale = self.scaler.scale(torch.ones((), device=self._session.mesh.device))
            scale_gradients(self.main_params(optimizer), factor / loss_scale)
        elif factor != 1:
            scale_gradients(self.main_params(optimizer), torch.tensor(factor))

    def skip_step(self) -> None:
        self._skipping = True

    def own_tokens(self, module: nn.Module, real: Tensor, seen: int) -> Tensor:
        return own_tokens(real, seen, self._session.state_of.get(module), self._session.mesh, self.options)

    def listen_for_news(self, has_news: Callable[[], bool]) -> None:
        self._session.mesh.steady.monitors_have_news = has_news

    def is_quiet(self) -> bool:
        steady = self._session.mesh.steady
        return steady.skips(Routine.MONITORS, steady.monitors_have_news())

    def save_in_foreground(self) -> None:
        self.saves_in_foreground = True

    @override
    def clip_grad_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        self.unscale_gradients(optimizer)
        norm = self._norm(optimizer, self._measured)
        scale_gradients(self.main_params(optimizer), (clip_val / (norm + 1e-6)).clamp(max=1))

    @override
    def clip_grad_by_value(self, optimizer: Optimizer, clip_val: float) -> None:
        self.unscale_gradients(optimizer)
        if self.scaler is not None:
            self._before_clamping = self._norm(optimizer)  # while an overflow still shows
        for gradient in local_gradients(self.main_params(optimizer)):
            gradient.clamp_(-clip_val, clip_val)

    @override
    def state_dict(self) -> dict[str, Any]:
        return {} if self.scaler is None else self.scaler.state_dict()

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.scaler is not None and state_dict:
            self.scaler.load_state_dict(state_dict)

    def _norm(self, optimizer: Optimizer, measured: GradientNorms | None = None) -> Tensor:
        """The norm of the gradients that this optimizer owns."""
        norms, owned = measured or self.gradient_norms(), set(self.main_params(optimizer))
        parameters = self._session.named_parameters()
        rows = [row for row, name in enumerate(norms.names) if parameters[name] in owned]
        return norms.total if len(rows) == len(norms.names) else norms.squares[rows].sum().sqrt()

    def _update_scale(self, scaler: torch.amp.GradScaler, norm: Tensor) -> None:
        """Show the scaler the global norm in place of this rank's shards, so that all ranks keep one scale."""
        stand_in = nn.Parameter(torch.zeros_like(norm))
        stand_in.grad = norm.clone()
        scaler.unscale_(torch.optim.SGD([stand_in]))
        scaler.update()
        self._skipping |= not norm.isfinite().item()


def _admit(optimizer: Optimizer) -> list[str]:
    verdict = admit(optimizer)
    _admitted.update(family(optimizer))
    for warning in verdict.warnings:
        rank_zero_warn(warning)
    return verdict.notes


@cache
def _admit_latecomers() -> None:
    """An optimizer that a callback brings, or that the module keeps to itself, is met at its first step."""

    def before_step(optimizer: Optimizer, *_: Any) -> None:
        if torch.compiler.is_compiling() or optimizer in _admitted:
            return
        if any(is_ours(weight) for group in optimizer.param_groups for weight in group["params"]):
            _admit(optimizer)

    register_optimizer_step_pre_hook(before_step)
