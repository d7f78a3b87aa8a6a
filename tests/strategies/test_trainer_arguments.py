"""Each argument and plugin of the Trainer is honoured, or refused before the first step."""

import os
from pathlib import Path

import pytest
import torch
from lightning.pytorch import plugins
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader

from tests.support import lines, parity, ranks


class OwnBackward(plugins.Precision):
    def pre_backward(self, tensor, module):
        return super().pre_backward(2 * tensor, module)


class Quantizing(plugins.MixedPrecision):
    def convert_module(self, module):
        return module.half()


class OwnInputs(plugins.Precision):
    def convert_input(self, data):
        return 2 * data


class OwnStorage(plugins.TorchCheckpointIO):
    def save_checkpoint(self, *args, **kwargs):
        raise AssertionError


class Wrapping(plugins.LayerSync):
    def apply(self, model):
        return nn.Sequential(model)

    def revert(self, model):
        return model[0]


def assert_trained_like_one_process(module, batches):
    plain = lines.Line()
    before, optimizer = parity.whole_weights(plain.model), plain.configure_optimizers()
    for batch in batches:
        optimizer.zero_grad()
        plain.loss(batch).backward()
        optimizer.step()
    parity.assert_same_update(before, parity.whole_weights(module.model), parity.whole_weights(plain.model), 1e-3)


def honoured():
    first, second = lines.rows().split(2)
    for settings, batches in [
        ({"barebones": True}, [first, second]),
        ({"detect_anomaly": True, "inference_mode": False}, [first, second]),
        ({"reload_dataloaders_every_n_epochs": 1, "max_epochs": 2, "limit_train_batches": 1}, [first, first]),
        ({"overfit_batches": 1, "max_epochs": 1}, [first]),
        ({"fast_dev_run": True}, [first]),
        ({"max_time": {"days": 1}}, [first, second]),
        ({"plugins": OwnInputs()}, [2 * first, 2 * second]),
        ({"plugins": [plugins.TorchCheckpointIO(), plugins.TorchSyncBatchNorm()]}, [first, second]),
    ]:
        module, loader = lines.Line(), lines.own_rows()
        lines.trainer(**settings).fit(module, loader, loader)
        assert_trained_like_one_process(module, batches)


def shared_folder(name):
    folder = [Path.cwd() / name]
    torch.distributed.broadcast_object_list(folder)
    return folder[0]


def saved_in_the_background():
    saver = ModelCheckpoint(shared_folder("async"), every_n_train_steps=1)
    trainer = lines.trainer(plugins=plugins.AsyncCheckpointIO(), callbacks=[saver], enable_checkpointing=True)
    trainer.fit(lines.Line(), lines.own_rows())
    assert trainer.strategy._checkpoints.in_background
    assert Path(saver.best_model_path).is_dir()


def tuned():
    module, trainer = lines.Line(), lines.trainer(default_root_dir=shared_folder("tuned"), max_epochs=3)
    found = Tuner(trainer).lr_find(
        module, lines.own_rows(), num_training=5, early_stop_threshold=None, update_attr=False
    )
    assert len(found.results["loss"]) == 5
    trainer.fit(module, lines.own_rows())
    assert_trained_like_one_process(module, 3 * lines.rows().split(2))


def refused():
    for settings, words in [
        ({"plugins": OwnBackward()}, "OwnBackward has its own pre_backward"),
        ({"plugins": Quantizing("bf16-mixed", "cpu")}, "Quantizing has its own convert_module"),
        ({"plugins": OwnStorage()}, "OwnStorage would never be called"),
        ({"plugins": plugins.AsyncCheckpointIO(OwnStorage())}, "OwnStorage would never be called"),
        ({"plugins": Wrapping()}, "Wrapping returns a new module"),
        ({"precision": "16-true"}, "precision='16-true'"),
        ({"accelerator": "cpu", "devices": 3, "num_nodes": 1}, "devices=3.* world size is 2"),
    ]:
        with pytest.raises(ValueError, match=words):
            lines.trainer(**settings).fit(lines.Line(), lines.own_rows())

    module = lines.Line()
    module.norm = nn.BatchNorm1d(2)
    if not ranks.ON_GPU:
        with pytest.raises(ValueError, match="sync_batchnorm=True needs GPUs"):
            lines.trainer(sync_batchnorm=True).fit(module, lines.own_rows())
    lines.trainer().validate(module, lines.own_rows(), verbose=False)
    with pytest.raises(ValueError, match="an earlier run has sharded"):
        lines.trainer(sync_batchnorm=True).fit(module, lines.own_rows())

    os.environ["LOCAL_RANK"] = os.environ["GROUP_RANK"] = "0"
    with pytest.raises(ValueError, match="already in a group of 2 ranks"):
        lines.trainer(devices=1, num_nodes=1, plugins=LightningEnvironment()).test(
            lines.module(test_step=lines.Line.validation_step), DataLoader(lines.rows())
        )


def every_case():
    honoured()
    saved_in_the_background()
    tuned()
    refused()


def test_arguments_and_plugins_are_honoured_or_refused():
    ranks.run(2, every_case)
