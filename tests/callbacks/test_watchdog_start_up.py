"""The watchdog before the first batch, between nodes that share no disk, and on a GPU that is stuck."""

import os
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from lightning_safety import FSDP2SafeStrategy, Watchdog
from lightning_safety.callbacks import watchdog
from lightning_safety.callbacks._shared.records import recorder
from lightning_safety.callbacks._shared.records.recording import recorder_of
from lightning_safety.diagnosis.records import Record
from lightning_safety.distributed.peers import Peers
from tests.callbacks import planted
from tests.callbacks.planted import evidence, verdict
from tests.diagnosis import logs
from tests.support import ranks, waiting
from tests.support.monitored import Regression

LIMIT = 1.5


def fit(folder, module, timeout=LIMIT, **options):
    recorder.BEAT, watchdog.SHORTEST_STALL = 0.2, LIMIT
    options = {"strategy": "ddp", "accelerator": "cpu", "max_epochs": 1, "use_distributed_sampler": False} | options
    ranks.trainer(default_root_dir=folder, callbacks=[Watchdog(timeout)], **options).fit(module)


def fit_without_rank_2(folder, timeout):
    if os.environ["RANK"] != "2":
        fit(folder, Regression(2), timeout, strategy=FSDP2SafeStrategy(timeout=4 * LIMIT))


@pytest.mark.slow
@pytest.mark.parametrize("timeout", [LIMIT, None])
def test_a_rank_that_never_arrives_is_named_when_the_strategy_gives_up(timeout, tmp_path):
    outcomes = ranks.launch(3, fit_without_rank_2, tmp_path, timeout, timeout=60)
    assert [outcome.exitcode for outcome in outcomes] == [1, 1, 0]
    assert verdict(tmp_path) == [("launch_config", [2])]
    if timeout:
        assert logs.verdict(outcomes[0].output + outcomes[1].output)[0] == ("launch_config", [2])


def fit_late(folder, late):
    if os.environ["RANK"] == str(late):
        time.sleep(8 * LIMIT)
    fit(folder, Regression(2), 3 * LIMIT)


@pytest.mark.slow
@pytest.mark.parametrize("late", [0, 1], ids=["with the store", "another"])
def test_a_rank_with_long_work_before_fit_is_named_and_waited_for(late, tmp_path):
    outcomes = ranks.launch(2, fit_late, tmp_path, late, timeout=60)
    assert [outcome.exitcode for outcome in outcomes] == [0, 0]
    assert f"never arrived: rank {late}" in outcomes[1 - late].output
    assert not logs.verdict(outcomes[1].output + outcomes[0].output)
    assert not list(tmp_path.glob("crash_reports/*/*"))


def fit_as_launched(folder, variables, options):
    os.environ.update(variables)
    fit(folder, Regression(2), strategy=FSDP2SafeStrategy(), **options)


@pytest.mark.parametrize(
    ("variables", "options"), [({"LOCAL_RANK": "2"}, {"devices": 2}), ({}, {"devices": 2, "num_nodes": 4})]
)
def test_a_launch_that_does_not_fit_is_left_to_the_strategy_to_explain(variables, options, tmp_path):
    (outcome,) = ranks.launch(1, fit_as_launched, tmp_path, variables | {"WORLD_SIZE": "3"}, options, timeout=60)
    assert "does not fit the job" in outcome.error


class Preparing(Regression):
    def __init__(self, work):
        super().__init__(2)
        self.prepare_data = work


def fit_after(folder, work, timeout=LIMIT):
    watchdog.UNFAMILIAR_STALL = LIMIT
    waiting.for_all_ranks("start")
    fit(folder, Preparing(work), timeout)


def download():
    with Path("data").open("wb", buffering=0) as file:
        for _ in range(40):
            time.sleep(file.write(bytes(20_000)) and 0.1)


def parse():
    """One call that holds the GIL for seconds, as ``json.load`` of a large file does."""
    start = time.process_time()
    sum(range(10**7))
    sum(range(int(10**7 * 4 * LIMIT / (time.process_time() - start))))


@pytest.mark.slow
def test_a_rank_that_hangs_before_any_hook_ends_the_job_and_is_named(tmp_path):
    outcomes = ranks.launch(2, fit_after, tmp_path, planted.stall, timeout=60)
    assert all(outcome.exitcode for outcome in outcomes)
    assert verdict(tmp_path) == [("hang", [0])]
    assert "in stall" in evidence(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("work", "timeout"), [(download, LIMIT), (parse, LIMIT), (planted.pause, None)])
def test_a_slow_start_up_is_reported_but_not_ended(work, timeout, tmp_path):
    outcomes = ranks.launch(2, fit_after, tmp_path, work, timeout, timeout=60)
    assert [outcome.exitcode for outcome in outcomes] == [0, 0]
    assert "behind: rank 0" in outcomes[0].output + outcomes[1].output
    assert not list(tmp_path.glob("crash_reports/*/*"))


