import subprocess
import sys
from collections import Counter

import pytest

from lightning_safety import ThroughputMeter, Watchdog, safety_callbacks
from tests.support import ranks

pytestmark = pytest.mark.usefixtures("entry_points")


def test_the_switch_adds_one_of_each_callback(monkeypatch):
    monkeypatch.setenv("LIGHTNING_SAFETY", "1")
    assert Counter(map(type, ranks.trainer().callbacks)) == Counter(map(type, safety_callbacks()))


def test_a_callback_that_the_user_gave_is_not_doubled(monkeypatch):
    class Meter(ThroughputMeter):
        pass

    monkeypatch.setenv("LIGHTNING_SAFETY", "1")
    meter, watchdog = Meter(), Watchdog(timeout=5)
    callbacks = ranks.trainer(callbacks=[meter, watchdog]).callbacks
    assert [each for each in callbacks if isinstance(each, ThroughputMeter | Watchdog)] == [meter, watchdog]
    assert len(callbacks) == len(safety_callbacks())


@pytest.mark.parametrize("setting", [None, "", "0"])
def test_without_the_switch_nothing_is_added(monkeypatch, setting):
    monkeypatch.delenv("LIGHTNING_SAFETY", raising=False)
    if setting is not None:
        monkeypatch.setenv("LIGHTNING_SAFETY", setting)
    assert ranks.trainer().callbacks == []


def test_a_setting_that_is_neither_on_nor_off_is_refused(monkeypatch):
    monkeypatch.setenv("LIGHTNING_SAFETY", "ye")
    with pytest.raises(ValueError, match="Set it to 1"):
        ranks.trainer()


def test_a_trainer_that_has_not_asked_for_the_package_imports_none_of_it(monkeypatch):
    monkeypatch.delenv("LIGHTNING_SAFETY", raising=False)
    program = """
import sys
from importlib.metadata import entry_points
(ours,) = entry_points(group="lightning.pytorch.callbacks_factory", name="lightning_safety")
assert ours.load()() == []
assert not {"lightning_safety", "torch"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)
