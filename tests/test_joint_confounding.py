"""Confounding by a function of several covariates that none of them shows alone."""

import numpy as np
import pytest
from scipy.special import expit

from causalppl import CausalGraph, estimate
from causalppl.stats.basis import Basis
from causalppl.stats.neighbours import Neighbours
from causalppl.stats.regression import regress

SHAPES = {
    "wave": lambda x: np.cos(0.9 * x[1] - 1.2 * x[3] + x[4] + 0.8 * x[6]),
    "triple": lambda x: x[0] * x[2] * x[5],
    "quadrants": lambda x: np.sign(x[2] * x[3]),
    "cut-off": lambda x: 1.0 * (x[0] - 2 * x[1] + x[5] > 0.8),
    "worst": lambda x: x[:7].max(0) - 1.35,
    "ripples": lambda x: np.sin(2 * x[0] * x[4]),
}


def effect(x, t, y):
    data = {f"x{j}": column for j, column in enumerate(x)}
    graph = CausalGraph([("t", "y"), *((name, end) for name in data for end in "ty")])
    return estimate(graph, data | {"t": t, "y": y}, "t", "y")


@pytest.mark.parametrize(("on_treatment", "on_outcome"), [(0.7, 0.7), (1.4, 0.25)])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_interval_covers(shape, on_treatment, on_outcome):
    rng, intervals = np.random.default_rng(0), []
    for _ in range(25):
        x = rng.normal(size=(8, 1000))
        hidden = SHAPES[shape](x) / SHAPES[shape](x).std()
        t = 1.0 * (rng.random(1000) < expit(np.clip(on_treatment * hidden, -2.5, 2.5)))
        intervals.append(effect(x, t, t + on_outcome * hidden + x[7] + rng.normal(size=1000)).interval)
    assert sum(not low < 1 < high for low, high in intervals) <= 5  # A 95% interval fails this once in 800 tries.
    assert np.median(np.diff(intervals)) < 0.55  # With the confounder known, it would be 0.26 to 0.34.


@pytest.mark.parametrize("inputs", [4, 12])
def test_a_wave_is_found_between_the_frequencies_that_are_scanned(inputs):
    rng = np.random.default_rng(inputs)
    x = rng.normal(size=(inputs, 1500))
    wave = np.sin(0.7 * x[0] - 1.4 * x[1] + 1.3 * x[-1] + 0.4)
    fit = regress(Basis(x), wave + 0.7 * rng.normal(size=1500))
    assert np.std(fit.fitted - wave) < 0.15
    assert any(term.inputs >= {0, 1, inputs - 1} for term in fit.chosen)


def test_a_rule_that_counts_points_is_covered():
    rng, misses = np.random.default_rng(0), 0
    for _ in range(8):
        x = 0.5 * rng.normal(size=2000) + rng.normal(size=(5, 2000))
        eligible = (x > 0.2).sum(0) >= 3
        t = 1.0 * (rng.random(2000) < 0.2 + 0.6 * eligible)
        low, high = effect(x, t, t + 2 * eligible + rng.normal(size=2000)).interval
        misses += not low < 1 < high < low + 1
    assert misses <= 1


def test_a_ratio_near_its_pole_is_followed():
    """Only a numerator and its denominator are seen, so the confounder is lost where both are near zero."""
    rng, errors = np.random.default_rng(0), []
    for _ in range(4):
        ratio, below, other = rng.normal(size=(3, 2000))
        t = 1.0 * (rng.random(2000) < expit(0.8 * ratio))
        found = effect([ratio * below, below, other], t, t + 10 * ratio + other + rng.normal(size=2000))
        errors.append(found.value - 1)
    assert abs(np.mean(errors)) < 0.12


@pytest.mark.parametrize("axes", [1, 2, 4])
def test_neighbours_are_near_and_few(axes):
    places = np.random.default_rng(axes).random((axes, 3000))
    near = Neighbours(places, np.ones(axes))
    shares = np.array([near.passed_on(np.eye(1, 3000, row)[0]) for row in range(50)]).round(12)
    distances = np.abs(places[:, :50, None] - places[:, None]).max(0)
    assert not shares.diagonal().any() and 0.8 < shares.sum(1).mean() <= 1
    assert distances[shares > 0].max() < (8 / 3000) ** (1 / axes)
    assert 4 < np.median(1 / (shares**2).sum(1)) < 16
