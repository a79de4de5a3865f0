"""Curves, notebook HTML and `show`."""

import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
from pytest import approx

from causalppl import CausalError, CausalGraph, estimate, load, parameter, scm, show


@scm
def line():
    z = pyro.sample("z", dist.Normal(0.0, 1.0))
    x = pyro.sample("x", dist.Normal(z, 1.0))
    pyro.sample("y", dist.Normal(2 * x + z, 1.0))


def values(curve):
    return [estimate.value for estimate in curve.values()]


def test_the_three_answers_for_covid():
    curves = load("covid").compare("treatment", "death", facts={"treatment": "A", "death": 1})
    assert list(curves["see"]) == ["A", "B"]
    expected = [[0.16, 0.19091], [0.19390, 0.12927], [1, 2 / 3]]
    assert np.array([values(curves[kind]) for kind in ("see", "do", "imagine")]) == approx(np.array(expected), abs=1e-5)
    panel = curves.plot().axes[0]
    assert np.array([drawn.get_ydata() for drawn in panel.lines]) == approx(np.array(expected), abs=1e-5)
    with pytest.raises(CausalError, match="Did you mean 'imagine'"):
        curves["imagin"]


def test_the_three_lines_of_a_linear_story():
    curves, x = line.compare("x", "y", np.array([2, -1, 0])), np.array([2, -1, 0])
    for kind, truth in {"see": 2.5 * x, "do": 2 * x, "imagine": 2 * x + 1}.items():  # Those with x=2 have E z = 1.
        assert values(curves[kind]) == approx(truth, abs=0.04)
    assert list(curves.plot().axes[0].lines[0].get_xdata()) == [-1, 0, 2]


def test_a_dose_response_is_among_the_units_described():
    curve = line.dose_response("x", "y")["do"]
    assert list(curve) == approx(np.linspace(-1.96, 1.96, 9) * 2**0.5, abs=0.15)
    assert values(curve) == approx(2 * np.array(list(curve)), abs=0.02)
    assert all(dose == round(dose, 3) for dose in curve)
    unit = line.condition(z=1, x=0, y=3)
    assert values(unit.dose_response("x", "y", range(3))["do"]) == approx([3, 5, 7])


def test_default_doses_of_discrete_treatments():
    @scm
    def story():
        rare, count = pyro.sample("rare", dist.Bernoulli(1e-6)), pyro.sample("count", dist.Poisson(40.0))
        pyro.deterministic("y", rare + count)

    assert list(story.dose_response("rare", "y")["do"]) == [0, 1]
    curve = story.do(rare=0).dose_response("count", "y")["do"]
    assert len(curve) == 9 and values(curve) == list(curve) == [round(dose) for dose in curve]


def test_the_band_after_a_fit_is_that_of_least_squares():
    @scm
    def story():
        a, b = (parameter(name, dist.Normal(0.0, 1e3)) for name in "ab")
        pyro.sample("y", dist.Normal(a + b * pyro.sample("x", dist.Normal(0.0, 1.0)), 1.0))

    x, noise = np.random.default_rng(0).normal(size=(2, 30))
    fitted = story.fit({"x": x, "y": x + noise})
    curves = fitted.dose_response("x", "y", [-3, 0, 3])
    rows, new = np.vander(x, 2), np.vander([-3, 0, 3], 2)
    stderr = np.sqrt(np.diag(new @ np.linalg.inv(rows.T @ rows) @ new.T))
    band = curves.plot().axes[0].collections[0].get_paths()[0].vertices
    assert [np.ptp(band[band[:, 0] == dose, 1]) for dose in (-3, 0, 3)] == approx(2 * 1.96 * stderr, rel=0.1)
    assert {"a", "b", "95% interval"} <= set(Page(fitted).texts)


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda: line.dose_response("xx", "y"), "Did you mean 'x'"),
        (lambda: line.dose_response("x", "y", 3), "list of numbers"),
        (lambda: line.dose_response("x", "y", []), "list of numbers"),
        (lambda: line.condition_each({"z": [0, 1]}).dose_response("x", "y"), "one group of units"),
        (lambda: load("deep_generative").dose_response("darkness", "image", [1], n=200).plot(), "is a vector"),
    ],
)
def test_curves_refuse(ask, message):
    with pytest.raises(CausalError, match=message):
        ask()


