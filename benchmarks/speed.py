"""Ours beside stock FSDP2, Liger and a model compiled by hand: tokens per second, MFU and peak memory.

    python benchmarks/speed.py [--json FILE] [CONTENDER ...]

On a GPU the model has the shape of Llama-3.2-1B; on CPU a small one runs on two ranks, without Liger. The contenders
take turns, round after round, so that a drift of the machine falls on all alike.
"""

import argparse
import gc
import json
import logging
import math
import os
import sys
import tempfile
import warnings
from dataclasses import asdict, dataclass, field, replace
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import lightning as L
import torch
from contenders import CONTENDERS, Contender
from lightning.pytorch.loggers import CSVLogger
from meters import PeakMemory, Stopwatch
from torch.utils.data import DataLoader
from transformers import LlamaConfig

from lightning_safety.measure.peaks import peak_tflops

ON_GPU = torch.cuda.is_available()
WARM_UP = 4  # steps; memory is measured in the last but one
GIB = 2**30


@dataclass(frozen=True)
class Work:
    vocabulary: int
    width: int
    layers: int
    heads: int
    length: int
    rows: int
    ranks: int
    precision: str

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

    @property
    def flops_per_token(self) -> float:
        """Six per weight of a matrix, and twelve per channel of each token attended to: on average half the row."""
        weights = (2.5 + 12) * self.width**2 * self.layers + self.vocabulary * self.width
        return 6 * weights + 12 * self.width * self.layers * self.length / 2


LLAMA_1B = Work(128_256, width=2048, layers=16, heads=32, length=4096, rows=4, ranks=1, precision="bf16-mixed")
SMALL = Work(8192, width=256, layers=4, heads=8, length=256, rows=4, ranks=2, precision="32-true")
TINY = replace(LLAMA_1B, vocabulary=256, width=64, layers=2, heads=4, length=32)


@dataclass
class Result:
    """One figure per round."""

    rows: int
    tokens_per_sec: list[float] = field(default_factory=list)
    peak_gib: list[float] = field(default_factory=list)
    loss: float = 0.0  # of the last step


def train(contender: Contender, work: Work, steps: int, result: Result) -> None:
    """One turn: a fresh model and Trainer."""
    gc.collect()
    left_over = torch.cuda.memory_allocated() if ON_GPU else 0
    shape = (result.rows * work.ranks * (WARM_UP + steps), work.length)
    tokens = torch.randint(work.vocabulary, shape, generator=torch.Generator().manual_seed(0))
    loader = DataLoader([{"input_ids": row, "labels": row} for row in tokens], result.rows, pin_memory=ON_GPU)
    stopwatch, memory = Stopwatch(WARM_UP), PeakMemory(WARM_UP - 1)
    with tempfile.TemporaryDirectory() as folder, contender.trainer_arguments(work.ranks) as arguments:
        arguments["callbacks"] += [memory, stopwatch]
        trainer = L.Trainer(
            **arguments,
            accelerator="gpu" if ON_GPU else "cpu",
            devices=work.ranks,
            precision=work.precision,
            max_steps=WARM_UP + steps,
            logger=CSVLogger(folder),
            log_every_n_steps=10,
            default_root_dir=folder,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(contender.module(work.config), loader)
    result.tokens_per_sec.append(result.rows * work.ranks * work.length / stopwatch.seconds_per_step)
    result.peak_gib.append((memory.peak - left_over) / GIB)
    result.loss = stopwatch.loss


def table(results: dict[str, Result], work: Work, device: str) -> str:
    peak = peak_tflops(device)
    lines = [f"{'':14}{'rows':>5}{'tokens/s (least to most)':>34}{'MFU':>8}{'peak GiB':>24}{'last loss':>11}"]
    for name, result in results.items():
        rate = median(result.tokens_per_sec)
        mfu = "n/a" if peak is None else f"{rate / work.ranks * work.flops_per_token / peak / 1e12:.1%}"
        speed, memory = _spread(result.tokens_per_sec, ",.0f"), _spread(result.peak_gib, ".2f")
        lines.append(f"{name:14}{result.rows:5}{speed:>34}{mfu:>8}{memory:>24}{result.loss:11.4f}")
    peers = [name for name in results if CONTENDERS[name].options is None]
    if "ours" in results and peers:
        fastest = max(peers, key=lambda name: median(results[name].tokens_per_sec))
        lines.append(f"tokens/s of ours over the fastest peer, {fastest}: {_ratio(results['ours'], results[fastest])}")
    if {"ours-default", "stock"} <= results.keys():
        lines.append(f"step time of ours-default over stock: {_ratio(results['stock'], results['ours-default'])}")
    return "\n".join(lines)


def _spread(values: list[float], style: str) -> str:
    return f"{median(values):{style}} ({min(values):{style}} to {max(values):{style}})"


def _ratio(first: Result, second: Result) -> str:
    return _spread([a / b for a, b in zip(first.tokens_per_sec, second.tokens_per_sec, strict=True)], ".3f")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="CONTENDER", help=f"of {', '.join(CONTENDERS)}; by default all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=20, help="timed steps in each turn")
    parser.add_argument("--tiny", action="store_true", help="the GPU's job at toy size, to try the script")
    parser.add_argument("--json", type=Path, help="write every round's figures into this file")
    arguments = parser.parse_args()
    has_liger = ON_GPU and find_spec("liger_kernel")
    names = arguments.names or [name for name in CONTENDERS if has_liger or name != "liger"]
    if unknown := [name for name in names if name not in CONTENDERS]:
        parser.error(f"{unknown[0]} is not one of {', '.join(CONTENDERS)}")
    if "liger" in names and not has_liger:
        parser.error("liger needs a GPU and `pip install liger-kernel`; or name the other contenders")
    if min(arguments.rounds, arguments.steps) < 1:
        parser.error("--rounds and --steps start at 1")
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning\\.")

    work = TINY if arguments.tiny else LLAMA_1B if ON_GPU else SMALL
    results = {name: Result(work.rows // (1 + (ON_GPU and CONTENDERS[name].holds_fp32_logits))) for name in names}
    for _ in range(arguments.rounds):
        for name, result in results.items():
            train(CONTENDERS[name], work, arguments.steps, result)
            if not math.isfinite(result.loss):
                sys.exit(f"The loss of {name} is {result.loss}, so its speed means nothing.")
            if torch.distributed.get_rank() == 0:  # at once, in case a later turn fails
                print(f"{name}: {result.tokens_per_sec[-1]:,.0f} tokens/s", file=sys.stderr)
    if torch.distributed.get_rank():
        return

    device = torch.cuda.get_device_name() if ON_GPU else f"{os.cpu_count()} CPU cores"
    libraries = ["torch", "lightning", "transformers"] + ["liger-kernel"] * ("liger" in names)
    setting = f"{device}; {', '.join(f'{library} {version(library)}' for library in libraries)}"
    if not (has_liger or arguments.names):
        print("Liger was left out: it needs a GPU and `pip install liger-kernel`.")
    print(setting, work, table(results, work, device), sep="\n")
    record = {"setting": setting, "work": asdict(work), "results": {name: asdict(r) for name, r in results.items()}}
    if arguments.json:
        arguments.json.write_text(json.dumps(record, indent=2) + "\n")


if __name__ == "__main__":
    main()
