"""Tokens on their way to the ranks that hold their experts, and back.

A round has three all-to-alls: the number of tokens for each expert, the tokens, and the results. The routing weights
stay with the sender, which applies them, so the router's gradient is that of one process. No token is dropped, and no
buffer has a row that the grouped products would leave unwritten.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_safety.distributed.collectives import all_to_all, all_to_all_rows
from lightning_safety.distributed.mesh import Group
from lightning_safety.distributed.sync_check import RanksOutOfStep
from lightning_safety.parallel.wrapping import Forward

_UNLIKE = "With expert_parallel_size, ranks run their experts for each other's tokens, but they differ in {}."
_ADAPTERS = (
    "the adapters that are active on those experts. Switch adapters on every rank at once, with as many batches on "
    "each, or keep target_parameters off the experts"
)
_RECOMPUTING = (
    "whether this block is recomputed. Keep the model in the same mode, train() or eval(), on every rank, and fill a "
    "key/value cache under torch.no_grad()"
)


class Offer(NamedTuple):
    """What a rank tells each of the others, beside its counts."""

    adapters: int  # a checksum of their state
    width: int = 0  # of a token, or 0 from a rank that has none to send and only serves
    needs_gradient: bool = False
    is_recomputed: bool = False


class Round(NamedTuple):
    """What the ranks have agreed on. A rank that only serves does as the others do."""

    sent: list[int]  # the tokens for each rank
    received: list[int]
    counts: Tensor  # of those received, by sender and expert
    width: int  # 0 if all ranks only serve
    needs_gradient: bool
    is_recomputed: bool
    has_servers: bool


@dataclass(frozen=True)
class Dispatcher:
    group: Group
    held: int  # the experts of each rank
    dtype: torch.dtype  # in which tokens travel

    def agree(self, choices: Tensor, offer: Offer) -> Round:
        """The first all-to-all, and the one wait for the device: the others need their sizes on the host."""
        size, flat = self.group.size, choices.flatten().long()
        total = self.held * size
        counts = flat.new_zeros(total + 1).scatter_add_(0, flat.clamp(max=total), torch.ones_like(flat))
        fields = torch.tensor([offer] * size, dtype=flat.dtype, device="cpu").to(flat.device, non_blocking=True)
        told = torch.cat([counts[:total].view(size, self.held), fields], 1)
        heard = all_to_all(told, 0, 0, self.group)
        tables = torch.stack([told, heard]).tolist()
        sent, received = ([sum(row[: self.held]) for row in table] for table in tables)
        offers = [Offer(*row[self.held :]) for row in tables[1]]
        senders = [each for each in offers if each.width]
        if senders and len({each.adapters for each in offers}) > 1:
            raise RanksOutOfStep(_UNLIKE.format(_ADAPTERS))
        if len({each.is_recomputed for each in senders}) > 1:
            raise RanksOutOfStep(_UNLIKE.format(_RECOMPUTING))
        _, width, needs_gradient, is_recomputed = map(max, zip(*offers, strict=True))
        counts = heard[:, : self.held]
        return Round(sent, received, counts, width, needs_gradient > 0, is_recomputed > 0, len(senders) < size)

    def route(self, experts: Forward, agreed: Round, hidden: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        """What all experts together would return, given the forward of this rank's own."""
        order = choices.flatten().argsort(stable=True)[: sum(agreed.sent)]  # a choice of no expert stays here
        returned = self._exchange(experts, agreed, hidden[order // choices.shape[-1]].to(self.dtype))
        rows = returned.new_zeros(choices.numel(), returned.shape[-1]).index_copy_(0, order, returned)
        return (rows.unflatten(0, choices.shape) * weights.unsqueeze(-1)).sum(1).to(hidden.dtype)

    def serve(self, experts: Forward, agreed: Round) -> Tensor:
        """Take part without tokens. The result is empty, but backward must pass through it."""
        nothing = agreed.counts.new_zeros(0, agreed.width, dtype=self.dtype)
        return self._exchange(experts, agreed, nothing) if agreed.width else nothing

    def _exchange(self, experts: Forward, agreed: Round, rows: Tensor) -> Tensor:
        """``rows`` are sorted by expert."""
        if agreed.needs_gradient and not rows.requires_grad:
            rows = rows.detach().requires_grad_()  # backward's all-to-all needs every rank
        tokens = all_to_all_rows(rows, agreed.sent, agreed.received, self.group)
        numbers = torch.arange(self.held, device=tokens.device).repeat(self.group.size)
        choices = numbers.repeat_interleave(agreed.counts.flatten(), output_size=len(tokens))
        results = _apply(experts, tokens, choices).to(self.dtype)
        return all_to_all_rows(results, agreed.received, agreed.sent, self.group)


def _apply(experts: Forward, tokens: Tensor, choices: Tensor) -> Tensor:
    """Each token's one expert, unweighted."""
    if not len(tokens):  # without a row, the result may be cut off from the graph, and this rank from backward
        return _apply(experts, torch.cat([tokens, tokens.new_zeros(1, tokens.shape[1])]), choices.new_zeros(1))[:0]
    return experts(tokens, choices[:, None], tokens.new_ones(len(tokens), 1))
