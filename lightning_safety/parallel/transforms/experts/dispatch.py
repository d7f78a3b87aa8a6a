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


class Terms(NamedTuple):
    """What the ranks of a round must have in common."""

    is_recomputed: bool
    adapters: int  # a checksum


class _Header(NamedTuple):
    """What a rank tells each of the others, beside its counts."""

    is_recomputed: int
    adapters: int
    width: int  # of a token, or 0 from a rank that has none to send and only serves
    needs_gradient: int


@dataclass(frozen=True)
class Dispatcher:
    group: Group
    held: int  # the experts of each rank
    dtype: torch.dtype  # in which tokens travel

    def route(self, experts: Forward, hidden: Tensor, choices: Tensor, weights: Tensor, terms: Terms) -> Tensor:
        """What all experts together would return, given the forward of this rank's own."""
        total, flat = self.held * self.group.size, choices.flatten().long()
        counts = flat.new_zeros(total + 1).scatter_add_(0, flat.clamp(max=total), torch.ones_like(flat))
        order = flat.argsort(stable=True)  # a choice of no expert comes last, and stays here
        returned = self._round(experts, hidden[order // choices.shape[-1]], counts[:total], terms)
        rows = returned.new_zeros(len(flat), returned.shape[-1]).index_copy_(0, order[: len(returned)], returned)
        return (rows.unflatten(0, choices.shape) * weights.unsqueeze(-1)).sum(1).to(hidden.dtype)

    def serve(self, experts: Forward, device: torch.device, terms: Terms) -> Tensor:
        """Take part without tokens. The result is empty, but backward must pass through it."""
        counts = torch.zeros(self.held * self.group.size, dtype=torch.int64, device=device)
        return self._round(experts, torch.zeros(0, 0, device=device), counts, terms)

    def _round(self, experts: Forward, rows: Tensor, counts: Tensor, terms: Terms) -> Tensor:
        """``rows`` are sorted by expert, and ``counts`` says how many each expert gets."""
        group, header = self.group, _Header(*terms, rows.shape[-1], rows.requires_grad)
        fields = torch.tensor([header] * group.size, dtype=counts.dtype, device="cpu")
        told = torch.cat([counts.view(group.size, self.held), fields.to(counts.device, non_blocking=True)], 1)
        heard = all_to_all(told, 0, 0, group)
        tables = torch.stack([told, heard]).tolist()  # the one wait for the device: an all-to-all needs its sizes
        sent, received = ([sum(row[: self.held]) for row in table] for table in tables)
        headers = [_Header(*row[self.held :]) for row in tables[1]]
        _check_alike(headers)
        if not (width := max(each.width for each in headers)):
            return rows

        rows = rows[: sum(sent)].to(self.dtype).view(sum(sent), width)
        if any(each.needs_gradient for each in headers) and not rows.requires_grad:
            rows = rows.detach().requires_grad_()  # backward's all-to-all needs every rank
        tokens = all_to_all_rows(rows, sent, received, group)
        numbers = torch.arange(self.held, device=tokens.device).repeat(group.size)
        choices = numbers.repeat_interleave(heard[:, : self.held].flatten(), output_size=len(tokens))
        return all_to_all_rows(_apply(experts, tokens, choices).to(self.dtype), received, sent, group)


def _apply(experts: Forward, tokens: Tensor, choices: Tensor) -> Tensor:
    """Each token's one expert, unweighted."""
    if not len(tokens):  # without a row, the result may be cut off from the graph, and this rank from backward
        return _apply(experts, torch.cat([tokens, tokens.new_zeros(1, tokens.shape[1])]), choices.new_zeros(1))[:0]
    return experts(tokens, choices[:, None], tokens.new_ones(len(tokens), 1))


def _check_alike(headers: list[_Header]) -> None:
    if len({each.adapters for each in headers}) > 1:
        raise RanksOutOfStep(_UNLIKE.format(_ADAPTERS))
    if len({each.is_recomputed for each in headers}) > 1:
        raise RanksOutOfStep(_UNLIKE.format(_RECOMPUTING))
