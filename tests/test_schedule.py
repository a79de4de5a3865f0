"""Freeing values that no later step needs changes the memory, and nothing else."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from helpers import normal

from causalppl import scm
from causalppl.inference.plan import Plan


def walk(steps):
    def story():
        x = normal("x0")
        for step in range(1, steps):
            x = normal(f"x{step}", 0.5 * x + pyro.sample(f"jump{step}", dist.Poisson(x.sigmoid())))

    return scm(story)


def plan_for(model, name):
    """The variable in every world."""

    def ask(plan):
        return [[(1, plan.network.node(world, name))] for world in plan.worlds]

    return Plan(model._situation, model._situation.story.structure(), np.arange(1), ask)


def test_the_batch_does_not_shrink_with_the_length_of_a_chain():
    short, long = (plan_for(walk(steps).counterfactual(x0=1), f"x{steps - 1}") for steps in (5, 100))
    assert long.chunk(lean=True) == short.chunk() > 3 * long.chunk()


@pytest.mark.parametrize("change", [1.0, lambda x1: x1 + 1, dist.Normal(0.0, 1.0)])
def test_a_lean_batch_has_the_same_targets_and_weights(change):
    model = walk(8).condition(jump3=1, x5=0.5).counterfactual(x1=change).counterfactual(jump4=lambda x0: x0 > 0)
    plan = plan_for(model, "x7")
    full, lean = (plan.start(plan.all_rows, 50, 0) for _ in range(2))
    torch.testing.assert_close(plan.simulate(lean, lean=True), plan.simulate(full))
    assert lean.columns.keys() == {*plan.targets, *plan.evidence} and not lean.noise.draws and not lean.settled
    assert all(torch.equal(lean.columns[node].value, full.columns[node].value) for node in plan.targets)


@pytest.mark.parametrize("seed", range(3))
def test_a_lean_batch_gives_its_bad_unit_to_the_loop(seed):
    """One unit among 50 has a negative rate."""
    plan = plan_for(scm(lambda: normal("x")), "x")
    plan.simulate(batch := plan.start(plan.all_rows, 50, (seed, 1)))
    edge = batch.columns[plan.targets[0]].value.sort().values[:2].mean().item()
    model = scm(lambda: pyro.sample("y", dist.Poisson(normal("z", normal("x"), 1e-6) - edge)))
    with pytest.raises(ValueError, match="rate"):
        model.mean("y", n=50, seed=seed)


#: Each fails for about 1 unit in 20,000, of which the loop's 10,000 would often have none.
RARE_FAULTS = {
    "scale": lambda x: dist.Normal(0.0, 3.9 + x),
    "chance": lambda x: dist.Bernoulli(0.5 + x.clamp(min=0) / 7.8),
    "ends": lambda x: dist.Uniform(x, 3.9),
    "covariance": lambda x: dist.MultivariateNormal(torch.zeros(2), torch.eye(2) * (3.9 + x)),
    "index": lambda x: dist.Normal(torch.ones(1)[(x > 3.9).long()], 1.0),
    "branch": lambda x: dist.Normal([0.0][int(x > 3.9)], 1.0),
}


@pytest.mark.parametrize("family", RARE_FAULTS.values(), ids=RARE_FAULTS)
@pytest.mark.parametrize("policy", [False, True])
def test_one_bad_unit_among_all_that_were_drawn_stops_the_query(family, policy):
    model = scm(lambda: pyro.sample("y", family(normal("x"))))
    with pytest.raises((ValueError, IndexError, torch.linalg.LinAlgError)):
        (model.do(y=family) if policy else model).mean("y")
