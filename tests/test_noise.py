import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from helpers import assert_batched_equals_loop, close, normal
from pyro.distributions import transforms
from scipy import stats

from causalppl import CausalError, Coupling, register_coupling, scm
from causalppl.inference.couplings import share_gumbels, share_uniform
from causalppl.program.noise import coupling_of, is_discrete

P = torch.tensor([0.5, 0.3, 0.2])
with torch.random.fork_rng():
    torch.manual_seed(0)
    SPLINE, AUTOREGRESSIVE = transforms.spline(2), transforms.affine_autoregressive(2)
    CONDITIONAL = transforms.conditional_spline(2, context_dim=1)


class Triangle(dist.TorchDistribution):
    """It has a cdf and no inverse."""

    arg_constraints = {}  # noqa: RUF012
    support = dist.constraints.unit_interval

    def __init__(self, power):
        self.power = power
        super().__init__(validate_args=False)

    def sample(self, shape=()):
        return torch.rand(shape) ** (1 / self.power)

    def cdf(self, value):
        return value**self.power

    def log_prob(self, value):
        return self.power.log() + (self.power - 1) * value.log()


def pair(t):
    return dist.Normal(torch.zeros(2), t).to_event(1)


# Each family as a function of one positive parameter.
FAMILIES = {
    "Normal": lambda t: dist.Normal(t, t),
    "LogNormal": lambda t: dist.LogNormal(t, 0.5),
    "Uniform": lambda t: dist.Uniform(-t, 2 * t),
    "Exponential": dist.Exponential,
    "HalfNormal": dist.HalfNormal,
    "HalfCauchy": dist.HalfCauchy,
    "Cauchy": lambda t: dist.Cauchy(t, t),
    "Laplace": lambda t: dist.Laplace(t, t),
    "Gumbel": lambda t: dist.Gumbel(t, t),
    "Logistic": lambda t: dist.Logistic(t, t),
    "StudentT": lambda t: dist.StudentT(3 * t, t, t),
    "Gamma": lambda t: dist.Gamma(t, 2 * t),
    "Chi2": dist.Chi2,
    "InverseGamma": lambda t: dist.InverseGamma(3 * t, t),
    "Beta": lambda t: dist.Beta(t, 3.0),
    "Weibull": lambda t: dist.Weibull(t, 2 * t),
    "Pareto": lambda t: dist.Pareto(t, 3 * t),
    "FisherSnedecor": lambda t: dist.FisherSnedecor(4 * t, 9.0),
    "Kumaraswamy": lambda t: dist.Kumaraswamy(t, 2.0),
    "SoftLaplace": lambda t: dist.SoftLaplace(t, t),
    "Triangle": Triangle,
    "Bernoulli": lambda t: dist.Bernoulli(t / 4),
    "Bernoulli logits": lambda t: dist.Bernoulli(logits=t),
    "Binomial": lambda t: dist.Binomial(9, t / 4),
    "Poisson": lambda t: dist.Poisson(3 * t),
    "Poisson large": lambda t: dist.Poisson(1e4 * t),
    "Geometric": lambda t: dist.Geometric(t / 8),
    "NegativeBinomial": lambda t: dist.NegativeBinomial(t, 0.7),
    "GammaPoisson": lambda t: dist.GammaPoisson(t, 0.3),
    "BetaBinomial": lambda t: dist.BetaBinomial(t, 2.0, 8),
    "ZeroInflatedPoisson": lambda t: dist.ZeroInflatedPoisson(2 * t, gate=t / 5),
    "OrderedLogistic": lambda t: dist.OrderedLogistic(t, torch.tensor([0.0, 1.0, 2.5])),
    "Categorical": lambda t: dist.Categorical(P**t),
    "OneHotCategorical": lambda t: dist.OneHotCategorical(logits=P * t),
    "MultivariateNormal": lambda t: dist.MultivariateNormal(t * P[:2], torch.eye(2) * t + 0.5),
    "LowRank": lambda t: dist.LowRankMultivariateNormal(t * P, P[:, None], P),
    "to_event": lambda t: dist.Gamma(t * P + 1, 1.0).to_event(1),
    "expand and mask": lambda t: dist.Categorical(P**t).mask(False).expand([2]).to_event(1),
    "affine": lambda t: dist.TransformedDistribution(dist.Gamma(2.0, 1.0), transforms.AffineTransform(t, -t)),
    "spline": lambda t: dist.TransformedDistribution(pair(t), [SPLINE]),
    "conditional spline": lambda t: dist.TransformedDistribution(pair(1.0), [CONDITIONAL.condition(t[None])]),
    "autoregressive": lambda t: dist.TransformedDistribution(pair(t), [AUTOREGRESSIVE]),
}
UNCOUPLED = {
    "Dirichlet": lambda t: dist.Dirichlet(P + t),
    "Multinomial": lambda t: dist.Multinomial(7, P**t),
    "MixtureSameFamily": lambda t: dist.MixtureSameFamily(dist.Categorical(P), dist.Normal(20 * P * t, 1.0)),
    "FoldedDistribution": lambda t: dist.FoldedDistribution(dist.Normal(t, 1.0)),
    "VonMises": lambda t: dist.VonMises(0.0, t),
}


