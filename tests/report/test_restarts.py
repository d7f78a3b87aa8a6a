"""What a job does when its launcher starts it again. Real ranks, with the variables that the launchers set."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import Callback, ModelCheckpoint

from lightning_safety import Rollback, safety_callbacks
from lightning_safety.report.reading import read_run, run_folders
from tests.callbacks import planted
from tests.callbacks.learner import Plant, spoil
from tests.support import monitored, ranks
from tests.support.monitored import Regression


def torchrun(count, job="tests"):
    return {"TORCHELASTIC_RESTART_COUNT": str(count), "TORCHELASTIC_RUN_ID": job}


def slurm(count, job="7"):
    return {"SLURM_RESTART_COUNT": str(count), "SLURM_JOB_ID": job}


def fit(root, variables, fault=None, at=5, ckpt_path=None, layout="one_device", extra=(), **hparams):
    """The steps that it ran, and the weights."""

    def disturb(module, _):
        steps.append(module.global_step)
        if fault and (module.global_step, module.global_rank) == (at, module.trainer.world_size - 1):
            fault()

    os.environ.update(variables)
    steps, saver = [], ModelCheckpoint(root / "saved", "{step}", every_n_train_steps=2)
    options = {"default_root_dir": root, "enable_checkpointing": True, "logger": False, "max_steps": 8}
    trainer = monitored.trainer(layout, [*safety_callbacks(), *extra, saver], **options)
    (module := Regression(8, disturb)).hparams.update(hparams)
    trainer.fit(module, ckpt_path=ckpt_path)
    return steps, monitored.weights(trainer)


def attempt(*args, **kwargs):
    return ranks.launch(1, fit, *args, **kwargs)[0]


def outcomes(root):
    return [each.outcome for each in read_run(root).attempts]


def test_a_restarted_job_without_a_ckpt_path_ends_with_the_weights_of_an_unbroken_one(tmp_path):
    _, expected = ranks.run(2, fit, tmp_path / "unbroken", {}, layout="safe_dp")[0]
    ranks.launch(2, fit, tmp_path, torchrun(0), planted.kill, layout="safe_dp")
    steps, weights = ranks.run(2, fit, tmp_path, torchrun(1), layout="safe_dp")[0]
    assert steps == [4, 5, 6, 7]
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    assert outcomes(tmp_path) == ["killed", "finished"]


@pytest.mark.parametrize(
    ("launcher", "ckpt_path"),
    [(slurm, None), pytest.param(torchrun, "last", marks=pytest.mark.slow), (torchrun, "base.ckpt")],
)
def test_a_restart_keeps_the_progress_whatever_the_script_asks_for(launcher, ckpt_path, tmp_path):
    if ckpt_path == "base.ckpt":
        attempt(tmp_path / "base", {}, planted.fail, at=2)
        ckpt_path = tmp_path / "base/saved/step=2.ckpt"
    attempt(tmp_path, launcher(0), planted.kill, ckpt_path=ckpt_path)
    assert attempt(tmp_path, launcher(1), ckpt_path=ckpt_path).value[0] == [4, 5, 6, 7]


@pytest.mark.parametrize("launcher", [slurm, pytest.param(torchrun, marks=pytest.mark.slow)])
def test_another_jobs_checkpoints_are_not_taken_up(launcher, tmp_path):
    attempt(tmp_path, launcher(0, "1"), planted.kill)
    other = attempt(tmp_path, launcher(1, "2"))
    assert other.value[0] == list(range(8))
    assert "begins at step 0" in other.output
    assert (tmp_path / "saved/step=4.ckpt").exists()
    assert len(run_folders(tmp_path)) == 2


@pytest.mark.parametrize(
    ("launcher", "fault"), [(torchrun, planted.fail), pytest.param(slurm, planted.segfault, marks=pytest.mark.slow)]
)
def test_the_same_failure_at_the_same_step_ends_the_job_but_not_a_persons_next_one(launcher, fault, tmp_path):
    for count in range(2):
        attempt(tmp_path, launcher(count), fault)
    for count in range(2, 4):
        refused = attempt(tmp_path, launcher(count), fault)
        assert "stops trying: 2 attempts" in refused.error
        assert f"in {fault.__name__}" in refused.error
    assert "at step 5" in planted.evidence(tmp_path)
    by_hand = {"ckpt_path": tmp_path / "saved/step=4.ckpt"}
    attempt(tmp_path, launcher(0, "8"), fault, **by_hand)
    assert attempt(tmp_path, launcher(1, "8"), **by_hand).value[0] == [4, 5, 6, 7]
    assert outcomes(tmp_path)[2:4] == ["gave_up"] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "faults",
    [[(planted.kill, 5)] * 3, [(planted.fail, 5), (planted.fail, 4)], [(planted.preempt, 2), (planted.preempt, 3)]],
    ids=["kills", "other_steps", "preemptions"],
)
def test_bad_luck_never_ends_a_job(faults, tmp_path):
    for count, (fault, at) in enumerate(faults):
        assert attempt(tmp_path, torchrun(count), fault, at).exitcode
    assert attempt(tmp_path, torchrun(len(faults))).value[0] == [4, 5, 6, 7]


def sweep(root, variables, trials):
    """The steps that each fit ran. A trial has its hyperparameter and its fault, which the script catches."""
    ran = []
    for rate, fault in trials:
        with suppress(KeyError):
            ran.append(fit(root, variables, fault, rate=rate)[0])
    return ran


ALL, REST = list(range(8)), [4, 5, 6, 7]


@pytest.mark.parametrize(
    ("first", "again", "expected"),
    [([1, 2], [1, 2], [[], REST]), ([1, 2], [2, 3], [ALL, ALL]), ([1, 1], [1, 1], [ALL, ALL]), ([1], [2], [ALL])],
    ids=["stages", "finished_ones_left_out", "alike", "drawn_anew"],
)
def test_a_fit_resumes_only_from_what_is_surely_its_own(first, again, expected, tmp_path):
    ranks.launch(1, sweep, tmp_path, torchrun(0), [*((rate, None) for rate in first[:-1]), (first[-1], planted.kill)])
    (restart,) = ranks.launch(1, sweep, tmp_path, torchrun(1), [(rate, None) for rate in again])
    assert restart.value == expected
    assert ("begins at step 0" in restart.output) == (ALL in expected)


def test_a_failure_that_the_script_catches_ends_no_job(tmp_path):
    for count in range(2):
        ranks.launch(1, sweep, tmp_path, torchrun(count), [(1, planted.fail), (2, planted.kill)])
    assert ranks.run(1, sweep, tmp_path, torchrun(2), [(1, planted.fail), (2, None)]) == [[REST]]


def test_jobs_that_began_from_one_checkpoint_each_keep_their_progress(tmp_path):
    attempt(tmp_path, {}, planted.fail, at=2)
    base = tmp_path / "base.ckpt"
    base.write_bytes((tmp_path / "saved/step=2.ckpt").read_bytes())
    attempt(tmp_path, slurm(0, "1"), planted.kill, ckpt_path=base)
    attempt(tmp_path, slurm(0, "2"), planted.kill, at=7, ckpt_path=base)
    assert attempt(tmp_path, slurm(1, "1"), ckpt_path=base).value[0] == REST


@pytest.mark.parametrize("ckpt_path", [None, "last"])
def test_an_old_preemptions_checkpoint_does_not_win_over_later_ones(ckpt_path, tmp_path):
    attempt(tmp_path, torchrun(0), planted.preempt, at=0, ckpt_path=ckpt_path)
    attempt(tmp_path, torchrun(1), planted.kill, at=7, ckpt_path=ckpt_path)
    assert attempt(tmp_path, torchrun(2), ckpt_path=ckpt_path).value[0] == [6, 7]


def test_a_checkpoint_that_a_rollback_went_back_past_is_still_resumed_from(tmp_path):
    attempt(tmp_path, torchrun(0), planted.kill, extra=[Plant(spoil, (4,)), Rollback()])
    assert read_run(tmp_path).attempts[0].last("rollback").fields["to_step"] == 0
    assert attempt(tmp_path, torchrun(1), extra=[Plant(spoil, ()), Rollback()]).value[0][0] == 4


def test_a_restart_gives_no_more_rollbacks(tmp_path):
    extra = [Plant(spoil, (4,)), Rollback(max_rollbacks=0)]
    assert "the run diverged" in attempt(tmp_path, torchrun(0), extra=extra).error
    assert "stops trying: it has no rollback left" in attempt(tmp_path, torchrun(1), extra=extra).error


class Flaky(Callback):
    def __init__(self, fails):
        self.fails = fails

    def on_fit_start(self, *_):
        if self.fails:
            planted.fail()


def test_a_start_up_that_fails_now_and_then_ends_no_job(tmp_path):
    for count, fails in enumerate([True, False, True]):
        assert attempt(tmp_path, torchrun(count), planted.kill, extra=[Flaky(fails)]).exitcode
    assert attempt(tmp_path, torchrun(3), extra=[Flaky(False)]).value[0] == REST


@pytest.mark.slow
def test_under_torchrun_a_job_outlives_a_kill_a_freeze_and_a_preemption():
    script = Path(__file__).parents[2] / "benchmarks/restarts.py"
    options = ["--steps=60", "--faults=3", "--timeout=10"]
    done = subprocess.run([sys.executable, script, *options], capture_output=True, text=True)
    assert "unbroken run's weights: 0\n" in done.stdout, done.stdout + done.stderr
    assert all(outcome in done.stdout.partition("attempts:")[2] for outcome in ("killed", "hang", "preempted"))
