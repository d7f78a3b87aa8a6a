"""The other callbacks, profilers and loggers that Lightning ships, against a stock Trainer in one plain process."""

import json
import re
from datetime import timedelta
from functools import partial
from itertools import chain
from pathlib import Path

import lightning
import pytest
import torch
from lightning.fabric.utilities.spike import TrainingSpikeException
from lightning.pytorch import callbacks, loggers, profilers
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from packaging.version import Version
from torch.utils.data import DataLoader

from lightning_safety.strategies.stock import exception_saves
from tests.strategies.stock import runs
from tests.support import lines, models, parity, ranks
from tests.support.layouts import RECOMPUTE, TP

SHIPPED = [*callbacks.__all__, *profilers.__all__, *loggers.__all__, *(name for name in vars(Tuner) if name[0] != "_")]
LIGHTNING = Version(lightning.__version__)

pytestmark = pytest.mark.slow


def test_the_manual_has_a_row_for_everything_that_lightning_ships():
    rows = re.findall(r"^\| (.*?) \|", (ranks.ROOT / "docs" / "lightning.md").read_text(), re.MULTILINE)
    assert set(SHIPPED) <= set(re.findall(r"`(?:Tuner\.)?(\w+)`", " ".join(rows)))


def side_by_side(options, make, kind=runs.Module, data=runs.batches, **settings):
    """Train with the callbacks of ``make()`` here and in one process, compare, and return both modules."""
    ours, plain = kind(), kind()
    for module, layout in [(ours, options), (plain, None)]:
        root = runs.shared_folder("ours") if layout is not None else Path("plain").absolute()
        trainer = runs.trainer(layout, *make(), **{"max_epochs": 2, "default_root_dir": root} | settings)
        trainer.fit(module, data(layout), runs.batches(count=1))
    runs.assert_same(ours, plain, kind())
    assert ours.global_step == plain.global_step
    return ours, plain


class Recording(loggers.logger.DummyLogger):
    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append(metrics)


class Summary(callbacks.ModelSummary):
    def summarize(self, table, *totals, **_):
        self.found = dict(table), totals


class WithExample(runs.Module):
    def __init__(self):
        super().__init__()
        self.example_input_array = torch.ones(1, 6, dtype=torch.long)

    def forward(self, tokens):
        return self.model(tokens).logits


def summary_counts_whole_weights(options):
    with lines.warned_of("The hook on") as warnings:
        modules = side_by_side(options, lambda: [Summary(max_depth=-1)], WithExample, enable_model_summary=True)
    assert not warnings
    if lines.rank() == 0:
        (ours, our_totals), (plain, totals) = (module.trainer.callbacks[0].found for module in modules)
        assert (ours["Name"], ours["Params"], our_totals[:3]) == (plain["Name"], plain["Params"], totals[:3])
        assert ours["Out sizes"][0] == plain["Out sizes"][0]


def throughput_counts_each_batch_once(options):
    module, logger = runs.Module(), Recording()
    module.flops_per_batch = 1000
    monitor = callbacks.ThroughputMonitor(lambda batch: len(batch["labels"]), window_size=3)
    runs.trainer(options, monitor, logger=logger, log_every_n_steps=1).fit(module, runs.batches(options))
    if lines.rank() == 0:
        first, _, last = (row for row in logger.rows if "train/time" in row)
        seconds = last["train/time"] - first["train/time"]
        assert last["train/samples_per_sec"] == pytest.approx(2 * 4 / seconds)
        assert last["train/device/samples_per_sec"] == pytest.approx(4 / seconds)
        assert last["train/flops_per_sec"] == pytest.approx(2 * 1000 * parity.data_ranks(options)[1] / seconds)


class Thawing(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.model.model)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.model.model, optimizer, initial_denom_lr=2)


def thaws_weights_that_came_in_bf16():
    module = runs.Module().bfloat16()
    runs.trainer({}, Thawing(), max_epochs=2, precision="bf16-mixed").fit(module, runs.batches({}, 1))
    before, after = parity.whole_weights(runs.Module().bfloat16()), parity.whole_weights(module)
    assert all(weight.dtype == torch.float32 and (weight != before[name]).any() for name, weight in after.items())


def refusals():
    uploading = Recording()
    uploading._log_model = "all"  # as WandbLogger, MLFlowLogger and LitLogger keep it
    for module, settings, words in [
        (lines.Line(), {"callbacks": [callbacks.ModelPruning("l1_unstructured")]}, "ModelPruning needs whole weights"),
        (lines.Line(), {"logger": uploading, "enable_checkpointing": True}, "Recording's log_model uploads"),
    ]:
        with pytest.raises(ValueError, match=words):
            lines.trainer(**settings).fit(module, lines.own_rows())
    with pytest.raises(MisconfigurationException, match="Batch size finder is not supported"):
        lines.trainer(callbacks=[callbacks.BatchSizeFinder()]).fit(lines.Line(), lines.own_rows())
    with pytest.raises(ValueError, match="Tuning the batch size is currently not supported"):
        Tuner(lines.trainer()).scale_batch_size(lines.Line())


