"""Our checkpoints in ``load_from_checkpoint``, on a single device and under DDP."""

import shutil
from dataclasses import dataclass
from fractions import Fraction
from unittest import mock

import fsspec
import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from lightning_safety import from_pretrained
from lightning_safety.checkpoint.storage.drafts import Draft
from tests.checkpoint.interop import runs
from tests.checkpoint.test_load import Touches, flip_a_bit
from tests.support import lines, models, ranks, s3, training
from tests.support.layouts import TP

IN_ORDER = list(range(runs.ROWS))
UNBROKEN = runs.shuffled(0) + runs.shuffled(1)


class Data(lightning.LightningDataModule):
    def __init__(self, data_ranks=1):
        super().__init__()
        self.save_hyperparameters()
        self.note = None

    def train_dataloader(self):
        return runs.loader(self.hparams.data_ranks)

    def state_dict(self):
        return {"note": "saved"}

    def load_state_dict(self, state):
        self.note = state["note"]


@dataclass
class Settings:
    depth: int


class Configured(runs.Learner):
    def __init__(self, settings=None, trap=None, rate=1):
        super().__init__()
        self.save_hyperparameters("settings", "trap", "rate")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def saver(folder, **options):
    defaults = {"filename": "{step}", "every_n_train_steps": 1, "save_top_k": -1, "save_last": "link"}
    return ModelCheckpoint(folder, **defaults | options)


def write(folder):
    trainer = runs.trainer(runs.ours(), runs.Counter(), saver(folder / "run"), max_steps=5)
    trainer.fit(runs.Learner(width=6), Data(2))
    if training.rank() == 0:  # alone, while the process group exists
        loaded = runs.Learner.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
        runs.assert_same_weights(loaded, runs.reference(UNBROKEN[:20], width=6))

    trainer = runs.trainer(runs.ours(), max_steps=1)
    module = Configured(Settings(3), rate=7)
    module.hparams.trap = Touches(folder / "touched")
    trainer.fit(module, runs.loader(2))
    trainer.save_checkpoint(folder / "configured.ckpt")
    (folder / "touched").unlink(missing_ok=True)  # Lightning copies the hyperparameters

    trainer = runs.trainer(runs.ours(**TP), max_steps=2)
    rows = torch.arange(runs.ROWS)
    in_order = DistributedSampler(rows, num_replicas=1, rank=0, shuffle=False)
    trainer.fit(runs.Learner(), DataLoader(rows, runs.BATCH, sampler=in_order))
    trainer.save_checkpoint(folder / "in order.ckpt")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    ranks.run(2, write, folder)
    return folder


@pytest.fixture(autouse=True)
def unseeded(monkeypatch):
    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)


def test_load_from_checkpoint_builds_the_module_with_its_hyperparameters_and_ties(saved):
    module = runs.Learner.load_from_checkpoint(str(saved / "run" / "last.ckpt"), seed=5)
    runs.assert_same_weights(module, runs.reference(UNBROKEN[:20], width=6))
    assert (module.hparams.width, module.hparams.seed) == (6, 5)
    assert module.model.head.weight is module.model.embedding.weight


@pytest.mark.parametrize("map_location", ["meta", torch.device("meta"), {"cpu": "meta"}])
def test_map_location_says_where_the_module_goes(saved, map_location):
    class Assigning(runs.Learner):
        def load_state_dict(self, state, strict):  # nothing can be copied from the only other device that a CPU has
            return super().load_state_dict(state, strict, assign=True)

    module = Assigning.load_from_checkpoint(saved / "run" / "last.ckpt", map_location=map_location)
    assert all(parameter.is_meta for parameter in module.parameters())


def test_strict_says_whether_weights_may_be_missing(saved):
    class Larger(runs.Learner):
        def configure_model(self):
            self.extra = torch.nn.Linear(1, 1)

    with pytest.raises(RuntimeError, match=r"extra\.weight"):
        Larger.load_from_checkpoint(saved / "run" / "last.ckpt")
    with pytest.warns(UserWarning, match=r"extra\.weight"):
        module = Larger.load_from_checkpoint(saved / "run" / "last.ckpt", strict=False)
    runs.assert_same_weights(module.model, runs.reference(UNBROKEN[:20], width=6).model)


