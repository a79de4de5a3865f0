"""Choose the cheapest description of the posterior that passes its check."""

from __future__ import annotations

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from causalppl.errors import CausalError
from causalppl.inference.fitting import condensed, ensemble, mirrors, mode, samplers, scaled, thresholds
from causalppl.inference.fitting.density import Density
from causalppl.inference.fitting.newton import Optimum
from causalppl.inference.fitting.ridges import Followed, Ridges
from causalppl.inference.fitting.samplers import Unsampled, Whitened
from causalppl.inference.fitting.scores import HOPELESS

METHODS = ("laplace", "importance", "svi", "nuts", "bootstrap")
_DRAWS = 1000
#: The most that a normal may misfit: the standard deviation of its log weights, for each root of a dimension.
_MISFIT = 0.6
#: Below this it is taken without trying to do better.
_NORMAL = 0.12
#: Above this, the mode lies in the neck of a funnel.
_WILD = 1e6
#: So does one whose ridge changes the log likelihood by this much.
_FUNNEL = 5.0
_MOST_UNKNOWNS = 2000
_MOST_SEARCHES = 3
#: More module weights than this make a network, whose posterior is nothing like a normal.
_NETWORK = 30
#: Each is chosen by itself only for so many unknowns.
_IMPORTANCE_UNKNOWNS, _NUTS_UNKNOWNS = 40, 60


@dataclass(frozen=True)
class Posterior:
    method: str
    centre: np.ndarray
    #: Many draws for summaries, and a few with the same mean and covariance for queries.
    draws: np.ndarray
    few: np.ndarray
    #: Pairs of vectors that fit equally well, of which the draws cover one at most.
    pairs: tuple[np.ndarray, ...] = ()

    def with_pairs(self, pairs: Iterable[np.ndarray]) -> Posterior:
        return replace(self, pairs=(*self.pairs, *pairs))

    @property
    def flat(self) -> np.ndarray:
        return np.reshape(self.pairs, (-1, len(self.centre)))


def infer(density: Density, method: str | None, trust: bool, rng: np.random.Generator) -> Posterior:
    coordinates = density.coordinates
    if method == "bootstrap" or (method is None and coordinates.of_kind("weight").sum() > _NETWORK):
        members = ensemble.bootstrap(density, rng)
        return Posterior("bootstrap", members[0], members, members)
    if len(coordinates.start) > _MOST_UNKNOWNS:
        raise CausalError(
            f"The story has {len(coordinates.start):,} unknown numbers, and the limit is {_MOST_UNKNOWNS:,}."
        )
    density.mind_infinities()
    for _ in range(_MOST_SEARCHES):
        found = _from_search(density, method, trust, rng)
        if (lower := _far_better(density, found)) is None:
            return found
        coordinates.start = lower
    raise Unsampled("The fit did not converge: it kept finding far better values. Start the unknowns nearer the data.")


def _far_better(density: Density, found: Posterior) -> np.ndarray | None:
    """An end of a ridge that shows the mode to be none. In a hierarchy's funnel, the loss falls without a mode."""
    if found.pairs and not density.has_hierarchy():
        losses = density.losses(found.flat)
        if losses.min() < density(found.centre)[0] - 2 * mirrors.RIVAL:
            return found.flat[losses.argmin()]
    return None


def _from_search(density: Density, method: str | None, trust: bool, rng: np.random.Generator) -> Posterior:
    if _can_sample(density, method) and (spreads := scaled.effects(density)):
        if (best := scaled.multiplied(density, spreads, rng)) is None:
            return _without_mode(density, density.coordinates.start, rng)
    else:
        best = mode.find(density, rng)
    density.check_rows(best.point.at)
    if (jumps := thresholds.jumping(density, best)).any():
        thresholds.check(density, jumps, method)
        mode.check_spike(density, best)
        found = _sampled("importance", *thresholds.annealed(density, best, rng))
        if not trust:
            at = found.draws[density.losses(found.draws).argmin()]
            mode.check_priors(density, replace(best, point=replace(best.point, at=at)))
        return found
    if not best.converged:
        mode.check_spike(density, best)
        if not _can_sample(density, method):
            raise _unconverged(density, best)
        return _without_mode(density, best.point.at, rng)
    if not trust:
        mode.check_priors(density, best)
    try:
        found = _around_mode(density, method, best, rng)
    except Unsampled:
        if not (_can_sample(density, method) and density.has_hierarchy()):
            raise
        return _without_mode(density, best.point.at, rng)
    return _with_rivals(density, found, best.point.at, [rival.at for rival in best.rivals])


