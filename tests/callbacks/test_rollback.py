import math
import os
import pickle
import signal
import traceback
import warnings
from functools import partial
from pathlib import Path

import lightning
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision

from lightning_safety import FSDP2SafeStrategy, GradientHealthMonitor, Rollback, safety_callbacks
from lightning_safety.callbacks._shared.stopping import RunStopped
from lightning_safety.diagnosis.sources import diagnose
from tests.callbacks.learner import (
    Learner,
    Plant,
    batches,
    fit,
    held_out_loss,
    history,
    inflate,
    scramble,
    spoil,
    without,
)
from tests.parallel.experts import cases as experts
from tests.support import monitored, ranks

DATA = batches(60)
pytestmark = pytest.mark.filterwarnings("ignore:Rolled back", "ignore:Step .* (spike|skipped)")


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def healed_and_plain(layout, make, plant, data=DATA, beside=list, every=10, options=dict):
    """The rollbacks of a run, after a check that it ends as a plain run does that never saw the skipped batches."""
    rollback = Rollback(every_n_steps=every)
    healed = fit(make(data), [plant, *beside(), rollback], layout, **options())
    weights, accumulation = monitored.weights(healed), healed.accumulate_grad_batches
    plain = fit(make(without(data, history(rollback), accumulation)), [], layout, **options())
    torch.testing.assert_close(weights, monitored.weights(plain), rtol=0, atol=1e-5 if ranks.ON_GPU else 0)
    assert healed.logger.series("grad/rollbacks")[-1] == len(history(rollback))
    assert len(healed.logger.series("grad/rollbacks")) == len(data) // accumulation
    return history(rollback)


@pytest.mark.parametrize("fault", [scramble, spoil, inflate])
@pytest.mark.parametrize("beside", [list, safety_callbacks], ids=["alone", "with_the_others"])
def test_after_a_rollback_the_weights_are_those_of_a_run_without_the_skipped_batches(fault, beside):
    ((step, to_step),) = healed_and_plain(
        "one_device", partial(Learner, batch_norm=True), Plant(fault, (34,)), beside=beside
    )
    assert (to_step, 34 <= step < 55) == (30, True)


def test_a_snapshot_that_holds_the_damage_is_passed_over():
    def schedule(step):
        return 300 if step == 29 else 1

    rollback = Rollback(every_n_steps=10)
    trainer = fit(Learner(DATA, schedule=schedule), [rollback])
    assert [to_step for _, to_step in history(rollback)] == [20]
    assert trainer.global_step == trainer.lr_scheduler_configs[0].scheduler.last_epoch == 60


@pytest.mark.parametrize("seed", range(3))
def test_on_a_plateau_the_newer_snapshot_is_not_passed_over_by_chance(seed):
    data = batches(45, seed=seed, noise=1.0)
    fit(Learner(data, schedule=lambda _: 0.1), [Plant(spoil, (44,)), rollback := Rollback(every_n_steps=10)])
    assert history(rollback) == [(44, 40)]


def test_a_cause_that_stays_stops_the_run_with_the_best_weights(tmp_path):
    rollback = Rollback(every_n_steps=50, max_rollbacks=2)
    with pytest.raises(RunStopped, match="diverged after 2 rollbacks"):
        fit(Learner(batches(300), schedule=lambda step: 1 if step < 55 else 100), [rollback])
    assert [to_step for _, to_step in history(rollback)] == [50, 50]
    plain = monitored.weights(fit(Learner(batches(300)[:50]), []))
    torch.testing.assert_close(torch.load(tmp_path / "checkpoints/last.ckpt", "cpu")["state_dict"], plain)


def test_after_a_relapse_an_older_snapshot_that_is_as_good_is_tried():
    module, rollback = Learner(DATA, schedule=lambda step: step < 15), Rollback(every_n_steps=10)
    fit(module, [Plant(spoil, (34, 36)), rollback])
    assert history(rollback) == [(34, 30), (36, 20)]


def test_a_slightly_higher_loss_does_not_keep_the_untrained_snapshot_in_place_of_a_good_one():
    data = [*batches(85, rows=256), *batches(20, rows=256, seed=1, noise=0.005)]
    fit(Learner(data), [Plant(spoil, (100,)), rollback := Rollback(every_n_steps=50)])
    assert history(rollback) == [(100, 50)]


def test_optimizer_state_that_came_after_the_snapshot_is_dropped():
    assert healed_and_plain("one_device", Learner, Plant(spoil, (4,)), DATA[:10]) == [(4, 0)]


