"""Repeating a suspect step, to tell a fault of the hardware from one of the data or the model."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_safety.callbacks._healing.traces import Undo, saved_buffers, saved_randomness, without_a_trace
from lightning_safety.callbacks._healing.trail import Trail, copied
from lightning_safety.callbacks._shared.protocol import step_control
from lightning_safety.compat.intercept import intercepted
from lightning_safety.compat.lightning.loop import steps
from lightning_safety.compat.lightning.rerun import LoopPosition, gradients_seen
from lightning_safety.compat.torch.sharding.dtensor import local
from lightning_safety.diagnosis.ranks import name_ranks
from lightning_safety.distributed.host_group import HostGroup

TOLERANCE = 0.02  # kernels that add in no fixed order differ by far less, and a suspect step is off by far more
# A fault shows first on its own rank, and the reduction of the gradients then takes it to all.
STAGES = ("loss", "gradient before the reduction", "gradient")


@dataclass(frozen=True)
class Outcome:
    """The ranks that got another result, and the first of the ``STAGES`` in which they did."""

    ranks: list[int]
    stage: str = ""

    def __str__(self) -> str:
        if not self.ranks:
            return "A replay gave the same result, which points at the data or the model."
        return f"A replay gave another {self.stage} on {name_ranks(self.ranks)}, which points at the hardware there."


@dataclass(frozen=True)
class _Call:
    """Of ``batch_to_device`` or ``training_step``, with all that it depends on."""

    name: str
    args: tuple
    kwargs: dict[str, Any]
    position: LoopPosition
    set_randomness: Undo


@dataclass
class _Results:
    losses: list[Tensor] = field(default_factory=list)
    own_norms: list[Tensor] = field(default_factory=list)
    final_norms: list[Tensor] = field(default_factory=list)

    def by_stage(self) -> list[np.ndarray]:
        return [
            _numbers(self.losses),
            *(np.atleast_1d(np.linalg.norm(_numbers(n))) for n in (self.own_norms, self.final_norms)),
        ]


class Replay:
    """Records every step, so that it can be repeated before the optimizer has moved. For automatic optimization."""

    def __init__(self, trainer: Trainer, trail: Trail, until_the_end: ExitStack) -> None:
        self._trainer, self._trail = trainer, trail
        self._number, self._results = -1, _Results()
        self._calls: list[_Call] = []
        for name in ("batch_to_device", "training_step"):
            until_the_end.enter_context(intercepted(trainer.strategy, name, self._record))
        until_the_end.enter_context(intercepted(trainer.strategy, "backward", self._measure))

    def run(self, optimizer: Optimizer, hosts: HostGroup) -> Outcome:
        """All ranks call this, in ``on_before_optimizer_step``. The step goes on with its first gradients."""
        trainer, first, self._results = self._trainer, self._results, _Results()
        with without_a_trace(trainer, self._trail), _gradients_set_aside(trainer), torch.enable_grad():
            self._set_buffers()
            for call in self._calls:  # the last one puts the loop back where it is
                call.position.apply(trainer)
                call.set_randomness()
                output = getattr(trainer.strategy, call.name)(*copied(call.args)[0], **call.kwargs)
                loss = output.get("loss") if isinstance(output, Mapping) else output
                if call.name == "training_step" and loss is not None:
                    trainer.strategy.backward(loss / trainer.accumulate_grad_batches, optimizer)
            if control := step_control(trainer):
                control.unscale_gradients(optimizer)  # or it would do that to the first gradients, a second time
        differs = [_differ(*pair) for pair in zip(first.by_stage(), self._results.by_stage(), strict=True)]
        for stage, ranks in zip(STAGES, hosts.table(differs).T, strict=True):
            if ranks.any():
                return Outcome(np.flatnonzero(ranks).tolist(), stage)
        return Outcome([])

    def _record(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        if trainer.training and not self._trail.is_rerunning:
            if self._number != steps.logger_step(trainer):
                self._number, self._calls, self._results = steps.logger_step(trainer), [], _Results()
                self._set_buffers = saved_buffers(trainer.lightning_module)
            place = LoopPosition.of(trainer), saved_randomness(trainer)
            self._calls.append(_Call(method.__name__, copied(args)[0], kwargs, *place))
        return method(*args, **kwargs)

    def _measure(self, backward: Callable[..., Any], loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        results = self._results
        results.losses.append(local(loss).float().sum())
        with gradients_seen(loss, lambda gradient: results.own_norms.extend(_norms([gradient]))):
            returned = backward(loss, *args, **kwargs)
        if not steps.is_accumulating(self._trainer):
            results.final_norms = _norms([weight.grad for weight in _weights(self._trainer)])
        return returned


@contextmanager
def _gradients_set_aside(trainer: Trainer) -> Iterator[None]:
    """On the host, so that the device needs no more room. The tensors stay, since they may be views of a bucket."""
    gradients = {weight: weight.grad for weight in _weights(trainer)}
    dense = [local(gradient) for gradient in gradients.values() if gradient is not None and not gradient.is_sparse]
    saved = [gradient.to("cpu", copy=True) for gradient in dense]
    for tensor in dense:
        tensor.zero_()
    for weight, gradient in gradients.items():
        if gradient is not None and gradient.is_sparse:
            weight.grad = None
    yield
    for tensor, values in zip(dense, saved, strict=True):
        tensor.copy_(values)
    for weight, gradient in gradients.items():
        if weight.grad is not gradient:
            weight.grad = gradient


def _weights(trainer: Trainer) -> list[Tensor]:
    return [weight for group in trainer.optimizers[0].param_groups for weight in group["params"]]


def _norms(gradients: list[Tensor | None]) -> list[Tensor]:
    parts = (g.coalesce().values() if g.is_sparse else local(g) for g in gradients if g is not None)
    return [torch.linalg.vector_norm(part, dtype=torch.promote_types(part.dtype, torch.float32)) for part in parts]


def _numbers(scalars: list[Tensor]) -> np.ndarray:
    return np.array([float(scalar) for scalar in scalars])


def _differ(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether an overflow ends as infinity or as NaN can depend on the order of a sum."""
    first, second = (np.where(np.isfinite(values), values, np.inf) for values in (first, second))
    return first.shape != second.shape or not np.allclose(first, second, rtol=TOLERANCE, atol=0)
