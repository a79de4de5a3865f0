"""Put a story and its data into one form: a story of one unit, and a table with a row for each."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from causalppl import table
from causalppl.errors import CausalError, explaining, listing, unknown
from causalppl.inference.fitting.binding import with_columns, with_unknowns
from causalppl.program import plated, values
from causalppl.program.cases import CannotBatch, Cases
from causalppl.program.plated import ROW, OneRow
from causalppl.program.story import Story
from causalppl.program.structure import Structure, Variable
from causalppl.program.unknowns import Supplied
from causalppl.results.mapping import element_name

_MOST_BRANCHES = 200


@dataclass(frozen=True)
class Problem:
    #: Its function is a `Supplied`.
    story: Story
    #: For each measured variable, float64 values with the rows first and NaN in empty cells.
    seen: dict[str, Tensor]
    #: For a variable, the rows in which an experiment set it.
    intervened: dict[str, Tensor] = field(default_factory=dict)
    #: The variables that keep a plate dimension of length one, which answers leave out.
    plated: tuple[str, ...] = ()

    @property
    def rows(self) -> int:
        return len(next(iter(self.seen.values())))


def read(story: Story, data: Any, intervened: Any) -> Problem:
    story, columns = with_columns(story, data)
    found = plated.survey(with_unknowns(story).program)
    named = {} if columns is None else table.read_columns(columns, [n for n in found.sites if n not in found.seen])
    plate = found.plate([*found.seen, *named]) if found.seen or named else None
    with _starting(story):
        if found.seen or (plate and all(column.shape == found.sites[n]["fn"].shape() for n, column in named.items())):
            seen = {name: torch.tensor(table.as_floats(named, name, story.states.get(name, ()))) for name in named}
            problem = _usual(story, found, {**found.seen, **seen}, plate)
        elif columns is None:
            raise CausalError(f"fit needs data: a table with a column for each measured variable of {story.name}.")
        else:
            story = with_unknowns(story)
            problem = Problem(story, _columns(story, columns))
        structure = problem.story.structure()
    if structure.factors:
        raise CausalError(f"fit cannot tell which mechanism pyro.factor ({listing(structure.factors)}) belongs to.")
    if not problem.story.function.unknowns:  # type: ignore[attr-defined]
        raise CausalError(f"{story.name} has nothing to learn. Mark its unknowns with parameter(name, prior).")
    for name, cells in problem.seen.items():
        _check_cells(structure.variables[name], cells, columns)
    for group in structure.fragile:
        _check_branches(problem, structure, group)
    return replace(problem, intervened=_experiments(problem, columns, intervened))


def _starting(story: Story) -> AbstractContextManager[None]:
    """The story has run once unchecked, so a `ValueError` now is most likely a distribution's check of a parameter."""
    return explaining(
        f"{story.name} fails where fit starts, with each unknown at its initial value or its prior's mean",
        "Give a scale a positive prior such as HalfNormal, a chance a Beta, and cutpoints priors whose means are in "
        "order.",
    )


def _usual(story: Story, found: plated.Survey, seen: dict[str, Tensor], plate: tuple[str, int] | None) -> Problem:
    """Where the rows cannot be taken apart, the whole data set is one unit, and all that is continuous is unknown."""
    if found.seen:
        shared = [name for name in found.continuous_unseen() if name not in seen]
        plated.survey((supplied := with_unknowns(story, shared)).program)
        assert isinstance(supplied.function, Supplied)
        plated.check_edges(supplied.function, story.args, story.kwargs)
    if plate and all(cells.shape[:1] == (plate[1],) for cells in seen.values()):
        local = found.inside(plate[0])
        whole = with_unknowns(story, [name for name in found.sites if name not in local]).function
        assert isinstance(whole, Supplied)
        plated.survey(replace(story, function=whole).program)
        for cuts in (True, False):
            one = OneRow(story.function, story.args, story.kwargs, *plate, cuts)
            if plated.agrees(whole, story.args, story.kwargs, one):
                latent = [*dict.fromkeys([*story.latent, *local]).keys() - {*seen, *whole.globals}]
                unit = replace(story, function=replace(whole, function=one), args=(), kwargs={}, latent=sorted(latent))
                cells = {ROW: torch.arange(plate[1]).double() + 0.5} | {n: cells[:, None] for n, cells in seen.items()}
                shapes = {name: variable.example.shape for name, variable in unit.structure().variables.items()}
                return Problem(unit, cells, plated=tuple(name for name, shape in shapes.items() if shape[:1] == (1,)))
    shared = [name for name in found.continuous_unseen() if name not in seen]
    latent = [name for name in found.sites if name not in (*seen, *shared)]
    story = replace(with_unknowns(story, shared), latent=latent)
    return Problem(story, {name: cells[None] for name, cells in seen.items()})


