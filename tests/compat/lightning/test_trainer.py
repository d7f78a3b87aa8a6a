from lightning.pytorch.demos.boring_classes import BoringModel

from lightning_safety.compat.lightning.trainer import out_of_batches
from tests.support import parity, ranks


class Watching(BoringModel):
    def on_train_batch_start(self, *_):
        self.seen.append(out_of_batches(self.trainer))

    on_test_batch_start = on_train_batch_start


def run_loops():
    module, trainer = Watching(), parity.trainer(limit_train_batches=2, limit_val_batches=0, limit_test_batches=3)
    module.seen = []
    trainer.fit(module)
    trainer.test(module, verbose=False)
    assert module.device == trainer.strategy.root_device
    return module.seen


def test_a_loop_knows_its_last_batch():
    assert ranks.run(1, run_loops) == [[False, True, False, False, True]]
