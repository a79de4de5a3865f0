"""Whether the rows are a fair sample of independent units, as every test takes them to be."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from causalppl.errors import CausalError
from causalppl.stats.basis import standardized
from causalppl.stats.series import FIRST_ROWS
from causalppl.table import Column


def drifting(columns: Sequence[Column]) -> list[str]:
    """The columns whose neighbouring rows are alike, if there are several."""
    x = standardized(np.array([column.values[:FIRST_ROWS] for column in columns]))
    alike = (x[:, 1:] * x[:, :-1]).mean(1) > max(0.5, 4.5 / np.sqrt(x.shape[1]))
    return [column.name for column, hit in zip(columns, alike, strict=True) if hit] if alike.sum() > 1 else []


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
