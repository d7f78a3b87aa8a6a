"""Checkpoints of format 2, which leave out their base, must keep opening.

The two samples are ``write`` on two ranks, with torch 2.13, transformers 5.27, PEFT 0.22 and bitsandbytes 0.51.
They name a commit on the Hub, which ``cached_base`` puts into a cache. Never write them again, nor change the weights.
"""

import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from huggingface_hub import constants
from torch.utils.data import DataLoader

from lightning_safety import from_pretrained
from tests.checkpoint.base.test_small_checkpoints import left_out
from tests.support import models, qlora, ranks, training

NAME, COMMIT = "org/base", "a" * 40
ROWS = [{"input_ids": row, "labels": row} for row in (torch.arange(96) * 7 % 93 + 3).view(8, 12)]


def with_fixed_values(model):
    """Unlike random numbers, these are the same with every release of every library."""
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            whole_numbers = (torch.arange(weight.numel()) + sum(name.encode())).square() % 101 - 50
            weight.data = (whole_numbers / 256 + (weight.ndim == 1)).view(weight.shape)
    return model


def cached_base(cache):
    folder = cache / "models--org--base/snapshots" / COMMIT
    with_fixed_values(models.model(num_hidden_layers=1)).save_pretrained(folder)
    return folder


class Tuner(training.Module):
    """Without a ``base`` it is built from a config, and only the checkpoint can say where its weights are."""

    def __init__(self, base, in_4_bits, **options):
        super().__init__()
        self.model, self.base = None, base
        self.options = options | ({"quantization_config": qlora.four_bit()} if in_4_bits else {})

    def configure_model(self):
        if self.model is None:
            model = from_pretrained(self.base, **self.options) if self.base else models.model(num_hidden_layers=1)
            settings = peft.LoraConfig(r=2, target_modules=["down_proj"])
            self.model = with_fixed_values(peft.get_peft_model(model, settings))


def fit(module, steps, batch_size, path=None):
    (trainer := training.trainer(max_steps=steps)).fit(module, DataLoader(ROWS, batch_size), ckpt_path=path)
    return trainer


def write(path, cache, in_4_bits):
    constants.HF_HUB_CACHE, constants.HF_HUB_OFFLINE = str(cache), True
    fit(Tuner(NAME, in_4_bits, revision=COMMIT), 2, batch_size=1).save_checkpoint(path)


def resume(path, cache, base, in_4_bits):
    constants.HF_HUB_CACHE, constants.HF_HUB_OFFLINE = str(cache), True
    unbroken = training.state(fit(Tuner(base, in_4_bits), 4, 2))
    # A base in bf16 has other bits than the checkpoint's, so that its files are read and quantized again.
    other = Tuner(base, True, dtype="bfloat16") if in_4_bits else Tuner(None, False)
    for module in (Tuner(base, in_4_bits), other):
        resumed = training.state(fit(module, 4, 2, path))
        assert resumed.keys() == unbroken.keys()
        for name in (name for name in unbroken if not name.endswith("_state")):  # the bits of a mean, as integers
            np.testing.assert_allclose(resumed[name], unbroken[name], rtol=1e-3, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("kind", ["lora", "qlora"])
def test_format_version_2_resumes(tmp_path, kind):
    if kind == "qlora":
        pytest.importorskip("bitsandbytes")
    path = shutil.copytree(Path(__file__).with_name(f"version-2-{kind}.ckpt"), tmp_path / "old.ckpt")
    assert "model.layers.0.mlp.up_proj.weight" + "_codes" * (kind == "qlora") in left_out(path)
    ranks.run(1, resume, path, tmp_path / "cache", cached_base(tmp_path / "cache"), kind == "qlora")
