import pytest
import torch.distributed as dist

from lightning_safety.checkpoint.storage.manifest import DamagedCheckpointError
from lightning_safety.distributed.host_group import HostGroup, checkpoint_hosts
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


def make_groups_alone():
    dist.init_process_group("gloo")
    foreground, background = checkpoint_hosts("checkpoint"), checkpoint_hosts("background")
    assert len({None, dist.group.WORLD, foreground.group, background.group}) == 4
    assert checkpoint_hosts("background") is background


def test_a_background_save_has_a_group_of_its_own_on_one_rank_too():
    ranks.run(1, make_groups_alone)
