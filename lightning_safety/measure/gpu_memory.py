"""A GPU's memory, from the allocator's and the driver's own books. Nothing here waits for the device."""

import torch


def gpu_memory(device: torch.device) -> dict[str, float]:
    """Bytes. The peaks are torch's own, which we never reset: others may be reading them."""
    statistics = torch.cuda.memory_stats_as_nested_dict(device)
    allocated, reserved = statistics["allocated_bytes"]["all"], statistics["reserved_bytes"]["all"]
    free, total = torch.cuda.mem_get_info(device)
    outside = max(0, total - free - reserved["current"])
    return {
        "peak_allocated": allocated["peak"],
        "peak_reserved": reserved["peak"],
        "outside_torch": outside,
        "headroom": max(0, total - outside - reserved["peak"]),
        "retries": statistics["num_alloc_retries"],
    }
