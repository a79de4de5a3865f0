"""The values of a treatment at which a curve is drawn."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from causalppl.errors import CausalError
from causalppl.inference import queries
from causalppl.inference.choose import Options
from causalppl.inference.distribution import distribution
from causalppl.inference.situation import Situation

_POINTS = 9
_MOST_STATES = 12


def grid(situation: Situation, name: str, given: Iterable[Any] | None) -> list[Any]:
    """Those given, or else all of a few states, or else even steps over the middle 95% of the units."""
    story = situation.story
    variable = story.variable(story.structure(), name)
    if situation.rows:
        raise CausalError("A curve describes one group of units. Use condition in place of condition_each.")
    if given is not None:
        return _listed(given)
    if variable.example.numel() != 1:
        raise CausalError(f"{name!r} is a vector. List the numbers to fill it with.")
    if name in story.states:
        return list(story.states[name])
    natural = Situation(story)  # Evidence on the treatment, or setting it, would leave one value.
    discrete = bool(variable.families) and variable.always_discrete
    finite = discrete and all(family.finite for family in variable.families)
    if finite and len(table := distribution(natural, name, Options())) <= _MOST_STATES:
        return list(table)
    drawn = queries.sample(natural, Options(n=4000), [name])[name].cpu().double().numpy()
    if len(seen := np.unique(drawn[~np.isnan(drawn)])) <= _MOST_STATES:
        return seen.tolist()
    low, high = np.nanquantile(drawn, [0.025, 0.975])
    steps = np.linspace(low, high, _POINTS)
    if discrete or not 0 < high - low < math.inf:
        return np.unique(steps.round() if discrete else steps).tolist()
    decimals = 2 - math.floor(math.log10(steps[1] - steps[0]))  # They become keys and labels, so keep them short.
    return [round(step, decimals) for step in steps.tolist()]


def _listed(given: Any) -> list[Any]:
    several = given.tolist() if hasattr(given, "tolist") else given
    several = list(several) if isinstance(several, Iterable) and not isinstance(several, str) else []
    values = [value.item() if getattr(value, "ndim", None) == 0 else value for value in several]
    if not values or not all(isinstance(value, str | int | float) for value in values):
        raise CausalError(f"A curve needs a list of numbers or state names, not {given!r}.")
    return list(dict.fromkeys(values))
