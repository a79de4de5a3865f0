import json
import pickle
import random
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from itertools import combinations

import numpy as np
import pandas
import pytest
from linear_models import CHAIN, HIERARCHY, covariance, simulate, sparse_graph, story
from random_graphs import graph_of, measured, random_graph
from scipy import stats
from scipy.signal import lfilter

from causalppl import CausalError, CausalGraph, load
from causalppl.cli import main
from causalppl.discovery import bootstrap, distance, fci, gin, invariant_features, lingam, pc, rank_structure
from causalppl.discovery.misfit import misfit
from causalppl.stats import GinTest, PartialCorrelation, RankTest
from causalppl.table import Column

SEARCHES = [pc, fci, lingam, rank_structure, gin]
COLLIDER = story("a,b>c c>d")


def test_pc_with_an_oracle_gives_the_equivalence_class():
    for seed in range(200):
        graph = random_graph(random.Random(seed), 4 + seed % 5, 0.2 + 0.1 * (seed % 4))
        found, truth = pc(graph), graph.equivalence_class()
        assert found.directed == truth.directed
        assert found.undirected == {tuple(sorted(pair)) for pair in truth.undirected}
        assert found.to_graph(arbitrary=True) in truth


def assert_true_marks(graph):
    found, names = fci(graph), measured(graph)
    for a, b in combinations(names, 2):
        above = [name for name in names if name not in (a, b) and graph.descendants(name) & {a, b}]
        assert (found.ends(a, b) is None) == graph.d_separated(a, b, above)
    for (a, b), mark in found.marks.items():
        assert mark == "o" or (mark == "-") == (a in graph.descendants(b))
    return found


def test_fci_with_an_oracle_gives_the_skeleton_and_only_true_marks():
    for seed in range(200):
        assert_true_marks(random_graph(random.Random(seed), 5 + seed % 4, 0.3, latent=seed % 2, pairs=1 + seed % 4))


def test_fci_finds_separators_that_are_no_neighbours():
    graph = graph_of("z>u z>v u>y v>x u~x v~y")
    assert pc(graph).ends("x", "y") and not assert_true_marks(graph).ends("x", "y")
    for seed in range(60):
        rng = random.Random(seed)
        names = [*"zuvxy", "p", "q"]
        extra = [pair for pair in combinations(["p", *"zuv", "q", *"xy"], 2) if {"p", "q"} & set(pair)]
        edges = [edge for edge in graph.edges if edge[0] in names] + rng.sample(extra, 3)
        assert_true_marks(CausalGraph(edges, names, confounded=[("u", "x"), ("v", "y")]))


def test_fci_without_hidden_causes_directs_all_that_the_class_shares():
    for seed in range(100):
        graph = random_graph(random.Random(seed), 7, 0.4)
        assert {edge for edge, mark in fci(graph).marks.items() if mark == ">"} == graph.equivalence_class().directed


def test_a_graph_from_fci_keeps_the_hidden_causes_that_it_cannot_rule_out():
    found = fci(COLLIDER)
    assert str(found).splitlines() == ["c -> d", "a o-> c", "b o-> c"]
    with pytest.raises(CausalError, match="undetermined"):
        found.to_graph()
    graph = found.to_graph([("a", "c")], confounded=[("b", "c")])
    assert graph.backdoor_sets("c", "d")[:1] and not graph.backdoor_sets("a", "c")[:1]


def test_to_graph_never_guesses():
    found = pc(story("a>b b>c"))
    with pytest.raises(CausalError, match="a -- b, b -- c undetermined"):
        found.to_graph()
    assert found.to_graph([("a", "b")]) == story("a>b b>c")
    with pytest.raises(CausalError, match="goes against"):
        pc(COLLIDER).to_graph([("d", "c")])
    with pytest.raises(CausalError, match="no edge"):
        found.to_graph([("a", "c")])


def test_knowledge():
    chain = story("a>b b>c")
    for known in ({"required": [("a", "b")]}, {"forbidden": [("b", "a")]}, {"tiers": [["a"], ["b", "c"]]}):
        assert pc(chain, **known).to_graph() == chain
    assert pc(chain, required=[("a", "c")]).ends("a", "c") == ("-", ">")
    assert not pc(chain, forbidden=[("a", "b"), ("b", "a")]).ends("a", "b")
    with pytest.raises(CausalError, match="required, but forbidden"):
        pc(chain, required=[("a", "b")], tiers=["b", "a"])
    with pytest.raises(CausalError, match="No column 'e'"):
        pc(chain, required=[("a", "e")])


