import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import warnings

import fsspec
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.utils.data import DataLoader

from lightning_safety import FSDP2SafeStrategy, PreemptionCheckpoint
from tests.support import monitored, ranks
from tests.support.monitored import Regression


class Signalled(Regression):
    """One rank gets a signal in the middle of batch 2. Every batch is the same, so a resume may begin at any."""

    def __init__(self, rank=None, number=signal.SIGTERM, workers=0):
        super().__init__(1)
        self.data, self.rank, self.number, self.workers = self.data * 8, rank, number, workers

    def train_dataloader(self):
        return DataLoader(self.data, batch_size=None, num_workers=self.workers)

    def on_before_backward(self, loss):
        if self.trainer.fit_loop.epoch_loop.batch_idx == 2 and self.global_rank == self.rank:
            self.signal()

    def signal(self):
        os.kill(os.getpid(), self.number)


def train(layout, folder, module, ckpt_path=None, **options):
    callbacks = [PreemptionCheckpoint(), ModelCheckpoint(folder, save_top_k=0)]
    trainer = monitored.trainer(layout, callbacks, enable_checkpointing=True, default_root_dir=folder, **options)
    module.steps = []
    module.before_step = lambda module, _: module.steps.append(module.global_step)
    trainer.fit(module, ckpt_path=ckpt_path)
    return module.steps, monitored.weights(trainer)


def train_signalled(layout, folder, *args, **options):
    return train(layout, folder, Signalled(*args), **options)


@pytest.mark.parametrize(
    ("layout", "rank", "number"),
    [("ddp", 1, signal.SIGTERM), ("ddp", 0, signal.SIGUSR1), ("safe_dp", 1, signal.SIGTERM)],
)
def test_a_signal_to_one_rank_makes_all_save_and_exit_and_last_resumes(layout, rank, number, tmp_path):
    outcomes = ranks.launch(2, train_signalled, layout, tmp_path, rank, number)
    assert [outcome.exitcode for outcome in outcomes] == [128 + number] * 2, outcomes[0].output
    assert f"Preempted: rank {rank} received {number.name} in step 2." in outcomes[0].output
    steps, weights = monitored.on_ranks(layout, train_signalled, tmp_path, ckpt_path="last")[0]
    assert steps == [3, 4, 5, 6, 7]
    torch.testing.assert_close(weights, train("one_device", tmp_path / "whole", Signalled())[1])


def stopped(*args, **options):
    with pytest.raises(SystemExit) as raised:
        train("one_device", *args, **options)
    return raised.value.code


def test_a_window_of_accumulation_is_finished_first(tmp_path):
    assert stopped(tmp_path, Signalled(0), accumulate_grad_batches=2) == 143
    assert train("one_device", tmp_path, Signalled(), "last", accumulate_grad_batches=2)[0] == [2, 2, 3, 3]


def test_a_signal_after_the_last_step_is_not_swallowed(tmp_path):
    module = Signalled()
    module.on_train_epoch_end = module.signal
    assert stopped(tmp_path, module) == 143
    assert torch.load(tmp_path / "last.ckpt")["global_step"] == 8


def test_another_runs_checkpoint_is_kept_and_ones_own_is_replaced(tmp_path):
    (tmp_path / "last.ckpt").write_text("another run's")
    stopped(tmp_path, Signalled(0))
    again = Signalled()
    again.on_train_epoch_end = again.signal
    stopped(tmp_path, again, "last")
    assert sorted(path.name for path in tmp_path.glob("*.ckpt")) == ["last-v1.ckpt", "last.ckpt"]
    assert (tmp_path / "last.ckpt").read_text() == "another run's"
    assert torch.load(tmp_path / "last-v1.ckpt")["global_step"] == 8


def stop_after_a_file(folder):
    stock = ranks.trainer(max_steps=1)
    stock.fit(Signalled())
    stock.save_checkpoint(f"{folder}/last.ckpt")
    with pytest.raises((SystemExit, SIGTERMException)):
        train("safe_dp", folder, Signalled(0), f"{folder}/last.ckpt")
    store, path = fsspec.url_to_fs(folder)
    return {name.rpartition("/")[2]: store.isdir(name) for name in store.glob(f"{path}/last*")}


