"""The record of real runs, against what the runs were made to do."""

import json
import math
import os
import signal
import time
from pathlib import Path

import lightning
import pytest
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_safety import CrashReporter, MemoryMonitor, safety_callbacks
from lightning_safety.callbacks._shared.records.journal import journal
from lightning_safety.report.accounting import goodput, time_spent
from lightning_safety.report.reading import read_folder, read_run, run_folders
from lightning_safety.report.restarts import Launch, earlier_attempts
from lightning_safety.report.summary import troubles
from lightning_safety.report.writing import Writer
from tests.support import monitored, ranks
from tests.support.monitored import Regression

STEP = 0.03


class Timed(Regression):
    """Its steps take ``STEP`` seconds, and a validation run takes three times that."""

    def __init__(self, kill_at=None):
        super().__init__(12)
        self.kill_at = kill_at

    def training_step(self, batch, batch_idx):
        if self.global_step == self.kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(STEP)
        return super().training_step(batch, batch_idx)

    def val_dataloader(self):
        return [0]

    def validation_step(self, batch):
        time.sleep(3 * STEP)
        self.log_dict({"accuracy": 0.5, "val/loss": 100.0 + self.global_step}, batch_size=1)


def fit(root, kill_at=None, ckpt_path=None, extra=(), callbacks=safety_callbacks, **options):
    saver = ModelCheckpoint(root / "saved", "{step}", every_n_train_steps=4, save_top_k=-1)
    options = {"default_root_dir": root, "enable_checkpointing": True, "logger": False, "max_steps": 12} | options
    trainer = monitored.trainer("one_device", [*callbacks(), saver, *extra], **options)
    trainer.fit(Timed(kill_at), ckpt_path=ckpt_path)
    return trainer


class Asked(Callback):
    """When each step's goodput was taken. A busy machine may put that well after the step's end."""

    def on_train_start(self, trainer, _):
        self.times, take = {}, journal(trainer).goodput

        def noting():
            self.times.setdefault(trainer.global_step, time.time())
            return take()

        journal(trainer).goodput = noting


def goodput_of_a_resume(root):
    trainer = fit(root, ckpt_path=root / "saved/step=4.ckpt", extra=[asked := Asked()])
    return float(trainer.callback_metrics["throughput/goodput"]), asked.times[12], time.time()


def test_a_killed_run_is_read_up_to_the_cut_and_goes_on_in_the_same_record(tmp_path):
    began = time.time()
    assert ranks.launch(1, fit, tmp_path, kill_at=7)[0].exitcode == -signal.SIGKILL
    (attempt,) = read_run(tmp_path).attempts
    assert (attempt.outcome, attempt.last_heard[0]) == (None, 6)
    with attempt.path.open("a") as file:
        file.write('{"step":7,"seco')

    ((logged, asked, ended),) = ranks.run(1, goodput_of_a_resume, tmp_path)
    run = read_run(tmp_path)
    assert [attempt.outcome for attempt in run.attempts] == ["killed", "finished"]
    seconds = run.series["seconds"]
    assert len(seconds.steps) == 7 + 8
    first = 3 if lightning.__version__.startswith("2.4.") else 4  # which gives its loggers the last number again
    assert seconds.kept.tolist() == [True] * first + [False] * (7 - first) + [True] * 8
    assert (seconds.values >= STEP).all()
    assert [event.fields["path"][-8:] for event in run.events if event.kind == "save"][:2] == ["p=4.ckpt", "p=8.ckpt"]
    assert run.series["memory/host_used_gib"].values.min() > 0
    spent = time_spent(run)
    assert spent["steps that were lost"] >= 3 * STEP
    assert spent["steps that were kept"] >= (first + 8) * STEP
    assert sum(spent.values()) == pytest.approx(run.events[-1].time - run.attempts[0].start.time, abs=0.01)
    assert began - 1 < run.attempts[0].start.time < run.events[-1].time < ended
    assert logged == pytest.approx(spent["steps that were kept"] / (asked - run.attempts[0].start.time), rel=0.05)


class Undoing(Callback):
    def on_train_batch_end(self, trainer, *_):
        step = trainer.global_step - 1
        journal(trainer).add(step, {"own": math.nan if step == 2 else step})
        if step == 2:
            journal(trainer).event("skip", step)
        if step == 8:
            journal(trainer).event("rollback", step, to_step=6)


