"""Choose the family for a column of numbers, and test it against the column."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from causalppl.graph.drafting.scores import linear_scores, poisson_rate, poisson_scores, predictable
from causalppl.graph.drafting.shapes import NORMAL, aligned, histogram, mixture, tilted
from causalppl.graph.drafting.source import list_of_lines
from causalppl.graph.drafting.terms import Regression, Term, is_uneven, regressed

_LEAST_ROWS, _MOST_WEIGHTS, _WAVES = 100, 200, (1, 3, 5)
#: The errors that pass, as root mean squares over the rows: in a probability, and in an effect's standard score.
_CLOSE_CHANCE, _CLOSE_EFFECT = 0.025, 0.015


class Form(NamedTuple):
    """A function of the draft, with the terms and options that it takes beside a column's causes and units."""

    family: str
    extra: Sequence[str] = ()
    options: Sequence[str] = ()
    #: For each row, the chance that it gives a value below each cut of the column's histogram.
    below: np.ndarray | None = None

    @property
    def is_linear(self) -> bool:
        """Whether it only adds its causes to a noise of their own."""
        spread = any(option.startswith("spread=") for option in self.options)
        return self.family in ("number", "uneven", "hidden") and not self.extra and not spread


def mean_and_sd(cells: np.ndarray) -> tuple[float, float]:
    sd = float(f"{np.nanstd(cells):.2g}")
    return round(float(np.nanmean(cells)), 1 - int(np.floor(np.log10(sd)))) + 0.0, sd


