"""Ranks with different amounts of data, against one process."""

import itertools

import numpy as np
import pytest
import torch
import torch.distributed as dist
from lightning import Trainer
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader
from torchmetrics import CatMetric, SumMetric
from torchmetrics.classification import BinaryAUROC
from torchmetrics.retrieval import RetrievalMRR

from lightning_safety import safety_callbacks
from lightning_safety.distributed.sync_check import RanksOutOfStep
from tests.support import lines, models, parity, ranks, training
from tests.support.layouts import TP
from tests.support.lines import rank


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class Boastful(Stream):
    def __len__(self):
        return 9


def alone(**settings):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    return Trainer(accelerator="cpu", devices=1, plugins=[LightningEnvironment()], **quiet | settings)


def fit_uneven(kind, left_out, **settings):
    """Rank 0 has five rows, and rank 1 three."""
    own = lines.rows(10)[rank() :: 2][: 5 - 2 * rank()]
    ours, plain, before = lines.Line(), lines.Line(), parity.whole_weights(lines.line())
    settings |= {"max_epochs": 2, "accumulate_grad_batches": 2}
    with lines.warned_of("left out") as said:
        trainer = lines.trainer(callbacks=safety_callbacks(), **settings)
        trainer.fit(ours, DataLoader(kind(own)), lines.own_rows())
    reference = alone(**settings)
    reference.fit(plain, DataLoader(kind(lines.rows(10)[:6]), batch_size=2))
    parity.assert_same_update(before, parity.whole_weights(ours.model), parity.whole_weights(plain.model), 1e-4)
    assert kind is not list or trainer.estimated_stepping_batches == reference.estimated_stepping_batches
    assert [
        f"rank 1 ends after batch 3, so the epoch ends there on all ranks. Batches left out: {left_out}." in line
        for line in said
    ] == [True] * (rank() == 0)


def resume_a_stream_that_was_cut(folder):
    def fit(**options):
        saver = ModelCheckpoint(folder / str(len(options)), "{epoch}", save_top_k=-1)
        trainer = lines.trainer(max_epochs=3, callbacks=[saver], enable_checkpointing=True)
        trainer.fit(lines.Line(), StatefulDataLoader(Stream(lines.rows(12)[rank() :: 2][: 6 - 3 * rank()])), **options)
        return training.state(trainer), trainer.global_step

    unbroken = fit()
    for epoch in (0, 1):
        np.testing.assert_equal(fit(ckpt_path=folder / f"0/epoch={epoch}.ckpt"), unbroken)


def training_cases(folder):
    for kind in (Stream, list, Boastful):
        fit_uneven(kind, "2 on rank 0")
    fit_uneven(Stream, "1 on rank 0", limit_train_batches=4)
    resume_a_stream_that_was_cut(folder)

    endless = itertools.repeat(torch.ones(4)) if rank() else lines.rows(2)
    with lines.warned_of("1000 or more on rank 1") as said:
        lines.trainer().fit(lines.Line(), DataLoader(Stream(endless)))
    assert len(said) == (rank() == 0)
    with pytest.raises(RanksOutOfStep, match="rank 1 ran out of training batches before the first step"):
        lines.trainer().fit(lines.Line(), DataLoader(Stream(lines.rows(2)[: 2 - 2 * rank()])))


def test_an_epoch_ends_on_all_ranks_with_the_shortest_data(tmp_path):
    ranks.run(2, training_cases, tmp_path)


class Scored(lines.Line):
    """Every way to score a row: a logged value, synced or not, and metrics with tensor and list states."""

    def __init__(self, loaders=1):
        super().__init__()
        kinds = {"total": SumMetric, "auroc": BinaryAUROC, "mrr": RetrievalMRR}
        self.metrics = torch.nn.ModuleList(
            torch.nn.ModuleDict({n: kind() for n, kind in kinds.items()}) for _ in range(loaders)
        )

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        score, is_positive, metrics = (
            self.model(batch)[:, 0].sigmoid(),
            batch[:, 1] > -1.2,
            self.metrics[dataloader_idx],
        )
        self.seen += batch[:, 0].tolist()
        self.log("synced", score.mean(), sync_dist=True, batch_size=len(batch))
        self.log("unsynced", score.mean(), batch_size=len(batch))
        self.log("rows", float(len(batch)), reduce_fx="sum")
        metrics["total"].update(score)
        metrics["auroc"].update(score, is_positive)
        metrics["mrr"].update(score, is_positive, (batch[:, 2] > 0).long())
        self.log_dict(dict(metrics))

    test_step = validation_step


def assert_scores(ours, theirs, loop="test", **settings):
    """Lightning's metrics sync whenever there is a process group, so the reference was made before the launch."""
    module = Scored(len(theirs))
    with lines.warned_of("DistributedSampler") as advised, lines.warned_of("twice") as said:
        trainer = lines.trainer(**{"use_distributed_sampler": True, "callbacks": safety_callbacks()} | settings)
        for _ in range(2):
            assert getattr(trainer, loop)(module, ours, verbose=False) == [pytest.approx(one) for one in theirs]
    assert not advised + said
    return module


