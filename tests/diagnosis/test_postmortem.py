"""Ends that are hard to stage on real ranks, as the records that they leave."""

import json
from pathlib import Path

import pytest

from lightning_safety.diagnosis.records import Record, read_run
from lightning_safety.diagnosis.sources import diagnose
from tests.diagnosis.logs import CLOSED, out_of_memory, summary, timeout


@pytest.fixture
def run(tmp_path):
    folder = tmp_path / "crash_reports/20250302-100000"
    folder.mkdir(parents=True)
    return folder


def write(run, *ranks):
    for rank, facts in enumerate(ranks):
        Record(rank, len(ranks), "another-host", 811 + rank, 0.0, **({"time": 100.0} | facts)).write(run)


def verdict(run, remark=pytest.fail):
    return [(finding.cause, finding.ranks) for finding in diagnose([run.parents[1]], remark)]


def test_the_witnessed_death_is_the_cause_when_the_launcher_killed_everyone(run):
    write(run, {"saw_die": {"1": 100.2}}, {}, {"saw_die": {"1": 100.2, "3": 100.4}}, {})
    assert verdict(run) == [("killed", [1])]


def test_without_a_witness_the_rank_that_fell_silent_first_is_the_cause(run):
    write(run, {"time": 130.0}, {}, {"time": 130.5})
    assert verdict(run) == [("killed", [1])]


def test_a_death_with_the_hosts_memory_full_is_for_want_of_memory(run):
    write(run, {"memory": {"host_used_gib": 499.0, "host_limit_gib": 500.0}}, {"errors": [CLOSED], "time": 101.0})
    assert verdict(run) == [("host_oom", [0])]


def test_the_record_outranks_the_logs_guess_but_not_the_kernels_word(run):
    write(run, {"errors": [CLOSED], "time": 101.0}, {})
    (run.parents[1] / "job.log").write_text(summary(1, -9))
    assert verdict(run) == [("killed", [1])]
    (run.parents[1] / "job.err").write_text("slurmstepd: error: Detected 1 oom_kill event in StepId=4410.0.\n")
    assert verdict(run) == [("host_oom", [1])]


def test_ranks_that_nccl_aborted_are_echoes_of_the_timeout_in_the_log(run):
    write(run, {"fatal_signal": "Aborted"}, {"time": 130.0}, {"fatal_signal": "Aborted"})
    (run.parents[1] / "job.log").write_text(timeout(0) + timeout(2))
    assert verdict(run) == [("hang", [1])]


def test_a_rank_that_waits_for_a_waiting_rank_does_not_get_it_blamed(run):
    gave_up = {"errors": ["RuntimeError: Timed out waiting 9000ms for recv operation to complete"]}
    write(
        run,
        {"collectives": {"tensor@0": 8, "data@0": 3}, "time": 101.0},
        {"collectives": {"tensor@0": 7, "data@1": 3}, "time": 101.0},
        {"collectives": {"tensor@2": 8, "data@0": 4}} | gave_up,
        {"collectives": {"tensor@2": 8, "data@1": 4}} | gave_up,
    )
    assert verdict(run) == [("hang", [1])]


@pytest.mark.parametrize(
    ("errors", "cause"),
    [
        (["ConnectionResetError: [Errno 104] Connection reset by peer"], "exception"),
        (["BrokenPipeError: [Errno 32] Broken pipe", "KeyError: 'labels'"], "exception"),
        (["OSError: [Errno 113] No route to host"], "network"),
        (["_queue.Empty", "RuntimeError: DataLoader timed out after 60 seconds"], "hang"),
    ],
)
def test_a_ranks_own_lost_connection_is_no_echo(run, errors, cause):
    write(run, {"errors": [CLOSED], "time": 99.0}, {"errors": errors, "stack": ["data.py:3 in __iter__"]})
    assert verdict(run) == [(cause, [1])]


def test_a_lost_connection_in_torch_distributed_is_an_echo(run):
    stack = ["/opt/site-packages/torch/distributed/rendezvous.py:3 in barrier"]
    write(run, {"errors": ["RuntimeError: Connection reset by peer"], "stack": stack, "time": 101.0}, {})
    assert verdict(run) == [("killed", [1])]


