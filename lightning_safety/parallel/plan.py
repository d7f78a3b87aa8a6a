"""Which projections of a block tensor parallelism splits, and whether it can."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import nn

from lightning_safety.compat.transformers_models import tensor_parallel_plan
from lightning_safety.parallel.structure import Stack


@dataclass(frozen=True)
class Style:
    """How a projection is split."""

    dim: int  # of the weight: 0 splits the output features, 1 the input features
    rejoins: bool = False  # the neighbouring code sees all features, as it must to take a fused projection apart


Plan = dict[nn.Module, Style]

# None leaves a module whole. Its gradient is still summed where it sees only part of the heads.
STYLES = {
    "colwise": Style(0),
    "rowwise": Style(1),
    "colwise_gather_output": Style(0, rejoins=True),
    "rowwise_split_input": Style(1, rejoins=True),
    "replicate": None,
}
# transformers' other names for the same things.
_SYNONYMS = {
    "colwise_rep": "colwise_gather_output",
    "rowwise_rep": "rowwise_split_input",
    "replicated_with_grad_allreduce": "replicate",
    "mla_kv_a_proj": "replicate",
    "sequence_parallel": "replicate",
}


def resolve_plan(stack: Stack, overrides: Mapping[str, str], shared: set[nn.Parameter]) -> Plan:
    """The model's own plan for the stack's blocks, with the user's entries over it."""
    own = {} if stack.model is None else tensor_parallel_plan(stack.model)
    entries = [*own.items(), *overrides.items()]
    plan = {}
    for name, module in _modules(stack):
        chosen = next((style for pattern, style in reversed(entries) if _matches(name, pattern)), "replicate")
        if (style := _style(chosen, name)) and shared.isdisjoint(module.parameters()):
            split_parameters(module, style, name)
            plan[module] = style
    return plan


def check_overrides(overrides: Mapping[str, str], stacks: Sequence[Stack]) -> None:
    names = [name for stack in stacks for name, _ in _modules(stack)]
    for pattern, style in overrides.items():
        _style(style, pattern)
        if not any(_matches(name, pattern) for name in names):
            raise ValueError(
                f"tensor_parallel_plan has the entry {pattern!r}, which matches no module inside a block. Write it "
                "like 'layers.*.mlp.up_proj'. Embeddings and heads need none: they are sharded over all ranks."
            )


def check_divisible(stack: Stack, plan: Plan, size: int) -> None:
    """Refuse a size that would cut through a head, or leave the ranks with pieces of different widths."""
    counts = {}
    for name, module in _modules(stack):
        head_size = getattr(module, "head_dim", None) or getattr(module, "head_size", None)
        for child_name, child in module.named_children():
            if style := plan.get(child):
                width = _base(child).weight.shape[style.dim]
                counts[f"{width} features in {name}.{child_name}"] = width
                if style == Style(0) and isinstance(head_size, int) and stack.base is not None:
                    counts |= _heads(stack.base.config)
    if misfits := [what for what, count in counts.items() if count % size]:
        common = math.gcd(*counts.values())
        sizes = " or ".join(str(fit) for fit in range(1, min(common, 64) + 1) if common % fit == 0)
        raise ValueError(
            f"tensor_parallel_size={size} does not divide {stack.title}'s {min(misfits, key=counts.__getitem__)}. "
            f"Use {sizes}, or split the sequence with context_parallel_size={size}."
        )


def split_parameters(projection: nn.Module, style: Style, name: str = "") -> dict[nn.Parameter, int | None]:
    """For each parameter of a linear layer and its LoRA adapters: the dimension to split, or None to keep it whole."""
    base = _base(projection)
    dims: dict[nn.Parameter, int | None] = {}
    for path, parameter in projection.named_parameters():
        half = path.lower().partition(".")[0]
        if isinstance(base, nn.Linear) and (parameter is base.weight or parameter is base.bias):
            affected = True
        elif isinstance(base, nn.Linear) and half in ("lora_a", "lora_b"):
            affected = half == ("lora_b", "lora_a")[style.dim]
        else:
            raise ValueError(
                f"Tensor parallelism splits linear layers and their plain LoRA adapters, but {name} "
                f"({type(projection).__name__}) has the parameter {path}. Give it and its partners the style "
                "'replicate' in tensor_parallel_plan, or use context_parallel_size instead."
            )
        dims[parameter] = style.dim if affected and style.dim < parameter.ndim else None
    return dims


def _base(projection: nn.Module) -> nn.Linear:
    return getattr(projection, "base_layer", projection)  # type: ignore[return-value]


def _heads(config: object) -> dict[str, int]:
    kinds = {"attention heads": "num_attention_heads", "key/value heads": "num_key_value_heads"}
    counts = {kind: getattr(config, attribute, None) for kind, attribute in kinds.items()}
    return {f"{count} {kind}": count for kind, count in counts.items() if isinstance(count, int)}


def _modules(stack: Stack) -> Iterator[tuple[str, nn.Module]]:
    for name, block in stack.blocks.items():
        yield from block.named_modules(prefix=name)


def _matches(name: str, pattern: str) -> bool:
    """Whether the name ends as the pattern does. A star stands for one part of the name."""
    parts, wanted = name.split("."), pattern.split(".")
    return len(parts) >= len(wanted) and all(map(fnmatchcase, reversed(parts), reversed(wanted)))


def _style(name: str, where: str) -> Style | None:
    if not isinstance(name, str) or (known := _SYNONYMS.get(name, name)) not in STYLES:
        raise ValueError(
            f"The tensor-parallel plan gives {where} the unknown style {name!r}. In tensor_parallel_plan, give it "
            f"one of {', '.join(STYLES)}."
        )
    return STYLES[known]
