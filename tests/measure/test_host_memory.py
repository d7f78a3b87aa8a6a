import psutil
import pytest

from lightning_safety.measure.host_memory import limiting_cgroups, tightest_pool
from tests.support.cgroups import MIB, mount, write_v1, write_v2

VERSIONS = pytest.mark.parametrize(
    ("write", "membership", "root"),
    [(write_v2, "0::/job/task\n", ""), (write_v1, "5:cpu,cpuacct:/\n4:memory:/job/task\n0::/\n", "memory")],
    ids=["v2", "v1"],
)


def used_and_limit():
    pool = tightest_pool(limiting_cgroups())
    return pool.used / MIB, pool.limit / MIB


@VERSIONS
def test_an_ancestors_limit_counts_and_cache_does_not(write, membership, root, monkeypatch, tmp_path):
    mount(monkeypatch, tmp_path, membership)
    write(tmp_path / root / "job", 500, held=300, cache=160)
    write(tmp_path / root / "job/task", None, held=100)
    assert used_and_limit() == (300, 500)


@VERSIONS
def test_of_two_limits_the_one_with_less_room_counts(write, membership, root, monkeypatch, tmp_path):
    mount(monkeypatch, tmp_path, membership)
    write(tmp_path / root / "job", 500, held=450)
    write(tmp_path / root / "job/task", 200, held=100)
    assert used_and_limit() == (450, 500)


@VERSIONS
def test_a_container_finds_its_limit_at_the_root(write, membership, root, monkeypatch, tmp_path):
    mount(monkeypatch, tmp_path, membership)
    write(tmp_path / root, 400, held=100)
    assert used_and_limit() == (100, 400)


@VERSIONS
@pytest.mark.parametrize("limit", [None, 2**30])
def test_without_a_real_limit_the_machine_counts(write, membership, root, limit, monkeypatch, tmp_path):
    mount(monkeypatch, tmp_path, membership)
    write(tmp_path / root / "job/task", limit, held=100)
    assert used_and_limit()[1] == psutil.virtual_memory().total / MIB
