"""What a model has been told: what was set and what was seen, in each of its worlds."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import Tensor

from causalppl import table
from causalppl.errors import CausalError, listing
from causalppl.graph import CausalGraph
from causalppl.inference.evidence import PerRow, evidence_for
from causalppl.program import handlers, values
from causalppl.program.cases import Cases
from causalppl.program.functions import parameters_of
from causalppl.program.network import Network, causes, rule_for
from causalppl.program.story import Story


@dataclass(frozen=True, eq=False)
class Layer:
    """One world. It keeps the changes of the worlds before it."""

    changes: Mapping[str, Any] = field(default_factory=dict)
    evidence: tuple[tuple[str, Any], ...] = ()
    #: The (cause, effect) edges that pass on a fixed value. Only a stable prediction has any, in its one world.
    held: Mapping[tuple[str, str], Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Situation:
    story: Story
    layers: tuple[Layer, ...] = (Layer(),)
    #: False where ordinary draws are known to show all that matters.
    scouted: bool = True
    #: The story's runs, where they are already known, as for one posterior draw of one query.
    recorded: Cases | None = None

    @property
    def changes(self) -> dict[str, Any]:
        return {name: value for layer in self.layers for name, value in layer.changes.items()}

    @property
    def rows(self) -> int | None:
        """How many rows `condition_each` was given, if it was called."""
        return next((len(column.cells) for column in self._columns()), None)

    def do(self, changes: Mapping[str, Any]) -> Situation:
        last = self.layers[-1]
        return self._with_last(Layer({**last.changes, **_frozen(changes)}, last.evidence), changes, {})

    def counterfactual(self, changes: Mapping[str, Any]) -> Situation:
        return replace(self, layers=(*self.layers, Layer())).do(changes)

    def condition(self, evidence: Mapping[str, Any]) -> Situation:
        last = self.layers[-1]
        return self._with_last(Layer(last.changes, (*last.evidence, *_frozen(evidence).items())), {}, evidence)

    def condition_each(self, data: Any) -> Situation:
        unchecked = self.story.lacks  # Checking a column copies it, but must wait for the story's arguments.
        columns = {name: PerRow(c.copy() if unchecked else c) for name, c in table.read_columns(data).items()}
        if self.rows not in (None, rows := len(next(iter(columns.values())).cells)):
            raise CausalError(f"This model already has {self.rows} rows of evidence, and this table has {rows}.")
        return self.condition(columns)

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Situation:
        bound = replace(self, story=self.story.bind(args, kwargs))
        for layer in self.layers:
            bound._check(layer.changes, dict(layer.evidence))
        return bound

    def annotate(self, latent: Sequence[str], states: Mapping[str, Sequence[str]]) -> Situation:
        story = self.story
        return replace(self, story=replace(story, latent=[*story.latent, *latent], states={**story.states, **states}))

    def run(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        """One run as a Pyro program, where evidence is observed data."""
        story, [layer, *later] = self.story, self.layers
        if later or any(isinstance(value, PerRow) for _, value in layer.evidence):
            raise CausalError("A counterfactual or a table of evidence is not one run of a program. Use sample.")
        bound = story.bind(args, kwargs) if args or kwargs else story
        return handlers.run_model(bound, layer.changes, layer.evidence)

    def patterns(self) -> Iterator[np.ndarray]:
        """The rows, grouped by which of their cells are empty."""
        empty = [column.empty for column in self._columns()]
        if not any(cells.any() for cells in empty):
            yield np.arange(self.rows or 1)
            return
        _, labels, counts = np.unique(np.stack(empty, 1), axis=0, return_inverse=True, return_counts=True)
        yield from np.split(np.argsort(labels, kind="stable"), np.cumsum(counts)[:-1])

    def graph(self) -> CausalGraph:
        """The graph of the last world."""
        structure = self.story.latest()
        rules = {name: rule_for(self.story, structure, name, value) for name, value in self.changes.items()}
        variables, names = structure.variables, structure.names
        edges = [
            (p, name) for name in names for p in causes(variables[name], rules.get(name)) if not variables[p].hidden
        ]
        noiseless = [n for n in names if n not in rules and not variables[n].families]
        fixed = [n for n in noiseless if not any(variables[p].hidden for p in variables[n].parents)]
        return CausalGraph(edges, names, self.story.latent, intervened=rules, deterministic=fixed)

    def describe(self, target: str) -> str:
        """A label such as `death | do(treatment=B)`."""
        parts = []
        for position, layer in enumerate(self.layers):
            changes = ", ".join(f"{name}={spell(value)}" for name, value in layer.changes.items())
            parts += [f"had {changes}" if position else f"do({changes})"] * bool(changes)
            parts += [statement(name, value) for name, value in layer.evidence]
        parts = [*parts[:6], "..."] if len(parts) > 7 else parts
        return " | ".join(filter(None, [target, ", ".join(parts)]))

    def _columns(self) -> Iterator[PerRow]:
        return (value for layer in self.layers for _, value in layer.evidence if isinstance(value, PerRow))

    def _with_last(self, layer: Layer, changes: Mapping[str, Any], evidence: Mapping[str, Any]) -> Situation:
        new = replace(self, layers=(*self.layers[:-1], layer))
        if both := [name for name, _ in layer.evidence if name in new.changes]:
            raise CausalError(
                f"{listing(both)} is both set and seen in the same world. To ask what would have happened to units "
                "that were seen, use condition(...) and then counterfactual(...)."
            )
        new._check(changes, evidence)
        return new

    def _check(self, changes: Mapping[str, Any], evidence: Mapping[str, Any]) -> None:
        """Report mistakes where they are made. A story that still lacks arguments is checked when it is bound."""
        if self.story.lacks or not (changes or evidence):
            return
        structure = self.story.structure()
        for name, value in evidence.items():
            evidence_for(self.story, structure, name, value)
        checked = self.changes if any(map(values.is_function, changes.values())) else changes
        Network(self.story, structure).world({n: rule_for(self.story, structure, n, v) for n, v in checked.items()})


def _frozen(given: Mapping[str, Any]) -> dict[str, Any]:
    """Copies of arrays, so that later edits by the caller do not reach an immutable model."""
    plain = {name: copy.copy(value) if isinstance(value, np.ndarray | list) else value for name, value in given.items()}
    return {name: value.clone() if isinstance(value, Tensor) else value for name, value in plain.items()}


def statement(name: str, value: Any) -> str:
    """Evidence or an event in a label. A predicate can spell itself by its `condition` attribute."""
    if hasattr(value, "condition"):
        return name + value.condition
    if values.is_function(value):
        return f"f({name})" if len(parameters_of(value)) == 1 else spell(value)
    return f"{name}={spell(value)}"


def spell(value: Any) -> str:
    if isinstance(value, PerRow):
        return "each row"
    if isinstance(value, str | bool):
        return str(value)
    if values.is_function(value):
        return f"{getattr(value, '__name__', 'f').replace('<lambda>', 'f')}({', '.join(parameters_of(value))})"
    if callable(value):
        return type(value).__name__
    if isinstance(value, list | tuple) or np.ndim(value):
        return "[...]"
    return f"{float(value):.{7 if getattr(value, 'itemsize', 8) < 8 else 12}g}"  # Single precision has 7 digits.
