"""Activation checkpointing, ours and the model's own alike.

A model's own setting is honoured, but carried out here: always without re-entry, which would leave LoRA without
gradients, and with the split of the sequence as it was in forward, however many other forwards have run since.
"""

from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts, noop_context_fn

from lightning_safety.compat.torch_autograd import ATTENTION_OPERATORS
from lightning_safety.compat.transformers_models import take_over_checkpointing
from lightning_safety.parallel.cache import without_cache
from lightning_safety.parallel.options import Options
from lightning_safety.parallel.structure import Stack
from lightning_safety.parallel.wrapping import Forward, Signature, around


def keep_attention() -> Any:
    """Only attention's results are kept. Those of matrix products are not safe to: fused kernels edit them in place."""
    return create_selective_checkpoint_contexts(list(ATTENTION_OPERATORS))


def take_over_from_model(stack: Stack) -> None:
    @around(stack.owner)
    def forward(inner: Forward, *args: Any, **kwargs: Any) -> Any:
        for module in (stack.owner, *stack.blocks.values()):  # on every call: it can be turned on at any time
            take_over_checkpointing(module)
        return inner(*args, **kwargs)


def model_asks(block: nn.Module, stack: Stack) -> bool:
    switch = block if hasattr(block, "gradient_checkpointing") else stack.owner
    return stack.model is not None and getattr(switch, "gradient_checkpointing", False)


def is_recomputed(block: nn.Module, stack: Stack, options: Options) -> bool:
    """Whether the call of the block that is about to be made is checkpointed."""
    wanted = options.activation_checkpointing or (block.training and model_asks(block, stack))
    return bool(wanted) and torch.is_grad_enabled() and not stack.keeps_cache


def recompute(block: nn.Module, stack: Stack, options: Options) -> None:
    signature = Signature(block)
    contexts = keep_attention if options.activation_checkpointing == "selective" else noop_context_fn

    @around(block)
    def forward(inner: Forward, *args: Any, **kwargs: Any) -> Any:
        if stack.whole_graphs or not is_recomputed(block, stack, options):
            return inner(*args, **kwargs)
        args, kwargs = signature.map(without_cache, args, kwargs)
        length = stack.length

        def run(_hidden: Any, *args: Any) -> Any:
            before, stack.length = stack.length, length
            try:
                return inner(*args, **kwargs)
            finally:
                stack.length = before

        # The hidden states tell checkpoint() which device's random state to keep, even if they came by keyword.
        return checkpoint(run, signature.first(args, kwargs), *args, use_reentrant=False, context_fn=contexts)
