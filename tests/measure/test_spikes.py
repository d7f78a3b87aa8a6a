import math
import random

import pytest

from lightning_safety.measure.spikes import SpikeDetector


def spikes_in(norms):
    detector = SpikeDetector()
    return [step for step, norm in enumerate(norms) if detector.is_spike(norm)]


def noisy(count, deviation=0.2):
    noise = random.Random(0)
    return [noise.lognormvariate(0, deviation) for _ in range(count)]


def test_a_noisy_run_and_a_very_smooth_one_have_none():
    assert spikes_in(noisy(3000, deviation=0.7)) == []
    assert spikes_in([1.0] * 50 + [1.5, 0.0, 1e-9] + [1.0] * 5) == []


TRENDS = {
    "falling": lambda step: 0.85**step,
    "falling, then level": lambda step: 0.6 ** min(step, 20),
    "rising": lambda step: 1.2**step,
    "level, then rising": lambda step: 1.15 ** max(0, step - 50),
    "swinging": lambda step: math.exp(math.sin(step / 4)),
}


@pytest.mark.parametrize("trend", TRENDS)
def test_a_trend_is_no_spike_and_hides_none(trend):
    healthy = [TRENDS[trend](step) * noise for step, noise in enumerate(noisy(200))]
    assert spikes_in(healthy) == []
    for step, factor in [(5, 1e4), (12, 300), (25, 100), (42, 100), (150, 100)]:
        assert spikes_in([*healthy[:step], factor * healthy[step], *healthy[step + 1 :]]) == [step]


def test_a_burst_soon_after_a_lasting_one_is_seen():
    norms = [1e3 * norm if 30 <= step < 36 or step == 44 else norm for step, norm in enumerate(noisy(60))]
    assert spikes_in(norms) == [30, 31, 32, 33, 44]


def test_earlier_spikes_do_not_hide_a_later_and_smaller_one():
    norms = noisy(100)
    for step in range(20, 90, 2):
        norms[step] = 1e6
    norms[95] = 8
    assert spikes_in(norms) == [*range(20, 90, 2), 95]


def test_a_lasting_rise_becomes_the_new_level():
    assert spikes_in(noisy(50) + [100 * norm for norm in noisy(50)] + [1e4]) == [50, 51, 52, 53, 100]
