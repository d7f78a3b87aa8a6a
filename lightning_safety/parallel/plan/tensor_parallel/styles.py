"""The ways in which tensor parallelism splits a module."""

from dataclasses import dataclass

from torch import nn

from lightning_safety.parallel.plan.linear import features


@dataclass(frozen=True)
class Style:
    dim: int  # 0 splits the output features, 1 the input features
    rejoins: bool = False  # the neighbouring code sees all features, as it must to take a fused projection apart
    routed: bool = False  # the module is a stack of experts, and each rank has some of them


Styles = dict[nn.Module, Style]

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
    """The number of features or of experts that the ranks divide."""
    return (features(module) or next(module.parameters()).shape)[style.dim]
