"""Attention over a split sequence, after DeepSpeed-Ulysses.

The ranks trade pieces until each has the whole sequence for some of the heads, call the model's own attention function
with the model's own mask, and trade back. Padding, packing, windows, soft-capping and sinks are therefore the model's
business, as ever. This sits in the attention function, so recomputation in backward runs it too.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from lightning_safety.compat.transformers_attention import implementation, redirect
from lightning_safety.control.mesh import Group
from lightning_safety.parallel.branches import attention_modules
from lightning_safety.parallel.collectives import exchange, gather, pad, piece
from lightning_safety.parallel.sequence import Cut
from lightning_safety.parallel.structure import Stack

HEADS, TOKENS = 1, 2  # the dimensions of queries, keys and values; the result has them the other way round


@dataclass(frozen=True)
class _Route:
    attention: Callable[..., Any]
    config: Any
    reads_positions: bool  # flash attention finds packed documents by their position ids, not by a mask
    stack: Stack
    cut: Cut


def check_attention(stack: Stack) -> None:
    if not any(map(attention_modules, stack.blocks.values())):
        raise ValueError(
            f"context_parallel_size splits attention, but {stack.title} has none that goes through transformers' "
            "attention interface, as with state-space and recurrent models. Train it without context parallelism."
        )


def split_attention(block: nn.Module, stack: Stack, cut: Cut) -> None:
    for module in attention_modules(block):
        config, flash = module.config, "flash" in implementation(module)
        vars(module)["_route"] = _Route(redirect(module, _attend), config, flash, stack, cut)


class _Stand:
    """An attention module as its attention function should see it: with this rank's heads."""

    def __init__(self, module: nn.Module, **changed: Any) -> None:
        self.module = module
        for name, value in changed.items():
            setattr(self, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Any]:
    route: _Route = module._route
    length, group, heads = route.stack.length, route.cut.context, query.shape[HEADS]
    if length is None:
        return route.attention(_Stand(module, config=route.config), query, key, value, *args, **kwargs)
    if kwargs.get("output_attentions"):
        raise ValueError("output_attentions=True cannot be served while the sequence is split over ranks.")

    # Each rank must get whole groups of heads: repeat the keys as little as allows that, else fully, and pad.
    key_heads = math.lcm(key.shape[HEADS], group.size) if heads % group.size == 0 else heads
    if (repeats := key_heads // key.shape[HEADS]) > 1:
        key, value = key.repeat_interleave(repeats, HEADS), value.repeat_interleave(repeats, HEADS)
    query, key, value = (
        exchange(pad(states, HEADS, group.size), HEADS, TOKENS, group).narrow(TOKENS, 0, length)
        for states in (query, key, value)
    )

    changed = {"config": route.config, "num_key_value_groups": heads // key_heads}
    if getattr(module, "sinks", None) is not None:
        changed["sinks"] = _own_heads(module.sinks, heads, group)
    args = tuple(_own_heads(argument, heads, group) for argument in args)
    kwargs = {
        name: argument if "seq" in name else _own_heads(argument, heads, group) for name, argument in kwargs.items()
    }
    kwargs.pop("cache_position", None)
    if (positions := kwargs.pop("position_ids", None)) is not None and route.reads_positions:
        kwargs["position_ids"] = gather(positions, -1, group)[..., :length]

    output, _ = route.attention(_Stand(module, **changed), query, key, value, *args, **kwargs)
    output = exchange(pad(output, 1, route.cut.pieces), 1, 2, group)
    return output.narrow(2, 0, heads).contiguous(), None


def _own_heads(argument: Any, heads: int, group: Group) -> Any:
    """This rank's share of what differs by head: a sink per head, or a bias of batch x heads x query x key."""
    if not isinstance(argument, Tensor) or heads == 1:
        return argument
    dim = 0 if argument.ndim == 1 and argument.is_floating_point() else 1 if argument.ndim == 4 else None
    return (
        argument if dim is None or argument.shape[dim] != heads else piece(pad(argument, dim, group.size), dim, group)
    )
