"""Ranks whose code logs, schedules or stops differently still make one run, or all get the same error."""

import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau
from torchmetrics import CatMetric, MeanMetric, SumMetric

from lightning_safety.distributed.sync_check import RanksOutOfStep
from tests.support import lines, parity, ranks
from tests.support.lines import own_rows, rank


def fit(module, validate=False, **settings):
    trainer = lines.trainer(**settings)
    trainer.fit(module, own_rows(), own_rows() if validate else None)
    return trainer


def floats(metrics):
    return {name: float(value) for name, value in metrics.items()}


def keys_of_an_epoch():
    def step(self, batch, batch_idx):
        self.log(("maths", "code")[rank()], (1.0, 100.0)[rank()] + batch_idx, sync_dist=True)
        both = {"a": 1.0 + rank(), "b": 10.0 + rank()}
        self.log_dict(dict(sorted(both.items(), reverse=rank() == 1)), sync_dist=True, batch_size=1 + 2 * rank())
        self.log("least", 5.0 + rank() + batch_idx, sync_dist=True, reduce_fx="min")
        self.log("unsynced", float(rank()))
        if rank() == 1:
            self.log("sum", 3.0, sync_dist=True, reduce_fx="sum")
            self.log("most", -3.0 - batch_idx, sync_dist=True, reduce_fx="max")
        else:
            self.log("zero", 7.0, sync_dist=True, rank_zero_only=True)

    module = lines.module(validation_step=step, test_step=step)
    expected = {"maths": 1.5, "code": 100.5, "a": 1.75, "b": 10.75, "least": 5, "sum": 6, "most": -3}
    expected |= {"unsynced": 0.5} | ({} if rank() else {"zero": 7})
    assert lines.trainer().test(module, own_rows(), verbose=False) == [expected]
    assert floats(fit(module, validate=True, max_epochs=2, num_sanity_val_steps=1).callback_metrics) == expected


def keys_of_several_loaders():
    def step(self, batch, batch_idx, dataloader_idx):
        if rank() == dataloader_idx:
            self.log("x", 1.0 + rank(), sync_dist=True)

    logged = lines.trainer().validate(lines.module(validation_step=step), [own_rows(), own_rows()], verbose=False)
    assert logged == [{"x/dataloader_idx_0": 1}, {"x/dataloader_idx_1": 2}]


def keys_of_a_step():
    def step(self, batch, batch_idx):
        if rank() == batch_idx:
            self.log("turn", 1.0 + rank(), sync_dist=True, on_epoch=True)
        loss = self.loss(batch)
        for name in ("ab", "ba")[rank()]:
            self.log(name, {"a": 1.0, "b": 10.0}[name] + rank(), sync_dist=True)
        return loss

    def at_the_end(self, *_):
        self.seen.append([float(self.trainer.callback_metrics[name]) for name in ("turn", "a", "b")])
        if rank() == 1:
            self.log("late", 4.0, sync_dist=True)

    for accumulation in (1, 2):
        module = lines.module(training_step=step, on_train_batch_end=at_the_end)
        metrics = floats(fit(module, accumulate_grad_batches=accumulation).callback_metrics)
        assert module.seen == [[1, 1.5, 10.5], [2, 1.5, 10.5]]
        assert (metrics["turn_epoch"], metrics["late"]) == (1.5, 4)


def a_step_that_one_rank_reads_early():
    def step(self, batch, batch_idx):
        self.log("x", float(rank()), sync_dist=True)
        assert rank() or self.trainer.callback_metrics["x"] == 0
        return self.loss(batch)

    with lines.warned_of("still this rank's own") as warnings:
        assert floats(fit(lines.module(training_step=step)).callback_metrics) == {"x": 0.5}
    assert len(warnings) == (rank() == 0)


def an_epoch_that_one_rank_reads_early():
    class ProgressBar(Callback):
        def on_train_epoch_end(self, trainer, module):
            module.log("first", float(rank()), sync_dist=True)
            if rank() == 0:
                assert trainer.callback_metrics["first"] == 0.5

    module = lines.module(on_train_epoch_end=lambda self: self.log("second", 2.0 * rank(), sync_dist=True))
    assert floats(fit(module, callbacks=[ProgressBar()]).callback_metrics) == {"first": 0.5, "second": 1}


def torchmetrics_objects():
    def step(self, batch, batch_idx):
        for name in (["mean", "sum"], ["rare", "sum", "mean"])[rank()]:
            self.metrics[name].update(1.0 + rank())
            self.log(name, self.metrics[name])

    module = lines.module(validation_step=step)
    module.metrics = torch.nn.ModuleDict({"mean": MeanMetric(), "sum": SumMetric(), "rare": SumMetric()})
    for _ in range(2):
        assert lines.trainer().validate(module, own_rows(), verbose=False) == [{"mean": 1.5, "sum": 6, "rare": 4}]

    module = lines.module(validation_step=step)
    module.metrics = torch.nn.ModuleDict({"mean": MeanMetric(), "sum": SumMetric(), "rare": CatMetric()})
    assert lines.trainer().validate(module, own_rows(1), verbose=False) == [{"mean": 1.5, "sum": 3, "rare": 2}]


def one_key_with_two_reductions():
    def step(self, batch, batch_idx):
        self.log("x", 1.0, sync_dist=True, reduce_fx=("sum", "max")[rank()])

    with pytest.raises(RanksOutOfStep, match="'x' is logged as sum on rank 0, as max on rank 1"):
        lines.trainer().validate(lines.module(validation_step=step), own_rows())


# By epoch and rank. Alone, rank 0 would see a plateau in epoch 1 and rank 1 in epoch 2. The means have one in epoch 3.
SCORES = [(9.0, 9.0), (10.0, 6.0), (6.0, 8.0), (5.0, 11.0)]


