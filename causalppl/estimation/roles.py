"""Read a column as a treatment, an outcome or subgroups."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from numbers import Real
from typing import Any

import numpy as np

from causalppl.errors import CausalError, listing
from causalppl.estimation.arms import LEAST_ROWS, Arms
from causalppl.estimation.doses import Doses
from causalppl.estimation.nuisance import Covariates, Learners
from causalppl.estimation.scores import Comparison
from causalppl.stats.contingency import as_codes, strata
from causalppl.table import Column
from causalppl.table.cells import as_number

_FEW_VALUES = 5
MOST_ARMS = 20
_MOST_GROUPS = 50
_CONTROL = re.compile(
    r"(control|ctrl|placebo|sham|vehicle|baseline|untreated|usual|standard|wait.?list|holdout|without)([\W\d_].*)?"
    r"|none|no|never|false|before|pre"
)
_NEGATION = "(un|non|not|no|without)[ _-]?"


@dataclass(frozen=True, eq=False)
class Treatment:
    """`values` holds doses or, if there are `levels`, each row's position among them."""

    name: str
    values: np.ndarray
    levels: tuple[Any, ...]
    comparisons: tuple[Comparison, ...]

    def given(self, covariates: Covariates, learners: Learners) -> Arms | Doses:
        if self.levels:
            return Arms(self.values, [f"{self.name}={level}" for level in self.levels], covariates, learners)
        return Doses(self.name, self.values, covariates, learners)

    def spelled(self, value: float | None) -> Any:
        return self.levels[int(value or 0)] if self.levels else _plain(value or 0)

    def crude(self, y: np.ndarray, comparison: Comparison, group: np.ndarray) -> float:
        """The difference of means, or the slope of a line, with no adjustment."""
        if self.levels:
            means = [y @ rows / rows.sum() for rows in (group & (self.values == arm) for arm in comparison)]
            return float(means[0] - means[1])
        centred = self.values[group] - self.values[group].mean()
        width = 1 if comparison.treated is None else comparison.treated - (comparison.control or 0)
        return float(width * centred @ y[group] / (centred @ centred))


def as_treatment(column: Column, treated: Any = None, control: Any = None, declared: bool = False) -> Treatment:
    """Categories, and numbers with a few values, are arms. `declared` states are in the order that a model gave."""
    name, distinct = column.name, np.unique(_varying(column))
    if not column.states:  # The command line gives numbers as text.
        treated, control = (
            v if not isinstance(v, str) or (n := as_number(v)) is None else n for v in (treated, control)
        )
    named = [value for value in (treated, control) if value is not None]
    common = bool(named) and all(isinstance(v, Real) and (column.values == v).sum() >= LEAST_ROWS for v in named)
    if not column.states and len(distinct) > (MOST_ARMS if common else _FEW_VALUES):
        if named and not (len(named) == 2 and all(isinstance(v, Real) and math.isfinite(v) for v in named)):
            raise CausalError(
                f"{name!r} is a dose. Give a number for both treated and control, or neither for a slope."
            )
        if named and treated == control:
            raise CausalError(f"treated and control are both {treated!r}. Compare two different doses.")
        return Treatment(name, column.values, (), (Comparison(*map(float, named)),))
    if len(distinct) > MOST_ARMS:
        raise CausalError(f"{name!r} has {len(distinct)} categories, and the limit is {MOST_ARMS}. Merge some.")
    levels = tuple(column.states[int(value)] if column.states else _plain(value) for value in distinct)
    first, base = (None if v is None else _position(column, levels, v, declared) for v in (treated, control))
    if base is None:
        others = [at for at in range(len(levels)) if at != first]
        base = min(others, key=lambda at: declared or not _is_control(levels[at], levels))
    if first == base:
        raise CausalError(f"treated and control are both {levels[base]!r}. Compare two different arms.")
    arms = [at for at in range(len(levels)) if at != base] if first is None else [first]
    return Treatment(name, np.searchsorted(distinct, column.values), levels, tuple(Comparison(a, base) for a in arms))


