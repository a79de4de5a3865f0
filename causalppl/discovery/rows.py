"""Whether the rows are a fair sample of independent units, as every test takes them to be."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from causalppl.errors import CausalError, listing
from causalppl.stats.basis import standardized
from causalppl.table import Column

_FIRST_ROWS = 1000
#: In a series with autocorrelation r, rows two apart differ sqrt(1 + r) times as much as neighbours. From r = 0.35 on,
#: two such series give a test at the level 0.01 over twice its false alarms.
_SERIAL = 1.16
#: A column whose steps so often go one way is one that the table was sorted by, perhaps within groups.
_ONE_WAY = 0.7


def drifting(columns: Sequence[Column]) -> list[str]:
    """The columns whose neighbouring rows are alike, if there are several."""
    x = standardized(np.array([column.values[:_FIRST_ROWS] for column in columns]))
    alike = (x[:, 1:] * x[:, :-1]).mean(1) > max(0.5, 4.5 / np.sqrt(x.shape[1]))
    return [column.name for column, hit in zip(columns, alike, strict=True) if hit] if alike.sum() > 1 else []


def refuse_series(columns: Sequence[Column]) -> None:
    """Sorting makes near rows alike too, but the next row no more so than the one after it."""
    x = standardized(np.array([column.values[:_FIRST_ROWS] for column in columns]))
    if len(suspects := np.flatnonzero((x[:, 1:] * x[:, :-1]).mean(1) > 0.2)) < 2:
        return
    steps = np.diff(x := x[suspects])
    ups, downs = (steps > 0).sum(1), (steps < 0).sum(1)
    groups = ups + downs <= 0.55 * steps.shape[1]
    keys = groups | (np.maximum(ups, downs) > _ONE_WAY * (ups + downs))
    within = ~steps[groups].any(0)
    if (count := (pairs := within[1:] & within[:-1]).sum()) < 10 or (~keys).sum() < 2:
        return
    own = steps[~keys] - np.linalg.lstsq(steps[keys].T, steps[~keys].T)[0].T @ steps[keys]
    first, second = own[:, :-1][:, pairs], own[:, 1:][:, pairs]
    near = (np.abs(first) + np.abs(second)).mean(1) / 2
    serial = np.abs(first + second).mean(1) > max(_SERIAL, 1 + 2.2 / np.sqrt(count)) * near + 1e-9
    if serial.sum() > 1:
        raise CausalError(
            f"Each row follows from the one before in {listing(columns[at].name for at in suspects[~keys][serial])}, "
            "as in a time series, so the tests would find false edges. Regress each column on the rows before it, and "
            "search what is left. If the rows are independent units that were only put in order, shuffle them."
        )


def refuse_selection(columns: Sequence[Column], kept: np.ndarray) -> None:
    """Keeping rows by a column's value makes its causes depend on each other.

    Where that changes its variance by a factor v, two equal causes get a correlation of (v - 1) / (v + 1).
    """
    for column in columns:
        seen = ~np.isnan(column.values)
        values, stays = column.values[seen], kept[seen]
        if stays.all():
            continue
        rows = values == np.arange(len(column.states))[:, None] if len(column.states) > 2 else values[None]
        x, flags = standardized(rows.astype(float)), standardized(stays.astype(float)) / np.sqrt(len(stays))
        z = np.abs(standardized(np.vstack([x, x * x])) @ flags)
        clear, ratio = z.reshape(2, -1).max(0) > 4.5, x[:, stays].var(1)
        if (clear & (np.abs(ratio - 1) / (ratio + 1) * np.sqrt(stays.sum()) > 2)).any():
            raise CausalError(
                f"Whether a row has empty cells depends on {column.name!r}, so leaving those rows out would make false "
                "edges among its causes. Fill in the cells, or leave out their columns with columns=. If nothing "
                f"in the table causes {column.name!r}, pass only the complete rows."
            )
