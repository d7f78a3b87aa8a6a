"""Mixtures of experts: what expert parallelism saves on four ranks, and one rank's speed beside stock Lightning's.

    python -m benchmarks.experts traffic [--tiny]    four CPU ranks, 32 experts, few tokens
    python -m benchmarks.experts layers [--tiny]     one GPU, layers of Qwen3-30B-A3B

``traffic`` fails unless a step with expert parallelism moves at most a third of plain FSDP's bytes, and is faster.
"""

import argparse
import gc
import logging
import os
import sys
import warnings
from dataclasses import dataclass, replace
from importlib.metadata import version
from statistics import median
from typing import Any

import lightning as L
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import Tensor
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.data import DataLoader
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

from benchmarks.meters import Stopwatch
from lightning_safety import FSDP2SafeStrategy
from tests.support import ranks
from tests.support.traffic import Traffic

RANKS, WARM_UP, MOST_BYTES = 4, 3, 1 / 3


@dataclass(frozen=True)
class Job:
    vocabulary: int
    width: int
    expert_width: int
    experts: int
    choices: int
    layers: int
    heads: int
    head_size: int
    length: int
    steps: int


FEW_TOKENS = Job(512, 256, 256, experts=32, choices=2, layers=2, heads=8, head_size=32, length=64, steps=10)
# A twelfth of Qwen3-30B-A3B's layers and of its vocabulary, so that the head has its true share.
QWEN3 = Job(12_672, 2048, 768, experts=128, choices=8, layers=4, heads=32, head_size=128, length=8192, steps=13)
TINY = replace(FEW_TOKENS, vocabulary=64, width=32, expert_width=64, head_size=8, length=8, steps=WARM_UP + 1)


class Learner(L.LightningModule):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job = job

    def configure_model(self) -> None:
        config = Qwen3MoeConfig(
            vocab_size=self.job.vocabulary,
            hidden_size=self.job.width,
            moe_intermediate_size=self.job.expert_width,
            num_experts=self.job.experts,
            num_experts_per_tok=self.job.choices,
            norm_topk_prob=True,
            num_hidden_layers=self.job.layers,
            num_attention_heads=self.job.heads,
            num_key_value_heads=self.job.heads // 8,
            head_dim=self.job.head_size,
        )
        torch.manual_seed(0)
        with self.trainer.strategy.root_device:
            self.model = Qwen3MoeForCausalLM(config)

    def training_step(self, tokens: Tensor) -> Tensor:
        return self.model(input_ids=tokens, labels=tokens, use_cache=False).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-5, fused=True)


class Stock(Learner):
    """Sharded as Lightning's documentation shows."""

    def configure_model(self) -> None:
        super().configure_model()
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        for unit in (*self.model.model.layers, self.model):
            fully_shard(unit, mesh=self.device_mesh["data_parallel"], mp_policy=policy)


def train(module: Learner, size: int, *callbacks: L.Callback, **settings: Any) -> Stopwatch:
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning\\.")
    gc.collect()
    job, stopwatch = module.job, Stopwatch(WARM_UP)
    tokens = torch.randint(job.vocabulary, (job.steps * size, job.length), generator=torch.Generator().manual_seed(0))
    trainer = ranks.trainer(max_steps=job.steps, callbacks=[*callbacks, stopwatch], **settings)
    trainer.fit(module, DataLoader(list(tokens)))
    return stopwatch


def take_turns(job: Job, rounds: int) -> list[dict[int, tuple[int, float, float]]]:
    """On each rank. The bytes are counted in a step of the warm-up."""

    def measure(size: int) -> tuple[int, float, float]:
        strategy, traffic = FSDP2SafeStrategy(expert_parallel_size=size, verify=False), Traffic(WARM_UP - 2)
        stopwatch = train(Learner(job), RANKS, traffic, strategy=strategy)
        return traffic.bytes, stopwatch.seconds_per_step, stopwatch.loss

    return [{size: measure(size) for size in (1, RANKS)} for _ in range(rounds)]


def compare_traffic(job: Job, rounds: int) -> bool:
    by_rank = ranks.run(RANKS, take_turns, job, rounds, timeout=900)
    moved, turns = {size: max(each[0][size][0] for each in by_rank) for size in (1, RANKS)}, by_rank[0]
    print(f"{'expert_parallel_size':22}{'MB a step':>12}{'seconds':>10}{'last loss':>12}")
    for size, count in moved.items():
        print(f"{size:<22}{count / 1e6:12.2f}{median(turn[size][1] for turn in turns):10.3f}{turns[0][size][2]:12.5f}")
    share, ratios = moved[RANKS] / moved[1], [turn[1][1] / turn[RANKS][1] for turn in turns]
    print(f"{share:.1%} of the bytes, at {median(ratios):.2f} times the speed ({min(ratios):.2f} to {max(ratios):.2f})")
    return share <= MOST_BYTES and median(ratios) > 1


def compare_layers(job: Job, rounds: int) -> None:
    os.environ.setdefault("MASTER_PORT", str(ranks.free_port()))
    hardware = {"accelerator": "gpu" if torch.cuda.is_available() else "cpu", "precision": "bf16-mixed"}
    contenders = {
        "stock": lambda: train(Stock(job), 1, strategy=ModelParallelStrategy(1, 1), **hardware),
        "ours": lambda: train(Learner(job), 1, strategy=FSDP2SafeStrategy(), **hardware),
    }
    turns = [{name: job.length / run().seconds_per_step for name, run in contenders.items()} for _ in range(rounds)]
    print(f"{'':10}{'tokens/s':>12}  over stock (least to most)")
    for name in contenders:
        rate, ratios = median(turn[name] for turn in turns), [turn[name] / turn["stock"] for turn in turns]
        print(f"{name:10}{rate:12,.0f}  {median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=("traffic", "layers"))
    parser.add_argument("--rounds", type=int, default=3, help="in each of which the contenders take turns")
    parser.add_argument("--tiny", action="store_true", help="at toy size, to try the script")
    arguments = parser.parse_args()
    on_gpu = arguments.part == "layers" and torch.cuda.is_available()
    if arguments.rounds < 1:
        parser.error("--rounds starts at 1")
    if arguments.part == "layers" and not (on_gpu or arguments.tiny):
        parser.error("layers needs a GPU of 80 GB, or --tiny")

    job = TINY if arguments.tiny else QWEN3 if on_gpu else FEW_TOKENS
    device = torch.cuda.get_device_name() if on_gpu else f"{os.cpu_count()} CPU cores"
    print(f"{device}; {', '.join(f'{name} {version(name)}' for name in ('torch', 'transformers'))}", job, sep="\n")
    if arguments.part == "layers":
        compare_layers(job, arguments.rounds)
    elif not (compare_traffic(job, arguments.rounds) or arguments.tiny):
        sys.exit(f"Expert parallelism moved more than {MOST_BYTES:.0%} of the bytes, or was not faster.")


if __name__ == "__main__":
    main()
