"""Jobs on three hosts, whose names resolve to loopback. These need root: ``pytest -m hosts``."""

import json
import re
import sys
import time

import pytest
import torch

from lightning_safety.callbacks.watchdog import SHORTEST_STALL
from lightning_safety.diagnosis.sources import diagnose
from tests.hosts import job
from tests.hosts.network import Cluster
from tests.support.parity import assert_same_update

pytestmark = pytest.mark.hosts

START = 240  # seconds for three hosts' imports, on a busy machine
TIMEOUT = 8
MINUTE = 60


@pytest.fixture
def cluster(tmp_path):
    cluster = Cluster(tmp_path)
    try:
        for _ in range(3):
            cluster.add_host()
        yield cluster
    finally:
        cluster.remove()


def script(cluster, **settings):
    return job.__file__, json.dumps({"scratch": str(cluster.scratch), "shared": str(cluster.shared)} | settings)


def wait_for(cluster, mark, hosts):
    def is_there():
        if all((cluster.shared / f"{mark}{host.index}").exists() for host in hosts):
            return True
        assert all(host.launcher.poll() is None for host in hosts), cluster.logs
        return False

    cluster.wait_until(is_there, START)


def train_for_ever(cluster, **settings):
    cluster.torchrun(cluster.hosts, *script(cluster, epochs=-1, **settings))
    wait_for(cluster, "training", cluster.hosts)
    time.sleep(2)


def assert_named(host, causes, paths):
    first = diagnose(paths, print)[0]
    assert (first.cause in causes, first.ranks) == (True, [host.index]), first
    assert f"rank {host.index} on {host.name}" in first.evidence


def folders(hosts):
    """Each has that host's log and its crash records."""
    return [host.folder for host in hosts]


def records(hosts):
    return [host.folder / "crash_reports" for host in hosts]


def logs(hosts):
    return [host.folder / "job.log" for host in hosts]


def assert_one_processes_update(hosts, epochs):
    plain = job.Task()
    before, optimizer = {name: p.detach().clone() for name, p in plain.named_parameters()}, plain.configure_optimizers()
    for epoch in range(epochs):
        for batch in zip(*(tensor.split(job.BATCH) for tensor in job.rows(epoch)), strict=True):
            optimizer.zero_grad()
            plain.training_step(batch).backward()
            optimizer.step()
    for host in hosts:
        assert_same_update(before, torch.load(host.folder / "weights.pt"), dict(plain.named_parameters()), 1e-4)


def test_three_hosts_train_and_two_resume_as_one_process_would(cluster):
    cluster.torchrun(cluster.hosts, *script(cluster))
    assert cluster.statuses(cluster.hosts, START) == [0, 0, 0], cluster.logs
    assert_one_processes_update(cluster.hosts, epochs=1)
    assert not diagnose(folders(cluster.hosts), print)

    two = cluster.hosts[:2]
    two[1].learn_name(two[0])  # the rendezvous by a name that is loopback on its own host, as SLURM gives it
    cluster.torchrun(two, *script(cluster, epochs=2, resume=True), address=two[0].name)
    assert cluster.statuses(two, START) == [0, 0], cluster.logs
    assert_one_processes_update(two, epochs=2)


def test_the_callbacks_find_the_other_hosts_under_ddp(cluster):
    cluster.torchrun(cluster.hosts, *script(cluster, strategy="ddp"))
    assert cluster.statuses(cluster.hosts, START) == [0, 0, 0], cluster.logs
    assert_one_processes_update(cluster.hosts, epochs=1)


def test_a_link_between_two_of_four_hosts_that_is_blocked_is_named_on_every_host(cluster):
    cluster.add_host()
    _, one, _, other = cluster.hosts
    one.shell('ip route add blackhole "$1"', other.address)
    cluster.torchrun(cluster.hosts, *script(cluster))
    wait_for(cluster, "imported", cluster.hosts)
    assert all(cluster.statuses(cluster.hosts, MINUTE))
    for host in cluster.hosts:
        assert re.search(f"cannot connect .* {one.name} .* {other.name} .*GLOO_SOCKET_IFNAME", host.log), cluster.logs
    assert diagnose(folders(cluster.hosts), print)[0].cause == "network"


def test_a_host_that_dies_is_named_even_without_its_disk(cluster):
    *others, victim = cluster.hosts
    train_for_ever(cluster)
    victim.remove()
    assert all(cluster.statuses(others, MINUTE))
    for paths in (folders(cluster.hosts), folders(others), records(others)):
        assert_named(victim, ["killed"], paths)
    assert all(f"rank 2 on {victim.name}" in host.log for host in others), cluster.logs
    assert_named(victim, ["killed"], logs(others))


@pytest.mark.parametrize(
    ("index", "settings"),
    [(1, {"timeout": TIMEOUT}), (0, {"group_timeout": 2 * TIMEOUT})],
    ids=["under the watchdog's timeout", "of the first host, under the strategy's timeout"],
)
def test_a_link_that_goes_down_ends_every_host_and_is_named(cluster, index, settings):
    victim, others = cluster.hosts[index], [host for host in cluster.hosts if host.index != index]
    train_for_ever(cluster, **settings)
    victim.unplug()
    assert all(cluster.statuses(cluster.hosts, max(settings.values()) + MINUTE))
    for paths in (folders(cluster.hosts), records(cluster.hosts)):
        assert_named(victim, ["network"], paths)
    assert_named(victim, ["network", "hang"], folders(others))
    if "timeout" in settings:
        assert_named(victim, ["hang"], logs(cluster.hosts))


def test_a_host_whose_script_never_arrives_is_named(cluster):
    *others, victim = cluster.hosts
    slurm = f"SLURM_JOB_NODELIST={','.join(host.name for host in cluster.hosts)}"
    hangs_on_the_last = ["--no-python", "env", slurm, "sh", "-c", '[ "$RANK" = 2 ] && sleep 600; exec "$@"', "sh"]
    wait = SHORTEST_STALL + TIMEOUT  # the watchdog names it first
    settings = {"timeout": TIMEOUT, "group_timeout": wait, "came": len(others)}
    cluster.torchrun(cluster.hosts, *hangs_on_the_last, sys.executable, *script(cluster, **settings))
    wait_for(cluster, "imported", others)
    assert all(cluster.statuses(others, wait + MINUTE))
    for paths in (folders(cluster.hosts), records(others), logs(others)):
        assert_named(victim, ["launch_config"], paths)


def test_a_host_whose_torchrun_never_starts_is_missed(cluster):
    two = cluster.hosts[:2]
    for host, seconds in zip(two, (2 * TIMEOUT, TIMEOUT), strict=True):  # a node gives its number only if it times out
        cluster.torchrun([host], *script(cluster), nodes=3, options=[f"--rdzv-conf=timeout={seconds}"])
    assert all(cluster.statuses(two, 2 * TIMEOUT + MINUTE))
    first = diagnose(folders(two), print)[0]
    assert first.cause == "launch_config"
    assert "never arrived: node 2" in first.evidence
