"""A job under torchrun that is killed, frozen and preempted at random, against one that is left alone.

The script that the ranks run passes no ``ckpt_path``. The faults come from outside, and so does the clock.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FAULTS = {"killed": signal.SIGKILL, "frozen": signal.SIGSTOP, "preempted": signal.SIGTERM}
RANKS, SAVE_INTERVAL = 2, 10


def train(folder: Path, arguments: argparse.Namespace) -> None:
    import lightning as L
    import torch
    from lightning.pytorch.callbacks import ModelCheckpoint
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
    from torch.utils.data import DataLoader, TensorDataset

    from lightning_safety import Watchdog, safety_callbacks

    class Module(L.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            layers = (torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0.1, batch_first=True) for _ in range(2))
            self.layers = torch.nn.Sequential(*layers)

        def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
            time.sleep(arguments.step_time)
            return torch.nn.functional.mse_loss(self.layers(batch[0]), batch[1])

        def configure_optimizers(self) -> tuple[list, list]:
            optimizer = torch.optim.AdamW(self.parameters(), 1e-2)
            schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, arguments.steps)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    class Clock(L.Callback):
        def on_train_batch_start(self, trainer: L.Trainer, *_: object) -> None:
            self.began = time.time()

        def on_train_batch_end(self, trainer: L.Trainer, *_: object) -> None:
            with (folder / f"rank{trainer.global_rank}.clock").open("a") as file:
                print(json.dumps([trainer.global_step, self.began, time.time(), os.getpid()]), file=file)

    L.seed_everything(0, verbose=False)
    data = TensorDataset(torch.randn(560, 4, 16), torch.randn(560, 4, 16))
    saver = ModelCheckpoint(folder / "checkpoints", every_n_train_steps=SAVE_INTERVAL)
    trainer = L.Trainer(
        accelerator="cpu",
        devices=RANKS,
        strategy="fsdp2_safe",
        callbacks=[Clock(), *safety_callbacks(Watchdog(arguments.timeout)), saver],
        default_root_dir=folder,
        max_steps=arguments.steps,
        log_every_n_steps=5,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module := Module(), DataLoader(data, batch_size=4, shuffle=True))
    weights = get_model_state_dict(module, options=StateDictOptions(full_state_dict=True))
    if trainer.is_global_zero:
        torch.save((weights, float(trainer.callback_metrics["throughput/goodput"])), folder / "result.pt")


def clock(folder: Path, rank: int) -> list[list[float]]:
    """Each step that this rank has ended: the steps done, when it began, when it ended, and in which process."""
    path = folder / f"rank{rank}.clock"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def run_job(folder: Path, faults: list[tuple[int, str, int]], *options: str) -> float:
    """Strike each ``(step, fault, rank)`` in another attempt. Returns the goodput by the outside clock."""
    folder.mkdir()
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={RANKS}"]
    command = [sys.executable, *launcher, f"--max-restarts={len(faults)}", __file__, f"--train={folder}", *options]
    began, struck = time.time(), set()
    with (folder / "job.log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as job:
        for step, fault, rank in faults:
            while job.poll() is None:
                steps = [clock(folder, each) for each in range(RANKS)]
                if all(each and each[-1][0] >= step and each[-1][3] not in struck for each in steps):
                    os.kill(int(steps[rank][-1][3]), FAULTS[fault])
                    struck.update(each[-1][3] for each in steps)
                    print(f"rank {rank} was {fault} after {steps[rank][-1][0]} steps", flush=True)
                    break
                time.sleep(0.03)
    if job.returncode:
        sys.exit(f"{(folder / 'job.log').read_text()}\nThe job failed.")
    steps = clock(folder, 0)
    last_times = {}
    for before, (step, started, ended, process) in zip([[0] * 4, *steps], steps, strict=False):
        follows_at_once = before[3] == process and before[0] % SAVE_INTERVAL  # then loading counts too
        last_times[step] = ended - (before[2] if follows_at_once else started)
    return sum(last_times.values()) / (steps[-1][2] - began)


def compare(folder: Path, arguments: argparse.Namespace) -> bool:
    import torch

    from lightning_safety.report.accounting import time_spent
    from lightning_safety.report.reading import read_run

    chance = random.Random(arguments.seed)
    kinds = [list(FAULTS)[index % len(FAULTS)] for index in range(arguments.faults)]
    chance.shuffle(kinds)
    steps = sorted(chance.sample(range(1, arguments.steps * 9 // 10), arguments.faults))
    faults = [(step, kind, chance.randrange(RANKS)) for step, kind in zip(steps, kinds, strict=True)]
    options = [f"--steps={arguments.steps}", f"--timeout={arguments.timeout}"]
    run_job(folder / "unbroken", [], *options, "--step-time=0")
    outside = run_job(folder / "broken", faults, *options, f"--step-time={arguments.step_time}")

    (expected, _), (weights, logged) = (torch.load(folder / name / "result.pt") for name in ("unbroken", "broken"))
    difference = max((weights[name] - expected[name]).abs().max().item() for name in expected)
    run = read_run(folder / "broken")
    print("attempts:", ", ".join(str(attempt.outcome) for attempt in run.attempts))
    print("seconds:", ", ".join(f"{use} {seconds:.1f}" for use, seconds in time_spent(run).items()))
    print(f"largest difference from the unbroken run's weights: {difference:g}")
    print(f"goodput: {logged:.1%} logged, {outside:.1%} by the outside clock")
    return difference == 0 and abs(logged - outside) < 0.02 and len(run.attempts) == arguments.faults + 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--faults", type=int, default=10)
    parser.add_argument("--step-time", type=float, default=0.1, help="seconds that a step sleeps")
    parser.add_argument("--timeout", type=float, default=5, help="the watchdog's")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a new folder to work in, in place of a temporary one")
    parser.add_argument("--train", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.train:
        train(arguments.train, arguments)
        return
    with tempfile.TemporaryDirectory() as scratch:
        (folder := arguments.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        sys.exit(not compare(folder.absolute(), arguments))


if __name__ == "__main__":
    main()
