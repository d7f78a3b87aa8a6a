"""The samples and real tokens in a batch, found without help and counted without waiting for the device."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
from torch import Tensor

from lightning_safety.compat.transformers.models import IGNORE_INDEX


@dataclass(frozen=True)
class Rows:
    """Rows of tokens: which of them are real, and each one's position in its document if the batch says so."""

    real: Tensor
    positions: Tensor | None = None


def find_rows(batch: Any, pad_token_id: int | None = None) -> list[Rows]:
    """Every ``*input_ids`` or ``tokens`` entry of a batch, however nested, or else the ids that a tuple begins with."""
    named = [_named_rows(fields, name, pad_token_id) for fields in _records(batch) for name in _token_names(fields)]
    return named or _unnamed_rows(batch)


def count_samples(batch: Any) -> int | None:
    """The rows of each record that has tokens, or else the length of the first tensor or list of texts."""
    records = [(fields, _token_names(fields)) for fields in _records(batch)]
    if rows := [len(torch.atleast_2d(fields[names[0]])) for fields, names in records if names]:
        return sum(rows)
    # A short list, or one that begins with ids, is a batch's fields, as in (inputs, targets).
    if _is_list_of_like_tensors(batch) and len(batch) > 3 and not _unnamed_rows(batch):
        return None
    return _first_length(batch)


def _fields(value: Any) -> Mapping | None:
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return value._asdict()
    return None


def _parts(value: Any) -> list:
    if (fields := _fields(value)) is not None:
        return list(fields.values())
    if not isinstance(value, list | tuple) or (value and all(isinstance(part, int | float) for part in value[:4])):
        return []
    return list(value)


def _records(value: Any) -> Iterator[Mapping]:
    if (fields := _fields(value)) is not None:
        yield fields
    for part in _parts(value):
        if not isinstance(part, Tensor | str):
            yield from _records(part)


def _first_length(value: Any) -> int | None:
    if isinstance(value, Tensor):
        return len(value) if value.ndim and not value.is_nested else None
    parts = _parts(value)
    if isinstance(value, list | tuple) and parts and isinstance(parts[0], str):
        return len(parts)
    for part in parts:
        if _is_list_of_like_tensors(part):
            return _confirmed_length(part, parts)
        if (length := _first_length(part)) is not None:
            return length
    return None


def _is_list_of_like_tensors(value: Any) -> bool:
    if not isinstance(value, list | tuple) or not all(isinstance(part, Tensor) for part in value):
        return False
    return _fields(value) is None and len({(part.ndim, part.dtype) for part in value}) == 1


def _confirmed_length(tensors: Sequence[Tensor], beside: list) -> int | None:
    """They may be one for each sample, as a detector's images, or views of the whole batch. The targets tell."""
    others = [part for part in beside if not _is_list_of_like_tensors(part)]
    lengths = {len(part) if isinstance(part, list | tuple) else _first_length(part) for part in others}
    confirmed = {len(tensors), _first_length(tensors[0])} & lengths - {None}
    return confirmed.pop() if len(confirmed) == 1 else None


def _is_ids(value: Any) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.dtype in (torch.int32, torch.int64) and not value.is_nested


def _token_names(fields: Mapping) -> list[str]:
    names = [name for name in fields if isinstance(name, str) and name.endswith("input_ids")] or ["tokens"]
    return [name for name in names if _is_ids(fields.get(name)) and fields[name].ndim]


def _named_rows(fields: Mapping, name: str, pad_token_id: int | None) -> Rows:
    ids, prefix = fields[name], name.removesuffix("input_ids").removesuffix("tokens")

    def beside(suffix: str) -> Tensor | None:
        value = fields.get(prefix + suffix)
        return value if isinstance(value, Tensor) and value.shape == ids.shape else None

    mask = beside("attention_mask")
    real = mask != 0 if mask is not None else ~_trailing_padding(ids, beside("labels"), pad_token_id)
    return Rows(real, beside("position_ids"))


def _trailing_padding(ids: Tensor, labels: Tensor | None, pad_token_id: int | None) -> Tensor:
    """A causal model needs no mask for padding on the right, so many batches have none."""
    filler = torch.zeros_like(ids, dtype=torch.bool) if pad_token_id is None else ids == pad_token_id
    if labels is not None and ids.shape[-1] > 1:
        # Collators pad with tokens that the config does not name, and the pad token often ends documents too. So a
        # repeated last token is padding as well, and a token with a label never is.
        last = ids[..., -1:]
        filler = (filler | ((ids == last) & (ids[..., -2:-1] == last))) & (labels == IGNORE_INDEX)
    return (~filler).flip(-1).cumsum(-1).flip(-1) == 0


def _unnamed_rows(batch: Any) -> list[Rows]:
    ids, second, *_ = [*batch, None, None] if isinstance(batch, list | tuple) else [batch, None]
    if not _is_ids(ids) or ids.ndim != 2:
        return []
    if not isinstance(second, Tensor) or second.shape != ids.shape or not ids.numel():
        return [Rows(torch.ones_like(ids, dtype=torch.bool))]
    return [Rows((second != 0) | ~_is_mask(second, ids))]


def _is_mask(second: Tensor, ids: Tensor) -> Tensor:
    """Tells (ids, mask) from (ids, targets), which may be zeros and ones too. A mask hides tails, or a pad token."""
    hidden = second == 0
    hides_tails = ~hidden[:, 0].any() & (hidden[:, :-1] <= hidden[:, 1:]).all()
    is_pad = ids == ids.masked_fill(~hidden, -1).max()
    hides_a_pad_token = (is_pad | ~hidden).all() & ~is_pad.all()
    return (hidden | (second == 1)).all() & (hides_tails | hides_a_pad_token)
