"""PEFT's merging and unloading on a sharded model. PEFT does the arithmetic, on one whole layer at a time."""

from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from lightning_safety.checkpoint.hf.sharded.gathering import Ranks, whole
from lightning_safety.compat.peft import hand_on_hooks, is_unloaded, is_wrapper
from lightning_safety.compat.torch.sharding.dtensor import local, own_part
from lightning_safety.compat.transformers.models import is_model
from lightning_safety.parallel.wrapping import Forward, wrap, wrappers_of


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
        if isinstance(shard, DTensor)
    }
    if not shards:  # an outer layer has made them whole
        return stock(*args, **kwargs)
    with ranks.together(f"An adapter's {stock.__name__}"), torch.inference_mode(False), torch.no_grad():
        wholes = {shard: nn.Parameter(whole(shard), shard.requires_grad) for shard in shards.values()}
        for (owner, name), shard in shards.items():
            owner.register_parameter(name, wholes[shard])
        try:
            return stock(*args, **kwargs)
        finally:
            for (owner, name), shard in shards.items():
                local(shard).copy_(own_part(getattr(owner, name), shard))
                torch.autograd.graph.increment_version(shard)
                owner.register_parameter(name, shard)
