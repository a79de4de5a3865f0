"""The curves and products that a column clearly shows in its causes, for a drafted model file."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from causalppl.graph.drafting.scores import Scores, poisson_scores

_MOST_PRODUCTS, _MOST_FACTORS, _MOST_ROWS, _MOST_CELLS = 12, 3, 20_000, 20_000_000
#: The most jumps in one cause, and the places that are tried at once for each.
_MOST_STEPS, _CUTS = 3, 60
#: The quantiles of a cause at which its spline may change its curvature.
_KNOTS = (0.04, 0.15, 0.3, 0.5, 0.7, 0.85, 0.96)
#: The ways in which the log of a spread may bend in a cause.
_SPREAD_BENDS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "abs({})": np.abs,
    "{}.tanh()": np.tanh,
    "(abs({}) + 0.2).log()": lambda x: np.log(np.abs(x) + 0.2),
}


class Term(NamedTuple):
    """A product of `factors`, each in Python source, and its value in each row."""

    factors: tuple[str, ...]
    values: np.ndarray
    #: Its value where its column is zero.
    zero: float = 0.0

    def __str__(self) -> str:
        return " * ".join(self.factors)


def regressed(causes: Sequence[Term], effect: np.ndarray, scores: Scores) -> Regression | None:
    """Add products of causes while the extended BIC falls, then steps and a spline in each that still shows a bend."""
    rows = np.flatnonzero(np.isfinite([effect, *(term.values for term in causes)]).all(0))
    rows = rows[:: 1 + len(rows) // _MOST_ROWS]
    if not causes or len(rows) < 10 * len(causes) or len(causes) ** 2 * len(rows) > _MOST_CELLS:
        return None
    causes = [term._replace(values=term.values[rows]) for term in causes]
    regression = Regression(causes, effect[rows], scores, rows)
    smooth = [_squeezed(cause) for cause in causes if len(np.unique(cause.values)) > 2]
    regression.add_products([*causes, *smooth])
    for cause in smooth:
        regression.add_curve(cause)
    regression.drop_idle()
    return regression


class Regression:
    def __init__(self, causes: Sequence[Term], effect: np.ndarray, scores: Scores, rows: np.ndarray) -> None:
        """The causes and the effect hold only these `rows` of the table."""
        self.causes, self.rows = causes, rows
        self._fixed, self.effect, self._scores = list(causes), effect, scores
        self._chosen, self._curves = list[Term](), list[str]()

    @property
    def extra(self) -> list[str]:
        return [*map(str, self._chosen), *self._curves]

    @property
    def design(self) -> np.ndarray:
        return self._design(self._chosen)

    def unexplained(self, y: np.ndarray) -> np.ndarray:
        x = self.design.T
        return y - x @ np.linalg.lstsq(x, y)[0]

    def spread(self) -> Regression:
        """Of the noise's size on the terms that it follows. None does if a group is constant, as no spread is zero."""
        sizes = Regression([], np.abs(self.unexplained(self.effect)) + 1e-9, poisson_scores, self.rows)
        flags = [term.values for term in self.causes if len(np.unique(term.values)) == 2]
        groups = [*(flag == end for flag in flags for end in (0, 1)), ~np.any(flags, 0) & np.isfinite(self.effect)]
        if any(group.any() and not np.ptp(self.effect[group]) for group in groups):
            return sizes
        options = list(map(_squeezed, self.causes))
        smooth = [term for term in options if len(np.unique(term.values)) > 2]
        bent = [(Term((text.format(t),), bend(t.values)), t) for t in smooth for text, bend in _SPREAD_BENDS.items()]
        options += [*(term for term, _ in bent), *self._chosen]
        while (best := sizes._best(options, sizes._chosen)) is not None:
            # A bend can win over its own cause by chance, so that comes too.
            straight = [cause for term, cause in bent if term is best and str(cause) not in sizes.extra]
            sizes._chosen += [*straight, best]
        return sizes

    def spreads(self, terms: np.ndarray) -> np.ndarray | None:
        """Each row's spread, log-linear in these terms. None if a fit with it would follow the quiet rows alone."""
        x, noise = self.design.T, self.unexplained(self.effect)
        left, logs, project = noise, np.full(len(noise), np.log(noise.std())), np.linalg.pinv(terms.T)
        for _ in range(40):  # Fisher scoring, in steps of bounded size.
            step = project @ ((left**2 / np.exp(2 * logs) - 1) / 2) @ terms
            logs += step / max(1, np.abs(step).max())
            left = noise - x @ np.linalg.lstsq(x * np.exp(-logs)[:, None], noise * np.exp(-logs))[0]
        leverage = (x * np.linalg.pinv(x).T).sum(1)
        return np.exp(logs) if np.square(left - noise).sum() < (2 + 8 / leverage.sum()) * leverage @ noise**2 else None

    def _design(self, beside: Sequence[Term]) -> np.ndarray:
        return np.array([np.ones(len(self.effect)), *(term.values for term in (*self._fixed, *beside))])

    def _best(self, options: Sequence[Term], beside: Sequence[Term]) -> Term | None:
        x, y, new = self._design(beside), self.effect, np.array([term.values for term in options])
        scores = self._scores(x, new, y)
        return options[int(scores.argmax())] if scores.max() > np.log(len(y)) + 2 * np.log(len(options)) + 2 else None

    def add_products(self, factors: Sequence[Term]) -> None:
        while len(self._chosen) < _MOST_PRODUCTS:
            short = [term for term in (*factors, *self._chosen) if len(term.factors) < _MOST_FACTORS]
            options = [*factors, *(_product(a, b) for a in short for b in factors)]
            if (term := self._best(list({str(term): term for term in options}.values()), self._chosen)) is None:
                break
            self._chosen.append(term)

    def add_curve(self, cause: Term) -> None:
        knots = np.unique(np.quantile(cause.values, _KNOTS).round(1) + 0.0)
        bends = [Term((), values) for values in np.maximum(cause.values - knots[:, None], 0) ** 2]
        # Far rows dominate those, so bounded bumps look for a misfit among the many.
        bumps = [Term((), np.exp(-8 * (cause.values - knot) ** 2)) for knot in knots]
        spline = [cause, _product(cause, cause), *bends]
        for _ in range(_MOST_STEPS):
            if (step := self._step(cause, [*self._chosen, *spline])) is None:
                break
            self._chosen.append(step)
        # A squeezed scale was chosen by the cause alone, so an effect is seldom just linear in it.
        squeezed = all(cause.factors != term.factors for term in self._fixed)
        self.drop_idle()
        used = any(set(term.factors) == set(cause.factors) for term in self._chosen)
        if (squeezed and used) or self._best([*bends, *bumps], self._chosen) is not None:
            self._curves += [*[str(cause)] * squeezed, f"*curve({cause}, {', '.join(f'{knot:g}' for knot in knots)})"]
            self._fixed += spline

    def _step(self, cause: Term, beside: Sequence[Term]) -> Term | None:
        """A jump that no spline follows. Its place is sought among ever nearer gaps between the cause's values."""
        values = np.unique(cause.values)
        cuts, step = [float(f"{cut:.6g}") for cut in (values[1:] + values[:-1]) / 2], None
        while cuts:
            stride = 1 + len(cuts) // _CUTS
            options = [Term((f"1.0 * ({cause} > {cut})",), 1.0 * (cause.values > cut)) for cut in cuts[::stride]]
            if (found := self._best(options, beside)) is None:
                break
            step, at = found, stride * list(map(str, options)).index(str(found))
            cuts = cuts[max(at - stride, 0) : at + stride] if stride > 1 else []
        return step

    def drop_idle(self) -> None:
        """Later terms may have made an early one idle."""
        for term in self._chosen[::-1]:
            others = [other for other in self._chosen if other is not term]
            if self._best([term], others) is None:
                self._chosen = others


