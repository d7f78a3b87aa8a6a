from contextlib import ExitStack
from datetime import timedelta

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.strategies import DDPStrategy

from lightning_safety.compat.intercept import intercepted
from lightning_safety.compat.lightning.loop import steps
from tests.support import monitored
from tests.support.monitored import Regression


class Position(Callback):
    def __init__(self):
        self.steps = []

    def on_train_batch_end(self, trainer, *_):
        if not steps.is_accumulating(trainer):
            self.steps.append((steps.logger_step(trainer), steps.steps_left(trainer)))


def test_steps_are_numbered_and_counted_down_with_a_short_last_window():
    trainer = monitored.trainer("one_device", [position := Position()], max_epochs=2, accumulate_grad_batches=2)
    trainer.fit(Regression(3))
    assert position.steps == [(0, 3), (1, 2), (2, 1), (3, 0)]


class Validated(Regression):
    def validation_step(self, *_):
        pass


def test_the_loop_calls_the_methods_that_we_intercept(tmp_path):
    calls, trainer = [], monitored.trainer("one_device", [], enable_checkpointing=True, num_sanity_val_steps=0)
    trainer.checkpoint_callback.dirpath = tmp_path
    with ExitStack() as stack:
        for owner, name in [*steps.around_fetch(trainer), *steps.interruptions(trainer)]:

            def note(method, *args, name=name, **kwargs):
                calls.append(name)
                return method(*args, **kwargs)

            stack.enter_context(intercepted(owner, name, note))
        trainer.fit(module := Validated(1), val_dataloaders=module.train_dataloader())
    fetch = ["_on_before_fetch", "_on_after_fetch"]
    assert calls == ["on_advance_start", *fetch, "run", "on_advance_end", "save_checkpoint"]


def test_the_strategys_timeout_is_found():
    trainer = Trainer(strategy=DDPStrategy(timeout=timedelta(seconds=7)), accelerator="cpu", logger=False)
    assert steps.collective_timeout(trainer) == timedelta(seconds=7)
