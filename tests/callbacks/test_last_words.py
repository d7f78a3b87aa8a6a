"""What a failed job's terminal shows, under the real launchers."""

import contextlib
import io
import logging
import re
import subprocess
import sys
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint, RichProgressBar, TQDMProgressBar
from lightning.pytorch.utilities import rank_zero_info

from lightning_safety import GradientHealthMonitor, safety_callbacks
from lightning_safety.cli import main
from tests.callbacks import planted
from tests.diagnosis import logs
from tests.support import monitored, ranks
from tests.support.monitored import Regression

TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]


def run(root, *arguments, launcher=()):
    """The status, and all that the job's processes wrote."""
    command = [sys.executable, *launcher, "-m", "tests.callbacks.job", root, *arguments]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = subprocess.run(command, cwd=Path(__file__).parents[2], timeout=500, **options)
    return done.returncode, done.stdout


def assert_is_the_answer(text, cause, root):
    order = [cause, "Throughput: ", "skipped steps 1", f"ckpt_path='{root}/saved/step=4.ckpt'"]
    assert re.search(".*".join(map(re.escape, order)), text, re.DOTALL), text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "fault", "rank", "cause"),
    [
        ("ddp", "fail", "0", "exception on rank 0"),
        ("fsdp2_safe", "kill", "1", "killed on rank 1"),
        ("ddp", "stall", "1", "stalled on rank 1"),
    ],
)
def test_the_last_lines_are_the_answer_and_diagnose_tells_the_same(strategy, fault, rank, cause, tmp_path, capsys):
    status, output = run(tmp_path, strategy, fault, rank)
    last = output.rpartition("Root cause")[2]
    assert status == 1
    assert_is_the_answer(last, cause, tmp_path)
    assert last.splitlines()[-1].startswith("Resume with"), output
    assert output.count("Traceback (most recent call last)") == (fault == "fail"), output
    assert logs.verdict(output)[0][1] == [int(rank)]
    assert main(["diagnose", str(tmp_path)]) == 0
    told = capsys.readouterr().out
    assert_is_the_answer(told, cause, tmp_path)
    assert "step 3, skip: " in told


def skip_and_fail(root):
    def disturb(module, index):
        return planted.fail() if index == 5 else float("nan") if index == 3 else None

    callbacks = [*safety_callbacks(), ModelCheckpoint(root / "saved", "{step}", every_n_train_steps=2)]
    trainer = monitored.trainer("one_device", callbacks, default_root_dir=root, enable_checkpointing=True)
    trainer.fit(Regression(8, disturb))


def test_diagnose_adds_what_came_before_the_failure(tmp_path, capsys):
    ranks.launch(1, skip_and_fail, tmp_path)
    for folder in (tmp_path, *tmp_path.glob("crash_reports/*")):
        assert main(["diagnose", str(folder)]) == 0
        told = capsys.readouterr().out
        assert_is_the_answer(told, "exception on rank 0", tmp_path)
        assert "step 3, skip: " in told


def test_the_checkpoints_name_in_the_last_line_is_not_taken_for_progress():
    last_words = """Root cause: the job stalled on rank 1 (hang)
  | Watchdog: no progress for 16 s; behind: rank 1
  | rank 1 was at step 32, in the training step
Resume with trainer.fit(..., ckpt_path='/run/epoch=0-step=30.ckpt'), after 30 steps.
"""
    assert logs.verdict(last_words) == [("hang", [1])]


@pytest.mark.slow
def test_torchruns_own_summary_ends_with_the_answer(tmp_path):
    _, output = run(tmp_path, "ddp", "fail", "1", launcher=TORCHRUN)
    assert_is_the_answer(output.rpartition("first observed failure")[2], "exception on rank 1", tmp_path)
    assert "Connection closed" not in output


@pytest.mark.slow
def test_torchrun_is_stopped_when_its_restarts_cannot_help(tmp_path):
    status, output = run(tmp_path, "ddp", "fail", "1", launcher=[*TORCHRUN, "--max-restarts=20"])
    assert status
    assert output.count("stops trying: 2 attempts") == 1
    assert "step=4.ckpt'), after 4 steps.\nThe SIGTERM that torchrun reports" in output.partition("stops trying")[2]
    assert len(list(tmp_path.glob("run_records/*/*"))) == 3


@pytest.mark.slow
def test_lightnings_launcher_lets_rank_0_finish_after_a_preemption(tmp_path):
    status, output = run(tmp_path, "ddp", "preempt", "1")
    assert (status, output.splitlines()[-1]) == (143, "uploaded")
    assert "saved/last.ckpt'), after 6 steps" in output


class Terminal(io.StringIO):
    encoding = "utf-8"

    def isatty(self):
        return True


def fit_with_a_bar(bar):
    def disturb(module, index):
        if index == 2:
            rank_zero_info("A line of the log.")
        return float("nan") if index == 3 else None

    with contextlib.redirect_stdout(Terminal()) as terminal, contextlib.redirect_stderr(terminal):
        for name in ("lightning.pytorch", "lightning.fabric"):
            logging.getLogger(name).handlers, logging.getLogger(name).propagate = [logging.StreamHandler()], False
        bar = TQDMProgressBar() if bar == "tqdm" else RichProgressBar(console_kwargs={"width": 1000, "_environ": {}})
        trainer = monitored.trainer("one_device", [GradientHealthMonitor(), bar], enable_progress_bar=True)
        trainer.fit(Regression(6, disturb))
    return terminal.getvalue()


@pytest.mark.parametrize("bar", ["tqdm", "rich"])
def test_our_lines_do_not_tear_a_progress_bar(bar):
    pytest.importorskip(bar)
    if bar == "rich":
        pytest.importorskip("lightning", minversion="2.5.3", reason="its own bar fails with today's rich")
    (output,) = ranks.run(1, fit_with_a_bar, bar)
    assert "Epoch 0" in output
    for words in ("A line of the log.", "Step 3 was skipped"):
        (line,) = (line for line in output.split("\n") if words in line)
        assert "Epoch" not in line.rpartition("\r")[2]
