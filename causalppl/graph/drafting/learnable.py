"""A model file whose mechanisms suit a table, with unknowns for `fit` to learn."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from causalppl.errors import CausalError, listing
from causalppl.graph.dag import Dag
from causalppl.graph.drafting.families import FAMILIES, FLAT, HEAD, PRIORS
from causalppl.graph.drafting.forms import Form, Number, mean_and_sd
from causalppl.graph.drafting.scores import logistic_scores
from causalppl.graph.drafting.source import call, identifiers, literal, story
from causalppl.graph.drafting.terms import Term, regressed
from causalppl.graph.marks import Marks
from causalppl.table import Column, as_column, read_columns

_MOST_STATES, _MOST_EFFECTS = 200, 20
#: The error that a column's form may make in the mean of an effect, in that effect's standard deviations.
_MOST_DISTORTION = 0.03
#: Whole numbers from 0 up to this are codes for categories, if each is in so many rows.
_HIGHEST_CODE, _LEAST_ROWS = 7, 10


class _Kind(NamedTuple):
    """The function that draws a variable, its options, and the terms by which the variable acts."""

    family: str
    options: list[str]
    terms: list[Term]


def measured_columns(dag: Dag, marks: Marks, data: Any) -> list[Column]:
    marks.refuse_selection("a model file for a table")
    if marks.intervened:
        raise CausalError(
            f"{listing(sorted(marks.intervened))} is set. Draft the uncut graph, fit it, and then use do."
        )
    table = read_columns(data, names := [node for node in dag.rank if node not in marks.latent])
    return [as_column(table, name) for name in names]


def learnable_program(dag: Dag, marks: Marks, table: Iterable[Column], idle: Set[str]) -> str:
    """Each variable is a regression on its causes, of the family that its column calls for.

    Args:
        idle: the latent variables that the data are known to fit without.
    """
    local = identifiers(dag, ["torch", "parameter", "linear", "weighted", "range", "abs", *FAMILIES])
    columns, active = {c.name: _checked(c) for c in table if c.name not in marks.latent}, marks.latent - idle
    kinds = {name: _kind(c, local[name], not active.isdisjoint(dag.parents[name])) for name, c in columns.items()}
    for node in marks.latent:
        children = [kinds[child].family if child in columns else "hidden" for child in dag.children[node]]
        # Between two discrete variables, a coin does as well as a normal, and is summed out far faster.
        coin = len(children) == 2 and not dag.parents[node] and {*children} <= {"binary", "category"}
        kinds[node] = _Kind("possible" if node in idle else "coin" if coin else "hidden", [], [])
    forms, calls = _forms(dag, kinds, columns, active), {}
    used = {form.family for form in forms.values()}
    for node in dag.rank:
        terms = [
            f"*{local[p]}[1:]" if kinds[p].family == "category" else local[p] for p in dag.ordered(dag.parents[node])
        ]
        arguments = [*forms[node].extra, *kinds[node].options, *forms[node].options]
        used |= {name for name in ("curve", "squeezed") for argument in arguments if f"{name}(" in argument}
        calls[node] = call(forms[node].family, [literal(node), *terms, *arguments])
    used |= {"Blend"} if used & {"binned", "uneven"} else set()
    linear = FLAT if any(kinds[node].family == "hidden" for node in active) else PRIORS
    helpers = [linear, *(text for name, text in FAMILIES.items() if name in used)]
    states = {name: column.states for name, column in columns.items() if column.states}
    return "\n".join([HEAD, *helpers]) + story(dag, marks, local, calls, states)


def _forms(dag: Dag, kinds: Mapping[str, _Kind], columns: Mapping[str, Column], active: Set[str]) -> dict[str, Form]:
    """Effects come first, since their curves decide how closely a cause's noise must be followed."""
    forms, curved = {}, {node: dict[str, None]() for node in dag.rank}
    gappy = {name for name, column in columns.items() if np.isnan(column.values).any()}
    for node in reversed(dag.rank):
        family, parents = kinds[node].family, dag.ordered(dag.parents[node])
        causes = [term for parent in parents for term in kinds[parent].terms]
        if family == "number":
            effects = [(name, term.values) for name in curved[node] for term in kinds[name].terms][:_MOST_EFFECTS]
            gaps = not gappy.isdisjoint(parents) or (node in gappy and bool(dag.children[node]))
            forms[node] = _number_form(columns[node], causes, effects, not active.isdisjoint(parents), gaps)
        else:
            found = regressed(causes, columns[node].values, logistic_scores) if node in columns else None
            forms[node] = Form(family, found.extra if found else ())
        for parent in parents:
            curved[parent] |= curved[node] if forms[node].is_linear else {node: None}
    return forms


def _number_form(
    column: Column, causes: Sequence[Term], effects: Sequence[tuple[str, np.ndarray]], indicator: bool, gaps: bool
) -> Form:
    """Refuses where the best form would still mislead.

    Args:
        effects: the nearest that are not linear in the column. To the others, only its mean matters.
        indicator: whether it has a latent cause, over which only a normal is integrated exactly.
        gaps: whether its density is integrated over empty cells.
    """
    number, cells = Number(column.values, causes), [values for _, values in effects]
    form = number.normal() if indicator else number.best(cells, gaps)
    for (name, _), error in zip(effects, number.distortions(form, cells), strict=True):
        if error > _MOST_DISTORTION:
            remedy = (
                "leave out the rows with empty cells" if gaps else f"put {column.name!r} on a scale such as its log"
            )
            raise CausalError(
                f"No form that a draft can write has the shape of {column.name!r} given its causes, and {name!r} is "
                f"not linear in it, so effects that pass through both would be wrong. Use estimate, or {remedy}. Or "
                "draft CausalGraph(graph.edges, graph.nodes, graph.latent) with no table, and write the mechanisms."
            )
    return form


def _checked(column: Column) -> Column:
    seen = column.values[~np.isnan(column.values)]
    if column.values.ndim > 1 or len(column.states) > _MOST_STATES or not len(seen) or seen.min() == seen.max():
        raise CausalError(
            f"Column {column.name!r} must vary, and hold one number in each row or one of up to {_MOST_STATES} "
            "categories. Correct it, or leave its variable out of the graph."
        )
    return column


def _kind(column: Column, word: str, indicator: bool) -> _Kind:
    values, counts = np.unique(column.values[~np.isnan(column.values)], return_counts=True)
    codes = list(range(len(column.states))) or values.tolist()
    if codes == [0, 1]:
        return _Kind("binary", [], [Term((word,), column.values)])
    # The ratings that measure a latent variable stay numbers, which keeps the integral over it exact.
    if column.states or (set(codes) <= {*range(_HIGHEST_CODE + 1)} and counts.min() >= _LEAST_ROWS and not indicator):
        flags = [Term((f"{word}[{at}]",), (column.values == c) + 0 * column.values) for at, c in enumerate(codes)]
        listed = f"range({len(codes)})" if codes[-1] == len(codes) - 1 else [int(code) for code in codes]
        return _Kind("category", [f"values={listed}"], flags[1:])
    mean, sd = mean_and_sd(column.values)
    return _Kind(
        "number", [f"mean={mean:.15g}", f"sd={sd:g}"], [Term((word,), (column.values - mean) / sd, -mean / sd)]
    )
