"""Narrowing a model's own mask to each token's document, where attention cannot go document by document."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, and_masks, create_block_mask


def narrowed(mask: Any, numbers: Tensor, dtype: torch.dtype, causal: bool | None) -> Any:
    """The mask, hiding other documents too, or None if its form is unknown."""
    length = numbers.shape[1]
    if isinstance(mask, BlockMask) and mask.seq_lengths == (length, length):
        rows = max(mask.shape[0], len(numbers))
        each = numbers.expand(rows, -1)
        rule = and_masks(mask.mask_mod, lambda row, _, query, key: each[row, query] == each[row, key])
        return create_block_mask(rule, rows, None, length, length, numbers.device)
    together = (numbers[:, :, None] == numbers[:, None, :])[:, None]
    if mask is None and causal is not None:  # a kernel that gets a mask no longer hides the future by itself
        together = together.tril_() if causal else together
        mask = numbers.new_full((1, 1, 1, length), dtype == torch.bool, dtype=dtype)
    if not isinstance(mask, Tensor) or mask.ndim != 4 or mask.shape[-1] < length:
        return None
    together = F.pad(together, (0, mask.shape[-1] - length))  # an empty cache may have room for more keys
    if mask.is_floating_point():
        return torch.where(together, mask, torch.finfo(mask.dtype).min)
    return mask & together if mask.dtype == dtype else None