def adapted_or_refused():
    throughput_counts_each_batch_once(TP)
    summary_counts_whole_weights(TP)
    thaws_weights_that_came_in_bf16()
    refusals()


def test_callbacks_are_adapted_or_refused():
    ranks.run(2, adapted_or_refused)


def failing(ranks_that_fail):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        if self.global_step == 1 and lines.rank() in ranks_that_fail:
            raise KeyError("the user's own")
        return loss

    return lines.module(training_step=training_step)


def savers(folder):
    if "save_on_exception" not in vars(callbacks.ModelCheckpoint()):
        return [callbacks.OnExceptionCheckpoint(folder)]
    return [callbacks.OnExceptionCheckpoint(folder), callbacks.ModelCheckpoint(folder, save_on_exception=True)]


def fails(folder):
    def fit(module, *given):
        lines.trainer(callbacks=[*savers(folder), *given], enable_checkpointing=True).fit(module, lines.own_rows())

    with pytest.raises(ValueError, match="ModelPruning"):
        fit(lines.Line(), callbacks.ModelPruning("l1_unstructured"))
    assert not folder.exists()
    with pytest.raises(KeyError):
        fit(failing([0, 1]))
    assert (folder / "on_exception.ckpt").is_dir()
    fit(resumed := lines.Line())
    lines.trainer().fit(unbroken := lines.Line(), lines.own_rows())
    runs.assert_same(resumed, unbroken, lines.Line())
    assert resumed.trainer.ckpt_path
    torch.distributed.barrier()
    assert not (folder / "on_exception.ckpt").exists()

    exception_saves.PATIENCE, folder = timedelta(seconds=2), folder / "alone"
    fit(failing([1]))


def test_an_exception_is_saved_for_if_all_ranks_have_it_and_otherwise_hangs_nothing(tmp_path):
    first, second = ranks.launch(2, fails, tmp_path / "saves")
    assert "the user's own" in second.error, second.output
    assert "No checkpoint is saved for this exception" in second.output
    assert first.exitcode
    assert not list((tmp_path / "saves").glob("alone/*.ckpt"))


