"""Padding on the right, where only the loss is returned.

A padding mask becomes a dense matrix per row, and takes attention off its causal kernel. Yet under a causal mask no
real token sees the padding behind it. So if no label depends on the padding either, the loss is the same without.
"""

from typing import Any

from torch import Tensor

from lightning_safety.compat.transformers.attention import uses_attention_interface
from lightning_safety.compat.transformers.models import IGNORE_INDEX

# Any other argument might return what the padding computed, let tokens see ahead, or pass padding off as a document.
_HARMLESS = {"input_ids", "inputs_embeds", "attention_mask", "labels", "use_cache", "return_dict"}
_HARMLESS |= {"num_items_in_batch", "skip_logits"}
_REVEALING = ("output_hidden_states", "output_attentions", "output_router_logits", "is_encoder_decoder")


def is_causal(model: Any) -> bool:
    """Whether the model's attention says that it looks only backwards, everywhere."""
    attention = [getattr(module, "is_causal", False) for module in filter(uses_attention_interface, model.modules())]
    return model.can_generate() and bool(attention) and all(attention)


def is_needless(mask: Any, given: dict[str, Any], config: Any) -> bool:
    """Whether a causal model that is ``given`` these arguments has the same loss if nothing is masked."""
    labels = given["labels"]
    if not (isinstance(mask, Tensor) and isinstance(labels, Tensor) and mask.ndim == 2 and mask.shape == labels.shape):
        return False
    if any(name not in _HARMLESS and value is not None and value is not False for name, value in given.items()):
        return False
    if any(getattr(config, name, False) for name in _REVEALING) or not getattr(config, "is_causal", True):
        return False
    real = mask == 1
    leading = real.cumprod(1).bool()
    return bool((leading | ((mask == 0) & (labels == IGNORE_INDEX))).all())
