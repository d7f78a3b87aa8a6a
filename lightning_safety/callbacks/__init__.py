"""Callbacks that watch a run, under any strategy."""

from lightning_safety.callbacks.crash_reporter import CrashReporter
from lightning_safety.callbacks.defaults import safety_callbacks
from lightning_safety.callbacks.gradient_health_monitor import GradientHealthMonitor
from lightning_safety.callbacks.memory_monitor import MemoryMonitor
from lightning_safety.callbacks.preemption_checkpoint import PreemptionCheckpoint
from lightning_safety.callbacks.rollback import Rollback
from lightning_safety.callbacks.router_monitor import RouterMonitor
from lightning_safety.callbacks.throughput_meter import ThroughputMeter
from lightning_safety.callbacks.watchdog import Watchdog

__all__ = [
    "CrashReporter",
    "GradientHealthMonitor",
    "MemoryMonitor",
    "PreemptionCheckpoint",
    "Rollback",
    "RouterMonitor",
    "ThroughputMeter",
    "Watchdog",
    "safety_callbacks",
]
