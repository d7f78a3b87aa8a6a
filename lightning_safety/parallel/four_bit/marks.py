"""Until a model is sharded, a 4-bit weight is an ordinary frozen parameter with a mark, and mostly without values.

So PEFT, the plan and the twin of ``verify`` see the model's own classes, names and shapes.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_safety.compat import bitsandbytes
from lightning_safety.compat.bitsandbytes import Format, Quantized
from lightning_safety.compat.torch.regions import Read
from lightning_safety.compat.transformers import quantization

_MARK = "_fsdp2_safe_four_bit"


@dataclass(frozen=True)
class Mark:
    """``read`` gives the values that are to be quantized, or ``quantized`` gives the result, or neither is known."""

    format: Format
    shape: torch.Size  # as it is quantized: a linear layer's rows are its outputs
    read: Read | None = None
    quantized: Callable[[], Quantized] | None = None
    is_in_memory: bool = False  # and not in a file, so that the ranks may differ

    @classmethod
    def of(cls, quantized: Quantized, form: Format, shape: torch.Size) -> "Mark":
        return cls(form, shape, quantized=lambda: quantized, is_in_memory=True)

    @property
    def has_source(self) -> bool:
        return self.read is not None or self.quantized is not None

    def whole(self) -> Quantized:
        if self.quantized is not None:
            return self.quantized()
        assert self.read is not None
        return quantize(self.read(), self.format)

    def dequantized(self) -> Tensor:
        """The whole weight, as the model computes with it."""
        (codes, scales, nested, offset), form = self.whole(), self.format
        scales = bitsandbytes.float_scales(scales, nested, offset) if form.double else scales
        codes = nn.functional.pad(codes, (0, len(scales) * form.blocksize // 2 - len(codes)))
        values = bitsandbytes.dequantize(codes, scales, form.quant_type, form.blocksize, form.dtype)
        return values[: math.prod(self.shape)].view(self.shape)


def quantize(values: Tensor, form: Format) -> Quantized:
    return bitsandbytes.with_scales(*bitsandbytes.quantize(values, form), form)


def mark_of(parameter: Tensor) -> Mark | None:
    return vars(parameter).get(_MARK)


def set_mark(parameter: Tensor, mark: Mark) -> None:
    vars(parameter)[_MARK] = mark


def marked(module: nn.Module) -> Iterator[tuple[nn.Module, str, nn.Parameter, Mark]]:
    """Each marked weight, with the module that has it and its name there."""
    for owner in module.modules():
        for name, parameter in list(owner.named_parameters(recurse=False)):
            if mark := mark_of(parameter):
                yield owner, name, parameter, mark


def oriented(values: Tensor, owner: nn.Module, form: Format) -> Tensor:
    """From how a weight is quantized to how its module has it, or back."""
    return values.t() if form.transposed and not isinstance(owner, nn.Linear) else values


def mark_model(model: Any, settings: Any = None) -> None:
    """Freeze and mark the linear layers that transformers would quantize, and stacked experts, which it would not.

    ``settings`` is a ``BitsAndBytesConfig``, by default that of the QLoRA paper. A mark gets no source here: the
    weight is quantized from its values, if it has any when it is sharded.
    """
    from transformers import BitsAndBytesConfig

    settings = settings or BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype="bfloat16"
    )
    uses = Counter(weight for owner in model.modules() for weight in owner.parameters(recurse=False))
    for name in quantization.quantized_names(model, settings, stacked_experts(model)):
        weight, owner = model.get_parameter(name), model.get_submodule(name.rpartition(".")[0])
        if uses[weight] == 1:  # a head that is the embedding has to stay so
            is_conv1d = weight.ndim == 2 and not isinstance(owner, nn.Linear)
            form = format_of(settings, weight.dtype)._replace(transposed=is_conv1d)
            set_mark(weight.requires_grad_(False), Mark(form, weight.shape[::-1] if is_conv1d else weight.shape))
    quantization.announce(model, settings)


def format_of(settings: Any, dtype: torch.dtype) -> Format:
    return Format(
        settings.bnb_4bit_quant_type, settings.bnb_4bit_use_double_quant, dtype, settings.bnb_4bit_compute_dtype
    )


def stacked_experts(module: nn.Module) -> list[str]:
    """The names of the weights that hold a matrix for each expert."""
    return [
        f"{path}.{name}"
        for path, owner in module.named_modules()
        for name, weight in owner.named_parameters(recurse=False)
        if weight.ndim == 3 and "expert" in f"{path} {type(owner).__name__}".lower() and "bias" not in name
    ]


def flat_experts(module: nn.Module) -> Iterator[nn.Parameter]:
    """Weights with the rows of all experts in one matrix, as in DBRX. Other modules slice them, so none is packed."""
    for owner in module.modules():
        if "expert" in type(owner).__name__.lower():
            own = owner.named_parameters(recurse=False)
            yield from (weight for name, weight in own if weight.ndim == 2 and "bias" not in name)
