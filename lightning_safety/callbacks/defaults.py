"""The whole set in one call."""

from lightning.pytorch import Callback

from lightning_safety.callbacks.crash_reporter import CrashReporter
from lightning_safety.callbacks.gradient_health_monitor import GradientHealthMonitor
from lightning_safety.callbacks.memory_monitor import MemoryMonitor
from lightning_safety.callbacks.preemption_checkpoint import PreemptionCheckpoint
from lightning_safety.callbacks.rollback import Rollback
from lightning_safety.callbacks.router_monitor import RouterMonitor
from lightning_safety.callbacks.throughput_meter import ThroughputMeter
from lightning_safety.callbacks.watchdog import Watchdog

CLASSES: tuple[type[Callback], ...] = (
    ThroughputMeter,
    MemoryMonitor,
    GradientHealthMonitor,
    RouterMonitor,
    PreemptionCheckpoint,
    Watchdog,
    CrashReporter,
)
OPTIONAL: tuple[type[Callback], ...] = (Rollback,)


def safety_callbacks(*replacements: Callback) -> list[Callback]:
    """A new list with one of each default callback. An instance that you pass takes the place of its class's default.

    ``Rollback`` is no default, and is added if you pass one.

    >>> trainer = Trainer(callbacks=safety_callbacks(GradientHealthMonitor(skip_spikes=True)))
    """
    given: dict[type[Callback], Callback] = {}
    for replacement in replacements:
        kind = next((kind for kind in CLASSES + OPTIONAL if isinstance(replacement, kind)), None)
        if kind is None:
            names = ", ".join(kind.__name__ for kind in CLASSES + OPTIONAL)
            raise ValueError(
                f"safety_callbacks() takes instances of {names}, and got {replacement!r}. Add other callbacks beside "
                "it: callbacks=[*safety_callbacks(), other]."
            )
        if kind in given:
            raise ValueError(f"safety_callbacks() got two of {kind.__name__}, and has a place for one.")
        given[kind] = replacement
    return [given[kind] if kind in given else kind() for kind in CLASSES + OPTIONAL if kind in CLASSES or kind in given]
