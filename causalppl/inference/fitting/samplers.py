"""Importance sampling, SVI and NUTS, in coordinates where the posterior is nearly standard normal."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.ops.stats import effective_sample_size, split_gelman_rubin
from torch import Tensor

from causalppl.errors import CausalError
from causalppl.inference.fitting import hamiltonian
from causalppl.inference.fitting.density import Density
from causalppl.inference.training import Schedule, train

_DEGREES, _CHAINS = 8, 8
#: With integrals, the posterior is followed along each axis for no more than this.
FEW_UNKNOWNS = 6
#: NUTS starts no further round after this many steps.
_MOST_STEPS = 100_000


class Unsampled(CausalError):
    """No method described the posterior well enough."""


@dataclass(frozen=True)
class Whitened:
    density: Density
    origin: np.ndarray
    basis: np.ndarray

    @property
    def size(self) -> int:
        return self.basis.shape[1]

    def at(self, white: np.ndarray) -> np.ndarray:
        return self.origin + white @ self.basis.T

    def moved(self, mean: np.ndarray, root: np.ndarray) -> Whitened:
        """The coordinates in which this normal is the standard one."""
        return Whitened(self.density, self.at(mean), self.basis @ root)

    def losses(self, draws: np.ndarray) -> np.ndarray:
        return np.minimum(self.density.losses(self.at(draws)), 1e100)

    def log_weights(self, draws: np.ndarray) -> np.ndarray:
        """Up to a constant, for standard normal draws."""
        return (draws**2).sum(1) / 2 - self.losses(draws)

    def with_slope(self, white: np.ndarray) -> tuple[float, np.ndarray]:
        loss, slope = self.density(self.at(white))
        return loss, slope @ self.basis

    def loss(self, white: Tensor) -> Tensor:
        """The loss as a torch function, with the gradient that the density gives."""
        loss, slope = self.with_slope(white.detach().numpy())
        return loss + (white - white.detach()) @ torch.from_numpy(slope)


def even_normals(count: int, size: int, rng: np.random.Generator) -> np.ndarray:
    """Standard normal draws that are spread more evenly than random ones."""
    grid = torch.quasirandom.SobolEngine(max(size, 1), scramble=True, seed=int(rng.integers(2**31)))
    return torch.special.ndtri(grid.draw(count, dtype=torch.float64).clamp(1e-9, 1 - 1e-9)).numpy()[:, :size]


def importance(white: Whitened, count: int, rng: np.random.Generator) -> np.ndarray | None:
    """Draws by resampling, from the first proposal whose weights are even. None if there is no such one."""
    found = None if white.density.is_noisy and white.size > FEW_UNKNOWNS else _from_profiles(white, rng)
    if (found := found or _from_student(white, rng)) is None:
        return None
    draws, weights = found
    return draws[rng.permutation(np.searchsorted(weights.cumsum(), (np.arange(4 * count) + 0.5) / (4 * count)))]


def _normalised(log_weights: np.ndarray) -> tuple[np.ndarray, float]:
    """The weights, and the number of equally weighted draws that they are worth."""
    weights = np.exp(log_weights - log_weights.max())
    weights /= weights.sum()
    return weights, 1 / (weights @ weights)


def _from_profiles(white: Whitened, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray] | None:
    """Each axis is drawn by itself from the posterior along it. That suits skewed unknowns, such as a table's cells."""
    from scipy.interpolate import PchipInterpolator
    from scipy.special import ndtr

    knots, edges = np.sinh(np.linspace(-3.5, 3.5, 21)), np.sinh(np.linspace(-3.5, 3.5, 2001))
    losses = _profiles(white, knots)
    rises = np.minimum(losses - losses.min(1, keepdims=True), 200)
    if rises[:, [0, -1]].min() < 8:  # The tails reach beyond the knots.
        return None
    rises = 0.9 * PchipInterpolator(knots, rises, axis=1)((edges[1:] + edges[:-1]) / 2)
    masses = np.pad(np.exp(-rises) * np.diff(edges), ((0, 0), (1, 0))).cumsum(1)
    for size in (64, 512) if white.density.is_noisy else (256, 3072):
        levels = ndtr(even_normals(size, white.size, rng)).T
        draws = np.array([np.interp(level * mass[-1], mass, edges) for level, mass in zip(levels, masses, strict=True)])
        own = np.take_along_axis(rises, np.searchsorted(edges[1:-1], draws), 1).sum(0)
        weights, effective = _normalised(own - white.losses(draws.T))
        if effective < size / 3:
            return None
    return (draws.T, weights) if weights.max() < max(0.01, 10 / size) else None


def _profiles(white: Whitened, knots: np.ndarray) -> np.ndarray:
    """The loss along each axis. Integrals are slow to follow a wild point, so they go outward only up to a wall."""
    points = np.kron(np.eye(white.size), knots[:, None])
    if not white.density.is_noisy:
        return white.losses(points).reshape(white.size, -1)
    losses, middle = np.full((white.size, len(knots)), 1e100), len(knots) // 2
    for line, found in zip(points.reshape(*losses.shape, -1), losses, strict=True):
        for way in (range(middle, -1, -1), range(middle, len(knots))):
            for i in way:
                found[i] = white.losses(line[i][None])[0]
                if found[i] > found[middle] + 15:
                    break
    return losses


