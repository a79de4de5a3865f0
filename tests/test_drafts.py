"""From a table to a graph, a model file, a fit and a known effect."""

from itertools import pairwise

import numpy as np
import pandas
import pytest
from linear_models import story

from causalppl import CausalError, CausalGraph, NotIdentifiable, load
from causalppl.cli import main
from causalppl.discovery import fci, pc, rank_structure

ROWS = 3000


@pytest.fixture
def drafted(tmp_path):
    def draft(graph, data=None):
        graph.save(tmp_path / "draft.py", data)
        model = load(tmp_path / "draft.py")
        assert model.graph == graph
        return model

    return draft


def assert_near(estimate, truth):
    assert abs(estimate.value - truth) < 4 * estimate.stderr < abs(truth) / 2


def mixed_table():
    rng = np.random.default_rng(0)
    region, sale = rng.choice(["north", "south", "east"], ROWS), rng.random(ROWS) < 0.5
    bought = rng.random(ROWS) < 0.15 + 0.3 * (region == "north") + 0.4 * sale
    grade = np.where(rng.random(ROWS) < 0.2 + 0.5 * bought, 2, rng.choice([1, 3], ROWS))
    return {
        "region": region,
        "on sale": sale,
        "bought": np.where(bought, "yes", "no"),
        "grade": grade,
        "cents": rng.normal(3e8 + 2e6 * bought, 1e6),
        "metres": rng.normal(3e-6 * (grade == 2), 1e-6),
    }


def test_a_discovered_graph_fits_columns_of_any_kind_and_unit(drafted):
    model = drafted(pc(data := mixed_table()).to_graph())
    with pytest.raises(CausalError, match="fit"):
        model.mean("cents")
    fitted = model.fit(data)
    assert_near(fitted.effect("on sale", "cents"), 0.4 * 2e6)
    assert_near(fitted.effect("region", "bought", "north", "south"), 0.3)
    assert_near(fitted.effect("bought", "metres"), 0.5 * 3e-6)
    assert_near(fitted.do(grade=2).mean("metres"), 3e-6)


def test_a_draft_has_the_curves_and_products_that_the_table_shows_and_no_others(drafted):
    a, b, *noise = (rng := np.random.default_rng(0)).normal(size=(4, ROWS))
    c = a * b + a + noise[0]
    data = {"a": a, "b": b, "c": c, "d": np.abs(c) + noise[1], "e": rng.logistic(size=ROWS) < 2 * a - b}
    graph = story("a,b>c,e c>d")
    assert '    binary("e", a, b)\n' in graph.to_program(data)
    fitted = drafted(graph, data).fit(data)
    assert_near(fitted.do(a=1.0, b=2.0).mean("c"), 3)
    assert_near(fitted.do(c=-2.0).mean("d"), 2)


def test_a_draft_from_fci_answers_only_what_is_identified(drafted):
    fitted = drafted(fci(data := mixed_table()).to_graph(arbitrary=True)).fit(data)
    assert_near(fitted.effect("bought", "cents"), 2e6)
    with pytest.raises(NotIdentifiable):
        fitted.effect("on sale", "bought")


def test_a_draft_with_a_latent_mediator(drafted):
    a, b, *noise = np.random.default_rng(1).normal(size=(6, ROWS))
    mood = a + b + noise[0]
    data = {"a": a, "b": b, "p": mood + noise[1], "q": 100 * (mood + noise[2]), "r": noise[3] - 2 * mood}
    assert_near(drafted(rank_structure(data).to_graph()).fit(data).effect("a", "r"), -2)


def test_names_and_states_stay_text(drafted):
    names = ["number", "linear", "torch", 'a"""\nb', "class", "Blend"]
    data = dict(zip(names, np.random.default_rng(0).normal(size=(6, 60)), strict=True))
    data["class"] = np.resize(states := ['"]}) + 1', "it's", "{x}\\"], 60)
    assert list(drafted(CausalGraph(pairwise(names)), data).states["class"]) == states


