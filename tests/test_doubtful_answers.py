"""Questions whose obvious reading is easy to get silently wrong."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from helpers import close, coin, normal
from pyro import poutine

from causalppl import CausalError, do, load, scm

covid = load("covid")
CHOSEN = {"B", "c"}
COSTS = {"A": 1.0, "B": 3.0, "not offered here": 9.0}


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda treatment: treatment in {"b"}, "Did you mean 'B'"),
        (lambda treatment: treatment in {"b"} or treatment == "A", "Did you mean 'B'"),
        (lambda treatment: treatment in CHOSEN, "No state 'c'"),
        (lambda treatment: {"a": 1.0}.get(treatment, 0.0), "Did you mean 'A'"),
        (lambda treatment: {"A": 0, "b": 1}[treatment], "Did you mean 'B'"),
        (lambda treatment, severe: (treatment, severe) in {("b", 1)}, "Did you mean 'B'"),
        (lambda treatment: treatment.item() in {"B"}, "Use treatment itself"),
        (lambda treatment: treatment.item() in {"b"}, "Did you mean 'B'"),
        (lambda treatment: str(treatment) == "b", "Did you mean 'B'"),
        (lambda treatment: f"{treatment}" in {"b"}, "Did you mean 'B'"),
        (lambda severe: severe in {"yes"}, "no named states"),
    ],
)
def test_a_key_that_could_never_match_is_refused(function, message):
    with pytest.raises(CausalError, match=message):
        covid.mean(function)


def test_keys_that_match_still_do():
    treated = 550 / 2050
    assert covid.mean(lambda treatment: COSTS[treatment]).value == pytest.approx(1 + 2 * treated)
    assert covid.mean(lambda treatment: COSTS[str(treatment)]).value == pytest.approx(1 + 2 * treated)
    assert covid.prob(lambda treatment: treatment.item() in {1}).value == pytest.approx(treated)
    assert covid.mean(lambda treatment: COSTS["B"] * (treatment in {"B"})).value == pytest.approx(3 * treated)


def test_a_misspelt_key_in_a_policy_or_evidence_is_refused():
    for model in (
        covid.do(death=lambda treatment: treatment in {"b"}),
        covid.condition(treatment=lambda treatment: treatment in {"A", "b"}),
    ):
        with pytest.raises(CausalError, match="Did you mean 'B'"):
            model.mean("death")
    with pytest.raises(CausalError, match="Did you mean 'B'"):
        covid.do(death=lambda treatment: treatment in {"b"})()


def test_truth_values_count():
    def story():
        return coin("a", 0.5), coin("b", 0.25), normal("y")

    def tally(a, b):
        count = a > 0
        count += b > 0
        return count

    model = scm(story)
    for function, mean in [
        (lambda a, b: (a > 0) + (b > 0), 0.75),
        (tally, 0.75),
        (lambda a, b: (a > 0) + (b > 0) == 2, 0.125),
        (lambda a, b: (a > 0) - (b > 0), 0.25),
        (lambda b: -(b == 0), -0.75),
        (lambda a: True + (a > 0), 1.5),
    ]:
        assert model.mean(function).value == pytest.approx(mean)
    assert do(story, a=1, b=1, y=lambda a, b: (a > 0) + (b > 0))()[2] == 2
    with pytest.raises(CausalError, match="true or false"):
        model.prob(lambda a, b: (a > 0) + (b > 0))


def test_one_run_refuses_evidence_that_no_run_can_give():
    model = scm(lambda rate: normal("y", coin("x") + pyro.sample("wait", dist.Exponential(rate))))
    assert model.condition(x=1).condition(x=1)(1.0).isfinite()
    for seen, message in [
        (model.condition(x=1).condition(x=0), "two different values"),
        (model.condition(x=2), "cannot be 2"),
        (model.condition(wait=-1.0), "cannot be -1"),
        (model.condition(weight=1.0), "No variable 'weight'"),
    ]:
        with pytest.raises(CausalError, match=message):
            seen(1.0)


def test_a_run_that_cannot_give_the_evidence_weighs_nothing():
    @scm
    def story():
        x = coin("x")
        pyro.sample("y", dist.Uniform(x, x + 1))
        if x:
            coin("w")

    for evidence in ({"y": 1.5}, {"w": 1}):
        runs = (story.condition(evidence, x=x) for x in (0, 1))
        traces = [poutine.trace(run).get_trace() for run in runs]
        assert [float(trace.log_prob_sum().exp()) for trace in traces] == pytest.approx([0, 0.25])


NEARLY_ONE = torch.tensor([0.999999, 0.9999998])


@pytest.mark.parametrize(
    ("law", "failures"),
    [
        (lambda z: dist.Bernoulli(1 - 3e-10 if z else 1 - 1e-9), (1e-9, 3e-10)),
        (lambda z: dist.Bernoulli(1 - torch.tensor([1e-9, 3e-10])[int(z)]), (1e-9, 3e-10)),
        (lambda z: dist.Bernoulli(torch.where(z > 0, 1 - 3e-10, 1 - 1e-9)), (1e-9, 3e-10)),
        (lambda z: dist.Bernoulli(1 - 1e-9 * (1 + z)), (1e-9, 2e-9)),
        (lambda z: dist.Bernoulli(torch.sigmoid(16 + 4 * z)), (math.exp(-16), math.exp(-20))),
        (lambda z: dist.Bernoulli(NEARLY_ONE[int(z)]), (1e-6, 2e-7)),
        (lambda z: dist.Binomial(2, torch.sigmoid(16 + z)), (math.exp(-32), math.exp(-34))),
        (
            lambda z: dist.Categorical(torch.stack([1 - (p := torch.sigmoid(20 + z)), p])),
            (math.exp(-20), math.exp(-21)),
        ),
    ],
)
def test_chances_near_one_keep_their_complement(law, failures):
    model = scm(lambda: pyro.sample("x", law(coin("z"))))
    assert model.prob({"x": 0}).value == pytest.approx(sum(failures) / 2, rel=1e-5, abs=0)
    assert model.condition(x=0).mean("z").value == pytest.approx(failures[1] / sum(failures), rel=1e-5)


def test_weights_near_one_keep_their_complement():
    model = scm(lambda: coin("x", torch.sigmoid(18 + normal("z"))))
    close(model.condition(x=0).mean("z"), -1)


def contaminated(chance, wild):
    @scm
    def story():
        x, outlier = normal("x"), coin("outlier", chance)
        normal("seen", pyro.sample("y", wild(x) if outlier else dist.Normal(x, 1.0)))

    return story


@pytest.mark.parametrize("chance", [1e-2, 1e-3, 1e-6])
def test_a_rare_cauchy_leaves_no_mean(chance):
    model = contaminated(chance, lambda x: dist.Cauchy(x, 1.0))
    for asked in (model, model.condition(x=1)):
        with pytest.raises(CausalError, match="heavy"):
            asked.mean("y")
    close(model.effect("x", "y"), 1, slack=1e-4)
    close(model.condition(seen=0).mean("y"), 0)
    close(model.mean(lambda y: y.clamp(-100, 100)), 0)


def test_a_story_that_runs_unit_by_unit_is_searched_for_rare_states_too():
    @scm
    def story():
        normal("loss", math.tanh(normal("x")) + 1e6 * coin("flood", 1e-5))

    answer = story.mean("loss", n=1500)
    assert abs(answer.value - 10) < 4 * answer.stderr < 25


def test_a_sample_can_be_evidence_under_its_own_seed():
    @scm
    def story():
        coin("y", torch.sigmoid(2 * normal("x")))

    facts = story.sample(4000, seed=0)
    imagined = story.condition_each(facts).counterfactual(x=0).sample(1, seed=0)["y"][0]
    high = (facts["y"] == 1) & (facts["x"] > 0)
    assert abs(imagined[high].mean() - (0.5 / torch.sigmoid(2 * facts["x"][high])).mean()) < 0.04


def test_tails_that_leave_a_mean_are_answered():
    model = contaminated(0.5, lambda x: dist.StudentT(3.0, x, 1.0))
    close(model.mean("y"), 0)
    close(model.mean(lambda y: 0.001 * y.sign() + (y - 2000).relu()), 0)


@pytest.mark.parametrize("rows", [3, 3000])
@pytest.mark.parametrize("chance", [1, 1e-5])
def test_a_heavy_tail_in_the_last_row_alone_is_refused(rows, chance):
    @scm
    def story():
        x, outlier = normal("x"), coin("outlier", chance)
        pyro.sample("y", dist.Cauchy(x, 1.0) if outlier and x > 2 else dist.Normal(x, 1.0))

    x = torch.linspace(-2, 1.9, rows)
    assert (abs(story.condition_each({"x": x}).mean("y", n=400).value - x.numpy()) < 0.3).all()
    x[-1] = 3
    with pytest.raises(CausalError, match="heavy"):
        story.condition_each({"x": x}).mean("y", n=None if rows == 3 else 400)


@pytest.mark.parametrize(("rows", "n"), [(7, None), (1000, 300)])
def test_a_ratio_has_no_mean_in_any_row(rows, n):
    model = scm(lambda: pyro.deterministic("ratio", normal("top") / normal("bottom", 10 * normal("x"))))
    x = torch.linspace(2, 3, rows)
    close(model.condition_each({"x": x}).mean("ratio", n=n), 0, slack=0.005)
    x[-1] = 0
    with pytest.raises(CausalError, match="heavy"):
        model.condition_each({"x": x}).mean("ratio", n=n)


def test_a_ratio_has_no_mean_in_any_element():
    model = scm(lambda: pyro.deterministic("ratio", 1 / normal("bottom", 20.0 * (torch.arange(9) < 8))))
    with pytest.raises(CausalError, match="heavy"):
        model.mean("ratio")


def test_skewed_rows_and_sharp_evidence_are_no_heavy_tails():
    x = torch.linspace(-1, 1, 300)
    skewed = scm(lambda: pyro.sample("y", dist.LogNormal(normal("x"), 1.5))).condition_each({"x": x})
    assert (skewed.mean("y", n=1000).value / (x + 1.125).exp().numpy()).mean() == pytest.approx(1, abs=0.02)
    sharp = scm(lambda: normal("y", pyro.sample("t", dist.StudentT(30.0)) + normal("u", 0.0, 10.0), 0.5))
    assert abs(sharp.condition_each({"y": x}).mean("t", n=200).value.mean()) < 0.03


@pytest.mark.parametrize("first", [dist.Normal(-3.0, 1.0), dist.Bernoulli(0.01)])
def test_a_story_raises_for_the_last_row_too(first):
    @scm
    def story():
        x, z = pyro.sample("x", first), coin("z")
        coin("y", 0.2 + z / 2)
        if x > 0.5 and z:
            raise KeyError("too large")

    x = torch.linspace(-1, 0, 500) * isinstance(first, dist.Normal)
    close(story.condition_each({"x": x}).mean("y", n=1000), 0.45)
    x[-1] = 1
    with pytest.raises(KeyError):
        story.condition_each({"x": x}).mean("y", n=1000)
