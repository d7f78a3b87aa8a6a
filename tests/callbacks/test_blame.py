"""Whose fault a skipped step, a spike or a rollback was."""

import math
import warnings
from collections import Counter, namedtuple
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision

from lightning_safety import GradientHealthMonitor, Rollback
from lightning_safety.callbacks._healing import blame
from lightning_safety.report.reading import read_run
from tests.callbacks.learner import Learner, Plant, batches, fit, spoil
from tests.support import monitored, ranks

DATA = batches(16)
VISITS = Counter()


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def warned(module, callbacks, layout="one_device", **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer = fit(module, callbacks, layout, **options)
    return trainer, [str(warning.message) for warning in caught if "tep " in str(warning.message)]


def with_factor(factors):
    """The rows of the last of two ranks are multiplied."""
    data = [{key: rows.clone() for key, rows in batch.items()} for batch in DATA]
    for index, factor in factors.items():
        data[index]["x"][1::2] *= factor
    return data


class Faulty:
    """On the last rank, batch 12 goes wrong in forward or in backward: always, or the first time only."""

    def plant(self, stage, factor, is_transient):
        self.fault = stage, factor, is_transient
        VISITS.clear()
        return self

    def training_step(self, batch, batch_idx):
        loss, (stage, factor, is_transient) = super().training_step(batch, batch_idx), self.fault
        VISITS[batch_idx] += 1
        if (batch_idx, self.global_rank + 1) != (12, self.trainer.world_size) or (is_transient and VISITS[12] > 1):
            return loss
        if stage == "backward":
            loss.register_hook(lambda gradient: gradient * factor)
        return loss * factor if stage == "forward" else loss


class FaultyLearner(Faulty, Learner):
    pass


class FaultyLlama(Faulty, monitored.Tuned):
    pass


def verdicts(layout, make, faults, options=dict):
    """What each replay says, after a check that it has changed nothing."""
    said = []
    for fault in faults:
        runs = []
        for replay in (False, True):
            trainer, messages = warned(
                make().plant(*fault), [GradientHealthMonitor(replay=replay)], layout, **options()
            )
            logged = [{key: repr(value) for key, value in step.items()} for step in trainer.logger.steps.values()]
            runs.append((monitored.weights(trainer), torch.rand(1)))
            said.append((logged, messages))
        torch.testing.assert_close(runs[1], runs[0], rtol=0, atol=1e-5 if ranks.ON_GPU else 0)
        (logged, messages), (first_logged, _) = said.pop(), said.pop()
        assert ranks.ON_GPU or logged == first_logged
        said.append(messages[0].partition("A replay gave ")[2] if messages else "")
    return said


FAULTS = [("forward", math.nan, True), ("backward", 1e4, True), ("backward", 1e4, False)]
NOISY = partial(FaultyLearner, DATA, dropout=0.5, batch_norm=True)


def expected(rank):
    return [
        f"another loss on rank {rank}, which points at the hardware there.",
        f"another gradient before the reduction on rank {rank}, which points at the hardware there.",
        "the same result, which points at the data or the model.",
    ]


def test_a_replay_tells_hardware_from_data_and_changes_nothing():
    def options():
        scaler = torch.amp.GradScaler(ranks.DEVICE, init_scale=4.0)
        return {"plugins": [MixedPrecision("16-mixed", ranks.DEVICE, scaler)], "gradient_clip_val": 1.0}

    assert verdicts("one_device", NOISY, FAULTS, partial(dict, accumulate_grad_batches=2)) == expected(0)
    assert (
        verdicts("one_device", NOISY, [("forward", math.nan, False), ("forward", 300, True)], options)
        == expected(0)[::-2]
    )


def on_two_ranks(layout):
    _, messages = warned(Learner(with_factor({10: math.nan, 13: 1e3})), [GradientHealthMonitor()], layout)
    kept = {path.name: torch.load(path, weights_only=True) for path in Path(blame.FOLDER).glob("*")}
    return (
        messages,
        kept,
        verdicts(layout, NOISY, FAULTS, partial(dict, accumulate_grad_batches=2, gradient_clip_val=1)),
    )


@pytest.mark.parametrize("layout", ["safe_dp", pytest.param("ddp", marks=pytest.mark.slow)])
def test_the_rank_and_its_batch_are_named_and_kept(layout):
    (messages, of_first, said), (_, of_last, _) = monitored.on_ranks(layout, on_two_ranks)
    assert "That was batch 10 of epoch 0 on rank 1. See " in messages[0]
    assert "That was batch 13 of epoch 0 on rank 1. See " in messages[1]
    assert (of_first, sorted(of_last)) == ({}, ["skip-step=10-rank=1.pt", "spike-step=13-rank=1.pt"])
    (kept,) = of_last["spike-step=13-rank=1.pt"]["batches"]
    assert (kept["epoch"], kept["batch_idx"], kept["is_whole"]) == (0, 13, True)
    torch.testing.assert_close(kept["batch"], {"x": DATA[13]["x"][1::2] * 1e3, "y": DATA[13]["y"][1::2]})
    assert said == expected(1)


def language_model(layout):
    def make():
        torch.manual_seed(0)
        module = FaultyLlama(monitored.batches(14), "adamw")
        for layer in module.model.model.layers:
            layer.self_attn.attention_dropout = 0.3
        return module.train()

    return verdicts(layout, make, FAULTS[::2], partial(dict, accumulate_grad_batches=2))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["fsdp", "model_parallel_dp", "safe_dp", "safe_tp"])
