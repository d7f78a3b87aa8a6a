"""What ``generate`` needs of the ranks that compute each token together."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_safety.distributed.collectives import all_gather
from lightning_safety.distributed.mesh import Group
from lightning_safety.distributed.sync_check import RanksOutOfStep, checksum


def require_same_arguments(arguments: Mapping[Any, Any], groups: Sequence[Group], device: torch.device) -> None:
    """Among the ranks that cannot go on without each other."""
    if all(group.size == 1 for group in groups):
        return
    # Embeddings and caches are computed, and so may differ in their rounding or in their heads.
    whole_numbers = {
        name: value
        for name, value in arguments.items()
        if isinstance(value, int) or (isinstance(value, Tensor) and not value.is_floating_point())
    }
    checksums = torch.tensor([checksum(whole_numbers)], device=device)
    for group in groups:
        checksums = all_gather(checksums, 0, group)
    if len(set(checksums.tolist())) > 1:
        raise RanksOutOfStep(
            "The ranks are out of step: tensor- or context-parallel ranks gave generate() different arguments, but "
            "they compute each token together. Give them the same prompt and the same max_new_tokens."
        )
