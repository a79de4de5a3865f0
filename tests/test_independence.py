from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from causalppl import CausalError
from causalppl.stats import holm, independence_test, ridge
from causalppl.stats.basis import Basis
from causalppl.stats.regression import regress
from causalppl.stats.streaming import streamed
from causalppl.table import Column


def make_test(test, *columns):
    return independence_test([Column(str(at), np.asarray(x, float)) for at, x in enumerate(columns)], test)


@settings(max_examples=15)
@given(st.integers(0, 10**6))
def test_partial_correlations_match_a_regression(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(5, 5)) @ rng.normal(size=(5, 40)) * 10.0 ** rng.integers(-6, 6, (5, 1))
    questions = [(0, 1, held) for size in range(4) for held in combinations((2, 3, 4), size)]
    for (_, _, held), pvalue, strength in zip(questions, *make_test("linear", *x)(questions), strict=True):
        span = np.linalg.qr(np.vstack([np.ones(40), x[list(held)]]).T)[0]
        r = np.corrcoef(x[:2] - x[:2] @ span @ span.T)[0, 1]
        assert strength == pytest.approx(abs(r), abs=1e-6)
        freedom = 38 - len(held)
        assert pvalue == pytest.approx(stats.f.sf(freedom * r * r / (1 - r * r), 1, freedom), abs=1e-5)


@pytest.mark.parametrize("test", ["linear", "nonlinear"])
def test_redundant_and_fixed_columns(test):
    a, b, z = np.random.default_rng(0).normal(size=(3, 200))
    pvalues = make_test(test, a, b, z, 2 * z + 1, 0 * z)([(0, 1, [2]), (0, 1, [2, 3]), (0, 3, [2]), (0, 4, [])])[0]
    assert pvalues[0] == pytest.approx(pvalues[1], abs=0.05)
    assert np.isnan(pvalues[2:]).all()


def test_large_tables_match_scipy():
    a, b, z = np.random.default_rng(0).integers(3, size=(3, 3000))
    tables = [stats.contingency.crosstab(a[z == level], b[z == level]).count for level in range(3)]
    statistic = sum(stats.chi2_contingency(table, lambda_=0).statistic for table in tables)
    assert make_test("discrete", a, b, z)([(0, 1, [2])]).pvalues[0] == pytest.approx(stats.chi2.sf(statistic, 12))


def sparse(rng):
    """Plain chi-squared rejects about half of these."""
    return rng.integers(3, size=600), rng.integers(3, size=600), rng.integers(10, size=600), rng.integers(4, size=600)


def curved(rng):
    z, w, *noise = rng.normal(size=(4, 300))
    return z**2 + z * w + noise[0] * np.exp(z / 2), np.abs(z) + z * w + noise[1] * np.exp(z / 2), z, w


def rare(rng):
    z, w = rng.normal(size=(2, 300))
    return *(rng.random((2, 300)) < 0.06 / (1 + np.exp(-2 * z))), z, w


@pytest.mark.parametrize("draw", [sparse, curved, rare])
def test_false_alarms_are_no_more_than_stated(draw):
    rng = np.random.default_rng(0)
    pvalues = np.array([make_test("nonlinear", *draw(rng))([(0, 1, [2, 3])]).pvalues[0] for _ in range(100)])
    assert stats.binomtest(int((pvalues < 0.1).sum()), 100, 0.1, alternative="greater").pvalue > 0.02
    assert (pvalues < 0.5).sum() > 5


@pytest.mark.parametrize("kind", ["rounded", "censored", "codes"])
def test_ties_raise_no_false_alarm_and_hide_no_link(kind):
    rng, rows = np.random.default_rng(0), 30_000 if kind == "censored" else 2000
    z = rng.integers(100, size=rows) if kind == "codes" else rng.normal(size=rows)
    mean, noise = rng.normal(size=100)[z] if kind == "codes" else 2 * z, 0.4 * rng.normal(size=(3, rows))
    record = {"rounded": np.round, "censored": lambda v: np.maximum(v, 0), "codes": np.positive}[kind]
    a, b, linked = record(mean + noise + np.outer([0, 0, 0.5], noise[0]))
    apart, together = make_test("nonlinear", a, b, linked, z)([(0, 1, [3]), (0, 2, [3])]).pvalues
    assert together < 1e-6 < 0.005 < apart


@pytest.mark.parametrize("link", [lambda a, e: a * a + e, lambda a, e: a * e, lambda a, e: np.abs(a) + e > 1])
def test_dependence_without_correlation_is_found(link):
    z, a, e = np.random.default_rng(0).normal(size=(3, 1000))
    assert make_test("nonlinear", a + z, link(a, e), z)([(0, 1, [2])]).pvalues[0] < 1e-6