def test_a_language_model_is_replayed_under_each_strategy(layout):
    assert monitored.on_ranks(layout, language_model)[0] == expected(1)[::2]


def test_the_record_has_each_step_and_each_event():
    callbacks = [Plant(spoil, (14,)), GradientHealthMonitor(), Rollback(every_n_steps=4)]
    trainer, _ = warned(Learner(with_factor({9: 1e3})), callbacks, log_every_n_steps=4)
    run = read_run(Path())
    events = [event for event in run.events if event.kind in ("skip", "spike", "rollback")]
    assert [(event.kind, event.step) for event in events] == [("spike", 9), ("skip", 14), ("rollback", 14)]
    assert [kept["batch_idx"] for kept in torch.load(events[2].fields["batch"])["batches"]] == [13, 14]
    assert list(run.series["loss"].steps) == list(range(16))
    largest = np.nanmax(run.series["grad/norm"].values.reshape(4, 4), axis=1)
    assert trainer.logger.series("grad/max_norm") == pytest.approx(largest, rel=1e-3)
    assert largest[2] > 100 * trainer.logger.series("grad/norm")[2]


@dataclass
class Rich:
    x: torch.Tensor
    y: torch.Tensor
    more: object


def test_what_is_kept_is_bounded_and_loads_safely(monkeypatch):
    class Unpacking(Learner):
        def train_dataloader(self):
            more = [namedtuple("Pair", "text array")("words", np.arange(3)), Path("a.png"), torch.zeros(10_000, 10)]
            return torch.utils.data.DataLoader(
                [Rich(b["x"] * math.nan, b["y"], more) for b in DATA], None, collate_fn=lambda b: b
            )

        def loss(self, batch):
            return super().loss(vars(batch))

    monkeypatch.setattr(blame, "MOST_BYTES", 50_000)
    monkeypatch.setattr(blame, "MOST_FILES", 5)
    warned(Unpacking([]), [GradientHealthMonitor(max_consecutive_skips=None)])
    assert "holds 5 of this kind" in [event for event in read_run(Path()).events if event.kind == "skip"][5].message
    files = list(Path(blame.FOLDER).iterdir())
    assert len(files) == 5
    assert all(file.stat().st_size < 50_000 for file in files)
    (kept,) = torch.load(files[0], weights_only=True)["batches"]
    assert not kept["is_whole"]
    assert kept["batch"]["more"][0]["text"] == "words"
    assert kept["batch"]["more"][1] == "a.png"
    assert 0 < len(kept["batch"]["x"]) < 32


def test_a_batch_that_cannot_be_kept_does_not_end_the_run():
    Path(blame.FOLDER).write_text("")
    trainer, messages = warned(Learner(with_factor({3: math.nan})), [GradientHealthMonitor()])
    assert trainer.global_step == len(DATA)
    assert "batch 3 of epoch 0 on rank 0. The batch could not be kept: " in messages[0]