@pytest.mark.parametrize(("rank", "reads"), [(512, True), (513, False)])
def test_only_a_few_ranks_of_a_large_job_read_all_records_in_a_slow_start_up(rank, reads, tmp_path, monkeypatch):
    slow, looks = recorder.Recorder(tmp_path, rank, 4096, torch.device("cpu")), []
    monkeypatch.setattr(slow, "everyone", lambda: looks.append(rank) or [slow.record])
    slow.position, watch = (recorder.START_UP, time.monotonic() - 1000), watchdog._Watch(slow, 600)
    for _ in range(4):
        watch.check()
    slow.finish()
    assert slow.record.stall
    assert bool(looks) == reads


def test_one_look_at_a_record_from_the_end_of_a_long_wait_does_not_end_the_job(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "BEAT", 0.01)
    monkeypatch.setattr(watchdog, "SHORTEST_STALL", 0.03)
    own, reports = recorder.Recorder(tmp_path, 0, 2, torch.device("cpu")), []
    own.finish()  # its thread would bring the record up to date
    other = Record(1, 2, "another host", 1, 0.0, time=time.time(), idle=1000, collectives={"0@0": 3})
    own.record.idle, own.record.collectives, own.record.stall = 1000, {"0@0": 4}, {"is_fatal": False}
    watch = watchdog._Watch(own, 600)
    watch.awake_since -= 1000
    monkeypatch.setattr(own, "everyone", lambda: [own.record, other])
    monkeypatch.setattr(watch, "_report", lambda idle, is_fatal: reports.append(is_fatal))

    def look(dormant):
        time.sleep(0.05)
        other.dormant = dormant
        watch._check_start_up(1000)
        return reports.copy()

    assert [look(1000), look(0), look(1000), look(1000)] == [[], [], [], [True]]


def test_neither_a_slow_rank_nor_an_earlier_attempts_error_has_all_ranks_read_all_records(monkeypatch):
    monkeypatch.setattr("lightning_safety.distributed.peers.PATIENCE_SECONDS", 60)  # torch's connect may wait for DNS
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)

    def hears_alarm(started=0.0, **state):
        peers = Peers(("127.0.0.1", store.port), 0, "run", Record(0, 2, "host", 1, started, time=10.0, **state), 2)
        peers.records()
        peers.close()
        return peers.hears_alarm

    assert not hears_alarm(stall={"is_fatal": False})
    assert hears_alarm(errors=["KeyError"])
    assert hears_alarm()
    assert not hears_alarm(started=20.0)


def fit_on_nodes(folder, module, **options):
    """Each rank poses as a node with a disk of its own."""
    rank, size = os.environ["RANK"], int(os.environ["WORLD_SIZE"])
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", GROUP_RANK=rank)
    fit(folder / rank, module, 3, devices=1, num_nodes=size, **options)


def stall_on_rank_1(module, step):
    if (module.global_rank, step) == (1, 1):
        planted.stall()


@pytest.mark.slow
def test_nodes_that_share_no_disk_name_the_one_behind(tmp_path):
    outcomes = ranks.launch(2, fit_on_nodes, tmp_path, Regression(4, stall_on_rank_1), timeout=60)
    assert "in stall_on_rank_1" in outcomes[0].output + outcomes[1].output
    assert verdict(tmp_path / "0") == verdict(tmp_path) == [("hang", [1])]
    assert "(node 1)" in evidence(tmp_path / "0")


def pose_as_a_gpu(module, step):
    """All hosts have queued collective 7. Every GPU but that of rank 1 has started it."""
    if step == 1:
        stages = {"enqueued": 7, "started": 6 if module.global_rank == 1 else 7, "completed": 6}
        recorder.nccl_status = lambda: {"0": {f"last_{name}_collective": str(n) for name, n in stages.items()}}
        recorder_of(module.trainer).device = torch.device("cuda")
        planted.stall()


def spin_one_gpu(module, step):
    if step == 1:
        if module.global_rank == 1:
            torch.cuda._sleep(10**12)
        dist.all_reduce(total := torch.ones(1, device="cuda"))
        total.item()


def fit_on_gpus(folder):
    os.environ["TORCH_NCCL_ENABLE_TIMING"] = "1"
    ranks.trainer(strategy="ddp", default_root_dir=folder, callbacks=[Watchdog(20)]).fit(Regression(4, spin_one_gpu))


@pytest.mark.parametrize(
    "is_real", [pytest.param(False, marks=pytest.mark.slow), pytest.param(True, marks=pytest.mark.gpu)]
)
def test_a_stuck_gpu_is_named_though_all_hosts_have_got_equally_far(is_real, tmp_path):
    arguments = (fit_on_gpus, tmp_path) if is_real else (fit, tmp_path, Regression(4, pose_as_a_gpu), 3)
    assert all(outcome.exitcode for outcome in ranks.launch(2, *arguments, timeout=90))
    assert verdict(tmp_path) == [("hang", [1])]
    assert "the GPU of rank 1 has not reached" in evidence(tmp_path)
