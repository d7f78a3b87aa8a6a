"""The command itself, on checks that need no GPU."""

import re
import subprocess
import sys
import time

import psutil
import pytest

from tests.gpu import __main__ as command
from tests.gpu import runner
from tests.gpu.checks import CHECKS
from tests.gpu.runner import Check
from tests.support import ranks

PAUSE = "import signal; signal.pause()"
HANG = f"import subprocess, sys; print(subprocess.Popen([sys.executable, '-c', {PAUSE!r}]).pid); {PAUSE}"


def python(name, code, seconds=60, **others):
    return Check(name, seconds, ["-c", code], **others)


@pytest.fixture
def run(monkeypatch, tmp_path, capsys):
    """Run the command on other checks, as if on a GPU. Returns its status and the lines of its summary."""

    def run(*checks, machine="A GPU"):
        monkeypatch.setattr(command, "CHECKS", checks)
        monkeypatch.setattr(command, "describe_machine", lambda _: machine)
        monkeypatch.setattr(sys, "argv", ["gpu", "--log", str(tmp_path / "log")])
        return command.main(), capsys.readouterr().out.partition("Summary")[2].splitlines()[1:-1]

    return run


def test_it_goes_on_after_a_failure_and_says_what_became_of_each_check(run, tmp_path):
    status, summary = run(
        python("timed", "import os; print(os.environ['TEST_DEVICE'])", alone=True),
        python("broken", "print('first words'); raise ValueError('last words')"),
        python("lacking", "", needs=["no_such_module"]),
        python("good", ""),
    )
    assert status == 1
    assert [re.sub(r" +\d+ s| +(?= )", "", line) for line in summary] == [
        "broken FAILED ValueError: last words",
        "lacking NOT RUN no_such_module is not installed",
        "good passed",
        "timed passed cuda",
    ]
    assert "first words" in (tmp_path / "log").read_text()


def test_the_status_is_0_only_if_all_ran_and_passed(run):
    assert run(python("good", ""))[0] == 0
    assert run(python("good", ""), python("lacking", "", needs=["no_such_module"]))[0] == 1
    with pytest.raises(SystemExit, match="--rehearse"):
        run(python("good", ""), machine="No GPU")


@pytest.mark.slow
def test_a_check_that_hangs_is_ended_with_its_children():
    hung, after = runner.run_all([python("hung", HANG, 2), python("after", "")], time.monotonic() + 60, 1, {})
    assert (hung.verdict, after.verdict) == (runner.TIMED_OUT, runner.PASSED)
    children = [psutil.Process(pid) for pid in map(int, re.findall(r"\A\d+", hung.output)) if psutil.pid_exists(pid)]
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in psutil.wait_procs(children, 1)[1])


def test_the_deadline_ends_one_check_and_keeps_the_next_from_starting():
    deadline = time.monotonic() + runner.GRACE_SECONDS + 0.5
    slow, late = runner.run_all([python("slow", PAUSE), python("late", "")], deadline, 1, {})
    assert slow.verdict != runner.PASSED
    assert "used up" in slow.remark
    assert late.verdict == runner.NOT_RUN


def test_a_skipped_test_fails_its_check(tmp_path):
    (tmp_path / "test_it.py").write_text("import pytest\ndef test_it(): pytest.skip()")
    arguments = [sys.executable, *runner.pytest(), "-p", "tests.conftest", tmp_path]
    done = subprocess.run(arguments, cwd=ranks.ROOT, capture_output=True, text=True)
    assert (done.returncode, "1 skipped" in done.stdout) == (1, True)


def test_every_test_in_the_table_exists():
    for named in (argument for check in CHECKS for argument in check.arguments if argument.startswith("tests/")):
        file, _, test = named.partition("::")
        assert f"def {test.partition('[')[0] + '(' if test else 'test_'}" in (ranks.ROOT / file).read_text(), named
