"""A module's own habits, against the same module under a stock Trainer on one device. Call these on a rank."""

from lightning import Trainer
from lightning.fabric.plugins.environments import LightningEnvironment
from torch.utils.data import default_collate

from tests.support import models, parity


def batches():
    return parity.loader([default_collate(models.rows(2, seed=seed)) for seed in range(3)])


class Base(parity.Task):
    def __init__(self):
        super().__init__(models.model())


def compare(kind, tolerance=1e-3, options=None, **settings):
    ours, plain = kind(), kind()
    before = parity.whole_weights(plain)
    parity.trainer(options, **settings).fit(ours, batches())
    alone = {"accelerator": "cpu", "devices": 1, "plugins": [LightningEnvironment()]}
    settings.pop("precision", None)
    Trainer(**alone, **settings, max_epochs=1, barebones=True).fit(plain, batches())
    parity.assert_same_update(before, parity.whole_weights(ours), parity.whole_weights(plain), tolerance)
