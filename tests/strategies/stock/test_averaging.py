"""Lightning's weight averaging on shards, against the same callback in one plain process."""

import warnings
from functools import partial

import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn
from transformers import AutoModelForCausalLM

import lightning_safety
from lightning_safety.checkpoint.hf.export import export
from tests.strategies.stock import runs
from tests.support import models, parity, ranks
from tests.support.layouts import CP, OFFLOAD, RECOMPUTE, SP, TP

needs_weight_averaging = pytest.mark.skipif(
    not hasattr(callbacks, "EMAWeightAveraging"), reason="this Lightning has no EMAWeightAveraging"
)
SWA = partial(StochasticWeightAveraging, swa_lrs=0.05, swa_epoch_start=1, annealing_epochs=3)


def ema(**settings):
    return callbacks.EMAWeightAveraging(decay=0.6, **settings)


def by_epoch():
    class ByEpoch(callbacks.WeightAveraging):
        def setup(self, trainer, module, stage):
            super().setup(trainer, module, stage)
            self._average_model.requires_grad_(False)

        def should_update(self, step_idx=None, epoch_idx=None):
            return epoch_idx is not None

    return ByEpoch(device="cpu", use_buffers=False)


class Awkward(runs.Module):
    """With tied and frozen weights, a single number, a buffer that changes, and a schedule."""

    def __init__(self):
        super().__init__(tie_word_embeddings=True)
        self.model.model.layers[0].mlp.requires_grad_(False)
        self.scale = nn.Parameter(torch.tensor(1.0))
        self.register_buffer("steps", torch.zeros(2))

    def training_step(self, batch):
        self.steps += 1
        logits = self.scale * self.model(batch["input_ids"], batch["attention_mask"]).logits
        return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]


def fit(options, *given, kind=Awkward, ckpt_path=None, **settings):
    module, trainer = kind(), runs.trainer(options, *given, **{"max_epochs": 3} | settings)
    trainer.fit(module, runs.batches(options, 2), runs.batches(count=1), ckpt_path=ckpt_path)
    return module


def assert_same_run(ours, plain):
    runs.assert_same(ours, plain, Awkward())
    assert ours.validated == pytest.approx(plain.validated[-len(ours.validated) :], rel=1e-5)
    torch.testing.assert_close(ours.steps.cpu(), plain.steps)


def averages_as_one_process(make, *layouts):
    plain = fit(None, make())
    for options in layouts:
        assert_same_run(fit(options, averaging := make()), plain)
        shards = torch.distributed.get_world_size() // options.get("replicate_size", 1)
        matrices = [weight for weight in averaging._average_model.parameters() if weight.ndim == 2]
        assert all(weight.to_local().numel() * shards == weight.numel() for weight in matrices)


def resumes(make, first, second, **when):
    folder = runs.shared_folder(f"{type(make()).__name__} {first} {when}")
    saver = ModelCheckpoint(folder, "{step}", save_top_k=-1, **when)
    plain = fit(None, make())
    assert_same_run(fit(first, make(), saver, enable_checkpointing=True), plain)
    assert_same_run(fit(second, make(), ckpt_path=folder / f"step={when.get('every_n_train_steps', 4)}.ckpt"), plain)
    return folder, plain


def exports_the_average(checkpoint, plain):
    export(checkpoint, out := checkpoint.with_name(f"exported by {torch.distributed.get_rank()}"))
    runs.assert_same(AutoModelForCausalLM.from_pretrained(out), plain.model, Awkward().model)


def weight_averaging():
    folder, plain = resumes(ema, TP, {})
    exports_the_average(folder / "step=6.ckpt", plain)


@needs_weight_averaging
def test_weight_averaging_validates_resumes_and_exports_as_in_one_process():
    ranks.run(2, weight_averaging)


