"""Host memory of getting a model of 94 million weights out: ``save_pretrained`` on shards, merging, and ``export``.

    python benchmarks/save_pretrained.py

The model and the method are those of ``checkpoints.py``, and the bound is that of ``export`` there: the file that is
written, plus twice the largest tensor. The status is 1 if any rank exceeds it.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import peft
import torch
from torch.utils.data import DataLoader

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.checkpoints import MIB, SIZES, Module, build, peak
from lightning_safety import FSDP2SafeStrategy
from lightning_safety.checkpoint.hf.export import export
from tests.support import ranks


class WithLora(Module):
    def configure_model(self) -> None:
        super().configure_model()
        self.model = peft.get_peft_model(self.model, peft.LoraConfig(r=16, target_modules="all-linear"))


def measure_save(root: Path, layout: dict, merges: bool) -> float:
    """After the same on a toy model, to load the code."""
    results = {}
    for name in ("toy", "model"):
        trainer = ranks.trainer(strategy=FSDP2SafeStrategy(verify=False, **layout), max_steps=1)
        module = (WithLora if merges else Module)(root / name)
        trainer.fit(module, DataLoader(torch.arange(64).view(8, 8)))
        if merges:
            trainer.save_checkpoint(root / f"{name}.ckpt")
        with peak(results, "extra"):
            (module.model.merge_and_unload() if merges else module.model).save_pretrained(root / "saved")
    return results["extra"]


def measure_export(root: Path) -> float:
    results = {}
    for name in ("toy", "model"):
        with peak(results, "extra"):
            export(root / f"{name}.ckpt", root / f"{name}-merged", merge=True)
    return results["extra"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=2)
    size, passed = parser.parse_args().ranks, True
    cases = {
        "save_pretrained": (size, measure_save, {}, False),
        "the same, tensor-parallel": (size, measure_save, {"tensor_parallel_size": 2}, False),
        "merge_and_unload, then save": (size, measure_save, {}, True),
        "export --merge": (1, measure_export),
    }
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        build(root / "toy", hidden_size=16, intermediate_size=16, num_hidden_layers=1)
        count, largest = build(root / "model", **SIZES["large"])
        bound = (root / "model" / "model.safetensors").stat().st_size / MIB + 2 * largest
        print(f"{count / 1e6:.0f} M parameters, bound {bound:.0f} MiB. Extra MiB on each rank:", flush=True)
        for name, (processes, function, *arguments) in cases.items():
            extra = ranks.run(processes, function, root, *arguments, timeout=3600)
            figures = ", ".join(f"{each:.0f}" for each in extra)
            print(f"  {name:28} {figures}: {max(extra) / bound:.2f} of the bound", flush=True)
            passed &= max(extra) < bound
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