@pytest.mark.parametrize("change", [lambda x, w: x, lambda x, w: x * w, lambda x, w: np.sin(3 * w)])
def test_dependence_whose_sign_changes_is_found(change):
    rng = np.random.default_rng(0)
    (x, w, noise), coin = rng.normal(size=(3, 1000)), rng.choice([-1, 1], 1000)
    (pvalue,), (strength,) = make_test("nonlinear", coin, coin * change(x, w) + noise, x, w)([(0, 1, [2, 3])])
    assert pvalue < 1e-6
    assert strength > 0.25


@pytest.mark.parametrize("held", [[2], [2, 3]])
def test_a_sign_for_each_group_is_found(held):
    rng = np.random.default_rng(0)
    (x, noise), coin, group = rng.normal(size=(2, 1000)), rng.choice([-1, 1], 1000), rng.integers(10, size=1000)
    y = 0.4 * coin * (-1) ** group + noise
    assert make_test("nonlinear", coin, y, group, x)([(0, 1, held)]).pvalues[0] < 1e-6


def test_narrow_dependence_is_found():
    rng = np.random.default_rng(0)
    (z, e, noise), codes = rng.normal(size=(3, 1500)), rng.integers(30, size=1500)
    rarest = codes == np.bincount(codes).argmin()
    assert make_test("nonlinear", z + e, z + np.sin(3 * (z + e)) + noise, z)([(0, 1, [2])]).pvalues[0] < 1e-6
    columns = [
        Column("a", 1.0 * codes, tuple(map(str, range(30)))),
        Column("b", z + 2 * rarest + noise),
        Column("z", z),
    ]
    assert independence_test(columns, "nonlinear")([(0, 1, [2])]).pvalues[0] < 0.01


def test_what_both_regressions_miss_raises_no_false_alarm():
    """Without the comparison between near rows, nearly every one of these is rejected."""
    rng, pvalues = np.random.default_rng(0), []
    for _ in range(20):
        z = rng.normal(size=(5, 1000))
        a, b = np.median(z, axis=0) + 0.5 * rng.normal(size=(2, 1000))
        pvalues += [make_test("nonlinear", a, b, *z)([(0, 1, range(2, 7))]).pvalues[0]]
    assert sum(pvalue < 0.05 for pvalue in pvalues) <= 4
    assert make_test("nonlinear", a, b + 0.4 * a, *z)([(0, 1, range(2, 7))]).pvalues[0] < 1e-6


def test_holm():
    np.testing.assert_allclose(holm(np.array([0.04, np.nan, 0.01, 0.03])), [0.06, np.nan, 0.03, 0.06])


def test_columns_that_a_test_cannot_take():
    with pytest.raises(CausalError, match="300 different values"):
        make_test("discrete", np.arange(300), np.arange(300))
    with pytest.raises(CausalError, match="empty cells"):
        make_test("linear", [1, np.nan], [1, 2])


def test_held_out_predictions_are_those_of_refits():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2, 60))
    y = x[0] ** 2 + x[1] + 0.3 * rng.normal(size=60)
    fit = regress(Basis(x), y)
    penalty = np.linalg.inv(fit.fit.inverse) - fit.design @ fit.design.T
    for row in range(60):
        rest = np.delete(fit.design, row, axis=1)
        coefficients = np.linalg.solve(rest @ rest.T + penalty, rest @ np.delete(y, row))
        assert fit.held_out[row] == pytest.approx(coefficients @ fit.design[:, row])


@pytest.mark.parametrize("binary", [False, True])
def test_a_fit_in_stretches_is_the_whole_fit(binary):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2, 40_000))
    y = x[0] * x[1] + np.abs(x[0]) + rng.logistic(size=40_000)
    y, basis = 1.0 * (y > 3) if binary else y, Basis(x)
    whole, (fitted, added) = regress(basis, y, binary=binary), streamed(basis, y, binary, 100)
    assert np.abs(fitted - whole.fitted).mean() < 1e-3
    assert added(slice(20_000, 30_000)) == pytest.approx(
        np.array([term.values[20_000:30_000] for term in whole.chosen])
    )


def test_logistic_regression_recovers_its_coefficients():
    rng = np.random.default_rng(0)
    design, truth = np.vstack([np.ones(50_000), rng.normal(size=(2, 50_000))]), np.array([-4, 2, -1])
    y = 1.0 * (rng.random(50_000) < 1 / (1 + np.exp(-truth @ design)))
    np.testing.assert_allclose(ridge.fit(design, y, True).coefficients, truth, atol=0.1)
