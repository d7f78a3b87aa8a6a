"""All that the callbacks know of our strategy, beyond what Lightning's own strategies have too."""

from collections.abc import Callable
from typing import Protocol, runtime_checkable

from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_safety.measure.gradients import GradientNorms
from lightning_safety.parallel.options import Options


@runtime_checkable
class StepControl(Protocol):
    """What ``trainer.precision_plugin`` offers under our strategy, from the callbacks' ``on_fit_start`` on."""

    options: Options

    def unscale_gradients(self, optimizer: Optimizer) -> None:
        """Bring the gradients to their true size now, if that has not been done. Every rank must call this, or none."""

    def gradient_norms(self) -> GradientNorms:
        """The norms of the gradients as they are now. Each call measures afresh, with one all-reduce."""

    def skip_step(self) -> None:
        """Leave out the optimizer step that is under way. Every rank must call this, or none."""

    def own_tokens(self, module: nn.Module, real: Tensor, seen: int) -> Tensor:
        """While a module runs on ``seen`` tokens: the part of the rows' mask that is this rank's to count."""

    def listen_for_news(self, has_news: Callable[[], bool]) -> None:
        """Until the run ends, ask this after each forward, and tell the other ranks with the message sent there."""

    def is_quiet(self) -> bool:
        """At a step's end: whether the ranks can go on without the monitors' message. All call this, or none."""

    def save_in_foreground(self) -> None:
        """The run is stopping: from now on, a save is finished before it returns."""


def step_control(trainer: Trainer) -> StepControl | None:
    """None under any other strategy."""
    return trainer.precision_plugin if isinstance(trainer.precision_plugin, StepControl) else None
