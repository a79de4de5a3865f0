"""Adjustment sets, front doors, instruments, equivalence and treks, against brute force and linear algebra."""

import math
import random
from itertools import combinations, product

import networkx as nx
import numpy as np
import pytest
from random_graphs import Linear, graph_of, measured, random_graph, subsets

from causalppl import CausalError, CausalGraph
from causalppl.graph.separators import Separation

SEEDS = range(150)


def questions(latent=True, size=7):
    """Each is a seed, a graph, a treatment, an outcome that it mostly affects, and the other measured variables."""
    for seed in SEEDS:
        rng = random.Random(seed)
        hidden = (rng.randint(0, 2), rng.randint(0, 3)) if latent else (0, 0)
        graph = random_graph(rng, rng.randint(4, size), rng.uniform(0.2, 0.5), *hidden)
        pairs = [(x, y) for x in measured(graph) for y in sorted(graph.descendants(x) - graph.latent)]
        x, y = rng.choice(pairs) if pairs and seed % 5 else rng.sample(measured(graph), 2)
        yield seed, graph, x, y, set(measured(graph)) - {x, y}


def unbiased(model, x, y, others):
    return [z for z in subsets(others) if abs(model.slope(x, y, z) - model.effect(x, y)) < 1e-9]


def least(sets):
    return {z for z in sets if not any(other < z for other in sets)}


def without_arrows_from(graph, names):
    g = graph.to_networkx()
    g.remove_edges_from(list(g.out_edges(names)))
    return g


def test_the_optimal_set_has_the_least_variance():
    assert graph_of("z>t z>y t>a a>y a>b b>y").optimal_backdoor_set("t", "y") == {"z"}
    for seed, graph, x, y, others in questions(latent=False):
        model = Linear(graph, seed)
        if valid := unbiased(model, x, y, others):
            assert (best := graph.optimal_backdoor_set(x, y)) in valid
            # Without a causal path the outcome's effects are valid too, and whether they help depends on the numbers.
            rivals = [z for z in valid if z.isdisjoint(graph.descendants(y))]
            assert all(model.variance(x, y, best) <= model.variance(x, y, z) + 1e-9 for z in rivals), seed
        else:
            with pytest.raises(CausalError, match="no adjustment set"):
                graph.optimal_backdoor_set(x, y)


def test_with_latents_the_optimal_set_beats_every_minimal_set():
    for seed, graph, x, y, others in questions(size=6):
        if valid := unbiased(Linear(graph, seed), x, y, others):
            models = [Linear(graph, seed + i) for i in range(6)]
            variance = {z: np.array([model.variance(x, y, z) for model in models]) for z in valid}
            best = variance[graph.optimal_backdoor_set(x, y)]
            assert all((best <= variance[z] + 1e-9).all() for z in least(valid)), seed


def test_constrained_smallest_and_cheapest_sets_equal_brute_force():
    for seed, graph, x, y, others in questions():
        rng = random.Random(seed)
        a, b = rng.sample(sorted(others), 2)
        limits = {"required": {a} if seed % 2 else set(), "excluded": {b} if seed % 3 else set()}
        valid = unbiased(Linear(graph, seed), x, y, others - limits["excluded"])
        valid = {z for z in valid if z >= limits["required"]}
        assert set(graph.backdoor_sets(x, y, minimal=False, **limits)) == valid, seed
        assert set(found := graph.backdoor_sets(x, y, **limits)) == least(valid)
        assert bool(found.reason) == (not valid)
        if valid:
            costs = {name: rng.choice([0, 0.25, 1, 3, 1e6]) for name in sorted(others)}
            smallest = graph.smallest_backdoor_set(x, y, **limits)
            cheapest = graph.cheapest_backdoor_set(x, y, costs, **limits)
            assert {smallest, cheapest, graph.optimal_backdoor_set(x, y, **limits)} <= valid
            assert len(smallest) == min(map(len, valid))
            assert sum(map(costs.get, cheapest)) == min(sum(map(costs.get, z)) for z in valid)


def test_sets_for_a_direct_effect_give_the_coefficient():
    for seed, graph, x, y, others in questions():
        model = Linear(graph, seed)
        coefficient = model.weights[model.index[x], model.index[y]]
        valid = {z for z in subsets(others - graph.descendants(y)) if abs(model.slope(x, y, z) - coefficient) < 1e-9}
        assert set(graph.backdoor_sets(x, y, minimal=False, direct=True)) == valid, seed
        assert set(graph.backdoor_sets(x, y, direct=True)) == least(valid)


