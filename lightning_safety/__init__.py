"""Exact parallelism and safety callbacks for fine-tuning Hugging Face models with Lightning."""

from lightning_safety.cli import started_as_command

# Python runs this file before the command line gets a word in, and ``diagnose`` must not wait seconds for torch. So
# the commands import what they need themselves, and everyone else gets the public names and the strategy's name here.
if not started_as_command():
    import lightning_safety.compat.lightning.namespaces  # noqa: F401 (it must be the first to import Lightning)
    from lightning_safety.callbacks import (
        CrashReporter,
        GradientHealthMonitor,
        MemoryMonitor,
        PreemptionCheckpoint,
        Rollback,
        RouterMonitor,
        ThroughputMeter,
        Watchdog,
        safety_callbacks,
    )
    from lightning_safety.checkpoint.hf.pretrained import from_pretrained
    from lightning_safety.integrations import other_strategies  # noqa: F401
    from lightning_safety.strategies import FSDP2SafeStrategy

__all__ = [
    "CrashReporter",
    "FSDP2SafeStrategy",
    "GradientHealthMonitor",
    "MemoryMonitor",
    "PreemptionCheckpoint",
    "Rollback",
    "RouterMonitor",
    "ThroughputMeter",
    "Watchdog",
    "from_pretrained",
    "safety_callbacks",
]
