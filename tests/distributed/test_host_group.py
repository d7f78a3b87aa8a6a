import gc
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import psutil
import pytest
import torch.distributed as dist
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel
from torch.distributed import distributed_c10d

from lightning_safety import safety_callbacks
from lightning_safety.callbacks._shared.reports import Reports
from lightning_safety.checkpoint.storage.manifest import DamagedCheckpointError
from lightning_safety.compat.torch.memory import fake_ranks
from lightning_safety.distributed import channel
from lightning_safety.distributed.channel import progress
from lightning_safety.distributed.host_group import HostGroup
from tests.support import ranks


def agree_and_fail():
    dist.init_process_group("gloo")
    hosts = HostGroup()
    assert hosts.each(lambda: hosts.rank + 10) == [10, 11]
    assert hosts.first(lambda: hosts.rank + 10) == 10
    for error, expected in [
        (DamagedCheckpointError("torn"), DamagedCheckpointError),
        (IsADirectoryError("torn"), OSError),
        (ZeroDivisionError("torn"), RuntimeError),
    ]:
        with pytest.raises(expected, match=r"^torn \(on rank 1\)$") as raised, hosts.fail_together():  # noqa: PT012
            if hosts.rank == 1:
                raise error
        assert raised.type is expected
        assert raised.value.__cause__ is (error if hosts.rank == 1 else None)
    with pytest.raises(ValueError, match=r"^rank 0 failed$"), hosts.fail_together(lambda e: ValueError(f"{e} failed")):
        raise RuntimeError(f"rank {hosts.rank}")


def test_an_error_on_any_rank_is_raised_alike_on_all():
    ranks.run(2, agree_and_fail)


def talk(size):
    """Everything is compared with what the same values give in one process."""
    dist.init_process_group("gloo")
    hosts, rank = HostGroup(), dist.get_rank()
    rows = np.random.default_rng(0).normal(size=(size, 2, 2))
    assert (hosts.reduce(rows[rank]) == rows.max(0)).all()
    product = hosts.reduce(rows[rank], np.matmul)  # which does not commute
    np.testing.assert_allclose(product, np.linalg.multi_dot(list(rows)))
    assert hosts.exchange(rows[rank, 0].tolist()) == rows[:, 0].tolist()
    assert hosts.exchange([]) == [[]] * size
    assert hosts.any([rank == size - 1, False]) == [True, False]
    assert hosts.gather("é" * rank**5) == ["é" * other**5 for other in range(size)]
    assert hosts.gather_to_first(str(rank)) == ([] if rank else list(map(str, range(size))))
    assert hosts.first(lambda: "x" * 10**6) == "x" * 10**6

    figures = np.array([rows[:, 0, 0], np.arange(size) // 2, [np.nan] * (size - 1) + [5]])
    own = dict(zip(("any", "tied", "last"), figures[:, rank], strict=True))
    nothing, reports = Reports.share(hosts, [{}, own])
    assert not nothing
    for key, values in zip(own, figures, strict=True):
        found = [read(key) for read in (reports.total, reports.mean, reports.highest, reports.lowest)]
        np.testing.assert_allclose(found, [values.sum(), values.mean(), np.nanmax(values), np.nanmin(values)])
        assert reports.highest_rank(key) == np.nanargmax(values)
    np.testing.assert_array_equal(reports.by_rank(*own), figures)

    background = HostGroup(lane="background")
    with ThreadPoolExecutor() as thread:
        behind = thread.submit(lambda: [background.gather((rank, n)) for n in range(20)])
        assert [hosts.exchange([n + rank])[-1] for n in range(20)] == [[n + size - 1] for n in range(20)]
        assert behind.result() == [[(other, n) for other in range(size)] for n in range(20)]
    dist.barrier()
    return product.tobytes(), progress()


@pytest.mark.parametrize("size", [3, pytest.param(6, marks=pytest.mark.slow), pytest.param(8, marks=pytest.mark.slow)])
def test_every_rank_gets_the_same_bits_and_counts_and_lanes_do_not_mix(size):
    first, *others = ranks.run(size, talk, size)
    assert others == [first] * (size - 1)


def count_hops():
    hops = {}
    for size in (8, 128, 4096):
        with fake_ranks(size), mock.patch.object(HostGroup, "_swap", autospec=True) as swap:
            HostGroup().reduce(np.zeros(3))
        hops[size] = swap.call_count
    return hops


def test_a_message_takes_as_many_hops_as_the_logarithm_of_the_ranks():
    assert ranks.run(1, count_hops) == [{8: 3, 128: 7, 4096: 12}]


def resources():
    gc.collect()
    return len(distributed_c10d._world.pg_map), psutil.Process().num_threads(), psutil.Process().num_fds()


def open_and_close():
    dist.init_process_group("gloo")
    before = resources()
    dist.barrier()  # or the other's new group might connect to this rank before it has counted
    hosts = [HostGroup(), HostGroup(lane="monitors"), HostGroup(lane="checkpoint"), HostGroup(lane="background")]
    assert resources()[0] == before[0] + 1
    dist.barrier()
    channel._close()
    assert not hosts[0].channel.is_open
    after = resources()
    dist.barrier()  # a rank that ends closes sockets of the other's too
    return before, after


def test_all_lanes_share_one_group_whose_threads_and_sockets_are_given_back():
    for before, after in ranks.run(2, open_and_close):
        assert after == before


def fit_often(strategy, times, folder):
    used = []
    for _ in range(times):
        callbacks = [*safety_callbacks(), OnExceptionCheckpoint(folder)]
        trainer = ranks.trainer(
            strategy=strategy, callbacks=callbacks, max_steps=1, default_root_dir=folder, enable_checkpointing=True
        )
        trainer.fit(BoringModel())
        dist.barrier()
        used.append(resources())
    for _ in range(100):  # a connection to the store may still be closing, at either end
        if any(last > first for first, last in zip(used[0], used[-1], strict=True)):
            time.sleep(0.1)
            used[-1] = resources()
    return used


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2_safe"])
@pytest.mark.parametrize("times", [3, pytest.param(20, marks=pytest.mark.slow)])
def test_many_fits_in_one_process_leak_nothing(strategy, times, tmp_path):
    for used in ranks.run(2, fit_often, strategy, times, tmp_path):
        assert all(last <= first for first, last in zip(used[0], used[-1], strict=True)), used
