"""What long rows cost in memory.

    python benchmarks/long_context.py           # with no GPU: a rank's activations at cp 4, over those at cp 1
    python benchmarks/long_context.py           # with a GPU: a packed row of 500,000 tokens, on Llama-3.2-1B's shape
    python benchmarks/long_context.py --tiny    # the latter with a toy model, on any machine

The exit status is 1 if the target is missed: 1.15x at equal tokens a rank, or 80 GB.
"""

import argparse
import logging
import sys
import warnings
from dataclasses import replace
from typing import Any

import lightning as L
import torch
from contenders import Plain
from meters import PeakMemory, Stopwatch, keep_tensors_from_gloo
from torch.utils.data import DataLoader
from workloads import Work, workloads

from lightning_safety import FSDP2SafeStrategy, safety_callbacks

MIB, GB = 2**20, 10**9
RANKS, TOKENS_A_RANK, MOST_GROWTH = 4, 512, 1.15
MOST_BYTES = 80 * GB

LONG = replace(workloads("gpu")["packed"], length=500_000)
TOY = replace(LONG, vocabulary=512, width=128, layers=4, heads=16, length=2048, median=200, precision="32-true")


def fit(work: Work, options: dict[str, Any], **settings: Any) -> None:
    """Two steps, of which the first allocates the optimizer's state."""
    L.Trainer(
        strategy=FSDP2SafeStrategy(fused_loss=True, **options),
        precision=work.precision,
        max_steps=2,
        use_distributed_sampler=False,
        **dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False),
        **settings,
    ).fit(Plain(work.config), DataLoader([work.collate(work.documents(1, seed=0))] * 2, batch_size=None))


def activations(context: int, checkpointing: bool | str) -> int:
    """The most that any rank's tensors rose in a step. Both layouts shard the weights over the same four ranks."""
    memory = PeakMemory(step=2)
    options = {"context_parallel_size": context, "activation_checkpointing": checkpointing, "verify": False}
    fit(replace(TOY, length=context * TOKENS_A_RANK), options, accelerator="cpu", devices=RANKS, callbacks=memory)
    torch.distributed.all_reduce(rise := torch.tensor(memory.rise), torch.distributed.ReduceOp.MAX)
    return int(rise)


def compare_layouts() -> bool:
    keep_tensors_from_gloo()
    ratios = []
    for checkpointing in (False, True, "offload"):
        alone, split = activations(1, checkpointing), activations(RANKS, checkpointing)
        ratios.append(split / alone)
        if torch.distributed.get_rank() == 0:
            sizes = f"{alone / MIB:.2f} MiB at cp 1, {split / MIB:.2f} MiB at cp {RANKS}"
            print(f"activation_checkpointing={checkpointing}: {sizes}, {ratios[-1]:.3f}x", flush=True)
    return max(ratios) <= MOST_GROWTH


def train_long_row(work: Work) -> bool:
    memory, watch, on_gpu = PeakMemory(step=2), Stopwatch(warm_up=1), torch.cuda.is_available()
    callbacks, accelerator = [memory, watch, *safety_callbacks()], "gpu" if on_gpu else "cpu"
    fit(work, {"activation_checkpointing": "offload"}, accelerator=accelerator, devices=1, callbacks=callbacks)
    print(
        f"A packed row of {work.length:,} tokens on {torch.cuda.get_device_name() if on_gpu else 'the CPU'}: peak "
        f"{memory.peak / GB:.3g} GB, {work.length / watch.seconds_per_step:,.0f} tokens/s, loss {watch.loss:.3f}. "
        f"The target is {MOST_BYTES // GB} GB."
    )
    return memory.peak <= MOST_BYTES


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="rehearse the long row")
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning\\.")
    if parser.parse_args().tiny:
        return train_long_row(TOY)
    return train_long_row(LONG) if torch.cuda.is_available() else compare_layouts()


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
