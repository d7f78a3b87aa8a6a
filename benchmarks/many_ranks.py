"""How this package's own time and memory grow with the ranks, on one rank of torch's fake process group.

    python benchmarks/many_ranks.py [--ranks 8 128 1024 4096] [--log-every 50] [--tensor-parallel-size 2]

A tiny Llama trains with all callbacks. Nothing is sent, but each hop of a host message is computed. A timer samples the
stack, and gives the time to the innermost frame of this package, torch, Lightning or transformers. A second fit runs
under tracemalloc: at start-up it counts what this package's lines have kept, and in a step the peak of all code.
"""

import argparse
import logging
import os
import signal
import tempfile
import time
import tracemalloc
import warnings
from collections import Counter
from contextlib import contextmanager

import lightning as L
import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch.loggers.logger import DummyLogger
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

from lightning_safety import FSDP2SafeStrategy, GradientHealthMonitor, safety_callbacks

OURS, LIBRARIES = "lightning_safety", ("torch", "lightning", "transformers", "__main__")
WARM_UP = 4  # steps that count as start-up


class Task(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2}
        self.model = LlamaForCausalLM(LlamaConfig(vocab_size=16, **sizes))
        self.stage, self.kept, self.peaks, self.level = "start-up", 0, [], 0

    def on_train_batch_start(self, _: object, index: int) -> None:
        if index == WARM_UP:
            self.stage = "steps"
            if tracemalloc.is_tracing():
                lines = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, f"*/{OURS}/*")])
                self.kept = sum(trace.size for trace in lines.traces)
        self.peaks += [tracemalloc.get_traced_memory()[1] - self.level] * (index > WARM_UP)
        tracemalloc.reset_peak()
        self.level = tracemalloc.get_traced_memory()[0]

    def training_step(self, ids: torch.Tensor) -> torch.Tensor:
        return self.model(ids, labels=ids, use_cache=False).loss

    def on_after_backward(self) -> None:
        with torch.no_grad():
            for parameter in self.parameters():
                parameter.grad.to_local().fill_(1)  # the fake group leaves anything in them, NaN included

    def on_train_end(self) -> None:
        self.stage = "end"

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1e-6)


@contextmanager
def sampled(task: Task):
    """Yields the seconds of this package's code, by stage."""
    seconds, last = Counter(), time.thread_time()

    def sample(_, frame) -> None:
        nonlocal last
        elapsed = time.thread_time() - last
        while frame and (package := frame.f_globals.get("__name__", "").partition(".")[0]) not in (OURS, *LIBRARIES):
            frame = frame.f_back
        seconds[task.stage] += elapsed * (package == OURS)
        last = time.thread_time()

    signal.signal(signal.SIGALRM, sample)
    signal.setitimer(signal.ITIMER_REAL, 5e-4, 5e-4)
    yield seconds
    signal.setitimer(signal.ITIMER_REAL, 0)


def fit(task: Task, ranks: int, steps: int, args: argparse.Namespace) -> None:
    os.environ.update(TORCHELASTIC_RUN_ID="fake", RANK="0", LOCAL_RANK="0", GROUP_RANK="0", WORLD_SIZE=str(ranks))
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    with tempfile.TemporaryDirectory() as folder:
        trainer = L.Trainer(
            strategy=FSDP2SafeStrategy(tensor_parallel_size=args.tensor_parallel_size, verify=False),
            accelerator="cpu",
            devices=8,
            num_nodes=ranks // 8,
            callbacks=safety_callbacks(GradientHealthMonitor(max_consecutive_skips=None)),
            max_epochs=1,
            logger=DummyLogger(),
            log_every_n_steps=args.log_every,
            default_root_dir=folder,
            use_distributed_sampler=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(task, DataLoader(torch.randint(16, (WARM_UP + steps, 8))))
    dist.destroy_process_group()


def measure(ranks: int, args: argparse.Namespace) -> list[float]:
    with sampled(task := Task()) as seconds:
        fit(task, ranks, args.steps, args)
    task = Task()
    tracemalloc.start()
    fit(task, ranks, max(args.log_every, 8), args)
    tracemalloc.stop()
    kib = np.array([task.kept, np.median(task.peaks), max(task.peaks)]) / 1024
    return [1000 * seconds["start-up"], 1000 * seconds["steps"] / args.steps, *kib]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 128, 1024, 4096], help="multiples of 8")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--log-every", type=int, default=50)
    parser.add_argument("--tensor-parallel-size", type=int, default=1)
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)

    fit(Task(), 8, 1, args)  # which imports what a fit needs
    titles = ["start-up, ms", "a step, ms", "start-up, KiB", "usual step, KiB", "logged step, KiB"]
    print(f"{'ranks':>12}" + "".join(f"{title:>18}" for title in titles))
    rows = {}
    for ranks in args.ranks:
        rows[ranks] = np.array(measure(ranks, args))
        print(f"{ranks:>12}" + "".join(f"{figure:>18.2f}" for figure in rows[ranks]), flush=True)
    if 128 in rows:
        print(f"{f'{max(rows)} / 128':>12}" + "".join(f"{ratio:>17.2f}x" for ratio in rows[max(rows)] / rows[128]))


if __name__ == "__main__":
    main()