def is_uneven(values: np.ndarray) -> bool:
    """Whether the values are clearly not normal."""
    return len(values) >= 100 and _unevenness(values) > 0.005 + 6 / len(values)


def _unevenness(values: np.ndarray) -> float:
    """The share of the variance that a normal with the same ranks leaves unexplained."""
    from scipy.special import ndtri

    return 1 - np.corrcoef(np.sort(values), ndtri((np.arange(len(values)) + 0.5) / len(values)))[0, 1] ** 2


def _squeezed(cause: Term) -> Term:
    """A cause with a long tail on a scale like the log's, where a spline can follow it. Any other as it is."""
    x, plain = cause.values, _unevenness(cause.values)
    if plain < 0.05 or len(np.unique(x)) < 20:
        return cause
    low = cause.zero if 0 <= x.min() - cause.zero < 0.05 else x.min()
    centres = [float(f"{centre:.7g}") for centre in (low, np.median(x), x.max())]
    options = [(centre, width) for centre in centres for width in (1, 0.3, 0.1, 0.03, 0.01, 1e-3, 1e-4, 1e-5)]
    centre, width = min(options, key=lambda option: _unevenness(np.arcsinh((x - option[0]) / option[1])))
    if _unevenness(u := np.arcsinh((x - centre) / width)) > plain / 2:
        return cause
    mean, sd = (float(f"{number:.2g}") for number in (u.mean(), u.std()))
    return Term((f"squeezed({cause}, {centre}, {width}, {mean}, {sd})",), (u - mean) / sd)


def _product(a: Term, b: Term) -> Term:
    return Term(tuple(sorted(a.factors + b.factors)), a.values * b.values)
