"""Attention over a split sequence, after DeepSpeed-Ulysses.

The ranks trade pieces until each has the whole sequence for some of the heads, call the model's own attention function
with the model's own mask, and trade back. Padding, packing, windows, soft-capping and sinks are therefore the model's
business, as ever. This sits in the attention function, so recomputation in backward runs it too.

Peers that all arrive with everything, as after a fused projection, have nothing to trade. They still divide the heads.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from lightning_safety.compat.transformers_attention import implementation, redirect
from lightning_safety.control.mesh import Group, Mesh
from lightning_safety.control.seeds import draw_seed, seeded
from lightning_safety.parallel.anatomy import attention_modules, is_attention
from lightning_safety.parallel.branches import attention_on_pieces
from lightning_safety.parallel.collectives import exchange, gather, pad, piece
from lightning_safety.parallel.sequence import ALONE, Cut
from lightning_safety.parallel.structure import Stack
from lightning_safety.parallel.styles import COLWISE, GATHER_OUTPUT, Plan

HEADS, TOKENS = 1, 2  # the dimensions of queries, keys and values; the result has them the other way round
Attention = Callable[..., tuple[Tensor, Any]]


@dataclass(frozen=True)
class _Route:
    attention: Attention
    config: Any
    reads_positions: bool  # flash attention finds packed documents by their position ids, not by a mask
    on_pieces: bool
    alike: Group  # the tensor-parallel peers, if each of them arrives with all heads
    stack: Stack
    cut: Cut


def check_attention(stack: Stack) -> None:
    if not any(is_attention(module) for block in stack.blocks.values() for module in block.modules()):
        raise ValueError(
            f"context_parallel_size splits attention, but {stack.title} has none, as with state-space and recurrent "
            "models. Train it without context parallelism."
        )


def split_attention(block: nn.Module, plan: Plan, sequence: bool, stack: Stack, cut: Cut, mesh: Mesh) -> None:
    on_pieces = attention_on_pieces(block)
    for module in attention_modules(block):
        styles = set(map(plan.get, module.children()))
        alike = mesh.tensor if GATHER_OUTPUT in styles and COLWISE not in styles else ALONE
        if sequence or alike.size > 1:
            config, flash = module.config, "flash" in implementation(module)
            attention = redirect(module, _attend, builds_masks=module not in on_pieces)
            vars(module)["_route"] = _Route(attention, config, flash, module in on_pieces, alike, stack, cut)


class _Stand:
    """An attention module as its attention function should see it: with this rank's heads."""

    def __init__(self, module: nn.Module, **changed: Any) -> None:
        self.module = module
        for name, value in changed.items():
            setattr(self, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)


def _attend(module: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, Any]:
    route: _Route = module._route
    attention, length = route.attention, route.stack.length
    if length is not None and kwargs.get("output_attentions"):
        raise ValueError("output_attentions=True cannot be served while the sequence is split over ranks.")
    if length is not None and route.on_pieces:
        kwargs.pop("cache_position", None)
        if (positions := kwargs.pop("position_ids", None)) is not None and route.reads_positions:
            kwargs["position_ids"] = gather(positions, -1, route.cut.context)[..., :length]
        attention = _by_heads(partial(_trading, attention, route.cut, length), route.cut.context)
    elif length is not None and route.cut.context.size > 1:
        attention = _by_heads(partial(_dividing, attention, route.cut.context), route.cut.context)
    if route.alike.size > 1 and not kwargs.get("output_attentions"):
        attention = _by_heads(partial(_dividing, attention, route.alike), route.alike)
    return attention(_Stand(module, config=route.config), *args, **kwargs)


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
        changed = {"sinks": own(module.sinks)} if hasattr(module, "sinks") else {}
        stand = _Stand(module, num_key_value_groups=heads // key_heads, **changed)
        kwargs = {name: argument if "seq" in name else own(argument) for name, argument in kwargs.items()}
        return share(stand, states, *map(own, args), **kwargs).narrow(2, 0, heads).contiguous(), None

    return attention


def _trading(
    attention: Attention, cut: Cut, length: int, module: Any, states: list[Tensor], *args: Any, **kwargs: Any
) -> Tensor:
    traded = [exchange(tensor, HEADS, TOKENS, cut.context).narrow(TOKENS, 0, length) for tensor in states]
    output, _ = attention(module, *traded, *args, **kwargs)
    return exchange(pad(output, 1, cut.pieces), 1, 2, cut.context)


def _dividing(
    attention: Attention, group: Group, module: Any, states: list[Tensor], *args: Any, **kwargs: Any
) -> Tensor:
    # The peers may share one random stream here, but each head needs a dropout mask of its own.
    with seeded(draw_seed() + group.rank, states[0].device) if kwargs.get("dropout") else nullcontext():
        output, _ = attention(module, *(piece(tensor, HEADS, group) for tensor in states), *args, **kwargs)
    return gather(output, 2, group)


def _own_heads(argument: Any, heads: int, group: Group) -> Any:
    """This rank's share of what differs by head: a sink per head, or a bias of batch x heads x query x key."""
    if not isinstance(argument, Tensor) or heads == 1:
        return argument
    dim = 0 if argument.ndim == 1 and argument.is_floating_point() else 1 if argument.ndim == 4 else None
    return (
        argument if dim is None or argument.shape[dim] != heads else piece(pad(argument, dim, group.size), dim, group)
    )
