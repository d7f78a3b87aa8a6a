"""Which modules of a block tensor parallelism splits, and whether it can."""

import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

from torch import nn

from lightning_safety.compat.transformers.models import setting, tensor_parallel_plan
from lightning_safety.parallel.plan import traits
from lightning_safety.parallel.plan.linear import obstacle
from lightning_safety.parallel.plan.structure import Stack
from lightning_safety.parallel.plan.tensor_parallel.inference import complete_styles
from lightning_safety.parallel.plan.tensor_parallel.styles import COLWISE, KNOWN_STYLES, STYLES, Style, Styles, width


def resolve_styles(stack: Stack, overrides: Mapping[str, str], shared: set[nn.Parameter], size: int) -> Styles:
    """The user's entries, over the model's own plan, over what the structure of the blocks suggests."""
    styles: dict[nn.Module, Style | None] = {**_default_styles(stack, size), **_entries(stack, overrides)}
    chosen = {}
    for name, module in _modules(stack):
        if (style := styles.get(module)) and shared.isdisjoint(module.parameters()):
            if not style.routed and (problem := obstacle(module)):
                raise ValueError(
                    f"Tensor parallelism splits linear layers and their plain LoRA adapters, but {name} "
                    f"({type(module).__name__}) {problem}. Give it and its partners the style 'replicate' in "
                    "tensor_parallel_plan, or use context_parallel_size instead."
                )
            chosen[module] = style
    return chosen


def check_overrides(overrides: Mapping[str, str], stacks: Sequence[Stack]) -> None:
    names = [name for stack in stacks for name, _ in _modules(stack)]
    for pattern, style in overrides.items():
        if not isinstance(style, str) or style not in KNOWN_STYLES:
            raise ValueError(
                f"tensor_parallel_plan gives {pattern} the unknown style {style!r}. Use one of {', '.join(STYLES)}."
            )
        if not any(_matches(name, pattern) for name in names):
            raise ValueError(
                f"tensor_parallel_plan has the entry {pattern!r}, which matches no module inside a block. Write it "
                "like 'layers.*.mlp.up_proj'. Embeddings and heads need none: they are sharded over all ranks."
            )


def check_divisible(stack: Stack, styles: Styles, size: int) -> None:
    """Refuse a size that would cut through a head, or leave the ranks with parts of different widths."""
    counts = {}
    for name, module in _modules(stack):
        head_size = next(filter(None, (getattr(module, attribute, None) for attribute in traits.HEAD_SIZE)), None)
        for child_name, child in module.named_children():
            if style := styles.get(child):
                counts[f"{width(child, style)} features in {name}.{child_name}"] = width(child, style)
                if style == COLWISE and isinstance(head_size, int) and stack.base is not None:
                    counts |= _heads(getattr(module, "config", stack.base.config))
    if misfits := [what for what, count in counts.items() if count % size]:
        common = math.gcd(*counts.values())
        sizes = " or ".join(str(fit) for fit in range(1, min(common, 64) + 1) if common % fit == 0)
        raise ValueError(
            f"tensor_parallel_size={size} does not divide {stack.title}'s {min(misfits, key=counts.__getitem__)}. "
            f"Use {sizes}, or split the sequence with context_parallel_size={size}."
        )


def _default_styles(stack: Stack, size: int) -> Styles:
    if stack.model is None:
        return {}
    entries = _entries(stack, tensor_parallel_plan(stack.model))
    own = {module: style for module, style in entries.items() if style and not isinstance(module, nn.Embedding)}
    # Nothing is inferred for a tower that text does not reach, since the proof runs on text.
    if "input_ids" not in inspect.signature(stack.base.forward).parameters:
        return own
    hidden = setting(stack.base.config, "hidden_size")
    styles: Styles = {}
    for block in stack.blocks.values():
        styles |= complete_styles(block, own, hidden, size)
    return own | styles


def _entries(stack: Stack, patterns: Mapping[str, str]) -> dict[nn.Module, Style | None]:
    """The last entry that matches counts. A style that only transformers knows leaves its module whole."""
    return {
        module: KNOWN_STYLES.get(style)
        for name, module in _modules(stack)
        for pattern, style in patterns.items()
        if _matches(name, pattern)
    }


def _heads(config: object) -> dict[str, int]:
    kinds = {"attention heads": "num_attention_heads", "key/value heads": "num_key_value_heads"}
    counts = {kind: setting(config, attribute) for kind, attribute in kinds.items()}
    return {f"{count} {kind}": count for kind, count in counts.items() if isinstance(count, int)}


def _modules(stack: Stack) -> Iterator[tuple[str, nn.Module]]:
    for name, block in stack.blocks.items():
        yield from block.named_modules(prefix=name)


def _matches(name: str, pattern: str) -> bool:
    """Whether the name ends as the pattern does. A star stands for one part of the name."""
    parts, wanted = name.split("."), pattern.split(".")
    return len(parts) >= len(wanted) and all(map(fnmatchcase, reversed(parts), reversed(wanted)))