def _columns(story: Story, columns: table.Columns) -> dict[str, Tensor]:
    """A vector comes as one column of arrays, or as `x[0]`, `x[1]`, and so on."""
    structure, seen = story.structure(), {}
    for name in structure.names:
        variable, states = structure.variables[name], story.states.get(name, ())
        shape = variable.example.shape
        parts = [element_name(name, index) for index in np.ndindex(*shape)] if shape else []
        if (found := table.read_columns(columns, [name])) or (found := table.read_columns(columns, parts)):
            cells = np.stack([table.as_floats(found, part, states) for part in ([name] if name in found else parts)], 1)
            if cells[0].size != shape.numel() or variable.ragged:
                raise CausalError(f"{name!r} has shape {tuple(shape)}, which its cells, {cells.shape[2:]}, do not fit.")
            seen[name] = torch.from_numpy(cells).reshape(-1, *shape)
    for name in structure.names:
        is_random = structure.variables[name].families and not is_noise(structure, name, seen)
        if is_random and name not in (*seen, *story.latent):
            error = unknown("column", name, "the data", map(str, columns.header))
            raise CausalError(f"{error} If it was not measured, say so with @scm(latent=[{name!r}]).")
    if not (seen := {name: cells for name, cells in seen.items() if not cells.isnan().all()}):
        raise CausalError(f"The data hold no value of any variable of {story.name}.")
    return seen


def is_noise(structure: Structure, name: str, seen: Mapping[str, Tensor]) -> bool:
    """Whether a variable has no cause, and only feeds one measured deterministic variable, as textbook noise does."""
    children = [child for child in structure.variables.values() if name in child.parents]
    feeds = len(children) == 1 and children[0].name in seen and not children[0].families
    return feeds and name not in seen and all(parent == ROW for parent in structure.variables[name].parents)


def _check_cells(variable: Variable, cells: Tensor, columns: table.Columns | None) -> None:
    if variable.example.device.type != "cpu":
        raise CausalError(f"fit runs on the CPU, but {variable.name!r} is on {variable.example.device}.")
    whole = ~cells.isnan().reshape(len(cells), -1).any(1)
    filled = torch.where(cells.isnan(), variable.example.double(), cells)
    allowed = values.allows(variable, filled).reshape(len(cells), -1).all(1)
    allowed &= filled.isfinite().reshape(len(cells), -1).all(1)
    bad = ~allowed & (whole | (variable.supports[0] is not torch.distributions.constraints.simplex))
    if bad.any() and not variable.hidden:
        shown = re.sub(r"\.0\b", "", str(cells[bad][0].squeeze().tolist()))[:60]
        problem = f"{shown} is no value of the variable, whose values are {values.describe(variable)}."
        raise (table.Columns() if columns is None else columns).fault(variable.name, bad.numpy(), problem)


def _check_branches(problem: Problem, structure: Structure, group: tuple[str, ...]) -> None:
    """Let the story raise where it would for some row. Such a branch shows no edge, so the row would pass unseen."""
    if not problem.seen.keys() >= set(group):
        return
    whole = ~torch.cat([problem.seen[name].reshape(problem.rows, -1) for name in group], 1).isnan().any(1)
    cells = {name: column[whole] for name, column in problem.seen.items() if not column[whole].isnan().any()}
    cells = {name: column.to(structure.variables[name].example.dtype) for name, column in cells.items()}
    cases = Cases(problem.story.program)
    with suppress(CannotBatch):
        list(cases.split("the end", {n: cells[n] for n in group}, cells.get, _MOST_BRANCHES) if whole.any() else ())
    if error := next((run.error for run in cases.recordings if run.error), None):
        raise error


def _experiments(problem: Problem, columns: table.Columns | None, intervened: Any) -> dict[str, Tensor]:
    """`intervened` maps variables to True, a truth value for each row, or the name of a column of those."""
    if isinstance(intervened, str):
        intervened = [intervened]
    flags = {}
    for name in intervened or ():
        problem.story.variable(problem.story.structure(), name)
        rule = intervened[name] if isinstance(intervened, Mapping) else True
        if isinstance(rule, str):
            marks = table.as_floats({} if columns is None else columns, rule)
        else:
            marks = table.as_floats({name: [rule] * problem.rows if np.ndim(rule) == 0 else rule}, name)
        if marks.shape != (problem.rows,) or not np.isin(marks, (0, 1)).all():
            raise CausalError(f"intervened must say true or false of {name!r} for each of the {problem.rows} rows.")
        flags[name] = torch.from_numpy(marks == 1)
        if name not in problem.seen or problem.seen[name][flags[name]].isnan().any():
            raise CausalError(f"{name!r} was set in some rows, so the data must hold its value in each of those.")
    return flags