class Number:
    def __init__(self, cells: np.ndarray, causes: Sequence[Term]) -> None:
        self._cells, self._causes, (self._mean, self._sd) = cells, causes, mean_and_sd(cells)
        scores = (cells - self._mean) / self._sd
        self._plain = regressed(causes, scores, linear_scores)
        self._scores = self._plain.effect if self._plain else scores[~np.isnan(scores)]
        self._bins, self._cuts = histogram(self._scores)
        self._chosen = np.searchsorted(self._cuts, self._scores)

    def normal(self) -> Form:
        if self._plain is None:
            return Form("number")
        return Form("number", self._plain.extra, (), NORMAL.below(_standard(self._plain, self._cuts)))

    def best(self, effects: Sequence[np.ndarray], integrated: bool) -> Form:
        """The plainest form that suits the noise, or a histogram where the causes change more than place and spread.

        Args:
            integrated: whether a fit must integrate its density over empty cells, which is too slow for a mixture.
        """
        if not self._causes and not integrated and is_uneven(self._scores):
            return Form("shaped", (), [list_of_lines("bins", self._bins.spelled())])
        if (plain := self._plain) is None or not plain.unexplained(plain.effect).std() > 1e-9:
            return self.normal()
        form = self._count(plain) or self._positive(plain) or self._shifted(plain, integrated)

        def flaws(form: Form) -> tuple[float, float]:
            return max([_CLOSE_EFFECT, *self.distortions(form, effects)]), max(_CLOSE_CHANCE, self._error(form))

        if integrated or flaws(form) == (_CLOSE_EFFECT, _CLOSE_CHANCE):
            return form
        return min([form, *self._binned(plain)], key=flaws)

    def distortions(self, form: Form, effects: Sequence[np.ndarray]) -> list[float]:
        """The clear error that the form's misfit makes in each effect's mean standard score, given the causes."""
        if not effects or self._plain is None or form.below is None or not self._error(form):
            return [0.0] * len(effects)
        curves = np.array([self._curve(self._plain, effect[self._plain.rows]) for effect in effects])
        misses = curves[:, self._chosen] - curves @ np.diff(form.below, prepend=0, append=1).T
        return [predictable(self._probes, miss[None]) for miss in misses]

    def _curve(self, plain: Regression, effect: np.ndarray) -> np.ndarray:
        """What each bin does to an effect, less a line. That passes on only the mean, which every form has right."""
        if (seen := ~np.isnan(effect)).sum() < _LEAST_ROWS or not effect[seen].std():
            return np.zeros(len(self._cuts) + 1)
        x = np.vstack([plain.design, np.eye(len(self._cuts) + 1)[:, self._chosen]])
        curve = np.linalg.lstsq(x.T[seen], effect[seen] / effect[seen].std())[0][-1 - len(self._cuts) :]
        shares, centres, _ = self._bins
        return np.asarray(curve - np.polyval(np.polyfit(centres, curve, 1, w=shares**0.5), centres))

    @cached_property
    def _probes(self) -> np.ndarray:
        """The functions of the causes along which a misfit is sought."""
        assert self._plain is not None
        fitted = self._scores - self._plain.unexplained(self._scores)
        smooth = [(x - x.mean()) / (x.std() or 1) for x in (fitted, *(term.values for term in self._plain.causes))]
        return np.vstack([self._plain.design, *(np.exp(-((x - at) ** 2)) for x in smooth for at in (-1, 0, 1))])

    def _error(self, form: Form) -> float:
        """The worst clear error in the chance of a value below a cut."""
        assert form.below is not None
        misses = (self._scores[:, None] < self._cuts) - form.below
        return predictable(self._probes, misses.T) if len(misses) >= _LEAST_ROWS else 0.0

    def _count(self, plain: Regression) -> Form | None:
        """For a count whose causes multiply its rate."""
        from scipy.special import betainc, pdtr

        if np.isnan(self._cells).any() or self._cells.min() < 0 or (self._cells % 1).any() or not plain.spread().extra:
            return None
        log = regressed(self._causes, self._cells, poisson_scores)
        assert log is not None
        rate = poisson_rate(log.design, log.effect)[:, None]
        squares = (log.effect[:, None] - rate) ** 2
        if (dispersion := np.mean(squares / rate)) < 0.8 or len(log.design) > len(plain.design):
            return None
        counts = np.floor(self._mean + self._sd * self._cuts)
        if dispersion <= 1 + 4 * np.sqrt(np.mean(2 + 1 / rate) / len(rate)):
            return Form("count", log.extra, ["poisson=True"], pdtr(counts, rate))
        shape = rate.mean() / (dispersion - 1)
        return Form("count", log.extra, ["poisson=False"], betainc(shape, counts + 1, shape / (shape + rate)))

    def _positive(self, plain: Regression) -> Form | None:
        """For noise that is normal and of one spread in the column's log, and not as it stands."""
        if not np.nanmin(self._cells) > 0 or not is_uneven(plain.unexplained(plain.effect)):
            return None
        log = regressed(self._causes, np.log(self._cells), linear_scores)
        assert log is not None
        if is_uneven(log.unexplained(log.effect)) or log.spread().extra:
            return None
        below = NORMAL.below(_standard(log, np.log(self._mean + self._sd * self._cuts)))
        return Form("positive", log.extra, ["log=({:.15g}, {:g})".format(*mean_and_sd(np.log(self._cells)))], below)

    def _shifted(self, plain: Regression, integrated: bool) -> Form:
        """For noise of one shape, which the causes move and may stretch."""
        noise, sizes = plain.unexplained(plain.effect), plain.spread()
        spreads = plain.spreads(sizes.design) if sizes.extra else None
        options = [] if spreads is None else [f"spread=[{', '.join(sizes.extra)}]"]
        rounding = np.median(np.diff(np.unique(self._scores))) / noise.std()
        unit = np.full(len(noise), noise.std()) if spreads is None else spreads
        parts = mixture(scores := noise / unit, rounding)
        if integrated or len(noise) < _LEAST_ROWS or parts is NORMAL:
            family, parts = "varying" if options else "number", NORMAL
        else:
            family, parts = "uneven", mixture(scores := aligned(parts, plain.design / unit, scores), rounding)
            options.append(list_of_lines("parts", parts.spelled()))
        cuts = scores[:, None] + (self._cuts - self._scores[:, None]) / unit[:, None]
        return Form(family, plain.extra, options, parts.below(cuts))

    def _binned(self, plain: Regression) -> Iterator[Form]:
        """Histograms whose shares follow the causes, from the best BIC on, unless they give the wrong means."""
        sizes = plain.spread()
        own = [at for at, term in enumerate(sizes.extra) if term not in (*map(str, plain.causes), *plain.extra)]
        terms = np.vstack([plain.design, sizes.design[1:][own]])
        extra = [*plain.extra, *(sizes.extra[at] for at in own)]
        tried = (waves for waves in _WAVES if (1 + waves) * len(terms) <= _MOST_WEIGHTS)
        fits = {waves: tilted(self._bins, waves, terms, self._chosen) for waves in tried}
        for waves, (chances, _) in sorted(fits.items(), key=lambda fit: fit[1][1]):
            if not predictable(self._probes, (self._scores - chances @ self._bins.centres)[None]):
                options = [f"waves={waves}", list_of_lines("bins", self._bins.spelled())]
                yield Form("binned", extra, options, chances.cumsum(1)[:, :-1])


def _standard(regression: Regression, cuts: np.ndarray) -> np.ndarray:
    """For each row, the noise that would give each cut, in units of the noise's spread."""
    noise = regression.unexplained(regression.effect)
    return np.asarray((cuts - (regression.effect - noise)[:, None]) / max(noise.std(), 1e-9))
