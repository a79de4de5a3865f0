"""Tell a time series, whose rows no test may take as independent, from a table that is only sorted."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from causalppl.errors import CausalError, listing
from causalppl.stats.basis import standardized
from causalppl.stats.residuals import waves
from causalppl.table import Column

FIRST_ROWS = 1000
_LEAST_PAIRS = 10
_ALIKE = 0.2
#: In a series with autocorrelation r, rows two apart differ sqrt(1 + r) times as much as neighbours. From r = 0.35 on,
#: two such series give a test at the level 0.01 over twice its false alarms.
_SERIAL = 1.16
#: A column whose steps so often go one way is one that the table was sorted by, perhaps within groups.
_ONE_WAY = 0.7
_MOST_WAVES, _STEPS_PER_WAVE = 12, 8
#: With less of its steps left by the keys, a column is a function of them.
_LEAST_OWN = 0.25


def refuse_series(columns: Sequence[Column], verb: str) -> None:
    """`verb` is what the user was about to do with the table."""
    if names := serial(columns):
        raise CausalError(
            f"Each row follows from the one before in {listing(names)}, as in a time series, so the tests would find "
            f"false edges. Regress each column on the rows before it, and {verb} what is left. If the rows are "
            "independent units that were only put in order, shuffle them."
        )


def serial(columns: Sequence[Column]) -> list[str]:
    """The columns that follow from the row before, if there are several.

    Sorting makes near rows alike too, but once its keys are taken out, the next row no more so than the one after it.
    """
    names, x = _first_rows(columns)
    if x.shape[1] <= _LEAST_PAIRS:
        return []
    likeness = (x[:, 1:] * x[:, :-1]).mean(1)
    if (clear := likeness > max(_ALIKE, 3.5 / np.sqrt(x.shape[1]))).sum() < 2:
        return []
    steps, alike = np.diff(x), likeness > _ALIKE
    in_order = (steps >= 0).all(1) | (steps <= 0).all(1)
    groups = alike & ((steps != 0).mean(1) <= np.where(in_order, 0.85, 0.55))
    within = ~steps[groups].any(0)
    (keys, clock), pairs = _keys(steps[:, within], alike), within[1:] & within[:-1]
    suspects = np.setdiff1d(np.flatnonzero(clear & ~groups), keys)
    if (count := pairs.sum()) < _LEAST_PAIRS or len(suspects) < 2:
        return []
    own = _unexplained(steps[suspects], x[keys], within)
    first, second = own[:, :-1][:, pairs], own[:, 1:][:, pairs]
    near = (np.abs(first) + np.abs(second)).mean(1) / 2
    # Sorting by anything but a clock can leave traces, so it takes more to refuse.
    margin = 2.2 if clock or not (len(keys) or groups.any()) else 4
    found = np.abs(first + second).mean(1) > max(_SERIAL, 1 + margin / np.sqrt(count)) * near
    found &= near > _LEAST_OWN * np.abs(steps[suspects][:, within]).mean(1)
    return [names[at] for at in suspects[found]] if found.sum() > 1 else []


def _keys(steps: np.ndarray, alike: np.ndarray) -> tuple[np.ndarray, bool]:
    """The columns that the rows seem to be sorted by, the surest first, and whether one ticks evenly, as a clock."""
    moves = np.count_nonzero(steps, axis=1)
    lead = np.abs(np.sign(steps).sum(1)) / np.maximum(moves, 1)
    keys = np.flatnonzero((lead > 2 * _ONE_WAY - 1) & (alike | (lead * np.sqrt(moves) > 3)))
    clocks = [at for at in keys if np.isclose(steps[at], np.median(steps[at])).mean() > 0.5]
    if any(lead[at] == 1 and steps[at].all() for at in clocks):  # That settles the order, so others only have a trend.
        keys = keys[lead[keys] == 1]
    return keys[np.argsort(-lead[keys], kind="stable")], bool(clocks)


def _unexplained(steps: np.ndarray, keys: np.ndarray, within: np.ndarray) -> np.ndarray:
    """Less what lines in the keys, and curves in the first two, account for within groups."""
    count = min(int(within.sum()) // _STEPS_PER_WAVE, _MOST_WAVES)
    moves = np.diff(np.vstack([keys, keys[:2] ** 2, *(waves(key, count) for key in keys[:2])]))
    return steps - np.linalg.lstsq(moves[:, within].T, steps[:, within].T)[0].T @ moves


def _first_rows(columns: Sequence[Column]) -> tuple[list[str], np.ndarray]:
    """Standardised and complete. Columns whose empty cells would cost over half of the rows are left out."""
    heads = {column.name: column.values[:FIRST_ROWS] for column in columns if column.values.ndim == 1}
    x = np.array(list(heads.values()), dtype=float).reshape(len(heads), len(columns[0].values[:FIRST_ROWS]))
    order = np.argsort((gaps := np.isnan(x)).sum(1), kind="stable")
    kept = np.sort(order[np.logical_or.accumulate(gaps[order]).mean(1) <= 0.5])
    return [*np.array(list(heads), dtype=object)[kept]], standardized(x[kept][:, ~gaps[kept].any(0)])
