"""The kinds of linear layer that tensor parallelism can split, and that ``float8`` can convert."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from lightning_safety.parallel.four_bit.packed import packed_in
from lightning_safety.parallel.plan import traits
from lightning_safety.parallel.plan.anatomy import names_in_forward


@dataclass(frozen=True)
class LinearKind:
    """A layer whose forward is linear in its input, apart from ``bias``, and treats each output feature by itself."""

    output_dim: int = 0  # of its ``weight``
    per_output: tuple[str, ...] = ()  # further parameters with one row per output feature, such as scales
    output_width: str | None = None  # an attribute by which the forward shapes its result
    is_plain: bool = (
        False  # the forward multiplies by ``weight``, adds ``bias`` and does no more, so it can be replaced
    )


# By class, or by full name if the library is not to be imported. An entry holds for subclasses with the same forward.
LINEAR_KINDS: dict[type[nn.Module] | str, LinearKind] = {
    nn.Linear: LinearKind(is_plain=True),
    "transformers.pytorch_utils.Conv1D": LinearKind(output_dim=1, output_width="nf", is_plain=True),  # GPT-2
    "transformers.models.falcon.modeling_falcon.FalconLinear": LinearKind(is_plain=True),
}


def linear_kind(projection: nn.Module) -> LinearKind | None:
    """The kind of a linear layer, with adapters or without. None for any other module."""
    layer = base_layer(projection)
    for kind in type(layer).__mro__:
        if known := LINEAR_KINDS.get(kind) or LINEAR_KINDS.get(f"{kind.__module__}.{kind.__qualname__}"):
            return known
        if "forward" in vars(kind):
            break
    # A forward that nobody has vouched for passes if its code names nothing that a plain one would not.
    allowed = traits.LINEAR_CODE | (traits.INLINE_LORA_CODE if hasattr(layer, "lora_a") else set())
    return LinearKind() if isinstance(layer, nn.Linear) and set(names_in_forward(layer)) <= allowed else None


def base_layer(projection: nn.Module) -> Any:
    """The layer under a PEFT adapter."""
    return getattr(projection, "base_layer", projection)


def features(projection: nn.Module) -> tuple[int, int] | None:
    """The output and the input width of a linear layer. None for any other module."""
    if (kind := linear_kind(projection)) is None:
        return None
    packed = packed_in(base_layer(projection)).get("weight")
    shape = packed.shape if packed else base_layer(projection).weight.shape
    return shape[kind.output_dim], shape[1 - kind.output_dim]


def obstacle(projection: nn.Module) -> str | None:
    """What keeps a module from being split as a linear layer, if anything."""
    kind, layer = linear_kind(projection), base_layer(projection)
    own = {getattr(layer, name, None) for name in ("weight", "bias", *kind.per_output)} if kind else set()
    for path, parameter in projection.named_parameters():
        if kind is None or not (parameter in own or _lora_half(path)):
            return f"has the parameter {path}"
    return None if kind else "has no weight"


def split_dims(module: nn.Module, dim: int) -> dict[nn.Parameter, int | None]:
    """For each parameter, LoRA's included, the dimension to split, or None to keep it whole.

    ``dim`` is 0 to split the output features or a stack of experts, and 1 to split the input features.
    """
    dims: dict[nn.Parameter, int | None] = {}
    for path, parameter in module.named_parameters():
        affected = _lora_half(path) in (None, "ba"[dim]) and dim < parameter.ndim
        dims[parameter] = dim if affected else None
    if (kind := linear_kind(module)) and not packed_in(layer := base_layer(module)):
        dims[layer.weight] = dim ^ kind.output_dim
        dims |= {getattr(layer, name): None if dim else 0 for name in kind.per_output}
    return dims


def biases(projection: nn.Module) -> list[nn.Parameter]:
    """What the layer and its adapters add to their output."""
    return [parameter for path, parameter in projection.named_parameters() if path.rpartition(".")[2] == "bias"]


def _lora_half(path: str) -> str | None:
    return traits.LORA_HALVES.get(path.lower().partition(".")[0])
