import os
import sys
import threading
import time
from datetime import timedelta
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch.utils.data import DataLoader

from lightning_safety import FSDP2SafeStrategy, PreemptionCheckpoint
from lightning_safety.callbacks import watchdog
from lightning_safety.callbacks._shared.records import recorder
from lightning_safety.callbacks._shared.records.recording import recorder_of
from lightning_safety.callbacks.watchdog import Watchdog
from lightning_safety.checkpoint.storage import streams as storage
from lightning_safety.diagnosis.records import Record, read_run
from tests.callbacks import planted
from tests.callbacks.planted import evidence, fit, verdict
from tests.diagnosis import logs
from tests.support import ranks, waiting
from tests.support.monitored import Regression

TIMEOUT = 15 if ranks.ON_GPU else 3  # NCCL connects during the first step


def fit_with(limits, *args, **kwargs):
    """Fit with the module's limits shortened, so that the tests wait less."""
    recorder.BEAT = 0.3
    vars(watchdog).update(limits)
    fit(*args, **kwargs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "phase", "described"),
    [
        ("fsdp2_safe", "step", "the training step"),
        ("fsdp2_safe", "loader", "the wait for a training batch"),
        ("ddp", "save", "a checkpoint's save"),
    ],
)
def test_a_stall_ends_every_rank_and_names_the_one_behind(strategy, phase, described, tmp_path):
    outcomes = ranks.launch(
        3, fit_with, {}, tmp_path, [Watchdog(TIMEOUT)], planted.stall, phase, strategy=strategy, timeout=60
    )
    assert all(outcome.exitcode for outcome in outcomes)
    assert verdict(tmp_path) == [("hang", [1])]
    assert f"rank 1 was at step 2, in {described}" in evidence(tmp_path)
    printed = "".join(outcome.output for outcome in outcomes)
    assert "in stall" in printed
    assert logs.verdict(printed) == [("hang", [1])]
    assert "in stall" in next(tmp_path.glob("crash_reports/*/rank1.trail")).read_text()


@pytest.mark.slow
def test_a_stopped_process_is_named_and_ended_by_the_others(tmp_path):
    callbacks = [Watchdog(timedelta(seconds=TIMEOUT))]
    outcomes = ranks.launch(2, fit_with, {}, tmp_path, callbacks, planted.stop, strategy="ddp", timeout=60)
    assert all(outcome.exitcode for outcome in outcomes)
    assert verdict(tmp_path) == [("hang", [1])]


@pytest.mark.slow
def test_a_rank_that_holds_the_gil_still_ends(tmp_path):
    arguments = (tmp_path, [Watchdog(1.5)], planted.hold_the_gil)
    (outcome,) = ranks.launch(1, fit_with, {}, *arguments, at=0, accelerator="cpu", timeout=60)
    assert outcome.exitcode == 1
    assert verdict(tmp_path) == [("hang", [0])]
    assert "in hold_the_gil" in evidence(tmp_path)


def pause_until_reported(folder):
    waiting.until(lambda: any(record.stall for run in folder.glob("crash_reports/*") for record in read_run(run)))


def test_without_a_timeout_a_stall_is_reported_and_the_run_goes_on(tmp_path):
    limits = {"SHORTEST_STALL": 1, "SLOWNESS": 2}
    pause = partial(pause_until_reported, tmp_path)
    outcomes = ranks.launch(2, fit_with, limits, tmp_path, [Watchdog()], pause, strategy="ddp")
    assert [outcome.exitcode for outcome in outcomes] == [0, 0]
    assert "behind: rank 1" in outcomes[0].output + outcomes[1].output
    assert verdict(tmp_path) == []


class Visiting(Regression):
    """Calls ``visit`` with each point that it comes to."""

    def __init__(self, visit):
        super().__init__(3)
        self.visit = visit

    def train_dataloader(self):
        self.visit("train_dataloader")
        return DataLoader(range(3), None, collate_fn=lambda index: self.visit(f"batch {index}") or self.data[index])

    def val_dataloader(self):
        return DataLoader([0])

    def validation_step(self, *_):
        pass

    def on_save_checkpoint(self, checkpoint):
        self.visit("save")


