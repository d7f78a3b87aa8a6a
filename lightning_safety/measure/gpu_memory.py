"""A GPU's memory, from the allocator's and the driver's own books. Nothing here waits for the device."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class GpuMemory:
    """Bytes. The peaks are torch's own, which we never reset: others may be reading them."""

    peak_allocated: int
    peak_reserved: int
    outside_torch: int
    headroom: int
    retries: int


def gpu_memory(device: torch.device) -> GpuMemory:
    statistics = torch.cuda.memory_stats_as_nested_dict(device)
    allocated, reserved = statistics["allocated_bytes"]["all"], statistics["reserved_bytes"]["all"]
    free, total = torch.cuda.mem_get_info(device)
    outside = max(0, total - free - reserved["current"])
    headroom = max(0, total - outside - reserved["peak"])
    return GpuMemory(allocated["peak"], reserved["peak"], outside, headroom, statistics["num_alloc_retries"])
