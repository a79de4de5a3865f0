"""Simulated studies with known effects. Each takes a generator and a size, and gives a `Study`."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from causalppl import CausalGraph, estimate


class Study(NamedTuple):
    edges: list
    data: dict
    truth: float
    options: dict = {}  # noqa: RUF012
    confounded: tuple = ()

    def estimate(self):
        return estimate(CausalGraph(self.edges, confounded=self.confounded), self.data, "t", "y", **self.options)


def confounded(x, t, y, truth, **options):
    data = {f"x{j}": np.ascontiguousarray(column) for j, column in enumerate(x)}
    edges = [(name, end) for name in data for end in "ty"] + [("t", "y")]
    return Study(edges, data | {"t": t, "y": y}, truth, options)


def flip(rng, chance):
    return 1.0 * (rng.random(len(chance)) < chance)


def linear(rng, n):
    x = rng.normal(size=(10, n))
    t = flip(rng, expit(0.3 * x.sum(0)))
    return confounded(x, t, 2 * t + x.sum(0) + rng.normal(size=n), 2)


def curved(rng, n):
    x = rng.normal(size=(10, n))
    t = flip(rng, expit(np.sin(2 * x[0]) + 0.5 * x[1] ** 2 + 0.5 * x[2] * x[3] - 0.5))
    y = (2 + x[0]) * t + 2 * np.sin(2 * x[0]) + x[1] ** 2 + x[2] * x[3] + x[4] + rng.normal(size=n)
    return confounded(x, t, y, 2)


def slight_curves(rng, n):
    x = rng.normal(size=(10, n))
    t = flip(rng, expit(0.12 * (x**2 - 1).sum(0)))
    return confounded(x, t, t + 0.08 * (x**2).sum(0) + rng.normal(size=n), 1)


def steps(rng, n):
    x = rng.uniform(size=(4, n))
    both = (x[1] > 0.5) * (x[2] > 0.4)
    t = flip(rng, 0.2 + 0.3 * (x[0] > 0.7) + 0.3 * both)
    return confounded(x, t, t + 3 * (x[0] > 0.7) + 2 * both + rng.normal(size=n), 1)


def friedman(rng, n):
    x = rng.uniform(size=(5, n))
    wave = np.sin(np.pi * x[0] * x[1])
    t = flip(rng, np.clip(wave, 0.1, 0.9))
    y = (x[0] + x[1]) / 2 * t + 10 * wave + 20 * (x[2] - 0.5) ** 2 + 10 * x[3] + 5 * x[4] + rng.normal(size=n)
    return confounded(x, t, y, 0.5)


def kang_schafer(rng, n):
    """Only distorted forms of the confounders are seen."""
    z = rng.normal(size=(4, n))
    x = [np.exp(z[0] / 2), z[1] / (1 + np.exp(z[0])) + 10, (z[0] * z[2] / 25 + 0.6) ** 3, (z[1] + z[3] + 20) ** 2]
    t = flip(rng, expit(np.array([-1, 0.5, -0.25, -0.1]) @ z))
    return confounded(x, t, 210 + 10 * t + np.array([27.4, 13.7, 13.7, 13.7]) @ z + rng.normal(size=n), 10)


def network(rng, n):
    """Both responses are small random networks of the same six covariates."""
    x = rng.normal(size=(6, n))
    hidden = np.tanh(rng.normal(size=(8, 6)) * 0.6 @ x + rng.normal(size=(8, 1)))
    mix = rng.normal(size=8)
    signal = (mix @ hidden) / np.linalg.norm(mix)
    t = flip(rng, expit(1.2 * (signal - signal.mean())))
    return confounded(x, t, t + 5 * signal + rng.normal(size=n), 1)


def ratios(rng, n):
    """Weight, height, income and household size are seen. Body mass and income per head confound."""
    z = rng.normal(size=(5, n))
    height, people = 1.7 + 0.1 * z[0], 1 + rng.poisson(1.5, n)
    x = [height, np.exp(3.2 + 0.18 * z[1]) * height**2, people, np.exp(10 + 0.7 * z[2]) * people, z[3]]
    t = flip(rng, expit(0.7 * z[1] - 0.6 * z[2] + 0.3 * z[3] - 0.3))
    y = (2 + z[1]) * t + 6 * z[1] - 5 * z[2] + 2 * z[1] * z[2] + z[3] + rng.normal(size=n)
    return confounded(x, t, y, 2)


def hot_spots(rng, n):
    """Treatment and outcome are both high near three places on a map."""
    x = rng.uniform(-2, 2, size=(4, n))
    near = sum(np.exp(-((x[0] - a) ** 2 + (x[1] - b) ** 2) / 0.6) for a, b in ((-1, -1), (0.8, 0.3), (-0.5, 1.2)))
    t = flip(rng, expit(2.5 * near - 1 + 0.3 * x[2]))
    return confounded(x, t, t + 6 * near + x[2] + rng.normal(size=n), 1)


def tangled(rng, n):
    """Each covariate is a distorted mix of the five confounders."""
    z = rng.normal(size=(5, n))
    x = [
        np.sinh(z[0] + 0.3 * z[4]),
        z[1] * np.exp(0.3 * z[0]),
        np.exp(0.5 * (z[2] + z[1])),
        z[3] + 0.5 * z[2] ** 2,
        expit(z[4] + z[3]),
    ]
    t = flip(rng, expit(np.array([0.5, -0.4, 0.5, 0.4, -0.3]) @ z))
    return confounded(x, t, 3 * t + np.array([6, -4, 8, 5, -3]) @ z + rng.normal(size=n), 3)


def bottleneck(rng, n):
    """The least of three inputs limits the outcome, and a fourth multiplies it."""
    x = rng.gamma(4, 0.25, size=(7, n))
    least = x[:3].min(0)
    t = flip(rng, expit(2.5 * (least - 0.6) + 0.5 * np.log(x[3])))
    return confounded(x, t, 2 * t + 10 * least * np.sqrt(x[3]) + x[4] + rng.normal(size=n), 2)


def _joint(rng, x, hidden, on_treatment=0.7, on_outcome=0.7):
    """One function of several covariates confounds, and the last covariate adds a slope."""
    hidden = (hidden - hidden.mean()) / hidden.std()
    t = flip(rng, expit(np.clip(on_treatment * hidden, -2.5, 2.5)))
    return confounded(x, t, t + on_outcome * hidden + x[-1] + rng.normal(size=len(t)), 1)


def wave_along_a_sum(rng, n):
    return _joint(rng, x := rng.normal(size=(10, n)), np.sin(x[:4].sum(0)))


def quadrants(rng, n):
    return _joint(rng, x := rng.normal(size=(10, n)), np.sign(x[0] * x[1]))


def largest_of_five(rng, n):
    return _joint(rng, x := rng.normal(size=(10, n)), x[:5].max(0))


def treated_in_a_ball(rng, n):
    return _joint(rng, x := rng.normal(size=(6, n)), 1.0 * (np.square(x[:3]).sum(0) < 2), 1.4, 0.28)


def three_of_five(rng, n):
    x = 0.55 * rng.normal(size=n) + 0.83 * rng.normal(size=(5, n))
    return _joint(rng, x, 1.0 * ((x > 0.25).sum(0) >= 3), 1.4, 1)


def unlike_arms(rng, n):
    """The controls' outcome is exponential in many covariates and the treated units' is linear, as in Hill (2011)."""
    x = np.vstack([rng.normal(size=(6, n)), rng.random((19, n)) < 0.4])
    index = rng.choice(5, 25, p=[0.6, 0.1, 0.1, 0.1, 0.1]) / 10
    t = flip(rng, expit(0.5 * x[0] - 0.5 * x[1] + x[7] - x[8] - 1.5))
    y = np.where(t, 10 + index @ x, np.exp(index @ x + 1)) + rng.normal(size=n)
    control = np.exp(1 + index[:6] @ index[:6] / 2) * np.prod(0.6 + 0.4 * np.exp(index[6:]))
    return confounded(x, t, y, 10 + 0.4 * index[6:].sum() - control)


def skewed_on_the_treated(rng, n):
    x = np.exp(z := rng.normal(size=(3, n)))
    t = flip(rng, expit(z[0] - 0.5 * z[1] - 2))
    y = 3 * t + 2 * z[0] + np.sqrt(x[1]) + x[2] + np.sqrt(x[0]) * rng.standard_t(5, n)
    return confounded(x, t, y, 3, target="att")


def rare_events(rng, n):
    x = np.array([rng.normal(size=n), rng.integers(2, size=n), rng.integers(4, size=n)])
    t = flip(rng, expit(np.abs(x[0]) - x[1] + (x[2] == 2) - 0.5))
    return confounded(x, t, flip(rng, 0.05 * t + 0.2 * expit(2 * np.abs(x[0]) - 2 * x[1] + (x[2] == 2) - 2)), 0.05)


def three_arms(rng, n):
    x = rng.normal(size=(3, n))
    arm = (np.array([0 * x[0], 0.7 * x[0], np.abs(x[1]) - 0.8]) + rng.gumbel(size=(3, n))).argmax(0)
    y = np.array([0, 1, 3])[arm] + x[0] + 2 * np.abs(x[1]) + rng.normal(size=n)
    return confounded(x, np.array(list("abc"))[arm], y, 2, treated="c", control="b")


def _doses(rng, n):
    x = rng.normal(size=(4, n))
    t = np.sin(2 * x[0]) + 0.5 * x[1] + (1 + 0.5 * np.tanh(x[2])) * rng.normal(size=n)
    return x, t, (1 + x[2]) * t + 0.3 * t**2 + 2 * np.sin(2 * x[0]) + x[1] ** 2 + rng.normal(size=n)


def slope(rng, n):
    return confounded(*_doses(rng, n), 1)


def two_doses(rng, n):
    return confounded(*_doses(rng, n), 1.3, treated=1, control=0)


def _front_door(rng, n, t, u):
    m = t + rng.normal(size=n)
    y = m + 0.5 * m**2 + 2 * u + rng.normal(size=n)
    return [("t", "m"), ("m", "y")], {"t": t, "m": m, "y": y}


def front_door(rng, n):
    u = rng.normal(size=n)
    return Study(*_front_door(rng, n, flip(rng, expit(1.5 * u)), u), 1.5, confounded=[("t", "y")])


def front_door_dose(rng, n):
    u = rng.normal(size=n)
    return Study(*_front_door(rng, n, u + rng.normal(size=n), u), 1, confounded=[("t", "y")])


def instrument(rng, n):
    u, w = rng.normal(size=(2, n))
    z = flip(rng, expit(np.abs(w) - 0.8))
    t = flip(rng, expit(2 * z + u - 1))
    data = {"w": w, "z": z, "t": t, "y": 2 * t + u + np.abs(w) + rng.normal(size=n)}
    return Study([("w", "z"), ("w", "y"), ("z", "t"), ("t", "y")], data, 2, {"instrument": "z"}, [("t", "y")])


STUDIES = [
    *(
        linear,
        curved,
        slight_curves,
        steps,
        friedman,
        kang_schafer,
        network,
        ratios,
        hot_spots,
        tangled,
        bottleneck,
        wave_along_a_sum,
        quadrants,
        largest_of_five,
        treated_in_a_ball,
        three_of_five,
        unlike_arms,
        skewed_on_the_treated,
        rare_events,
        three_arms,
    ),
    *(slope, two_doses, front_door, front_door_dose, instrument),
]


def random_story(rng, n, kind, size=8):
    """The edges of a random graph, and rows from it. `kind` is "linear", "nonlinear", "discrete" or "mixed"."""
    curves = [np.tanh, np.square, np.abs, lambda x: np.sin(2 * x), lambda x: x]
    edges, data = [], {}
    for child in (f"v{i}" for i in range(size)):
        parents = [str(name) for name in rng.permutation(list(data))[: rng.integers(1, 3)]]
        edges += [(parent, child) for parent in parents]
        inputs = [(data[name] - data[name].mean()) / (data[name].std() or 1) for name in parents]
        if kind == "discrete":
            table = rng.dirichlet([0.7] * 3, size=[3] * len(parents))[tuple(data[name] for name in parents)]
            data[child] = (rng.random((n, 1)) > table.cumsum(-1)[..., :2]).sum(1)
            continue
        shapes = [curves[-1 if kind == "linear" else rng.integers(len(curves))](x) for x in inputs]
        mean = sum((rng.choice([-1, 1]) * rng.uniform(0.5, 1) * shape for shape in shapes), np.zeros(n))
        if kind == "mixed" and rng.random() < 0.5:
            data[child] = flip(rng, expit(1.5 * mean - 1))
        elif kind == "linear" or not inputs:
            data[child] = mean + rng.normal(size=n)
        else:
            mean += 0.5 * rng.integers(2) * np.prod(inputs, axis=0)
            data[child] = mean + 0.6 * (1 + 0.5 * np.tanh(inputs[0])) * rng.standard_t(6, n)
    return edges, data
