"""A plan in a few lines, for the start of a run."""

from collections.abc import Iterable

from torch import nn

from lightning_safety.compat.transformers.models import find_models
from lightning_safety.distributed.topology import Topology
from lightning_safety.parallel.four_bit.marks import flat_experts, mark_of, marked, stacked_experts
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
    lines += _describe_four_bit(module)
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
        if counts := [each.experts.num_experts for each in split.blocks if each.experts]:
            size = options.expert_parallel_size
            parts.append(f"{counts[0]} experts shared out over {size} ranks, {counts[0] // size} on each")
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


def _describe_four_bit(module: nn.Module) -> list[str]:
    lines = []
    for model in find_models(module) or [module]:
        if not (marks := [mark for *_, mark in marked(model)]):
            continue
        kinds = {mark.format.quant_type.upper() + " with double quantization" * mark.format.double for mark in marks}
        dtypes = {str(mark.format.compute_dtype).removeprefix("torch.") for mark in marks if len(mark.shape) == 2}
        line = f"4 bits: {sum(mark.shape.numel() for mark in marks):,} weights in {' and '.join(sorted(kinds))}"
        line += "".join(f", bnb_4bit_compute_dtype {dtype}" for dtype in sorted(dtypes))
        stacks = list(map(model.get_parameter, stacked_experts(model)))
        if count := sum(stack.numel() for stack in stacks if mark_of(stack)):
            line += f"; {count:,} of them in stacked experts"
        if count := sum(stack.numel() for stack in stacks if not mark_of(stack)):
            line += (
                f"; {count:,} weights of stacked experts are NOT quantized. transformers leaves them so, whereas "
                "lightning_safety.from_pretrained quantizes those of a 16-bit model that llm_int8_skip_modules omits"
            )
        if count := sum(weight.numel() for weight in flat_experts(model)):
            line += f"; {count:,} weights of experts are NOT quantized, since the model keeps them in flat matrices"
        lines.append(line)
    return lines


def _weights(modules: Iterable[nn.Module]) -> int:
    return sum(parameter.numel() for module in modules for parameter in module.parameters())