class Page(HTMLParser):
    def __init__(self, thing):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(thing._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data)


def test_users_text_stays_text():
    name, state = "<script>\"x'&amp;$\\frac$", "</td><i>風"

    @scm(states={name: ["no", state]})
    def story():
        """<script>alert(1)</script>"""
        m = pyro.sample("m", dist.Normal(pyro.sample(name, dist.Bernoulli(0.5)), 1.0))
        pyro.sample("y", dist.Normal(m, 1.0))

    units, curves = story.sample(300, seed=0), story.compare(name, "y", n=500)
    effect = estimate(CausalGraph([(name, "y")]), units.to_pandas(), name, "y")
    things = [story.do({name: state}), units, curves, effect, story.distribution(name), story.mediation(name, "y", "m")]
    for thing in things:
        page = Page(thing)
        assert page.tags <= {"p", "b", "span", "small", "img", "table", "thead", "tbody", "tr", "th", "td"}
        assert name in "".join(page.texts) and all(text.count("$") < 2 for text in page.texts)
    curves.plot().canvas.draw()  # Matplotlib would fail on the name as mathematics.


def test_what_the_html_says():
    covid = load("covid")
    assert Page(covid.do(treatment="B").mean("death")).texts[3:] == ["E[death | do(treatment=B)]", "0.12927", "exact"]
    assert "A 0.0%, B 100.0%" in Page(covid.do(treatment="B").sample(10)).texts
    assert "img" in Page(covid).tags and "No graph" in "".join(Page(load("nhefs")).texts)
    long = scm(lambda: pyro.sample("k", dist.Binomial(100, 0.5))).distribution("k")
    assert "Only the first 60 rows are shown." in Page(long).texts


def test_show_in_a_script_prints_and_writes_pictures(tmp_path):
    code = "from causalppl import CausalGraph, show\nfrom matplotlib import pyplot\n"
    (tmp_path / "mine.py").write_text(code + "show('hi', CausalGraph([('a', 'b')]), pyplot.figure())")
    out = subprocess.run([sys.executable, "mine.py"], cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert out.replace("\\", "/").splitlines() == ["hi", "a -> b", "[pictures/mine-1.svg]", "[pictures/mine-2.svg]"]
    assert all("<svg" in (tmp_path / "pictures" / f"mine-{i}.svg").read_text() for i in (1, 2))


def test_show_prints_a_frame_whatever_its_columns_are_called(capsys):
    show(frame := pd.DataFrame({"summary": [1], "savefig": [2], "_repr_svg_": [3]}))
    assert capsys.readouterr().out == f"{frame}\n"


@pytest.mark.parametrize("seen", [{}, {"y": 2.0}])
@pytest.mark.parametrize("count", [3, 9])
def test_a_curve_has_the_answers_of_its_single_queries(seen, count):
    @scm
    def story():
        z = pyro.sample("z", dist.Normal(0.0, 1.0).expand([100]).to_event(1)).mean()
        x = pyro.sample("x", dist.Normal(z, 1.0))
        pyro.sample("y", dist.Normal(x * pyro.sample("slope", dist.Laplace(x + z, 1.0)), 1.0))

    doses, units = np.linspace(0, 1, count).tolist(), story.condition(seen) if seen else story
    curve = units.dose_response("x", "y", doses, n=1000)["do"]
    for dose in doses[:2] + doses[-1:]:
        alone = (units.counterfactual if seen else units.do)(x=dose).mean("y", n=1000)
        assert (curve[dose].value, curve[dose].stderr) == approx((alone.value, alone.stderr))
        assert (curve[dose].label, curve[dose].assumptions) == (alone.label, alone.assumptions)
