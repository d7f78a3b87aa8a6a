"""Experts under tensor parallelism: each rank holds some of them, and serves the tokens that were routed to those."""

from typing import Any

import torch
from torch import Tensor

from lightning_safety.compat.experts import allow_skipping, skips
from lightning_safety.distributed.collectives import all_reduce
from lightning_safety.distributed.mesh import Group
from lightning_safety.parallel.wrapping import Forward, Signature, around


def divide_experts(experts: Any, group: Group, is_recomputed: bool) -> None:
    """The module runs as ever, but for the choices that fall on this rank's experts.

    To pick those out, the host must wait for their number. To skip the others in the kernel it need not, but their
    rows then take up memory. So they are skipped wherever the rows are not kept for backward.
    """
    signature = Signature(experts)
    experts.num_experts = held = experts.num_experts // group.size
    allow_skipping(experts)

    @around(experts)
    def forward(inner: Forward, *args: Any, **kwargs: Any) -> Tensor:
        hidden, choices, weights = map(signature.named(args, kwargs).__getitem__, signature.names)
        mine = choices // held == group.rank
        if skips(experts) and (is_recomputed or not torch.is_grad_enabled()):
            return all_reduce(inner(hidden, torch.where(mine, choices % held, held), weights * mine), group)
        # The first choice is always served, if only with weight 0: an idle rank would miss backward's collectives.
        served = torch.cat([mine.new_ones(1), mine.flatten()[1:]]).nonzero()
        tokens = served.flatten() // choices.shape[-1]
        output = inner(hidden[tokens], choices.flatten()[served] % held, (weights * mine).flatten()[served])
        return all_reduce(output.new_zeros(hidden.shape).index_add(0, tokens, output), group)