def test_when_every_rank_gives_an_echo_the_earliest_is_blamed(run):
    write(run, {"errors": [CLOSED], "time": 101.0}, {"errors": [CLOSED]}, {"errors": [CLOSED], "time": 101.0})
    (run.parents[1] / "job.log").write_text(f"[rank0]: {CLOSED}\n")
    assert verdict(run) == [("network", [1])]


def test_a_tokenizers_files_are_not_logs(run):
    for name in ("vocab.txt", "merges.txt"):
        (run.parents[1] / name).write_text("Killed\nMemoryError\n")
    assert verdict(run) == []


def test_advice_on_gpu_memory_leaves_out_the_options_in_use(run):
    layout = {"activation_checkpointing": True, "fused_loss": False, "context_parallel_size": 1}
    write(run, {"errors": [out_of_memory()], "layout": layout, "batch": {"input_ids": [4, 512]}})
    (finding,) = diagnose([run], pytest.fail)
    assert "activation_checkpointing" not in finding.advice
    assert all(words in finding.advice for words in ("fused_loss", "context_parallel_size", "4 x 512", "Fragmentation"))


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda text: "",
        lambda text: "[" * 100_000,
        lambda text: json.dumps(json.loads(text) | {"version": 2}),
        lambda text: json.dumps(json.loads(text) | {"errors": [7]}),
        lambda text: '{"version": 1}',
    ],
)
def test_a_torn_record_is_skipped_with_a_remark(run, damage):
    write(run, {"errors": [CLOSED]}, {"errors": ["KeyError: 'labels'"]})
    (run / "rank0.json").write_text(damage((run / "rank0.json").read_text()))
    remarks = []
    assert verdict(run, remarks.append) == [("exception", [1])]
    assert len(remarks) == 1
    assert "rank0.json" in remarks[0]


def test_the_records_that_the_first_release_wrote_still_open():
    """Two gloo ranks of commit 7d531dd wrote them. Only the folders in their stacks were renamed since."""
    folder = Path(__file__).with_name("records-version-1")
    for record in read_run(folder, pytest.fail):
        stored = json.loads((folder / f"rank{record.rank}.json").read_text(encoding="utf-8"))
        assert {name: getattr(record, name) for name in stored} == stored
    (finding,) = diagnose([folder], pytest.fail)
    assert (finding.cause, finding.ranks) == ("exception", [1])
    assert finding.evidence.splitlines() == [
        "[rank1]: KeyError: 'labels'",
        "rank 1 was at step 3, in the training step",
        "at /job/train.py:11 in training_step",
    ]


def test_a_records_later_error_may_give_the_remedy(run):
    write(run, {"errors": ["KeyError: 'qwen9'", "ValueError: Transformers does not recognize this architecture."]})
    (finding,) = diagnose([run], pytest.fail)
    assert "pip install -U transformers" in finding.advice


def test_a_record_with_only_some_keys_or_with_later_ones_opens(run):
    (run / "rank0.json").write_text(
        '{"version": 1, "rank": 0, "world_size": 1, "host": "gpu7", "pid": 811, "process_started": 0, "step": 12,'
        '"phase": "backward", "errors": ["KeyError: 1"], "stack": ["train.py:3 in main"], "added_later": null}'
    )
    (finding,) = diagnose([run], pytest.fail)
    assert finding.evidence == "[rank0]: KeyError: 1\nrank 0 was at step 12, in backward\nat train.py:3 in main"


def test_a_trail_that_has_got_further_counts_even_after_a_long_start_up(tmp_path):
    record = Record(0, 1, "host", 1, 0.0)
    record.phase, record.idle, record.interval = "start-up", 30.0, 1.0
    record.write(tmp_path)
    (tmp_path / "rank0.trail").write_text("step 2 in the training step")
    assert [(found.step, found.phase) for found in read_run(tmp_path)] == [(2, "the training step")]
