from dataclasses import dataclass

import numpy as np
import pytest
import torch
from transformers import BatchEncoding

from lightning_safety.distributed.sync_check import checksum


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
