"""What records say of whole hosts. ``tests/hosts`` has the same faults on real ones."""

import pytest

from lightning_safety.diagnosis.hosts import scheduled_hosts
from lightning_safety.diagnosis.records import Record
from lightning_safety.diagnosis.sources import diagnose
from tests.diagnosis.logs import CLOSED

STALLED = {"stall": {"seconds": 20.0, "time": 120.0}, "time": 122.0}
ECHO = {"errors": [CLOSED], "time": 100.5}


def first_finding(folder, *nodes):
    """Each node has two ranks and a disk of its own. None stands for one whose disk is lost."""
    names, size = [f"gpu{node}" for node in range(len(nodes))], 2 * len(nodes)
    for rank in range(size):
        if (facts := nodes[rank // 2]) is not None:
            (run := folder / names[rank // 2] / "crash_reports/20250302").mkdir(parents=True, exist_ok=True)
            usual = {"time": 100.0, "layout": {"nodes": len(nodes)}, "hosts": names}
            Record(rank, size, names[rank // 2], 811, 50.0, **(usual | facts)).write(run)
    return diagnose([folder], pytest.fail)[0]


@pytest.mark.parametrize(
    ("nodes", "cause", "node"),
    [
        ([ECHO, {}, ECHO], "killed", 1),
        ([None, ECHO, ECHO], "killed", 0),
        ([ECHO, {"errors": ["KeyError: 'labels'"]}, ECHO], "exception", 1),
        ([STALLED, STALLED, {}], "hang", 2),
        ([STALLED, STALLED | {"cut_off": 20.0}, STALLED], "network", 1),
        ([None, STALLED | {"cut_off": 20.0}, STALLED | {"cut_off": 20.0}], "network", 0),
        ([{}, STALLED | {"cut_off": 20.0}], "hang", 0),
        ([STALLED | {"absent": [2, 3]}, None, STALLED], "launch_config", 1),
    ],
)
def test_the_host_at_fault_is_named(nodes, cause, node, tmp_path):
    finding = first_finding(tmp_path, *nodes)
    assert (finding.cause, finding.ranks) == (cause, [2 * node, 2 * node + 1])
    assert f"on gpu{node} (node {node})" in finding.evidence


def test_one_hosts_folder_alone_does_not_get_all_the_others_blamed(tmp_path):
    assert first_finding(tmp_path, ECHO, None, None).cause == "network"


def test_a_run_before_on_another_host_is_not_mixed_in(tmp_path):
    (old := tmp_path / "old/crash_reports/20250101").mkdir(parents=True)
    Record(3, 4, "gpu9", 811, 1.0, time=10.0, layout={"nodes": 2}, errors=[CLOSED]).write(old)
    assert "gpu1" in first_finding(tmp_path, ECHO, None).evidence


@pytest.mark.parametrize(
    ("listed", "host", "names"),
    [
        ("gpu[08-09,12],big", "gpu09.example", ["gpu08", "gpu09", "gpu12", "big"]),
        ("r[1-2]n[1-2]", "r1n2", ["r1n1", "r1n2", "r2n1", "r2n2"]),
        ("gpu[1-4]", "gpu3", []),
        ("gpu[1-5]", "gpu2", []),
    ],
)
def test_slurms_list_gives_the_names_if_it_is_in_the_jobs_order(listed, host, names, monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NODELIST", listed)
    assert scheduled_hosts(4, 1, host) == names
