"""Time and memory of ``lightning-safety diagnose`` on logs of two sizes and several shapes.

python benchmarks/diagnose.py [--megabytes 1000] [--shapes training one-line]
"""

import argparse
import base64
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FRAME = '[rank{rank}]:   File "/opt/site-packages/torch/nn/modules/module.py", line {step}, in _call_impl\n'
ENDING = b"\n[rank1]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.\n"


def training(step: int) -> str:
    return (
        f"\x1b[32m2025-03-02 10:{step % 60:02}:00 INFO\x1b[0m step {step} loss {random.random():.4f} errors 0\n"
        f"\rEpoch 0:  4%|▍   | {step}/9000000 [00:02<00:48,  2.0it/s]\n"
    )


def tracebacks(step: int) -> str:
    rank = step % 512 + 2
    frames = FRAME.format(rank=rank, step=step) * 8
    return (
        f"[rank{rank}]: Traceback (most recent call last):\n{frames}[rank{rank}]: OSError: Connection reset by peer\n"
    )


SHAPES = {
    "training": training,
    "one-line": lambda step: " ".join(training(step).split()) + " ",
    "tracebacks": tracebacks,
    "random": lambda step: base64.b64encode(random.randbytes(300)).decode(),
}


def measure(path: Path) -> tuple[float, float, float]:
    """Seconds on the clock and of CPU, and the peak of resident megabytes."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "lightning_safety", "diagnose", "--json", str(path)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        first = json.load(process.stdout)["findings"][0]
        usage = os.wait4(process.pid, 0)[2]
    if (first["cause"], first["ranks"]) != ("gpu_oom", [1]):
        raise RuntimeError(f"The planted error was not found: {first}")
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def write(path: Path, text: bytes, megabytes: int) -> None:
    with path.open("wb") as log:
        log.write(b"WARNING: no space left on device, retrying\n")  # makes the reader follow the steps as well
        for _ in range(megabytes):
            log.write(text)
        log.write(ENDING)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    options = parser.parse_args()
    large = options.megabytes
    random.seed(0)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "job.log")
        write(path, b"", 0)
        print(f"start-up: {measure(path)[0]:.2f} s")
        print(f"{'log':26}{'seconds':>9}{'CPU':>7}{'peak MB':>9}{'CPU / that of a quarter':>25}")
        for name in options.shapes:
            text = "".join(map(SHAPES[name], range(10_000))).encode()[:1_000_000]
            write(path, text, large // 4)
            quarter = measure(path)[1]
            write(path, text, large)
            seconds, cpu, peak = measure(path)
            print(f"{name:26}{seconds:9.1f}{cpu:7.1f}{peak:9.0f}{cpu / quarter:25.1f}", flush=True)


if __name__ == "__main__":
    main()
