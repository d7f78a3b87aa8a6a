"""The time and size of the report of a very long run, from a record that is made up.

python -m benchmarks.report [--steps 1000000] [--keep FOLDER]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from lightning_safety.report.writing import FOLDER, SUFFIX, VERSION, Writer, new_name

BLOCKS, LOGGED_EVERY = 80, 50


def write_record(root: Path, steps: int, spike: int) -> None:
    """As the callbacks write it: a line for each step, and all figures of ever fewer logged steps."""
    writer, began = Writer(root / FOLDER / new_name() / f"{new_name()}{SUFFIX}"), time.time() - steps
    writer.event("start", 0, time=began, version=VERSION)
    writer.event("train", 0, time=began)
    noise, in_full = np.random.default_rng(0).normal(size=steps).tolist(), 0
    for step, off in enumerate(noise):
        loss = 9.75 if step == spike else 2 + 3 / (1 + 50 * step / steps) + off / 20
        figures = {"time": began + step, "seconds": 1 + off / 100, "loss": loss, "grad/norm": 1 + off / 10}
        figures["lr"] = 3e-4 * (1 - step / steps)
        if step % LOGGED_EVERY == 0 and step - in_full >= step / 500:
            in_full = step
            figures |= {
                f"grad/block_norm/model.layers.{block}": 0.1 + noise[step - block] / 100 for block in range(BLOCKS)
            }
            figures |= {"throughput/tokens_per_sec": 50_000 + 500 * off, "memory/host_used_gib": 40 + off / 10}
        writer.values(step, figures)
        if step % 1000 == 999:
            writer.event("save", step, time=began + step, path=f"step={step}.ckpt", resumable=True)
    writer.event("end", steps - 1, outcome="finished")
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the record and the page")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = arguments.keep or Path(scratch)
        write_record(root, arguments.steps, spike=arguments.steps * 5 // 8)
        began = time.perf_counter()
        subprocess.run([sys.executable, "-m", "lightning_safety", "report", root], check=True)
        seconds, size = time.perf_counter() - began, (root / "report.html").stat().st_size
        record = sum(file.stat().st_size for file in root.rglob(f"*{SUFFIX}"))
    print(f"{arguments.steps:,} steps in a record of {record / 1e6:.0f} MB: {seconds:.1f} s, {size / 1e6:.2f} MB")


if __name__ == "__main__":
    main()
