import copy
import itertools
import math
import warnings
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch.optim.optimizer import register_optimizer_step_post_hook

from lightning_safety import GradientHealthMonitor
from lightning_safety.compat.torch.sharding.dtensor import local
from tests.support import monitored, ranks
from tests.support.monitored import OPTIMIZERS, Regression, Tuned

BATCHES = monitored.batches(3)


def fit(module, monitor=None, layout="one_device", ckpt_path=None, **options):
    trainer = monitored.trainer(layout, [monitor or GradientHealthMonitor(), *options.pop("also", [])], **options)
    trainer.fit(module, ckpt_path=ckpt_path)
    return trainer


def at_steps(factors):
    return lambda module, batch_idx: factors.get(batch_idx)


class Poisoned(Tuned):
    """The last rank's loss is NaN in step 1."""

    def training_step(self, batch, batch_idx):
        is_hit = batch_idx == 1 and self.global_rank == self.trainer.world_size - 1
        return super().training_step(batch, batch_idx) * (math.nan if is_hit else 1)


def state_after(trainer):
    moments = trainer.optimizers[0].state_dict()["state"].values()
    return {
        "weights": monitored.weights(trainer),
        "moments": [{name: local(value).cpu().clone() for name, value in state.items()} for state in moments],
        "rate": trainer.optimizers[0].param_groups[0]["lr"],
    }


def with_and_without_the_bad_batch(layout, optimizers):
    pairs = {}
    for optimizer in optimizers:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            poisoned = fit(Poisoned(BATCHES, optimizer, scheduled=True), layout=layout)
        assert poisoned.logger.series("grad/skipped_steps") == [0, 1, 1]
        clean = monitored.trainer(layout, [])
        clean.fit(Tuned([BATCHES[0], BATCHES[2]], optimizer, scheduled=True))
        pairs[optimizer] = state_after(poisoned), state_after(clean), [str(w.message) for w in caught]
    return pairs


@pytest.mark.parametrize(
    ("layout", "optimizers"),
    [
        ("ddp", list(OPTIMIZERS)),
        ("safe_dp", list(OPTIMIZERS)),
        ("fsdp", ["adamw"]),
        ("model_parallel_dp", ["fused_adamw"]),
        ("safe_tp", ["adamw"]),
        ("safe_cp", ["sgd"]),
    ],
)
def test_nan_on_one_rank_leaves_the_run_as_if_that_batch_had_never_been(layout, optimizers):
    for rank, pairs in enumerate(monitored.on_ranks(layout, with_and_without_the_bad_batch, optimizers)):
        for poisoned, clean, said in pairs.values():
            torch.testing.assert_close(poisoned, clean, rtol=0, atol=1e-6 if ranks.ON_GPU else 0)
            skips = [text for text in said if text.startswith("Step 1 was skipped on all ranks")]
            assert len(skips) == (rank == 0)
            assert all("The loss was not finite on rank 1. That was batch 1 of epoch 0" in text for text in skips)


class SpoiltAfterAveraging(Tuned):
    def on_after_backward(self):
        if self.global_step == 1 and self.global_rank == 1:
            self.model.model.layers[1].mlp.up_proj.weight.grad[0, 0] = math.inf


def spoil_one_block(layout):
    return monitored.weights(fit(SpoiltAfterAveraging(BATCHES), layout=layout))


def test_a_fault_that_only_one_rank_can_see_is_skipped_on_all_and_its_block_named():
    first, second = ranks.launch(2, spoil_one_block, "ddp")
    torch.testing.assert_close(first.value, second.value, rtol=0, atol=0)
    assert "Step 1 was skipped on all ranks: its gradient is not finite in model.model.layers.1. The" in first.output


class Decaying(torch.optim.Optimizer):
    """Counts its steps and decays the weights whether or not there is a gradient."""

    def __init__(self, parameters):
        super().__init__(parameters, {"steps": 0})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure()
        self.param_groups[0]["steps"] += 1
        for parameter in self.param_groups[0]["params"]:
            parameter.mul_(0.9)
        return loss


class WithBatchNorm(Regression):
    def __init__(self, keep):
        super().__init__(4)
        self.net.insert(1, torch.nn.BatchNorm1d(8))
        self.data[2][0][0, 0] = math.nan
        self.data = [self.data[index] for index in keep]

    def configure_optimizers(self):
        return Decaying(self.parameters())