def test_damage_is_found_and_a_data_module_needs_no_shards(saved, tmp_path):
    flip_a_bit(copy := shutil.copytree(saved / "run" / "step=1.ckpt", tmp_path / "copy.ckpt"))
    with pytest.raises(ValueError, match="does not match its checksum"):
        runs.Learner.load_from_checkpoint(copy)
    data = Data.load_from_checkpoint(copy)
    assert (data.hparams.data_ranks, data.note) == (2, "saved")


def test_a_hyperparameter_of_an_unknown_class_is_neither_run_nor_lost(saved, tmp_path):
    path = saved / "configured.ckpt"
    with pytest.raises(ValueError, match=r"'settings'.*Settings.*add_safe_globals.*pass settings=\.\.\."):
        Configured.load_from_checkpoint(path, trap=None, weights_only=False)
    module = Configured.load_from_checkpoint(path, settings=Fraction(1), trap=None)
    assert (module.hparams.settings, module.hparams.rate) == (1, 7)
    with torch.serialization.safe_globals([Settings]):
        assert Configured.load_from_checkpoint(path, trap=None).hparams.settings == Settings(3)
    (tmp_path / "hparams.yaml").write_text("rate: 9")
    assert Configured.load_from_checkpoint(path, hparams_file=tmp_path / "hparams.yaml").hparams.rate == 9
    assert not (saved / "touched").exists()


def resume(path, *callbacks, steps=7, **options):
    module, counter = runs.Learner(width=6, seed=1), runs.Counter()
    trainer = runs.trainer("auto", counter, *callbacks, max_steps=steps, **options)
    trainer.fit(module, runs.loader(), ckpt_path=path)
    assert (counter.batches, trainer.global_step) == (steps, steps)
    return module


@pytest.mark.parametrize("step", [2, 4, 5])
def test_one_device_ends_the_epoch_with_the_rows_that_were_left_and_then_keeps_its_own_order(saved, step):
    rows = UNBROKEN[: runs.ROWS * (1 + (step > 4))]
    rows = (rows + IN_ORDER * 2)[:40]
    module = resume(saved / "run" / f"step={step}.ckpt", steps=10)
    assert module.seen == rows[step * runs.BATCH :]
    runs.assert_same_weights(module, runs.reference(rows, width=6))


def test_a_run_that_was_not_shuffled_goes_on_in_order(saved):
    module = runs.Learner(seed=1)
    runs.trainer(max_epochs=2).fit(module, runs.loader(), ckpt_path=saved / "in order.ckpt")
    runs.assert_same_weights(module, runs.reference(IN_ORDER * 2))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(torch.arange(runs.ROWS))


@pytest.mark.parametrize(("step", "is_within_epoch"), [(2, True), (4, False)])
def test_a_stream_that_other_ranks_read_within_the_epoch_is_warned_of(saved, step, is_within_epoch):
    trainer, path = runs.trainer(max_steps=step + 1), saved / "run" / f"step={step}.ckpt"
    with lines.warned_of("repeats some and leaves some out") as warned:
        trainer.fit(runs.Learner(width=6), DataLoader(Stream(), runs.BATCH), ckpt_path=path)
    assert len(warned) == is_within_epoch


def test_one_device_tests_the_last_and_predicts_with_the_best(saved):
    expected, rows = runs.reference(UNBROKEN[:20], width=6), torch.arange(runs.ROWS)
    trainer = runs.trainer("auto", saver(saved / "run"))
    (found,) = trainer.test(runs.Learner(width=6, seed=1), runs.loader(), ckpt_path="last", verbose=False)
    assert found["loss"] == pytest.approx(expected.loss(rows).item(), 1e-5)
    trainer.checkpoint_callback.best_model_path = str(saved / "run" / "step=5.ckpt")  # as fit leaves it
    predictions = trainer.predict(runs.Learner(width=6, seed=1), runs.loader(), ckpt_path="best")
    torch.testing.assert_close(torch.cat(predictions).cpu(), expected.model(rows[:, None]), atol=1e-4, rtol=0)


def resume_last_under_ours(folder):
    module = runs.Learner(width=6, seed=1)
    runs.trainer(runs.ours(), saver(folder), max_steps=8).fit(module, runs.loader(), ckpt_path="last")
    return len(module.seen)