def log_score(self, *_):
    self.log("score", SCORES[self.current_epoch][rank()])


def step_by_hand(self, batch, batch_idx):
    self.optimizers().zero_grad()
    self.manual_backward(self.loss(batch))
    self.optimizers().step()


def plateaus():
    def configure(self):
        optimizer = parity.SGD(self.parameters())
        schedule = {"scheduler": ReduceLROnPlateau(optimizer, patience=0, factor=0.5)}
        return [optimizer], [schedule | ({"monitor": "score"} if self.automatic_optimization else {})]

    automatic = lines.module(configure_optimizers=configure, on_validation_epoch_end=log_score)
    manual = lines.module(
        configure_optimizers=configure,
        training_step=step_by_hand,
        on_train_epoch_end=lambda self: self.lr_schedulers().step(SCORES[self.current_epoch][rank()]),
    )
    manual.automatic_optimization = False
    stock_step = ReduceLROnPlateau.step
    for module in (automatic, manual):
        with lines.warned_of("learning rate") as warnings:
            trainer = fit(module, validate=True, max_epochs=4)
        assert (trainer.optimizers[0].param_groups[0]["lr"], module.lr_schedulers().best) == (0.05, 7)
        assert len(warnings) == (rank() == 0)
    assert ReduceLROnPlateau.step is stock_step


def hyperparameters_that_part():
    def scheduled(self):
        optimizer = parity.SGD(self.parameters())
        return [optimizer], [{"scheduler": LambdaLR(optimizer, lambda step: 1 + step * rank()), "interval": "step"}]

    def change(name, value):
        def hook(self, *_):
            if self.global_step == 1 and rank() == 1:
                self.trainer.optimizers[0].param_groups[0][name] = value

        return hook

    adam = {"configure_optimizers": lambda self: torch.optim.Adam(self.parameters())}
    manual = {"training_step": step_by_hand, "automatic_optimization": False}
    for methods, words in [
        ({"configure_optimizers": scheduled}, "learning rate in parameter group 0 is 0.1 on rank 0 and 0.2 on rank 1"),
        ({"on_before_optimizer_step": change("weight_decay", 0.5)}, "weight_decay"),
        (adam | {"on_train_batch_start": change("betas", (0.9, 0.5))}, "betas"),
        (manual | {"on_train_batch_start": change("lr", torch.tensor(0.5))}, "learning rate"),
    ]:
        module = lines.module(**methods, on_train_batch_end=lambda self, *_: self.seen.append(weights(self)))
        with pytest.raises(RanksOutOfStep, match=f"{words}.* at step 1"):
            fit(module)
        assert module.seen == [weights(module)]
    assert fit(lines.module(on_train_batch_start=change("lr", 0.1 + 2e-17))).global_step == 2


def ranks_that_step_other_optimizers():
    def step(self, batch):
        self.manual_backward(self.loss(batch))
        self.optimizers()[rank()].step()

    def configure(self):
        return [parity.SGD([parameter]) for parameter in self.parameters()]

    with pytest.raises(RanksOutOfStep, match="rank 0 steps optimizer 0 and rank 1 optimizer 1"):
        fit(lines.module(training_step=step, configure_optimizers=configure, automatic_optimization=False))


def weights(module):
    return module.model.weight.to_local().tolist()


def callbacks_that_follow_a_metric():
    def log(self, *_):
        log_score(self)
        if rank() == 0:
            self.log("alone", [5.0, 1.0, 2.0, 0.0][self.current_epoch], rank_zero_only=True)

    folder = [Path.cwd()]
    torch.distributed.broadcast_object_list(folder)
    saver = ModelCheckpoint(folder[0], filename="{score:.0f}", monitor="score")
    callbacks = [saver, EarlyStopping("score", patience=1)]
    trainer = fit(
        lines.module(on_validation_epoch_end=log), True, max_epochs=9, callbacks=callbacks, enable_checkpointing=True
    )
    assert (trainer.current_epoch, Path(saver.best_model_path).name) == (4, "score=7.ckpt")
    callbacks = [EarlyStopping("alone", patience=1)]
    assert fit(lines.module(on_validation_epoch_end=log), True, max_epochs=9, callbacks=callbacks).current_epoch == 3


def one_rank_that_stops():
    def stop(self, *_):
        self.trainer.should_stop |= rank() == 1

    for hook, steps in {"on_train_epoch_start": 0, "on_train_batch_end": 1, "on_validation_end": 2}.items():
        assert fit(lines.module(**{hook: stop}), validate=True, max_epochs=3).global_step == steps


def validation_by_clocks_that_differ():
    def set_clock(self, *_):
        self.trainer._last_val_time = time.monotonic() - 7200 * (rank() == 1 and self.global_step == 1)

    if hasattr(Trainer(logger=False), "_val_check_time_interval"):  # older releases take no duration
        hooks = {"on_train_batch_end": set_clock, "on_validation_end": lambda self: self.seen.append(self.global_step)}
        fit(module := lines.module(**hooks), validate=True, val_check_interval=timedelta(hours=1))
        assert module.seen == [1]


def run_all(*cases):
    for case in cases:
        case()


def test_logged_values_are_matched_by_their_keys():
    cases = keys_of_an_epoch, keys_of_several_loaders, keys_of_a_step, an_epoch_that_one_rank_reads_early
    ranks.run(2, run_all, *cases, a_step_that_one_rank_reads_early, torchmetrics_objects, one_key_with_two_reductions)


def test_all_ranks_step_validate_save_and_stop_alike():
    cases = plateaus, hyperparameters_that_part, callbacks_that_follow_a_metric, one_rank_that_stops
    ranks.run(2, run_all, *cases, ranks_that_step_other_optimizers, validation_by_clocks_that_differ)
