"""What ``fused_loss`` and context parallelism save, on two CPU ranks: the most that tensors hold during a step.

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
SPLIT = {"fused_loss": True, "context_parallel_size": 2}


def measure(vocabulary: int, length: int, **options: Any) -> PeakMemory:
    """One row on each rank, or one that the two ranks share."""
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
    lines = [f"4,096 tokens, vocabulary 128,000: peak {peak / MIB:,.0f} MiB, {peak / logits:.0%} of the fp32 logits"]

    for recomputed in (False, True):
        lines.append(f"\nactivations in MiB, vocabulary 2,048, activation_checkpointing={recomputed}")
        lines.append(f"{'tokens':>8}{'one rank':>10}{'cp 2':>8}{'share':>8}{'cp 2, KiB a token':>20}")
        for length in (1024, 4096, 10_240):
            whole = measure(2048, length, fused_loss=True, activation_checkpointing=recomputed).rise
            split = measure(2048, length, **SPLIT, activation_checkpointing=recomputed).rise
            figures = f"{whole / MIB:10.1f}{split / MIB:8.1f}{split / whole:8.0%}{split / length / 1024:20.2f}"
            lines.append(f"{length:8,}{figures}")
    if torch.distributed.get_rank() == 0:
        print(*lines, sep="\n")


if __name__ == "__main__":
    main()
