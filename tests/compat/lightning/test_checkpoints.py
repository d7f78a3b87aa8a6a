from types import SimpleNamespace

import pytest
from lightning import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel

from lightning_safety.compat.lightning.checkpoints import is_for_requeue, route_through
from lightning_safety.compat.lightning.loop.fit import FitLoop

QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


@pytest.fixture
def routed(monkeypatch):
    asks = ("_find_last_checkpoints", "_link_checkpoint", "file_exists", "_should_remove_checkpoint", "setup")
    folder = ("_ModelCheckpoint__init_ckpt_dir", "_ModelCheckpoint__resolve_ckpt_dir")
    for name in (*asks, *folder, "_save_topk_checkpoint", "_save_last_checkpoint"):
        monkeypatch.setattr(ModelCheckpoint, name, vars(ModelCheckpoint)[name])  # which puts it back afterwards
    return route_through


def test_model_checkpoint_asks_the_strategy_for_the_last_checkpoint_its_link_and_free_names(routed, tmp_path):
    asked = []
    trainer = Trainer(callbacks=ModelCheckpoint(tmp_path, "a", save_last="link"), max_steps=1, **QUIET)
    store = SimpleNamespace(
        find_last=lambda folders, by_name: asked.extend(folders) or by_name(),
        link=lambda path, to: asked.append((path, to)),
        has=lambda path: path.endswith("a.ckpt"),
    )
    routed(lambda strategy: store if strategy is trainer.strategy else None)
    with pytest.warns(UserWarning, match="no last checkpoint"):
        trainer.fit(BoringModel(), ckpt_path="last")
    assert asked == [str(tmp_path), (f"{tmp_path}/last.ckpt", f"{tmp_path}/a-v1.ckpt")]


def test_under_another_strategy_model_checkpoint_works_as_ever(tmp_path):
    for steps in (1, 2):
        trainer = Trainer(callbacks=ModelCheckpoint(tmp_path, save_last="link"), max_steps=steps, **QUIET)
        trainer.fit(BoringModel(), ckpt_path="last" if steps == 2 else None)
    assert trainer.ckpt_path == str(tmp_path / "last.ckpt")
    assert (tmp_path / "last.ckpt").is_symlink()


def test_the_name_under_which_lightning_saves_for_a_requeue(tmp_path):
    assert is_for_requeue(tmp_path / Trainer(**QUIET)._checkpoint_connector.hpc_save_path(tmp_path))


def test_the_fit_loop_passes_through_the_three_points_that_a_resume_needs():
    trainer = Trainer(max_epochs=2, limit_train_batches=2, limit_val_batches=0, enable_checkpointing=False, **QUIET)
    loop, seen = FitLoop(trainer), []

    def end_batch(inner):
        inner()
        seen.append((loop.fetched, *loop.counters.values(), loop.is_out_of_batches))

    loop.intercept(lambda: seen.append(len(loop.loaders)), lambda inner: seen.append("epoch") or inner(), end_batch)
    trainer.fit(BoringModel())
    first, second = [(1, 1, 1, 1, False), (2, 2, 2, 2, True)], [(1, 1, 3, 3, False), (2, 2, 4, 4, True)]
    assert seen == [1, "epoch", *first, "epoch", *second]


def test_the_loaders_can_be_set_up_as_in_an_earlier_epoch_from_which_reloads_count():
    options = {"limit_train_batches": 1, "limit_val_batches": 0, "reload_dataloaders_every_n_epochs": 2}
    trainer, module, asked = Trainer(max_epochs=4, enable_checkpointing=False, **options, **QUIET), BoringModel(), []
    module.train_dataloader = lambda: asked.append(trainer.current_epoch) or BoringModel.train_dataloader(module)
    FitLoop(trainer).set_totals(1, 1, 1)
    FitLoop(trainer).set_up_loaders_as_in(0)
    trainer.fit(module)
    assert (asked, trainer.global_step) == ([0, 2], 3)