def test_a_skip_leaves_no_trace_in_batch_norm_or_in_an_optimizer_of_ones_own():
    with pytest.warns(UserWarning, match="Step 2 was skipped"):
        poisoned = fit(WithBatchNorm([0, 1, 2, 3]))
    clean = fit(WithBatchNorm([0, 1, 3]))
    torch.testing.assert_close(poisoned.lightning_module.state_dict(), clean.lightning_module.state_dict())
    assert poisoned.optimizers[0].param_groups[0]["steps"] == 3


def test_with_accumulation_the_whole_window_is_skipped():
    poisoned, clean = Regression(6, at_steps({2: math.nan})), Regression(6)
    del clean.data[2:4]
    with pytest.warns(UserWarning, match="Step 1 was skipped"):
        fit(poisoned, accumulate_grad_batches=2)
    fit(clean, accumulate_grad_batches=2)
    torch.testing.assert_close(poisoned.state_dict(), clean.state_dict(), rtol=0, atol=0)


class TwoOptimizers(Regression):
    """The first layer's gradient is NaN in every step, and the last layer's never."""

    def __init__(self):
        super().__init__(3)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.net[0].weight.grad.mul_(math.nan)
        for optimizer in self.optimizers():
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(self.net[index].parameters(), 0.1) for index in (0, 2)]


def step_two_optimizers(layout):
    before = copy.deepcopy(TwoOptimizers().state_dict())
    after = monitored.weights(fit(TwoOptimizers(), layout=layout))
    return {name for name in before if not torch.equal(before[name], after[name])}


@pytest.mark.parametrize("layout", ["ddp", "safe_dp"])
def test_under_manual_optimization_only_the_optimizer_with_the_bad_gradient_is_skipped(layout):
    assert monitored.on_ranks(layout, step_two_optimizers) == [{"net.2.weight", "net.2.bias"}] * 2


def diverge(layout, folder):
    saver = ModelCheckpoint(folder, save_last=True, every_n_train_steps=1)
    module = Regression(40, lambda module, step: math.nan if step >= 3 and module.global_rank == 1 else 1)
    fit(module, layout=layout, also=[saver], enable_checkpointing=True)


def test_many_skips_in_a_row_stop_all_ranks_and_leave_a_good_checkpoint(tmp_path):
    for outcome in ranks.launch(2, diverge, "ddp", tmp_path):
        assert outcome.exitcode == 1
        assert outcome.error.startswith("RunStopped: Stopped at step 12: 10 steps in a row had a non-finite gradient")
        assert "The loss was not finite on rank 1." in outcome.error
    good = fit(Regression(40), max_steps=3).lightning_module.state_dict()
    torch.testing.assert_close(torch.load(tmp_path / "last.ckpt", map_location="cpu")["state_dict"], good)


@pytest.mark.filterwarnings("ignore:Step . was skipped")
def test_skips_that_are_not_in_a_row_never_stop_a_run():
    module = Regression(9, at_steps(dict.fromkeys([1, 3, 5, 7], math.nan)))
    assert fit(module, GradientHealthMonitor(max_consecutive_skips=2)).logger.series("grad/skipped_steps")[-1] == 4


def test_the_norm_is_the_one_before_clipping():
    clipped, free = fit(Regression(1), gradient_clip_val=0.01), fit(Regression(1))
    assert clipped.logger.series("grad/norm") == free.logger.series("grad/norm")
    assert free.logger.series("grad/norm")[0] > 1


class ClipsByHand(Regression):
    """The gradient of its last step goes bad after the clipping."""

    def __init__(self, algorithm):
        super().__init__(3)
        self.automatic_optimization, self.algorithm, self.norms = False, algorithm, []

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.norms.append(torch.cat([local(p.grad).flatten() for p in self.parameters()]).norm().item())
        self.clip_gradients(self.optimizers(), 0.01, self.algorithm)
        if batch_idx == 2:
            self.net[0].weight.grad.mul_(math.nan)
        self.optimizers().step()


