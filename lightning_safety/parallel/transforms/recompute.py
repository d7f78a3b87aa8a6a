"""Activation checkpointing, ours and the model's own alike.

A model's own setting is honoured, but carried out here: always without re-entry, which would leave LoRA without
gradients, and with the split of the sequence as it was in forward, however many other forwards have run since.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts, noop_context_fn

from lightning_safety.compat.torch.autograd import is_attention
from lightning_safety.compat.torch.kernels import varlen
from lightning_safety.compat.transformers.models import take_over_checkpointing
from lightning_safety.parallel.options import Options
from lightning_safety.parallel.plan.structure import Stack
from lightning_safety.parallel.runtime.cache import without_cache
from lightning_safety.parallel.runtime.state import ForwardState
from lightning_safety.parallel.transforms.long_context.offload import offloaded
from lightning_safety.parallel.wrapping import Forward, Signature, Wrapper, around


def keep_attention() -> Any:
    """Only attention's results are kept. Those of matrix products are not safe to: fused kernels edit them in place."""
    return create_selective_checkpoint_contexts(_policy)


def _policy(_context: Any, operator: Any, *_: Any, **__: Any) -> CheckpointPolicy:
    is_kept = operator is varlen.OPERATOR or is_attention(operator)
    return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE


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

    def checkpointed(inner: Forward, args: Any, kwargs: Any) -> Any:
        if state.whole_graphs:
            return inner(*args, **kwargs)
        args, kwargs = signature.map(partial(without_cache, state), args, kwargs)
        # Even if the hidden states came by keyword, checkpoint() has to save them, and their device's random state.
        keyword = next((name for name in signature.names[:1] if name in kwargs and not args), None)
        inputs, length, tiles = args if keyword is None else (kwargs.pop(keyword),), state.length, state.tiles

        def run(*inputs: Any) -> Any:
            with state.as_in_forward(length, tiles):
                return inner(*inputs, **kwargs) if keyword is None else inner(**{keyword: inputs[0]}, **kwargs)

        return checkpoint(run, *inputs, use_reentrant=False, context_fn=contexts)

    def forward(inner: Forward, *args: Any, **kwargs: Any) -> Any:
        if not is_recomputed(block, stack, state, options):
            return inner(*args, **kwargs)
        hidden = signature.first(args, kwargs)
        if options.activation_checkpointing != "offload" or not isinstance(hidden, Tensor):
            return checkpointed(inner, args, kwargs)
        with offloaded(hidden := hidden.contiguous(), state, type(block).__name__.removeprefix("FSDP")):
            return checkpointed(inner, *signature.with_first(hidden, args, kwargs))

    return forward
