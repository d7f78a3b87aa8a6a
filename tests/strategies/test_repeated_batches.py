"""Training data that is not split gets one warning, and trains."""

import torch
from torch.utils.data import DataLoader, IterableDataset

from tests.support import lines, models, parity, ranks
from tests.support.layouts import TP


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def warnings_by_loader():
    rows, own = lines.rows(), lines.rows()[lines.rank() :: 2]
    loaders = {
        "stream": (DataLoader(Stream(rows)), True),
        "no sampler": (DataLoader(rows), False),
        "batch sampler": (DataLoader(rows, batch_sampler=[[0, 1], [2, 3]]), False),
        "constant": (DataLoader(torch.ones(4, 4)), True),
        "workers": (DataLoader(Stream(own), num_workers=2), True),
        "split stream": (DataLoader(Stream(own)), True),
        "sampler": (DataLoader(rows), True),
    }
    found = {}
    for name, (loader, split) in loaders.items():
        trainer = lines.trainer(use_distributed_sampler=split, max_steps=2)
        with lines.warned_of("the same batches") as found[name]:
            trainer.fit(lines.Line(), loader, DataLoader(Stream(rows)))
        assert trainer.global_step == 2
    with lines.warned_of("the same batches") as found["one model-parallel group"]:
        parity.trainer(TP | {"verify": False}).fit(parity.Task(models.model()), DataLoader(models.rows(1)))
    return {name: warnings for name, warnings in found.items() if warnings}


def test_rank_zero_says_once_that_batches_repeat():
    first, second = ranks.run(2, warnings_by_loader)
    assert not second
    (of_workers,) = first.pop("workers")
    assert "get_worker_info" in of_workers
    assert list(first) == ["stream", "no sampler", "batch sampler", "constant"]
    for (warning,) in first.values():
        assert "ranks 0, 1" in warning
        assert "distributed_sampler_kwargs" in warning
