"""4-bit weights in files: marking them as a model is loaded, and dequantizing them as it is exported."""

import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_safety.checkpoint.hf.stored import StoredParameter
from lightning_safety.checkpoint.hf.weight_files import Weights
from lightning_safety.compat import bitsandbytes
from lightning_safety.compat.bitsandbytes import Format, Quantized
from lightning_safety.compat.torch.regions import Read, Region
from lightning_safety.compat.transformers import quantization
from lightning_safety.compat.transformers.weights import Source
from lightning_safety.parallel.four_bit import marks
from lightning_safety.parallel.four_bit.marks import Mark
from lightning_safety.parallel.four_bit.packed import Packed, entries

log = logging.getLogger(__name__)

_SETTINGS = ".quant_state.bitsandbytes__"  # in the key of a stored weight's settings
_ONE_EXPERT = re.compile(r"experts\.\d+\.")
_STATISTICS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")


def mark_stored(model: Any, settings: Any) -> None:
    """Have the weights of a model that is still in its 16-bit files quantized as they are read."""
    marks.mark_model(model, settings)
    for owner, name, weight, mark in marks.marked(model):
        if isinstance(weight, StoredParameter):
            read = partial(_transposed, weight.read) if mark.format.transposed else weight.read
            _put(owner, name, replace(mark, read=read))


def mark_loaded_experts(model: Any, settings: Any) -> None:
    """transformers has left them alone. Until the strategy packs them, they hold their dequantized values."""
    stacked = marks.stacked_experts(model)
    names = set(stacked) & set(quantization.quantized_names(model, settings, stacked) if stacked else ())
    for weight in map(model.get_parameter, names):
        form = marks.format_of(settings, weight.dtype)
        mark = Mark.of(marks.quantize(weight.detach(), form), form, weight.shape)
        marks.set_mark(weight.requires_grad_(False), mark)
        weight.copy_(mark.dequantized())
    if names:
        log.warning(
            f"The stacked experts of {type(model).__name__} are rounded to 4 bits, but take their full memory until "
            "fsdp2_safe shards them. Load the model in configure_model, and they never do."
        )


class Folder:
    """The stored tensors of a model. If it was saved in 4 bits, a weight stands for each set of codes and scales."""

    def __init__(self, stored: Mapping[str, Source]) -> None:
        self.stored, self._marks = dict(stored), dict[Read, Mark]()
        for settings in [key for key in stored if _SETTINGS in key]:
            key = settings.partition(_SETTINGS)[0]
            keys = [other for other in (settings, *(f"{key}.{name}" for name in _STATISTICS)) if other in stored]
            statistics = {other: self.stored.pop(other)[1] for other in keys}
            _, form, shape = _contents(stored[key][1], statistics)
            mark = Mark(form, shape, quantized=partial(_quantized, stored[key][1], statistics))
            read = partial(_dequantized, replace(mark, format=form._replace(dtype=torch.float32)), False)
            self.stored[key] = torch.empty(shape, dtype=torch.float32, device="meta"), read
            self._marks[read] = mark

    @property
    def is_in_4_bits(self) -> bool:
        return bool(self._marks)

    def mark_of(self, read: Read) -> Mark | None:
        return self._marks.get(read)

    def oriented(self, model: nn.Module, sources: Mapping[str, Source]) -> dict[str, Source]:
        """The sources, with those of GPT-2's layers as the architecture has them."""
        found = dict(sources)
        for name in sources.keys() & model.state_dict().keys():
            meta, read = sources[name]
            if read in self._marks and not isinstance(model.get_submodule(name.rpartition(".")[0]), nn.Linear):
                found[name] = meta.t(), partial(_transposed, read)
        return found

    def mark(self, model: Any, sources: Mapping[str, Source], settings: Any) -> None:
        """What was saved in 4 bits stays as it is, and nothing else is quantized."""
        has_experts = any(_ONE_EXPERT.search(key) and read in self._marks for key, (_, read) in self.stored.items())
        stacked = marks.stacked_experts(model) if has_experts else []
        for name in sources.keys() & dict(model.named_parameters()).keys():
            (meta, read), (path, _, attribute) = sources[name], name.rpartition(".")
            owner = model.get_submodule(path)
            if mark := self._marks.get(read):
                is_conv1d = not isinstance(owner, nn.Linear)
                form = mark.format._replace(compute_dtype=settings.bnb_4bit_compute_dtype, transposed=is_conv1d)
                _put(owner, attribute, replace(mark, format=form))
            elif name in stacked:
                # They were saved one by one. With scales in fp32, quantizing their stack gives the same values again.
                form = marks.format_of(settings, owner.get_parameter(attribute).dtype)._replace(double=False)
                _put(owner, attribute, Mark(form, meta.shape, read))
        quantization.announce(model, settings)


def _put(owner: nn.Module, name: str, mark: Mark) -> None:
    """PEFT rounds a new adapter to its layer's ``compute_dtype``, or else to the weight's, which is therefore fp32."""
    old = owner.get_parameter(name)
    if old.ndim == 2:
        vars(owner)["compute_dtype"] = mark.format.compute_dtype  # as a Linear4bit has it
    meta = torch.empty(old.shape, dtype=torch.float32 if old.ndim == 2 else old.dtype, device="meta")
    weight = StoredParameter.like(meta, partial(_dequantized, mark, mark.format.transposed, dtype=meta.dtype))
    marks.set_mark(weight, mark)
    setattr(owner, name, weight)


def _contents(data: Read, statistics: Mapping[str, Read]) -> tuple[Quantized, Format, torch.Size]:
    return bitsandbytes.from_stored(data(), {key: read() for key, read in statistics.items()})


def _quantized(data: Read, statistics: Mapping[str, Read]) -> Quantized:
    return _contents(data, statistics)[0]


def _dequantized(mark: Mark, transpose: bool, region: Region = (), dtype: torch.dtype = torch.float32) -> Tensor:
    values = mark.dequantized()
    return (values.t().contiguous() if transpose else values)[region].to(dtype)


def _transposed(read: Read, region: Region = ()) -> Tensor:
    rows, columns, *_ = *region, slice(None), slice(None)
    return read((columns, rows)).t()


def dequantized(weights: Weights) -> Weights:
    """The same weights, with each packed one as the architecture has it, in the dtype from which it was quantized."""
    names = (key.removesuffix("_codes") for key, meta in weights.metas.items() if meta.dtype == torch.uint8)
    packed = {
        name: Packed.described_by(weights.read(entries(name)[2]), weights.metas[entries(name)[0]].shape)
        for name in names
        if weights.metas.keys() >= set(entries(name))
    }
    names_by_key = {key: name for name in packed for key in entries(name)}

    def as_in_the_model(name: str, values: Tensor) -> Tensor:
        return values.t().contiguous() if packed[name].format.transposed else values

    def meta(name: str) -> Tensor:
        if name not in packed:
            return weights.metas[name]
        return as_in_the_model(name, torch.empty(packed[name].shape, dtype=packed[name].format.dtype, device="meta"))

    def read(name: str) -> Tensor:
        if name not in packed:
            return weights.read(name)
        codes, scales, state = map(weights.read, entries(name))
        return as_in_the_model(name, packed[name].dequantize(codes, scales, state, packed[name].format.dtype))

    metas = {name: meta(name) for name in (names_by_key.get(key, key) for key in weights.metas)}
    return replace(weights, metas=metas, read=read)
