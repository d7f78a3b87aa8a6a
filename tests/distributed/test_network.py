"""Ranks on several hosts are tested in ``tests/hosts``. These run on one."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial

import pytest
import torch.distributed as dist

from lightning_safety.distributed import network

TIMEOUT = timedelta(seconds=30)


def on_threads(size, work, server):
    def rank(number):
        return work(dist.TCPStore("127.0.0.1", server.port, timeout=TIMEOUT), number, size, TIMEOUT)

    with ThreadPoolExecutor(size) as threads:
        return [threads.submit(rank, number) for number in range(size)]


@pytest.fixture
def server():
    return dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


def test_an_attempt_meets_none_of_the_keys_of_one_that_died_while_it_started(server):
    def count(*arguments):
        return network.fresh_store(*arguments).add("count", 1)

    for _ in range(2):
        assert sorted(rank.result() for rank in on_threads(3, count, server)) == [1, 2, 3]
        with pytest.raises(dist.DistStoreError):  # rank 0 never came
            network.fresh_store(server, 1, 3, timedelta(seconds=0.01))


def test_a_rank_that_does_not_come_ends_the_wait(server):
    with pytest.raises(dist.DistStoreError, match="1/2 clients joined; never arrived: rank 1"):
        network.fresh_store(server, 0, 2, timedelta(seconds=0.05))


def test_on_one_machine_no_interface_is_chosen(server, monkeypatch):
    monkeypatch.delenv(network.INTERFACE, raising=False)
    assert [rank.result() for rank in on_threads(2, network.choose_interface, server)] == [None, None]
    assert network.INTERFACE not in network.os.environ


def test_an_interface_that_a_host_lacks_is_named_on_every_rank(server):
    for rank in on_threads(2, partial(network._try_links, interface="nothing0", address=""), server):
        with pytest.raises(ConnectionError, match=r"has no interface 'nothing0' .* only .*lo.*GLOO_SOCKET_IFNAME"):
            rank.result()
