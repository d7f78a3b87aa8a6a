"""Which weights ``plan`` and ``check`` take to be trained: all of them, or LoRA adapters on a frozen base."""

from dataclasses import dataclass
from typing import Any

import torch

from lightning_safety.preflight.limits import USUAL_LORA_RANK


@dataclass(frozen=True)
class Tuning:
    lora_rank: int | None = None
    in_4bit: bool = False

    def quantized(self) -> "Tuning":
        """A base in 4 bits cannot be trained, so it comes with adapters."""
        return Tuning(self.lora_rank or USUAL_LORA_RANK, in_4bit=True)

    def apply(self, model: Any, dtype: torch.dtype) -> None:
        """Change a model on the meta device as the user's script would, having loaded it in ``dtype``."""
        if self.lora_rank is None:
            return
        if self.in_4bit:
            raise ValueError("Quantized weights cannot be sharded.")
        try:
            import peft
        except ImportError:
            raise ValueError("LoRA needs PEFT. Install it with: pip install peft") from None
        for weight in filter(torch.is_floating_point, model.parameters()):
            weight.data = weight.data.to(dtype)
        with torch.device("meta"):
            peft.inject_adapter_in_model(peft.LoraConfig(r=self.lora_rank, target_modules="all-linear"), model)
