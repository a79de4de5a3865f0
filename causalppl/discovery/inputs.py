"""Check what every search takes: a table, a level and counts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from causalppl.discovery.rows import drifting, refuse_selection
from causalppl.discovery.structure import Structure
from causalppl.errors import CausalError, listing
from causalppl.graph.arguments import Names, as_names
from causalppl.stats.arguments import drops_rows, whole
from causalppl.stats.basis import standardized
from causalppl.stats.contingency import MOST_LEVELS
from causalppl.stats.outliers import end_of_bulk
from causalppl.stats.series import refuse_series
from causalppl.table import Column, Columns, as_column, read_columns

LEAST_ROWS = 20
_ROUNDING = 1e-9
#: An outlier is this many times as far from the median as the next value.
_LEAST_RATIO = 20


class Table(list[Column]):
    """The columns of a search, and what its result must say of them."""

    notes: tuple[str, ...] = ()

    def behind(self, found: Structure) -> Structure:
        return replace(found, notes=found.notes + self.notes, _table=tuple(self))


def variables(data: Any, columns: Names | None, missing: str, most: int, also: Sequence[str] = ()) -> Table:
    """The complete rows of the chosen columns, sorted by name so that their order in the table cannot matter."""
    drop = drops_rows(missing)
    wanted = None if columns is None else as_names([*as_names(columns), *also])
    table = read_columns(data, wanted)
    for name in wanted or as_names(also):
        table.require(name)
    if len(set(map(str, table))) < len(table):
        raise CausalError("Two columns have names that read the same. Rename one.")
    _refuse_width(len(table), most)
    found, kept = [], np.ones(table.rows, dtype=bool)
    for name in sorted(table, key=str):
        column = as_column(table, name) if table[name].dtype.kind != "M" else _days(name, table[name])
        if column.values.ndim > 1:
            raise CausalError(f"Column {name!r} has several values in each row. Give each its own column.")
        if len(column.states) > MOST_LEVELS:
            raise CausalError(f"Column {name!r} has over {MOST_LEVELS} categories. Leave it out with columns=.")
        if (gaps := np.isnan(column.values)).any():
            if gaps.all():
                raise CausalError(f"Column {name!r} is empty in every row. Leave it out with columns=.")
            if not drop:
                raise table.fault(name, gaps, "the cell is empty. Fill it in, or drop such rows with missing='drop'.")
            kept &= ~gaps
        if not column.states and name not in also[-1:]:
            _refuse_outliers(table, name, column.values, column.values[~gaps])
        found.append(column)
    if (rows := int(kept.sum())) < LEAST_ROWS:
        raise CausalError(f"There are {rows} complete rows, too few for a search. It needs at least {LEAST_ROWS}.")
    unabridged = found
    found = [Column(str(c.name), c.values if rows == len(kept) else c.values[kept], c.states) for c in found]
    if constant := [c.name for c in found if c.values[0] == c.values[1] and c.values.min() == c.values.max()]:
        raise CausalError(f"{listing(constant)} is constant, so it shows no cause or effect. Leave it out.")
    refuse_series(found, "search")
    result = Table(found)
    if rows < len(kept):
        refuse_selection(unabridged, kept)
        left_out = f"{len(kept) - rows:,} rows with empty cells were left out."
        result.notes += (f"{left_out} The search assumes that no cell is empty because of its own value.",)
    if not also and (alike := drifting(found)):
        result.notes += (
            f"Neighbouring rows are alike in {listing(alike)}. If that is by a group or a time that the table lacks, "
            "add its column, since it is a common cause.",
        )
    return result


def _days(name: str, dates: np.ndarray) -> Column:
    return Column(name, (dates - np.datetime64(0, "D")) / np.timedelta64(1, "D"))


def _refuse_outliers(table: Columns, name: str, values: np.ndarray, seen: np.ndarray) -> None:
    """Such as 9999 among ages. A far value beside only two others is taken for a third category."""
    # A sample clears most columns, whose median would cost as much as a linear search does.
    sample = np.sort(seen[:: 1 + len(seen) // 64])
    centre = sample[middle := len(sample) // 2]
    if max(seen.max() - centre, centre - seen.min()) < _LEAST_RATIO * np.sort(np.abs(sample - centre))[middle]:
        return
    distance = np.abs(seen - (centre := np.median(seen)))
    if (end := end_of_bulk(distance, _LEAST_RATIO)) < np.inf and len(np.unique(seen[distance <= end])) > 2:
        far = np.abs(values - centre) > end
        problem = f"{values[far][0]:g} lies so far from all other values that it would decide every test"
        advice = "If it is a slip or stands for no answer, leave the cell empty. If it is real, take logarithms."
        raise table.fault(name, far, f"{problem}. {advice}")


def numbers(columns: Sequence[Column]) -> np.ndarray:
    """One standardised row for each variable, for the searches that assume linear relations."""
    if worded := [column.name for column in columns if len(column.states) > 2]:
        raise CausalError(f"{listing(worded)} holds categories, and this search is linear. Leave it out, or use pc.")
    if (rows := len(columns[0].values)) < len(columns) + 10:
        raise CausalError(f"{rows} rows are too few for {len(columns)} columns. It takes at least {len(columns) + 10}.")
    x = standardized(np.array([column.values for column in columns]))
    refuse_collinear(x @ x.T / rows, [column.name for column in columns], rows)
    return x


def refuse_collinear(correlations: np.ndarray, names: Sequence[str], rows: int) -> None:
    """With fewer rows than columns, every column is a mix of others, so only copies can be told."""
    if rows > len(names) + 1:
        try:
            if np.linalg.cholesky(correlations).diagonal().min() ** 2 > _ROUNDING:
                return
        except np.linalg.LinAlgError:
            pass
        involved = np.abs(np.linalg.eigh(correlations)[1][:, 0]) > 1e-4
    elif not (involved := (np.abs(correlations) > 1 - _ROUNDING).sum(0) > 1).any():
        return
    culprits = listing(name for name, hit in zip(names, involved, strict=True) if hit)
    raise CausalError(f"{culprits} are collinear: the others fix each one, which hides its causes. Leave one out.")


def covariances(data: Any, columns: Names | None, rows: int, most: int) -> tuple[list[str], np.ndarray]:
    """The sorted names and the correlations, from a table whose rows are in the order of its columns."""
    table = read_columns(data)
    names, matrix = list(map(str, table)), np.array([as_column(table, name).values for name in table])
    if matrix.shape != (len(names),) * 2 or not (matrix.diagonal() > 0).all():
        raise CausalError("With rows=, the table must be a covariance matrix: square, with a positive diagonal.")
    matrix = matrix / np.sqrt(np.outer(matrix.diagonal(), matrix.diagonal()))
    if not np.allclose(matrix, matrix.T) or np.linalg.eigvalsh(matrix)[0] < -_ROUNDING:
        raise CausalError("With rows=, the table must be a covariance matrix: symmetric and positive definite.")
    chosen = sorted(names if columns is None else as_names(columns))
    for name in set(chosen) - set(names):
        table.require(name)
    _refuse_width(len(chosen), most)
    places = [names.index(name) for name in chosen]
    refuse_collinear(matrix := matrix[np.ix_(places, places)], chosen, whole("rows", rows, len(chosen) + 10))
    return chosen, matrix


def _refuse_width(count: int, most: int) -> None:
    if not 2 <= count <= most:
        raise CausalError(f"This search takes 2 to {most:,} columns, not {count:,}. Choose them with columns=.")
