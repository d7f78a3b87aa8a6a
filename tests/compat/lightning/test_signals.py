import inspect
import signal

from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment

from lightning_safety.compat.intercept import intercepted
from lightning_safety.compat.lightning import signals
from tests.support import monitored
from tests.support.monitored import Regression


def test_lightning_takes_back_a_handler_that_is_installed_after_its_own():
    def install(lightnings):
        lightnings()
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)

    trainer, before, during = monitored.trainer("one_device", []), signal.getsignal(signal.SIGUSR2), []
    with intercepted(*signals.handler_registration(trainer), install):
        trainer.fit(Regression(1, lambda *_: during.append(signal.getsignal(signal.SIGUSR2))))
    assert (during, signal.getsignal(signal.SIGUSR2)) == ([signal.SIG_IGN], before)


def test_a_single_device_has_an_environment_and_a_next_requeue_path(tmp_path):
    trainer = monitored.trainer("one_device", [], default_root_dir=tmp_path, plugins=[given := LightningEnvironment()])
    (tmp_path / "hpc_ckpt_4.ckpt").touch()
    assert signals.cluster_environment(trainer) is given
    assert signals.next_requeue_path(trainer) == str(tmp_path / "hpc_ckpt_5.ckpt")


def test_the_poll_is_found_wherever_the_loop_has_one():
    trainer = monitored.trainer("one_device", [])
    polls = "sigterm" in inspect.getsource(type(trainer.fit_loop.epoch_loop).advance)
    assert (signals.sigterm_poll(trainer) is not None) == polls


def test_a_callback_is_asked_whether_its_folder_has_a_last_checkpoint(tmp_path):
    callback, trainer = ModelCheckpoint(tmp_path), monitored.trainer("one_device", [])
    assert not signals.has_last(callback, trainer)
    (tmp_path / "last.ckpt").touch()
    assert signals.has_last(callback, trainer)