@pytest.mark.parametrize("save_last", [True, "link"])
def test_strategies_can_take_turns_in_one_folder(saved, tmp_path, save_last):
    folder = shutil.copytree(saved / "run", tmp_path / "run", symlinks=True)
    options = {"save_last": save_last, "enable_version_counter": False}
    assert len(resume("last", saver(folder, **options), steps=6).seen) == runs.BATCH
    assert torch.load(folder / "last.ckpt")["global_step"] == 6
    assert runs.Learner.load_from_checkpoint(folder / "step=5.ckpt").hparams.width == 6
    assert len(resume("last", saver(folder, **options)).seen) == runs.BATCH
    assert ranks.run(1, resume_last_under_ours, folder) == [runs.BATCH]


def resume_while_the_store_fails(saved):
    store, url = fsspec.filesystem("memory"), "memory://bucket/run"
    store.put(str(saved / "run" / "step=5.ckpt"), f"{url}/step=5.ckpt", recursive=True)
    resume("last", saver(url, save_last=True), steps=6)
    with mock.patch.object(store, "open", side_effect=ConnectionError("down")):
        with pytest.raises(OSError, match="down"):
            resume("last", saver(url))
        with pytest.raises(OSError, match=r"Could not look for the checkpoint.*down"):
            resume_last_under_ours(url)
    store.pipe_file(f"{url}/last.ckpt", b"cut short")
    with pytest.warns(UserWarning, match=r"passes over .*last\.ckpt is damaged"):
        assert resume_last_under_ours(url) == 3 * runs.BATCH
    assert store.isfile(f"{url}/last.ckpt"), "here a file and a folder cannot have one name"
    assert store.isdir(f"{url}/last-v1.ckpt")


def test_another_strategys_later_checkpoint_is_not_passed_over_in_silence(saved):
    ranks.run(1, resume_while_the_store_fails, saved)


def test_a_file_takes_the_place_of_our_folder(saved, tmp_path):
    path = shutil.copytree(saved / "run" / "step=5.ckpt", tmp_path / "best.ckpt")
    resume(path, steps=6).trainer.save_checkpoint(path)
    assert list(tmp_path.iterdir()) == [path]
    assert torch.load(path)["global_step"] == 6


def test_a_folder_into_which_another_strategy_has_saved_is_refused_and_keeps_both(saved, tmp_path):
    path = shutil.copytree(saved / "run" / "step=5.ckpt", tmp_path / "last.ckpt")
    torch.save({"global_step": 9}, path / "meta.pt")
    Draft(path).close()  # as a save that fails does
    with pytest.raises(ValueError, match=r"Another strategy has saved into.*meta\.pt"):
        runs.Learner.load_from_checkpoint(path)
    (path / "meta.pt").unlink()
    assert runs.Learner.load_from_checkpoint(path).hparams.width == 6


def test_a_url_is_read_like_a_folder(saved):
    store, url = fsspec.filesystem("memory"), "memory://bucket/run"
    store.put(str(saved / "run" / "step=5.ckpt"), f"{url}/last.ckpt", recursive=True)
    try:
        loaded = runs.Learner.load_from_checkpoint(f"{url}/last.ckpt")
        runs.assert_same_weights(loaded, runs.reference(UNBROKEN[:20], width=6))
        resumed = resume("last", saver(url, save_last=True, enable_version_counter=False))
        runs.assert_same_weights(resumed, runs.reference(UNBROKEN[:28], width=6))
        assert store.isfile(f"{url}/last.ckpt")
    finally:
        store.rm(url, recursive=True)


def write_to(url):
    runs.trainer(runs.ours(), runs.Counter(), saver(url), max_steps=5).fit(runs.Learner(width=6), runs.loader(2))


@pytest.mark.slow
def test_a_run_in_a_bucket_goes_on_with_one_device():
    with s3.server() as store:
        ranks.run(2, write_to, url := f"{store.url}/run")
        loaded = runs.Learner.load_from_checkpoint(f"{url}/last.ckpt")
        runs.assert_same_weights(loaded, runs.reference(UNBROKEN[:20], width=6))
        for steps in (6, 7):
            module = resume("last", saver(url, save_last=True, enable_version_counter=False), steps=steps)
            assert len(module.seen) == runs.BATCH
        assert runs.Learner.load_from_checkpoint(f"{url}/step=5.ckpt").hparams.width == 6


