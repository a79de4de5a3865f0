"""Answer a query on a fitted model: once in full at the centre, and then briefly at each of a few posterior draws."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from causalppl.errors import CausalError, explaining, listing
from causalppl.inference import queries
from causalppl.inference.choose import Options
from causalppl.inference.fitting import redrawn
from causalppl.inference.fitting.parameters import WAY_OUT, drift, plain
from causalppl.inference.situation import Situation
from causalppl.results import Estimate, Mediation, Samples, Table

Result = TypeVar("Result", Estimate, Mediation, Table)
#: The units sampled at each draw. All draws share their noise, so little of its error is left in their differences.
_UNITS_PER_DRAW = {"sampling": 10_000, "weighting": 2500, "rejection": 2500}
_MOST_SAMPLED_DRAWS = 32


_at_other_values = partial(
    explaining,
    "The story fails for some units at values of its unknowns that fit the data",
    "Keep each parameter in range, as logits= does for a chance.",
)


def _parts(result: Any) -> dict[Any, Estimate]:
    if isinstance(result, Table):
        return dict(result.estimates)
    return dict(vars(result)) if isinstance(result, Mediation) else {None: result}


def answer(
    situation: Situation, query: Callable[[Situation, Options], Result], options: Options, is_probability: bool = False
) -> Result:
    fit, variables = situation.story.fit, situation.story.structure().variables
    most = max(200, 10**7 // sum(variable.example.numel() for variable in variables.values()))
    full = query(situation, options if options.n or most > 20_000 else replace(options, n=most))
    method = next(iter(_parts(full).values())).method
    units = min(_UNITS_PER_DRAW.get(method, math.inf), most // 5, options.n or math.inf)
    if situation.rows and method in _UNITS_PER_DRAW:
        units = min(units, max(100, 200_000 // situation.rows))
    brief = replace(options, n=int(units)) if method in _UNITS_PER_DRAW else options
    centre = _parts(full if brief is options else query(situation, brief))
    near = _unscouted(situation, lambda each: query(each, brief), centre) if method == "sampling" else situation
    with _at_other_values():
        drawn = [_parts(query(each, brief)) for each in redrawn.situations(near, fit.few)]
        ends = [_parts(query(each, brief)) for each in redrawn.situations(situation, fit.flat)]
    parts = {}
    for key, estimate in _parts(full).items():
        runs = [[run.get(key) for run in each] for each in ([centre], drawn, ends)]
        found = [_stacked(each, "value", estimate) for each in runs]
        moved = _beyond_error(found[2], _stacked(runs[2], "stderr", estimate))
        parts[key] = _widened(estimate, fit, found[1] - found[0], moved, is_probability)
        parts[key] = _without_plate(parts[key], situation)
    whole: Any = Table(parts) if isinstance(full, Table) else parts.get(None) or Mediation(**parts)
    return whole


def _unscouted(situation: Situation, query: Callable[[Situation], Any], centre: dict[Any, Estimate]) -> Situation:
    """A look at far tails takes a third of the time. If it changed nothing at the centre, the draws do without."""
    with suppress(CausalError):
        found = _parts(query(quick := replace(situation, scouted=False)))
        if found.keys() == centre.keys() and all(np.array_equal(found[key].value, centre[key].value) for key in found):
            return quick
    return situation


def _stacked(estimates: list[Estimate | None], field: str, like: Estimate) -> np.ndarray:
    """A state that some run lacks has no probability in it."""
    numbers = [np.zeros_like(like.value) if each is None else getattr(each, field) for each in estimates]
    return np.reshape(numbers, (len(numbers), *np.shape(like.value)))


def _beyond_error(ends: np.ndarray, stderr: np.ndarray) -> np.ndarray:
    """How far an answer moves between equally good values, which need not use the same noise in the same way."""
    return np.maximum(drift(ends) - 3 * math.sqrt(2) * stderr.max(0, initial=0), 0)


def _widened(estimate: Estimate, fit: Any, changes: np.ndarray, moved: np.ndarray, is_probability: bool) -> Estimate:
    """The `changes` from the centre to each draw are added to the full answer, which has the least error."""
    from scipy.stats import pearson3, t

    values = estimate.value + changes
    value, spread = values.mean(0), values.std(0, ddof=1)
    # A ridge is followed until the loss has risen as it does at two standard deviations.
    if (moved > 2 * spread + 1e-6 * np.abs(value)).any():
        raise CausalError(
            f"The data do not determine {estimate.label}: other values of {listing(fit.free or list(fit))} fit as well "
            f"and change it. {WAY_OUT}"
        )
    stderr = np.sqrt(spread**2 + estimate.stderr**2 + moved**2 / 2)
    reach = (t.ppf(0.975, len(values) - 1) if fit.method == "bootstrap" else 1.96) * stderr
    low, high = value - reach, value + reach
    if fit.method in ("importance", "nuts"):  # The quantiles of a gamma distribution with the answer's skewness.
        skew = np.clip(np.mean((values - value) ** 3, 0) / np.maximum(stderr, 1e-100) ** 3, -2, 2)
        skew = skew * np.maximum(0, 1 - 24 / len(values) / np.maximum(skew**2, 1e-12))  # Less what chance gives.
        low, high = (value + pearson3.ppf(level, skew) * stderr for level in (0.025, 0.975))
        margin = 1.96 * np.asarray(estimate.stderr) + moved
        low, high = np.maximum(low, values.min(0) - margin), np.minimum(high, values.max(0) + margin)
    if is_probability:
        value, low, high = (np.clip(part, 0, 1) for part in (value, low, high))
    value, stderr, low, high = plain(value, stderr, low, high)
    notes = ("the story's functional form is right",) * fit.trusted
    notes += ("the network's own bias is small",) * (fit.method == "bootstrap")
    bounds = estimate.bounds and (np.minimum(estimate.bounds[0], value), np.maximum(estimate.bounds[1], value))
    method = f"{estimate.method}, fitted by {fit.method}"
    return Estimate(estimate.label, value, stderr, (low, high), False, method, estimate.assumptions + notes, bounds)


def _without_plate(estimate: Estimate, situation: Situation) -> Estimate:
    axis = 1 if situation.rows else 0
    if not situation.story.fit.plated or np.shape(estimate.value)[axis : axis + 1] != (1,):
        return estimate
    parts = (np.squeeze(part, axis) for part in (estimate.value, estimate.stderr, *estimate.interval))
    value, stderr, low, high = plain(*parts)
    return replace(estimate, value=value, stderr=stderr, interval=(low, high))


def sample(situation: Situation, options: Options) -> Samples:
    """The posterior predictive: the units are shared out among the draws, and shuffled."""
    fit, n, rng = situation.story.fit, options.n or 1, np.random.default_rng(options.seed)
    picked = torch.from_numpy(rng.permutation(len(next(iter(fit.few.values()))))[: min(n, _MOST_SAMPLED_DRAWS)])
    drawn = redrawn.situations(situation, {name: each[picked] for name, each in fit.few.items()})
    shares = zip(drawn, np.array_split(np.arange(n), len(picked)), strict=True)
    with _at_other_values():
        parts = [queries.sample(each, Options(options.method, len(u), int(rng.integers(2**62)))) for each, u in shares]
    order, axis = torch.from_numpy(rng.permutation(n)), 2 if situation.rows else 1
    tensors = {name: torch.cat([part[name] for part in parts])[order] for name in parts[0]}
    return replace(parts[0], tensors={n: t.squeeze(axis) if n in fit.plated else t for n, t in tensors.items()})
