"""Which weights ``plan`` and ``check`` take to be trained: all of them, or LoRA adapters on a frozen base."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import BitsAndBytesConfig

from lightning_safety.compat.transformers import quantization
from lightning_safety.parallel.four_bit.marks import mark_model
from lightning_safety.preflight.limits import USUAL_LORA_RANK


@dataclass(frozen=True)
class Tuning:
    lora_rank: int | None = None
    in_4bit: bool = False

    def quantized(self) -> "Tuning":
        """A base in 4 bits cannot be trained, so it comes with adapters."""
        return Tuning(self.lora_rank or USUAL_LORA_RANK, in_4bit=True)

    def for_config(self, config: Any) -> "Tuning":
        """A model that was stored in 4 bits is loaded so, whatever was asked for."""
        return self.quantized() if _stored_in_4bit(config) else self

    def apply(self, model: Any, dtype: torch.dtype) -> None:
        """Change a model on the meta device as the user's script would, having loaded it in ``dtype``."""
        if self.lora_rank is None:
            return
        try:
            import peft
        except ImportError:
            raise ValueError("LoRA needs PEFT. Run `pip install peft`.") from None
        for weight in filter(torch.is_floating_point, model.parameters()):
            weight.data = weight.data.to(dtype)
        if self.in_4bit:
            _quantize(model, dtype)
        with torch.device("meta"):
            peft.inject_adapter_in_model(peft.LoraConfig(r=self.lora_rank, target_modules="all-linear"), model)


def _quantize(model: Any, dtype: torch.dtype) -> None:
    qlora = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": dtype}
    try:
        settings = _stored_in_4bit(model.config) or BitsAndBytesConfig(load_in_4bit=True, **qlora)
        mark_model(model, quantization.as_object(settings))
    except ImportError:
        raise ValueError("4-bit weights need bitsandbytes. Run `pip install bitsandbytes`.") from None


def _stored_in_4bit(config: Any) -> Any:
    settings = quantization.stored_settings(config)
    return settings if settings and quantization.method(settings) == quantization.FOUR_BITS else None
