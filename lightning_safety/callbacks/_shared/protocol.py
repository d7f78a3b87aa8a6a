"""All that the callbacks know of our strategy."""

from typing import Protocol, runtime_checkable

from lightning_safety.distributed.topology import Topology
from lightning_safety.measure.gradients import GradientNorms


@runtime_checkable
class StepControl(Protocol):
    """What ``trainer.precision_plugin`` offers under our strategy, from the callbacks' ``on_fit_start`` on."""

    topology: Topology

    def gradient_norms(self) -> GradientNorms:
        """The unscaled norms before clipping, in ``on_before_optimizer_step``. Measured once for all who ask."""

    def skip_step(self) -> None:
        """Leave out the optimizer step that is under way. Every rank must call this, or none."""
