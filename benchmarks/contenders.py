"""The ways to train one model that the speed benchmark compares. All use FSDP2, the same dtypes and fused AdamW."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import Tensor
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, LlamaConfig, LlamaForCausalLM
from transformers.models.llama import modeling_llama
from workloads import Work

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

    recomputes = False

    def configure_model(self) -> None:
        super().configure_model()
        self.speed_up()
        for layer in self.model.model.layers if self.recomputes else ():
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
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
            part.forward = torch.compile(part.forward, fullgraph=torch.cuda.is_available())
        self.model.loss_function = torch.compile(_next_token_loss, fullgraph=True)


def _next_token_loss(logits: Tensor, labels: Tensor, **_: Any) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), F.pad(labels[:, 1:], (0, 1), value=-100).flatten())


def _attend_by_document(
    _: Any, query: Tensor, key: Tensor, value: Tensor, *__: Any, **given: Any
) -> tuple[Tensor, None]:
    """What a peer adds by hand for a flattened batch."""
    bounds, longest = given["cu_seq_lens_q"], given["max_length_q"]
    if not query.is_cuda:
        return _attend_on_cpu(query, key, value, bounds), None
    states = (tensor[0].transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
    return varlen.varlen_attn(*states, bounds, bounds, longest, longest, **_VARLEN_OPTIONS)[None], None


@torch.compiler.disable
def _attend_on_cpu(query: Tensor, key: Tensor, value: Tensor, bounds: Tensor) -> Tensor:
    documents = zip(*(tensor.split(bounds.diff().tolist(), 2) for tensor in (query, key, value)), strict=True)
    outputs = [F.scaled_dot_product_attention(*states, is_causal=True, enable_gqa=True) for states in documents]
    return torch.cat([output.transpose(1, 2) for output in outputs], 1)


AttentionInterface.register("by_document", _attend_by_document)
if torch.cuda.is_available():
    from torch.nn.attention import varlen

    _KNOWN = inspect.signature(varlen.varlen_attn).parameters  # they differ between torch 2.10, 2.11 and 2.13
    _VARLEN_OPTIONS = {"is_causal": True, "window_size": (-1, 0), "enable_gqa": True}
    _VARLEN_OPTIONS = {name: value for name, value in _VARLEN_OPTIONS.items() if name in _KNOWN}


@dataclass(frozen=True)
class Contender:
    module: Callable[[LlamaConfig], L.LightningModule]
    options: dict[str, Any] | None = None  # of our strategy, which then runs with all callbacks
    holds_fp32_logits: bool = False  # and so gets half the rows on a GPU
    flattens: bool = False  # has changed its collator, and added variable-length attention

    def build(self, work: Work) -> L.LightningModule:
        config = work.config
        if self.flattens:
            config._attn_implementation = "by_document"
        module = self.module(config)
        module.recomputes = "activation_checkpointing" in work.options
        return module

    @contextmanager
    def trainer_arguments(self, work: Work) -> Iterator[dict[str, Any]]:
        if self.options is None:
            strategy = ModelParallelStrategy(data_parallel_size=work.ranks, tensor_parallel_size=1)
            unpatched = dict(vars(modeling_llama))
            yield {"strategy": strategy, "callbacks": []}
            # Liger's changes must not outlive its turn. New names stay: they are the compiler's, for its cached graphs.
            vars(modeling_llama).update(unpatched)
        else:
            yield {"strategy": FSDP2SafeStrategy(**self.options | work.options), "callbacks": safety_callbacks()}


CONTENDERS = {
    "stock": Contender(Stock, holds_fp32_logits=True),
    "liger": Contender(Liger),
    "hand-compiled": Contender(HandCompiled),
    "stock-flat": Contender(Stock, holds_fp32_logits=True, flattens=True),
    "liger-flat": Contender(Liger, flattens=True),
    "hand-compiled-flat": Contender(HandCompiled, flattens=True),
    "ours-default": Contender(Plain, {}, holds_fp32_logits=True),
    "ours-fused": Contender(Plain, {"fused_loss": True}),
    "ours": Contender(Plain, {"fused_loss": True, "compile": True}),
}
