"""What all the callbacks together add to a step of about 200 ms, side by side in one run.

    python benchmarks/callback_cost.py [--strategy ddp] [--devices 1] [--log-every 1]

Short fits of a small Llama, with clipping, take turns with and without ``safety_callbacks()``. One percent drowns in
the noise of whole steps. So each step's forward, backward and weight update are timed and taken off, and what is left,
the time around them, is compared. What the callbacks' own threads do meanwhile is not taken off. CPU time counts every
thread of rank 0; wall time adds the waits for other ranks. It takes about two minutes.
"""

import argparse
import logging
import tempfile
import threading
import time
import warnings
from contextlib import contextmanager

import lightning as L
import numpy as np
import torch
from lightning.pytorch.loggers.logger import DummyLogger
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

from lightning_safety import FSDP2SafeStrategy, safety_callbacks

WARM_UP = 2


def clocks() -> np.ndarray:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return np.array([time.perf_counter(), time.process_time()])


def in_background() -> float:
    """The CPU time of the callbacks' threads."""
    ours = [thread.ident for thread in threading.enumerate() if thread.name.startswith("lightning_safety")]
    return sum(time.clock_gettime(time.pthread_getcpuclockid(ident)) for ident in ours)


class Timed(L.LightningModule):
    def __init__(self, width: int) -> None:
        super().__init__()
        sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": width // 64}
        self.model = LlamaForCausalLM(LlamaConfig(vocab_size=1024, num_hidden_layers=4, **sizes))
        self.working = np.zeros(2)
        self.marks: list[tuple[np.ndarray, np.ndarray]] = []

    @contextmanager
    def work(self):
        start = clocks() - in_background()
        yield
        self.working = self.working - in_background() + clocks() - start

    def training_step(self, batch: dict) -> torch.Tensor:
        self.marks.append((clocks(), self.working))
        with self.work():
            return self.model(**batch, use_cache=False).loss

    def backward(self, loss: torch.Tensor) -> None:
        with self.work():
            loss.backward()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        work = self.work

        class TimedAdamW(torch.optim.AdamW):
            def step(self, closure):
                closure()
                with work():
                    super().step()

        return TimedAdamW(self.parameters(), lr=1e-4, foreach=True)

    def milliseconds(self) -> np.ndarray:
        """For each step, wall and CPU time: of all of it, and of what was not the model's work."""
        whole, working = np.diff(np.array(self.marks[WARM_UP:]), axis=0).transpose(1, 0, 2)
        return 1000 * np.hstack([whole, whole - working])


def fit(args: argparse.Namespace, callbacks: list, folder: str) -> tuple[np.ndarray, bool]:
    ids = torch.randint(1024, (args.tokens // 128, 128))
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}
    trainer = L.Trainer(
        strategy=FSDP2SafeStrategy(verify=False) if args.strategy == "fsdp2_safe" else args.strategy,
        devices=args.devices,
        callbacks=callbacks,
        max_epochs=1,
        gradient_clip_val=1.0,
        logger=DummyLogger(),
        log_every_n_steps=args.log_every,
        default_root_dir=folder,
        use_distributed_sampler=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module := Timed(args.width), DataLoader([batch] * (WARM_UP + args.steps + 1), batch_size=None))
    return module.milliseconds(), trainer.is_global_zero


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--strategy", default="fsdp2_safe")
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--log-every", type=int, default=10)
    parser.add_argument("--width", type=int, default=128, help="the model's hidden size")
    parser.add_argument("--tokens", type=int, default=1024, help="per rank and step")
    parser.add_argument("--steps", type=int, default=20, help="in each fit")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)

    means: dict[bool, list[np.ndarray]] = {False: [], True: []}
    with tempfile.TemporaryDirectory() as folder:
        for turn in range(2 * args.rounds):
            watched = turn % 4 in (1, 2)  # neither always goes first
            steps, is_first_rank = fit(args, safety_callbacks() if watched else [], folder)
            means[watched].append(steps.mean(axis=0))
    if not is_first_rank:
        return
    bare, watched = np.array(means[False]), np.array(means[True])
    print(f"{args.strategy} on {args.devices}, logging every {args.log_every} steps; medians of {args.rounds} rounds")
    for name, whole, around in (("wall", 0, 2), ("CPU", 1, 3)):
        step, added = np.median(bare[:, whole]), watched[:, around] - bare[:, around]
        print(
            f"{name:>4} time: a step takes {step:.0f} ms, and the callbacks add {np.median(added):.2f} ms "
            f"({added.min():.2f} to {added.max():.2f}), which is {np.median(added) / 200:.2%} of 200 ms"
        )


if __name__ == "__main__":
    main()
