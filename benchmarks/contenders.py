"""The ways to train one model that the speed benchmark compares. All use FSDP2, the same dtypes and fused AdamW."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import Tensor
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama import modeling_llama

from lightning_safety import FSDP2SafeStrategy, safety_callbacks


class Plain(L.LightningModule):
    """All that ``fsdp2_safe`` needs."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.config = config

    def configure_model(self) -> None:
        torch.manual_seed(0)
        with self.trainer.strategy.root_device:
            self.model = LlamaForCausalLM(self.config)

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        return self.model(**batch, use_cache=False).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-5, fused=True)


class Stock(Plain):
    """Sharded as Lightning's documentation shows."""

    def configure_model(self) -> None:
        super().configure_model()
        self.speed_up()
        dtype = torch.bfloat16 if self.trainer.precision == "bf16-mixed" else torch.float32
        policy = MixedPrecisionPolicy(dtype, torch.float32)
        for unit in (*self.model.model.layers, self.model):
            fully_shard(unit, mesh=self.device_mesh["data_parallel"], mp_policy=policy)

    def speed_up(self) -> None:
        pass


class Liger(Stock):
    """Liger's norms, rotary embedding, MLP and fused loss."""

    def speed_up(self) -> None:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama(model=self.model)


class HandCompiled(Stock):
    """``torch.compile`` on each block, on the last norm and on the loss."""

    def speed_up(self) -> None:
        for part in (*self.model.model.layers, self.model.model.norm):
            part.forward = torch.compile(part.forward, fullgraph=True)
        self.model.loss_function = torch.compile(_next_token_loss, fullgraph=True)


def _next_token_loss(logits: Tensor, labels: Tensor, **_: Any) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), F.pad(labels[:, 1:], (0, 1), value=-100).flatten())


@dataclass(frozen=True)
class Contender:
    module: Callable[[LlamaConfig], L.LightningModule]
    options: dict[str, Any] | None = None  # of our strategy, which then runs with all callbacks
    holds_fp32_logits: bool = False  # and so gets half the rows on a GPU

    @contextmanager
    def trainer_arguments(self, ranks: int) -> Iterator[dict[str, Any]]:
        if self.options is None:
            strategy = ModelParallelStrategy(data_parallel_size=ranks, tensor_parallel_size=1)
            unpatched = dict(vars(modeling_llama))
            yield {"strategy": strategy, "callbacks": []}
            # Liger's changes must not outlive its turn. New names stay: they are the compiler's, for its cached graphs.
            vars(modeling_llama).update(unpatched)
        else:
            yield {"strategy": FSDP2SafeStrategy(**self.options), "callbacks": safety_callbacks()}


CONTENDERS = {
    "stock": Contender(Stock, holds_fp32_logits=True),
    "liger": Contender(Liger),
    "hand-compiled": Contender(HandCompiled),
    "ours-default": Contender(Plain, {}, holds_fp32_logits=True),
    "ours": Contender(Plain, {"fused_loss": True, "compile": True}),
}
