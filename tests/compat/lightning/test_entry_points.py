from lightning.pytorch import Callback
from lightning.pytorch.trainer.connectors import callback_connector

from lightning_safety.compat.lightning.entry_points import callbacks_of_trainer_being_built
from tests.support import ranks


def test_a_factory_sees_the_callbacks_that_the_trainer_was_given(monkeypatch):
    seen, given = [], Callback()

    def load_factories(group):
        seen.extend(callbacks_of_trainer_being_built())
        return []

    monkeypatch.setattr(callback_connector, "_load_external_callbacks", load_factories)
    ranks.trainer(callbacks=[given])
    assert seen == [given]
    assert callbacks_of_trainer_being_built() == []