def test_what_was_learnt_since_the_only_snapshot_and_is_lost_for_good_counts_as_divergence():
    def kill(trainer):
        for weight in trainer.lightning_module.parameters():
            weight.zero_()
            trainer.optimizers[0].state[weight]["exp_avg_sq"].fill_(1e12)

    assert [to for _, to in healed_and_plain("one_device", Learner, Plant(kill, (45,)), batches(90), every=100)] == [0]


@pytest.mark.parametrize(
    ("left", "steps", "expected"),
    [(0.75, 70, [(61, 30)]), (0.75, 50, [(49, 30)]), (0.25, 70, [])],
    ids=["stays", "at_the_end", "heals"],
)
def test_a_divergence_that_heals_only_by_half_is_undone(left, steps, expected):
    class Level(Learner):
        """Its loss is 1 plus a weight that it does not learn, so the margin is 0.2."""

        def loss(self, batch):
            return 1 + self.head.bias[0]

    def set_to(damage):
        return lambda trainer: trainer.lightning_module.head.bias.fill_(damage)

    plants = [Plant(set_to(0), (0,)), Plant(set_to(0.5), (32,)), Plant(set_to(0.2 * left), (39,))]
    fit(Level(batches(steps), schedule=lambda _: 0), [*plants, rollback := Rollback(every_n_steps=10)])
    assert history(rollback) == expected


def test_a_slow_divergence_goes_back_to_before_it_did_harm():
    def drift(trainer):
        trainer.optimizers[0].param_groups[0] |= {"maximize": trainer.global_step < 190, "lr": 3e-4}

    rollback, data = Rollback(every_n_steps=10), batches(200, rows=256)
    trainer = fit(Learner(data), [Plant(drift, range(80, 200)), rollback], max_steps=190)
    assert 80 <= history(rollback)[0][1] <= 110 < history(rollback)[0][0]
    assert trainer.global_step == 190


def test_a_burst_of_bad_data_is_undone_if_the_damage_outlasts_it():
    def slowly(parameters):
        return torch.optim.SGD(parameters, 0.02)

    good = batches(260, rows=64)
    data = [*good[:200], *({"x": 8 * b["x"], "y": 0 * b["y"]} for b in good[:12]), *good[200:]]
    rollback = Rollback(every_n_steps=10)
    fit(Learner(data, slowly, schedule=lambda step: 10 if step < 212 else 0.1), [rollback])
    ((step, to_step),) = history(rollback)
    assert to_step <= 200 < 212 <= step


def test_skipped_steps_are_no_reason_to_go_back():
    data = [batch | {"x": batch["x"] * math.nan} if 20 <= i < 29 else batch for i, batch in enumerate(DATA[:40])]
    trainer = fit(Learner(data), [GradientHealthMonitor(), Rollback(every_n_steps=10)])
    assert (trainer.logger.series("grad/skipped_steps")[-1], trainer.logger.series("grad/rollbacks")[-1]) == (9, 0)


class Watched(Learner):
    """It has all that a probe could disturb."""

    def __init__(self, data):
        super().__init__(data, dropout=0.1, batch_norm=True)
        self.mean = torchmetrics.MeanMetric()

    def training_step(self, batch, batch_idx):
        CALLS.append(batch_idx)
        loss = super().training_step(batch, batch_idx)
        self.mean.update(loss.detach())
        batch.pop("y")
        return loss


CALLS = []


def harder_data_changes_nothing(layout):
    data, runs = [*DATA[:30], *batches(30, noise=1.0)], []
    for callbacks in ([], [Rollback(every_n_steps=10)]):
        CALLS.clear()
        trainer = fit(module := Watched(data), callbacks, layout)
        state = monitored.weights(trainer), trainer.logger.series("loss"), module.seen, module.mean.compute()
        runs.append((*state, torch.rand(1)))
    assert len(CALLS) > len(data)
    torch.testing.assert_close(runs[1], runs[0], rtol=0, atol=1e-5 if ranks.ON_GPU else 0)


def test_harder_data_is_looked_into_without_a_trace():
    harder_data_changes_nothing("one_device")


class TwoOptimizers(Learner):
    def __init__(self, data):
        super().__init__(data)
        self.automatic_optimization = False

    def training_step(self, batch):
        for optimizer in self.optimizers():
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(self.loss(batch))
            optimizer.step()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return torch.optim.Adam(self.blocks.parameters(), 0.003), torch.optim.SGD(self.head.parameters(), 1e-3, 0.9)


