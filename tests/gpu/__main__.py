"""Run all that needs a GPU, on one GPU, in under 9 minutes and without a network.

The status is 0 only if every check ran and passed.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

from tests.gpu.checks import CHECKS
from tests.gpu.runner import PASSED, Result, run_all

BUDGET_SECONDS = 530
REHEARSAL_SLACK = 5  # the limits are for a GPU's host, with many cores
CORES_PER_CHECK, MOST_LANES = 4, 3
_DESCRIBE = """
import importlib.metadata, sys, torch
device = torch.cuda.get_device_name() if torch.cuda.is_available() else "No GPU"
versions = (f"{name} {importlib.metadata.version(name)}" for name in ("torch", "lightning", "transformers"))
print(device, f"Python {sys.version.split()[0]}", *versions, sep=", ")
"""


def parse_arguments() -> argparse.Namespace:
    names = [check.name for check in CHECKS]
    parser = argparse.ArgumentParser("python -m tests.gpu", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CHECK", help=f"of {', '.join(names)}; by default all")
    parser.add_argument("--rehearse", action="store_true", help="run the checks small, on the CPU")
    parser.add_argument("--log", type=Path, default=Path("build/gpu.log"), help="the file for all their output")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in names]:
        parser.error(f"{unknown[0]} is not one of {', '.join(names)}")
    return arguments


def describe_machine(variables: dict[str, str]) -> str:
    """Asked of another process, so that this one holds none of the GPU."""
    command = [sys.executable, "-c", _DESCRIBE]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=120)
    if done.returncode:
        sys.exit(f"No check can run: {done.stderr.strip().splitlines()[-1]}")
    return done.stdout.strip()


def excerpt(result: Result) -> str:
    """The end of the output of a check that failed, or that measured something."""
    shown = result.verdict != PASSED or result.check.alone
    return "".join(f"\n    {line[:160]}" for line in result.output.splitlines()[-12:]) if shown else ""


def main() -> int:
    start, arguments = time.monotonic(), parse_arguments()
    checks = [check for check in CHECKS if check.name in arguments.names or not arguments.names]
    budget, variables = BUDGET_SECONDS, {"TEST_DEVICE": "cuda", "HF_HUB_OFFLINE": "1"}
    if arguments.rehearse:
        checks, budget = [check.rehearsed(REHEARSAL_SLACK) for check in checks], budget * REHEARSAL_SLACK
        variables |= {"TEST_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    machine = describe_machine(variables)
    if machine.startswith("No GPU") and not arguments.rehearse:
        sys.exit(f"{machine}. Use --rehearse to run the checks on the CPU.")

    lanes, results = min(max(os.cpu_count() // CORES_PER_CHECK, 1), MOST_LANES), []
    arguments.log.parent.mkdir(parents=True, exist_ok=True)
    with arguments.log.open("w", encoding="utf-8") as log:
        print(machine, file=log)
        for result in run_all(checks, start + budget, lanes, variables):
            results.append(result)
            print(f"{result}{excerpt(result)}", flush=True)
            print(f"\n#### {result}\n{result.output}", file=log, flush=True)

    passed = sum(result.verdict == PASSED for result in results)
    title = "Rehearsal on the CPU, which proves nothing about a GPU" if arguments.rehearse else "Summary"
    print(f"\n{title}. {machine}", *results, sep="\n")
    print(f"{passed} of {len(results)} passed in {time.monotonic() - start:.0f} s. All output is in {arguments.log}.")
    return int(passed < len(results))


if __name__ == "__main__":
    sys.exit(main())
