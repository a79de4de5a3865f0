"""Columns on scales that hide what they hold, and instruments that act along a curve."""

import numpy as np
import pytest
from scipy.special import expit

from causalppl import CausalGraph, estimate

FORK = CausalGraph([("x", "t"), ("x", "y"), ("t", "y")])
LEVER = CausalGraph([("z", "t"), ("t", "y")], confounded=[("t", "y")])


def coded(rng, n):
    level, unknown = rng.normal(size=n), rng.random(n) < rng.uniform(0.03, 0.4)
    return np.where(unknown, 99_999_999, 50 + 10 * level), np.where(unknown, 1, level)


def powers_of_ten(rng, n):
    level = rng.normal(size=n)
    return 10 ** (rng.choice([-3, 2]) * level), level


def weekends(rng, n):
    day = rng.integers(1100, size=n)
    return 19_000 + day, 2.0 * (day % 7 > 4) - 0.6


@pytest.mark.parametrize("draw", [coded, powers_of_ten, weekends])
def test_the_confounder_is_adjusted_for(draw):
    rng, errors = np.random.default_rng(0), []
    for _ in range(12):
        x, cause = draw(rng, 1200)
        t = rng.random(1200) < expit(cause)
        effect = estimate(FORK, {"x": x, "t": t, "y": t + cause + rng.normal(size=1200)}, "t", "y")
        errors.append((effect.value - 1) / effect.stderr)
        assert effect.stderr < 0.12
    assert abs(np.mean(errors)) < 1 and np.abs(errors).max() < 3.5


@pytest.mark.parametrize("curve", [np.log, np.sqrt, lambda z: 2.0 * (z > 1)])
def test_an_instrument_that_acts_along_a_curve_gives_two_stage_least_squares(curve):
    rng = np.random.default_rng(0)
    z, (hidden, push, error) = rng.exponential(size=2000), rng.normal(size=(3, 2000))
    t = 1.0 * (curve(z) + hidden + push > 0.5)
    y = t + hidden + error
    effect = estimate(LEVER, {"z": z, "t": t, "y": y}, "t", "y", instrument="z")
    assert effect.value == pytest.approx(np.cov(z, y)[0, 1] / np.cov(z, t)[0, 1], abs=0.1 * effect.stderr)
    assert effect.interval[0] < 1 < effect.interval[1]
