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
from lightning_safety.parallel.runtime.writes import audit_writes
from lightning_safety.parallel.transforms.branches import feed_branches
from lightning_safety.parallel.transforms.compile import Compiler
from lightning_safety.parallel.transforms.dropout import separate_dropout
from lightning_safety.parallel.transforms.fsdp import gather_for_inference, shard
from lightning_safety.parallel.transforms.precision import cast_input
from lightning_safety.parallel.transforms.recompute import recompute, take_over_from_model
from lightning_safety.parallel.transforms.sequence import SequenceSplit, join_model_outputs, split_sequence
from lightning_safety.parallel.transforms.tensor import connect_projections, split_weights
from lightning_safety.parallel.transforms.ulysses import split_attention
from lightning_safety.parallel.transforms.weights import place
from lightning_safety.parallel.wrapping import wrap

log = logging.getLogger(__name__)

# Each may change a block's submodules, or put others in their place, as quantization does. It finds the block whole, on
# the device, with rank 0's values or on the meta device, and the block is split and sharded afterwards.
CONVERSIONS: list[Callable[[BlockPlan, Options], None]] = []


def transform_stack(
    plans: StackPlan, left_out: Set[nn.Parameter], runtime: Runtime, mesh: Mesh, options: Options
) -> None:
    """Only one block at a time is whole on the device. ``left_out`` are the parameters that no block shards."""
    stack, state, lockstep = plans.stack, runtime.states[plans.stack], runtime.lockstep
    sequence = SequenceSplit.of(mesh, options)
    compiler = Compiler(stack, state, options) if options.compile else None
    if stack.model is not None:
        take_over_from_model(stack)
    for plan in plans.blocks:
        block, is_first, is_last = plan.block, plan is plans.blocks[0], plan is plans.blocks[-1]
        place((parameter for parameter in block.parameters() if parameter not in left_out), mesh, options)
        for convert in CONVERSIONS:
            convert(plan, options)

        # Inside the block.
        split_attention(plan, state, sequence, mesh)
        feed_branches(plan, state, sequence)
        connect_projections(plan, state, mesh)

        # Around the block, from the outside in. An entry that is None or False does not apply.
        before = {
            "lockstep": lockstep.is_needed and lockstep.before_block,
            "hook warning": is_first and plans.is_split and partial(runtime.split_views.look, plans.stack),
            "gather for inference": gather_for_inference,
            "cast": plan.input_dtype and cast_input(block, plan.input_dtype),
        }
        # Here FSDP's hooks gather the weights, and afterwards free them. The user's hooks on the block come next.
        around = {
            "write audit": audit_writes(plan, state),
            "split sequence": plan.splits_sequence and split_sequence(plan, state, sequence, is_first, is_last),
            "graph break fallback": compiler and compiler.fall_back(block),
            "recompute": recompute(block, stack, state, options),
            "dropout seeds": plans.is_split and plan.has_dropout and separate_dropout(plan, state, sequence, mesh),
            "local weights": plan.tensor_parallel and split_weights(plan, left_out, mesh),
            "compile": compiler and compiler.compile(block),
        }
        after = {"lockstep": lockstep.is_needed and lockstep.after_block}
        _install(plan, *map(_applying, (before, around, after)), partial(_shard, plan, left_out, mesh, options))
    if plans.splits_sequence:
        join_model_outputs(stack, state, sequence)


def _applying(entries: dict[str, Any]) -> dict[str, Any]:
    return {name: entry for name, entry in entries.items() if entry}


def _shard(plan: BlockPlan, left_out: Set[nn.Parameter], mesh: Mesh, options: Options) -> None:
    for unit in plan.units:
        shard(plan.block.get_submodule(unit.path), getattr(mesh, unit.mesh), left_out, options)


def _install(
    plan: BlockPlan, before: dict[str, Any], around: dict[str, Any], after: dict[str, Any], fsdp: Callable[[], None]
) -> None:
    """``before`` are pre-hooks that take keyword arguments, ``around`` wrappers of the forward, and ``after`` hooks."""
    wrap(plan.block, *around.values())
    fsdp()
    for hook in reversed(before.values()):
        plan.block.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)
    for hook in after.values():
        plan.block.register_forward_hook(hook)
    log.debug("%s: %s", plan.name, " > ".join([*before, "FSDP", *around, "forward", *after]))
