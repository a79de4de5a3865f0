"""Stories whose likelihood has an edge, a jump, a point mass or an infinity, against independent references."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import optimize, special, stats

from causalppl import CausalError, parameter, scm
from causalppl.inference.fitting import redrawn

WIDE, POSITIVE, SHARE = dist.Normal(0.0, 10.0), dist.HalfNormal(10.0), dist.Beta(1.0, 1.0)


def assert_at_maximum(found, names, log_likelihood, start):
    best = optimize.minimize(lambda p: -log_likelihood(*p).sum(), start, method="Nelder-Mead").x
    for name, value in zip(names, best, strict=True):
        assert abs(found[name].value - value) < 0.7 * found[name].stderr < 0.3 * abs(value)


COMPONENTS = {
    "half a line": (lambda a: dist.Exponential(a), lambda a: stats.expon(scale=1 / a), 0.25),
    "a log": (lambda a: dist.LogNormal(a, 0.3), lambda a: stats.lognorm(0.3, scale=np.exp(a)), 1.0),
    "a bound": (lambda a: dist.Pareto(2.0, a), lambda a: stats.pareto(a, scale=2), 3.0),
    "a shift": (
        lambda a: dist.TransformedDistribution(dist.Exponential(a), dist.transforms.AffineTransform(1.0, 1.0)),
        lambda a: stats.expon(1, 1 / a),
        0.5,
    ),
}


@pytest.mark.parametrize("kind", COMPONENTS)
def test_a_component_has_no_density_outside_its_support(kind):
    (family, law, truth), rng = COMPONENTS[kind], np.random.default_rng(0)
    y = np.where(rng.random(400) < 0.4, law(truth).rvs(400, rng), rng.normal(size=400))

    @scm(latent=["k"])
    def story():
        a, k = parameter("a", POSITIVE), pyro.sample("k", dist.Bernoulli(parameter("w", SHARE)))
        pyro.sample("y", family(a) if k else dist.Normal(0.0, 1.0))

    def exact(w, a):
        return np.log(w * law(a).pdf(y) + (1 - w) * stats.norm.pdf(y))

    assert_at_maximum(story.fit({"y": y}).parameters, "wa", exact, [0.4, truth])


@pytest.mark.parametrize("family", [dist.Normal, dist.LogNormal])
@pytest.mark.parametrize("switched", [True, False])
def test_a_point_mass_is_not_added_to_a_density(family, switched):
    rng = np.random.default_rng(0)
    spent, z = rng.random(300) < 0.4, rng.normal(0.2, 0.3, 300)

    @scm(latent=["k"] * switched)
    def story():
        w, amount = parameter("w", SHARE), family(parameter("a", WIDE), parameter("s", POSITIVE))
        if not switched:
            pyro.sample("y", dist.ZeroInflatedDistribution(amount, gate=1 - w))
        else:
            pyro.sample("y", amount if pyro.sample("k", dist.Bernoulli(w)) else dist.Delta(torch.tensor(0.0)))

    found = story.fit({"y": spent * (z if family is dist.Normal else np.exp(z))}).parameters
    assert [found[name].value for name in "was"] == pytest.approx(
        [spent.mean(), z[spent].mean(), z[spent].std()], abs=0.01
    )


def test_a_rate_that_a_switch_makes_zero():
    rng = np.random.default_rng(0)
    y = rng.poisson(2.0 * (rng.random(400) < 0.6))

    @scm(latent=["k"])
    def story():
        k = pyro.sample("k", dist.Bernoulli(parameter("w", SHARE)))
        pyro.sample("y", dist.Poisson(k * parameter("a", POSITIVE)))

    def exact(w, a):
        return np.log(w * stats.poisson.pmf(y, a) + (1 - w) * (y == 0))

    assert_at_maximum(story.fit({"y": y}).parameters, "wa", exact, [0.6, 2])


@pytest.mark.parametrize(
    "curve",
    [
        lambda x, a, b: 1 / (1 + (a / x) ** b),
        lambda x, a, b: torch.sigmoid(b * (x.log() - a.log())),
        lambda x, a, b: torch.where(x > 0, 1 / (1 + (b * (a.log() - x.log())).exp()), 0.0),
    ],
)
def test_a_dose_of_zero(curve):
    rng = np.random.default_rng(0)
    x = rng.choice([0, 0.5, 1, 2, 4, 8], 200)
    y = rng.normal(x**1.5 / (2**1.5 + x**1.5), 0.1)

    @scm
    def story():
        dose = pyro.sample("x", dist.Uniform(0.0, 10.0))
        pyro.sample("y", dist.Normal(curve(dose, parameter("a", POSITIVE), parameter("b", POSITIVE)), 0.1))

    found = story.fit({"x": x, "y": y}).parameters
    assert_at_maximum(found, "ab", lambda a, b: stats.norm.logpdf(y, x**b / (a**b + x**b), 0.1), [2, 1.5])


def test_an_outlier_pulls_on_a_logistic_fit_or_is_named():
    rng = np.random.default_rng(0)
    x = rng.normal(size=300)
    y = rng.logistic(size=300) < 8 * x
    x[7], y[7] = -30, True

    def story(link):
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Bernoulli(link(parameter("b", dist.Normal(4.0, 10.0)) * x)))

    found = scm(story).bind(torch.sigmoid).fit({"x": x, "y": y}).parameters
    assert_at_maximum(found, "b", lambda b: special.log_expit((2 * y - 1) * b * x), [2])
    with pytest.raises(CausalError, match=r"Row 7 .* lost to rounding"):
        scm(story).bind(lambda z: 1 / (1 + torch.exp(-z))).fit({"x": x, "y": y})


def disasters(year, count, flat=False):
    k = pyro.param("k", torch.tensor(1900.0)) if flat else pyro.sample("k", dist.Uniform(1851.0, 1961.0))
    early, late = (pyro.sample(name, dist.Exponential(1.0)) for name in ("early", "late"))
    with pyro.plate("years", len(year)):
        pyro.sample("y", dist.Poisson(torch.where(year < k, early, late)), obs=count)


def test_a_change_point_matches_its_conjugate_posterior():
    year = np.arange(1851.0, 1961)
    data = {"year": year, "count": np.random.default_rng(0).poisson(np.where(year < 1890, 3, 1))}
    before, n = 1 + data["count"].cumsum(), 1 + np.arange(1, 111)
    parts = (before, n), (1 + before[-1] - before, 112 - n)
    weights = special.softmax(sum(special.gammaln(shape) - shape * np.log(rate) for shape, rate in parts))
    mean = weights @ (year + 0.5)
    found = scm(disasters).fit(data).parameters
    assert found["k"].value == pytest.approx(mean, abs=0.5)
    assert found["k"].stderr == pytest.approx((weights @ (year + 0.5 - mean) ** 2) ** 0.5, rel=0.25)
    assert found["early"].value == pytest.approx(weights @ (before / n), abs=0.05)
    with pytest.raises(CausalError, match=r"jumps.* a prior on every unknown"):
        scm(disasters).bind(flat=True).fit(data)


def test_a_broken_line_has_no_jump():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, 200)
    y = rng.normal(2 * np.maximum(x - 6, 0), 0.5)

    @scm
    def story():
        x, k = pyro.sample("x", dist.Uniform(0.0, 10.0)), pyro.param("k", torch.tensor(5.0))
        pyro.sample("y", dist.Normal(torch.where(x > k, pyro.param("b", torch.tensor(1.0)) * (x - k), 0.0), 0.5))

    found = story.fit({"x": x, "y": y}).parameters
    assert_at_maximum(found, "bk", lambda b, k: -((y - b * np.maximum(x - k, 0)) ** 2), [2, 6])


def test_a_latent_whose_scale_may_be_zero():
    rng = np.random.default_rng(0)
    y = rng.poisson(np.exp(1 + 0.15 * rng.normal(size=150)))

    @scm(latent=["u"])
    def story():
        u = pyro.sample("u", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Poisson(torch.exp(1 + parameter("s", dist.HalfNormal(1.0)) * u)))

    grid, (knots, weights) = np.linspace(0.001, 1, 300), np.polynomial.hermite_e.hermegauss(31)
    logs = np.log(stats.poisson.pmf(y[:, None], np.exp(1 + grid[:, None, None] * knots)) @ weights).sum(1)
    levels = special.softmax(logs - grid**2 / 2).cumsum()
    interval = story.fit({"y": y}).parameters["s"].interval
    assert interval == pytest.approx(np.interp([0.025, 0.975], levels, grid), abs=0.02)


def test_equal_rows_share_their_integrals():
    rng = np.random.default_rng(0)
    answers = rng.logistic(size=(20_000, 3)) < 1.5 * rng.normal(size=(20_000, 1)) - 0.5

    @scm(latent=["u"])
    def story():
        logit = parameter("a", POSITIVE) * pyro.sample("u", dist.Normal(0.0, 1.0)) + parameter("b", WIDE)
        pyro.sample("y", dist.Bernoulli(logits=logit).expand([3]).to_event(1))

    counts, (knots, weights) = np.bincount(answers.sum(1)), np.polynomial.hermite_e.hermegauss(61)

    def exact(a, b):
        return counts * np.log(stats.binom.pmf(np.arange(4)[:, None], 3, special.expit(a * knots + b)) @ weights)

    assert_at_maximum(story.fit({"y": answers}).parameters, "ab", exact, [1.5, -0.5])


def test_a_cause_in_tiny_units_with_flat_unknowns():
    rng = np.random.default_rng(0)
    x = rng.lognormal(-20, 0.5, 200)
    y = rng.normal(-4e9 + 3e15 * x, 2e6)

    @scm
    def story():
        a, b = (pyro.param(name, torch.tensor(0.0)) for name in "ab")
        s = pyro.param("s", torch.tensor(1.0), constraint=dist.constraints.positive)
        pyro.sample("y", dist.Normal(a + b * pyro.sample("x", dist.LogNormal(-20.0, 0.5)), s))

    found, line = story.fit({"x": x, "y": y}).parameters["b"], stats.linregress(x, y)
    assert (found.value, found.stderr) == pytest.approx((line.slope, line.stderr), rel=0.02)


def test_one_mechanism_that_starts_far_off_does_not_spoil_another():
    rng = np.random.default_rng(729)
    t = rng.random(400) < 0.5
    share = rng.beta(10 * special.expit(t - 0.5), 10 * special.expit(0.5 - t))

    @scm
    def story():
        a, b, c, d, e = (parameter(name, WIDE) for name in "abcde")
        phi, k = parameter("phi", dist.HalfNormal(50.0)), parameter("k", POSITIVE)
        t = pyro.sample("t", dist.Bernoulli(0.5))
        mean = torch.sigmoid(a + b * t)
        share = pyro.sample("share", dist.Beta(mean * phi, (1 - mean) * phi))
        pyro.sample("cost", dist.Gamma(k, k / torch.exp(c + d * t + e * share)))

    found = story.fit({"t": t, "share": share, "cost": rng.gamma(4, np.exp(8 + 0.3 * t + share) / 4)}).parameters
    assert all(abs(found[n].value - v) < 3 * found[n].stderr < 0.6 for n, v in {"b": 1, "c": 8, "d": 0.3}.items())


def test_priors_that_do_not_suit_a_scale():
    def story(prior):
        pyro.sample("y", dist.Normal(0.0, parameter("s", prior)))

    data = {"y": np.random.default_rng(0).normal(0, 300, 100)}
    with pytest.raises(CausalError, match="positive prior"):
        scm(story).bind(WIDE).fit(data)
    bounded = scm(story).bind(dist.Uniform(0.0, 100.0))
    with pytest.raises(CausalError, match="prior of 's' ends"):
        bounded.fit(data)
    assert bounded.fit(data, trust_story=True).parameters["s"].value > 99


def test_a_chance_that_may_leave_its_range():
    @scm
    def story():
        x = pyro.sample("x", dist.Uniform(-10.0, 10.0))
        pyro.sample("y", dist.Bernoulli(0.5 + parameter("b", dist.Normal(0.0, 1.0)) * x))

    fitted = story.fit({"x": [-1, -1, 1, 1] * 25, "y": [0, 1, 0, 1] * 25})
    with pytest.raises(CausalError, match="fails for some units"):
        fitted.do(x=10).mean("y")


def test_runs_computed_again_give_the_answers_of_new_ones(monkeypatch):
    @scm
    def story():
        a, table = parameter("a", SHARE), parameter("table", WIDE.expand([2]).to_event(1)).clone()
        table[1] += table[0]
        t = pyro.sample("t", dist.Bernoulli(a))
        pyro.sample("y", dist.Normal(table[t.long()], parameter("s", POSITIVE) if t else a))

    rng = np.random.default_rng(0)
    fitted = story.fit({"t": rng.random(200) < 0.5, "y": rng.normal(1, 0.5, 200)})
    quick = fitted.condition(y=1.5).mean("t")
    monkeypatch.setattr(redrawn, "_runs", lambda *_: ())
    slow = fitted.condition(y=1.5).mean("t")
    assert (quick.value, quick.stderr) == pytest.approx((slow.value, slow.stderr)) and quick.stderr > 0.01


def test_a_large_hierarchy_whose_scale_is_near_zero():
    rng = np.random.default_rng(0)
    group, y = rng.integers(8, size=20_000), rng.normal(50, 1, 20_000)

    @scm
    def story():
        means = parameter(
            "means",
            dist.Normal(parameter("mu", dist.Normal(0.0, 100.0)), parameter("tau", POSITIVE)).expand([8]).to_event(1),
        )
        pyro.sample(
            "y", dist.Normal(means[pyro.sample("group", dist.Categorical(torch.ones(8)))], parameter("s", POSITIVE))
        )

    counts, grid = np.bincount(group), np.linspace(1e-4, 0.3, 1000)
    means, precision = np.bincount(group, y) / counts, 1 / (grid[:, None] ** 2 + y.var() / counts)
    centred = means - (precision @ means / precision.sum(1))[:, None]
    weights = special.softmax(((np.log(precision) - precision * centred**2).sum(1) - np.log(precision.sum(1))) / 2)
    tau = story.fit({"group": group, "y": y}).parameters["tau"]
    assert tau.value == pytest.approx(weights @ grid, rel=0.15)
    assert tau.interval[1] == pytest.approx(np.interp(0.975, weights.cumsum(), grid), rel=0.25)
