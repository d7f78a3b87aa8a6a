"""What torch remembers of an operator's kernels."""

from typing import Any

import torch.compiler.config


def forget_traces(operator: Any, reason: str) -> None:
    """Make ``torch.compile`` see a kernel that was registered after the operator was first traced, here or on disk."""
    operator._dispatch_cache.clear()
    torch.compiler.config.cache_key_tag += f"+{reason}"
