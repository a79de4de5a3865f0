"""Rows that are no independent units are refused, and independent ones are not, in whatever order they come."""

import numpy as np
import pytest
from scipy.signal import lfilter
from scipy.special import expit

from causalppl import CausalError, CausalGraph, check, estimate

FORK = CausalGraph([("x", "t"), ("x", "y"), ("t", "y")])
CHAIN = CausalGraph([("x", "t"), ("t", "y")])


def study(noise, dose):
    x, push, error = noise
    t = x + push if dose else 1.0 * (x + 1.5 * push > 0)
    return {"x": x, "t": t, "y": (1 + x) * t + x + error}


@pytest.mark.parametrize("dose", [False, True])
@pytest.mark.parametrize("kind", ["series", "visits", "schools"])
def test_rows_that_share_noise_are_refused(kind, dose):
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(3, 4000))
    if kind == "series":
        noise = lfilter([0.5], [1, -0.85], noise)
    else:
        size = {"visits": 8, "schools": 50}[kind]
        noise[1:] = 0.5 * noise[1:] + rng.normal(size=(2, 4000 // size)).repeat(size, axis=1)
    with pytest.raises(CausalError, match="Neighbouring rows are alike"):
        estimate(FORK, study(noise, dose), "t", "y")


def test_pairs_of_rows_widen_the_interval_as_much_as_they_should():
    rng = np.random.default_rng(0)
    (push, shared), (x, error) = rng.normal(size=(2, 3000)).repeat(2, axis=1), rng.normal(size=(2, 6000))
    effect = estimate(FORK, {"x": x, "t": push > 0, "y": (push > 0) + x + 2 * shared + error}, "t", "y")
    # Two arms of 1,500 pairs, whose means have a variance of 4.5. As independent rows they would give 0.058.
    assert effect.stderr == pytest.approx((2 * 4.5 / 1500) ** 0.5, rel=0.1)
    assert "share some noise" in effect.summary()


@pytest.mark.parametrize("dose", [False, True])
@pytest.mark.parametrize("rows", [250, 3000, 60_000])
@pytest.mark.parametrize("keys", ["x", "t", "y", "ty", "tx", "u", "gy", "gt", "hty", "htx"])
def test_sorting_is_no_dependence(keys, rows, dose):
    rng = np.random.default_rng(rows)
    data = study(rng.normal(size=(3, rows)), dose)
    others = {"u": data["t"] + data["y"], "g": rng.integers(4, size=rows), "h": rng.integers(30, size=rows)}
    order = np.lexsort([(data | others)[key] for key in reversed(keys)])
    effect = estimate(FORK, {name: column[order] for name, column in data.items()}, "t", "y")
    assert abs(effect.value - 1) < 4 * effect.stderr


def test_copies_show_with_a_binary_outcome_too():
    data = study(np.random.default_rng(0).normal(size=(3, 1000)), dose=False)
    data["y"] = data["y"] > 1
    with pytest.raises(CausalError, match="copies of only 1,000"):
        estimate(FORK, {name: np.tile(column, 4) for name, column in data.items()}, "t", "y")
    assert "copies" not in estimate(FORK, data | {"x": data["x"].round(2)}, "t", "y").summary()


def test_check_refuses_copies_of_rows():
    x, push, error = np.random.default_rng(0).normal(size=(3, 400))
    data = {"x": x, "t": x + push, "y": x + push + error}
    with pytest.raises(CausalError, match="800 of the 800 rows are the same as another"):
        check(CHAIN, {name: np.tile(column, 2) for name, column in data.items()})
    assert check(CHAIN, {name: column.round() for name, column in data.items()}).rows == 400


@pytest.mark.parametrize("names", [("unexposed", "exposed"), ("No drug", "Drug"), ("not_called", "called")])
def test_the_arm_that_denies_the_other_is_the_control(names):
    rng = np.random.default_rng(0)
    x = rng.normal(size=500)
    t = (rng.random(500) < expit(x)).astype(int)
    effect = estimate(FORK, {"x": x, "t": np.array(names)[t], "y": 3 * t + x + rng.normal(size=500)}, "t", "y")
    assert effect.value == pytest.approx(3, abs=0.4)
