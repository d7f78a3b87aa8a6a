"""The ways in which tensor parallelism splits a module, and what each does to its parameters."""

from dataclasses import dataclass

from torch import nn

from lightning_safety.compat.transformers_models import is_transposed_linear
from lightning_safety.parallel.anatomy import features, unadapted


@dataclass(frozen=True)
class Style:
    dim: int  # 0 splits the output features, 1 the input features
    rejoins: bool = False  # the neighbouring code sees all features, as it must to take a fused projection apart
    routed: bool = False  # the module is a stack of experts, and each peer has some of them


Plan = dict[nn.Module, Style]

COLWISE, ROWWISE = Style(0), Style(1)
GATHER_OUTPUT, SPLIT_INPUT = Style(0, rejoins=True), Style(1, rejoins=True)
EXPERTS = Style(0, rejoins=True, routed=True)

# None leaves a module whole. Its gradient is still summed where it sees only part of the heads.
STYLES = {
    "colwise": COLWISE,
    "rowwise": ROWWISE,
    "colwise_gather_output": GATHER_OUTPUT,
    "rowwise_split_input": SPLIT_INPUT,
    "replicate": None,
}
# With transformers' other names for the same things.
KNOWN_STYLES = STYLES | {
    "colwise_rep": GATHER_OUTPUT,
    "rowwise_rep": SPLIT_INPUT,
    "replicated_with_grad_allreduce": None,
    "mla_kv_a_proj": None,
    "sequence_parallel": None,
}


def width(module: nn.Module, style: Style) -> int:
    """The number of features or of experts that the peers divide."""
    return (features(module) or next(module.parameters()).shape)[style.dim]


def obstacle(projection: nn.Module) -> str | None:
    """What keeps a module from being split as a linear layer, if anything."""
    for path, parameter in projection.named_parameters():
        if not features(projection) or not (_is_own(parameter, projection) or _lora_half(path)):
            return f"has the parameter {path}"
    return None if features(projection) else "has no weight"


def split_parameters(module: nn.Module, style: Style) -> dict[nn.Parameter, int | None]:
    """For each parameter of the module and of its LoRA adapters: the dimension to split, or None to keep it whole."""
    dims: dict[nn.Parameter, int | None] = {}
    for path, parameter in module.named_parameters():
        affected = _lora_half(path) in (None, "ba"[style.dim]) and style.dim < parameter.ndim
        dims[parameter] = style.dim if affected else None
    if is_transposed_linear(base := unadapted(module)):
        dims[base.weight] = 1 - style.dim
    return dims


def _is_own(parameter: nn.Parameter, projection: nn.Module) -> bool:
    return parameter is unadapted(projection).weight or parameter is unadapted(projection).bias


def _lora_half(path: str) -> str | None:
    return {"lora_a": "a", "lora_b": "b"}.get(path.lower().partition(".")[0])
