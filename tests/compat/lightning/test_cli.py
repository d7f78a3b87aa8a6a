import sys

from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel
from torch import nn

from lightning_safety.compat.lightning.cli import cli_optimizer_follows


def test_the_clis_optimizer_gets_the_parameters_that_replaced_its_own(monkeypatch, tmp_path):
    flags = ["--optimizer=torch.optim.AdamW", f"--trainer.default_root_dir={tmp_path}"]
    monkeypatch.setattr(sys, "argv", ["script", *flags])
    module = LightningCLI(BoringModel, run=False, seed_everything_default=False).model
    with cli_optimizer_follows(module):
        module.layer = nn.Linear(32, 2)
    [group] = module.configure_optimizers().param_groups
    assert set(group["params"]) == set(module.parameters())