def test_several_optimizers_go_back_together():
    assert [to for _, to in healed_and_plain("one_device", TwoOptimizers, Plant(scramble, (24,)))] == [20]


class WithTeacher(Learner):
    """Its first block is frozen, and it keeps a frozen average of its head."""

    def __init__(self, data):
        super().__init__(data)
        self.blocks[0].requires_grad_(False)
        self.teacher = torch.nn.Parameter(self.head.weight.detach().clone(), requires_grad=False)

    def optimizer_step(self, *args):
        super().optimizer_step(*args)
        self.teacher.data.lerp_(self.head.weight.data, 0.1)


def test_a_frozen_weight_is_kept_only_if_it_changes():
    def spoil_and_look(trainer):
        kept = trainer.callbacks[1]._examiner.history.snapshots[-1].weights.size
        module = trainer.lightning_module
        assert kept == 4 * sum(w.numel() for name, w in module.named_parameters() if "blocks.0" not in name)
        spoil(trainer)

    assert healed_and_plain("one_device", WithTeacher, Plant(spoil_and_look, (24,)), DATA[:30]) == [(24, 20)]


def test_weights_are_healed_before_a_validation_can_stop_the_run():
    class Validated(Learner):
        def val_dataloader(self):
            return torch.utils.data.DataLoader(DATA[:1], batch_size=None)

        def validation_step(self, batch):
            self.log("error", self.loss(batch))

    module = Validated(DATA[:30], schedule=lambda step: math.nan if step == 14 else 1)
    callbacks = [rollback := Rollback(every_n_steps=10), EarlyStopping("error"), ModelCheckpoint(monitor="error")]
    assert fit(module, callbacks, val_check_interval=5).global_step == 30
    assert history(rollback) == [(14, 10)]


def test_after_max_rollbacks_the_run_stops_with_its_history_and_good_weights(tmp_path):
    callbacks = [Plant(spoil, (23, 34, 45)), *safety_callbacks(Rollback(every_n_steps=10, max_rollbacks=2))]
    with pytest.raises(RunStopped, match=r"from step 23 to 20.*from step 34 to 30.*step 45.*max_rollbacks=2") as stop:
        fit(Learner(DATA), callbacks, default_root_dir=tmp_path)
    (tmp_path / "log.txt").write_text("".join(traceback.format_exception(stop.value)))
    assert [diagnose([place], print)[0].cause for place in (tmp_path, tmp_path / "log.txt")] == ["diverged"] * 2
    assert held_out_loss(torch.load(tmp_path / "checkpoints/last.ckpt")["state_dict"]) < 1


class Crash(Exception):
    pass


def crash(trainer):
    raise Crash


def resume_from_a_bad_stretch(layout, folder, **options):
    """The damage is done by the update just before a save, and the job dies before anybody has gone back."""

    def callbacks():
        return [Rollback(every_n_steps=10), ModelCheckpoint(folder, "{step}", every_n_train_steps=2, save_last=True)]

    def schedule(step):
        return 300 if step == 39 else 1

    with pytest.raises(Crash):
        fit(
            Learner(DATA, schedule=schedule),
            [Plant(spoil, (13,)), Plant(crash, (45,)), *callbacks()],
            layout,
            **options,
        )
    resumed = fit(
        Learner(DATA), [Plant(spoil, range(60)), *(again := callbacks())], layout, "last", max_steps=40, **options
    )
    # Lightning 2.4 gives its loggers the last number again, unless our strategy does the resuming.
    first = 37 if lightning.__version__.startswith("2.4.") and layout != "safe_dp" else 38
    assert history(again[0]) == [(13, 10), (first, first), (first + 1, first)]
    assert held_out_loss(monitored.weights(resumed)) < 1


def test_a_bad_stretch_is_not_saved_and_a_resume_keeps_the_history(tmp_path):
    resume_from_a_bad_stretch("one_device", tmp_path)


def preempted_in_a_bad_stretch():
    """With the other namespace's Trainer."""
    import pytorch_lightning as pl

    class Old(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.learner = Learner([])

        def training_step(self, batch, batch_idx):
            if batch_idx == 46:
                os.kill(os.getpid(), signal.SIGTERM)
            return self.learner.loss(batch)

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.01)
            schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 300 if step == 43 else 1)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    callbacks = [
        *safety_callbacks(Rollback(10)),
        pl.callbacks.ModelCheckpoint("saves", "{step}", every_n_train_steps=2),
    ]
    trainer = ranks.trainer(pl.Trainer, callbacks=callbacks, max_epochs=1, enable_checkpointing=True)
    with pytest.raises(SystemExit):
        trainer.fit(Old(), torch.utils.data.DataLoader(DATA, batch_size=None))
    saved = {path.name: torch.load(path)["state_dict"] for path in Path("saves").iterdir()}
    return {name: held_out_loss({key[8:]: value for key, value in state.items()}) for name, state in saved.items()}


