from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.distributed as dist
from transformers import BatchEncoding

from lightning_safety.distributed.mesh import build_mesh
from lightning_safety.distributed.sync_check import Message, Phase, RanksOutOfStep, checksum, sync_check
from lightning_safety.distributed.topology import Topology
from tests.support import ranks


@dataclass
class Sample:
    pixels: object


class Graph:
    def __init__(self, nodes):
        self.nodes = torch.tensor(nodes)


@pytest.mark.parametrize(
    "batch_of",
    [
        torch.tensor,
        lambda values: torch.tensor(values, dtype=torch.bfloat16).expand(2, 2).T,
        lambda values: torch.tensor([values])[:, -1],
        np.array,
        lambda values: [f"text {value}" for value in values],
        lambda values: BatchEncoding({"input_ids": torch.tensor(values)}),
        lambda values: (None, torch.empty(0), torch.tensor(True), Sample(np.array(values))),
        Graph,
    ],
)
def test_the_checksum_tells_batches_apart_by_their_contents(batch_of):
    assert checksum(batch_of([1, 2])) == checksum(batch_of([1, 2])) != checksum(batch_of([2, 1]))


def groups_with_another_batch_on_each_rank_in_turn():
    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    mesh = build_mesh(Topology(rank, size, tensor_size=3), torch.device("cpu"))
    of_group = checksum(rank // 3)
    replies = sync_check(mesh, Message(Phase.TRAINING, checksum=of_group, payload=rank, due=1 << rank))
    assert (replies.lowest.payload, replies.highest.payload, replies.due) == (0, size - 1, 2**size - 1)
    for odd in range(size):
        for change in (1, -1):
            with pytest.raises(RanksOutOfStep, match=f"ranks {'0-2' if odd < 3 else '3-5'} got different batches"):
                sync_check(mesh, Message(Phase.TRAINING, checksum=of_group + change * (rank == odd)))


@pytest.mark.slow
def test_batches_are_compared_within_each_model_parallel_group():
    ranks.run(6, groups_with_another_batch_on_each_rank_in_turn)