def scores_alone(*counts):
    return alone().test(Scored(len(counts)), [DataLoader(lines.rows(11)[:count]) for count in counts], verbose=False)


def evaluation_cases(expected):
    rows = lines.rows(11)
    for size in (1, 4, 5, 16):
        module = assert_scores(DataLoader(rows, batch_size=size), expected[11,])
        assert module.seen == rows[rank() :: 2, 0].tolist() * 2
    assert_scores(DataLoader(rows[:1]), expected[1,], "validate")
    assert_scores([DataLoader(rows[:count]) for count in (1, 11, 4)], expected[1, 11, 4])
    assert_scores(DataLoader(rows, sampler=DistributedSampler(rows, 2, rank())), expected[11,])
    assert_scores(DataLoader(rows, sampler=list(range(11)), num_workers=1, persistent_workers=True), expected[11,])
    assert_scores(DataLoader(rows[:, None], batch_size=None), expected[11,])
    streams = [(rows[:1], []), (rows[:2], rows[2:]), ([], rows[:4])]
    assert_scores([DataLoader(Stream(pair[rank()])) for pair in streams], expected[1, 11, 4])

    module, trainer = Scored(), lines.trainer(use_distributed_sampler=True, num_sanity_val_steps=2, max_epochs=2)
    module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), 0.0)
    trainer.fit(module, DataLoader(rows), DataLoader(rows))
    assert trainer.global_step == 12, "training keeps the repeated row"
    assert {key: float(value) for key, value in trainer.callback_metrics.items()} == pytest.approx(expected[11,][0])


@pytest.mark.slow
def test_evaluation_gives_the_metrics_of_one_process():
    ranks.run(2, evaluation_cases, {counts: scores_alone(*counts) for counts in [(11,), (1,), (1, 11, 4)]})


def gathering_cases():
    def own_gather(self, batch, batch_idx):
        dist.all_gather(everyone := [torch.empty_like(batch) for _ in range(2)], batch)
        self.seen += torch.cat(everyone)[:, 0].tolist()

    def gather(self, batch, batch_idx):
        self.seen += self.all_gather(batch)[..., 0].flatten().tolist()

    def gather_at_the_end(self):
        self.seen = self.all_gather(torch.tensor(self.seen)).flatten().tolist()

    def run(module, loader, **settings):
        with lines.warned_of("counts 1 of") as said:
            lines.trainer(use_distributed_sampler=True, **settings).validate(module, loader, verbose=False)
        assert len(said) == (rank() == 0)
        return module.seen

    rows = lines.rows(5)
    for step, size in itertools.product((own_gather, gather), (1, 2)):
        seen = run(lines.module(validation_step=step), DataLoader(rows, batch_size=size))
        assert sorted(seen) == sorted([*rows[:, 0].tolist(), rows[0, 0].item()])
    note = lambda self, batch, batch_idx: self.seen.extend(batch[:, 0].tolist())  # noqa: E731
    seen = run(lines.module(validation_step=note, on_validation_epoch_end=gather_at_the_end), DataLoader(rows))
    assert seen == rows[[0, 2, 4, 1, 3, 3], 0].tolist()

    class Reversed(BatchSampler):
        def __iter__(self):
            return reversed(list(super().__iter__()))

    own_batches = Reversed(DistributedSampler(rows, 2, rank()), 2, False)
    assert (
        len(
            run(
                lines.module(validation_step=note),
                DataLoader(rows, batch_sampler=own_batches),
            )
        )
        == 3
    )
    with pytest.raises(
        RanksOutOfStep, match="rank 1 ran out of evaluation batches, but the step or its hooks need all"
    ):
        lines.trainer().validate(lines.module(validation_step=gather), DataLoader(Stream(rows[: 2 - rank()])))
    with pytest.raises(RanksOutOfStep, match=r"rank 0 at a collective such as self\.all_gather"):
        lines.trainer().validate(lines.module(validation_step=gather), DataLoader(Stream(rows[: 1 - rank()])))


def test_a_step_that_gathers_keeps_the_repeated_row_and_is_told():
    ranks.run(2, gathering_cases)


def language_model_under_tensor_parallelism():
    class Scoring(parity.Task):
        def validation_step(self, batch):
            self.log("loss", self.model(**batch).loss, batch_size=1)
            self.firsts.update(batch["input_ids"][:, 0])

    module = Scoring(models.model())
    module.firsts = CatMetric()
    trainer = parity.trainer(TP, use_distributed_sampler=True)
    (logged,) = trainer.validate(module, DataLoader(models.rows(3)), verbose=False)
    return logged["loss"], sorted(module.firsts.compute().tolist())


def test_a_model_parallel_group_is_idle_as_one():
    rows, model = models.rows(3), models.model()
    loss = sum(model(**batch).loss.item() for batch in DataLoader(rows)) / 3
    for logged, firsts in ranks.run(4, language_model_under_tensor_parallelism):
        assert logged == pytest.approx(loss, rel=1e-4)
        assert firsts == sorted(row["input_ids"][0].item() for row in rows)
