"""Stories that carry a value along, or change one in place, run in batches without repeating their work."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from helpers import assert_batched_equals_loop, close, coin, normal

from causalppl import scm
from causalppl.program import carry


def garch(steps):
    def story():
        variance, move = torch.tensor(1.0), normal("shock")
        for step in range(steps):
            variance = 0.1 + 0.1 * move**2 + 0.8 * variance
            move = normal(f"r{step}", 0.0, variance.sqrt())
        pyro.deterministic("variance", variance)

    return scm(story)


@pytest.mark.parametrize("room", [2**23, 100])
def test_carried_values_keep_their_worlds_apart(room, monkeypatch):
    monkeypatch.setattr(carry, "_MOST_NUMBERS", room)
    assert_batched_equals_loop(garch(10).condition(r6=1.5).counterfactual(r3=3.0).counterfactual(r5=lambda r4: r4))


def test_a_recursion_has_its_closed_form():
    """The variance goes back to 1 at the rate 0.1 + 0.8."""
    for shock, estimate in garch(12).dose_response("shock", "variance", [0, 4], n=5000)["do"].items():
        close(estimate, 1 + 0.1 * (shock**2 - 1) * 0.9**11)


def test_the_work_grows_with_the_length_and_not_its_square(monkeypatch):
    calls, store = [], carry.Store.put
    monkeypatch.setattr(carry.Store, "put", lambda self, *entry: calls.append(1) or store(self, *entry))
    garch(30).sample(10, seed=0)
    assert 25 < len(calls) < 35


IN_PLACE = {
    "clamp_": lambda v, x: v.clamp_(min=0),
    "clip_": lambda v, x: torch.clip_(v, -x.abs(), x.abs()),
    "pow": lambda v, x: v.abs().__ipow__(x),
    "mod": lambda v, x: v.__imod__(x.abs() + 1),
    "addcmul_": lambda v, x: v.addcmul_(x, x, value=0.5),
    "lerp_": lambda v, x: v.lerp_(x, 0.25),
    "cumsum_": lambda v, x: v.cumsum_(0),
    "gt_": lambda v, x: v.gt_(x),
    "masked_fill_": lambda v, x: v.masked_fill_(v > 0, 2.0),
}


@pytest.mark.parametrize("change", IN_PLACE.values(), ids=IN_PLACE)
def test_in_place_functions_run_for_all_units_at_once(change):
    def story():
        pyro.deterministic("y", change(normal("v", torch.zeros(3)).clone(), normal("x")))

    torch._C._functorch._set_vmap_fallback_enabled(False)
    try:
        samples = scm(story).sample(20, seed=0)
    finally:
        torch._C._functorch._set_vmap_fallback_enabled(True)
    expected = [change(v.clone(), x) for v, x in zip(samples["v"], samples["x"], strict=True)]
    np.testing.assert_allclose(samples["y"], torch.stack(expected), rtol=1e-5, atol=1e-6)


LOOKUPS = [
    "table[i, j] += x",
    "table[i][j] -= x; table[j] *= 2",
    "table[:, i] += table[j]",
    "row.clamp_(min=x); cell += 1",
    "table[j] += x; row[j] = cell",
    "table += 1",
    "table[0] = 5.0",
    "table.t_(); row += x",
]


def looks_up(change):
    def story():
        i, j, table = coin("i").long(), coin("j").long(), torch.arange(4.0).reshape(2, 2)
        names = {"i": i, "j": j, "x": normal("x"), "table": table, "row": table[i], "cell": table[i][j]}
        exec(change, names)
        pyro.deterministic("y", torch.cat([table.flatten(), names["row"], names["cell"][None]]))

    return scm(story)


@pytest.mark.parametrize("change", LOOKUPS)
def test_a_table_and_the_views_that_units_pick_change_together(change):
    assert not assert_batched_equals_loop(looks_up(change), 24)


def test_an_urn_needs_one_run_and_not_one_for_each_history():
    """Polya's urn, started with one ball of each colour, ends with any number of each as likely."""
    runs = []

    def urn():
        balls = torch.ones(2)
        for turn in range(15):
            balls[pyro.sample(f"draw{turn}", dist.Categorical(balls))] += 1
        pyro.deterministic("red", balls[0])

    def counted():
        runs.append(1)
        urn()

    model = scm(counted)
    assert model.graph
    runs.clear()
    close(model.prob(lambda red: red <= 4, method="sampling", n=5000), 4 / 16)
    assert len(runs) < 10