def test_front_door_sets_equal_brute_force():
    found = 0
    for seed, graph, x, y, others in questions():
        xs, ys = ({x, min(others)}, {y}) if seed % 4 == 0 else ({x}, {y, min(others)}) if seed % 4 == 1 else ({x}, {y})
        g, valid = graph.to_networkx(), set()
        for z in subsets(others - xs - ys):
            intercepts = not any(nx.has_path(g.subgraph(set(g) - z), *pair) for pair in product(xs, ys))
            if intercepts and (
                not z
                or (
                    nx.is_d_separator(without_arrows_from(graph, xs), xs, z, set())
                    and nx.is_d_separator(without_arrows_from(graph, z), z, ys, xs)
                )
            ):
                valid.add(z)
        assert sorted(map(sorted, graph.frontdoor_sets(xs, ys, minimal=False))) == sorted(map(sorted, valid)), seed
        assert sorted(map(sorted, graph.frontdoor_sets(xs, ys))) == sorted(map(sorted, least(valid))), seed
        assert bool(graph.frontdoor_sets(xs, ys).reason) == (not valid)
        found += any(valid)
    assert found >= 5


def test_instruments_give_the_effect_and_none_is_missed():
    conditional = 0
    for seed, graph, x, y, others in questions():
        model, cut, allowed = Linear(graph, seed), without_arrows_from(graph, [x]), others - graph.descendants(x)
        expected = {
            z
            for z in allowed
            for w in subsets(allowed & (nx.ancestors(cut, z) | nx.ancestors(cut, y)) - {z})
            if nx.is_d_separator(cut, {z}, {y}, w) and not nx.is_d_separator(cut, {z}, {x}, w)
        }
        assert sorted(z.name for z in graph.instruments(x, y)) == sorted(expected), seed
        for z, given in graph.instruments(x, y):
            assert given <= allowed
            assert model.slope(z, y, given) / model.slope(z, x, given) == pytest.approx(model.effect(x, y), abs=1e-6)
            conditional += bool(given)
    assert conditional >= 5


def test_one_pass_finds_the_separators_that_a_search_for_each_pair_does():
    for seed in range(300):
        graph = random_graph(rng := random.Random(seed), 12, 0.2, latent=seed % 3, pairs=seed % 4)
        graph = graph.marked(selected=rng.sample(measured(graph), seed % 5 // 2))
        names = [name for name in graph.nodes if name not in graph.latent | graph.selected]
        apart = (
            (a, b, Separation(graph._dag, {b}, {a}, set(names), graph.selected).nearest())
            for a, b in combinations(names, 2)
        )
        assert graph.implied_independencies() == [item for item in apart if item[2] is not None], seed


def test_implied_independencies_are_the_vanishing_partial_correlations():
    for seed, graph, *_ in questions(size=5):
        model, names = Linear(graph, seed), measured(graph)
        expected = {
            (a, b, z)
            for a, b in combinations(names, 2)
            for z in least([z for z in subsets(set(names) - {a, b}) if abs(model.slope(a, b, z)) < 1e-10])
        }
        assert set(graph.implied_independencies(every=True)) == expected, seed
        assert set(one_each := list(graph.implied_independencies())) <= expected
        assert sorted(found[:2] for found in one_each) == sorted({found[:2] for found in expected})


def test_the_equivalence_class_equals_brute_force():
    def colliders(g):
        pairs = ((a, b, node) for node in g for a, b in combinations(sorted(g.pred[node]), 2))
        return {(a, b, node) for a, b, node in pairs if not g.has_edge(a, b) and not g.has_edge(b, a)}

    for seed, graph, *_ in questions(latent=False, size=6):
        if len(graph.edges) <= 7:
            turned = map(nx.DiGraph, product(*((edge, edge[::-1]) for edge in graph.edges)))
            ours = colliders(graph.to_networkx())
            members = [frozenset(g.edges) for g in turned if colliders(g) == ours and nx.is_directed_acyclic_graph(g)]
            found = graph.equivalence_class()
            assert sorted(sorted(member.edges) for member in found) == sorted(map(sorted, members)), seed
            assert found.directed == frozenset.intersection(*members)
            assert all(member in found for member in found[:2])


def test_rank_equals_the_numerical_rank():
    for seed, graph, x, *_ in questions(size=9):
        rng, model = random.Random(seed), Linear(graph, seed)
        a, b = (rng.sample(graph.nodes, rng.randint(1, 4)) for _ in "ab")
        assert graph.rank(a, b) == np.linalg.matrix_rank(model.cov(a, b), tol=1e-9), seed
        assert graph.rank(a, b, given=x) == np.linalg.matrix_rank(model.cov(a, b, [x]), tol=1e-9), seed
        left, right = graph.t_separator(a, b)
        assert graph.t_separated(a, b, left, right)
        assert not any(graph.t_separated(a, b, left - {node}, right) for node in left)
        assert not any(graph.t_separated(a, b, left, right - {node}) for node in right)


def test_tetrads_are_the_vanishing_determinants():
    assert len(graph_of("f>a f>b f>c f>d", latent="f").tetrads()) == 3
    assert graph_of("f>a f>b g>c g>d f>g", latent=["f", "g"]).tetrads() == [(("a", "b"), ("c", "d"))]
    for seed, graph, *_ in questions(size=5):
        model, pairs = Linear(graph, seed), combinations(combinations(measured(graph), 2), 2)
        vanishing = {(a, b) for a, b in pairs if len({*a, *b}) == 4 and abs(np.linalg.det(model.cov(a, b))) < 1e-10}
        assert set(graph.tetrads()) == vanishing, seed


def test_parallel_worlds_agree_with_the_adjustment_criterion():
    worlds = graph_of("z>x z>y x>y").parallel_worlds({"x": 0})
    assert worlds.parents("y[x=0]") == {"z", "do(x=0)", "noise(y)"}
    assert worlds.parents("y") == {"z", "x", "noise(y)"}
    for seed, graph, x, y, others in questions(size=5):
        if y in graph.descendants(x):
            worlds = graph.parallel_worlds(x)
            ignorable = [z for z in subsets(others) if worlds.d_separated(f"{y}[{x}]", x, z)]
            assert ignorable == unbiased(Linear(graph, seed), x, y, others), seed


def test_an_answer_is_found_however_it_is_written():
    assert ("c", "a", {"b"}) in graph_of("a>b b>c").implied_independencies()
    assert ("c", "a", ()) not in graph_of("a>b b>c").implied_independencies()
    assert (("d", "c"), ("a", "b")) in graph_of("f>a f>b g>c g>d f>g", latent=["f", "g"]).tetrads()
    found = graph_of("w>z w>y z>x x>y x~y").instruments("x", "y")
    assert found == [("z", {"w"})] and "z" in found and "w" not in found and found != [1]


def test_every_search_copes_with_5000_nodes():
    rng = random.Random(0)
    edges = [(f"n{rng.randrange(max(0, i - 40), i)}", f"n{i}") for i in range(1, 5000) for _ in range(2)]
    graph = CausalGraph([*edges, ("n2500", "n4999")])
    for found in (graph.backdoor_sets("n2500", "n4999")[0], graph.smallest_backdoor_set("n2500", "n4999")):
        assert graph.is_backdoor_set("n2500", "n4999", found)
    assert graph.is_backdoor_set("n2500", "n4999", graph.optimal_backdoor_set("n2500", "n4999"))
    assert not graph.frontdoor_sets("n2500", "n4999")
    assert graph.rank("n2500", "n4999") == 1


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda g: g.backdoor_sets("x", "y", required="z", excluded="z"), "both required and excluded"),
        (lambda g: g.cheapest_backdoor_set("x", "y", {"z": -1}), "at least 0"),
        (lambda g: g.cheapest_backdoor_set("x", "y", {"zz": 1}), "Did you mean 'z'"),
        (lambda g: g.optimal_backdoor_set("x", "y", excluded="z"), "x <- z -> y"),
        (lambda g: g.instruments(["x", "z"], "y"), "one at a time"),
        (lambda g: g.identify(), "Name the treatment"),
        (lambda g: g.marked(latent="z").equivalence_class(), "latent"),
        (lambda g: g.marked(selected="z").identify("x", "y", "z"), "selected"),
        (lambda g: g.marked(selected="z").frontdoor_sets("x", "y"), "selected"),
        (lambda g: g.marked(selected="z").instruments("x", "y"), "selected"),
        (lambda g: g.marked(selected="z").rank("x", "y"), "selected"),
        (lambda g: g.marked(selected="z").tetrads(), "selected"),
        (lambda g: g.marked(selected="z").stable_predictors("y", "x"), "selected"),
        (lambda g: g.is_stable("y", "x", [("x", "z")]), "No edge x -> z"),
    ],
)
def test_bad_input(attempt, message):
    with pytest.raises(CausalError, match=message):
        attempt(graph_of("z>x z>y x>y"))


