from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from lightning_safety.compat.torch.memory import fake_ranks
from lightning_safety.distributed.mesh import build_mesh
from lightning_safety.distributed.topology import Topology
from tests.support import ranks

CPU = torch.device("cpu")


def count_groups():
    made = []
    for size in (16, 128, 4096):
        with fake_ranks(size), mock.patch.object(dist, "new_group", wraps=dist.new_group) as new_group:
            build_mesh(Topology(0, size, tensor_size=2, context_size=2, replicate_size=2), CPU)
        made.append(new_group.call_count)
    return made


def test_the_number_of_groups_does_not_grow_with_the_ranks():
    assert ranks.run(1, count_groups) == [[7, 7, 7]]  # the channel, three dimensions, two without tensor, context


def sum_in_groups():
    dist.init_process_group("gloo")
    theirs = init_device_mesh("cpu", (2, 2))
    dist.new_group([0])  # the user's, after which the ranks are in unequally many groups
    ours = build_mesh(Topology(dist.get_rank(), 4, tensor_size=2), CPU)
    sums = []
    for group in (ours.across_tensor.get_group(), ours.along_tensor.get_group(), *theirs.get_all_groups()):
        dist.all_reduce(total := torch.tensor(2 ** dist.get_rank()), group=group)
        sums.append(int(total))
    dist.barrier()
    return sums


def test_each_rank_makes_only_its_own_groups_and_they_are_those_of_torchs_mesh():
    assert all(sums[:2] == sums[2:] for sums in ranks.run(4, sum_in_groups))