def test_a_wide_table_does_not_fill_with_false_edges():
    graph = sparse_graph(0, 300)
    assert distance(pc(simulate(graph, 2000, 0, low=0.4, high=0.9)), graph.equivalence_class()) < len(graph.edges) / 8


def test_pc_on_curved_and_on_discrete_data():
    rng = np.random.default_rng(0)
    a, b, *noise = rng.normal(size=(4, 1500))
    c = a**2 + b + 0.5 * noise[0]
    assert pc({"a": a, "b": b, "c": c, "d": c + noise[1]}).to_graph() == COLLIDER
    a, b = rng.integers(0, 3, (2, 3000))
    c = np.where(rng.random(3000) < 0.7, np.maximum(a, b), rng.integers(0, 3, 3000))
    table = {"a": a, "b": b, "c": np.array(list("xyz"))[c], "d": rng.random(3000) < 0.2 + 0.5 * (c == 1)}
    assert pc(table).to_graph() == pc(table, test="discrete").to_graph() == COLLIDER


def test_the_default_test_keeps_its_accuracy_with_skewed_noise_and_sees_through_curved_forks():
    errors = np.zeros(2)
    for seed in range(10):
        data = simulate(graph := sparse_graph(seed, 12), 2000, seed, "skewed", 0.4, 1)
        errors += [distance(pc(data, test=test), graph.equivalence_class()) for test in ("auto", "linear")]
    assert errors[0] <= errors[1] + 10
    z, *noise = np.random.default_rng(0).normal(size=(3, 3000))
    assert pc({"z": z, "a": z + z**2 + noise[0], "b": np.abs(z) + noise[1]}).undirected == {("a", "z"), ("b", "z")}


def test_a_context_shows_what_changes_and_directs_edges():
    rng = np.random.default_rng(0)
    time, noise = np.linspace(0, 1, 2000), rng.normal(size=(3, 2000))
    a = np.sin(7 * time) + noise[0]
    found = pc({"t": time, "a": a, "b": (b := a + noise[1]), "c": b + noise[2]}, context="t")
    assert found.changing == {"a"} and found.to_graph() == story("t>a a>b b>c")
    site, noise = np.repeat(np.arange(40), 150), rng.normal(size=(2, 6000))
    level, offset = rng.normal(size=(2, 40))[:, site]
    found = pc({"site": site, "y": (y := 2 * level + noise[0]), "x": y + offset / 2 + noise[1]}, context="site")
    assert found.changing == {"x", "y"} and ("y", "x") in found.directed


def test_a_change_of_spread_over_dates_is_found():
    day, noise = np.repeat([0, 1, 2], 700), np.random.default_rng(1).normal(size=(2, 2100))
    data = {"day": np.datetime64("2020-01-01") + day, "x": (x := noise[0] * (1 + day)), "y": x + noise[1]}
    assert pc(data, context="day").to_graph() == story("day>x x>y")


def test_pc_does_not_direct_an_edge_that_a_hidden_cause_makes():
    found = pc(simulate(story("a,H>x b,H>y"), 5000, 0))
    assert (found.directed, found.undirected) == ({("a", "x"), ("b", "y")}, {("x", "y")}) and "fci" in found.notes[0]


@pytest.mark.parametrize("search", [pc, fci])
def test_a_near_copy_does_not_hide_its_original_s_edges(search):
    data = simulate(COLLIDER, 2000, 0)
    words = np.array(list("xyz"))[codes := np.digitize(data["c"], [-1, 1])]
    worded = {"a": data["a"], "c": words, "copy": np.array(list("qrp"))[codes]}
    for table in (data | {"copy": data["c"].round(2)}, data | {"copy": np.exp(data["c"] / 2)}, worded):
        assert search(table).ends("a", "c") and not search(table).directed


def test_rows_that_mislead_the_tests():
    data = simulate(COLLIDER, 1000, 0)
    with pytest.raises(CausalError, match="'b', row 0: -999 lies so far"):
        pc(data | {"b": np.append(-999, data["b"][1:])})
    for codes in ([-999, 999], [998, 999]):
        with pytest.raises(CausalError, match=f"'b', row 0, and 1 more: {codes[0]} lies so far"):
            pc(data | {"b": np.append(codes, data["b"][2:])})
    assert lingam({"a": (a := np.random.default_rng(0).standard_cauchy(1000)), "b": a + data["b"]}).rows == 1000


