import json

import numpy as np
import pandas
import pyro
import pyro.distributions as dist
import pytest
from matplotlib import pyplot
from scipy.signal import lfilter

from causalppl import CausalError, CausalGraph, check, load, scm

EDGES = [("a", "b"), ("a", "c"), ("b", "d"), ("c", "d"), ("d", "e")]


def rows(rng, n=1500):
    a, *noise = rng.normal(size=(5, n))
    b, c = a**2 + noise[0], a + noise[1] > 0
    d = np.tanh(b) + 2 * c + 0.7 * noise[2]
    return {"a": a, "b": b, "c": np.where(c, "on", "off"), "d": d, "e": np.sin(d) + 0.5 * noise[3]}


def test_a_true_graph_seldom_raises_an_alarm():
    rng = np.random.default_rng(0)
    reports = [check(CausalGraph(EDGES), rows(rng, 300)) for _ in range(60)]
    assert sum(not report for report in reports) <= 7
    assert all(len(report.tests) == 5 for report in reports)


@pytest.mark.parametrize("removed", [*([edge] for edge in EDGES), [("a", "b"), ("d", "e")]])
def test_missing_edges_are_named(removed):
    graph = CausalGraph([edge for edge in EDGES if edge not in removed], list("abcde"))
    report = check(graph, rows(np.random.default_rng(0)))
    assert not report.passed
    assert set(map(frozenset, report.missing_edges)) == set(map(frozenset, removed))
    assert "Likely missing" in str(report)
    assert len(report.to_pandas()) == len(json.loads(json.dumps(report.to_dict()))["tests"]) == len(report.tests)


def test_absent_columns_and_empty_cells():
    graph, data = CausalGraph(EDGES), rows(np.random.default_rng(0))
    partial = {name: column for name, column in data.items() if name != "b"}
    with pytest.raises(CausalError, match=r"No column 'b'.*latent"):
        check(graph, partial)
    assert len(check(graph, partial, latent="b").tests) == 2
    data["e"][10:20] = np.nan
    with pytest.raises(CausalError, match="'e', row 10"):
        check(graph, data)
    report = check(graph, data, missing="drop")
    assert report.incomplete == 10
    assert all(one.rows == (1490 if "e" in one.independence else 1500) for one in report.tests)


def test_what_cannot_be_tested_is_not_passed_quietly():
    graph, data = CausalGraph(EDGES), rows(np.random.default_rng(0))
    with pytest.raises(CausalError, match="too few"):
        check(graph, {name: column[:6] for name, column in data.items()})
    assert "3 more could not be tested" in str(check(graph, data | {"e": np.zeros(1500)}))
    with pytest.raises(CausalError, match="limit is 250"):
        check(CausalGraph([], names := list(map(str, range(300)))), dict.fromkeys(names, data["a"]))


def test_a_time_series_is_refused():
    rng, graph = np.random.default_rng(0), CausalGraph([], ["a", "b", "day", "seldom"])
    a, b = lfilter([1], [1, -0.8], noise := rng.normal(size=(2, 1000)))
    data = {"day": np.arange(1000), "seldom": np.where(rng.random(1000) < 0.9, np.nan, rng.normal(size=1000))}
    a[::50] = np.nan
    with pytest.raises(CausalError, match="'a', 'b', as in a time series"):
        check(graph, data | {"a": a, "b": b}, missing="drop")
    assert check(graph, data | {"a": noise[0], "b": noise[1]}, missing="drop")


@pytest.mark.parametrize("keys", [["x"], ["site", "x"], ["site", "a", "b"], ["kind", "site", "x"], ["b", "site"]])
@pytest.mark.parametrize("sites", [5, 100, 300])
def test_a_sorted_table_is_no_time_series(keys, sites):
    rng, graph = np.random.default_rng(0), CausalGraph([(z, y) for z in ("site", "x") for y in "ab"], ["kind"])
    site, x = rng.integers(sites, size=1000), rng.normal(size=1000)
    a, b = np.array([x * x, np.cos(2 * x)]) + 0.01 * rng.normal(size=(2, 1000)) + rng.normal(size=(2, sites))[:, site]
    frame = pandas.DataFrame({"site": site, "x": x, "a": a, "b": b, "kind": rng.choice(["p", "q"], 1000)})
    pvalues = [
        sorted(one.pvalue for one in check(graph, table, test="linear").tests)
        for table in (frame, frame.sort_values(keys), frame.sort_values(keys, ascending=False))
    ]
    assert pvalues[0] == pytest.approx(pvalues[1]) == pvalues[2]


def test_a_model_is_plotted_against_the_data():
    @scm(states={"arm": ["$a^$", "b"]})
    def story():
        arm = pyro.sample("arm", dist.Bernoulli(0.25))
        pyro.sample("y", dist.Normal(3 * arm, 1.0))

    figure = check(story, {"arm": ["$a^$", "b"] * 50, "y": np.arange(100) % 2}).plot()
    figure.canvas.draw()
    shares, _, relation = figure.axes
    assert [bar.get_height() for bar in shares.patches] == pytest.approx([0.5, 0.5, 0.75, 0.25], abs=0.02)
    assert np.ravel([bars[0].get_ydata() for bars in relation.containers]) == pytest.approx([0, 1, 0, 3], abs=0.1)
    pyplot.close(figure)


def test_a_published_network(reference_data):
    model = load(reference_data / "bif" / "child.bif")
    table = model.sample(3000, seed=0).to_pandas()
    assert check(model, table)
    lacking = CausalGraph(model.graph.edges - {("LungParench", "CO2")}, model.graph.nodes)
    assert list(map(set, check(lacking, table).missing_edges)) == [{"LungParench", "CO2"}]
