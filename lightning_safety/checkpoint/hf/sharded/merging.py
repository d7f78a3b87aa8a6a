"""PEFT's merging and unloading on a sharded model. PEFT does the arithmetic, on one whole layer at a time."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from lightning_safety.checkpoint.hf.sharded.gathering import Ranks, whole
from lightning_safety.compat import bitsandbytes
from lightning_safety.compat.peft import hand_on_hooks, is_for_bitsandbytes, is_unloaded, is_wrapper
from lightning_safety.compat.torch.sharding.dtensor import local, own_part
from lightning_safety.compat.transformers.models import is_model
from lightning_safety.parallel.four_bit.loading import pack_into
from lightning_safety.parallel.four_bit.marks import Mark, oriented, quantize
from lightning_safety.parallel.four_bit.packed import Packed, entries, packed_in, tensors_of
from lightning_safety.parallel.wrapping import Forward, wrap, wrappers_of

_ROUNDED = (
    "Merging into a 4-bit weight rounds the sum to 4 bits, which loses part of what the adapter has learned. "
    "`lightning-safety export --merge` does not round it."
)


def on_all_ranks(ranks: Ranks, tuner: Any, stock: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """Goes around a method for the whole model. What unloading puts in a wrapper's place takes over its duties."""
    places = [(parent, *child) for parent in tuner.modules() for child in parent.named_children()]
    with ranks.together(stock.__name__):
        try:
            return stock(*args, **kwargs)
        finally:
            for parent, name, old in places:
                if is_wrapper(old) and (new := getattr(parent, name)) is not old:
                    hand_on_hooks(old, new, "lightning_safety")  # such as tensor parallelism's collectives
                    wrap(new, *wrappers_of(old))
            if is_model(tuner.model) and is_unloaded(tuner.model):
                _note_untied(tuner.model)


def _note_untied(model: Any) -> None:
    """A head in ``modules_to_save`` is a copy. PEFT finds that out from addresses, of which shards have none."""
    config, head = model.config.get_text_config(decoder=True), model.get_output_embeddings()
    if getattr(config, "tie_word_embeddings", False) and head is not None:
        is_tied = not set(head.parameters()).isdisjoint(model.get_input_embeddings().parameters())
        config.tie_word_embeddings = model.config.tie_word_embeddings = is_tied


def on_whole_weights(ranks: Ranks, layer: nn.Module, stock: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """Goes around one layer's ``merge`` or ``unmerge``. Each rank keeps its part of the result."""
    if ranks.are_in_a_forward:
        raise RuntimeError(
            "PEFT is about to unmerge an adapter during a forward, as it does when a merged one is disabled. The "
            "weights are gathered copies then, so the change would be lost. Call unmerge_adapter() first."
        )
    layer.state_dict()  # in a step, this has FSDP put the shards back in the place of its copies
    shards = {
        (owner, name): shard
        for owner in layer.modules()
        for name, shard in owner.named_parameters(recurse=False)
        if isinstance(shard, DTensor) and not any(name in entries(packed) for packed in packed_in(owner))
    }
    if not shards:  # an outer layer has made them whole
        return stock(*args, **kwargs)
    with ranks.together(f"An adapter's {stock.__name__}"), torch.inference_mode(False), torch.no_grad():
        wholes = {shard: nn.Parameter(whole(shard), shard.requires_grad) for shard in shards.values()}
        for (owner, name), shard in shards.items():
            owner.register_parameter(name, wholes[shard])
        try:
            with ExitStack() as stack:
                for owner in layer.modules():
                    for name in packed_in(owner):
                        stack.enter_context(_unpacked(owner, name, is_for_bitsandbytes(layer)))
                return stock(*args, **kwargs)
        finally:
            for (owner, name), shard in shards.items():
                local(shard).copy_(own_part(getattr(owner, name), shard))
                torch.autograd.graph.increment_version(shard)
                owner.register_parameter(name, shard)


@contextmanager
def _unpacked(owner: nn.Module, name: str, for_bitsandbytes: bool) -> Iterator[None]:
    """Within the block a 4-bit weight is a whole parameter. What PEFT makes of it is quantized anew."""
    packed, (codes, scales, state) = packed_in(owner)[name], tensors_of(owner, name)
    form, shape, parameters = packed.format, torch.Size(packed.shape), vars(owner)["_parameters"]
    tensors, unsplit = (whole(codes), whole(scales), state), Packed.whole(form, shape)
    values = unsplit.dequantize(*tensors, form.dtype)
    if for_bitsandbytes:
        parameters[name] = given = bitsandbytes.as_parameter(unsplit.quantized(*tensors), form, shape)
    else:
        parameters[name] = given = nn.Parameter(oriented(values.to(torch.float32, copy=True), owner, form), False)
    try:
        yield
    finally:
        result = parameters.pop(name)
    if for_bitsandbytes:
        quantized = None if result is given else bitsandbytes.take_apart(result)[0]
    elif not (merged := oriented(result.detach(), owner, form)).equal(values.to(merged)):
        warnings.warn(_ROUNDED, stacklevel=1)
        quantized = quantize(merged, form)
    else:
        quantized = None
    if quantized is not None:
        state.copy_(pack_into(codes, scales, Mark.of(quantized, form, shape)))
        torch.autograd.graph.increment_version([codes, scales])
