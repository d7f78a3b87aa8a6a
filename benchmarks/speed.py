"""Ours beside stock FSDP2, Liger and a model compiled by hand: tokens per second, MFU and peak memory.

    python benchmarks/speed.py [--workload NAME] [--json FILE] [CONTENDER ...]

On a GPU the model has the shape of Llama-3.2-1B; on CPU a small one runs on two ranks, without Liger. The contenders
take turns, round after round, so that a drift of the machine falls on all alike. Padding counts as no token.
"""

import argparse
import gc
import itertools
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
from workloads import Work, flatten, workloads

from lightning_safety.measure.peaks import peak_tflops

ON_GPU = torch.cuda.is_available()
GIB = 2**30


@dataclass
class Result:
    """One figure per round."""

    rows: int
    tokens_per_sec: list[float] = field(default_factory=list)
    flops_per_token: float = 0.0
    peak_gib: list[float] = field(default_factory=list)
    loss: float = 0.0  # of the last step


def train(contender: Contender, work: Work, warm_up: int, steps: int, result: Result) -> None:
    """One turn: a fresh model and Trainer. Memory is measured in the last step of the warm-up but one."""
    gc.collect()
    left_over = torch.cuda.memory_allocated() if ON_GPU else 0
    batches = [work.documents(result.rows, seed) for seed in range(work.ranks * (warm_up + steps))]
    collated = list(map(flatten if contender.flattens else work.collate, batches))
    stopwatch, memory = Stopwatch(warm_up), PeakMemory(warm_up - 1)
    with tempfile.TemporaryDirectory() as folder, contender.trainer_arguments(work) as arguments:
        arguments["callbacks"] += [memory, stopwatch]
        trainer = L.Trainer(
            **arguments,
            accelerator="gpu" if ON_GPU else "cpu",
            devices=work.ranks,
            precision=work.precision,
            max_steps=warm_up + steps,
            use_distributed_sampler=False,
            logger=CSVLogger(folder),
            log_every_n_steps=10,
            default_root_dir=folder,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        loader = DataLoader(collated[trainer.global_rank :: work.ranks], batch_size=None, pin_memory=ON_GPU)
        trainer.fit(contender.build(work), loader)
    timed = [len(document) for batch in batches[work.ranks * warm_up :] for row in batch for document in row]
    result.tokens_per_sec.append(sum(timed) / steps / stopwatch.seconds_per_step)
    result.flops_per_token = sum(map(work.flops, timed)) / sum(timed)
    result.peak_gib.append((memory.peak - left_over) / GIB)
    result.loss = stopwatch.loss


def table(results: dict[str, Result], work: Work, device: str) -> str:
    peak = peak_tflops(device)
    lines = [f"{'':20}{'rows':>5}{'tokens/s (least to most)':>34}{'MFU':>8}{'peak GiB':>24}{'last loss':>11}"]
    for name, result in results.items():
        rate = median(result.tokens_per_sec)
        mfu = "n/a" if peak is None else f"{rate / work.ranks * result.flops_per_token / peak / 1e12:.1%}"
        speed, memory = _spread(result.tokens_per_sec, ",.0f"), _spread(result.peak_gib, ".2f")
        lines.append(f"{name:20}{result.rows:5}{speed:>34}{mfu:>8}{memory:>24}{result.loss:11.4f}")
    peers = [name for name in results if CONTENDERS[name].options is None]
    if "ours" in results and peers:
        fastest = max(peers, key=lambda name: median(results[name].tokens_per_sec))
        lines.append(f"tokens/s of ours over the fastest peer, {fastest}: {_ratio(results['ours'], results[fastest])}")
    if {"ours-default", "stock"} <= results.keys():
        lines.append(f"step time of ours-default over stock: {_ratio(results['stock'], results['ours-default'])}")
    for ours, peer in itertools.product((name for name in results if name not in peers), peers):
        lines.append(f"tokens/s of {ours} over {peer}: {_ratio(results[ours], results[peer])}")
    return "\n".join(lines)


def _spread(values: list[float], style: str) -> str:
    return f"{median(values):{style}} ({min(values):{style}} to {max(values):{style}})"


def _ratio(first: Result, second: Result) -> str:
    return _spread([a / b for a, b in zip(first.tokens_per_sec, second.tokens_per_sec, strict=True)], ".3f")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="CONTENDER", help=f"of {', '.join(CONTENDERS)}; by default all")
    parser.add_argument("--workload", choices=workloads("cpu"), default="full")
    parser.add_argument("--length", type=int, help="of a full or packed row, in place of the workload's")
    parser.add_argument("--warm-up", type=int, default=4, help="steps in each turn before the timed ones")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=20, help="timed steps in each turn")
    parser.add_argument("--tiny", action="store_true", help="the GPU's job at toy size, to try the script")
    parser.add_argument("--json", type=Path, help="write every round's figures into this file")
    arguments = parser.parse_args()
    has_liger = ON_GPU and find_spec("liger_kernel")
    work = workloads("tiny" if arguments.tiny else "gpu" if ON_GPU else "cpu")[arguments.workload]
    work = replace(work, length=arguments.length or work.length)
    suited = [name for name, contender in CONTENDERS.items() if work.kind != "full" or not contender.flattens]
    if ON_GPU and arguments.workload == "long":  # its whole logits fit no GPU
        suited = ["liger", "ours-fused", "ours"]
    names = arguments.names or [name for name in suited if has_liger or "liger" not in name]
    if unknown := [name for name in names if name not in CONTENDERS]:
        parser.error(f"{unknown[0]} is not one of {', '.join(CONTENDERS)}")
    if (uses_liger := any("liger" in name for name in names)) and not has_liger:
        parser.error("liger needs a GPU and `pip install liger-kernel`; or name the other contenders")
    if min(arguments.rounds, arguments.steps, arguments.warm_up - 1, work.length) < 1:
        parser.error("--rounds, --steps and --length start at 1, and --warm-up at 2")
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning\\.")

    halved = {name for name in names if ON_GPU and CONTENDERS[name].holds_fp32_logits and work.rows > 1}
    results = {name: Result(work.rows // (1 + (name in halved))) for name in names}
    for _ in range(arguments.rounds):
        for name, result in results.items():
            train(CONTENDERS[name], work, arguments.warm_up, arguments.steps, result)
            if not math.isfinite(result.loss):
                sys.exit(f"The loss of {name} is {result.loss}, so its speed means nothing.")
            if torch.distributed.get_rank() == 0:  # at once, in case a later turn fails
                print(f"{name}: {result.tokens_per_sec[-1]:,.0f} tokens/s", file=sys.stderr)
    if torch.distributed.get_rank():
        return

    device = torch.cuda.get_device_name() if ON_GPU else f"{os.cpu_count()} CPU cores"
    libraries = ["torch", "lightning", "transformers"] + ["liger-kernel"] * uses_liger
    setting = f"{device}; {', '.join(f'{library} {version(library)}' for library in libraries)}"
    if not (has_liger or arguments.names):
        print("Liger was left out: it needs a GPU and `pip install liger-kernel`.")
    print(setting, work, table(results, work, device), sep="\n")
    record = {"setting": setting, "work": asdict(work), "results": {name: asdict(r) for name, r in results.items()}}
    if arguments.json:
        arguments.json.write_text(json.dumps(record, indent=2) + "\n")


if __name__ == "__main__":
    main()
