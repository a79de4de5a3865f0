"""Check the conditions of the identifiability theorems on recovered sources."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from causalppl.errors import CausalError
from causalppl.latent.leftovers import pairwise, predictable, thinned
from causalppl.latent.linear import whitener
from causalppl.latent.matching import match
from causalppl.latent.neighbours import misfits
from causalppl.results import html
from causalppl.stats.basis import standardized

#: The chance that noise alone passes one test.
_LEVEL = 1e-3
#: Recovered sources are never exact, so a signal must also be this many times the noise, in variance.
_MARGIN = 3.0
#: And this share of a source's modulation must be its own.
_OWN_SHARE = 0.15
#: Means count as modulated if their variance over segments is this share of the variance within them.
_MEANS_MATTER = 0.1
#: The change in a log spread must be this many times the correlations within segments.
_BEYOND_WARP = 2.5
#: More unexplained variance than this, in one direction, may be a further source that is mixed into the others.
#: A lone source has no others to be tested against, so it is allowed less.
_MOST_UNEXPLAINED, _MOST_UNEXPLAINED_ALONE = 0.2, 0.05
#: The least correlation of a source with its own refit.
_LEAST_STEADY = 0.95
#: A segment with fewer rows is not judged.
_SHORTEST = 16
_SCOPE = (
    "A yes means that no test found a condition broken or mixing left over. They cannot see noise that x adds to a "
    "source, or mixing too fine for this many rows."
)


@dataclass(frozen=True)
class Identifiability:
    """Whether a theorem's conditions hold, with no mixing found left over. It is true if so for every source.

    The conditions are sufficient and not necessary, and are tested on the recovered sources. A further source that
    moves x too little to tell from noise goes unseen.

    Attributes:
        sources: for each source, whether they hold.
        reasons: for each source, why.
    """

    theorem: str
    sources: tuple[bool, ...]
    reasons: tuple[str, ...]

    @property
    def holds(self) -> bool:
        return all(self.sources)

    def __bool__(self) -> bool:
        return self.holds

    def __repr__(self) -> str:
        rows = (f"  {name}: {holds}, {why}" for name, holds, why in self._rows())
        return "\n".join([self._headline(), *rows, *self._scope()])

    def _repr_html_(self) -> str:
        table = html.table(("source", "conditions hold", "reason"), self._rows())
        return html.paragraph(self._headline()) + table + "".join(map(html.paragraph, self._scope()))

    def _scope(self) -> list[str]:
        return [_SCOPE] if any(self.sources) else []

    def _headline(self) -> str:
        return f"The conditions hold for {sum(self.sources)} of {len(self.sources)} sources ({self.theorem})."

    def _rows(self) -> list[tuple[str, str, str]]:
        verdicts = zip(self.sources, self.reasons, strict=True)
        return [(f"z{i}", "yes" if holds else "no", reason) for i, (holds, reason) in enumerate(verdicts)]


Verdict = tuple[bool, str]


def _report(theorem: str, verdicts: Sequence[Verdict], *complaints: Sequence[str]) -> Identifiability:
    """Each list has a complaint or "" for each source. The first complaint turns a yes into a no."""
    for found in complaints:
        verdicts = [
            (False, new) if holds and new else (holds, why) for (holds, why), new in zip(verdicts, found, strict=True)
        ]
    return Identifiability(theorem, tuple(bool(holds) for holds, _ in verdicts), tuple(why for _, why in verdicts))


def unless_incomplete(verdict: Identifiability, unexplained: float) -> Identifiability:
    """Every theorem needs x to be a function of the sources. `unexplained` is from `Scaler.largest_share`."""
    why = (
        f"the sources leave too much of x unexplained ({unexplained:.0%} in one direction): there are more than "
        "latent_dim of them, or x is noisy, or the fit is poor"
    )
    verdicts = list(zip(verdict.sources, verdict.reasons, strict=True))
    most = _MOST_UNEXPLAINED if len(verdicts) > 1 else _MOST_UNEXPLAINED_ALONE
    return _report(verdict.theorem, verdicts, [why * (unexplained > most)] * len(verdicts))


def never(count: int) -> Identifiability:
    reason = "since any rotation of the sources, and many other maps, fit equally well"
    return _report("no theorem covers a fixed normal prior", [(False, reason)] * count)


def structural_sparsity(support: Any) -> tuple[bool, ...]:
    """For each source, whether it is the only one that moves all the columns that it moves (Zheng et al. 2022).

    Args:
        support: a table with a row for each observed column and a column for each source, true where it moves it.
    """
    table = np.asarray(support)
    if table.ndim != 2 or table.dtype.kind not in "biuf" or np.isnan(table.astype(float)).any():
        raise CausalError("The support must be a table of truth values, with a column for each source.")
    table = table != 0
    return tuple(bool(column.any() and table[column].all(0).sum() == 1) for column in table.T)


def by_sparsity(
    z: np.ndarray, support: np.ndarray, rivalled: Sequence[int], straight: Sequence[int]
) -> Identifiability:
    """`rivalled` lists the sources that another fit, as good, does not have, and `straight` those mixed linearly."""
    verdicts = []
    zeros, angles = int((~support[support.any(1)]).sum()), math.comb(z.shape[1], 2)
    for source, holds in enumerate(structural_sparsity(support)):
        moved = support[support[:, source]]
        others = _names(other for other in np.flatnonzero(moved.all(0)) if other != source)
        why = f"each column that it moves is also moved by {others}" if len(moved) else "it moves no column"
        if holds and 0 < zeros <= angles:
            holds, why = False, f"the Jacobian's {zeros} zeros are no more than a rotation can make in a dense one"
        elif holds and source in rivalled:
            holds, why = False, "another sparse decoder fits as well with a different source in its place"
        elif holds and source in straight:
            holds, why = False, "its mixing looks linear, and then another sparse decoder can fit as well"
        verdicts.append((holds, "no other source moves all the columns that it moves" if holds else why))
    return _report("structural sparsity, Zheng, Ng and Zhang 2022", verdicts, pairwise(z, 0.25))


def by_non_gaussianity(z: np.ndarray) -> Identifiability:
    """FastICA seeks out the least normal directions, so their test is stricter by the number of sources."""
    from scipy.stats import chi2

    count, bulk = z.shape[1], _without_far_rows(z)
    departure = np.minimum(_jarque_bera(z), _jarque_bera(bulk))
    gaussian = np.flatnonzero(departure < _MARGIN * chi2.isf(_LEVEL, 2 * count))
    verdicts: list[Verdict] = [(True, "it is not Gaussian")] * count
    for source in gaussian:
        many = f"{_names(gaussian)} all look Gaussian, so any rotation of them fits as well"
        verdicts[source] = (True, "it is the only Gaussian one") if len(gaussian) == 1 else (False, many)
    unsteady = _unsteady(bulk) if len(bulk) < len(z) else [""] * count
    return _report("linear ICA, Comon 1994", verdicts, pairwise(z, 0.05), unsteady)


def _jarque_bera(z: np.ndarray) -> np.ndarray:
    standard = standardized(np.ascontiguousarray(z.T))
    squares = standard * standard
    return len(z) * ((squares * standard).mean(1) ** 2 / 6 + ((squares * squares).mean(1) - 3) ** 2 / 24)


def _without_far_rows(z: np.ndarray) -> np.ndarray:
    """Drop up to 1% of the rows, if they lie beyond where any of so many normal draws would."""
    columns = np.ascontiguousarray(z.T)
    away = np.abs(columns - np.median(columns, axis=1, keepdims=True))
    distance = (away / np.maximum(np.quantile(away, 0.95, axis=1, keepdims=True) / 1.96, 1e-30)).max(0)
    return z[distance <= max(math.sqrt(2 * math.log(z.size)), np.quantile(distance, 0.99, method="lower"))]


def _unsteady(bulk: np.ndarray) -> list[str]:
    """For each source, a complaint if FastICA moves away from it once the far rows are gone."""
    from sklearn.decomposition import FastICA
    from sklearn.exceptions import ConvergenceWarning

    bulk = thinned(bulk)
    count, centred = bulk.shape[1], bulk - bulk.mean(0)
    white = centred @ whitener(centred.T @ centred / len(bulk))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        again = FastICA(whiten=False, w_init=np.eye(count)).fit_transform(white)
    sources, _, agreement = match(again, bulk)
    why = "it rests on a few far-out rows, and changes without them"
    return [why * bool(steadiness < _LEAST_STEADY) for steadiness in agreement[sources.argsort()]]


def any_spread_changes(z: np.ndarray, segment: np.ndarray) -> bool:
    """Whether the spread of some column changes over segments by more than the noise between their halves."""
    from scipy.stats import f

    groups = _groups(z, segment)
    if len(groups) < 2:
        return False
    halves = np.log([[_natural(half, "laplace")[0] for half in np.array_split(group, 2)] for group in groups])
    sizes = np.array([len(group) for group in groups])
    signal = sizes @ (halves.mean(1) - np.average(halves.mean(1), 0, sizes)) ** 2 / (len(groups) - 1)
    noise = sizes @ ((halves[:, 0] - halves[:, 1]) / 2) ** 2 / len(groups)
    return bool((signal > noise * f.isf(_LEVEL, len(groups) - 1, len(groups))).any())


def _groups(z: np.ndarray, segment: np.ndarray) -> list[np.ndarray]:
    """The rows of each segment that is long enough to judge, in their own order."""
    groups = np.split(z[np.argsort(segment, kind="stable")], np.cumsum(np.bincount(segment))[:-1])
    return [group for group in groups if len(group) >= _SHORTEST]


def by_modulation(z: np.ndarray, segment: np.ndarray, law: str, seen_in_x: bool = True) -> Identifiability:
    """Each source's natural parameters must change over segments in a way that the others' do not explain.

    That is the full rank of the matrix of their differences, source by source. Two halves of the rows give its noise.
    An encoder can learn both halves by heart, so some change must also be `seen_in_x`, under a linear map.
    """
    theorem, count, groups = "modulation by u, Khemakhem et al. 2020", z.shape[1], _groups(z, segment)
    if len(groups) <= count:
        why = f"{count} sources need {count + 1} segments of at least {_SHORTEST} rows to tell, and u has {len(groups)}"
        return _report(theorem, [(False, why)] * count)
    # The halves are consecutive, so that the floor also holds where neighbouring rows are alike.
    halves = np.array([[_natural(half, law) for half in np.array_split(group, 2)] for group in groups])
    precision, centre = halves[:, :, 0], halves[:, :, 1]
    moving = centre.mean(1).var(0) > _MEANS_MATTER * np.mean([group.var(0) for group in groups], 0)
    moving &= centre.mean(1).var(0) > _MARGIN * (np.diff(centre, axis=1) ** 2).mean((0, 1)) / 4
    table = np.concatenate([precision, (precision * centre)[..., moving]], -1)
    owners = np.concatenate([np.arange(count), np.flatnonzero(moving)])
    weights = np.sqrt([len(group) for group in groups]) / (precision.mean(1) / precision.mean((0, 1))).mean(1)
    verdicts = [_own_modulation(table, owners, source, weights) for source in range(count)]
    standard = [(group - group.mean(0)) / np.maximum(group.std(0), 1e-30) for group in groups]
    if not seen_in_x:
        why = "the spread of x itself does not change with u by more than noise, so the encoder may have made this up"
        return _report(theorem, verdicts, [why] * count)
    within, sound = np.concatenate(standard), np.array([holds for holds, _ in verdicts])
    leftovers = predictable(thinned(within), thinned(np.concatenate(groups)), sound)
    return _report(
        theorem,
        verdicts,
        _warped(groups, standard, moving),
        pairwise(within, 0.5),
        leftovers,
        misfits(groups, law, sound),
    )


def _warped(groups: Sequence[np.ndarray], standard: Sequence[np.ndarray], moving: np.ndarray) -> list[str]:
    """For each source, a complaint if the encoder's curvature could have made its change in spread.

    Bending a source whose mean moves makes its spread a function of that mean. Bending several together correlates
    them within segments about as much as it changes their log spreads.
    """
    count, weights = len(moving), np.sqrt([len(group) for group in groups])
    weights /= np.linalg.norm(weights)
    squares = sum(
        (w * (rows.T @ rows / len(rows) - np.eye(count))) ** 2 for w, rows in zip(weights, standard, strict=True)
    )
    floors = np.sqrt(np.sum(squares, 1) / max(1, count - 1))
    means, spreads = (np.array([moment(group, axis=0) for group in groups]) for moment in (np.mean, np.std))
    complaints = []
    for source, floor in enumerate(floors):
        design = weights[:, None] * np.vander(means[:, source], min(4, len(groups) - 1) if moving[source] else 1)
        target = weights * np.log(np.maximum(spreads[:, source], 1e-30))
        left = np.linalg.norm(target - design @ np.linalg.lstsq(design, target)[0])
        left *= np.sqrt(len(groups) / (len(groups) - design.shape[1]))
        why = "apart from what follows its mean, " * bool(moving[source]) + "its spread changes too little"
        complaints.append("" if left > _BEYOND_WARP * floor else f"{why} to rule out the encoder's own curvature")
    return complaints


def _natural(rows: np.ndarray, law: str) -> tuple[np.ndarray, np.ndarray]:
    """The parameter that multiplies z^2, or |z| for a Laplace source, and the mean."""
    spread = (np.abs(rows - rows.mean(0)) ** (2 if law == "gaussian" else 1)).mean(0)
    return 1 / np.maximum(spread, 1e-30), rows.mean(0)


def _own_modulation(table: np.ndarray, owners: np.ndarray, source: int, weights: np.ndarray) -> Verdict:
    """`table` holds segments, halves and natural parameters."""
    from scipy.stats import f

    value, noise = (weights[:, None] * part for part in (table.mean(1), (table[:, 0] - table[:, 1]) / 2))

    def unexplained(column: int, by: Sequence[int]) -> tuple[float, bool, np.ndarray]:
        design = np.column_stack([weights, value[:, by]])
        slopes = np.linalg.lstsq(design, value[:, column])[0]
        left, spare = float(np.sum((value[:, column] - design @ slopes) ** 2)), len(value) - design.shape[1]
        floor = np.mean((noise[:, column] - noise[:, by] @ slopes[1:]) ** 2)
        return left, spare > 0 and left > spare * floor * max(_MARGIN, f.isf(_LEVEL, spare, len(value))), slopes[1:]

    total, changes, _ = unexplained(source, [])
    if not changes:
        return False, "its spread does not change with u by more than noise"
    rivals = [int(c) for c in np.flatnonzero(owners != source) if unexplained(int(c), [])[1]]
    if len(value) < len(rivals) + 2:
        return False, f"u has {len(value)} values, and at least {len(rivals) + 2} are needed"
    left, own, slopes = unexplained(source, rivals)
    share = left / total * (len(value) - 1) / (len(value) - 1 - len(rivals))
    if own and share > _OWN_SHARE:
        return True, f"{min(share, 1):.0%} of the change in its spread is its own"
    pulls = np.abs(slopes) * np.sqrt([unexplained(rival, [])[0] for rival in rivals])
    return (
        False,
        f"its spread changes in step with that of {_names(np.unique(owners[rivals][pulls >= pulls.max() / 2]))}",
    )


def _names(sources: Any) -> str:
    return " and ".join(f"z{source}" for source in sources)
