"""Running a block's MLP on a part of the tokens at a time, so that its wide activations never exist all at once.

Each tile is checkpointed by itself, inside FSDP's hooks, so the weights are gathered and their gradients reduced once.
Tensor parallelism's collectives run for each tile, but among ranks that have the same tokens, and so the same tiles.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_warn
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lightning_safety.parallel.plan.block import BlockPlan
from lightning_safety.parallel.plan.branches import Branch
from lightning_safety.parallel.runtime.module_hooks import has_users_hook
from lightning_safety.parallel.runtime.state import ForwardState
from lightning_safety.parallel.transforms.sequence import SequenceSplit
from lightning_safety.parallel.wrapping import Forward, around, standing_in

# An MLP's activations and their gradients are some 25 times its input. An eighth of that is less than attention needs,
# and a fixed number gives every length the same compiled graph.
TILES = 8


def tile_mlps(plan: BlockPlan, state: ForwardState, split: SequenceSplit) -> None:
    for path in plan.tiled:
        scatters = Branch.REDUCE_SCATTER in plan.branches.get(path, Branch.LOCAL)
        _tile(plan.block.get_submodule(path), state, split.tensor.size if scatters else 1)
    if plan.tiled:
        plan.block.register_forward_pre_hook(partial(_look_for_hooks, plan, state))  # outside what is compiled


def _look_for_hooks(plan: BlockPlan, state: ForwardState, *_: Any) -> None:
    """A hook may relate tokens to each other. But one rank alone may have it, and collectives need the same tiles."""
    mlps = list(map(plan.block.get_submodule, plan.tiled))
    is_hooked = any(has_users_hook(part) for mlp in mlps for part in mlp.modules() if part is not mlp)
    state.tiles = plan.tensor_parallel or not is_hooked
    if is_hooked:
        outcome = "that sees a part of the tokens at a time" if state.tiles else "the MLP runs whole, in more memory"
        rank_zero_warn(
            f"activation_checkpointing='offload' runs {type(mlps[0]).__name__} in {TILES} tiles, but there is a hook "
            f"inside, so {outcome}. Hook the MLP itself, or use activation_checkpointing=True."
        )


def _tile(mlp: nn.Module, state: ForwardState, scattered: int) -> None:
    """``scattered`` is the number of ranks over which the MLP scatters its output while the sequence is split."""

    @torch.compiler.disable  # backward has to redo a tile just as forward did it
    def checkpointed(inner: Forward, hidden: Tensor, shares: int) -> Tensor:
        return _in_tiles(partial(_checkpoint, inner, mlp, state) if torch.is_grad_enabled() else inner, hidden, shares)

    @around(mlp)
    def forward(inner: Forward, *args: Any, **kwargs: Any) -> Any:
        (hidden,) = (*args, *kwargs.values())
        shares = 1 if state.length is None else scattered
        if state.keeps_cache or not state.tiles or hidden.ndim < 2 or hidden.shape[-2] <= shares:
            return inner(hidden)
        # The backward of a whole graph recomputes each value where it is first needed, and so goes tile by tile too.
        is_in_graph = state.whole_graphs and torch.compiler.is_compiling()
        return (_in_tiles if is_in_graph else checkpointed)(inner, hidden, shares)


def _in_tiles(run: Callable[[Tensor], Tensor], hidden: Tensor, shares: int) -> Tensor:
    """A tile takes alike from each rank's share of the tokens, so that scattering it hands each rank its own."""
    by_share = hidden.unflatten(-2, (shares, -1))
    tokens = by_share.shape[-2]
    count = TILES if tokens >= TILES else int(tokens)
    sizes = [tokens // count] * (count - 1)
    tiles = by_share.split([*sizes, tokens - sum(sizes)], -2)
    return torch.cat([run(tile.flatten(-3, -2).contiguous()) for tile in tiles], -2)


def _checkpoint(inner: Forward, mlp: nn.Module, state: ForwardState, tile: Tensor) -> Tensor:
    """Backward redoes a tile outside the block's wrappers, so it brings along what they had set up."""
    length, seeds = state.length, state.seeds.getstate()
    names = ((part, name) for part in mlp.modules() for name, _ in part.named_parameters(recurse=False))
    local_weights = {(part, name): vars(part)[name] for part, name in names if name in vars(part)}

    def run(tile: Tensor) -> Tensor:
        state.seeds.setstate(seeds)
        gone = {(part, name): weight for (part, name), weight in local_weights.items() if name not in vars(part)}
        with state.as_in_forward(length, tiles=True), standing_in(gone):
            return inner(tile)

    return checkpoint(run, tile, use_reentrant=False)