class Validated(runs.Learner):
    """Its rate falls at every epoch's end, provided that the scheduler is shown the metric just once."""

    def validation_step(self, rows):
        self.log("constant", 1.0)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD([p for p in self.parameters() if p.requires_grad], 0.1, momentum=0.9)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "constant"}}


def fit_validated(strategy, loader, *callbacks, accumulate=1, **options):
    settings = {"max_epochs": 4, "use_distributed_sampler": False, "accumulate_grad_batches": accumulate}
    runs.trainer(strategy, *callbacks, **settings).fit(module := Validated(), loader, runs.loader(), **options)
    return module


def save_at_every_point(folder):
    savers = [
        saver(folder / "batch", save_last=False),
        saver(folder / "validation", every_n_train_steps=None, save_on_train_epoch_end=False, save_last=False),
        saver(folder / "epoch", every_n_train_steps=None, every_n_epochs=2, save_on_train_epoch_end=True),
    ]
    fit_validated(runs.ours(), DataLoader(torch.arange(runs.ROWS)[training.rank() :: 2], 2), *savers)


@pytest.mark.slow
def test_accumulation_stands_in_for_the_ranks_from_any_point_of_the_loop(tmp_path):
    ranks.run(2, save_at_every_point, tmp_path)
    unbroken = fit_validated("auto", runs.loader())
    for name in ("batch/step=7", "batch/step=8", "validation/step=8", "epoch/step=8"):
        resumed = fit_validated("auto", runs.loader(2), accumulate=2, ckpt_path=tmp_path / f"{name}.ckpt")
        runs.assert_same_weights(resumed, unbroken)


def resume_under_ddp_and_the_other_package(path):
    import pytorch_lightning

    for package in (lightning.pytorch, pytorch_lightning):
        kind = runs.module_class(package)
        runs.assert_same_weights(kind.load_from_checkpoint(path), runs.reference(UNBROKEN[:8], width=6))
        module, strategy = kind(width=6, seed=1), package.strategies.DDPStrategy()
        runs.trainer(strategy, kind=package.Trainer, max_steps=7).fit(module, runs.loader(2), ckpt_path=path)
        runs.assert_same_weights(module, runs.reference(UNBROKEN[:28], width=6))
        module.trainer.save_checkpoint(file := path.parent.parent / "ddp.ckpt")
        module = kind(width=6, seed=1)
        runs.trainer(runs.ours(), kind=package.Trainer, max_steps=8).fit(module, runs.loader(2), ckpt_path=file)
        runs.assert_same_weights(module, runs.reference(UNBROKEN, width=6))


def test_ddp_resumes_it_and_hands_it_back_under_either_package(saved):
    ranks.run(2, resume_under_ddp_and_the_other_package, saved / "run" / "step=2.ckpt")


class Pretrained(lightning.LightningModule):
    def __init__(self, folder, teacher=None):
        super().__init__()
        self.save_hyperparameters()

    def configure_model(self):
        if not hasattr(self, "model"):
            teacher = self.hparams.teacher
            self.model = self.load(teacher).model if teacher else from_pretrained(self.hparams.folder)

    @classmethod
    def load(cls, path):
        return cls.load_from_checkpoint(path)

    def training_step(self, batch):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0 if self.hparams.teacher else 0.1)


def fine_tune_and_load_inside_another_run(folder):
    trainer = training.trainer(max_steps=1)
    trainer.fit(Pretrained(folder / "base"), training.loader())
    trainer.save_checkpoint(folder / "tuned.ckpt")
    second = training.trainer(max_steps=1)
    second.fit(Pretrained(folder / "base", teacher=folder / "tuned.ckpt"), training.loader())
    assert not training.differences(
        training.state(trainer), training.state(second) | {"lr": training.state(trainer)["lr"]}
    )
    return training.state(trainer)


@pytest.mark.slow
def test_a_model_from_configure_model_and_from_pretrained_gets_the_trained_weights(tmp_path):
    models.model(tie_word_embeddings=True).save_pretrained(tmp_path / "base")
    trained = ranks.run(2, fine_tune_and_load_inside_another_run, tmp_path)[0]
    module = Pretrained.load_from_checkpoint(tmp_path / "tuned.ckpt")
    loaded = {name: training.whole(weight) for name, weight in module.state_dict().items()}
    assert training.differences(trained, loaded) == ["lr"]
    assert module.model.lm_head.weight is module.model.model.embed_tokens.weight