def test_skips_rollbacks_and_validation_are_no_part_of_the_goodput(tmp_path):
    trainer = fit(tmp_path, extra=[Undoing(), asked := Asked()], val_check_interval=6, num_sanity_val_steps=1)
    run = read_run(tmp_path)
    own, spent = run.series["own"], time_spent(run)
    assert own.steps[~own.kept].tolist() == [2, 6, 7, 8]
    assert own.values.tolist() == pytest.approx([0, 1, math.nan, *range(3, 12)], nan_ok=True)
    assert [event.step for event in run.events if event.kind == "validation"] == [5, 11]
    validation = run.series["validation_loss"]
    assert (validation.steps.tolist(), validation.values.tolist()) == ([5, 11], [106, 112])
    assert run.series["lr"].values.tolist() == [1e-3] * 12
    assert spent["validation"] >= 6 * STEP
    assert spent["steps that were lost"] >= 4 * STEP
    logged = float(trainer.callback_metrics["throughput/goodput"])
    so_far = asked.times[12] - run.attempts[0].start.time
    assert logged == pytest.approx(spent["steps that were kept"] / so_far, rel=0.05)
    assert 0 < goodput(spent) < logged
    for line in run.attempts[0].path.read_text().splitlines():
        json.loads(line, parse_constant=pytest.fail)


@pytest.mark.parametrize("kind", [CrashReporter, MemoryMonitor])
def test_unrelated_runs_in_one_folder_are_kept_apart(kind, tmp_path):
    def fit_briefly(**options):
        return fit(tmp_path, callbacks=lambda: [kind()], limit_val_batches=0, **options)

    fit_briefly(max_steps=4)
    fit_briefly(max_steps=2).save_checkpoint(tmp_path / "after_fit.ckpt")
    second, first = run_folders(tmp_path)
    assert read_run(tmp_path).series["seconds"].steps.tolist() == [0, 1]
    fit_briefly(max_steps=3, ckpt_path=tmp_path / "after_fit.ckpt")
    assert read_run(tmp_path).folder == second
    fit_briefly(max_steps=5, ckpt_path=tmp_path / "saved/step=4.ckpt")
    assert read_run(tmp_path).folder == first
    assert [len(read_run(folder).attempts) for folder in run_folders(tmp_path)] == [2, 2]


def test_a_record_that_cannot_be_written_ends_no_run(tmp_path, caplog):
    (tmp_path / "run_records").touch()
    assert fit(tmp_path, max_steps=2).global_step == 2
    assert caplog.text.count("will have gaps") == 1


@pytest.mark.skipif(not os.access("/dev/full", os.W_OK), reason="needs Linux")
def test_a_full_disk_costs_one_warning(tmp_path, caplog):
    (tmp_path / "full").symlink_to("/dev/full")
    writer = Writer(tmp_path / "full")
    for step in range(3):
        writer.values(step, {"loss": 1.0})
    writer.close()
    assert caplog.text.count("No space left") == 1


def test_a_url_as_root_keeps_the_record_in_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fit(tmp_path, max_steps=2, default_root_dir="memory://bucket/run")
    assert read_run(tmp_path).attempts[0].outcome == "finished"


def test_every_cut_is_read_and_what_is_unknown_is_passed_over(tmp_path):
    writer = Writer(tmp_path / "run_records/a/a.jsonl")
    writer.event("start", 0, version=1, new_field=[1])
    for step in range(3):
        writer.values(step, {"seconds": 0.5, "new/figure": step})
        writer.event("new_event", step, 'text with {"event": and\na new line')
    writer.close()
    whole = writer.path.read_bytes()
    for cut in range(whole.index(b"\n"), len(whole)):
        writer.path.write_bytes(whole[:cut] + b'\n\0\xff\n[1]\n{"step":"one"}\n')
        run = read_run(tmp_path)
        steps = run.series["seconds"].steps.tolist() if run.series else []
        assert steps == list(range(whole[: cut + 1].count(b".0}\n")))
        assert sum(time_spent(run).values()) >= len(steps) / 2


def test_a_stored_record_of_version_1_is_still_read():
    """A real job wrote it, which failed in step 10 and was requeued. Only its paths were shortened since."""
    run = read_folder(Path(__file__).with_name("record-version-1"))
    assert [attempt.outcome for attempt in run.attempts] == ["exception", "finished"]
    loss = run.series["loss"]
    assert (loss.steps[loss.kept].tolist(), loss.values[0]) == ([0, 1, 3, 7, 8, 9, 11], 2.59551)
    assert [line.split(":")[0].strip() for line in troubles(run)[2:5]] == [
        "step 6, skip",
        "step 6, rollback",
        "after step 9, attempt 1 ended (exception)",
    ]
    spent = time_spent(run)
    assert (spent["saves"], sum(spent.values())) == pytest.approx((0.0208, 1.331), abs=1e-4)
    requeued = Launch(2023656261, 3148718638, fit=0, slurm_job="7", requeues=2, torchrun_job=None, restarts=0)
    assert earlier_attempts([run], requeued) == run


def test_a_later_version_and_a_folder_without_a_record_are_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="holds no record"):
        read_run(tmp_path)
    writer = Writer(tmp_path / "run_records/a/a.jsonl")
    writer.event("start", 0, version=2)
    writer.close()
    with pytest.raises(ValueError, match=r"version 2 .* Upgrade"):
        read_run(tmp_path)
