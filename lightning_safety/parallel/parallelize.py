"""From a plain module to one that is spread over the ranks: plan, transform, and hand over a session that runs it."""

from functools import cache

from lightning_utilities.core.rank_zero import rank_zero_info
from torch import nn

from lightning_safety.distributed.mesh import Mesh
from lightning_safety.parallel.attention_guard import guard_attention
from lightning_safety.parallel.loss.fused import fuse_loss, language_models
from lightning_safety.parallel.options import Options
from lightning_safety.parallel.plan.module import Original, make_plan
from lightning_safety.parallel.plan.summary import describe
from lightning_safety.parallel.runtime.cache import watch_calls
from lightning_safety.parallel.runtime.session import Runtime, Session
from lightning_safety.parallel.transforms.block import transform_stack
from lightning_safety.parallel.transforms.compile import check_compiler
from lightning_safety.parallel.transforms.float8 import check_float8
from lightning_safety.parallel.transforms.fsdp import check_weights, place_buffers, shard_root
from lightning_safety.parallel.transforms.precision import match_dtypes
from lightning_safety.parallel.transforms.quantize import four_bit_weights_follow, pack_weights


def parallelize(module: nn.Module, mesh: Mesh, options: Options, original: Original | None = None) -> Session:
    """Transform the module in place, on every rank. What cannot be exact raises a ``ValueError`` before any change."""
    check_weights(module, mesh)
    plan = make_plan(module, options, original)
    summary = describe(module, plan, mesh.topology, options)
    fused = language_models(module) if options.fused_loss else []
    if options.compile:
        check_compiler(mesh)
    if options.float8:
        check_float8(mesh, options)

    runtime = Runtime(plan, mesh, options)
    guard_attention()
    place_buffers(module, mesh)
    match_dtypes(module, plan, mesh.device, options)
    announce = cache(lambda line: original or rank_zero_info(f"fsdp2_safe  {line}"))
    watch_calls(module, runtime.states, announce, unpadded={each.stack for each in plan.stacks if each.drops_padding})
    with four_bit_weights_follow(module, mesh, options):
        for stack in plan.stacks:
            transform_stack(stack, plan.shared | plan.replicated, runtime, mesh, options)
        pack_weights(module, options)
        for model in fused:
            fuse_loss(model, mesh, options)
        root = shard_root(module, plan, mesh, options)
    return Session(root, runtime, mesh, options, summary)