def clip_by_hand(strategy):
    for algorithm in ("norm", "value"):
        options = {"logger": (log := monitored.Memo()), "log_every_n_steps": 1, "max_epochs": 1}
        trainer = ranks.trainer(strategy=strategy, callbacks=[GradientHealthMonitor()], **options)
        trainer.fit(module := ClipsByHand(algorithm))
        assert log.series("grad/norm") == pytest.approx(module.norms[:2]), algorithm
        assert log.series("grad/skipped_steps") == [0, 0, 1], algorithm


@pytest.mark.parametrize("strategy", ["auto", "fsdp2_safe"])
def test_under_manual_optimization_too_the_norm_is_the_one_before_clipping(strategy):
    ranks.run(1, clip_by_hand, strategy)


@pytest.mark.parametrize("skip", [False, True])
def test_a_spike_is_reported_and_skipped_on_request(skip):
    spiked, clean = Regression(24, at_steps({20: 50})), Regression(24)
    with pytest.warns(UserWarning, match=r"Step 20 is a spike: .* largest in net\.2"):
        log = fit(spiked, GradientHealthMonitor(skip_spikes=skip)).logger
    assert log.series("grad/spikes") == [0] * 20 + [1] * 4
    assert log.series("grad/skipped_steps")[-1] == skip
    del clean.data[20]
    fit(clean)
    assert torch.equal(spiked.net[2].bias, clean.net[2].bias) == skip


@pytest.mark.filterwarnings("ignore:Step .* (was skipped|is a spike)")
def test_counts_and_history_survive_a_resume(tmp_path):
    fit(Regression(20, at_steps({4: math.nan}))).save_checkpoint(tmp_path / "saved.ckpt")
    log = fit(Regression(20, at_steps({0: 50})), ckpt_path=tmp_path / "saved.ckpt", max_epochs=2).logger
    assert (log.steps[20]["grad/skipped_steps"], log.steps[20]["grad/spikes"]) == (1, 1)


def test_the_first_version_of_the_state_loads():
    monitor, norms = GradientHealthMonitor(), {"0": {"history": [-9.0] * 20, "in_a_row": [1.0]}}
    monitor.load_state_dict({"version": 1, "skipped_steps": 2, "spikes": 3, "norms": norms})
    assert monitor.state_dict() == {"version": 1, "skipped_steps": 2, "spikes": 3, "norms": norms}


class BadRate(Regression):
    """The learning rate is NaN in the fifth step."""

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 4:
            self.trainer.optimizers[0].param_groups[0]["lr"] = math.nan


def spoil_the_weights(layout, folder):
    """The run finds out in a save, from the next gradient, and at its end."""
    for steps, interval in [(9, 1), (9, 4), (5, 4)]:
        saver = ModelCheckpoint(folder / f"{steps}-{interval}", "{step}", save_last=True, every_n_train_steps=interval)
        saver.save_on_exception = True
        also = [saver, OnExceptionCheckpoint(saver.dirpath)]
        said = r"weights are non-finite on .* first in net\.0\.weight\. .* The learning rate is nan"
        with pytest.raises(RuntimeError, match=said):
            fit(module := BadRate(steps), layout=layout, also=also, enable_checkpointing=True)
        assert module.global_step == (6 if (steps, interval) == (9, 4) else 5)
        assert sorted(path.name for path in Path(saver.dirpath).glob("*.ckpt")) == ["last.ckpt", "step=4.ckpt"]
        assert Path(saver.best_model_path).name == "step=4.ckpt"
        resumed = fit(Regression(9), layout=layout, ckpt_path=saver.last_model_path, max_steps=4)
        assert all(weight.isfinite().all() for weight in monitored.weights(resumed).values())


@pytest.mark.parametrize("layout", ["one_device", "ddp", "safe_dp"])
def test_weights_that_the_step_spoils_stop_the_run_and_displace_no_checkpoint(layout, tmp_path):
    monitored.on_ranks(layout, spoil_the_weights, tmp_path)


class WithSpare(Regression):
    def __init__(self, steps, value, before_step=None):
        super().__init__(steps, before_step)
        self.spare = torch.nn.Parameter(torch.tensor([0, value]))


def spoil_the_spare(module, step):
    if step == 1:
        module.spare.detach().fill_(math.inf)


