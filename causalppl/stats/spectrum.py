"""Terms in several inputs at once, for a joint effect that no input shows alone.

Any function of up to four inputs that is not too fine has power at one of the frequencies k with whole elements and
Σ|k| ≤ 4. Each is a sum or a difference of two with Σ|k| ≤ 2, so one matrix product gives the power at them all.
"""

from __future__ import annotations

from functools import cache, partial
from itertools import combinations

import numpy as np

from causalppl.stats import ridge
from causalppl.stats.basis import Basis, Units
from causalppl.stats.patterns import MOST_INPUTS, by_relevance
from causalppl.stats.screening import PROMISE, Candidate, price

#: In radians for each standard deviation. A wave halfway between two frequencies keeps three quarters of its power.
_SPACING = 1.1
_NEWTON_STEPS = 6
_CLEAR = 9  # Squared standard errors.
_SHORTLIST = 2
_CHUNK = 512


def joint_terms(basis: Basis, design: np.ndarray, rows: np.ndarray, y: np.ndarray, fit: ridge.Ridge) -> list[Candidate]:
    """The strongest waves in the residuals of `fit`, each tuned to them, and the best product of three inputs."""
    if len(basis.linear) < 2 or not len(basis.curved):
        return []
    x = basis.tamed(rows)[: len(basis.linear)]
    x -= (middle := x.mean(1))[:, None]
    x /= (spread := np.sqrt(np.einsum("kn,kn->k", x, x) / len(rows) + 1e-18))[:, None]
    inputs = np.arange(len(x)) if len(x) <= MOST_INPUTS else by_relevance(x, design[1 + len(basis.inputs) :], y)
    x, scores = x[inputs], (fit.residuals / np.sqrt(fit.residuals @ fit.residuals)).astype(np.float32)
    found = _triples(x, inputs, scores)
    for frequency in _peaks(x, scores):
        tuned, phase = _tuned(frequency, x, design, fit)
        weights = np.bincount(inputs, tuned, len(spread)) / spread
        wave, used = partial(_wave, basis, weights, phase - weights @ middle), np.flatnonzero(weights).tolist()
        found.append(Candidate(wave, _price(len(x)) + len(used), inputs=frozenset(used)))
    return found


def _triples(x: np.ndarray, inputs: np.ndarray, scores: np.ndarray) -> list[Candidate]:
    if len(x) < 3:
        return []
    (first, second), triples, places = _subsets(len(x))
    gains = ((x[first] * x[second]) @ (x * scores).T).take(places) ** 2
    factors, cost = 1 + inputs[triples[gains.argmax()]], price(len(gains))
    product = Candidate(lambda terms, _: terms[factors].prod(0), cost, factors=tuple(factors.tolist()))
    return [product] if gains.max() > PROMISE * cost else []


def _peaks(x: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """The frequencies whose power stands out most from chance."""
    halves, frequencies, places = _lattice(len(x))
    count, sums = len(halves), np.zeros((2 * len(halves),) * 2, dtype=np.float32)
    for add, side in ((np.add, np.flatnonzero(scores > 0)), (np.subtract, np.flatnonzero(scores < 0))):
        for rows in np.array_split(side, 1 + len(side) // _CHUNK):
            angles, waves = halves @ x.take(rows, axis=1), np.empty((2 * count, len(rows)), dtype=np.float32)
            np.cos(angles, out=waves[:count])
            np.sin(angles, out=waves[count:])
            waves *= np.sqrt(np.abs(scores[rows]))
            add(sums, waves @ waves.T, out=sums)  # A matrix times its own transpose costs half as much as another.
    cc, cs, sc, ss = sums[:count, :count], sums[:count, count:], sums[count:, :count], sums[count:, count:]
    power = 2 * np.array([(cc - ss) ** 2 + (sc + cs) ** 2, (cc + ss) ** 2 + (sc - cs) ** 2]).take(places)
    strong = np.flatnonzero(power > PROMISE * _price(len(x)))
    return frequencies[strong[np.argsort(-power[strong])[:_SHORTLIST]]]


def _tuned(frequency: np.ndarray, x: np.ndarray, design: np.ndarray, fit: ridge.Ridge) -> tuple[np.ndarray, float]:
    """The frequency and the phase, by Gauss and Newton's method. An input joins the wave if it clearly belongs."""
    weights, noise = (1.0, np.mean(fit.residuals**2)) if fit.weights is None else (fit.weights, 1.0)
    phase = float(np.angle(np.exp(-1j * frequency @ x) @ fit.residuals))
    for _ in range(_NEWTON_STEPS):
        angles = frequency @ x + phase
        slopes = np.vstack([np.cos(angles), falling := -np.sin(angles), falling * x])
        shared = (weighted := slopes * weights) @ design.T
        gram = weighted @ slopes.T - shared @ fit.inverse @ shared.T + 1e-6 * len(angles) * np.eye(len(slopes))
        scores, step = slopes @ fit.residuals, np.zeros(len(slopes))
        used = np.r_[True, True, frequency != 0] | (scores**2 > _CLEAR * noise * gram.diagonal())
        step[used] = np.linalg.solve(gram[np.ix_(used, used)], scores[used])
        move = step[1:] / max(step[0], 2 * np.linalg.norm(step[1:]), 1e-300)  # The first is the wave's size.
        frequency, phase = frequency + move[1:], phase + move[0]
    return frequency, phase


def _wave(basis: Basis, weights: np.ndarray, phase: float, terms: np.ndarray, units: Units) -> np.ndarray:
    return np.cos(weights @ basis.tamed(units)[: len(weights)] + phase)


def _price(inputs: int) -> float:
    """A wave has a phase as well as a size, so it gains more by chance than another term."""
    return price(len(_lattice(inputs)[1])) + 4


@cache
def _subsets(inputs: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The pairs of inputs, the triples, and where each triple is in a table of pairs against inputs."""
    pairs, triples = (list(combinations(range(inputs), size)) for size in (2, 3))
    return np.transpose(pairs), np.array(triples), np.array([pairs.index(one[:2]) * inputs + one[2] for one in triples])


@cache
def _lattice(inputs: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The frequencies of order 2 or less, the joint ones of order 4 or less, and the pair that gives each of those."""

    def combined(parts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        both = np.array([parts[:, None] + parts, parts[:, None] - parts]).reshape(-1, inputs)
        places = np.unique(np.abs(both @ 9 ** np.arange(inputs)), return_index=True)[1]  # k and -k are one wave.
        return both[places], places

    halves, _ = combined(np.eye(inputs + 1, inputs, dtype=np.int8))
    whole, places = combined(halves)
    joint = np.count_nonzero(whole, axis=1) > 1
    return (_SPACING * halves).astype(np.float32), _SPACING * whole[joint], places[joint]
