"""``padding_free``: the blocks work on one row of the real tokens alone.

The model builds its embeddings and rotary tables for the padded batch, so each token keeps the position that it had.
The padding is dropped on entering the first block, and comes back as zeros on leaving the last. Whether a forward drops
it is decided where its masks are made, in ``runtime/documents/packing.py``.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor

from lightning_safety.parallel.plan import traits
from lightning_safety.parallel.plan.block import BlockPlan
from lightning_safety.parallel.plan.structure import Stack
from lightning_safety.parallel.runtime.cache import without_cache
from lightning_safety.parallel.runtime.documents.layout import Padding, PaddingReads
from lightning_safety.parallel.runtime.state import ForwardState
from lightning_safety.parallel.wrapping import Forward, Signature, Wrapper, around, main_output, with_main_output


def drop_padding(plan: BlockPlan, state: ForwardState, reads: PaddingReads, is_first: bool, is_last: bool) -> Wrapper:
    signature = Signature(plan.block)

    def forward(inner: Forward, *args: Any, **kwargs: Any) -> Any:
        if (padding := state.padding) is None:
            return inner(*args, **kwargs)
        if is_first:
            args, kwargs = signature.with_first(padding.drop(signature.first(args, kwargs)), args, kwargs)
        args, kwargs = signature.map(partial(_real_tokens, state, padding), args, kwargs)
        output = inner(*args, **kwargs)
        return with_main_output(output, padding.restore(main_output(output), reads)) if is_last else output

    return forward


def restore_model_outputs(stack: Stack, state: ForwardState, reads: PaddingReads, fused_loss: bool) -> None:
    """Around the blocks: all that the model returns has the caller's shape, and its head skips the padding too."""

    def restore(padding: Padding, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(restore(padding, item) for item in value)
        if not (isinstance(value, Tensor) and value.is_floating_point() and value.ndim in (2, 3)):
            return value
        if padding.fits(value):  # an embedding, or the bias of the last norm, has filled the padding
            return padding.restore(padding.drop(value), reads)
        if value.shape[:-1] == (1, len(padding.real)):
            return padding.restore(value, reads)
        return value

    def restore_collected(padding: Padding, value: Any) -> Any:
        """Routers see the rows one after another."""
        if isinstance(value, tuple) and all(
            isinstance(item, Tensor) and item.shape[:-1] == padding.real.shape for item in value
        ):
            return tuple(padding.restore(item[None], reads).flatten(0, 1) for item in value)
        return restore(padding, value)

    # Of each pass through the blocks in a call of the model. Outside one, the head may get the states of any batch.
    for_head: list[Padding | None] | None = None

    @around(stack.base)
    def forward(inner: Forward, *args: Any, **kwargs: Any) -> Any:
        try:
            output = inner(*args, **kwargs)
        finally:
            padding, state.padding = state.padding, None
        if for_head is not None:
            for_head.append(padding)
        if padding is None:
            return output
        if isinstance(output, tuple):
            return tuple(restore_collected(padding, value) for value in output)
        for key in list(output):
            output[key] = restore_collected(padding, output[key])
        return output

    if (head := stack.model.get_output_embeddings()) is not None:

        @around(head)
        def project(inner: Forward, *args: Any, **kwargs: Any) -> Any:
            padding = for_head[0] if for_head and len(for_head) == 1 else None
            if padding is None or state.fuses_loss or len(args) != 1 or not padding.fits(args[0]):
                return inner(*args, **kwargs)
            return padding.restore(inner(padding.drop(args[0]), **kwargs), reads)

    signature = Signature(stack.model)

    @around(stack.model)
    def forget(inner: Forward, *args: Any, **kwargs: Any) -> Any:
        nonlocal for_head
        for_head = []
        # A fused loss leaves out the tokens without a label by itself.
        state.fuses_loss = fused_loss and signature.named(args, kwargs).get("labels") is not None
        try:
            return inner(*args, **kwargs)
        finally:
            for_head, state.fuses_loss = None, False


def _real_tokens(state: ForwardState, padding: Padding, name: str, value: Any) -> Any:
    """Of a block's other inputs: position ids, rotary tables, and inputs that are shaped like the hidden states."""
    if not (traits.POSITIONS.match(name) or name.endswith(traits.PER_TOKEN_INPUTS)):
        return without_cache(state, name, value)
    if isinstance(value, tuple | list):
        return type(value)(_real_tokens(state, padding, name, item) for item in value)
    if isinstance(value, Mapping):
        return {key: _real_tokens(state, padding, name, item) for key, item in value.items()}
    if not isinstance(value, Tensor):
        return value
    dim = value.ndim - (2 if value.is_floating_point() or value.is_complex() else 1)
    return padding.drop(value, dim) if dim >= 0 and value.shape[dim] == padding.length else value
