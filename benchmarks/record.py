"""What the record of a long run costs to write, how large it is, and how long it takes to read."""

import argparse
import random
import tempfile
import time
from pathlib import Path

from lightning_safety.callbacks._shared.journal import THINNING
from lightning_safety.report.accounting import time_spent
from lightning_safety.report.reading import read_run
from lightning_safety.report.writing import FOLDER, SUFFIX, VERSION, Writer

LOGGED = [*(f"grad/block_norm/model.layers.{index}" for index in range(32)), *(f"other/{i}" for i in range(25))]


def write(root: Path, steps: int) -> None:
    writer, last_in_full = Writer(root / FOLDER / "run" / f"attempt{SUFFIX}"), 0
    writer.event("start", 0, version=VERSION)
    writer.event("train", 0)
    for step in range(steps):
        values = {
            "time": time.time(),
            "seconds": random.random(),
            "loss": random.random(),
            "grad/norm": random.random(),
        }
        if step % 50 == 49 and step - last_in_full >= step * THINNING:
            values, last_in_full = values | {name: random.random() for name in LOGGED}, step
        writer.values(step, values | {"grad/norm": 99} if step == steps // 2 else values)
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as scratch:
        began = time.process_time()
        write(Path(scratch), steps)
        written = time.process_time()
        time_spent(run := read_run(Path(scratch)))
        read = time.process_time()
        assert run.series["grad/norm"].values.argmax() == steps // 2
        size = run.attempts[0].path.stat().st_size
    print(f"CPU time: {(written - began) / steps * 1e6:.0f} us a step to write, {read - written:.1f} s to read")
    print(f"size: {size / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
