import random

import pytest

from lightning_safety.measure.growth import Trend

MIB = 2**20


def growths(size, steps):
    """The growth after each step, for a size in MiB."""
    trend, noise = Trend(), random.Random(0)
    for step in range(steps):
        trend.add(size(step, noise) * MIB)
        yield trend.growth()


@pytest.mark.parametrize(
    ("size", "steps", "rate"),
    [
        (lambda step, noise: 3 * step + noise.uniform(0, 20), 80, 3),
        (lambda step, noise: 3 * step + 900 * (step > 55), 80, 3),
        (lambda step, noise: 64 * (step // 16), 200, 4),
        (lambda step, noise: 0.05 * step + noise.uniform(0, 30), 3000, 0.05),
        (lambda step, noise: 0.5 * step + 40 * max(0, step - 400), 416, 40),
    ],
    ids=["noise", "jump", "stairs", "slow", "sudden"],
)
def test_a_leak_is_measured_through_what_hides_it(size, steps, rate):
    *_, growth = growths(size, steps)
    assert growth.steady_steps
    assert growth.rate / MIB == pytest.approx(rate, rel=0.2)


@pytest.mark.parametrize(
    "size",
    [
        lambda step, noise: noise.gauss(5000, 200),
        lambda step, noise: 1000 + 4000 * (step > 100),
        lambda step, noise: 1000 + 0.01 * step,
        lambda step, noise: 1000 * (1 - 0.5**step),
    ],
    ids=["noise", "jump", "creep", "warm-up"],
)
def test_a_healthy_run_never_looks_like_a_leak(size):
    assert not any(growth and growth.steady_steps for growth in growths(size, 2000))


def test_what_is_freed_each_epoch_is_no_leak_from_the_second_on():
    assert not any(growth.steady_steps for growth in list(growths(lambda step, _: 20 * (step % 30), 300))[45:])
