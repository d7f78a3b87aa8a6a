import itertools
import json
import math
import os
import threading
from pathlib import Path

import pytest
from torch.utils.data import DataLoader, Subset

from lightning_safety import CrashReporter, GradientHealthMonitor, MemoryMonitor, Watchdog, safety_callbacks
from lightning_safety.measure import host_memory
from tests.callbacks import planted
from tests.callbacks.planted import evidence, fit, verdict
from tests.diagnosis import logs
from tests.support import ranks


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2_safe"])
def test_an_exception_is_the_cause_and_the_other_ranks_are_echoes(strategy, tmp_path):
    outcomes = ranks.launch(3, fit, tmp_path, [Watchdog(), CrashReporter()], planted.fail, strategy=strategy)
    assert all(outcome.exitcode for outcome in outcomes)
    assert verdict(tmp_path) == [("exception", [1])]
    assert "rank 1 was at step 2, in the training step" in evidence(tmp_path)
    assert "KeyError: 'planted'" in outcomes[1].output.partition("Traceback")[0]
    assert "KeyError: 'planted'" in outcomes[0].output.partition("Traceback")[0]
    assert logs.verdict("".join(outcome.output for outcome in outcomes))[0] == ("exception", [1])
    if not ranks.ON_GPU:  # NCCL does not notice that a rank has left
        assert "the error of rank 0 is only an echo" in outcomes[0].output


@pytest.mark.parametrize(("fault", "words"), [(planted.kill, "SIGKILL"), (planted.segfault, "in segfault")])
def test_a_rank_that_dies_without_a_word_is_named(fault, words, tmp_path):
    outcomes = ranks.launch(3, fit, tmp_path, [CrashReporter(), Watchdog()], fault, strategy="fsdp2_safe")
    assert all(outcome.exitcode for outcome in outcomes)
    assert verdict(tmp_path) == [("killed", [1])]
    assert words in evidence(tmp_path)
    assert "at step 2" in evidence(tmp_path)
    assert "rank 1 died without a word" in outcomes[0].output


def fit_until_stopped(folder, cause):
    rank = int(os.environ["RANK"])
    module = planted.Planted(planted.preempt, "step" if cause == "preempted" else None, at=1)
    if cause == "collective_mismatch" and rank == 1:
        module.on_before_batch_transfer = lambda batch, _: None if module.global_step == 3 else batch
    if cause == "non_finite":
        module.training_step = lambda *args: planted.Planted.training_step(module, *args) * (math.nan if rank else 1)
    if cause == "host_oom":
        used = itertools.count(920, 4)  # reaches the limit in step 20 of 24
        host_memory.tightest_pool = lambda _: host_memory.Pool("job", next(used) * 2**20, 1000 * 2**20)
    callbacks = safety_callbacks(GradientHealthMonitor(max_consecutive_skips=2), MemoryMonitor(stop_before_limit=True))
    options = {"use_distributed_sampler": False, "max_epochs": 1, "log_every_n_steps": 1}
    trainer = ranks.trainer(strategy="fsdp2_safe", default_root_dir=folder, callbacks=callbacks, **options)
    trainer.fit(module, DataLoader(Subset(module, range(24))))


@pytest.mark.parametrize(
    ("cause", "at_fault"),
    [("preempted", [1]), ("non_finite", [1]), ("host_oom", [0, 1]), ("collective_mismatch", [0, 1])],
)
def test_a_run_that_we_stopped_is_diagnosed_from_its_folder_and_from_its_log(cause, at_fault, tmp_path):
    outcomes = ranks.launch(2, fit_until_stopped, tmp_path, cause)
    assert verdict(tmp_path) == [(cause, at_fault)]
    assert [found for found, _ in logs.verdict("".join(outcome.output for outcome in outcomes))] == [cause]


def leak():
    raise ValueError(
        f"{os.environ['HF_TOKEN']} {planted.TEXT} 'one two three four five' https://me:hunter2@example.org"
    )


def test_a_record_tells_where_and_with_what_but_holds_no_secret_and_no_text(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_abcdefgh")
    ranks.launch(1, fit, tmp_path, [CrashReporter()], leak, at=0, strategy="fsdp2_safe")
    (path,) = tmp_path.glob("crash_reports/*/rank0.json")
    record = json.loads(path.read_text())
    assert (record["version"], record["step"], record["phase"]) == (1, 2, "the training step")
    assert record["errors"] == ["ValueError: <hidden> <hidden> <hidden> https://<hidden>@example.org\n"]
    assert record["batch"] == {"input_ids": [1, 14], "labels": [1, 14]}
    assert record["stack"][-1].endswith("in leak")
    assert (record["layout"]["strategy"], record["layout"]["tensor_parallel_size"]) == ("FSDP2SafeStrategy", 1)
    assert {"python", "torch", "lightning", "transformers"} <= set(record["versions"])
    assert 0 < record["memory"]["host_used_gib"] < record["memory"]["host_limit_gib"]


def fail_and_fail_to_clean_up():
    try:
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    finally:
        planted.fail()


def test_an_error_in_cleaning_up_does_not_bury_the_first(tmp_path):
    ranks.launch(1, fit, tmp_path, [CrashReporter()], fail_and_fail_to_clean_up, at=0)
    assert verdict(tmp_path) == [("cuda_fault", [0])]


def fit_and_count_threads(folder):
    fit(folder, [CrashReporter(), Watchdog(60)], strategy="ddp")
    return [thread.name for thread in threading.enumerate() if "lightning_safety" in thread.name]


def test_a_healthy_run_leaves_nothing_but_its_record(tmp_path):
    assert ranks.run(2, fit_and_count_threads, tmp_path) == [[], []]
    assert [path.name for path in tmp_path.iterdir()] == ["run_records"]


def fail_then_succeed(folder):
    callbacks = [CrashReporter()]
    with pytest.raises(KeyError):
        fit(folder, callbacks, planted.fail, at=0)
    fit(folder, callbacks)


def test_an_earlier_failure_is_kept_but_not_blamed_on_a_later_run(tmp_path):
    ranks.run(1, fail_then_succeed, tmp_path)
    assert verdict(tmp_path) == []
    assert verdict(min(tmp_path.glob("crash_reports/*"))) == [("exception", [0])]


def test_a_folder_that_cannot_be_written_hides_no_error_and_ends_no_run(tmp_path):
    Path(tmp_path, "crash_reports").touch()
    ranks.run(1, fit, tmp_path, [CrashReporter()])
    (outcome,) = ranks.launch(1, fit, tmp_path, [CrashReporter()], planted.fail, at=0)
    assert outcome.error == "KeyError: 'planted'"
    assert "rank 0 was at step 2" in outcome.output


def fit_in_forked_ranks(folder):
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID"):
        del os.environ[name]
    fit(folder, [CrashReporter()], planted.fail, at=0, strategy="ddp_fork", accelerator="cpu", devices=2, num_nodes=1)


def test_an_exception_is_recorded_though_only_the_parent_process_hears_of_it(tmp_path):
    ranks.launch(1, fit_in_forked_ranks, tmp_path)
    assert verdict(tmp_path) == [("exception", [0])]
