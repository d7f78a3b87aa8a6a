"""The one place that says in which order a block is transformed, and in which order its wrappers then run."""

import logging
from collections.abc import Callable, Set
from functools import partial
from typing import Any

from torch import nn

from lightning_safety.distributed.mesh import Mesh
from lightning_safety.parallel.options import Options
from lightning_safety.parallel.plan.block import BlockPlan
from lightning_safety.parallel.plan.module import StackPlan
from lightning_safety.parallel.runtime.session import Runtime
from lightning_safety.parallel.transforms.branches import feed_branches
from lightning_safety.parallel.transforms.compile import Compiler
from lightning_safety.parallel.transforms.dropout import separate_dropout
from lightning_safety.parallel.transforms.experts.block import SharedExperts
from lightning_safety.parallel.transforms.float8 import convert_to_float8
from lightning_safety.parallel.transforms.fsdp import gather_for_inference, place, prefetch_inner_units, shard
from lightning_safety.parallel.transforms.long_context.ends import defer_ends
from lightning_safety.parallel.transforms.long_context.tiles import tile_mlps
from lightning_safety.parallel.transforms.precision import cast_input
from lightning_safety.parallel.transforms.quantize import pack_weights
from lightning_safety.parallel.transforms.recompute import is_recomputed, recompute, take_over_from_model
from lightning_safety.parallel.transforms.sequence import SequenceSplit, join_model_outputs, split_sequence
from lightning_safety.parallel.transforms.tensor import connect_projections, split_weights
from lightning_safety.parallel.transforms.ulysses import split_attention
from lightning_safety.parallel.transforms.unpad import drop_padding, restore_model_outputs
from lightning_safety.parallel.wrapping import wrap

log = logging.getLogger(__name__)

# Each may change a block's submodules, or put others in their place, as float8 does. It finds the block whole, on
# the device, with rank 0's values or on the meta device, and the block is split and sharded afterwards.
CONVERSIONS: list[Callable[[BlockPlan, Options], None]] = [convert_to_float8]


def transform_stack(
    plans: StackPlan, left_out: Set[nn.Parameter], runtime: Runtime, mesh: Mesh, options: Options
) -> None:
    """Only one block at a time is whole on the device. ``left_out`` are the parameters that no block shards."""
    stack, state, lockstep = plans.stack, runtime.states[plans.stack], runtime.lockstep
    sequence = SequenceSplit.of(mesh, options)
    compiler = Compiler(stack, state, options, in_parts=plans.shares_experts) if options.compile else None
    if stack.model is not None:
        take_over_from_model(stack)
    for plan in plans.blocks:
        block, is_first, is_last = plan.block, plan is plans.blocks[0], plan is plans.blocks[-1]
        pack_weights(block, options, left_out, partial(is_recomputed, block, stack, state, options))
        place((parameter for parameter in block.parameters() if parameter not in left_out), mesh, options)
        for convert in CONVERSIONS:
            convert(plan, options)

        # Inside the block.
        experts = plan.experts and SharedExperts(plan, stack, left_out, runtime, mesh, options)
        split_attention(plan, state, sequence, mesh)
        feed_branches(plan, state, sequence)
        connect_projections(plan, state, mesh)
        tile_mlps(plan, state, sequence)

        # Around the block, from the outside in: pre-hooks, which take keyword arguments, and wrappers of the forward.
        before = {
            "lockstep": lockstep.is_needed and lockstep.before_block,
            "hook warning": is_first
            and (plans.is_split or plans.drops_padding)
            and partial(runtime.split_views.look, plans),
            "gather for inference": gather_for_inference,
        }
        # Here FSDP's hooks gather the weights, and afterwards free them. The user's hooks on the block come next.
        around = {
            "experts": experts and experts.around_block,
            "cast": plan.input_dtype and cast_input(block, plan.input_dtype),
            "write audit": partial(runtime.audit.around_block, plan),
            "drop padding": plans.drops_padding and drop_padding(plan, state, runtime.padding_reads, is_first, is_last),
            "split sequence": plan.splits_sequence and split_sequence(plan, state, sequence, is_first, is_last),
            "graph break fallback": compiler and compiler.fall_back(block),
            "recompute": recompute(block, stack, state, options),
            "dropout seeds": plans.is_split and plan.has_dropout and separate_dropout(plan, state, sequence, mesh),
            "local weights": plan.tensor_parallel and split_weights(plan, left_out, mesh),
            "compile": compiler and compiler.compile(block),
        }
        hooks, wrappers = _applying(before), _applying(around)
        log.debug("%s: %s", plan.name, " > ".join([*hooks, "FSDP", *wrappers, "forward"]))

        wrap(block, *wrappers.values())
        for unit in plan.units:
            shard(block.get_submodule(unit.path), getattr(mesh, unit.mesh), left_out, options)
        for hook in reversed(hooks.values()):
            block.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)
        if lockstep.is_needed:
            block.register_forward_hook(lockstep.after_block)
    prefetch_inner_units([plan.block for plan in plans.blocks])
    if plans.splits_sequence:
        join_model_outputs(stack, state, sequence)
        defer_ends(stack, state, options.fused_loss)
    if plans.drops_padding:
        restore_model_outputs(stack, state, runtime.padding_reads, options.fused_loss)


def _applying(entries: dict[str, Any]) -> dict[str, Any]:
    """An entry that is None or False does not apply."""
    return {name: entry for name, entry in entries.items() if entry}
