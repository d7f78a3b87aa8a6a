"""Which experts ``expert_parallel_size`` shares out, and why it cannot."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from lightning_safety.compat.experts import has_experts_interface, layers_of
from lightning_safety.parallel.plan import traits
from lightning_safety.parallel.plan.branches import Branch
from lightning_safety.parallel.plan.structure import Stack

_WITHOUT = "without expert_parallel_size, which shards the experts like any other weight"


class Experts(NamedTuple):
    """The experts of a block."""

    path: str  # of the outermost adapter, if they have any
    num_experts: int
    on_chunks: bool  # of a split sequence, each tensor-parallel rank brings other tokens


def plan_experts(block: nn.Module, branches: Mapping[nn.Module, Branch], sequence_parallel: bool) -> Experts | None:
    for path, (*_, base) in find_experts(block).items():
        kind = next(kind for branch, kind in branches.items() if base in set(branch.modules()))
        is_joined = kind & (Branch.WHOLE_SEQUENCE | Branch.ALL_GATHER)
        return Experts(path, base.num_experts, sequence_parallel and not is_joined)
    return None


def find_experts(block: nn.Module) -> dict[str, list[Any]]:
    """The block's stacks of experts that have transformers' interface, each after the adapters around it."""
    found: dict[str, list[Any]] = {}
    for path, module in block.named_modules():
        layers = list(layers_of(module))
        if path and has_experts_interface(layers[-1]) and not any(module in others for others in found.values()):
            found[path] = layers
    return found


def check_experts(stacks: Sequence[Stack], size: int) -> None:
    """Refuse a module whose experts so many ranks cannot share out. Dense models beside it are left as they are."""
    counts = {}
    for stack in stacks:
        for name, block in stack.blocks.items():
            if len(found := find_experts(block)) > 1:
                raise ValueError(
                    f"expert_parallel_size shares out one stack of experts in a block, but {name} has "
                    f"{' and '.join(found)}. Train it {_WITHOUT}."
                )
            for path, (*adapters, base) in found.items():
                counts[base.num_experts] = stack.title
                if flat := [each.parameter_name for each in adapters if each.num_experts != base.num_experts]:
                    raise ValueError(
                        f"expert_parallel_size cuts an adapter by its experts, but the one on {name}.{path}.{flat[0]} "
                        f"spans them all. Take it out of target_parameters, or train {_WITHOUT}."
                    )
    if not counts:
        raise ValueError(f"expert_parallel_size={size} {_why_none(stacks)}.")
    if misfits := [count for count in counts if count % size]:
        common = math.gcd(*counts)
        sizes = " or ".join(str(fit) for fit in range(1, common + 1) if common % fit == 0)
        raise ValueError(
            f"expert_parallel_size={size} does not divide {counts[misfits[0]]}'s {misfits[0]} experts. Use {sizes}: "
            "the ranks that are left shard each rank's experts further."
        )


def _why_none(stacks: Sequence[Stack]) -> str:
    for stack in stacks:
        for block in stack.blocks.values():
            if has_experts_interface(list(layers_of(block))[-1]):
                return "needs the blocks that call the experts, but wrap names the experts themselves. Leave wrap out"
            if any(path.endswith(traits.EXPERT_LIST) for path, _ in block.named_modules()):
                return (
                    f"needs transformers' experts interface, which the experts of {stack.title} do not have. Most "
                    "families, such as Mixtral, Qwen3-MoE and DeepSeek-V3, have it from transformers 5 on: pip install "
                    f"'transformers>=5', and leave out trust_remote_code. Or train {_WITHOUT}"
                )
    return (
        f"shares out the experts of a mixture of experts, and {stacks[0].title if stacks else 'this module'} has none. "
        "Leave it out: tensor_parallel_size and context_parallel_size split a dense model"
    )
