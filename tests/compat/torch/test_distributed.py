import torch
import torch.distributed as dist

from lightning_safety.compat.torch.distributed import collectives_begun, first_proposal
from tests.support import ranks


def count_and_propose():
    dist.init_process_group("gloo")
    dist.new_group([0])
    before = collectives_begun()
    for _ in range(3):
        dist.all_reduce(torch.ones(1))
    begun = [count - before[group] for group, count in collectives_begun().items() if count > before[group]]
    name = first_proposal("name", f"from rank {dist.get_rank()}")
    dist.barrier()  # rank 0 hosts the store
    return begun, name


def test_collectives_are_counted_and_all_ranks_get_one_proposal():
    first, second = ranks.run(2, count_and_propose)
    assert first == second
    assert first in (([3], "from rank 0"), ([3], "from rank 1"))