def test_tables_that_do_not_suit_the_graph():
    graph, x = story("a>b"), np.arange(50.0)
    for source, data, message in [
        (graph, {"a": x}, "No column 'b'"),
        (graph, {"a": x, "b": 0 * x}, "'b' must vary"),
        (graph.cut("a"), {"a": x, "b": x}, "uncut graph"),
    ]:
        with pytest.raises(CausalError, match=message):
            source.to_program(data)


def test_the_commands(tmp_path, capsys):
    pandas.DataFrame(mixed_table()).to_csv(rows := str(tmp_path / "rows.csv"), index=False)
    draft, graph, fit = (str(tmp_path / name) for name in ("draft.py", "draft.dot", "fit.safetensors"))
    for file in (draft, graph):
        assert main(["discover", "--data", rows, "-o", file]) == 0
    assert main(["fit", draft, "--data", rows, "-o", fit]) == 0
    assert_near(load(draft).restore(fit).effect("bought", "cents"), 2e6)
    capsys.readouterr()
    assert main(["graph", graph, "--program", "--data", rows]) == 0
    assert 'category("region", values=range(3))' in capsys.readouterr().out


@pytest.mark.parametrize(
    ("draw", "curve", "low", "high"),
    [
        (lambda rng: rng.lognormal(0, 2, ROWS), np.log, 0.1, 1.0),
        (lambda rng: 1.7e9 + rng.uniform(0, 100, ROWS), lambda x: 2.0 * (x > 1.7e9 + 65), 1.7e9 + 63, 1.7e9 + 67),
        (lambda rng: rng.choice([10, 20, 50], ROWS), lambda x: 2.0 * (x == 20), 10, 20),
    ],
    ids=["long tail", "step in time", "three doses"],
)
def test_a_cause_that_is_far_from_normal_and_acts_by_a_curve(drafted, draw, curve, low, high):
    x, b = draw(rng := np.random.default_rng(0)), rng.normal(size=ROWS)
    data = {"x": x, "b": b, "y": rng.normal(curve(x) + b, 0.5)}
    fitted = drafted(story("x,b>y"), data).fit(data)
    assert_near(fitted.effect("x", "y", high, low), curve(high) - curve(low))
    assert_near(fitted.do(b=1.0).mean("y"), curve(x).mean() + 1)


def test_a_binary_front_door_on_few_rows(drafted):
    hidden, *chances = np.random.default_rng(3).random((4, 500))
    x = chances[0] < 0.2 + 0.6 * (hidden < 0.5)
    m = chances[1] < 0.1 + 0.7 * x
    data = {"x": x, "m": m, "y": chances[2] < 0.1 + 0.4 * m + 0.4 * (hidden < 0.5)}
    graph = CausalGraph([("x", "m"), ("m", "y")], confounded=[("x", "y")])
    effect = drafted(graph, data).fit(data).effect("x", "y")
    assert abs(effect.value - 0.28) < 3 * effect.stderr < 0.15


def test_causes_and_noise_that_multiply(drafted):
    x = (rng := np.random.default_rng(0)).random(ROWS) < 0.5
    income = rng.lognormal(10 + x)
    data = {"x": x, "m": income, "y": rng.normal(np.log(income))}
    fitted = drafted(story("x>m m>y"), data).fit(data)
    assert_near(fitted.effect("x", "m"), np.exp(11.5) - np.exp(10.5))
    assert_near(fitted.effect("x", "y"), 1)


def mediated(draw, curve):
    x = (rng := np.random.default_rng(0)).random(ROWS) < 0.5
    return {"x": x, "m": (m := draw(rng, x)), "y": rng.normal(curve(m), 0.3)}


def skewed(rng, x):
    return x + rng.exponential(size=len(x)) - 1


