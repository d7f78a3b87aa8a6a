"""Which linear layers ``float8`` converts, and why it leaves the others."""

from collections import Counter
from collections.abc import Iterator, Sequence, Set
from dataclasses import replace
from typing import Any

from torch import nn

from lightning_safety.compat.transformers.models import find_models
from lightning_safety.parallel.four_bit.marks import mark_of
from lightning_safety.parallel.options import Options
from lightning_safety.parallel.plan import traits
from lightning_safety.parallel.plan.anatomy import mentions
from lightning_safety.parallel.plan.block import BlockPlan
from lightning_safety.parallel.plan.linear import base_layer, features, linear_kind

_TILE = 16  # the kernels take only widths that are multiples of this


def spared_weights(module: nn.Module, shared: Set[nn.Parameter], float32: Set[nn.Parameter]) -> dict[nn.Parameter, str]:
    """The weights that are never converted, with the reason. A head is inside a block only if ``wrap`` put it there."""
    heads = {p for model in find_models(module) for p in {*model.parameters()} - {*model.base_model.parameters()}}
    reasons = {"shared between blocks": shared, "of a head": heads, "kept in float32": float32}
    reasons["in 4 bits"] = {weight for weight in module.parameters() if mark_of(weight)}
    return {weight: reason for reason, weights in reasons.items() for weight in weights}


def plan_float8(plan: BlockPlan, spared: dict[nn.Parameter, str], options: Options) -> BlockPlan:
    reasons = {
        path: spared.get(layer.weight) or _obstacle(path, plan, options.tensor_parallel_size)
        for path, layer in _linear_layers(plan.block)
    }
    converted = tuple(path for path, reason in reasons.items() if reason is None)
    return replace(plan, float8=converted, not_float8=tuple(filter(None, reasons.values())))


def check_float8_layers(plans: Sequence[BlockPlan], options: Options) -> None:
    if any(plan.float8 for plan in plans):
        return
    if left := _left(plans):
        found, remedy = f"it leaves all linear layers in the blocks ({left})", "Train"
        if options.tensor_parallel_size > 1:
            remedy = "Try a smaller tensor_parallel_size, or train"
    else:
        found, remedy = "this module has no blocks with linear layers", "Name their classes in wrap, or train"
    raise ValueError(f"float8={options.float8!r} would convert nothing: {found}. {remedy} without float8.")


def describe_float8(plans: Sequence[BlockPlan], options: Options) -> str:
    layers = [base_layer(plan.block.get_submodule(path)) for plan in plans for path in plan.float8]
    share = sum(layer.weight.numel() for layer in layers) / sum(
        parameter.numel() for plan in plans for parameter in plan.block.parameters()
    )
    line = (
        f"float8: this run is not exact; {len(layers)} linear layer{'s' * (len(layers) > 1)} converted "
        f"({share:.0%} of the blocks' weights), with the {options.float8_recipe} recipe"
    )
    return f"{line}; not converted: {left}" if (left := _left(plans)) else line


def _linear_layers(parent: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each one's path, and the layer under its adapters. The adapters' own layers are too thin to gain anything."""
    for name, child in parent.named_children():
        if linear_kind(child) or isinstance(base_layer(child), nn.Linear):
            yield prefix + name, base_layer(child)
        else:
            yield from _linear_layers(child, f"{prefix}{name}.")


def _obstacle(path: str, plan: BlockPlan, parts: int) -> str | None:
    parent_path, _, name = path.rpartition(".")
    parent, layer = plan.block.get_submodule(parent_path), base_layer(plan.block.get_submodule(path))
    if any(map(traits.ROUTER.search, path.split("."))):  # rounding would send tokens to other experts
        return "of a router"
    if hasattr(layer, "lora_a"):
        return "with NeMo's LoRA, which PEFT's can replace"
    kind, widths = linear_kind(layer), features(layer)
    if not (kind and widths and kind.is_plain) or "forward" in vars(layer):
        return "with a custom forward"
    if mentions(parent, f"{name} weight") and not mentions(parent, f"{name}(?! weight| bias)"):
        return "never called"  # as in torch's MultiheadAttention
    if any(width % _TILE for width in widths):
        return f"with a width that is no multiple of {_TILE}"
    if (style := plan.styles.get(path)) and widths[style.dim] % (_TILE * parts):
        return f"with a width that is no multiple of {_TILE} once it is split in {parts}"
    return None


def _left(plans: Sequence[BlockPlan]) -> str:
    counts = Counter(reason for plan in plans for reason in plan.not_float8)
    return ", ".join(f"{count} {reason}" for reason, count in counts.items())