def _with_rivals(density: Density, found: Posterior, at: np.ndarray, rivals: list[np.ndarray]) -> Posterior:
    """Adds the other modes and the mirror images of `at`, unless the draws reach them."""
    (low, high), spread = np.quantile(found.draws, [0.01, 0.99], 0), found.draws.std(0)
    rivals = [*rivals, *mirrors.mirrored(density, at, spread), *mirrors.exchanged(density, at)]
    missed = [rival for rival in rivals if ((rival < low - spread) | (rival > high + spread)).any()]
    found = replace(found, centre=at) if missed and not found.pairs else found
    return found.with_pairs(np.stack([rival, at]) for rival in missed)


def _around_mode(density: Density, method: str | None, best: Optimum, rng: np.random.Generator) -> Posterior:
    """The whole posterior where that can be had, and otherwise the part across its ridges."""
    ridges = Ridges(density, best)
    if (runaway := ridges.runaway()) is not None:
        raise _unbounded(density.coordinates.owners[runaway].item())
    white = ridges.across(ridges.flat)
    spread = _misfit(white, rng)
    if not spread < _WILD:
        mode.check_enough_cells(density)
    if method is None and not spread < _NORMAL and (ridges.bent != ridges.flat).any():
        _check_bounded(white)
        bent = ridges.follow(ridges.bent, rng)
        if bent.gap < _FUNNEL:
            latent_ridge = density.has_labels and bent.gap < _FUNNEL / 4
            if _is_sampled(white) and (ridges.sharp == ridges.flat).all() and not latent_ridge:
                with suppress(Unsampled):
                    return _across(ridges.follow(ridges.flat, rng), None, spread, rng)
            return _across(bent, None, _misfit(bent.middle, rng), rng)
    return _across(ridges.follow(ridges.flat, rng), method, spread, rng)


def _across(ridges: Followed, method: str | None, spread: float, rng: np.random.Generator) -> Posterior:
    """The slice at the mode can be a poor one: where a = b, the product of the two is never negative."""
    white = ridges.middle
    for end in islice(ridges.level_ends(), 4) if spread > _NORMAL and not white.density.is_noisy else ():
        if (misfit := _misfit(end, rng)) < spread / 2:
            white, spread = end, misfit
    found = _described(white, method, spread, rng)
    return replace(found, centre=white.origin).with_pairs(ridges.pairs) if ridges.pairs else found


def _is_sampled(white: Whitened) -> bool:
    return white.size <= _NUTS_UNKNOWNS and not white.density.is_noisy


def _misfit(white: Whitened, rng: np.random.Generator) -> float:
    draws = rng.normal(size=(16 if white.density.is_noisy else 48, white.size))
    logs = white.log_weights(draws)
    return float(logs.std() / math.sqrt(max(white.size, 1))) if logs.min() > -HOPELESS else math.inf


def _described(white: Whitened, method: str | None, spread: float, rng: np.random.Generator) -> Posterior:
    # A mild misfit is worth mending only where that is cheap.
    allowed = _MISFIT if white.density.is_noisy or white.size > _IMPORTANCE_UNKNOWNS else _NORMAL
    worthwhile = white.density.is_small and white.size == len(white.origin) <= _IMPORTANCE_UNKNOWNS
    worthwhile &= _NORMAL * (1 if white.size <= samplers.FEW_UNKNOWNS else 2) < spread < allowed
    if method is None and worthwhile and (sample := samplers.importance(white, _DRAWS, rng)) is not None:
        return _sampled("importance", white, sample)
    if (method in (None, "laplace") and spread < allowed) or not white.size:
        return _normal(method or "laplace", white, rng)
    _check_bounded(white)
    if method == "laplace":
        raise Unsampled("The posterior is too far from normal for Laplace's method. Leave out method=.")
    near = spread * math.sqrt(white.size) < 10 and white.size <= _IMPORTANCE_UNKNOWNS
    if method == "importance" or (method is None and near):
        if (sample := samplers.importance(white, _DRAWS, rng)) is not None:
            return _sampled("importance", white, sample)
        if method:
            raise Unsampled("The importance weights are too uneven. Leave out method=.")
    if method == "nuts" or (method is None and _is_sampled(white)):
        return _sampled("nuts", white, samplers.nuts(white, _DRAWS, rng))
    white = samplers.variational(white, rng)
    if not _misfit(white, rng) < _MISFIT:
        raise Unsampled('The posterior is too far from normal for SVI. Try method="nuts", or tighter priors.')
    return _normal("svi", white, rng)


