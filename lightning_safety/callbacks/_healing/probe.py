"""The loss that the present weights, or a snapshot's, give on batches that were kept."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_safety.callbacks._healing.snapshot import Changing, Weights
from lightning_safety.callbacks._healing.traces import left_out, saved_randomness, without_a_trace
from lightning_safety.callbacks._healing.trail import Batch, Trail, copied
from lightning_safety.compat.intercept import intercepted
from lightning_safety.compat.lightning.rerun import forward_only, free_gathered_weights
from lightning_safety.compat.torch.sharding.dtensor import local
from lightning_safety.distributed.host_group import HostGroup


class _LastBackward(Exception):
    """Ends a step of manual optimization when it has shown all its losses."""


class Probe:
    """Runs ``training_step`` without gradients. All ranks do so together, on equally many batches."""

    def __init__(self, trainer: Trainer, trail: Trail, changing: Changing, hosts: HostGroup) -> None:
        self._trainer, self._trail, self._changing, self._hosts = trainer, trail, changing, hosts
        self.failure: str | None = None  # why this module's step cannot be run in that way
        self.note_modes()

    def note_modes(self) -> None:
        """A probe may come during a validation, and needs the modes of training."""
        self._modes = {module: module.training for module in self._trainer.lightning_module.modules()}

    def losses(self, batches: Sequence[Batch], snapshots: Sequence[Weights] = ()) -> list[list[float]] | None:
        """The means over the ranks: a row for the present weights, and one for each snapshot. None after a failure."""
        if self.failure is not None:
            return None
        rows = []
        try:
            with self._hosts.fail_together(), self._nothing_changes():
                reset_randomness = saved_randomness(self._trainer)  # each row gets the same dropout
                for weights in (None, *snapshots):
                    if weights is not None:
                        weights.restore(self._trainer)
                    reset_randomness()
                    rows.append([self._loss(batch) for batch in batches])
        except Exception as error:
            self.failure = str(error)
            return None
        return self.means(np.array(rows)).tolist()

    def means(self, losses: np.ndarray) -> np.ndarray:
        """Over the ranks on which they are finite: a rank without labels says nothing about the weights."""
        is_finite = np.isfinite(losses)
        sums, counts = self._hosts.reduce(np.stack([np.where(is_finite, losses, 0), is_finite]), np.add)
        return np.where(counts > 0, sums / np.maximum(counts, 1), math.nan)

    @contextmanager
    def _nothing_changes(self) -> Iterator[None]:
        """The weights are put back even if no snapshot is tried, since a step may write to them."""
        trainer, module, present = self._trainer, self._trainer.lightning_module, Weights()
        with torch.inference_mode(False), torch.no_grad(), ExitStack() as undo:
            free_gathered_weights(trainer)
            present.take(self._changing)
            for part, mode in self._modes.items():
                undo.callback(setattr, part, "training", part.training)
                part.training = mode
            if not module.automatic_optimization:
                undo.enter_context(_optimization_left_out(trainer))
            undo.callback(present.restore, trainer)
            undo.enter_context(without_a_trace(trainer, self._trail))
            yield

    def _loss(self, batch: Batch) -> float:
        module, losses = self._trainer.lightning_module, []

        def backward(_: Any, loss: Tensor, *__: Any, **___: Any) -> None:
            losses.append(loss)
            if len(losses) == len(batch.backwards):
                raise _LastBackward

        def training_step(step: Callable[..., Any], *arguments: Any) -> None:
            """To a strategy, None says that no backward follows."""
            with suppress(_LastBackward):
                output = step(*arguments)
                loss: Any = output.get("loss") if isinstance(output, Mapping) else output
                if module.automatic_optimization:
                    losses.append(loss)

        with intercepted(module, "manual_backward", backward), intercepted(module, "training_step", training_step):
            forward_only(self._trainer, *copied(batch.arguments)[0])
        values = [float(local(loss).float().mean()) for loss in losses if loss is not None]
        return sum(values) if values else math.nan


@contextmanager
def _optimization_left_out(trainer: Trainer) -> Iterator[None]:
    """Under manual optimization the step itself toggles, clears, clips and steps."""

    def closure_alone(_: Any, optimizer: Any, closure: Callable[[], Any], *__: Any, **___: Any) -> Any:
        return closure()

    module = trainer.lightning_module
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    methods = [(module, name) for name in ("clip_gradients", "toggle_optimizer", "untoggle_optimizer")]
    with ExitStack() as undo:
        undo.enter_context(intercepted(trainer.strategy, "optimizer_step", closure_alone))
        for method in [*methods, *((stepper, "step") for stepper in (*trainer.optimizers, *schedulers))]:
            undo.enter_context(intercepted(*method, left_out))
        for weight in (
            w for optimizer in trainer.optimizers for group in optimizer.param_groups for w in group["params"]
        ):
            undo.callback(setattr, weight, "grad", weight.grad)
            undo.callback(weight.requires_grad_, weight.requires_grad)
            weight.grad = None
        yield
