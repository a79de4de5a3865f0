"""Add terms to a regression for as long as each gains more than the best of as many useless ones would."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from causalppl.stats import ridge, screening
from causalppl.stats.basis import Basis, Inputs, Units
from causalppl.stats.cycles import cycles
from causalppl.stats.joint import joint_terms
from causalppl.stats.screening import Candidate, Recipe
from causalppl.stats.thresholds import threshold
from causalppl.stats.view import View

_MOST_ROUNDS = 24
#: Curves in the fit itself that gain so much are worth a search for a threshold.
_CLEAR_BEND = 20


class Sample(NamedTuple):
    """The rows that a search is made on, and the response there. It may go on to look for `joint` terms."""

    basis: Basis
    view: View
    y: np.ndarray
    binary: bool
    joint: bool


@dataclass
class Growth:
    """The terms so far.

    Attributes:
        supports: the inputs that each follows, whether it was given or chosen.
        recipes: for the standardised terms that were chosen.
        steps: the term, input and bin of each of those that is a step.
    """

    supports: list[Inputs]
    recipes: list[Recipe] = field(default_factory=list)
    steps: list[tuple[int, int, int]] = field(default_factory=list)

    def fill(self, terms: np.ndarray, units: Units) -> np.ndarray:
        """Write the chosen terms' values into the last rows of `terms`."""
        for at, recipe in enumerate(self.recipes, len(terms) - len(self.recipes)):
            terms[at] = recipe(terms, units)
        return terms

    def add(self, candidate: Candidate, values: np.ndarray) -> np.ndarray:
        """Gives its values, standardised."""
        spread = np.sqrt((centred := values - (mean := values.mean())) @ centred / len(values))
        self.steps += [(len(self.supports), *candidate.step)] if candidate.step else []
        self.supports.append(candidate.inputs.union(*(self.supports[k] for k in candidate.factors)))
        self.recipes.append(partial(_standard, candidate.recipe, mean, spread))
        return centred / spread


def grow(growth: Growth, sample: Sample, design: np.ndarray, most: int) -> ridge.Ridge:
    """Extend `growth`, whose terms follow those of `design`, to at `most` so many. Gives the fit with them all."""
    recipes, y = growth.recipes, sample.y
    if recipes:
        design = growth.fill(np.concatenate([design, np.empty((len(recipes), len(y)))]), sample.view.rows)
    fit = ridge.fit(design, y, sample.binary)
    total, linear = y @ y, fit.residuals @ fit.residuals
    for _ in range(_MOST_ROUNDS if len(sample.basis.inputs) else 0):
        if len(recipes) >= most or (left := fit.residuals @ fit.residuals) <= 1e-12 * total:
            break
        # Where curves explain nearly everything, what is left of them can still be large beside the noise.
        sharp = not sample.binary and left < min(0.1 * total, 0.8 * linear)
        for candidates in filter(None, _shortlists(growth, sample, design, fit, sharp)):
            values = np.array([one.recipe(design, sample.view.rows) for one in candidates], dtype=np.float64)
            if chosen := _choose(candidates, values, design, fit)[: most - len(recipes)]:
                break
        else:
            break
        design = np.concatenate([design, [growth.add(candidates[at], values[at]) for at in chosen]])
        fit = ridge.fit(design, y, sample.binary, fit.coefficients)
    return fit


def _shortlists(
    growth: Growth, sample: Sample, design: np.ndarray, fit: ridge.Ridge, sharp: bool
) -> Iterator[list[Candidate]]:
    """Each costs more than the one before, so it is made only if that had nothing to add."""
    basis, view, y, _, joint = sample
    scores = fit.residuals / np.sqrt(fit.residuals @ fit.residuals)
    others = screening.steps(basis, view, scores) + screening.bends(fit.coefficients, design)
    others += screening.moved_steps(basis, design, view, scores, growth.steps)
    bends = [at for at in range(len(design) - len(growth.recipes), len(design)) if not growth.supports[at]]
    if bent := bool(bends) and fit.gain(bends) > _CLEAR_BEND:  # More bends would only imitate one of these.
        others.extend(threshold(design, [0, *(at for at, own in enumerate(growth.supports) if len(own) == 1)], fit))
        others += joint_terms(basis, design, view, y, fit)
    yield screening.products(basis, design, view, scores, closely=False) + others
    if sharp:
        yield screening.products(basis, design, view, scores, closely=True) + others
    if joint:
        yield ([] if bent else joint_terms(basis, design, view, y, fit)) + cycles(basis, view.rows, scores)


def _standard(recipe: Recipe, mean: float, spread: float, terms: np.ndarray, units: Units) -> np.ndarray:
    return (recipe(terms, units) - mean) / spread


def _choose(candidates: list[Candidate], values: np.ndarray, design: np.ndarray, fit: ridge.Ridge) -> list[int]:
    """Forward selection by exact gains, each given the fit and the candidates chosen before it."""
    residuals, weights = fit.residuals, 1.0 if fit.weights is None else fit.weights
    weighted = values if fit.weights is None else values * weights
    whole, shared = weighted @ values.T, weighted @ design.T
    # Without the penalty, or a candidate would gain just by restoring what the penalty took from the terms.
    held = np.linalg.solve(fit.curvature + 1e-11 * fit.curvature.trace() * np.eye(len(design)), shared.T).T
    gram, left = whole - held @ shared.T, float(residuals @ residuals)
    scores = values @ residuals - held @ (design @ residuals)
    prices, mixes = np.array([candidate.price for candidate in candidates]), np.eye(len(values))
    chosen: list[int] = []
    greatest = 0.0
    while len(values):
        curvature = np.where(gram.diagonal() > 1e-8 * whole.diagonal() + 1e-12, gram.diagonal(), np.inf)
        drops = scores**2 / curvature
        noise = np.maximum(left - drops, 1e-14 * left) / max(len(residuals) - len(design) - len(chosen) - 1, 1)
        gains = drops / noise if fit.weights is None else drops
        best = int((gains - prices).argmax())
        # After a large gain, a small one is better sought afresh among all terms.
        if gains[best] <= max(cost := prices[best], greatest / 30):
            break
        prices[best] = np.inf
        # A term that rests on a few wild rows fits them by chance. Its error is judged with each row left out.
        term = mixes[best] @ values - mixes[best] @ held @ design
        pull = term * weights / curvature[best]
        after = residuals - scores[best] * pull
        errors = term * after / np.maximum(1 - term * pull, 1e-6)
        if scores[best] ** 2 < 0.75 * cost * (errors @ errors):
            continue
        chosen.append(best)
        share, greatest = gram[best] / curvature[best], max(greatest, gains[best])
        residuals, left, scores = after, left - drops[best], scores - share * scores[best]
        gram, mixes = gram - np.outer(share, gram[best]), mixes - np.outer(share, mixes[best])
    return chosen