@pytest.mark.slow
def test_another_strategys_file_is_replaced_only_where_a_folder_can_take_its_place(tmp_path):
    assert ranks.run(1, stop_after_a_file, str(tmp_path)) == [{"last.ckpt": True}]
    assert ranks.run(1, stop_after_a_file, "memory://bucket/run") == [{"last.ckpt": False, "last-v1.ckpt": True}]


def test_a_folder_that_could_not_take_the_checkpoint_is_named_before_the_first_step(tmp_path):
    def warnings_at_each_step(root):
        counts, trainer = [], monitored.trainer("one_device", [PreemptionCheckpoint()], default_root_dir=root)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            said = f"cannot save a checkpoint in {root}/checkpoints"
            trainer.fit(Regression(2, lambda *_: counts.append(sum(said in str(w.message) for w in caught))))
        return counts

    assert warnings_at_each_step(tmp_path) == [0, 0]
    assert [path.name for path in tmp_path.iterdir()] == ["run_records"]
    (tmp_path / "checkpoints").write_text("no folder")
    assert warnings_at_each_step(tmp_path) == [1, 1]


def stop_with_background_saves(folder):
    def note_thread(event, arguments):
        if event == "open" and str(arguments[0]).endswith(".distcp"):
            threads.add(threading.current_thread())

    threads, strategy = set(), FSDP2SafeStrategy(async_checkpoint=True)
    sys.addaudithook(note_thread)
    trainer = ranks.trainer(strategy=strategy, callbacks=[PreemptionCheckpoint()], default_root_dir=folder, max_steps=8)
    with pytest.raises(SystemExit):
        trainer.fit(Signalled(0))
    assert threads == {threading.current_thread()}
    assert not trainer.should_stop


def test_the_save_of_a_stop_is_not_left_to_the_background(tmp_path):
    ranks.run(1, stop_with_background_saves, tmp_path)


class Counting(Callback):
    ended = 0

    def on_train_batch_end(self, *_):
        self.ended += 1

    def state_dict(self):
        return {"ended": self.ended}


def test_later_callbacks_finish_the_step_and_no_model_checkpoint_is_needed(tmp_path):
    trainer = monitored.trainer("one_device", [PreemptionCheckpoint(), Counting()], default_root_dir=tmp_path)
    with pytest.raises(SystemExit):
        trainer.fit(Signalled(0))
    assert torch.load(tmp_path / "checkpoints" / "last.ckpt")["callbacks"]["Counting"] == {"ended": 3}


@pytest.mark.parametrize(("layout", "keeps"), [("one_device", True), ("one_device", False), ("safe_dp", True)])
def test_last_is_found_though_each_run_has_a_new_log_folder(layout, keeps, tmp_path):
    size = monitored.LAYOUTS[layout][0]
    assert ranks.launch(size, train_with_defaults, layout, tmp_path, keeps, 0)[0].exitcode == 143
    assert ranks.run(size, train_with_defaults, layout, tmp_path, keeps, None)[0] == [3, 4, 5, 6, 7]


def train_with_defaults(layout, folder, keeps, signalled_rank):
    module, options = Signalled(signalled_rank), {"enable_checkpointing": keeps, "default_root_dir": folder}
    module.before_step = lambda module, _: steps.append(module.global_step)
    steps, trainer = [], monitored.trainer(layout, [PreemptionCheckpoint()], logger=CSVLogger(folder), **options)
    trainer.fit(module, ckpt_path="last")
    return steps


def stop_and_resume_twice(strategy, folder):
    def run(steps, signalled_rank=None):
        module, seen = Signalled(signalled_rank), []
        module.before_step = lambda module, _: seen.append(module.global_step)
        callbacks = [PreemptionCheckpoint(), ModelCheckpoint(every_n_train_steps=2, save_last=True)]
        options = {"logger": CSVLogger(folder), "default_root_dir": folder, "enable_checkpointing": True}
        ranks.trainer(strategy=strategy, callbacks=callbacks, max_steps=steps, **options).fit(module, ckpt_path="last")
        return seen

    with pytest.raises(SystemExit):
        run(6, signalled_rank=0)
    return run(6), run(8)


