"""Telling whether a loss is a mean over tokens, and over how many.

That a step passed ``labels`` proves nothing: it may log the model's loss and return another. So the loss that is
differentiated is read back through autograd's graph. It is a token mean if each of its summands was divided by the
number of labels, once. A penalty on the weights may be added: the weights of the micro-batches have the mean 1, so it
still counts once.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from lightning_safety.compat.torch.graph import (
    Term,
    cross_entropy_count,
    cross_entropy_labels,
    is_noted,
    note_count,
    terms,
)
from lightning_safety.compat.transformers.models import IGNORE_INDEX, find_models
from lightning_safety.parallel.runtime.penalties import is_penalty
from lightning_safety.parallel.wrapping import Forward, Signature, around


@dataclass(frozen=True)
class TokenMean:
    """``scale`` times a mean over ``count`` tokens.

    A scale that differs between micro-batches is a weighting of the user's own, as in ``loss * tokens / all_tokens``.
    """

    count: Tensor
    scale: float = 1.0
    is_undefined: bool = False  # 0/0, whose gradient is NaN too


class LabelCounter:
    """Marks the loss of each Hugging Face model with its number of labels, and recognises token means."""

    def __init__(self, module: nn.Module) -> None:
        self._counts: list[Tensor] = []
        self._batch: list[Tensor] = []
        self._labels_are_tokens = False
        self.has_balance_loss = False  # a router's, which depends on how the batch is split
        for model in find_models(module):
            self._watch(model)

    def begin(self, batch: object) -> None:
        self._counts, self._batch = [], list(_tensors(batch))

    def token_mean(self, loss: Tensor) -> TokenMean | None:
        everything = terms(loss, is_penalty) if loss.numel() == 1 else None
        summands = [term for term in everything or () if term.count is not None or not is_penalty(term.node)]
        if not summands:
            return None
        first = summands[0]
        if len(summands) == 1 and first.count is not None and is_noted(first.node):
            return TokenMean(first.count, _scale(first))  # the usual case, whose count need not leave the device

        counts, rows = list(self._counts), len(self._batch[0]) if self._batch else None
        for term in summands:
            labels = None if is_noted(term.node) else cross_entropy_labels(term)
            # A cross-entropy with one label per row, such as a contrastive one, is no mean over tokens.
            self._labels_are_tokens |= labels is not None and labels.numel() != rows
            if labels is not None and self._labels_are_tokens:
                counts.append(labels.sum() if term.count is None else term.count)
        for count in chain(counts, _counts_in(self._batch)):
            if rows == 1 < count and any(float(divisor) == 1 for term in summands for divisor in term.divisors):
                return None  # a mean over rows, of which there happens to be one
            if not count and loss.abs() > 0 and len(terms(loss) or ()) == len(summands):
                continue  # without a penalty, the mean of nothing is 0 or NaN
            if None not in (scales := [_scale_as_mean(term, float(count)) for term in summands]):
                scale = max(abs(scale or 0.0) for scale in scales)  # not their sum, which grows with a loss's chunks
                return TokenMean(count.to(loss.device), scale, is_undefined=not count)
        return None

    def _watch(self, model: Any) -> None:
        signature = Signature(model)

        @around(model)
        def forward(inner: Forward, *args: Any, **kwargs: Any) -> Any:
            output, given = inner(*args, **kwargs), signature.named(args, kwargs)
            if given.get("labels") is None:
                return output
            loss = output[0] if isinstance(output, tuple) else output.get("loss")
            if not isinstance(loss, Tensor) or loss.ndim:
                return output
            if given.get("num_items_in_batch") is not None:  # the step has normalised it by itself
                note_count(loss, None)
                return output
            count = _count(model, loss, given)
            self._counts = [*self._counts[-3:], count]
            loss = note_count(torch.where(count > 0, loss, 0), count)  # the mean of nothing would be NaN
            if isinstance(output, tuple):
                return loss, *output[1:]
            self.has_balance_loss |= output.get("aux_loss") is not None
            output["loss"] = loss
            return output


def _scale(term: Term) -> float:
    divisor = math.prod(map(float, term.divisors))
    return math.prod(map(float, term.factors)) / divisor if divisor else math.nan


def _scale_as_mean(term: Term, count: float) -> float | None:
    """What multiplies the term, if it is a mean over ``count`` elements. People guard against a count of 0."""
    if term.count is not None:
        return _scale(term) if float(term.count) == count else None
    for index, divisor in reversed(list(enumerate(term.divisors))):
        if any(math.isclose(float(divisor), guarded, abs_tol=0.01) for guarded in (count, count or 1)):
            return _scale(replace(term, divisors=term.divisors[:index] + term.divisors[index + 1 :]))
    return None


def _count(model: Any, loss: Tensor, given: dict[str, Any]) -> Tensor:
    if (count := cross_entropy_count(loss)) is not None and count.dtype.itemsize >= 4:
        return count
    labels = given["labels"]
    if not isinstance(labels, Tensor) or labels.is_floating_point() or not (model.can_generate() or count is not None):
        return torch.full_like(loss, len(labels), dtype=torch.float32)  # a mean over samples
    if given.get("shift_labels") is not None:
        labels = given["shift_labels"]
    elif model.can_generate() and not model.config.is_encoder_decoder:
        labels = labels[..., 1:]  # nothing predicts the first token
    return (labels != given.get("ignore_index", IGNORE_INDEX)).sum().to(loss.device)


def _tensors(batch: object) -> Iterator[Tensor]:
    if isinstance(batch, Tensor) and batch.ndim:
        yield batch
    for item in batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else ():
        yield from _tensors(item)


def _counts_in(batch: list[Tensor]) -> Iterator[Tensor]:
    """The numbers of tokens that the batch's labels and masks select, with or without the shift of a causal loss."""
    for tokens in (tensor for tensor in batch if tensor.ndim == 2 and not tensor.is_floating_point()):
        for selected in (tokens.long() != IGNORE_INDEX, tokens != 0):
            yield from (selected[:, 1:].sum(), selected.sum(), selected[:, :-1].sum())