def _is_control(level: Any, levels: Sequence[Any]) -> bool:
    """Whether it is a word such as "placebo", or denies another level, as "unexposed" does."""
    word, words = str(level).casefold(), [str(other).casefold() for other in levels]
    return any([_CONTROL.fullmatch(word), *(re.fullmatch(_NEGATION + re.escape(other), word) for other in words)])


def _position(column: Column, levels: Sequence[Any], value: Any, declared: bool) -> int:
    """As for a cell, a name comes before a position among a model's states."""
    spellings: list[Any] = [value, str(value), number := as_number(value)]
    if declared and str(value) not in column.states and number in range(len(column.states)):
        spellings.append(column.states[int(number or 0)])
    for spelling in spellings:
        if np.ndim(spelling) == 0 and spelling in levels:
            return levels.index(spelling)
    raise CausalError(f"No row has {column.name}={value!r}. The column holds {listing(levels)}.")


def as_outcome(column: Column, state: Any = None) -> tuple[np.ndarray, str]:
    """Numbers and their name. For a state, or the second of two, they say whether a row has it."""
    values = _varying(column)
    if state is None and (not column.states or all(isinstance(one, Real) for one in column.states)):
        return (np.array(column.states, dtype=float)[values.astype(int)] if column.states else values), column.name
    if state is None and len(column.states) > 2:
        raise CausalError(
            f"{column.name!r} has the categories {listing(column.states)}, which have no mean. For the chance of one, "
            f"give the outcome as {{{column.name!r}: {column.states[-1]!r}}}."
        )
    levels = column.states or tuple(map(_plain, np.unique(values)))
    at = 1 if state is None else _position(column, levels, state, False)
    return 1.0 * (values == (at if column.states else levels[at])), f"P({column.name}={levels[at]})"


def as_groups(columns: Sequence[Column], rows: int) -> Column:
    """The combinations of the columns' values. Numbers with many values are cut at their quartiles."""
    parts = [_grouped(column) for column in columns]
    codes, count = strata(((part, len(keys)) for part, keys in parts), rows)
    if count > _MOST_GROUPS:
        raise CausalError(f"by gives {count:,} subgroups, and the limit is {_MOST_GROUPS}. Merge some.")
    firsts = np.unique(codes, return_index=True)[1]
    keys = [tuple(keys[part[row]] for part, keys in parts) for row in firsts]
    return Column("", codes, tuple(key if len(columns) > 1 else key[0] for key in keys))


def _grouped(column: Column) -> tuple[np.ndarray, Sequence[Any]]:
    if column.states:
        return column.values.astype(np.intp), column.states
    distinct = np.unique(_single(column))
    if len(distinct) <= 2 * _FEW_VALUES:
        return as_codes(column.values)[0], list(map(_plain, distinct))
    cuts = np.unique(np.quantile(column.values, [0.25, 0.5, 0.75], method="lower"))
    keys = [f"up to {cuts[0]:.6g}", *(f"{a:.6g} to {b:.6g}" for a, b in pairwise(cuts)), f"over {cuts[-1]:.6g}"]
    return np.searchsorted(cuts, column.values), keys


def _single(column: Column) -> np.ndarray:
    if column.values.ndim > 1:
        raise CausalError(f"{column.name!r} has several values in each row. Only a covariate or a mediator may.")
    return column.values


def _varying(column: Column) -> np.ndarray:
    if (values := _single(column)).min() == values.max():
        value = column.states[int(values[0])] if column.states else _plain(values[0])
        raise CausalError(f"{column.name!r} is {value!r} in every row, so the data can show no effect.")
    return values


def _plain(number: float) -> float:
    return int(number) if float(number).is_integer() and abs(number) < 1e15 else float(number)