def resume_slowly(folder):
    recorder.BEAT, watchdog.FROZEN_BEATS = 0.05, 4
    options = {"strategy": "fsdp2_safe", "accelerator": "cpu", "default_root_dir": folder}
    options["use_distributed_sampler"] = False  # which would shuffle
    first = ranks.trainer(max_steps=1, **options)
    first.fit(Visiting(lambda _: None))
    first.save_checkpoint(folder / "run.ckpt")
    seconds = {"train_dataloader": 2, "batch 0": 2, "batch 2": 30}
    module = Visiting(lambda point: time.sleep(seconds.get(point, 0)))
    ranks.trainer(max_steps=3, callbacks=[Watchdog(1.5)], **options).fit(module, ckpt_path=folder / "run.ckpt")


def test_a_resume_may_take_its_time_to_the_first_batch_but_not_to_the_next(tmp_path):
    assert ranks.launch(1, resume_slowly, tmp_path, timeout=60)[0].exitcode == 1
    assert "rank 0 was at step 2, in the wait for a training batch" in evidence(tmp_path)


@pytest.mark.parametrize("weights_only", [False, True])
def test_start_up_lasts_past_the_sanity_check_and_a_save_only_while_it_saves(weights_only, tmp_path):
    phases, saver = {}, ModelCheckpoint(tmp_path, every_n_train_steps=2, save_weights_only=weights_only)
    options = {"default_root_dir": tmp_path, "enable_checkpointing": True, "max_epochs": 1}
    trainer = ranks.trainer(callbacks=[Watchdog(), saver], **options)
    trainer.fit(Visiting(lambda point: phases.update({point: recorder_of(trainer).position[0]})))
    assert phases["train_dataloader"] == phases["batch 0"] == "start-up"
    assert phases["batch 1"] == phases["batch 2"] == "the wait for a training batch"
    assert phases["save"] == "a checkpoint's save"


def die_or_wait():
    """A backend that, like NCCL, does not notice that the other rank is gone."""
    time.sleep(0.5)
    planted.kill() if os.environ["RANK"] == "1" else planted.stall()


def fit_and_lose_rank_1(folder):
    fit_with({"ABANDONED": 1}, folder, [Watchdog()], die_or_wait, at=int(os.environ["RANK"]), strategy="ddp")


def test_a_rank_does_not_wait_for_a_dead_rank(tmp_path):
    outcomes = ranks.launch(2, fit_and_lose_rank_1, tmp_path, timeout=60)
    assert [outcome.exitcode for outcome in outcomes] == [1, -9]
    assert verdict(tmp_path) == [("killed", [1])]


def slow_the_disk(seconds):
    """The first file of tensors that this process writes takes so long."""
    delays = [seconds]

    def hold_up(event, arguments):
        if event == "open" and str(arguments[0]).endswith(".distcp") and delays:
            time.sleep(delays.pop())

    sys.addaudithook(hold_up)


def fail_during_a_background_save(folder, seconds, save_limit):
    recorder.BEAT, watchdog.ABANDONED, watchdog.UNFAMILIAR_STALL, watchdog.SHORTEST_STALL = 0.1, 0.2, save_limit, 0
    slow_the_disk(seconds)
    module = Regression(4, lambda module, step: planted.fail() if (module.global_rank, step) == (1, 2) else None)
    callbacks = [Watchdog(), ModelCheckpoint(folder, "{step}", every_n_train_steps=2)]
    options = {"default_root_dir": folder, "enable_checkpointing": True, "max_epochs": 1}
    options |= {"use_distributed_sampler": False, "strategy": FSDP2SafeStrategy(async_checkpoint=True)}
    ranks.trainer(callbacks=callbacks, **options).fit(module)


