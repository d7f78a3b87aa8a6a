"""Deciding what is split how, refusing what cannot be, and saying so in a few lines."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import nn

from lightning_safety.control.topology import Topology
from lightning_safety.parallel.branches import whole_branches
from lightning_safety.parallel.context import check_attention
from lightning_safety.parallel.float32 import float32_weights
from lightning_safety.parallel.options import Options
from lightning_safety.parallel.plan import check_divisible, check_overrides, resolve_plan
from lightning_safety.parallel.recompute import model_asks
from lightning_safety.parallel.sequence import check_splittable
from lightning_safety.parallel.structure import Stack
from lightning_safety.parallel.styles import Plan


@dataclass(frozen=True)
class Split:
    """What peers divide among them in one stack. The rest, each of them computes in full."""

    plan: Plan = field(default_factory=dict)
    sequence: bool = False


def lay_out(
    stacks: list[Stack], shared: set[nn.Parameter], options: Options, plan: Plan | None = None
) -> dict[Stack, Split]:
    """Split every stack that can be. A trained Hugging Face model must be; a frozen one, or a plain module, may not."""
    if options.tensor_parallel_size > 1:
        check_overrides(options.tensor_parallel_plan, stacks)
    for model in {stack.model for stack in stacks} - {None}:
        shared = shared | float32_weights(model, options.compute_dtype)
    splits, refusals = {}, []
    for stack in stacks:
        try:
            splits[stack] = _split(stack, stacks, shared, options, plan)
        except ValueError as refusal:
            if stack.model is not None and any(parameter.requires_grad for parameter in stack.model.parameters()):
                raise
            splits[stack] = Split()
            refusals.append(refusal)

    if refusals and not any(split.plan or split.sequence for split in splits.values()):
        raise refusals[0]
    if options.tensor_parallel_size > 1 and not any(split.plan for split in splits.values()):
        raise ValueError(
            f"tensor_parallel_size={options.tensor_parallel_size} would split nothing: "
            f"{stacks[0].title if stacks else 'this module'} has no tensor-parallel plan, and none of that size "
            "could be inferred. Try a size that divides its heads and widths, give a plan as "
            "tensor_parallel_plan={'layers.*.mlp.up_proj': 'colwise', ...}, or train without tensor parallelism."
        )
    if options.splits_sequence and not stacks:
        raise ValueError(
            "context_parallel_size splits the layers of a Hugging Face model, and this module has none. Train it "
            "without context parallelism."
        )
    return splits


def _split(stack: Stack, stacks: list[Stack], shared: set[nn.Parameter], options: Options, given: Plan | None) -> Split:
    plan: Plan = {}
    if given is not None:
        plan = {m: given[m] for block in stack.blocks.values() for m in block.modules() if m in given}
    elif options.tensor_parallel_size > 1:
        plan = resolve_plan(stack, options.tensor_parallel_plan, shared, options.tensor_parallel_size)
        check_divisible(stack, plan, options.tensor_parallel_size)
    if options.splits_sequence:
        check_splittable(stack, stacks, options)
    if options.context_parallel_size > 1:
        check_attention(stack)
    return Split(plan, options.splits_sequence)


def describe(module: nn.Module, splits: dict[Stack, Split], topology: Topology, options: Options) -> list[str]:
    replicas = f" in {topology.replicate_size} replicas" if topology.replicate_size > 1 else ""
    lines = [
        f"mesh: {topology.world_size} rank{'s' * (topology.world_size > 1)} = data {topology.data_size}{replicas} x "
        f"context {topology.context_size} x tensor {topology.tensor_size}"
    ]
    lines += describe_stacks(splits, options)
    total = sum(parameter.numel() for parameter in module.parameters())
    trained = sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)
    kept, used = (str(dtype).removeprefix("torch.") for dtype in (options.master_dtype, options.compute_dtype))
    lines.append(
        f"precision: {options.precision}; {trained:,} of {total:,} weights trained, kept in {kept}"
        f"{' on the host' * options.cpu_offload} and used in {used}"
    )
    if count := sum(parameter.numel() for parameter in float32_weights(module, options.compute_dtype)):
        lines[-1] += f", but for {count:,} that transformers keeps in float32, which every rank holds whole"
    return lines


def describe_stacks(splits: dict[Stack, Split], options: Options) -> list[str]:
    lines = []
    pieces = options.context_parallel_size * (options.tensor_parallel_size if options.sequence_parallel else 1)
    for stack, split in splits.items():
        name, first = next(iter(stack.blocks.items()))
        parts = [f"{len(stack.blocks)} x {type(first).__name__} sharded"]
        if split.plan:
            share = _weights(split.plan) / _weights(stack.blocks.values())
            size = options.tensor_parallel_size
            parts.append(f"{len(split.plan)} projections split in {size} ({share:.0%} of the weights)")
        if split.sequence:
            parts.append(f"sequence split in {pieces}")
            whole = {type(branch).__name__ for block in stack.blocks.values() for branch in whole_branches(block)}
            parts += [f"joined for {name}" for name in sorted(whole)]
        if options.tensor_parallel_size * options.context_parallel_size > 1 and split == Split():
            parts.append("not split")
        if options.activation_checkpointing or model_asks(first, stack):
            parts.append("recomputed selectively" if options.activation_checkpointing == "selective" else "recomputed")
        lines.append(f"{name.rpartition('.')[0] or stack.title}: {', '.join(parts)}")
    return lines


def _weights(modules: Iterable[nn.Module]) -> int:
    return sum(parameter.numel() for module in modules for parameter in module.parameters())
