"""Exact or refused: proving a layout before the real model is touched, and saying what would work if it fails."""

import warnings
from collections.abc import Iterator
from dataclasses import replace

from torch import nn

from lightning_safety.compat.transformers.config import attention_of
from lightning_safety.distributed.mesh import Mesh, build_mesh
from lightning_safety.parallel.four_bit.marks import marked
from lightning_safety.parallel.options import Options
from lightning_safety.parallel.plan.module import StackPlan, make_plan
from lightning_safety.parallel.transforms.fsdp import check_weights
from lightning_safety.preflight.proof import Inexact, Unproved, prove
from lightning_safety.preflight.twin import needs_other_attention

PROVED, UNPROVED = "verified", "unproved"


def verify(module: nn.Module, mesh: Mesh, options: Options) -> list[str]:
    """A start-up line for each model that the layout splits.

    An inexact one raises a ``ValueError`` on every rank. Of those that could not be tried, rank 0 warns.
    """
    check_weights(module, mesh)  # the ranks must have the same module to take the same path from here
    try:
        lines = list(_prove_all(module, mesh, options))
    except Inexact as fault:
        working = [name_layout(other) + note for other, note in _alternatives(options) if _works(module, mesh, other)]
        proved = "These are proved exact" + " but for float8" * bool(options.float8)
        remedy = f"{proved}: {'; '.join(working)}. Or train" if working else "Train"
        rest = "with data parallelism alone" + ", and without padding_free" * options.padding_free
        raise ValueError(f"{fault}. {remedy} {rest}.") from fault.__cause__
    gaps = [line for line in lines if line.startswith(UNPROVED)]
    if gaps and mesh.topology.rank == 0:
        warnings.warn(
            f"This layout is {'; '.join(gaps)}. The run goes on, but its update may differ from one process's. Compare "
            "the losses of its first steps with those under data parallelism alone, or train with that. "
            "verify=False leaves out the proof and this warning.",
            stacklevel=1,
        )
    return lines


def name_layout(options: Options) -> str:
    names = ["tensor_parallel_size", "sequence_parallel", "context_parallel_size"]
    names += ["expert_parallel_size", "padding_free"]
    chosen = [f"{name}={value}" for name in names if (value := getattr(options, name)) is not getattr(Options, name)]
    return ", ".join(chosen) or "data parallelism"


def _prove_all(module: nn.Module, mesh: Mesh, options: Options) -> Iterator[str]:
    by_model: dict[object, list[StackPlan]] = {}
    for plan in make_plan(module, options).stacks:
        if plan.is_split or plan.drops_padding or plan.shares_experts or not options.needs_proof:
            by_model.setdefault(plan.stack.model, []).append(plan)
    for plans in by_model.values():
        title = plans[0].stack.title
        try:
            yield f"{PROVED}: {title} {_prove_model(plans, mesh, options)}"
        except Unproved as gap:
            yield f"{UNPROVED}: {name_layout(options)} could not be tried on a twin of {title}: {gap}"
        except Inexact as fault:
            message = f"{title} is not exact with {name_layout(options)}: in a small twin, {fault}"
            raise Inexact(message) from fault.__cause__


def _prove_model(plans: list[StackPlan], mesh: Mesh, options: Options) -> str:
    if (model := plans[0].stack.model) is None:
        raise Unproved("it is not a Hugging Face model")
    styles = {module: style for plan in plans for module, style in plan.styles.items()}
    own = replace(
        options,
        padding_free=any(plan.drops_padding for plan in plans),
        expert_parallel_size=options.expert_parallel_size if any(plan.shares_experts for plan in plans) else 1,
    )
    covered = prove(model, styles, mesh, own)
    agrees = "matches one process" if options.float8 else "is exact"  # which a run in float8 never is
    if idle := [part.name for plan in plans for part in plan.blocks if part.block not in covered]:
        raise Unproved(f"text alone does not reach {idle[0]}; what it does reach {agrees}")
    unlike = {
        ", without float8": bool(options.float8),
        f", in 32-true in place of {options.precision}": options.precision != "32-true",
        ", unquantized": any(marked(model)),
        ", uncompiled": options.compile,
        f", with eager attention in place of {attention_of(model.config)}": needs_other_attention(model.config),
    }
    return f"{agrees} with {name_layout(options)} on a small twin{''.join(filter(unlike.get, unlike))}"


def _alternatives(options: Options) -> list[tuple[Options, str]]:
    """Layouts that spread each batch over as many ranks."""
    size = options.tensor_parallel_size * options.context_parallel_size
    plain = replace(options, tensor_parallel_size=1, context_parallel_size=1, sequence_parallel=False)
    others = [replace(plain, tensor_parallel_size=size), replace(plain, context_parallel_size=size)]
    found = [(other, "") for other in others if other != options and size > 1]
    if options.padding_free and size > 1:
        found.insert(0, (replace(options, padding_free=False), ""))
    if options.expert_parallel_size > 1 and (other := replace(options, expert_parallel_size=1)).needs_proof:
        found.insert(0, (other, ""))
    if options.tensor_parallel_plan and options.tensor_parallel_size > 1:
        found.insert(0, (replace(options, tensor_parallel_plan={}), " without your tensor_parallel_plan"))
    return found


def _works(module: nn.Module, mesh: Mesh, options: Options) -> bool:
    try:
        topology = options.topology(mesh.topology.rank, mesh.topology.world_size)  # it may leave the experts no ranks
        other_mesh = mesh if topology == mesh.topology else build_mesh(topology, mesh.device)
        return all(line.startswith(PROVED) for line in _prove_all(module, other_mesh, options))
    except (Inexact, ValueError):
        return False
