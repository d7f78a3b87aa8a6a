"""Dropout: peers draw the same numbers for what they share, and different ones for what they split."""

import random
from functools import partial
from typing import Any

import torch
from torch import nn

from lightning_safety.control.mesh import Mesh
from lightning_safety.control.seeds import draw_seed, seed_torch
from lightning_safety.parallel.sequence import Cut
from lightning_safety.parallel.structure import Stack
from lightning_safety.parallel.styles import COLWISE, Plan
from lightning_safety.parallel.wrapping import Forward, around


def separate_dropout(block: nn.Module, plan: Plan, stack: Stack, cut: Cut, mesh: Mesh) -> None:
    """Reseed wherever the activations go from shared to split, or back. Peers enter the block with the same stream."""
    if not any(map(_drops, block.modules())):
        return
    seeds = random.Random()

    def switch(width_is_split: bool, *_: Any) -> None:
        if block.training and not torch.compiler.is_compiling():
            stream = (0 if stack.length is None else cut.index) * mesh.tensor.size + mesh.tensor.rank * width_is_split
            seed_torch(seeds.getrandbits(48) + stream, mesh.device)

    for projection in filter(plan.__contains__, block.modules()):
        projection.register_forward_hook(partial(switch, plan[projection] == COLWISE))

    @around(block)
    def forward(inner: Forward, *args: Any, **kwargs: Any) -> Any:
        if not block.training:
            return inner(*args, **kwargs)
        seeds.seed(draw_seed())
        afterwards = draw_seed()
        switch(False)
        output = inner(*args, **kwargs)
        seed_torch(afterwards, mesh.device)
        return output


def _drops(module: nn.Module) -> bool:
    if isinstance(module, nn.Dropout):
        return module.p > 0
    return any("drop" in name and isinstance(rate, float) and rate > 0 for name, rate in vars(module).items())