def _from_student(white: Whitened, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray] | None:
    """A Student t, which is refitted to the weights twice."""
    from scipy.special import chdtri, ndtr

    mean, root = np.zeros(white.size), np.eye(white.size)
    for size in (256, 512, 4096) if not white.density.is_noisy else (128, 1024 if white.density.is_small else 512):
        normals = even_normals(size, white.size + 1, rng)
        standard = normals[:, 1:] / np.sqrt(chdtri(_DEGREES, ndtr(normals[:, :1])) / _DEGREES)
        draws = mean + standard @ root.T
        own = (_DEGREES + white.size) / 2 * np.log1p((standard**2).sum(1) / _DEGREES)
        weights, effective = _normalised(own - white.losses(draws))
        if effective < 8:
            return None
        share = effective / (effective + 2 * white.size)
        centred = draws - (mean := weights @ draws)
        root = np.linalg.cholesky(share * (centred.T * weights) @ centred + (1 - share) * root @ root.T)
    return None if effective < size / 6 or weights.max() > 0.02 else (draws, weights)


def variational(white: Whitened, rng: np.random.Generator, correlated: bool = True) -> Whitened:
    """The coordinates of the best normal, on the training loop. A large one keeps the mode's correlations."""
    zeros, full = torch.zeros(white.size, dtype=torch.float64), correlated and white.size <= 30

    def model() -> None:
        pyro.factor("posterior", -white.loss(pyro.sample("white", dist.Normal(zeros, 1).to_event(1).mask(False))))

    def root(scale: Tensor, lower: Tensor) -> Tensor:
        return scale.exp().diag() + lower.view(white.size, -1).tril(-1) / 4 if full else scale.exp().diag()

    def guide() -> None:
        loc, scale = pyro.param("loc", zeros.clone()), pyro.param("scale", zeros.clone())
        lower = pyro.param("lower", zeros.new_zeros(white.size**2 if full else 1))
        normal = dist.MultivariateNormal(loc, scale_tril=root(scale, lower)) if full else dist.Normal(loc, scale.exp())
        pyro.sample("white", normal.to_event(0 if full else 1))

    schedule = Schedule(6000, 0.03 if correlated else 0.05, 0.02 * math.sqrt(white.size))
    result = train(model, guide, schedule=schedule, seed=int(rng.integers(2**31)), device="cpu", route="eager")
    if not result.converged:
        raise Unsampled("The fit did not converge: SVI was still gaining after 6,000 steps. Check the priors' units.")
    white = white.moved(result.params["loc"].numpy(), root(result.params["scale"], result.params["lower"]).numpy())
    return _steadied(white, rng) if full else white


def _steadied(white: Whitened, rng: np.random.Generator) -> Whitened:
    """One Newton step on the ELBO, from evenly spread draws, takes out the noise of the last steps."""
    half = even_normals(64, white.size, rng)
    half = np.linalg.solve(np.linalg.cholesky(half.T @ half / len(half)), half.T).T
    draws = np.concatenate([half, -half])
    slopes = np.array([white.with_slope(draw)[1] for draw in draws])
    bends, axes = np.linalg.eigh((draws.T @ slopes + slopes.T @ draws) / (2 * len(draws)))
    if not 0.5 < bends[0] <= bends[-1] < 2:
        return white
    return white.moved(-axes @ (slopes.mean(0) @ axes / bends), axes / np.sqrt(bends))


def first_scale(density: Density, start: np.ndarray) -> np.ndarray:
    """A cautious size for a first step in each coordinate, from the curvature at the start."""
    bends = [
        (density(start + 1e-4 * unit)[1] - density(start - 1e-4 * unit)[1]) @ unit / 2e-4 for unit in np.eye(len(start))
    ]
    scale = np.where(np.abs(bends) > 0, 3 / np.sqrt(np.abs(bends) + 1e-300), 1)
    return np.where(density.coordinates.signed, scale, np.minimum(scale, 1))


def nuts(white: Whitened, count: int, rng: np.random.Generator) -> np.ndarray:
    """Chains that mix slowly run on, and those that diverge are tuned once more, to smaller steps."""
    batched = white.density.batched(_CHAINS)

    def function(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        losses, slopes = batched(white.at(points))
        return losses, slopes @ white.basis

    chains = hamiltonian.Chains(function, rng.normal(size=(_CHAINS, white.size)) / 2, rng)
    problem = "needs too many steps"
    for accept in (0.85, 0.97):
        if chains.steps > _MOST_STEPS or not chains.warm_up(accept, _MOST_STEPS):
            break
        runs: list[np.ndarray] = []
        divergences = 0
        while not runs or (len(runs) < 6 and chains.steps < _MOST_STEPS and divergences <= len(runs) * count / 200):
            runs.append(chains.draw(count // _CHAINS))
            divergences += chains.divergences
            draws = torch.from_numpy(np.concatenate(runs, 1))
            mixed = split_gelman_rubin(draws).max() < 1.05 and effective_sample_size(draws).min() > 150
            if mixed and divergences <= len(runs) * count / 200:
                return draws.flatten(0, 1).numpy()
        problem = f"met {divergences} divergences" if divergences > len(runs) * count / 200 else "chains disagree"
    raise Unsampled(
        f"The fit did not converge: NUTS {problem}. Add rows, tighten the priors, or write a hierarchical effect as "
        "mean + scale * parameter(name, Normal(0, 1))."
    )