class Normed(runs.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(models.VOCABULARY)

    def training_step(self, batch):
        output = self.model(**batch, use_cache=False)
        return output.loss + self.norm(output.logits.flatten(0, 1)).abs().mean()


def updates_batch_norm(options):
    ours, plain = Normed(), Normed()
    for module, layout in [(ours, options), (plain, None)]:
        runs.trainer(layout, SWA(), max_epochs=2).fit(module, runs.batches(count=2))  # a rank's statistics are its own
    runs.assert_same(ours, plain, Normed())
    assert ours.norm.num_batches_tracked == 2
    torch.testing.assert_close(dict(ours.norm.named_buffers()), dict(plain.norm.named_buffers()), check_device=False)


def stochastic_weight_averaging():
    resumes(SWA, {}, TP)
    updates_batch_norm({})


@pytest.mark.slow
def test_stochastic_weight_averaging_resumes_and_updates_batch_norm_as_in_one_process():
    ranks.run(2, stochastic_weight_averaging)


def streamed(source):
    class Streamed(runs.Module):
        def __init__(self):
            super().__init__()
            self.model, self.calls = None, 0

        def configure_model(self):
            self.model, self.calls = lightning_safety.from_pretrained(source), self.calls + 1

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*WeightAveraging")
        ours = fit({}, ema(), kind=Streamed)
    assert ours.calls == 1
    runs.assert_same(ours.model, fit(None, ema(), kind=runs.Module).model)


def from_a_single_file():
    path = runs.shared_folder("single") / f"{torch.distributed.get_rank()}.ckpt"
    stock = runs.trainer(None, ema(), max_epochs=2)
    stock.fit(Awkward(), runs.batches(count=2))
    stock.save_checkpoint(path)
    torch.distributed.barrier()
    ours = fit(TP, ema(), ckpt_path=path.with_name("0.ckpt"))
    assert_same_run(ours, fit(None, ema(), ckpt_path=path))


def averages_the_master_weights():
    seen = []
    record = callbacks.LambdaCallback(on_train_batch_end=lambda _, m, *__: seen.append(parity.whole_weights(m)))
    module = fit({}, ema(), record, precision="bf16-mixed", max_epochs=1)
    expected = {name: 0.6 * first + 0.4 * seen[1][name] for name, first in seen[0].items()}
    torch.testing.assert_close(parity.whole_weights(module), expected, rtol=1e-6, atol=1e-8)


def more_weight_averaging(source):
    averages_as_one_process(by_epoch, {}, SP | RECOMPUTE)
    averages_as_one_process(ema, CP, OFFLOAD, {"reshard_after_forward": False}, {"replicate_size": 2})
    averages_as_one_process(callbacks.WeightAveraging, TP)
    averages_as_one_process(partial(callbacks.WeightAveraging, multi_avg_fn=get_ema_multi_avg_fn(0.6)), TP)
    resumes(ema, TP | {"async_checkpoint": True}, CP, every_n_train_steps=3)
    streamed(source)
    from_a_single_file()
    defaults = lightning_safety.safety_callbacks()
    assert_same_run(fit(TP, ema(), *defaults, default_root_dir=runs.shared_folder("watched")), fit(None, ema()))
    averages_the_master_weights()


@pytest.mark.slow
@needs_weight_averaging
def test_weight_averaging_in_other_layouts_and_beside_other_features(tmp_path):
    models.model().save_pretrained(tmp_path)
    ranks.run(2, more_weight_averaging, tmp_path)


def more_stochastic_weight_averaging():
    averages_as_one_process(partial(SWA, device=None), CP, OFFLOAD)
    resumes(SWA, TP, TP, every_n_train_steps=3)
    updates_batch_norm(SP | RECOMPUTE)
    module = fit({}, SWA())
    module.trainer.save_checkpoint(path := runs.shared_folder("after") / "end.ckpt")
    exports_the_average(path, fit(None, SWA()))


@pytest.mark.slow
def test_stochastic_weight_averaging_in_other_layouts():
    ranks.run(2, more_stochastic_weight_averaging)


@pytest.mark.slow
def test_averaging_on_two_dimensions_of_the_mesh():
    ranks.run(4, averages_as_one_process, SWA, TP | {"replicate_size": 2}, SP | CP)
