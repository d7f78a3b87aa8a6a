"""``float8`` beside our own bf16: the loss that it reaches and, on a GPU, its speed.

    python benchmarks/float8.py [--tiny] [RECIPE ...]

A small Llama learns the bytes of Python's reference manual, from the same weights and batches in each run. The script
fails if a recipe ends more than 2% from bf16's loss. On a GPU it then times compiled layers as wide as an 8B model's.
"""

import argparse
import gc
import logging
import math
import os
import sys
import tempfile
import warnings
from dataclasses import dataclass, replace
from importlib.metadata import version
from pydoc_data.topics import topics
from statistics import fmean, median
from typing import Any

import lightning as L
import torch
from meters import Stopwatch
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

from lightning_safety import FSDP2SafeStrategy, safety_callbacks
from lightning_safety.parallel.options import FLOAT8_RECIPES

ON_GPU = torch.cuda.is_available()
TEXT = torch.tensor(list("".join(topics.values()).encode()))
WARM_UP = 4  # steps that are not timed
LAST = 20  # steps whose mean loss counts
MOST_GAP = 0.02


@dataclass(frozen=True)
class Job:
    vocabulary: int
    width: int
    inner_width: int
    layers: int
    heads: int
    length: int
    rows: int
    steps: int
    learning_rate: float
    compile: bool


LEARNING = Job(256, 128, 384, layers=2, heads=4, length=64, rows=8, steps=200, learning_rate=2e-3, compile=ON_GPU)
# A quarter of Llama-3-8B's layers and of its vocabulary, so that the head, which stays in bf16, has its true share.
WIDE = Job(32_064, 4096, 14_336, layers=8, heads=32, length=8192, rows=2, steps=16, learning_rate=1e-5, compile=True)
TINY = replace(WIDE, vocabulary=256, width=64, inner_width=128, layers=2, heads=4, length=32)


class Learner(L.LightningModule):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job = job
        self.losses: list[Tensor] = []

    def configure_model(self) -> None:
        config = LlamaConfig(
            vocab_size=self.job.vocabulary,
            hidden_size=self.job.width,
            intermediate_size=self.job.inner_width,
            num_hidden_layers=self.job.layers,
            num_attention_heads=self.job.heads,
            num_key_value_heads=self.job.heads // 4,
            max_position_embeddings=self.job.length,
        )
        torch.manual_seed(0)
        with self.trainer.strategy.root_device:
            self.model = LlamaForCausalLM(config)

    def training_step(self, tokens: Tensor) -> Tensor:
        loss = self.model(input_ids=tokens, labels=tokens, use_cache=False).loss
        self.losses.append(loss.detach())
        return loss

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), self.job.learning_rate, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.job.learning_rate, self.job.steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def train(job: Job, recipe: str) -> tuple[list[float], float]:
    """Each step's loss, and the tokens per second."""
    gc.collect()
    starts = torch.randint(len(TEXT) - job.length, (job.steps * job.rows,), generator=torch.Generator().manual_seed(0))
    loader = DataLoader([TEXT[start : start + job.length] for start in starts], job.rows, pin_memory=ON_GPU)
    module, stopwatch = Learner(job), Stopwatch(WARM_UP)
    with tempfile.TemporaryDirectory() as folder:
        L.Trainer(
            strategy=FSDP2SafeStrategy(float8=recipe != "bf16" and recipe, compile=job.compile, fused_loss=job.compile),
            callbacks=[*safety_callbacks(), stopwatch],
            accelerator="gpu" if ON_GPU else "cpu",
            devices=1,
            precision="bf16-mixed",
            max_steps=job.steps,
            gradient_clip_val=1.0,
            default_root_dir=folder,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(module, loader)
    losses = [float(loss) for loss in module.losses]
    if not all(map(math.isfinite, losses)):
        sys.exit(f"The loss of {recipe} is not finite.")
    return losses, job.rows * job.length / stopwatch.seconds_per_step


def compare_losses(names: list[str]) -> bool:
    print(LEARNING, f"{'':20}{'first loss':>12}{f'last {LAST}':>12}{'from bf16':>12}", sep="\n")
    ends = {}
    for name in names:
        losses, _ = train(LEARNING, name)
        ends[name] = fmean(losses[-LAST:])
        print(f"{name:20}{losses[0]:12.4f}{ends[name]:12.4f}{ends[name] / ends['bf16'] - 1:+12.2%}", flush=True)
    return all(abs(end / ends["bf16"] - 1) <= MOST_GAP for end in ends.values())


def compare_speeds(job: Job, names: list[str], rounds: int) -> None:
    """The runs take turns, so that a drift of the machine falls on all alike."""
    turns = [{name: train(job, name)[1] for name in names} for _ in range(rounds)]
    print(job, f"{'':20}{'tokens/s':>12}  over bf16 (least to most)", sep="\n")
    for name in names:
        rate, ratios = median(turn[name] for turn in turns), [turn[name] / turn["bf16"] for turn in turns]
        print(f"{name:20}{rate:12,.0f}  {median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipes", nargs="*", metavar="RECIPE", help=f"of {', '.join(FLOAT8_RECIPES)}; or the first")
    parser.add_argument("--rounds", type=int, default=3, help="of the timing")
    parser.add_argument("--tiny", action="store_true", help="only the GPU's timing, at toy size, to try the script")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.recipes if name not in FLOAT8_RECIPES]:
        parser.error(f"{unknown[0]} is not one of {', '.join(FLOAT8_RECIPES)}")
    if arguments.rounds < 1:
        parser.error("--rounds starts at 1")
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning\\.")

    names = ["bf16", *(arguments.recipes or FLOAT8_RECIPES[:1])]
    device = torch.cuda.get_device_name() if ON_GPU else f"{os.cpu_count()} CPU cores, with float8 emulated"
    print(f"{device}; {', '.join(f'{name} {version(name)}' for name in ('torch', 'torchao', 'transformers'))}")
    is_close = arguments.tiny or compare_losses(names)
    if ON_GPU or arguments.tiny:
        compare_speeds(TINY if arguments.tiny else WIDE, names, arguments.rounds)
    if not is_close:
        sys.exit(f"A recipe ended more than {MOST_GAP:.0%} from bf16's loss.")


if __name__ == "__main__":
    main()
