"""A plan in a few lines, for the start of a run."""

from collections.abc import Iterable

from torch import nn

from lightning_safety.distributed.topology import Topology
from lightning_safety.parallel.options import Options
from lightning_safety.parallel.plan.branches import Branch
from lightning_safety.parallel.plan.float8 import describe_float8
from lightning_safety.parallel.plan.module import Plan


def describe(module: nn.Module, plan: Plan, topology: Topology, options: Options) -> list[str]:
    replicas = f" in {topology.replicate_size} replicas" if topology.replicate_size > 1 else ""
    lines = [
        f"mesh: {topology.world_size} rank{'s' * (topology.world_size > 1)} = data {topology.data_size}{replicas} x "
        f"context {topology.context_size} x tensor {topology.tensor_size}"
    ]
    lines += describe_stacks(plan, options)
    total = sum(parameter.numel() for parameter in module.parameters())
    trained = sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)
    kept, used = (str(dtype).removeprefix("torch.") for dtype in (options.master_dtype, options.compute_dtype))
    lines.append(
        f"precision: {options.precision}; {trained:,} of {total:,} weights trained, kept in {kept}"
        f"{' on the host' * options.cpu_offload} and used in {used}"
    )
    if count := sum(parameter.numel() for parameter in plan.float32):
        lines[-1] += f", but for {count:,} that transformers keeps in float32, which every rank holds whole"
    if options.float8:
        lines.append(describe_float8([block for stack in plan.stacks for block in stack.blocks], options))
    return lines


def describe_stacks(plan: Plan, options: Options) -> list[str]:
    lines = []
    chunks = options.context_parallel_size * (options.tensor_parallel_size if options.sequence_parallel else 1)
    for split in plan.stacks:
        stack, styles = split.stack, split.styles
        name, first = next(iter(stack.blocks.items()))
        parts = [f"{len(stack.blocks)} x {type(first).__name__} sharded"]
        if styles:
            share = _weights(styles) / _weights(stack.blocks.values())
            size = options.tensor_parallel_size
            parts.append(f"{len(styles)} projections split in {size} ({share:.0%} of the weights)")
        if split.splits_sequence:
            parts.append(f"sequence split in {chunks}")
            branches = (
                (each.block.get_submodule(p), kind) for each in split.blocks for p, kind in each.branches.items()
            )
            whole = {type(branch).__name__ for branch, kind in branches if kind is Branch.WHOLE_SEQUENCE}
            parts += [f"joined for {name}" for name in sorted(whole)]
        if options.tensor_parallel_size * options.context_parallel_size > 1 and not split.is_split:
            parts.append("not split")
        if options.padding_free:
            parts.append("padding dropped" if split.drops_padding else "padding kept")
        if options.activation_checkpointing or stack.asks_to_recompute(first):
            manner = {"selective": " selectively", "offload": " from inputs on the host"}
            parts.append("recomputed" + manner.get(str(options.activation_checkpointing), ""))
        if any(plan.tiled for plan in split.blocks):
            parts.append("MLP in tiles")
        lines.append(f"{name.rpartition('.')[0] or stack.title}: {', '.join(parts)}")
    return lines


def _weights(modules: Iterable[nn.Module]) -> int:
    return sum(parameter.numel() for module in modules for parameter in module.parameters())