def test_a_bad_weight_that_no_gradient_shows_is_found_too():
    with pytest.raises(RuntimeError, match="global step 100: the weights are non-finite on rank 0, first in spare"):
        fit(WithSpare(150, 1.0, spoil_the_spare), log_every_n_steps=50)


def test_an_infinity_that_a_weight_begins_with_is_left_alone(tmp_path):
    fit(WithSpare(2, -math.inf), also=[ModelCheckpoint(tmp_path)], enable_checkpointing=True)
    assert len(list(tmp_path.glob("*.ckpt"))) == 1


def test_an_error_of_the_modules_own_does_not_get_bad_weights_saved(tmp_path):
    def complain(module, step):
        assert module.net[0].weight.isfinite().all(), "planted"

    with pytest.raises(AssertionError, match="planted"):
        fit(BadRate(9, complain), also=[OnExceptionCheckpoint(tmp_path)], enable_checkpointing=True)
    assert not list(tmp_path.glob("*.ckpt"))


class Searching(Regression):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), max_iter=5, line_search_fn="strong_wolfe")


def test_the_trials_of_a_line_search_are_not_judged_as_steps():
    def with_one_wild_trial():
        calls = itertools.count()
        return Searching(4, lambda module, step: 1e6 if next(calls) == 10 else 1)

    watched, bare = with_one_wild_trial(), with_one_wild_trial()
    fit(watched, GradientHealthMonitor(skip_spikes=True))
    monitored.trainer("one_device", []).fit(bare)
    torch.testing.assert_close(watched.state_dict(), bare.state_dict(), rtol=0, atol=0)


class StepsOneDirectly(TwoOptimizers):
    def optimizers(self):
        return [super().optimizers()[0], super().optimizers(use_pl_optimizer=False)[1]]


@pytest.mark.filterwarnings("ignore:Step . was skipped")
def test_a_skip_does_not_pass_to_an_optimizer_that_steps_without_lightning():
    module = StepsOneDirectly()
    before = module.net[2].bias.clone()
    assert not torch.equal(fit(module).lightning_module.net[2].bias.cpu(), before)


class Fused(Regression):
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-6, fused=True)


def test_a_fused_optimizer_is_launched_before_the_norm_is_read_and_skips_by_itself():
    poisoned, clean, launches = Fused(3, at_steps({0: math.nan})), Fused(3), []
    del clean.data[0]
    with register_optimizer_step_post_hook(lambda *_: launches.append(1)), pytest.warns(match="Step 0 was skipped"):
        (optimizer,) = fit(poisoned, gradient_clip_val=1).optimizers
    assert len(launches) == 3
    (expected,) = fit(clean, gradient_clip_val=1).optimizers
    torch.testing.assert_close(optimizer.state_dict()["state"], expected.state_dict()["state"], rtol=0, atol=0)
    torch.testing.assert_close(poisoned.state_dict(), clean.state_dict(), rtol=0, atol=0)


def train_in_fp16(layout, kind, before_step=None):
    device = "cuda" if ranks.ON_GPU else "cpu"
    plugin = MixedPrecision("16-mixed", device, torch.amp.GradScaler(device, init_scale=2.0**30))
    return fit(kind(24, before_step), layout=layout, plugins=[plugin]).logger.steps


@pytest.mark.parametrize(("layout", "kind"), [("one_device", Regression), ("one_device", Fused), ("safe_dp", Fused)])
def test_the_scalers_first_skips_are_visible_and_do_not_stop_the_run(layout, kind):
    log = monitored.on_ranks(layout, train_in_fp16, kind)[0]
    skipped = int(log[23]["grad/skipped_steps"])
    assert 10 < skipped < 23
    assert log[23]["grad/loss_scale"] == 2.0 ** (30 - skipped)
    step = min(step for step, metrics in log.items() if "grad/norm" in metrics)
    plain = Regression(24)
    plain.training_step(plain.data[step], step).backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in plain.parameters()])
    assert log[step]["grad/norm"] == pytest.approx(norm.item(), rel=1e-2)


@pytest.mark.filterwarnings("ignore:Step . was skipped")
def test_a_nan_loss_stops_an_fp16_run_too():
    with pytest.raises(RuntimeError, match="Stopped at step 9: 10 steps in a row"):
        train_in_fp16("one_device", Regression, lambda module, step: math.nan)