@pytest.mark.parametrize(("seconds", "save_limit"), [(1.5, 100), (100, 0.5)], ids=["slow", "stuck"])
def test_a_failure_waits_for_a_background_save_unless_that_is_stuck(seconds, save_limit, tmp_path):
    outcomes = ranks.launch(2, fail_during_a_background_save, tmp_path, seconds, save_limit, timeout=60)
    assert all(outcome.exitcode for outcome in outcomes)
    assert (tmp_path / "step=2.ckpt/checkpoint.json").exists() == (seconds < save_limit)


@pytest.mark.parametrize(
    ("write", "is_save"),
    [
        (lambda path: storage.write_file(path, b"ours"), True),
        (lambda path: TorchCheckpointIO().save_checkpoint({}, path), True),
        (lambda path: path.write_text("a logger's"), False),
    ],
)
def test_a_save_in_another_thread_is_known_by_its_stack(write, is_save, tmp_path):
    inside, seen = threading.Barrier(2, timeout=30), threading.Event()

    class HeldUp(type(tmp_path)):
        def __fspath__(self):
            if not seen.is_set():
                inside.wait()
                seen.wait()
            return str(self)

    watching = recorder.Recorder(tmp_path / "crash_reports/run", 0, 1, torch.device("cpu"))
    (thread := threading.Thread(target=write, args=[HeldUp(tmp_path / "file")])).start()
    try:
        inside.wait()
        assert watching.is_saving_in_background() == is_save
    finally:
        seen.set()
        thread.join()
        watching.finish()


def fit_beside_a_stale_record(folder):
    def leave_stale_record():
        (run,) = folder.glob("crash_reports/*")
        Record(1, 2, "another-host", 811, 0.0, time=100.0, errors=["KeyError: 'from before the restart'"]).write(run)
        (run / "failed").touch()
        time.sleep(1.5)

    fit_with({"ABANDONED": 0.3}, folder, [Watchdog()], leave_stale_record, at=0)


def test_a_failure_from_before_a_restart_does_not_end_the_run(tmp_path):
    assert ranks.launch(1, fit_beside_a_stale_record, tmp_path)[0].exitcode == 0


def launch_and_vanish(folder):
    if not os.fork():
        fit(folder, [Watchdog()], planted.stall, at=0, accelerator="cpu")
    while not any(folder.glob("crash_reports/*/rank0.json")):
        time.sleep(0.05)
    time.sleep(0.5)


def ends_by_itself(folder):
    (record,) = read_run(next(folder.glob("crash_reports/*")))
    deadline = time.monotonic() + 30
    while (orphan := record.process()) and time.monotonic() < deadline:
        time.sleep(0.1)
    if orphan:
        orphan.kill()
    return orphan is None


def test_a_rank_does_not_outlive_its_launcher(tmp_path):
    ranks.run(1, launch_and_vanish, tmp_path)
    assert ends_by_itself(tmp_path)


def vanish_in_mid_training(folder, stalls):
    def take_time(module, step):
        (folder / "training").touch()
        time.sleep(100 if stalls else 0.2)

    if not os.fork():
        os.chdir(folder)  # the launch's own folder goes with the launcher
        recorder.BEAT, watchdog.SHORTEST_STALL = 0.1, 0.5 if stalls else 30
        slow_the_disk(1)
        options = {"strategy": "fsdp2_safe", "accelerator": "cpu", "default_root_dir": folder, "max_epochs": 1}
        ranks.trainer(callbacks=[PreemptionCheckpoint(), Watchdog()], **options).fit(Regression(500, take_time))
    while not (folder / "training").exists():
        time.sleep(0.05)


@pytest.mark.parametrize("stalls", [False, True])
def test_a_rank_whose_launcher_is_gone_saves_first_if_it_can(stalls, tmp_path):
    ranks.run(1, vanish_in_mid_training, tmp_path, stalls)
    assert ends_by_itself(tmp_path)
    assert (tmp_path / "checkpoints/last.ckpt/checkpoint.json").exists() != stalls


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), float("inf"), "60", True, timedelta(0)])
def test_a_timeout_that_is_no_duration_is_refused(timeout):
    with pytest.raises(ValueError, match="positive number of seconds"):
        Watchdog(timeout)
