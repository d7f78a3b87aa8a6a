"""What a job does when its launcher starts it again. Real ranks, with the variables that the launchers set."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_safety import safety_callbacks
from lightning_safety.report.reading import read_run, run_folders
from tests.callbacks import planted
from tests.support import monitored, ranks
from tests.support.monitored import Regression


def torchrun(count, job="tests"):
    return {"TORCHELASTIC_RESTART_COUNT": str(count), "TORCHELASTIC_RUN_ID": job}


def slurm(count, job="7"):
    return {"SLURM_RESTART_COUNT": str(count), "SLURM_JOB_ID": job}


def fit(root, variables, fault=None, at=5, ckpt_path=None, layout="one_device"):
    """The steps that it ran, and the weights."""

    def disturb(module, _):
        steps.append(module.global_step)
        if fault and (module.global_step, module.global_rank) == (at, module.trainer.world_size - 1):
            fault()

    os.environ.update(variables)
    steps, saver = [], ModelCheckpoint(root / "saved", "{step}", every_n_train_steps=2)
    options = {"default_root_dir": root, "enable_checkpointing": True, "logger": False, "max_steps": 8}
    trainer = monitored.trainer(layout, [*safety_callbacks(), saver], **options)
    trainer.fit(Regression(8, disturb), ckpt_path=ckpt_path)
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


def fit_in_two_stages(root, variables, fault):
    return fit(root / "shared", variables)[0], fit(root / "shared", variables, fault)[0]


@pytest.mark.slow
def test_each_fit_of_a_script_resumes_from_its_own_checkpoint(tmp_path):
    ranks.launch(1, fit_in_two_stages, tmp_path, torchrun(0), planted.kill)
    assert ranks.run(1, fit_in_two_stages, tmp_path, torchrun(1), None) == [([], [4, 5, 6, 7])]


@pytest.mark.slow
def test_under_torchrun_a_job_outlives_a_kill_a_freeze_and_a_preemption():
    script = Path(__file__).parents[2] / "benchmarks/restarts.py"
    options = ["--steps=60", "--faults=3", "--timeout=10"]
    done = subprocess.run([sys.executable, script, *options], capture_output=True, text=True)
    assert "unbroken run's weights: 0\n" in done.stdout, done.stdout + done.stderr
    assert all(outcome in done.stdout.partition("attempts:")[2] for outcome in ("killed", "hang", "preempted"))
