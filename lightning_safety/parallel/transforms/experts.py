"""Experts under tensor parallelism: each rank holds some of them, and serves the tokens that were routed to those."""

from typing import Any

import torch
from torch import Tensor

from lightning_safety.distributed.collectives import all_reduce
from lightning_safety.distributed.mesh import Group
from lightning_safety.parallel.wrapping import Forward, Signature, around


def divide_experts(experts: Any, group: Group) -> None:
    """The module runs as ever, but on a list of tokens that have one local expert each."""
    signature = Signature(experts)
    experts.num_experts = held = experts.num_experts // group.size

    @around(experts)
    def forward(inner: Forward, *args: Any, **kwargs: Any) -> Tensor:
        hidden, choices, weights = map(signature.named(args, kwargs).__getitem__, signature.names)
        mine = choices.flatten() // held == group.rank
        # The first choice is always served, if only with weight 0: an idle rank would miss backward's collectives.
        served = torch.cat([mine.new_ones(1), mine[1:]]).nonzero()
        tokens = served.flatten() // choices.shape[-1]
        output = inner(hidden[tokens], choices.flatten()[served] % held, (weights.flatten() * mine)[served])
        return all_reduce(output.new_zeros(hidden.shape).index_add(0, tokens, output), group)
