"""Run checks, each in a process of its own and under a time limit, all before one deadline."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec

import psutil

from tests.support.ranks import ROOT

PASSED, FAILED, TIMED_OUT, NOT_RUN = "passed", "FAILED", "TIMED OUT", "NOT RUN"
GRACE_SECONDS = 3  # for pytest to print the failures so far, once it is interrupted


@dataclass(frozen=True)
class Check:
    name: str
    seconds: float
    arguments: Sequence[str]  # of Python
    needs: Sequence[str] = ()  # modules that a machine may lack
    small: Sequence[str] = ("-m", "not gpu")  # further arguments in a rehearsal
    alone: bool = False  # it takes timings, so it has the machine to itself, and its output is shown

    def rehearsed(self, slack: float) -> "Check":
        return replace(self, seconds=self.seconds * slack, arguments=[*self.arguments, *self.small])


@dataclass(frozen=True)
class Result:
    check: Check
    verdict: str
    remark: str
    seconds: float = 0.0
    output: str = ""

    def __str__(self) -> str:
        return f"{self.check.name:14}{self.verdict:10}{self.seconds:4.0f} s  {self.remark[:100]}".rstrip()


def pytest(*tests: str) -> list[str]:
    """The arguments that run these tests, which are named from ``tests/``."""
    options = ["-v", "-rfEP", "--tb=short", "--durations=5", "--no-skips", "-p", "no:cacheprovider"]
    return ["-m", "pytest", *options, *(f"tests/{test}" for test in tests)]


def run_all(checks: Sequence[Check], deadline: float, lanes: int, variables: Mapping[str, str]) -> Iterator[Result]:
    """Every check's result. Most of a small check's time is the host's, so ``lanes`` of them run side by side."""
    for alone in (False, True):
        with ThreadPoolExecutor(1 if alone else lanes) as pool:
            yield from pool.map(lambda check: _run(check, deadline, variables), [c for c in checks if c.alone == alone])


def _run(check: Check, deadline: float, variables: Mapping[str, str]) -> Result:
    if missing := [module for module in check.needs if find_spec(module) is None]:
        return Result(check, NOT_RUN, f"{', '.join(missing)} is not installed")
    start = time.monotonic()
    if (limit := min(check.seconds, deadline - start - GRACE_SECONDS)) <= 0:
        return Result(check, NOT_RUN, "the time for all checks was used up")
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as log:
        command = [sys.executable, "-u", *check.arguments]
        process = subprocess.Popen(command, cwd=ROOT, env={**os.environ, **variables}, stdout=log, stderr=log)
        try:
            verdict = FAILED if process.wait(limit) else PASSED
        except subprocess.TimeoutExpired:
            verdict = TIMED_OUT
            _stop(process)
        log.seek(0)
        output = log.read()
    remark = output.strip().rpartition("\n")[2].strip("= ")
    if verdict == TIMED_OUT:
        remark = "at its own limit" if limit == check.seconds else "when the time for all checks was used up"
    return Result(check, verdict, remark, time.monotonic() - start, output)


def _stop(process: subprocess.Popen) -> None:
    """End the process and all that it started: a rank that stayed would hold the GPU during the next checks."""
    family = [top := psutil.Process(process.pid), *top.children(recursive=True)]
    process.send_signal(signal.SIGINT)
    with suppress(subprocess.TimeoutExpired):
        process.wait(GRACE_SECONDS)
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()
