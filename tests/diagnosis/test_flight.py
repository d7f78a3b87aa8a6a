"""Real dumps of gloo's flight recorder, and NCCL's as they differ from those."""

import os
import pickle

import pytest
import torch
import torch.distributed as dist

from lightning_safety.compat.torch import flight_recorder
from lightning_safety.diagnosis.sources import diagnose
from tests.diagnosis.logs import timeout
from tests.support import ranks, waiting


def is_all_retired():
    return all(entry["retired"] for entry in pickle.loads(torch._C._distributed_c10d._dump_fr_trace())["entries"])


def call_and_dump(folder):
    flight_recorder.turn_on()
    dist.init_process_group("gloo")
    rank, store = dist.get_rank(), dist.FileStore(str(folder / "store"))

    def dump(case):
        (folder / case).mkdir(exist_ok=True)
        flight_recorder.dump(folder / case, rank)
        store.set(f"{case}{rank}", "")
        store.wait([f"{case}{other}" for other in range(3)])

    other = dist.new_group()
    dist.all_reduce(torch.ones(2))
    waiting.until(is_all_retired)  # gloo's thread does that after the caller has heard of the end
    dump("healthy")
    if rank != 1:
        dist.all_reduce(torch.ones(3), async_op=True)
    dump("skipped")
    # Both wait to receive, so gloo does not notice that they differ.
    if rank != 1:
        dist.broadcast(torch.ones(4 + rank), 1, other, async_op=True)
    dump("different")
    os._exit(0)


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    if torch.__version__ < "2.8":
        pytest.skip("gloo has no flight recorder in this torch")
    ranks.run(3, call_and_dump, folder := tmp_path_factory.mktemp("dumps"))
    return folder


def test_dumps_without_an_open_collective_are_no_finding(dumps):
    assert diagnose([dumps / "healthy"], pytest.fail) == []


def test_the_rank_that_skipped_a_collective_is_named(dumps):
    (finding,) = diagnose([dumps / "skipped"], pytest.fail)
    assert (finding.cause, finding.ranks) == ("hang", [1])
    assert "collective 2 of group 0, all_reduce of [[3]], is open on ranks 0, 2" in finding.evidence


def test_calls_that_differ_are_shown_side_by_side(dumps):
    (finding,) = diagnose([dumps / "different"], pytest.fail)
    assert finding.cause == "collective_mismatch"
    assert "broadcast of [[4]] on rank 0, but broadcast of [[6]] on rank 2" in finding.evidence


def write_nccl(path, state, size=3):
    """The keys are those of ``FlightRecorderDetail.hpp``. NCCL retires a collective that has timed out."""
    call = {"process_group": ("0", "default_pg"), "profiling_name": "nccl:_all_gather_base", "input_sizes": [[8]]}
    entries = [
        call | {"collective_seq_id": number, "state": state, "retired": True, "is_p2p": False}
        for number, state in ((6, "completed"), (7, state))
    ]
    stages = {"enqueued": 7, "started": 6 if state == "scheduled" else 7, "completed": 6}
    status = {"0": {f"last_{stage}_collective": number for stage, number in stages.items()}}
    config = {"0": {"name": "0", "desc": "default_pg", "ranks": str(list(range(size)))}}
    path.write_bytes(pickle.dumps({"version": "2.4", "pg_config": config, "pg_status": status, "entries": entries}, 2))


@pytest.mark.parametrize(
    ("states", "behind", "advice"),
    [
        (["started", "scheduled", "started"], [1], "Xid"),
        (["started", "started"], [2], "Look at the rank that is behind"),
        (["scheduled"] * 3, [], "Look at the rank that is behind"),
    ],
    ids=["a stuck GPU", "a rank without a dump", "no starts recorded"],
)
def test_nccls_dumps_name_the_rank_that_the_log_cannot(states, behind, advice, tmp_path):
    for rank, state in enumerate(states):
        write_nccl(tmp_path / f"any_prefix_{rank}", state)
    (tmp_path / "job.log").write_text("".join(timeout(rank) for rank in range(3)))
    finding = diagnose([tmp_path], pytest.fail)[0]
    assert (finding.cause, finding.ranks) == ("hang", behind)
    assert advice in finding.advice
    assert ("TORCH_NCCL_ENABLE_TIMING=1" in finding.evidence) == (not behind)


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("is_torn", [False, True])
def test_a_dump_that_is_torn_or_holds_code_is_skipped(is_torn, tmp_path):
    stored = pickle.dumps({"version": "2.4", "entries": [MakesAFolder(tmp_path / "ran")]}, 2)
    (tmp_path / "nccl_trace_rank_0").write_bytes(stored[:30] if is_torn else stored)
    remarks = []
    assert diagnose([tmp_path], remarks.append) == []
    assert "nccl_trace_rank_0" in remarks[0]
    assert not (tmp_path / "ran").exists()


def test_the_users_settings_of_the_recorder_stay_and_nothing_is_timed(monkeypatch, tmp_path):
    chosen = {"TORCH_FR_BUFFER_SIZE": "0", "TORCH_FR_DUMP_TEMP_FILE": "mine_"}
    monkeypatch.setattr(os, "environ", dict(chosen))
    flight_recorder.turn_on()
    with flight_recorder.dumping_into(tmp_path):
        assert os.environ == chosen | {"TORCH_NCCL_DUMP_ON_TIMEOUT": "1"}
