"""torch's statistics of pinned host memory, whose keys have changed meaning."""

import torch


def pinned_bytes() -> int | None:
    """What the pinned allocator holds, in use or cached. None where torch does not say."""
    statistics = torch.cuda.host_memory_stats()
    # Older releases call the whole pool "reserved" and the part in use "allocated". Newer ones say "allocated" and
    # "active".
    return statistics.get("reserved_bytes.current", statistics.get("allocated_bytes.current"))
