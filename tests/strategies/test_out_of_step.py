"""Ranks that would hang or drift are stopped, by name."""

import os

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from tests.support import models, parity, ranks, waiting
from tests.support.layouts import CP, TP


class Stream(IterableDataset):
    def __init__(self, count, seed=0):
        self.rows = models.rows(count, seed=seed)

    def __iter__(self):
        return iter(self.rows)


def errors(function, *args):
    return [outcome.error for outcome in ranks.launch(2, function, *args)]


def fit_until_max_steps():
    trainer = parity.trainer(max_steps=2)
    trainer.fit(parity.Task(models.model()), DataLoader(Stream(4 + int(os.environ["RANK"]))))
    return trainer.global_step


def test_uneven_data_that_outlasts_the_run_does_not_stop_it():
    assert ranks.run(2, fit_until_max_steps) == [2, 2]


def fit_on_own_data(options):
    parity.trainer(options).fit(parity.Task(models.model()), DataLoader(Stream(2, seed=int(os.environ["RANK"]))))


@pytest.mark.parametrize("options", [TP, CP], ids=["tp", "cp"])
def test_peers_that_get_different_batches_are_named(options):
    for error in errors(fit_on_own_data, options):
        assert "at step 0: ranks 0, 1 got different batches" in error


def skip_on_rank_one():
    def collate(rows):
        return None if os.environ["RANK"] == "1" else default_collate(rows)

    parity.trainer().fit(parity.Task(models.model()), DataLoader(Stream(2), collate_fn=collate))


def test_a_rank_that_skips_a_batch_alone_is_named():
    for error in errors(skip_on_rank_one):
        assert "rank 1 got None for a batch" in error


class SamplesOnRankZero(parity.Task):
    def on_train_start(self):
        if self.trainer.is_global_zero:
            self.model(torch.ones(1, 4, dtype=torch.long, device=self.device))


def call_on_one_rank():
    parity.trainer().fit(SamplesOnRankZero(models.model()), DataLoader(Stream(2)))


def test_a_call_of_the_model_on_one_rank_only_is_named():
    for error in errors(call_on_one_rank):
        assert "rank 0 at a call of the model outside a step (or a read of a shard) and rank 1 at training" in error


def stall(options):
    def step(model, batch):
        if os.environ["RANK"] == "1":
            waiting.for_all_ranks("end")
        return parity.model_loss(model, batch)

    trainer = parity.trainer(options | {"timeout": 6})
    waiting.for_all_ranks("start")  # the timeout holds for connecting too
    try:
        trainer.fit(parity.Task(models.model(), step), parity.loader([default_collate(models.rows())]))
    finally:
        waiting.for_all_ranks("end")


@pytest.mark.skipif(ranks.ON_GPU, reason="NCCL's watchdog ends the process instead of raising")
@pytest.mark.slow
def test_the_timeout_reaches_the_meshs_groups():
    assert "Timed out waiting 6000ms" in errors(stall, TP)[0]
