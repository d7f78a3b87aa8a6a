"""Dropout: a model-parallel group draws the same numbers for what it shares, and different ones for what it splits."""

from functools import partial
from typing import Any

import torch

from lightning_safety.distributed.mesh import Mesh
from lightning_safety.distributed.seeds import draw_seed, seed_torch
from lightning_safety.parallel.plan.block import BlockPlan
from lightning_safety.parallel.plan.tensor_parallel.styles import COLWISE
from lightning_safety.parallel.runtime.state import ForwardState
from lightning_safety.parallel.transforms.sequence import SequenceSplit
from lightning_safety.parallel.wrapping import Forward, Wrapper


def separate_dropout(plan: BlockPlan, state: ForwardState, split: SequenceSplit, mesh: Mesh) -> Wrapper:
    """Reseed wherever the activations go from shared to split, or back. The ranks enter the block with one stream."""
    block, seeds = plan.block, state.seeds

    def switch(width_is_split: bool, *_: Any) -> None:
        if block.training and not torch.compiler.is_compiling():
            stream = (0 if state.length is None else split.rank) * mesh.tensor.size + mesh.tensor.rank * width_is_split
            seed_torch(seeds.getrandbits(48) + stream, mesh.device)

    for path, style in plan.styles.items():
        block.get_submodule(path).register_forward_hook(partial(switch, style == COLWISE))

    def forward(inner: Forward, *args: Any, **kwargs: Any) -> Any:
        if not block.training:
            return inner(*args, **kwargs)
        seeds.seed(draw_seed())
        afterwards = draw_seed()
        switch(False)
        output = inner(*args, **kwargs)
        seed_torch(afterwards, mesh.device)
        return output

    return forward