def test_a_preemption_in_a_bad_stretch_saves_good_weights():
    (losses,) = ranks.run(1, preempted_in_a_bad_stretch)
    assert sorted(losses) == ["last.ckpt", "step=42.ckpt"]
    assert max(losses.values()) < 1


def last_good_checkpoint_outlives_the_doubt(layout, folder, **options):
    def drift(trainer):
        trainer.optimizers[0].param_groups[0] |= {"maximize": True, "lr": 1e-3}
        trainer.should_stop = bool(history(rollback))
        if trainer.global_step % 4 == 3 and not trainer.should_stop:  # the next save would wait for the last one too
            if isinstance(trainer.strategy, FSDP2SafeStrategy):
                trainer.strategy._checkpoints.saver.wait()
            trainer.strategy.barrier()
            steps[:] = sorted(int(path.stem[5:]) for path in folder.glob("step=*.ckpt"))

    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=4, save_last=True)
    steps, rollback = [], Rollback(every_n_steps=10)
    fit(Learner(batches(200, rows=256)), [Plant(drift, range(60, 200)), rollback, saver], layout, **options)
    assert len(steps) == 2
    assert steps[0] <= 64 < steps[1]
    assert len(list(folder.glob("step=*.ckpt"))) == 1
    resumed = fit(Learner(DATA), [ModelCheckpoint(folder, save_top_k=0)], layout, "last", max_epochs=0, **options)
    assert resumed.global_step > history(rollback)[0][0]
    assert held_out_loss(monitored.weights(resumed)) < 0.25


def test_doubtful_checkpoints_do_not_retire_the_last_good_one(tmp_path):
    last_good_checkpoint_outlives_the_doubt("one_device", tmp_path)


def on_shards(layout):
    warnings.simplefilter("ignore")
    accumulating = partial(dict, accumulate_grad_batches=2)
    one_rank = Plant(spoil, (13,), everywhere=False)
    assert healed_and_plain(layout, Learner, one_rank, DATA[:20], safety_callbacks, 4, accumulating) == [(6, 4)]
    assert [to for _, to in healed_and_plain(layout, Learner, Plant(scramble, (24,)), DATA[:44])] == [20]


@pytest.mark.parametrize("layout", ["safe_dp", pytest.param("ddp", marks=pytest.mark.slow)])
def test_all_ranks_go_back_together(layout):
    monitored.on_ranks(layout, on_shards)


def checkpoints_and_probes(layout, folder):
    harder_data_changes_nothing(layout)
    if layout == "safe_dp":
        monitored.LAYOUTS[layout] = (2, 2, partial(FSDP2SafeStrategy, async_checkpoint=True, cpu_offload=True))
    resume_from_a_bad_stretch(layout, folder / "sudden")
    last_good_checkpoint_outlives_the_doubt(layout, folder / "slow")


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ddp", "safe_dp"])
def test_checkpoints_and_probes_on_several_ranks(layout, tmp_path):
    monitored.on_ranks(layout, checkpoints_and_probes, tmp_path)


def language_model(layout):
    make = partial(monitored.Tuned, optimizer="adamw")
    return healed_and_plain(layout, make, Plant(scramble, (7,)), monitored.batches(3) * 9, safety_callbacks, every=4)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["fsdp", "model_parallel_dp", "safe_tp", "safe_cp"])
def test_a_language_model_goes_back_under_each_strategy(layout):
    assert [[to for _, to in rank] for rank in monitored.on_ranks(layout, language_model)] == [[4], [4]]


def spread_experts(layout):
    def make(data):
        module = monitored.Tuned(data, "adamw")
        module.model = experts.mixtral()
        return module

    monitored.LAYOUTS[layout] = (2, 2, partial(FSDP2SafeStrategy, **experts.EP, **experts.QUICK))
    return healed_and_plain(layout, make, Plant(spoil, (3,), False), monitored.batches(5), safety_callbacks, every=1)


@pytest.mark.slow
@experts.needs_interface
def test_spread_experts_go_back():
    assert monitored.on_ranks("safe_dp", spread_experts) == [[(3, 2)]] * 2


