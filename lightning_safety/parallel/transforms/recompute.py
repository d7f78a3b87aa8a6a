"""Activation checkpointing, ours and the model's own alike.

A model's own setting is honoured, but carried out here: always without re-entry, which would leave LoRA without
gradients, and with the split of the sequence as it was in forward, however many other forwards have run since.
"""

from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts, noop_context_fn

from lightning_safety.compat.torch import varlen
from lightning_safety.compat.torch.autograd import ATTENTION_OPERATORS
from lightning_safety.compat.transformers.models import take_over_checkpointing
from lightning_safety.parallel.options import Options
from lightning_safety.parallel.plan.structure import Stack
from lightning_safety.parallel.runtime.cache import without_cache
from lightning_safety.parallel.runtime.state import ForwardState
from lightning_safety.parallel.wrapping import Forward, Signature, Wrapper, around


def keep_attention() -> Any:
    """Only attention's results are kept. Those of matrix products are not safe to: fused kernels edit them in place."""
    return create_selective_checkpoint_contexts([*ATTENTION_OPERATORS, varlen.OPERATOR])


def take_over_from_model(stack: Stack) -> None:
    @around(stack.owner)
    def forward(inner: Forward, *args: Any, **kwargs: Any) -> Any:
        for module in (stack.owner, *stack.blocks.values()):  # on every call: it can be turned on at any time
            take_over_checkpointing(module)
        return inner(*args, **kwargs)


def is_recomputed(block: nn.Module, stack: Stack, state: ForwardState, options: Options) -> bool:
    """Whether the call of the block that is about to be made is checkpointed."""
    wanted = options.activation_checkpointing or (block.training and stack.asks_to_recompute(block))
    return bool(wanted) and torch.is_grad_enabled() and not state.keeps_cache


def recompute(block: nn.Module, stack: Stack, state: ForwardState, options: Options) -> Wrapper:
    signature = Signature(block)
    contexts = keep_attention if options.activation_checkpointing == "selective" else noop_context_fn

    def forward(inner: Forward, *args: Any, **kwargs: Any) -> Any:
        if state.whole_graphs or not is_recomputed(block, stack, state, options):
            return inner(*args, **kwargs)
        args, kwargs = signature.map(without_cache, args, kwargs)
        length = state.length

        def run(_hidden: Any, *args: Any) -> Any:
            before, state.length = state.length, length
            try:
                return inner(*args, **kwargs)
            finally:
                state.length = before

        # The hidden states tell checkpoint() which device's random state to keep, even if they came by keyword.
        return checkpoint(run, signature.first(args, kwargs), *args, use_reentrant=False, context_fn=contexts)

    return forward
