"""What ``fused_loss`` saves, on two CPU ranks: the most that tensors hold during a step.

python benchmarks/memory.py
"""

import logging
import warnings
from typing import Any

import lightning as L
import torch
from contenders import Plain
from meters import PeakMemory, keep_tensors_from_gloo
from torch.utils.data import DataLoader
from transformers import LlamaConfig

from lightning_safety import FSDP2SafeStrategy

MIB = 2**20


def measure(vocabulary: int, length: int, **options: Any) -> PeakMemory:
    """One row on each rank."""
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=vocabulary, max_position_embeddings=length, **sizes)
    row = torch.randint(vocabulary, (1, length), generator=torch.Generator().manual_seed(0))
    memory = PeakMemory(step=2)  # the first one allocates the optimizer's state
    L.Trainer(
        strategy=FSDP2SafeStrategy(**options),
        accelerator="cpu",
        devices=2,
        max_steps=2,
        callbacks=memory,
        use_distributed_sampler=False,
        **dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False),
    ).fit(Plain(config), DataLoader([{"input_ids": row, "labels": row}] * 2, batch_size=None))
    return memory


def main() -> None:
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning\\.")
    keep_tensors_from_gloo()
    peak, logits = measure(128_000, 4096, fused_loss=True).peak, 128_000 * 4096 * 4
    if torch.distributed.get_rank() == 0:
        print(f"4,096 tokens, vocabulary 128,000: peak {peak / MIB:,.0f} MiB, {peak / logits:.0%} of the fp32 logits")


if __name__ == "__main__":
    main()