def test_the_size_of_a_class_equals_its_members():
    for seed in range(150):
        rng, edges, cliques = random.Random(seed), [], [["0"]]
        for node in map(str, range(1, rng.randint(3, 8))):  # Parents from one clique leave every edge undirected.
            parents = [parent for parent in rng.choice(cliques)[-4:] if rng.random() < 0.8]
            edges += [(parent, node) for parent in parents]
            cliques.append([*parents, node])
        for graph in (CausalGraph(edges), random_graph(rng, 6, 0.5, 0, 0)):
            found = graph.equivalence_class()
            assert len(found) == sum(1 for _ in found)


def test_a_huge_class_is_counted_without_listing_it():
    assert len(CausalGraph(combinations("abcdefghijkl", 2)).equivalence_class()) == 479_001_600
    assert len(CausalGraph((str(i), str(i + 1)) for i in range(1500)).equivalence_class()) == 1501
    found = CausalGraph(combinations(map(str, range(30)), 2)).equivalence_class()
    assert found.size == math.factorial(30)
    with pytest.raises(CausalError, match="size"):
        len(found)


def test_parallel_worlds_keep_different_values_apart():
    graph, long = graph_of("z>x z>y x>y"), np.zeros(2000)
    for a, b in [(long, long + (np.arange(2000) == 900)), (0, "0"), ([0.1], np.array([0.1 + 1e-12]))]:
        assert len(graph.parallel_worlds({"x": a}, {"x": b}).intervened) == 2
    with pytest.raises(CausalError, match="causes or noise of its own"):
        graph.parallel_worlds({"x": lambda z: z})