def qlora_in_fp16(layout, folder):
    from tests.support import qlora

    def make(data):
        module = monitored.Tuned(data, "adamw")
        module.model = qlora.adapted(qlora.by_us(folder, qlora.four_bit()))
        return module

    def options():
        scaler = torch.amp.GradScaler(ranks.DEVICE, init_scale=2.0**10)
        return {"plugins": [MixedPrecision("16-mixed", ranks.DEVICE, scaler)]}

    return healed_and_plain(layout, make, Plant(spoil, (5,)), monitored.batches(7), safety_callbacks, 2, options)


@pytest.mark.slow
def test_an_adapter_on_a_four_bit_base_goes_back(tmp_path):
    pytest.importorskip("bitsandbytes")
    from tests.support import qlora

    (_, to_step), *others = monitored.on_ranks("safe_dp", qlora_in_fp16, qlora.saved(tmp_path / "base"))[0]
    assert (to_step in (2, 4), others) == (True, [])


def test_an_average_of_the_weights_goes_back_too():
    averaging = pytest.importorskip("lightning.pytorch.callbacks.weight_averaging").WeightAveraging
    rollback = Rollback(every_n_steps=10)
    healed = fit(Learner(DATA[:20]), [Plant(spoil, (14,)), averaging(), rollback])
    plain = fit(Learner(without(DATA[:20], history(rollback))), [averaging()])
    torch.testing.assert_close(monitored.weights(healed), monitored.weights(plain))


def test_the_loss_scale_goes_back_too():
    def options():
        scaler = torch.amp.GradScaler(ranks.DEVICE, init_scale=2.0**10)
        return {"plugins": [MixedPrecision("16-mixed", ranks.DEVICE, scaler)]}

    plant = Plant(inflate, (14,))
    assert healed_and_plain("one_device", Learner, plant, DATA[:25], safety_callbacks, options=options) == [(16, 10)]


def test_quantized_moments_go_back():
    low_bit = pytest.importorskip("torchao.optim")
    from lightning_safety.callbacks._healing.snapshot import OptimizerStates, state_tensors

    weight = torch.nn.Parameter(torch.randn(64, 64))
    trainer = monitored.trainer("one_device", [])
    trainer.optimizers = [low_bit.AdamW8bit([weight])]
    trainer.optimizers[0].state[weight]["exp_avg"] = moment = trainer.optimizers[0]._new_buffer(weight, True)
    moment.copy_(weight.detach())
    before, states = [part.clone() for part in state_tensors(trainer)], OptimizerStates()
    states.take(trainer)
    moment.copy_(torch.randn(64, 64))
    states.restore(trainer)
    torch.testing.assert_close([moment.codes, moment.scale], before, rtol=0, atol=0)


def test_the_state_of_version_1_is_still_resumed_from(tmp_path):
    stored = {
        "version": 1,
        "rollbacks": [{"step": 6, "to_step": 4, "reason": "the weights were no longer finite"}],
        "loss": {"losses": [2.6, 2.28], "changes": [0.32], "best": [2.44, math.inf], "first": 2.44, "count": 2},
    }
    fit(Learner(DATA[:7]), []).save_checkpoint(path := tmp_path / "stored.ckpt")
    torch.save(torch.load(path) | {"callbacks": {"Rollback": stored}}, path)
    fit(Learner(DATA[:7]), [Plant(spoil, (2,)), rollback := Rollback()], ckpt_path=path, max_epochs=2)
    assert (history(rollback), rollback.state_dict()["loss"]["count"]) == ([(6, 4), (9, 7)], 2 + 4)
    with pytest.raises(ValueError, match=r"version 2 .* Upgrade"):
        rollback.load_state_dict(stored | {"version": 2})


def test_it_leaves_nothing_behind_and_is_no_default():
    rollback = Rollback()
    trainer = fit(Learner(DATA[:2]), safety_callbacks(rollback))
    assert trainer.callbacks[-1] is rollback
    assert not any(isinstance(callback, Rollback) for callback in safety_callbacks())
    assert not {"training_step", "backward"} & vars(trainer.strategy).keys()
    assert "save_checkpoint" not in vars(trainer)
    del rollback.log, rollback.log_dict  # Lightning's, which hold the module
    assert pickle.loads(pickle.dumps(rollback)).state_dict() == rollback.state_dict()


@pytest.mark.parametrize(
    ("name", "value"), [("every_n_steps", 0), ("every_n_steps", None), ("max_rollbacks", -1), ("max_rollbacks", True)]
)
def test_a_wrong_argument_fails_in_the_constructor(name, value):
    with pytest.raises(ValueError, match=f"{name} must be .* not {value!r}"):
        Rollback(**{name: value})
