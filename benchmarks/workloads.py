"""The models and the batches that the speed benchmark trains on."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import LlamaConfig

Batch = dict[str, Any]
Documents = list[list[Tensor]]  # by row
IGNORED = -100


@dataclass(frozen=True)
class Work:
    """Rows are ``full``, or hold documents of log-normal length: one each if ``padded``, and many if ``packed``."""

    vocabulary: int
    width: int
    layers: int
    heads: int
    length: int
    rows: int
    ranks: int
    precision: str
    kind: Literal["full", "padded", "packed"] = "full"
    median: int = 450
    longest: int = 2048
    options: dict[str, Any] = field(default_factory=dict)  # what a user of our strategy would add for such batches

    @property
    def config(self) -> LlamaConfig:
        return LlamaConfig(
            vocab_size=self.vocabulary,
            hidden_size=self.width,
            intermediate_size=4 * self.width,
            num_hidden_layers=self.layers,
            num_attention_heads=self.heads,
            num_key_value_heads=self.heads // 4,
            max_position_embeddings=self.length,
            tie_word_embeddings=True,
        )

    def flops(self, length: int) -> float:
        """Of a document: six per weight of a matrix, and twelve per channel of each token attended to."""
        weights = (2.5 + 12) * self.width**2 * self.layers + self.vocabulary * self.width
        return length * (6 * weights + 12 * self.width * self.layers * length / 2)

    def documents(self, rows: int, seed: int) -> Documents:
        generator = torch.Generator().manual_seed(seed)

        def draw() -> int:
            return int((self.median * (0.6 * torch.randn((), generator=generator)).exp()).clamp(2, self.longest))

        def lengths() -> list[int]:
            found = [self.length if self.kind == "full" else draw()]
            while self.kind == "packed" and sum(found) < self.length:
                found.append(draw())
            return [*found[:-1], min(found[-1], self.length - sum(found[:-1]))]

        return [[torch.randint(self.vocabulary, (n,), generator=generator) for n in lengths()] for _ in range(rows)]

    def collate(self, documents: Documents) -> Batch:
        if self.kind == "packed":
            rows = [_joined(row) for row in documents]
            return {name: torch.cat([row[name] for row in rows]) for name in rows[0]}
        tokens = [document for (document,) in documents]
        batch = {"input_ids": pad_sequence(tokens, True), "labels": pad_sequence(tokens, True, IGNORED)}
        return batch | ({"attention_mask": (batch["labels"] != IGNORED).long()} if self.kind == "padded" else {})


def flatten(documents: Documents) -> Batch:
    """The collator that a peer changes to: one row, with the bounds that variable-length attention needs."""
    everything = [document for row in documents for document in row]
    lengths = torch.tensor([0, *map(len, everything)])
    return _joined(everything) | {"cu_seq_lens_q": lengths.cumsum(0).int(), "max_length_q": int(lengths.max())}


def _joined(documents: list[Tensor]) -> Batch:
    tokens, positions = torch.cat(documents)[None], torch.cat([torch.arange(len(each)) for each in documents])[None]
    return {"input_ids": tokens, "position_ids": positions, "labels": tokens.masked_fill(positions == 0, IGNORED)}


def workloads(size: Literal["gpu", "cpu", "tiny"]) -> dict[str, Work]:
    """On a GPU the model has the shape of Llama-3.2-1B. ``tiny`` is that job at toy size."""
    llama = Work(128_256, width=2048, layers=16, heads=32, length=4096, rows=4, ranks=1, precision="bf16-mixed")
    full, packed, long = {
        "gpu": (llama, 16_384, 65_536),
        "cpu": (Work(8192, width=256, layers=4, heads=8, length=256, rows=4, ranks=2, precision="32-true"), 4096, 8192),
        "tiny": (replace(llama, vocabulary=256, width=64, layers=2, heads=4, length=32, median=8, longest=32), 64, 128),
    }[size]
    return {
        "full": full,
        "short": replace(full, vocabulary=128, width=256, layers=4, heads=8, length=128),
        "padded": replace(full, kind="padded", rows=10, length=full.longest, options={"padding_free": True}),
        "packed": replace(full, kind="packed", rows=1, length=packed),
        "long": replace(full, rows=1, length=long, options={"activation_checkpointing": "offload"}),
    }
