"""What a save removes, and when it is finished."""

from pathlib import Path

from lightning import Callback

from tests.support import lines, ranks


def fit(path=None, **settings):
    trainer = lines.trainer(**settings)
    trainer.fit(lines.Line(), lines.own_rows(), ckpt_path=path)
    return trainer


def save_for_requeues():
    earlier = Path("first/hpc_ckpt_1.ckpt")
    fit().save_checkpoint(earlier)
    Path("alias").symlink_to("first")
    trainer = fit(earlier, max_epochs=2)
    for path, weights_only in [
        ("second/hpc_ckpt_1.ckpt", False),
        ("second/hpc_ckpt_2.ckpt", False),
        ("first/hpc_ckpt_2.ckpt", True),
        ("alias/hpc_ckpt_1.ckpt", False),
    ]:
        trainer.save_checkpoint(path, weights_only=weights_only)
        assert earlier.is_dir(), path
    trainer.save_checkpoint("alias/hpc_ckpt_3.ckpt")
    assert not earlier.exists()


def test_a_requeue_checkpoint_gives_way_only_to_a_resumable_one_in_its_folder():
    ranks.run(1, save_for_requeues)


class Saves(Callback):
    def __init__(self):
        self.under_way = []

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 2:
            trainer.precision_plugin.save_in_foreground()
        trainer.save_checkpoint(path := f"{trainer.global_step}.ckpt")
        self.under_way.append(Path(path).absolute() in trainer.strategy._checkpoints.saver.under_way)


def save_in_two_runs():
    saves, module = Saves(), lines.Line()
    trainer = lines.trainer({"async_checkpoint": True}, callbacks=[saves])
    trainer.fit(module, lines.own_rows(3))
    trainer.fit_loop.max_epochs = 2
    trainer.fit(module, lines.own_rows(3))
    return saves.under_way


def test_saves_stay_in_the_foreground_from_the_call_to_the_end_of_that_run():
    assert ranks.run(1, save_in_two_runs) == [[True, False, False, True, True, True]]