def test_rows_are_dropped_only_where_that_makes_no_false_edge():
    data, chance = simulate(COLLIDER, 3000, 0), np.random.default_rng(0).random(3000)
    for empty in (data["c"] > 1, abs(data["c"]) > 2):
        with pytest.raises(CausalError, match=r"empty cells depends on '[abc]'"):
            pc(data | {"d": np.where(empty, np.nan, data["d"])}, missing="drop")
    for empty in (chance < 0.3, chance < 0.02 + 0.03 * (data["c"] > 0)):
        assert pc(data | {"d": np.where(empty, np.nan, data["d"])}, missing="drop").to_graph() == COLLIDER


@pytest.mark.parametrize("memory", [0.5, 0.9, 1.0])
def test_a_time_series_is_refused(memory):
    data = {name: lfilter([1], [1, -memory], values) for name, values in simulate(COLLIDER, 1000, 0).items()}
    for more in ({}, {"day": np.arange(1000)}, {"firm": np.arange(1000) // 50}):
        with pytest.raises(CausalError, match="time series"):
            pc(data | more)
    assert pc({name: x[1:] - memory * x[:-1] for name, x in data.items()}).to_graph() == COLLIDER


@pytest.mark.parametrize("rows", [30, 100, 2000])
def test_a_sorted_table_is_no_time_series(rows):
    for seed in range(10):
        frame, group = pandas.DataFrame(simulate(COLLIDER, rows, seed, low=1, high=3)), np.arange(rows) % (rows // 5)
        grouped = frame.add(np.sin(group) * 3, axis=0).assign(group=group)
        for table in (
            frame.sort_values("c").assign(id=range(rows)),
            frame.sort_values("c").drop(columns="c"),
            grouped.sort_values("group"),
            grouped.sort_values(["group", "c"]),
            (frame // 4).sort_values(list(frame)),
        ):
            assert pc(table, test="linear").rows == rows


@pytest.mark.parametrize("noise", ["uniform", "skewed", "laplace"])
def test_lingam_finds_the_graph_and_its_slopes(noise):
    for seed in range(4):
        data = simulate(graph := sparse_graph(seed, 8), 3000, seed, noise)
        found = lingam(data)
        assert found.to_graph() == graph
        causes = sorted(graph.parents(effect := max(graph.edges)[1]))
        slopes = np.linalg.lstsq(np.array([*(data[c] for c in causes), np.ones(3000)]).T, data[effect])[0][:-1]
        assert [found.coefficients[cause, effect] for cause in causes] == pytest.approx(slopes)


def test_lingam_refuses_gaussian_noise_and_leaves_confounded_pairs_open():
    for seed in range(10):
        with pytest.raises(CausalError, match="looks Gaussian"):
            lingam(simulate(COLLIDER, 1000, seed))
    assert lingam(simulate(story("H>a,b"), 5000, 0, "peaked")).undirected == {("a", "b")}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "text",
    [
        "A>a,b,c,d",
        "A>B A>a,b B>c,d",
        "A,B>a,b,c,d,e,f A>B",
        "x,y>A A>a,b,c",
        "A,B>C A>a,b B>c,d C>e,f",
        "m>A,B,z A>a,b,c B>d,e,f",
        "A>a,b,c,m A,m>d,e,f A>B B>g,h,i",
        "A>a,b,c,m m>x,y x,y>z",
        "R>S R,S>A,B,C,D,E,F A>a,b B>c,d C>e,f D>g,h E>i,j F>k,l",
        "R>S,T,x,y S>A,B,C T>D,E,F A>a,b B>c,d C>e,f D>g,h E>i,j F>k,l",
    ],
)
def test_rank_structure_on_exact_covariances(text, seed):
    """The result has as many latents and edges as the truth, and implies the same ranks."""
    truth, rng = story(text), random.Random(seed)
    found = rank_structure(covariance(truth, seed), rows=10**12)
    graph, names = found.to_graph(arbitrary=True), measured(truth)
    assert (len(graph.latent), len(graph.edges), found.notes) == (len(truth.latent), len(truth.edges), ())
    for _ in range(40):
        a, b = (rng.sample(names, rng.randint(1, 4)) for _ in "ab")
        assert graph.rank(a, b) == truth.rank(a, b)


def items(first, last):
    return ",".join(f"x{at}" for at in range(first, last + 1))


@pytest.mark.parametrize(
    "text",
    [
        f"A,B>C,D,E,{items(1, 5)} C,D,x1>{items(6, 11)} x2>x12,x13 x3>x14 E>x15,x16 x4,x5>x17",
        f"A,x1>B,C,D,{items(2, 5)} B,x2>{items(6, 10)} C>x10,x11,x12 x3>x13 D>x14,x15 x4,x5>x16",
        "A>x1,x2,B,C B>x3,x4,D C>x5,x6,x7,D D>x8,x9 x5>x10,x11,x12",
        "x1>x2,A,B A>x3,x4,x7 B>x5,x6,x7 x7>x8",
        "x1>A,x2,B A>x3,C,x4 x2>x5,D,x6 B>x7,x8,x9 C>x10,x11,x12 D>x13,x14,x15 x8>x16,x17,x18",
    ],
)
def test_rank_structure_on_the_examples_of_dong_et_al(text):
    """The five graphs that their scm-identify repository gives. Ranks cannot tell if joint causes are linked."""
    truth, rng = story(text), random.Random(0)
    graph = rank_structure(covariance(truth, 0), rows=10**12).to_graph(arbitrary=True)
    assert len(graph.latent) == len(truth.latent)
    for _ in range(60):
        a, b = (rng.sample(measured(truth), rng.randint(1, 4)) for _ in "ab")
        assert graph.rank(a, b) == truth.rank(a, b)


@pytest.mark.parametrize("text", ["A,B>a,b,c,d,e,f,g,h", "A>B A>a,b,c B>d,e,f A,B>g,h"])
def test_rank_structure_finds_latents_that_share_their_children_in_samples(text):
    truth, right = story(text), []
    for seed in range(100, 110):
        with suppress(CausalError):
            graph = rank_structure(simulate(truth, 20_000, seed)).to_graph(arbitrary=True)
            splits = combinations(combinations("abdegh", 2), 2)
            right.append(all(graph.rank(a, b) == truth.rank(a, b) for a, b in splits))
    assert sum(right) >= 7 and right.count(False) <= 2


def test_rank_structure_claims_no_graph_that_does_not_fit():
    ring = 0.45 * (np.roll(np.eye(6), 1, 0) + np.roll(np.eye(6), -1, 0))  # No DAG has these independencies.
    linked = np.linalg.inv(np.eye(6) - ring)
    found = rank_structure(dict(zip("abcdef", linked, strict=True)), rows=10**5)
    assert not found.directed and len(found.undirected) == 6
    with pytest.raises(CausalError, match="No linear model"):
        rank_structure(covariance(story("A,B>a,b,c,d,e,f,g,h A>i,j B>k,l"), 0), rows=10**6, max_rank=1)
    with pytest.raises(CausalError, match="with 1 and with 2 latent variables fit"):
        rank_structure(simulate(story("A>B A>a,b,c B>d,e,f"), 500, 308))


def test_the_misfit_of_a_graph_is_that_of_its_closed_form():
    r = np.corrcoef(list(simulate(story("A>a,b,c,d"), 500, 0).values()))
    chain = misfit(list("abc"), [("a", "b"), ("b", "c")], r[:3, :3])
    partial = (r[0, 2] - r[0, 1] * r[1, 2]) ** 2 / (1 - r[0, 1] ** 2) / (1 - r[1, 2] ** 2)
    assert (chain.deviance, chain.freedom) == (pytest.approx(-np.log(1 - partial)), 1)
    factors = story("A,B>a,b,c,d,e,f")
    exact = np.array(list(covariance(factors, 0).values()))
    fit = misfit(list("abcdef"), factors.edges, exact / np.sqrt(np.outer(exact.diagonal(), exact.diagonal())))
    assert (fit.deviance, fit.freedom) == (pytest.approx(0, abs=1e-5), 4)


@pytest.mark.parametrize(("traits", "each", "rows"), [(3, 6, 3000), (4, 3, 2000), (5, 7, 4000)])
def test_simulated_questionnaires(traits, each, rows):
    rng, own = np.random.default_rng(7), np.repeat(range(traits), each)
    loadings = rng.normal(0, 0.07, (len(own), traits + 4)) + 0.7 * np.eye(traits + 4)[own]
    answers = loadings @ (rng.normal(size=(traits + 4, rows)) + rng.normal(0, 0.5, rows))
    answers = np.round(3 + answers + rng.normal(0, 0.7, answers.shape)).clip(1, 5)
    found = rank_structure({f"{'abcde'[trait]}{at}": answers[at] for at, trait in enumerate(own)})
    found = sorted("".join(name[0] for name in members) for members in found.clusters.values() if min(members) > "Z")
    assert found == [letter * each for letter in "abcde"[:traits]]


def test_rank_structure_invents_no_latents():
    assert not any(rank_structure(covariance(sparse_graph(s, 8, 2.5), s), rows=10**9).latent for s in range(25))
    assert not any(
        rank_structure(simulate(sparse_graph(s, 10, 2.5), 2000, s, low=0.3, high=0.9)).latent for s in range(5)
    )


def test_rank_structure_finds_a_root_in_samples():
    assert sum(distance(rank_structure(simulate(HIERARCHY, 5000, s)), HIERARCHY) == 0 for s in range(100, 120)) >= 18


@pytest.mark.parametrize("noise", ["uniform", "skewed", "peaked"])
def test_gin_finds_clusters_and_order(noise):
    found = [gin(simulate(CHAIN, 2000, seed, noise)) for seed in range(100, 120)]
    truth = [{f"{letter}{at}" for at in "123"} for letter in "abc"]
    assert sum([one.clusters[name] for name in one.order] == truth for one in found) >= 18
    for one in found:
        assert all(min(one.clusters[a]) < min(one.clusters[b]) for a, b in one.directed if b in one.latent)


def test_gin_finds_shared_causes_and_leaves_gaussian_latents_unordered():
    found = gin(simulate(story("A>B A,B>C,D,a,b,c,d C>D,e,f D>g,h"), 20_000, 1, "peaked"))
    assert sorted(map(sorted, found.clusters.values())) == [list("abcd"), list("abcd"), list("ef"), list("gh")]
    found = gin(simulate(CHAIN, 2000, 0))
    assert not found.order and found.undirected and all(b not in found.latent for _, b in found.directed)


def test_the_tests_hold_their_levels_and_have_power():
    pvalues = []
    for seed in range(200):
        x = np.array(list(simulate(story("A>B A>a,b B>c,d"), 500, seed, "skewed").values()))
        ranks = RankTest(np.corrcoef(x), 500)
        pvalues.append([ranks.tetrad([0, 1], [2, 3]), ranks.tetrad([0, 2], [1, 3])])
    assert stats.kstest(np.array(pvalues)[:, 0], "uniform").pvalue > 0.01 > np.median(np.array(pvalues)[:, 1])
    triad = GinTest(np.array(list(simulate(story("A>B A>a,b B>c,d"), 20_000, 0, "skewed").values())))
    assert triad([0, 2], [1]) > 1e-3 and triad([0, 2], [3]) < 1e-9
    linear = PartialCorrelation(
        [Column(str(at), row) for at, row in enumerate(np.random.default_rng(0).random((40, 210)))]
    )
    asked = np.arange(1, 39), np.arange(2, 40), np.zeros((38, 1), dtype=int)
    assert linear.pvalues(*asked) == pytest.approx(linear.batch(*asked).pvalues, rel=1e-3)


def shifted(seed, shifts=(0, 1, -1), curve=lambda x: x):
    rng, place = np.random.default_rng(seed), np.repeat(range(len(shifts)), 500)
    shift, noise = np.array(shifts)[place], rng.normal(size=(5, len(place)))
    a, b = shift + noise[0], shift**2 + noise[1]
    y = curve(a) - 2 * b + noise[2]
    return {"a": a, "b": b, "y": y, "after": y + 3 * shift + noise[3], "idle": noise[4], "place": place}


def test_invariant_features_are_causes_and_predict_under_a_new_shift():
    results = [invariant_features(shifted(seed), "y", "place") for seed in range(20)]
    assert sum(found.features == {"a", "b"} for found in results) >= 18
    new = shifted(99, (4, -5))
    assert np.std(pickle.loads(pickle.dumps(results[0])).predict(new) - new["y"]) < 1.2
    assert invariant_features(shifted(0, curve=np.square), "y", "place").features == {"a", "b"}
    with pytest.raises(CausalError, match="No set of columns"):
        invariant_features(shifted(0), "a", "place", columns=["idle"])


def test_bootstrap_and_distance():
    shares = bootstrap(pc, simulate(COLLIDER, 2000, 0), resamples=20)
    assert {edge for edge, share in shares.directed.items() if share > 0.7} == COLLIDER.edges
    assert (shares.adjacent["c", "a"], shares.directed["d", "a"]) == (1, 0)
    assert [distance(COLLIDER, story(text)) for text in ("a,b>c c>d", "a,b,d>c", "a>c b,c>d")] == [0, 1, 2]
    assert bootstrap(rank_structure, simulate(HIERARCHY, 20_000, 0), resamples=5).directed["L5", "L1"] >= 0.8


@pytest.mark.parametrize("search", SEARCHES)
def test_units_and_column_order_do_not_matter(search):
    data = simulate(CHAIN if search in (gin, rank_structure) else sparse_graph(3, 9), 800, 3, "uniform")
    other = {name: 10.0 ** (at - 4) * data[name] + 7 for at, name in enumerate(reversed(data))}
    assert search(data) == search(pandas.DataFrame(other))


@pytest.mark.parametrize("search", SEARCHES)
def test_bad_tables(search):
    data = simulate(story("A>a1,a2,b1,b2"), 500, 0, "skewed")
    gappy = data | {"a1": np.append(np.nan, data["a1"][1:])}
    for table, message in [
        (data | {"k": np.ones(500)}, "'k' is constant"),
        (data | {"k": data["a1"] - data["b1"]}, "'a1', 'b1', 'k' are collinear"),
        ({name: values[:8] for name, values in data.items()}, "too few"),
        ({"a1": data["a1"]}, "takes 2 to"),
        (gappy, "'a1', row 0: the cell is empty"),
    ]:
        with pytest.raises(CausalError, match=message):
            search(table)
    assert search(gappy, missing="drop").rows == 499


def test_a_search_past_its_limit_is_refused(monkeypatch):
    monkeypatch.setattr("causalppl.discovery.skeleton.MOST_TESTS", 5000)
    with pytest.raises(CausalError, match="Pass depth="):
        pc(simulate(story("A>" + ",".join("abcdefghijklmnop")), 5000, 0))


def test_names_stay_text_in_pictures():
    svg = fci(CausalGraph([("<b>x</b>", "a:b"), ('"q', "a:b")]))._repr_svg_()
    assert "&lt;b&gt;x&lt;/b&gt;" in svg and "<b>" not in svg and svg.count('class="edge"') == 2


def test_the_command(tmp_path, capsys):
    pandas.DataFrame(simulate(story("a>b b>c"), 1000, 0)).to_csv(file := tmp_path / "rows.csv", index=False)
    command, saved = ["discover", "--data", str(file)], str(tmp_path / "found.dagitty")
    assert main([*command, "--json", "--bootstrap", "3"]) == 0
    assert json.loads(capsys.readouterr().out)["undirected"] == [["a", "b"], ["b", "c"]]
    assert main([*command, "-o", saved]) == 1 and "--orient" in capsys.readouterr().err
    assert main([*command, "--method", "gin", "--depth", "2"]) == 1
    assert main([*command, "-o", saved, "--orient", "a", "b"]) == 0 and load(saved) == story("a>b b>c")
    code = f"import sys, causalppl.cli as cli; cli.main({command}); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


@pytest.mark.parametrize(("file", "least", "count"), [("big5", 45, 5), ("teacher_burnout", 24, None)])
def test_questionnaires(reference_data, file, least, count):
    clusters = rank_structure(reference_data / "latent" / f"{file}.csv").clusters.values()
    assert sum(max(Counter(name.rstrip("0123456789") for name in items).values()) for items in clusters) >= least
    assert count in (None, len(clusters))


def test_refused_resamples_are_shown():
    data = simulate(COLLIDER, 200, 0) | {"rare": np.arange(200) == 0}  # Constant in the halves that lack row 0.
    shares = bootstrap(pc, data, resamples=8, test="linear")
    assert 0 < shares.refused < 8 and f"refused {shares.refused} resamples" in repr(shares)


def test_invariant_features_takes_a_large_seed():
    rng, site = np.random.default_rng(0), np.repeat([0, 1], 100)
    dose = 2 * site + rng.normal(size=200)
    data = {"site": site, "dose": dose, "cured": np.where(dose + rng.normal(size=200) > 1, "yes", "no")}
    assert invariant_features(data, "cured", "site", seed=2**40).features == {"dose"}
