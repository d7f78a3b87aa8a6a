"""The batches and losses of the step that is under way."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from lightning.pytorch import Trainer
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lightning_safety.compat.intercept import intercepted
from lightning_safety.compat.lightning.loop import steps
from lightning_safety.compat.torch.sharding.dtensor import local

MOST_BYTES = 64 * 2**20  # once a step's batches take so much, only the places of its further ones are kept


@dataclass
class Batch:
    """``arguments`` are those of ``training_step``, or empty if they were not kept."""

    epoch: int
    index: int
    arguments: tuple = ()
    size: int = 0
    backwards: list[Callable[[], float]] = field(default_factory=list)

    @property
    def loss(self) -> float:
        """The sum of what was given to backward, before any scaling or weighting."""
        return sum(read() for read in self.backwards)


@dataclass
class StepBatches:
    number: int
    batches: list[Batch] = field(default_factory=list)

    @property
    def losses(self) -> list[float]:
        return [batch.loss for batch in self.batches if batch.backwards]

    @property
    def loss(self) -> float | None:
        """None after a step without a backward."""
        return sum(losses) / len(losses) if (losses := self.losses) else None

    @property
    def has_bad_loss(self) -> bool:
        return not all(map(math.isfinite, self.losses))


class Trail:
    """The callbacks of a ``fit`` share one. It holds the batches themselves, unless it is asked for ``copies``."""

    def __init__(self, trainer: Trainer) -> None:
        self.step = StepBatches(-1)
        self.copies = self.is_rerunning = self._is_searching = False
        self.users, self.undo = 0, ExitStack()
        self.undo.enter_context(intercepted(trainer.strategy, "training_step", partial(self._forward, trainer)))
        self.undo.enter_context(intercepted(trainer.strategy, "backward", partial(self._backward, trainer)))

    def of(self, number: int) -> StepBatches:
        """Empty for a step whose batch was None."""
        return self.step if self.step.number == number else StepBatches(number)

    def _forward(self, trainer: Trainer, training_step: Callable[..., Any], *arguments: Any) -> Any:
        if not self.is_rerunning:
            self.step = self.of(steps.logger_step(trainer))
            place, batches = (trainer.current_epoch, trainer.fit_loop.epoch_loop.batch_idx), self.step.batches
            self._is_searching = bool(batches) and (batches[-1].epoch, batches[-1].index) == place  # as LBFGS does
            if not self._is_searching:
                has_room = sum(batch.size for batch in batches) < MOST_BYTES and not isinstance(arguments[0], Iterator)
                batches.append(Batch(*place, *copied(arguments, self.copies)) if has_room else Batch(*place))
        return training_step(*arguments)

    def _backward(self, trainer: Trainer, backward: Callable[..., Any], loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.step.batches and not (self.is_rerunning or self._is_searching):
            self.step.batches[-1].backwards.append(_sent_to_host(loss, trainer.accumulate_grad_batches))
        return backward(loss, *args, **kwargs)


_trails: WeakKeyDictionary[Trainer, Trail] = WeakKeyDictionary()


@contextmanager
def trail_of(trainer: Trainer) -> Iterator[Trail]:
    trail = _trails[trainer] = _trails.get(trainer) or Trail(trainer)
    trail.users += 1
    try:
        yield trail
    finally:
        trail.users -= 1
        if not trail.users:
            _trails.pop(trainer).undo.close()


def copied(batch: Any, with_tensors: bool = True) -> tuple[Any, int]:
    """A batch in new containers, since a step may take it apart, and the bytes of its tensors."""
    sizes = []

    def visit(tensor: Tensor) -> Tensor:
        sizes.append(tensor.numel() * tensor.itemsize)
        return tensor.detach().clone().requires_grad_(tensor.requires_grad) if with_tensors else tensor

    try:
        return apply_to_collection(batch, Tensor, visit, allow_frozen=True), sum(sizes)
    except Exception:  # a container of the user's that cannot be built again must not end the run
        return batch, sum(sizes)


def _sent_to_host(loss: Tensor, factor: int) -> Callable[[], float]:
    """Start a copy. Reading it waits for the forward, but not for what the device was given later."""
    value = local(loss).float().mean()
    if not value.is_cuda:
        return lambda: float(value) * factor
    copy, done = value.to("cpu", non_blocking=True), torch.cuda.current_stream(value.device).record_event()

    def read() -> float:
        done.synchronize()
        return float(copy) * factor

    return read
