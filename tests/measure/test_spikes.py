import random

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


def test_earlier_spikes_do_not_hide_a_later_and_smaller_one():
    norms = noisy(100)
    for step in range(20, 90, 2):
        norms[step] = 1e6
    norms[95] = 8
    assert spikes_in(norms) == [*range(20, 90, 2), 95]


def test_a_lasting_rise_becomes_the_new_level():
    assert spikes_in(noisy(50) + [100 * norm for norm in noisy(50)] + [1e4]) == [50, 51, 52, 53, 100]
