"""One module and its data, for our strategy and for a stock Trainer in one plain process. Call these on a rank."""

from pathlib import Path

from lightning.fabric.plugins.environments import LightningEnvironment
from torch.utils.data import default_collate

from tests.support import models, parity, ranks


class Module(parity.Task):
    def __init__(self, **changes):
        super().__init__(models.model(**changes))
        self.validated = []

    def validation_step(self, batch):
        self.validated.append(self.step(self.model, batch).item())


def batches(options=None, count=3, kind="right"):
    """This rank's share of so many batches of four rows. Without ``options``, all of them."""
    index, size = (0, 1) if options is None else parity.data_ranks(options)
    return parity.loader([default_collate(models.rows(4, kind=kind, seed=seed)[index::size]) for seed in range(count)])


def trainer(options, *callbacks, **settings):
    """With our strategy, or without ``options`` a stock Trainer on one device."""
    settings = {"max_epochs": 1, "num_sanity_val_steps": 0, "callbacks": list(callbacks)} | settings
    if options is not None:
        return parity.trainer({"verify": False} | options, **settings)
    return ranks.trainer(accelerator="cpu", devices=1, num_nodes=1, plugins=[LightningEnvironment()], **settings)


def assert_same(module, reference, before=None, tolerance=1e-3):
    before = parity.whole_weights(models.model() if before is None else before)
    parity.assert_same_update(before, parity.whole_weights(module), parity.whole_weights(reference), tolerance)


def shared_folder(name):
    return Path.cwd().parent / name  # each rank works in a folder of its own, and these lie side by side