def test_skewed_noise_keeps_its_shape_before_a_curve_and_in_a_counterfactual(drafted):
    data = mediated(skewed, lambda m: np.maximum(m, 0))
    fitted = drafted(story("x>m m>y"), data).fit(data)
    assert_near(fitted.effect("x", "y"), 1 - np.exp(-1))
    assert fitted.do(x=0).prob(lambda m: m > 2).value == pytest.approx(np.exp(-3), abs=0.01)
    assert fitted.condition(x=0, m=0.5).counterfactual(x=1).mean("m").value == pytest.approx(1.5, abs=0.1)


def test_a_cause_that_changes_the_share_of_zeros(drafted):
    data = mediated(lambda rng, x: (rng.random(ROWS) < 0.3 + 0.4 * x) * rng.uniform(0, 9, ROWS), np.sqrt)
    assert_near(drafted(story("x>m m>y"), data).fit(data).effect("x", "y"), 0.4 * 2)


@pytest.mark.parametrize(
    ("family", "draw"),
    [
        ("number", lambda rng, x: rng.normal(x)),
        ("varying", lambda rng, x: rng.normal(x, 1 + x)),
        ("uneven", lambda rng, x: x + rng.standard_t(3, ROWS)),
        ("uneven", lambda rng, x: rng.normal(x + 5 * rng.integers(0, 2, ROWS))),
        ("uneven", lambda rng, x: (1 + x) * skewed(rng, x)),
        ("binned", lambda rng, x: (2 * x - 1) * skewed(rng, 0 * x)),
    ],
)
def test_the_form_follows_the_noise(family, draw):
    assert f"m = {family}(" in story("x>m m>y").to_program(mediated(draw, np.tanh))


def test_noise_that_no_form_follows_is_refused_only_before_a_curve():
    x = (rng := np.random.default_rng(0)).uniform(-2, 2, ROWS)
    m, graph = 2 * x + np.sign(x) * skewed(rng, 0 * x), story("x>m m>y")
    assert graph.to_program({"x": x, "m": m, "y": rng.normal(m)})
    with pytest.raises(CausalError, match="shape of 'm' given its causes, and 'y' is not linear"):
        graph.to_program({"x": x, "m": m, "y": rng.normal(2 * np.sin(m), 0.3)})
    data = mediated(skewed, lambda m: np.tanh(2 * m))
    with pytest.raises(CausalError, match="rows with empty cells"):
        graph.to_program(data | {"m": np.where(rng.random(ROWS) < 0.1, np.nan, data["m"])})


def test_a_small_noisy_group_gets_welchs_error(drafted):
    x = (rng := np.random.default_rng(0)).random(ROWS) < 0.1
    data = {"x": x, "y": (y := rng.normal(x, np.where(x, 5, 1)))}
    effect = drafted(story("x>y"), data).fit(data).effect("x", "y")
    assert effect.stderr == pytest.approx(np.hypot(*(y[g].std() / g.sum() ** 0.5 for g in (x, ~x))), rel=0.1)


def test_a_floor_is_not_taken_for_a_changing_spread():
    x, b, noise = np.random.default_rng(0).normal(size=(3, ROWS))
    assert "varying" not in story("x,b>y").to_program({"x": x, "b": b, "y": np.maximum(x + b + noise - 1.5, 0)})


@pytest.mark.parametrize("shape", [None, 2.0])
def test_a_count_keeps_its_multiplied_rate(drafted, tmp_path, shape):
    rng = np.random.default_rng(0)
    size = rng.normal(size=ROWS)
    advert = rng.random(ROWS) < 1 / (1 + np.exp(-size))
    rate = np.exp(0.5 + 0.7 * size + 0.4 * advert) * (rng.gamma(shape, 1 / shape, ROWS) if shape else 1)
    data = {"size": size, "advert": advert, "calls": rng.poisson(rate)}
    model = drafted(CausalGraph([("size", "advert"), ("size", "calls"), ("advert", "calls")]), data)
    assert f"poisson={not shape}" in (tmp_path / "draft.py").read_text()
    assert_near(model.fit(data).effect("advert", "calls"), np.exp(0.5 + 0.7**2 / 2) * np.expm1(0.4))
