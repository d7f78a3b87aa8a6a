"""From a plain module to one that is spread over the ranks."""

from functools import cache
from typing import NamedTuple

import torch
from lightning_utilities.core.rank_zero import rank_zero_info
from torch import nn

from lightning_safety.control.mesh import Mesh
from lightning_safety.parallel.attention_guard import guard_attention
from lightning_safety.parallel.branches import attention_on_pieces, feed_branches
from lightning_safety.parallel.cache import watch_calls
from lightning_safety.parallel.compile import Compiler, check_compiler
from lightning_safety.parallel.context import split_attention
from lightning_safety.parallel.dropout import separate_dropout
from lightning_safety.parallel.float32 import embeds_in_float32, float32_weights, spare_from_autocast
from lightning_safety.parallel.layout import Split, describe, lay_out
from lightning_safety.parallel.loss import fuse_loss, language_models
from lightning_safety.parallel.options import Options
from lightning_safety.parallel.recompute import recompute, take_over_from_model
from lightning_safety.parallel.sequence import Cut, split_sequence
from lightning_safety.parallel.session import Session
from lightning_safety.parallel.shard import Root, cast_hidden_states, cast_inputs_of_own_layers, shard, unshardable
from lightning_safety.parallel.structure import Stack, find_stacks, shared_parameters
from lightning_safety.parallel.styles import Plan
from lightning_safety.parallel.tensor import connect_projections, split_weights
from lightning_safety.parallel.weights import check_weights, keep_norm_dtypes, place, place_buffers


class Original(NamedTuple):
    """What a twin takes over from the model that it stands for, so that both are split alike."""

    plan: Plan
    dtype: torch.dtype


def parallelize(module: nn.Module, mesh: Mesh, options: Options, original: Original | None = None) -> Session:
    """Transform the module in place, on every rank. What cannot be exact raises a ``ValueError`` before any change."""
    plan, dtype = original or (None, options.compute_dtype)
    check_weights(module, mesh)
    stacks = find_stacks(module, options.wrap)
    shared, whole = shared_parameters(module, stacks), unshardable(module, dtype)
    in_float32 = float32_weights(module, dtype)
    splits = lay_out(stacks, shared, options, plan)
    summary = describe(module, splits, mesh.topology, options)
    fused = language_models(module) if options.fused_loss else []
    if options.compile:
        check_compiler(mesh)

    guard_attention()
    place_buffers(module, mesh)
    if options.compute_dtype.itemsize == 2:
        keep_norm_dtypes(module)
    if options.is_mixed:
        spare_from_autocast(module, in_float32, mesh.device)
    elif options.compute_dtype.itemsize == 2:
        cast_inputs_of_own_layers(module, dtype)
    watch_calls(module, stacks, cache(lambda line: original or rank_zero_info(f"fsdp2_safe  {line}")))
    inside_blocks = {p for stack in stacks for block in stack.blocks.values() for p in block.parameters()}
    outside_blocks = [p for p in module.parameters() if p not in inside_blocks or p in shared or p in whole]
    del inside_blocks  # each block's full weights are to be freed as soon as it is sharded

    for stack, split in splits.items():
        if stack.model is not None and not embeds_in_float32(stack, in_float32):
            cast_hidden_states(next(iter(stack.blocks.values())), options.compute_dtype)
        _transform(stack, split, shared | whole, mesh, options)
    for model in fused:
        fuse_loss(model, mesh, options)
    place(outside_blocks, mesh, options, in_float32)
    root = Root(module)
    shard(root, mesh.all_ranks, whole, options)
    return Session(root, stacks, mesh, options, summary)


def _transform(stack: Stack, split: Split, left_out: set[nn.Parameter], mesh: Mesh, options: Options) -> None:
    """Each step goes around the ones before it. Only one block at a time is whole on the device."""
    blocks, cut = list(stack.blocks.values()), Cut.of(mesh, options)
    compiler = Compiler(stack, options) if options.compile else None
    if stack.model is not None:
        take_over_from_model(stack)
    for block in blocks:
        place((parameter for parameter in block.parameters() if parameter not in left_out), mesh, options)
        if compiler:
            compiler.compile(block)
        split_attention(block, split.plan, split.sequence, stack, cut, mesh)
        scattering = feed_branches(block, split.plan, stack, cut) if split.sequence else set()
        if split.plan:
            connect_projections(block, split.plan, scattering, stack, mesh)
            split_weights(block, split.plan, left_out, mesh)
        if split.plan or split.sequence:
            separate_dropout(block, split.plan, stack, cut, mesh)
        recompute(block, stack, options)
        if compiler:
            compiler.allow_breaks(block)
        shard(block, mesh.across_tensor if split.plan else mesh.all_ranks, left_out, options)
    if split.sequence:
        split_sequence(stack, cut, positioned=set(filter(attention_on_pieces, blocks)))