@pytest.mark.parametrize("strategy", ["auto", "fsdp2_safe"])
def test_last_is_not_that_of_a_stop_once_a_later_run_has_saved_in_its_log_folder(strategy, tmp_path):
    assert ranks.run(1, stop_and_resume_twice, strategy, tmp_path) == [([3, 4, 5], [6, 7])]


def test_an_earlier_handler_is_still_called_and_is_put_back(tmp_path):
    calls = []
    before = signal.signal(signal.SIGUSR1, own := lambda number, frame: calls.append(number))
    try:
        stopped(tmp_path, Signalled(0, signal.SIGUSR1))
        assert calls == [signal.SIGUSR1]
        assert signal.getsignal(signal.SIGUSR1) is own
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_fit_runs_in_another_thread_too(tmp_path):
    results = []
    thread = threading.Thread(target=lambda: results.append(train("one_device", tmp_path, Signalled())))
    thread.start()
    thread.join()
    assert results[0][0] == list(range(8))


class SignalledWithItsWorkers(Signalled):
    def signal(self):
        """As a scheduler does it: from outside, to every process."""
        family = [os.getpid(), *(worker.pid for worker in multiprocessing.active_children())]
        assert len(family) == 3
        os.system(f"kill -TERM {' '.join(map(str, family))}; sleep 0.3")


class WithEarlyWorkers(SignalledWithItsWorkers):
    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches == 1  # which starts them
        return super().configure_optimizers()


def train_with_workers(folder, kind):
    train("one_device", folder, kind(0, workers=2), accumulate_grad_batches=8)


@pytest.mark.parametrize("kind", [SignalledWithItsWorkers, WithEarlyWorkers])
def test_a_signal_that_reaches_the_loaders_workers_too_does_not_cost_the_checkpoint(kind, tmp_path):
    [outcome] = ranks.launch(1, train_with_workers, tmp_path, kind, timeout=60)
    assert outcome.exitcode == 143, outcome.output
    assert torch.load(tmp_path / "last.ckpt")["global_step"] == 1


def end_a_program(batch):
    for options in ({}, {"preexec_fn": os.setsid}):
        with subprocess.Popen(["sleep", "3"], **options) as program:
            program.terminate()
        assert program.returncode == -signal.SIGTERM
    return batch


def train_with_programs(folder):
    module = Signalled()
    module.train_dataloader = lambda: DataLoader(module.data, None, num_workers=1, collate_fn=end_a_program)
    module.on_train_start = lambda: end_a_program(None)
    train("one_device", folder, module, max_steps=1)


def test_a_program_that_a_worker_or_a_rank_starts_can_be_ended(tmp_path):
    ranks.run(1, train_with_programs, tmp_path)


def train_under_slurm(folder, *args):
    rank = os.environ.pop("RANK")
    job = {"SLURM_JOB_ID": "77", "SLURM_JOB_NAME": "train", "SLURM_NTASKS": "2", "SLURM_PROCID": rank}
    node = {"SLURM_NODEID": os.environ["GROUP_RANK"], "SLURM_NTASKS_PER_NODE": os.environ["LOCAL_WORLD_SIZE"]}
    os.environ |= job | node | {"SLURM_LOCALID": os.environ["LOCAL_RANK"], "PATH": f"{folder}:{os.environ['PATH']}"}
    return train_signalled("ddp", folder, *args, plugins=[SLURMEnvironment()])[0]


def test_slurms_signal_requeues_the_job_which_then_resumes_by_itself(tmp_path):
    (tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\n')
    (tmp_path / "scontrol").chmod(0o755)
    outcomes = ranks.launch(2, train_under_slurm, tmp_path, 1, signal.SIGUSR1)
    assert [outcome.exitcode for outcome in outcomes] == [128 + signal.SIGUSR1] * 2, outcomes[0].output
    assert (tmp_path / "calls").read_text() == "requeue 77\n"
    assert ranks.run(2, train_under_slurm, tmp_path)[0] == [3, 4, 5, 6, 7]