def _normal(method: str, white: Whitened, rng: np.random.Generator) -> Posterior:
    counts = _DRAWS, min(128, max(32, white.size + 8))
    return Posterior(method, white.origin, *(white.at(_matched(count, white.size, rng)) for count in counts))  # type: ignore[arg-type]


def _sampled(method: str, white: Whitened, sample: np.ndarray) -> Posterior:
    few = _thinned(sample, 64 if white.size <= 20 else 128)
    moved = _moment_matched(few, sample)
    loss = white.losses(moved).mean() - 0.1 * math.sqrt(white.size)
    # The few may by chance fit better than the rest, so a second look uses more.
    left_ridge = not any(loss < white.losses(draws).mean() for draws in (few, _thinned(sample, 256)))
    few = _thinned(sample, 128) if left_ridge else moved
    return Posterior(method, white.at(few[0]), white.at(sample), white.at(few))


def _can_sample(density: Density, method: str | None) -> bool:
    """Whether NUTS may do without a mode, which needs a proper prior for every unknown."""
    proper = all(unknown.kind == "prior" for unknown in density.coordinates.unknowns.values())
    return method in (None, "nuts") and proper and not density.is_noisy


def _without_mode(density: Density, reached: np.ndarray, rng: np.random.Generator) -> Posterior:
    """A hierarchical prior has a proper posterior with no mode. SVI finds its bulk, and NUTS samples it."""
    start = scaled.opened(density, reached)
    condensed.condense(density)

    def sampled() -> Posterior:
        white = Whitened(density, start, np.diag(samplers.first_scale(density, start)))
        white = samplers.variational(white, rng, correlated=False)
        return _sampled("nuts", white, samplers.nuts(white, _DRAWS, rng))

    condensed.holds(density, [start])
    found = sampled()
    found = found if condensed.holds(density, found.few) else sampled()
    return _with_rivals(density, found, found.centre, [])


def _unconverged(density: Density, best: Optimum) -> CausalError:
    worst = density.coordinates.named(np.argsort(-np.abs(best.point.slope * best.scale))[:3])
    return CausalError(
        f"The fit did not converge: {worst} kept moving. The data may put no bound on them, as when a scale can fall "
        "to zero. Give each a prior with parameter(name, prior)."
    )


def _check_bounded(white: Whitened) -> None:
    density, basis, loss = white.density, white.basis, white.density(white.origin)[0]
    for i, name in enumerate(density.coordinates.owners.tolist()):
        if density.coordinates.unknowns[name].kind != "prior" and (spread := np.linalg.norm(basis[i])) > 1:
            step = 10 * basis @ basis[i] / spread
            if min(density(white.origin + sign * step)[0] for sign in (1, -1)) < loss + 2:
                raise _unbounded(name)


def _unbounded(name: str) -> CausalError:
    return CausalError(
        f"The data put no bound on {name!r}: it fits as well when it goes to its limit, as a weight does whose cause "
        "predicts perfectly. Give it a prior with parameter(name, prior)."
    )


def _matched(count: int, size: int, rng: np.random.Generator) -> np.ndarray:
    """Normal draws with a mean of exactly zero and, where there are enough, exactly unit covariance."""
    draws = samplers.even_normals(count, size, rng)
    left, _, right = np.linalg.svd(draws - draws.mean(0), full_matrices=False)
    rank = min(size, count - 1)
    return left[:, :rank] @ right[:rank] * math.sqrt((count - 1) * size / max(rank, 1))


def _thinned(sample: np.ndarray, count: int) -> np.ndarray:
    """Draws evenly spaced along the most skewed coordinate, so that its tails are there."""
    standard = (sample - sample.mean(0)) / sample.std(0)
    order = np.argsort(sample[:, np.abs((standard**3).mean(0)).argmax()])
    few = sample[order[((np.arange(count) + 0.5) * len(sample) / count).astype(int)]]
    return np.roll(few, count // 2, 0)  # The first serves as the centre.


def _moment_matched(few: np.ndarray, sample: np.ndarray) -> np.ndarray:
    """The few, moved a little to have the mean and covariance of all, or for many unknowns their spread."""
    count, size = few.shape
    centred = (few - few.mean(0)) / few.std(0, ddof=1)
    if 2 * size < count:
        own, wanted = (
            np.linalg.cholesky(np.corrcoef(d.T).reshape(size, size) + 1e-12 * np.eye(size)) for d in (few, sample)
        )
        centred = (wanted @ np.linalg.solve(own, centred.T)).T
    return sample.mean(0) + centred * sample.std(0)