class Logging(runs.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.lr = self.model.model, 0.1

    def validation_step(self, batch):
        self.log("loss", self.step(self.model, batch), batch_size=4, sync_dist=True)

    def predict_step(self, tokens):
        return self.model(tokens).logits.argmax(-1)


def steering(options):
    unpadded = partial(runs.batches, count=6, kind="full")  # of which a stock Trainer's mean of means is the true mean
    side_by_side(options, lambda: [callbacks.GradientAccumulationScheduler({0: 2, 1: 3})], data=unpadded)
    side_by_side(options, lambda: [Thawing()])
    side_by_side(options, lambda: [callbacks.BackboneFinetuning(1)], Logging, max_epochs=3)
    stopper = partial(callbacks.EarlyStopping, "loss", min_delta=9, patience=1)
    assert side_by_side(options, lambda: [stopper()], Logging, max_epochs=5)[0].global_step == 6
    assert side_by_side(options, lambda: [callbacks.Timer(timedelta(0), "epoch")], min_steps=1)[0].global_step < 6


def watching(options):
    def watchers():
        counter = callbacks.LambdaCallback(on_train_batch_end=lambda _, module, *__: module.validated.append(0))
        return [callbacks.LearningRateMonitor("step"), callbacks.DeviceStatsMonitor(cpu_stats=True), counter]

    logger = Recording()
    ours, plain = side_by_side(options, watchers, logger=logger, log_every_n_steps=1)
    assert ours.validated == pytest.approx(plain.validated, rel=1e-5)
    assert ours.trainer.callbacks[0].lrs == plain.trainer.callbacks[0].lrs == {"lr-SGD": [0.1] * 6}
    assert lines.rank() or any("DeviceStatsMonitor" in key for key in logger.rows[0] | logger.rows[1])
    shown = {"enable_progress_bar": True, "enable_model_summary": True}
    side_by_side(options, lambda: [callbacks.TQDMProgressBar()], Logging, **shown)
    # Before 2.5.3, Lightning's own rich bar fails with today's rich.
    bar = callbacks.RichProgressBar if Version("2.5.3") <= LIGHTNING else callbacks.TQDMProgressBar
    side_by_side(options, lambda: [bar(), callbacks.RichModelSummary()], Logging, **shown)


def detects_spikes(options):
    class Spiking(runs.Module):
        def training_step(self, batch):
            return super().training_step(batch) * (100 if self.global_step == 4 else 1)

    folder = runs.shared_folder(f"spikes {options}")
    for ckpt_path in (None, "last"):
        given = callbacks.SpikeDetection(), callbacks.ModelCheckpoint(folder, save_last=True)
        trainer = runs.trainer(options, *given, max_epochs=2, enable_checkpointing=True, default_root_dir=folder)
        with pytest.raises(TrainingSpikeException, match="batch 1"):
            trainer.fit(Spiking(), runs.batches(options), ckpt_path=ckpt_path)
    assert trainer.ckpt_path
    assert lines.rank() or json.loads((folder / "skip_batches.json").read_text()) == [0, 1]


def writes_predictions(options):
    class Writer(callbacks.BasePredictionWriter):
        def write_on_epoch_end(self, trainer, module, predictions, indices):
            self.found = dict(zip(chain(*indices[0]), torch.cat(predictions).tolist(), strict=True))

    rows, ours, plain = [row["input_ids"] for row in models.rows(5)], Writer("epoch"), Writer("epoch")
    runs.trainer(options, ours, use_distributed_sampler=True).predict(Logging(), DataLoader(rows, 2))
    runs.trainer(None, plain).predict(Logging(), DataLoader(rows, 2))
    index, size = parity.data_ranks(options)
    assert ours.found == {row: plain.found[row] for row in range(index, 5, size)}


class Finder(callbacks.LearningRateFinder):
    def lr_find(self, trainer, module):
        super().lr_find(trainer, module)
        if trainer.world_size == 1 and Version("2.6") > LIGHTNING:
            trainer.fit_loop._combined_loader = None  # or a stock Trainer would read on from where the search ended


def finds_the_learning_rate(options):
    search = {"min_lr": 1e-3, "max_lr": 0.3, "early_stop_threshold": None}
    finder = partial(Finder, num_training_steps=14, update_attr=False, **search)
    ours, plain = side_by_side(options, lambda: [finder()], Logging, max_epochs=5)
    found, expected = (module.trainer.callbacks[0].optimal_lr.results for module in (ours, plain))
    assert found["lr"] == expected["lr"]
    if parity.data_ranks(options)[1] == 1:  # otherwise these are the losses of rank 0's rows, as under DDP
        assert found["loss"] == pytest.approx(expected["loss"], rel=1e-4)


def the_rest(options):
    for case in (steering, watching, detects_spikes, writes_predictions, finds_the_learning_rate):
        case(options)
    if not options:
        throughput_counts_each_batch_once(options)
        summary_counts_whole_weights(options)


@pytest.mark.parametrize("options", [{}, TP], ids=["dp", "tp"])
def test_the_other_callbacks_do_what_they_do_in_one_process(options):
    ranks.run(2, the_rest, options)


def profiles_and_logs():
    plain, folder = Logging(), runs.shared_folder("records")
    runs.trainer(None).fit(plain, runs.batches(count=6), runs.batches(count=1))
    kinds = (profilers.SimpleProfiler, profilers.AdvancedProfiler, profilers.PyTorchProfiler)
    for kind in kinds:
        written = [loggers.CSVLogger(folder, "csv", kind.__name__), loggers.TensorBoardLogger(folder, "board", 0)]
        trainer = runs.trainer(TP | RECOMPUTE, profiler=kind(folder, kind.__name__), logger=written)
        with lines.warned_of("The hook on") as warnings:
            trainer.fit(ours := Logging(), runs.batches(TP, 6), runs.batches(count=1))
        assert not warnings
        runs.assert_same(ours, plain, Logging())
        assert (folder / f"fit-{kind.__name__}-{lines.rank()}.txt").read_text().startswith("FIT Profiler Report")
    if lines.rank() == 0:
        names, values = (Path(written[0].log_dir) / "metrics.csv").read_text().splitlines()
        logged = float(values.split(",")[names.split(",").index("loss")])
        assert logged == pytest.approx(plain.trainer.callback_metrics["loss"].item(), rel=1e-5)
        assert list(Path(written[1].log_dir).glob("events.*"))
    with pytest.raises(ValueError, match="TensorBoardLogger's log_graph traces"):
        runs.trainer({}, logger=loggers.TensorBoardLogger(folder, log_graph=True)).fit(WithExample(), runs.batches({}))


def test_profilers_and_local_loggers_write_their_files_and_change_nothing():
    ranks.run(2, profiles_and_logs)
