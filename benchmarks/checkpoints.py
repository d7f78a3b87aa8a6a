"""Host memory of loading, saving and exporting, at two model sizes, and how long a save holds up training.

    python benchmarks/checkpoints.py

Memory is the peak resident size (Linux's VmHWM, mapped file pages included) over what the process held just before.
The stock save is that of Lightning's ``ModelParallelStrategy``. It takes turns with ours, so that both meet the same
disk. The status is 1 if a bound is exceeded, or if our foreground save takes over 1.2 times as long.
"""

import argparse
import json
import os
import re
import statistics
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, LlamaConfig

sys.path.insert(0, str(Path(__file__).parents[1]))

from lightning_safety import FSDP2SafeStrategy, from_pretrained
from lightning_safety.checkpoint.hf.export import export
from lightning_safety.compat.torch.sharding.dtensor import local
from tests.support import ranks

MIB = 2**20
SIZES = {  # about 9 and 94 million parameters
    "small": {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 2},
    "large": {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 10},
}
VOCABULARY = 15_000
MOST_OVER_STOCK = 1.2


def status(field: str) -> float:
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


@contextmanager
def peak(results: dict, name: str):
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    before = status("VmRSS")
    yield
    results[name] = status("VmHWM") - before


class Module(L.LightningModule):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder

    def configure_model(self) -> None:
        self.model = from_pretrained(self.folder)
        if isinstance(self.trainer.strategy, ModelParallelStrategy):
            for unit in (*self.model.model.layers, self.model):
                fully_shard(unit, mesh=self.device_mesh["data_parallel"])

    def training_step(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens, labels=tokens).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), fused=True)


def fit(folder: Path, strategy, *callbacks, steps: int = 1, ckpt_path: Path | None = None) -> L.Trainer:
    trainer = ranks.trainer(strategy=strategy, callbacks=list(callbacks), max_steps=steps)
    trainer.fit(Module(folder), DataLoader(torch.randint(VOCABULARY, (64, 8))), ckpt_path=ckpt_path)
    return trainer


def shard_mib(trainer: L.Trainer) -> tuple[float, float]:
    """This rank's weights, and those with its optimizer state."""
    state = [value for values in trainer.optimizers[0].state.values() for value in values.values()]
    weights, rest = (sum(local(t).nbytes for t in part) / MIB for part in (trainer.model.parameters(), state))
    return weights, weights + rest


def measure_start(root: Path, resume: bool) -> dict:
    """From before the model exists until training could start, after the same on a toy model to load the code."""
    results = {}
    for model, path in ((root / "toy", None), (root / "model", root / "run.ckpt" if resume else None)):
        with peak(results, "extra"):
            trainer = fit(model, FSDP2SafeStrategy(), steps=1 if path else 0, ckpt_path=path)
    return results | {"shard": shard_mib(trainer)[resume]}


def measure_saves(root: Path, saves: int) -> dict:
    fit(root / "toy", FSDP2SafeStrategy()).save_checkpoint(root / "toy.ckpt")
    trainer, results, held = fit(root / "model", FSDP2SafeStrategy()), {}, []
    with peak(results, "extra"):
        for _ in range(saves):
            trainer.save_checkpoint(root / "run.ckpt")
            held.append(status("VmRSS"))
    return results | {"shard": shard_mib(trainer)[1], "growth": held[-1] - held[0]}


def measure_export(root: Path) -> dict:
    results = {}
    for name, out in (("toy.ckpt", "toy-out"), ("run.ckpt", "out")):
        with peak(results, "extra"):
            export(root / name, root / out)
    return results | {"shard": max(file.stat().st_size for file in (root / "out").iterdir()) / MIB}


def pause(trainer: L.Trainer, path: Path) -> float:
    trainer.strategy.barrier()
    start = time.perf_counter()
    trainer.save_checkpoint(path)
    return time.perf_counter() - start


def measure_foreground(root: Path, saves: int) -> dict:
    """Medians without the first save, which has no earlier checkpoint to replace."""
    stock = ModelParallelStrategy(data_parallel_size=int(os.environ["WORLD_SIZE"]), tensor_parallel_size=1)
    trainers = {"stock": fit(root / "model", stock), "foreground": fit(root / "model", FSDP2SafeStrategy())}
    turns = [{kind: pause(trainer, root / f"{kind}.ckpt") for kind, trainer in trainers.items()} for _ in range(saves)]
    return {kind: statistics.median(turn[kind] for turn in turns[1:]) for kind in trainers}


def measure_background(root: Path, saves: int) -> dict:
    """Each save is given time to finish before the next, as it has in a real run."""
    pauses, held = [], []

    class Saves(L.Callback):
        def on_train_batch_end(self, trainer: L.Trainer, *_) -> None:
            for _ in range(saves):
                pauses.append(pause(trainer, root / "background.ckpt"))
                trainer.strategy._checkpoints.saver.wait()
                held.append(status("VmRSS"))

    fit(root / "model", FSDP2SafeStrategy(async_checkpoint=True), Saves())
    return {"first background": pauses[0], "background": statistics.median(pauses[1:]), "growth": held[-1] - held[0]}


def build(folder: Path, **sizes: int) -> tuple[int, float]:
    model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=VOCABULARY, num_attention_heads=8, **sizes))
    model.save_pretrained(folder)
    return model.num_parameters(), max(parameter.nbytes for parameter in model.parameters()) / MIB


def report(root: Path, size: int, saves: int, largest: float) -> bool:
    def worst(count: int, function, *args) -> dict:
        outcomes = ranks.launch(count, function, root, *args, timeout=3600)
        assert not any(outcome.exitcode for outcome in outcomes), outcomes[0].output
        return {key: max(outcome.value[key] for outcome in outcomes) for key in outcomes[0].value}

    rows = {"from_pretrained": worst(size, measure_start, False), f"{saves} saves": worst(size, measure_saves, saves)}
    rows |= {"resume": worst(size, measure_start, True), "export": worst(1, measure_export)}
    bounds = {name: row["shard"] + 2 * largest for name, row in rows.items()}
    for name, row in rows.items():
        print(
            f"  {name:16} {row['extra']:7.1f} MiB extra, bound {bounds[name]:7.1f}: {row['extra'] / bounds[name]:.2f}"
        )
    pauses = worst(size, measure_foreground, 10) | worst(size, measure_background, saves)
    growth = {"foreground": rows[f"{saves} saves"]["growth"], "background": pauses.pop("growth")}
    print(f"  growth in MiB from save 1 to save {saves}: {json.dumps({k: round(v, 1) for k, v in growth.items()})}")
    for kind, seconds in pauses.items():
        print(f"  {kind:16} save: a pause of {seconds:.2f} s, {seconds / pauses['stock']:.2f} x stock")
    fits = all(rows[name]["extra"] < bounds[name] for name in rows) and max(growth.values()) < largest
    return fits and pauses["foreground"] <= MOST_OVER_STOCK * pauses["stock"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--saves", type=int, default=20)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    options, passed = parser.parse_args(), True
    for name in options.sizes:
        with tempfile.TemporaryDirectory() as scratch:
            build(Path(scratch, "toy"), hidden_size=16, intermediate_size=16, num_hidden_layers=1)
            count, largest = build(Path(scratch, "model"), **SIZES[name])
            print(
                f"{count / 1e6:.0f} M parameters, largest tensor {largest:.0f} MiB, {options.ranks} ranks", flush=True
            )
            passed &= report(Path(scratch), options.ranks, options.saves, largest)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
