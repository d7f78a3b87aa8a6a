"""The plan for one block. It names submodules by their paths, so that it still holds after one has been converted."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from types import MappingProxyType
from typing import Literal, NamedTuple

import torch
from torch import nn

from lightning_safety.compat.transformers.models import mask_inputs
from lightning_safety.parallel.options import Options
from lightning_safety.parallel.plan import traits
from lightning_safety.parallel.plan.anatomy import attention_modules, drops_out, is_dense_mlp
from lightning_safety.parallel.plan.branches import Branch, closing_modules, plan_branches
from lightning_safety.parallel.plan.experts import Experts, plan_experts
from lightning_safety.parallel.plan.tensor_parallel.styles import COLWISE, GATHER_OUTPUT, Style, Styles


class Attention(NamedTuple):
    """What an attention module has when it calls its attention function."""

    on_chunks: bool  # of a split sequence, only its context-parallel rank's tokens; if not, it may build its own masks
    has_all_heads: bool  # on each tensor-parallel rank, as after a fused projection


class PerToken(Enum):
    """The kinds of a block's other inputs of which each rank gets its own tokens. Masks stay whole."""

    HIDDEN = auto()  # cut as the hidden states are
    POSITIONS = auto()  # cut as the attention modules see the sequence


class Unit(NamedTuple):
    """An FSDP unit, and the field of ``Mesh`` over which it is sharded."""

    path: str
    mesh: Literal["all_ranks", "across_tensor"]


@dataclass(frozen=True)
class BlockPlan:
    name: str
    block: nn.Module
    tensor_parallel: bool
    splits_sequence: bool
    styles: Mapping[str, Style]
    branches: Mapping[str, Branch]  # empty unless the sequence is split
    scattering: frozenset[str]  # the row-wise projections of the branches that reduce-scatter
    attention: Mapping[str, Attention]  # those whose heads are shared out in the attention function
    whole_inputs: frozenset[str]  # which look like positions, but are not to be cut
    tiled: tuple[str, ...]  # the MLPs that run on a part of the tokens at a time
    has_dropout: bool
    input_dtype: torch.dtype | None  # to which the hidden states are cast on the way in
    units: tuple[Unit, ...]  # the innermost first
    experts: Experts | None  # those that expert parallelism shares out
    always_recomputed: bool  # and not only when the model's own switch says so
    float8: tuple[str, ...] = ()  # the linear layers that multiply in float8
    not_float8: tuple[str, ...] = ()  # for each of the others, the reason

    def per_token(self, argument: str) -> PerToken | None:
        """The kind of an argument. A block may take any as ``**kwargs``, so they cannot be listed."""
        if argument.endswith(traits.PER_TOKEN_INPUTS):
            return PerToken.HIDDEN
        is_cut = argument not in self.whole_inputs and any(part.on_chunks for part in self.attention.values())
        return PerToken.POSITIONS if is_cut and traits.POSITIONS.match(argument) else None


def plan_block(
    name: str, block: nn.Module, styles: Styles, sequence: bool, input_dtype: torch.dtype | None, options: Options
) -> BlockPlan:
    """``styles`` are those of the block's whole stack, and ``sequence`` says whether that splits the sequence."""
    paths = {module: path for path, module in block.named_modules()}
    branches = plan_branches(block, styles, sequence and options.sequence_parallel)
    whole = {part for branch, kind in branches.items() if kind is Branch.WHOLE_SEQUENCE for part in branch.modules()}
    scatters = [branch for branch, kind in branches.items() if Branch.REDUCE_SCATTER in kind]
    attention = {}
    for module in attention_modules(block):
        inner = set(map(styles.get, module.children()))
        has_all_heads = GATHER_OUTPUT in inner and COLWISE not in inner
        if sequence or has_all_heads:
            attention[paths[module]] = Attention(module not in whole, has_all_heads)
    return BlockPlan(
        name=name,
        block=block,
        tensor_parallel=bool(styles),
        splits_sequence=sequence,
        styles=MappingProxyType({path: styles[module] for module, path in paths.items() if module in styles}),
        branches=MappingProxyType({paths[branch]: kind for branch, kind in branches.items() if sequence}),
        scattering=frozenset(paths[part] for branch in scatters for part in closing_modules(branch, styles)),
        attention=MappingProxyType(attention),
        whole_inputs=frozenset(mask_inputs(block)),
        tiled=tuple(paths[b] for b in branches if options.activation_checkpointing == "offload" and is_dense_mlp(b)),
        has_dropout=any(map(drops_out, paths)),
        input_dtype=input_dtype,
        units=(Unit("", "across_tensor" if styles else "all_ranks"),),
        experts=plan_experts(block, branches, options.sequence_parallel) if options.expert_parallel_size > 1 else None,
        always_recomputed=bool(options.activation_checkpointing),
    )
