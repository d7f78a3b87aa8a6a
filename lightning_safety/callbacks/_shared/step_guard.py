"""Leaving out an optimizer step without a trace, under any strategy."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_safety.callbacks._shared.protocol import step_control
from lightning_safety.compat.intercept import intercepted
from lightning_safety.compat.torch.sharding.gradients import (
    can_skip_on,
    copy_all,
    flat_shard_counts,
    set_skip_flag,
    unscales_in_step,
)
from lightning_safety.measure.gradients import GradientNorms, gradient_norms


class _Skipped(Exception):
    """Carries the closure's result out of an optimizer's step, before the optimizer has touched anything."""


class StepGuard:
    """Measures the gradients of the step that is under way, and skips it on request.

    Our strategy does both itself. Under the others the optimizer's ``step`` is never run past its closure, which is the
    only skip that holds for every optimizer: given no gradients, some still count the step or decay the weights.
    torch's fused Adam can also be told on the device, under any strategy: see ``postpone``.
    """

    def __init__(self, trainer: Trainer, until_the_end: ExitStack) -> None:
        self._trainer = trainer
        self._until_the_end = until_the_end
        self._until_batch_end = until_the_end.enter_context(ExitStack())
        self._control = step_control(trainer)
        self._guarded: list[Optimizer] = []
        self._measured: Optimizer | None = None
        self._skipping: Optimizer | None = None
        self._postponed: Callable[[], None] | None = None
        self.is_searching = False  # the optimizer runs its closure again, as LBFGS does, and its step has begun
        self._names: dict[Tensor, str] = {}
        self._named: dict[tuple[int, ...], dict[str, Tensor]] = {}  # by the identities of an optimizer's parameters
        self._unclipped: dict[Optimizer, GradientNorms] = {}
        if not trainer.lightning_module.automatic_optimization:
            until_the_end.enter_context(intercepted(trainer.precision_plugin, "clip_gradients", self._clip))
        self._shard_counts = flat_shard_counts(trainer.model or trainer.lightning_module)
        self._norm_layers = [m for m in trainer.lightning_module.modules() if getattr(m, "track_running_stats", False)]
        self._good_statistics = [buffer.clone() for buffer in self._statistics()]

    @property
    def loss_scale(self) -> float | None:
        scaler = getattr(self._trainer.precision_plugin, "scaler", None)  # as in Lightning's ``MixedPrecision``
        return scaler.get_scale() if scaler is not None and scaler.is_enabled() else None

    def batch_begins(self) -> None:
        for optimizer in self._trainer.optimizers:
            if optimizer not in self._guarded:  # callbacks may bring new ones at any time
                self._guarded.append(optimizer)
                self._until_the_end.enter_context(intercepted(optimizer, "step", partial(self._step, optimizer)))

    def backward_begins(self) -> None:
        self._unclipped.clear()

    def batch_ended(self) -> None:
        self._skipping = None
        self._until_batch_end.close()

    def norms(self, optimizer: Optimizer) -> GradientNorms:
        """The unscaled norms before clipping. All ranks call this, in ``on_before_optimizer_step``."""
        self._measured = optimizer
        norms, unclipped = self._measure(optimizer, unscales_in_step(optimizer)), self._unclipped.pop(optimizer, None)
        if unclipped is None or unclipped.names != norms.names:
            return norms
        # A gradient that has gone bad since the clipping must still show.
        return GradientNorms(norms.names, torch.where(norms.total.isfinite(), unclipped.squares, norms.squares))

    def postpone(self, optimizer: Optimizer, norms: GradientNorms, judge: Callable[[GradientNorms], None]) -> bool:
        """Have a fused optimizer skip a non-finite step by itself, and call ``judge`` afterwards. False if it cannot.

        A host that waits for the norm first leaves the GPU idle for as long as it then takes to launch the step.
        """
        if self.loss_scale or optimizer not in self._guarded or not can_skip_on(norms.squares.device, optimizer):
            return False
        set_skip_flag(optimizer, ~norms.total.isfinite())
        receive = norms.send_to_host()
        self._skipping, self._postponed = None, lambda: judge(receive())
        return True

    @torch.no_grad()
    def keep(self) -> None:
        self._skipping = None
        copy_all(self._good_statistics, self._statistics())

    @torch.no_grad()
    def skip(self, hold_schedules: bool) -> None:
        if self._control is not None:
            self._control.skip_step()
        self._skipping = self._measured
        # BatchNorm has learnt from the batch in its forward already.
        copy_all(self._statistics(), self._good_statistics)
        if hold_schedules and self._trainer.lightning_module.automatic_optimization:
            held = [config.scheduler for config in self._trainer.lr_scheduler_configs if config.interval == "step"]
            hold = intercepted(self._trainer.lightning_module, "lr_scheduler_step", partial(_step_unless_in, held))
            self._until_batch_end.enter_context(hold)

    def _measure(self, optimizer: Optimizer, is_scaled: bool) -> GradientNorms:
        parameters = self._parameters(optimizer)
        if self._control is not None:
            return self._control.gradient_norms().of(parameters)
        norms = gradient_norms(parameters, self._trainer.strategy.root_device, self._shard_counts)
        if is_scaled and (scale := self.loss_scale):
            return GradientNorms(norms.names, norms.squares / scale / scale)
        return norms

    def _clip(self, clip: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        """Under manual optimization, clipping comes before ``on_before_optimizer_step``, and before unscaling."""
        own = getattr(optimizer, "optimizer", optimizer)  # out of Lightning's wrapper
        if own in self._guarded and own not in self._unclipped:
            if self._control is not None:
                self._control.unscale_gradients(own)
            self._unclipped[own] = self._measure(own, is_scaled=True)
        clip(optimizer, *args, **kwargs)

    def _statistics(self) -> list[Tensor]:
        return [buffer for layer in self._norm_layers for buffer in layer.buffers(recurse=False)]

    def _parameters(self, optimizer: Optimizer) -> dict[str, Tensor]:
        """The optimizer's parameters by name, in the module's order."""
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if (key := tuple(map(id, parameters))) not in self._named:
            self._named[key] = self._name(dict.fromkeys(parameters))
        return self._named[key]

    def _name(self, own: dict[Tensor, None]) -> dict[str, Tensor]:
        if not own.keys() <= self._names.keys():
            # Looked up now, after a backward: at other times FSDP may show stand-ins for the parameters.
            outside = {parameter: f"parameter_{index}" for index, parameter in enumerate(own)}
            self._named.clear()
            self._names = {parameter: name for name, parameter in self._trainer.lightning_module.named_parameters()}
            self._names |= {parameter: name for parameter, name in outside.items() if parameter not in self._names}
        return {name: parameter for parameter, name in self._names.items() if parameter in own}

    def _step(
        self, optimizer: Optimizer, step: Callable[..., Any], closure: Callable[[], Any] | None = None, **options: Any
    ) -> Any:
        def closure_or_skip() -> Any:
            assert closure is not None
            loss = closure()  # Lightning's runs forward, backward and ``on_before_optimizer_step``
            if self._skipping is optimizer:
                raise _Skipped(loss)
            self.is_searching = True
            return loss

        try:
            if closure is None:  # a loss scaler has run the closure already
                loss = None if self._skipping is optimizer else step(**options)
            else:
                loss = step(closure=closure_or_skip, **options)
        except _Skipped as skipped:
            loss = skipped.args[0]
        finally:
            self.is_searching = False
            judge, self._postponed = self._postponed, None
            if judge is not None:  # also after an error, or the flag would stay with the optimizer
                set_skip_flag(optimizer, None)
        if judge is not None:
            judge()
        self._skipping = None
        return loss


def _step_unless_in(held: list, step: Callable[..., None], scheduler: Any, *args: Any) -> None:
    if scheduler not in held:
        step(scheduler, *args)
