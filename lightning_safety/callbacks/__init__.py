"""Callbacks that watch a run, under any strategy."""

from lightning_safety.callbacks.defaults import safety_callbacks
from lightning_safety.callbacks.gradient_health_monitor import GradientHealthMonitor
from lightning_safety.callbacks.memory_monitor import MemoryMonitor
from lightning_safety.callbacks.preemption_checkpoint import PreemptionCheckpoint
from lightning_safety.callbacks.throughput_meter import ThroughputMeter

__all__ = [
    "GradientHealthMonitor",
    "MemoryMonitor",
    "PreemptionCheckpoint",
    "ThroughputMeter",
    "safety_callbacks",
]