def story_of(family):
    return scm(lambda: pyro.sample("y", family(pyro.sample("t", dist.Uniform(1.0, 2.0)))))


def assert_same_law(first, second):
    for a, b in zip(*(x.double().reshape(len(x), -1).T.numpy() for x in (first, second)), strict=True):
        assert stats.ks_2samp(a, b, method="asymp").pvalue > 1e-4


@pytest.mark.parametrize("name", [*FAMILIES, *UNCOUPLED])
def test_values_follow_the_family(name):
    family = (FAMILIES | UNCOUPLED)[name]
    model = story_of(family)
    pyro.set_rng_seed(0)
    reference = family(torch.tensor(1.5)).sample((3000,))
    assert_same_law(model.do(t=1.5).sample(3000)["y"], reference)
    assert model.do(t=1.5).sample(1)["y"].dtype == reference.dtype
    assert not assert_batched_equals_loop(model, size=20)


@pytest.mark.parametrize("name", FAMILIES)
def test_contract(name):
    """The noise of a draw is standard normal and gives the draw back, and its score is torch's."""
    pyro.set_rng_seed(0)
    d = FAMILIES[name](torch.tensor(1.5))
    coupling = coupling_of(d)
    with torch.no_grad(), pyro.validation_enabled(False):
        d = FAMILIES[name](torch.tensor(1.5))
        values, fresh = d.sample((3000,)), torch.randn(3000, *coupling.shape(d))
        noise = coupling.noise(d, values, fresh)
        assert_same_law(noise, torch.randn(noise.shape))
        torch.testing.assert_close(coupling.value(d, noise), values, rtol=1e-3, atol=0 if is_discrete(d) else 1e-4)
        if "mask" not in name:
            scores = coupling.log_prob(d, values).reshape(3000, -1).sum(1)
            torch.testing.assert_close(scores.float(), d.log_prob(values).float(), rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("name", FAMILIES)
def test_counterfactuals_average_to_the_intervention(name):
    model = story_of(FAMILIES[name])
    facts = model.do(t=1.1).sample(2000, seed=0)["y"]
    units = model.condition(t=1.1).condition_each({"y": facts})
    assert_same_law(units.counterfactual(t=1.9).sample(1, seed=1)["y"][0], model.do(t=1.9).sample(2000, seed=2)["y"])
    assert torch.equal(units.counterfactual(t=1.1).sample(1, seed=1)["y"][0], facts)


@pytest.mark.parametrize(
    ("name", "seen", "law"),
    [
        ("Gamma", 60.0, lambda t: stats.gamma(t, scale=0.5 / t)),
        ("Gamma", 1e-20, lambda t: stats.gamma(t, scale=0.5 / t)),
        ("Beta", 0.9999, lambda t: stats.beta(t, 3)),
        ("StudentT", -1e6, lambda t: stats.t(3 * t, t, t)),
        ("Laplace", 200.0, lambda t: stats.laplace(t, t)),
        ("Exponential", 300.0, lambda t: stats.expon(scale=1 / t)),
        ("Normal", 25.0, lambda t: stats.norm(t, t)),
    ],
)
def test_far_tails_keep_their_quantile(name, seen, law):
    upper = law(1).sf(seen) < 0.5
    truth = law(1.25).isf(law(1).sf(seen)) if upper else law(1.25).ppf(law(1).cdf(seen))
    answer = story_of(FAMILIES[name]).condition(t=1, y=seen).counterfactual(t=1.25).mean("y")
    assert answer.value == pytest.approx(truth, rel=1e-5)


def test_a_count_far_in_the_tail():
    moved = story_of(FAMILIES["Poisson"]).condition(t=1, y=60).counterfactual(t=1.5).sample(200, seed=0)["y"].numpy()
    assert (stats.poisson.sf(moved, 4.5) < stats.poisson.sf(59, 3)).all()
    assert (stats.poisson.sf(moved - 1, 4.5) > stats.poisson.sf(60, 3)).all()


@pytest.mark.parametrize("name", UNCOUPLED)
def test_a_family_without_coupling_is_refused_by_name(name):
    model = story_of(UNCOUPLED[name])
    seen = model.sample(1, seed=0)["y"][0]
    with pytest.raises(CausalError, match=name):
        model.condition(y=seen).counterfactual(t=1.5).mean("y")
    assert model.effect("t", "y", 1.9, 1.1, n=300).assumptions == ()
    assert 1 < model.condition(y=seen).mean("t", n=300).value < 2


def test_a_subclass_keeps_its_own_sampler():
    class Folded(dist.Normal):
        def sample(self, shape=()):
            return super().sample(shape).abs()

    close(scm(lambda: pyro.sample("y", Folded(0.0, 1.0))).mean("y"), math.sqrt(2 / math.pi))


def test_users_register_their_own():
    class Shifted(dist.TorchDistribution):
        arg_constraints = {}  # noqa: RUF012
        support = dist.constraints.real

        def __init__(self, loc):
            self.loc = loc
            super().__init__(loc.shape)

        def sample(self, shape=()):
            return self.loc + torch.randn(shape)

        def log_prob(self, value):
            return -0.5 * (value - self.loc) ** 2 - 0.5 * math.log(2 * math.pi)

    class Additive(Coupling):
        name = "keeps its offset"

        def value(self, d, noise):
            return d.loc + noise

        def noise(self, d, value, fresh):
            return value - d.loc

    model = scm(lambda: pyro.sample("y", Shifted(normal("x"))))
    with pytest.raises(CausalError, match="Shifted"):
        model.condition(x=0, y=1).counterfactual(x=2).mean("y")

    class TooWide(Additive):
        def value(self, d, noise):
            return d.loc + 2 * noise

    register_coupling(Shifted, TooWide())
    with pytest.raises(CausalError, match="does not give the values"):
        model.mean("y")
    register_coupling(Shifted, Additive())
    answer = model.condition(x=0, y=1).counterfactual(x=2).mean("y")
    close(answer, 3)
    assert answer.assumptions == ("'y' keeps its offset",)


@pytest.mark.parametrize("seed", range(6))
def test_joint_tables_equal_simulation(seed):
    rng = np.random.default_rng(seed)
    p, q = rng.dirichlet(np.ones(4), 2) * (rng.random((2, 4)) > 0.2) + [1e-3, 0, 0, 0]
    p, q = p / p.sum(), q / q.sum()
    gumbel, uniform = rng.gumbel(size=(200_000, 4)), rng.random(200_000)
    with np.errstate(divide="ignore"):
        by_gumbel = [(np.log(r) + gumbel).argmax(1) for r in (p, q)]
    by_uniform = [np.searchsorted(r.cumsum(), uniform) for r in (p, q)]
    for joint, (a, b) in ((share_gumbels(p, q), by_gumbel), (share_uniform([p, q]), by_uniform)):
        np.testing.assert_allclose(joint.ravel(), np.bincount(4 * a + b, minlength=16) / len(a), atol=5e-3)
        np.testing.assert_allclose([joint.sum(1), joint.sum(0)], [p, q], atol=1e-12)


COUNTS = {
    "Poisson": (dist.Poisson, stats.poisson),
    "Binomial": (lambda t: dist.Binomial(300, t / 200), lambda t: stats.binom(300, t / 200)),
    "Binomial, few trials": (lambda t: dist.Binomial(3, t / 200), lambda t: stats.binom(3, t / 200)),
    "Geometric": (lambda t: dist.Geometric(t / 200), lambda t: stats.geom(t / 200, -1)),
    "NegativeBinomial": (lambda t: dist.NegativeBinomial(t, 0.75), lambda t: stats.nbinom(t, 0.25)),
    "BetaBinomial": (lambda t: dist.BetaBinomial(t, 0.5, 12), lambda t: stats.betabinom(12, t, 0.5)),
    "BetaBinomial, many trials": (lambda t: dist.BetaBinomial(t, 40.0, 250), lambda t: stats.betabinom(250, t, 40)),
}


@pytest.mark.parametrize("name", COUNTS)
def test_counts_are_scipys_quantiles(name):
    family, law = COUNTS[name]
    rng = np.random.default_rng(0)
    t, z = 200 * rng.random(3000) ** 2, rng.uniform(-5.5, 5.5, 3000)
    coupling = coupling_of(d := family(torch.from_numpy(t)))
    counts = coupling.value(d, torch.from_numpy(z))
    assert (law(t).cdf(counts) >= stats.norm.cdf(z)).all() and (law(t).cdf(counts - 1) < stats.norm.cdf(z)).all()
    np.testing.assert_allclose(coupling.log_prob(d, counts), law(t).logpmf(counts), rtol=1e-7, atol=1e-9)


def test_an_outbreak_can_die_out():
    @scm
    def outbreak():
        first = pyro.sample("first", dist.Poisson(1.0))
        pyro.sample("second", dist.NegativeBinomial(first, pyro.sample("spread", dist.Uniform(0.1, 0.9))))

    close(outbreak.do(spread=0.5).mean("second"), 1)
    close(outbreak.condition(spread=0.5, second=0).mean("first"), 0.5)
    assert outbreak.condition(first=0, spread=0.5, second=0).counterfactual(spread=0.8).mean("second").value == 0
    close(outbreak.condition(first=0, spread=0.5, second=0).counterfactual(first=2).mean("second"), 2)


@pytest.mark.parametrize(
    ("family", "mean"),
    [
        (lambda t: dist.GammaPoisson(3e17 * t, 1e17), 3),
        (lambda t: dist.NegativeBinomial(1e17 * t, logits=torch.tensor(-38.0)), 1e17 * math.exp(-38)),
        (lambda t: dist.Geometric(1e-20 * t), 1e20),
        (lambda t: dist.Dirichlet(torch.tensor([1e-4, 9e-4]) * t), [0.1, 0.9]),
    ],
)
def test_extreme_parameters(family, mean):
    close(story_of(family).do(t=1).mean("y", n=4000), mean)
    coupling = coupling_of(d := family(torch.ones(())))
    noise = torch.randn(4000, *coupling.shape(d), generator=torch.Generator().manual_seed(0))
    np.testing.assert_allclose(coupling.value(d, noise).mean(0), mean, rtol=0.15)


@pytest.mark.parametrize(
    ("d", "seen"),
    [
        (dist.Laplace(0.0, 1e-3), 0.9),
        (dist.Pareto(1.0, 50.0), 1e10),
        (dist.Binomial(5, logits=50.0), 4.0),
        (dist.NegativeBinomial(3.0, logits=-50.0), 1.0),
        (dist.Geometric(logits=50.0), 1.0),
    ],
)
def test_unlikely_evidence_is_not_impossible(d, seen):
    seen = torch.tensor(seen)
    np.testing.assert_allclose(coupling_of(d).log_prob(d, seen), d.log_prob(seen), rtol=1e-5)


def test_a_shifted_count_is_recognised_despite_rounding():
    d = dist.TransformedDistribution(dist.Poisson(3.0), transforms.AffineTransform(1000.0, 0.1))
    scores = coupling_of(d).log_prob(d, torch.tensor([1000.1, 1000.2, 1000.3, 1000.35]))
    np.testing.assert_allclose(scores, stats.poisson.logpmf([1, 2, 3, 3.5], 3))


@pytest.mark.parametrize("family", [dist.Poisson, dist.Chi2, lambda t: dist.BetaBinomial(t, 1.0, 5)])
def test_a_rare_bad_parameter_is_reported_by_the_story(family):
    with pytest.raises(ValueError, match="Expected parameter"):
        scm(lambda: pyro.sample("y", family(3 + normal("x")))).sample(5000, seed=0)
