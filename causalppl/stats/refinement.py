"""Add a network to a regression that leaves a smooth function of several inputs unexplained.

Terms that are chosen one at a time miss a function that is spread thinly over many of them. Where the treatment follows
that function too, an effect is biased by far more than the small loss of fit would suggest.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter

import numpy as np

from causalppl.stats import ridge
from causalppl.stats.basis import Basis, Term, standardized, two_valued
from causalppl.stats.network import Network
from causalppl.stats.patterns import by_relevance, chance_of_pattern
from causalppl.stats.regression import Regression, searched
from causalppl.stats.residuals import orthonormal

_LEAST_ROWS = 200
#: A larger table than this finds many slight terms, which are less of a sign that more are missing.
_MODEST_ROWS = 2000
_MOST_WEIGHTS, _ROWS_PER_WEIGHT = 400, 8
#: With so many rows, the error in the weights of the inputs is too small to count.
_AMPLE_ROWS = 30 * _MOST_WEIGHTS
_MANY_BENDS = 2
#: A network that no pattern called for may raise the held-out error by this factor, since it lowers the bias.
_TOLERATED = 1.02
_HEAT_STEPS = 12
#: The share of the likeliest penalty that is used. Shrinking less costs a little variance, and leaves less bias.
_LENIENCE = 0.25
_LEAST_PENALTY = 1e-3
_LEAST_WORST = 20
#: Half of the worst errors are crowded if they lie among fewer than this share of the rows.
_CROWDED = 0.15


def refined(
    basis: Basis, regression: Regression, y: np.ndarray, covariates: int, start: Sequence[Term]
) -> list[Regression]:
    """The least-squares `regression` of `y`, unless it shows signs of having missed something.

    If it does, the same with a network's terms, and then a draft of that from halfway through the network's training.
    The first so many inputs are `covariates`, and any others are the treatment. The regression had this `start`.
    """
    residuals = regression.fit.residuals
    if len(y) < _LEAST_ROWS or len(basis.inputs) < 2 or residuals @ residuals <= 1e-8 * len(y) * y.var():
        return [regression]
    order, patterned = _survey(basis, regression, y)
    # Curve upon curve in the fit itself is how a search imitates a rule in several inputs, and it does that poorly.
    bends = max(sum(not term.inputs for term in terms) for terms in (start, regression.chosen))
    if not patterned and bends < _MANY_BENDS:
        return [regression]
    x = standardized(basis.tamed(slice(None))[order])
    found = _with_network(regression, y, x, np.isin(order, basis.curved), order < covariates)
    before, after = (np.mean((y - one.held_out[regression.rows]) ** 2) for one in (regression, found[0]))
    return found if patterned or after < _TOLERATED * before else [regression]


def _survey(basis: Basis, regression: Regression, y: np.ndarray) -> tuple[np.ndarray, bool]:
    """The foremost inputs, and whether the residuals show a pattern in them."""
    units, chosen = regression.view.rows, len(regression.chosen)
    some = np.searchsorted(regression.rows, units) if len(units) < len(y) else slice(None)
    signs = (standardized(values[units]) for values in basis.inputs[len(basis.linear) :])
    x = np.vstack([regression.view.tamed[0], *signs])
    order = by_relevance(x, regression.design[len(regression.design) - chosen :, some], y[some])
    chance = chance_of_pattern(
        x[order], (order[:, None] == basis.curved).any(1), y[some], regression.fit.residuals[some]
    )
    # The more terms were needed, the likelier that more are missing, and the less proof is asked.
    return order, chance <= np.exp(chosen * min(_MODEST_ROWS / len(y), 1) ** 0.5) / len(y)


def _with_network(
    regression: Regression, y: np.ndarray, x: np.ndarray, curved: np.ndarray, covariate: np.ndarray
) -> list[Regression]:
    """A network does best in place of the added curves. Where it cannot match them, one is trained beside them."""
    some = searched(np.zeros(len(y), dtype=bool), 2)
    design, units = regression.design[:, some], regression.rows[some]
    size = min(int(4.5 * len(y) ** 0.5), (len(y) - len(design)) // _ROWS_PER_WEIGHT, _MOST_WEIGHTS)
    free = regression.plain | two_valued(design)  # It could not imitate a step.
    span, ramps = orthonormal(design[free]), np.vstack([np.ones(x.shape[1]), x])

    def entrant(more: np.ndarray) -> Network:
        return Network(np.vstack([ramps, more]), units, span, y[some], size).trained(_HEAT_STEPS)

    # With squares among its inputs, a unit can be a round bump. Without them, there is room for more units.
    bent, error = x[curved & covariate], attrgetter("error")
    network = min(entrant(bent[:0]), entrant(standardized(bent**2)), key=error).settled()
    if len(bent):
        network = min(network, entrant(_stairs(bent, size // 3)).settled(), key=error)
    if len(close := _close_ups(bent, units, network.residuals)):
        network = min(network, entrant(close).settled(), key=error)
    penalties = np.maximum(np.where(free, 0, _LENIENCE * regression.fit.penalty), _LEAST_PENALTY)
    if network.error < np.mean(regression.fit.residuals**2) / (1 - len(design) / len(y)) ** 2:
        rivals = ~free & (np.arange(len(design)) >= len(design) - len(regression.chosen))
        penalties[rivals] = _LENIENCE * _likeliest_penalty(design, rivals, network.residuals)
    else:
        network = Network(ramps, units, orthonormal(design), y[some], size).settled()
    indices = network.indices(np.flatnonzero(~covariate), regression.rows)
    return _joined(replace(regression, indices=indices), y, penalties, network)


def _stairs(x: np.ndarray, most: int) -> np.ndarray:
    """Soft steps at evenly spaced ranks of each input. With them, one unit can follow a score that adds up points."""
    count = int(np.clip(most // len(x), 3, 32))
    ranks = np.array([np.interp(row, np.quantile(row, grid := np.linspace(0, 1, count + 2)), grid) for row in x])
    return standardized(np.tanh((ranks[:, None] - grid[1:-1, None]) * (2 * count + 2)).reshape(-1, x.shape[1]))


def _close_ups(x: np.ndarray, units: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """The inputs in which the worst errors crowd together, each on a scale that magnifies that place.

    A ratio near its pole, or a narrow peak, is too fine for the network otherwise, and more rows do not mend that.
    """
    worst = units[np.argsort(np.abs(residuals))[-max(len(units) // 100, _LEAST_WORST) :]]
    low, middle, high = np.quantile(x[:, worst], [0.25, 0.5, 0.75], axis=1, keepdims=True)
    crowded = (high > low)[:, 0] & (((low <= x) & (x <= high)).mean(1) < _CROWDED)
    return standardized(np.arcsinh((x - middle)[crowded] / ((high - low)[crowded] / 4)))


def _likeliest_penalty(design: np.ndarray, penalized: np.ndarray, y: np.ndarray) -> float:
    span, both = orthonormal(design[~penalized]), np.vstack([design[penalized], y])
    both -= both @ span.T @ span
    return ridge.fit(np.vstack([design[0], both[:-1]]), both[-1], binary=False).penalty


def _joined(regression: Regression, y: np.ndarray, penalties: np.ndarray, network: Network) -> list[Regression]:
    """With the network's derivatives as terms, leaving a row out and balancing both allow for its training."""
    weights, old, y = network.state.weights, len(regression.terms), y - regression.offset
    count = weights.size if len(y) < _AMPLE_ROWS else weights.shape[1]
    terms = np.empty((old + 2 + count, regression.terms.shape[1]))
    terms[0], terms[1 : old + 1], terms[old + 1] = network.output(0.5), regression.terms, network.output()
    network.derivatives(terms[old + 2 :])
    design = terms[:, : len(y)] if len(y) == regression.observed else terms.take(regression.rows, axis=1)
    gram, plain = design @ design.T, np.pad(regression.plain, (1, 1 + count))
    penalties = np.concatenate([[_LEAST_PENALTY], penalties, [_LEAST_PENALTY], np.full(count, _LENIENCE)])

    def fitted(part: slice) -> Regression:
        inverse = np.linalg.inv(gram[part, part] + np.diag(penalties[part]))
        coefficients = inverse @ (design[part] @ y)
        fit = ridge.Ridge(coefficients, gram[part, part], inverse, _LENIENCE, y - coefficients @ design[part])
        return replace(regression, terms=terms[part], design=design[part], plain=plain[part], fit=fit)

    return [fitted(slice(1, None)), fitted(slice(old + 1))]
