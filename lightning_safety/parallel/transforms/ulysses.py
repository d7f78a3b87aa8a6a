"""Attention over a split sequence, after DeepSpeed-Ulysses.

An all-to-all gives each rank the whole sequence for some of the heads. It calls the model's own attention function with
the model's own mask, and a second all-to-all undoes the first. Padding, packing, windows, soft-capping and sinks are
therefore the model's business, as ever. This sits in the attention function, so recomputation in backward runs it too.

Ranks that all arrive with everything, as after a fused projection, need no all-to-all. They still divide the heads.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from lightning_safety.compat.transformers.attention import redirect
from lightning_safety.compat.transformers.config import attention_of
from lightning_safety.distributed.collectives import all_gather, all_to_all, all_to_all_together, local_chunk, pad
from lightning_safety.distributed.mesh import Group, Mesh
from lightning_safety.distributed.seeds import draw_seed, seeded
from lightning_safety.parallel.plan import traits
from lightning_safety.parallel.plan.block import BlockPlan
from lightning_safety.parallel.runtime.state import ForwardState
from lightning_safety.parallel.transforms.sequence import ALONE, SequenceSplit

HEADS, TOKENS = 1, 2  # the dimensions of queries, keys and values; the result has them the other way round
Attention = Callable[..., tuple[Tensor, Any]]


@dataclass(frozen=True)
class _Route:
    attention: Attention
    config: Any
    reads_positions: bool  # flash attention finds packed documents by their position ids, not by a mask
    on_chunks: bool
    alike: Group  # the tensor-parallel ranks, if each of them arrives with all heads
    state: ForwardState
    split: SequenceSplit


def split_attention(plan: BlockPlan, state: ForwardState, split: SequenceSplit, mesh: Mesh) -> None:
    for path, (on_chunks, has_all_heads) in plan.attention.items():
        module: Any = plan.block.get_submodule(path)
        config, flash = module.config, "flash" in attention_of(module.config)
        attention = redirect(module, _attend, builds_masks=not on_chunks)
        alike = mesh.tensor if has_all_heads else ALONE
        vars(module)["_route"] = _Route(attention, config, flash, on_chunks, alike, state, split)


class _LocalView:
    """An attention module as its attention function should see it: with this rank's heads."""

    def __init__(self, module: nn.Module, **changed: Any) -> None:
        self.module = module
        for name, value in changed.items():
            setattr(self, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)


def _attend(module: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, Any]:
    route: _Route = module._route
    attention, length = route.attention, route.state.length
    if length is not None and kwargs.get("output_attentions"):
        raise ValueError("output_attentions=True cannot be served while the sequence is split over ranks.")
    if length is not None and route.on_chunks:
        kwargs.pop("cache_position", None)
        if (positions := kwargs.pop("position_ids", None)) is not None and route.reads_positions:
            kwargs["position_ids"] = all_gather(positions, -1, route.split.context)[..., :length]
        attention = _by_heads(partial(_ulysses, attention, route.split, length), route.split.context)
    elif length is not None and route.split.context.size > 1:
        attention = _by_heads(partial(_dividing, attention, route.split.context), route.split.context)
    if route.alike.size > 1 and not kwargs.get("output_attentions"):
        attention = _by_heads(partial(_dividing, attention, route.alike), route.alike)
    return attention(_LocalView(module, config=route.config), *args, **kwargs)


def _by_heads(share: Callable[..., Tensor], group: Group) -> Attention:
    """Attention by way of ``share``, which gets heads that the group can divide, and this rank's sinks and biases."""

    def attention(module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        # Each rank must get whole groups of heads: repeat the keys as little as allows that, else fully, and pad.
        heads = query.shape[HEADS]
        key_heads = math.lcm(key.shape[HEADS], group.size) if heads % group.size == 0 else heads
        if (repeats := key_heads // key.shape[HEADS]) > 1:
            key, value = key.repeat_interleave(repeats, HEADS), value.repeat_interleave(repeats, HEADS)
        states = [pad(tensor, HEADS, group.size) for tensor in (query, key, value)]

        own = partial(_own_heads, heads=heads, group=group)
        changed = {traits.SINKS: own(getattr(module, traits.SINKS))} if hasattr(module, traits.SINKS) else {}
        view = _LocalView(module, num_key_value_groups=heads // key_heads, **changed)
        kwargs = {
            name: argument if traits.SEQUENCE_BOUNDS in name else own(argument) for name, argument in kwargs.items()
        }
        return share(view, states, *map(own, args), **kwargs).narrow(2, 0, heads).contiguous(), None

    return attention


def _ulysses(
    attention: Attention,
    split: SequenceSplit,
    length: int,
    module: Any,
    states: list[Tensor],
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    gathered = all_to_all_together(states, HEADS, TOKENS, split.context)
    output, _ = attention(module, *(tensor.narrow(TOKENS, 0, length) for tensor in gathered), *args, **kwargs)
    return all_to_all(pad(output, 1, split.size), 1, 2, split.context)


def _dividing(
    attention: Attention, group: Group, module: Any, states: list[Tensor], *args: Any, **kwargs: Any
) -> Tensor:
    # The ranks may share one random stream here, but each head needs a dropout mask of its own.
    with seeded(draw_seed() + group.rank, states[0].device) if kwargs.get("dropout") else nullcontext():
        output, _ = attention(module, *(local_chunk(tensor, HEADS, group) for tensor in states), *args, **kwargs)
    return all_gather(output, 2, group)


def _own_heads(argument: Any, heads: int, group: Group) -> Any:
    """This rank's share of what differs by head: a sink per head, or a bias of batch x heads x query x key."""
    if not isinstance(argument, Tensor) or heads == 1:
        return argument
    dim = 0 if argument.ndim == 1 and argument.is_floating_point() else 1 if argument.ndim == 4 else None
    if dim is None or argument.shape[dim] != heads:
        return argument
    return local_chunk(pad(argument, dim, group.size), dim, group)
