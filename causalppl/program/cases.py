"""Sort units by the way that the story computes one variable for them.

A recorded run holds for every unit that agrees with it on the guards before the variable. Only guards that read
the variable's parents count: the other variables can be held at their recorded values, since by the definition
of an edge they change nothing. So the runs that a variable needs grow with its own parents, not with the story.
"""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from causalppl.program.carry import Carry, Handovers
from causalppl.program.mechanism import all_true, as_drawn
from causalppl.program.noise import coupling_of, example
from causalppl.program.recording import Enough, Recording, Step
from causalppl.program.runtime import Site, core, isolated
from causalppl.program.tape import Replay, vectorised
from causalppl.program.tape.nodes import FIRST_INPUT, STRAY, Node, content, upstream
from causalppl.program.tape.operations import MOVES, name_of
from causalppl.program.tape.precise import PreciseReplay, as_written

Units = Tensor | slice
EVERYONE = slice(None)
_VMAP_ERRORS = RuntimeError, IndexError, ValueError
_FEW_CASES = 32
_MOST_HANDED = 32  # by one variable
_MOST_STEPS = 50_000  # over all kept runs, at a few kilobytes each
#: Gives a variable's value for every unit, if that is known.
Context = Callable[[str], Tensor | None]


class CannotBatch(Exception):
    """Only the loop can compute this variable. If it has an argument, that is a unit for which the story may raise."""


@dataclass(eq=False)
class Case:
    """One way to compute a variable. It has no `step` if the story does not draw the variable then."""

    step: Step | None
    live: int
    #: Finds what its run hands from one variable to another, if that run is kept.
    handovers: Callable[[], Handovers] | None
    #: The outcome that each test must have, in the order of the run.
    tests: dict[object, tuple[Replay, object]] = field(default_factory=dict)

    @cached_property
    def _replay(self) -> Replay:
        return Replay(self.step.template.leaves if self.step else [], self.live)

    @property
    def is_constant(self) -> bool:
        return not self._replay.names

    @property
    def rounds_chances(self) -> bool:
        """Whether the distribution has its chances in single precision, where those near 1 lose their complement."""
        chances = vars(core(self.step.template.build())).get("probs") if self.step else None
        return chances is not None and chances.dtype == torch.float32

    @property
    def only_looks_up(self) -> bool:
        """Whether the distribution's numbers are plain constants of the story, with no arithmetic on them."""
        steps = upstream(self.step.template.leaves if self.step else [], lambda node: node.value.is_floating_point())
        return not any(step.fine or (step.op and name_of(step.op) not in MOVES) for step in steps)

    def precisely(self) -> PreciseReplay:
        """A `replay` for `apply` that computes the distribution in double precision."""
        assert self.step is not None
        return PreciseReplay(self.step.template.leaves, self.live, Tensor.detach, as_written)

    def apply(
        self,
        operation: Callable[..., Any],
        inputs: Mapping[str, Tensor],
        units: Units,
        *extra: Tensor,
        random: bool = False,
        replay: Any = None,
        carry: Carry | None = None,
    ) -> Any:
        """`operation(distribution, *extra)` for each of the units. Its results must be a tuple of tensors."""
        assert self.step is not None
        template = self.step.template
        run = self.handovers() if carry and self.handovers and isinstance(units, slice) else None
        if carry and run and self.step.site.name in run.variables:
            return self._carrying(operation, inputs, extra, random, carry, run)
        replay = replay or self._replay
        names = replay.names

        def one(*row: Tensor) -> Any:
            leaves = replay(dict(zip(names, row, strict=False)))
            return operation(template.build(leaves), *row[len(names) :])

        return _for_each(one, [*(inputs[name][units] for name in names), *extra], units, random)

    def _carrying(
        self,
        operation: Callable[..., Any],
        inputs: Mapping[str, Tensor],
        extra: Sequence[Tensor],
        random: bool,
        carry: Carry,
        run: Handovers,
    ) -> Any:
        """As `apply` for every unit, but go on from what earlier variables computed, and leave values for others."""
        assert self.step is not None
        template = self.step.template
        given: dict[Node, Tensor] = {}

        def is_missing(node: Node) -> bool:
            if (value := carry.get(run, node)) is not None:
                given[node] = value
            return value is None and bool(node.mask & self.live)

        handed = [node for node in upstream(template.leaves, is_missing) if node in run.nodes][-_MOST_HANDED:]
        replay = Replay([*template.leaves, *handed], self.live, given)
        named, known, leaves = len(replay.names), len(replay.names) + len(given), len(template.leaves)

        def one(*row: Tensor) -> Any:
            values = replay(dict(zip(replay.names, row, strict=False)), zip(given, row[named:known], strict=True))
            return *values[leaves:], *operation(template.build(values[:leaves]), *row[known:])

        results = _for_each(one, [*(inputs[name] for name in replay.names), *given.values(), *extra], EVERYONE, random)
        for node, value in zip(handed, results, strict=False):
            carry.put(run, node, value)
        return results[len(handed) :]


def unit_at(units: Units, position: int) -> int:
    return position if isinstance(units, slice) else int(units[position])


def _for_each(function: Callable[..., Any], columns: Sequence[Tensor], units: Units, random: bool) -> Any:
    """A function of one unit's tensors, for every unit."""
    with suppress(*_VMAP_ERRORS):  # Either vmap cannot run this, or some unit has an error that a plain call will show.
        return vectorised(function, *columns, random=random)

    def plainly(position: int) -> Any:
        try:
            return function(*(column[position] for column in columns))
        except (RuntimeError, IndexError) as error:
            raise CannotBatch(unit_at(units, position)) from error

    plainly(_first_failure(function, columns, random))
    rows = map(plainly, range(len(columns[0])))
    try:
        return tuple(torch.stack(parts) for parts in zip(*rows, strict=True))
    except RuntimeError as error:
        raise CannotBatch from error


def _first_failure(function: Callable[..., Any], columns: Sequence[Tensor], random: bool) -> int:
    """The position of the first unit that vmap fails on, by bisection."""
    low, high = 0, len(columns[0])
    while high - low > 1:
        middle = (low + high) // 2
        try:
            vectorised(function, *(column[low:middle] for column in columns), random=random)
            low = middle
        except _VMAP_ERRORS:
            high = middle
    return low


class _Census:
    """Foresees how many cases a variable has, since each costs a run and keeps its tape.

    After the first few, each is that of a random unit among those left, which counts as one over the case's size.
    """

    def __init__(self, units: int) -> None:
        self._left, self._sizes, self._random = units, list[int](), random.Random(0)

    def cases_left(self, units: Units) -> float:
        """The estimate once these units have their case, or 0 while it is too early to tell."""
        self._sizes.append(self._left if isinstance(units, slice) else len(units))
        self._left -= self._sizes[-1]
        if len(self._sizes) < 2 * _FEW_CASES:
            return 0
        return self._left * fmean(1 / size for size in self._sizes[-_FEW_CASES:])

    def put_last(self, pending: list[Any], among: int) -> None:
        """Of the last entries, whose first parts are units, move that of a random unit to the end."""
        if len(self._sizes) >= _FEW_CASES and among > 1:
            [chosen] = self._random.choices(range(-among, 0), [len(entry[0]) for entry in pending[-among:]])
            pending.append(pending.pop(chosen))


class Cases:
    """The recorded runs of one program, shared by all its variables."""

    def __init__(self, program: Callable[[], object], *known: Recording | None) -> None:
        self._program = program
        self.recordings: list[Recording] = []
        self._guards: list[Mapping[str, list[int]]] = []
        self._handovers: dict[Recording, Callable[[], Handovers]] = {}
        self._steps = 0
        #: The variables of the graph, if one was found. Only the loop can report a unit that draws another.
        self.variables: Container[str] | None = None
        #: Whether any run, kept or not, branched on a learned value or made a Python number of it.
        self.learned_left = any(run.tape.learned_left for run in known if run)
        self._cases: defaultdict[str, dict[object, Case]] = defaultdict(dict)
        self._read: defaultdict[str, int] = defaultdict(int)
        self._generator = torch.Generator().manual_seed(0)
        for run in filter(None, known):
            self._add(run)

    @property
    def never_branches(self) -> bool:
        """Whether one run holds for every unit."""
        if not self.recordings:
            with isolated():
                self._add(self._record(lambda _: None, 0, None))
        return self.recordings[0].error is None and not self.recordings[0].tape.guards

    def split(
        self, name: str, parents: Mapping[str, Tensor], context: Context, most: int
    ) -> Iterator[tuple[Case, Units]]:
        """Each case with the units that it holds for. `context` has values for other variables, to record with."""
        pending: list[tuple[Units, dict[object, object], list[Case]]] = [
            (EVERYONE, {}, list(self._cases[name].values()))
        ]
        found, census = 0, _Census(len(next(iter(parents.values()), ())))
        while pending:
            units, outcomes, candidates = pending.pop()
            if not candidates:
                candidates = self._more(name, parents, context, outcomes, unit_at(units, 0))
            case = candidates[0]
            untested = next((key for key in case.tests if key not in outcomes), None)
            if untested is None:
                found += 1
                if found + census.cases_left(units) > 2 * most:
                    raise CannotBatch
                yield case, units
                census.put_last(pending, len(pending))
                continue
            groups = _group(case.tests[untested][0], parents, units, most - found - len(pending))
            for outcome, members in groups:
                agreeing = [c for c in candidates if untested not in c.tests or c.tests[untested][1] == outcome]
                pending.append((members, {**outcomes, untested: outcome}, agreeing))
            census.put_last(pending, len(groups))

    def _more(
        self, name: str, parents: Mapping[str, Tensor], context: Context, outcomes: dict[object, object], leader: int
    ) -> list[Case]:
        """Cases that fit these outcomes: from runs recorded for other variables, or else from a new one."""

        def fits(case: Case) -> bool:
            return all(outcomes.get(key, outcome) == outcome for key, (_, outcome) in case.tests.items())

        while self._read[name] < len(self.recordings):
            index = self._read[name]
            self._read[name] += 1
            if (case := self._case(name, parents, self.recordings[index], self._guards[index])) and fits(case):
                return [case]
        if known := [case for case in self._cases[name].values() if fits(case)]:
            return known
        # Runs are kept for other variables to use, but a long story's thousands of them would fill the memory.
        shared = len(self._cases[name]) < _FEW_CASES or self._steps < _MOST_STEPS
        recording = self._record(lambda v: parents[v] if v in parents else context(v), leader, None if shared else name)
        if self.variables is not None and any(drawn not in self.variables for drawn in recording.steps):
            raise CannotBatch(leader)
        if shared:
            self._add(recording)
            self._read[name] += 1
        case = self._case(name, parents, recording, self._guards[-1] if shared else _guards_by_name(recording))
        if case is None or not fits(case):  # The story raised, or the batch rounds a borderline value otherwise.
            raise CannotBatch(leader)
        return [case]

    def _record(self, context: Context, leader: int, until: str | None) -> Recording:
        drawn = set[str | None]()

        def choose(site: Site) -> Tensor:
            if until in drawn:
                raise Enough
            drawn.add(site.name)
            d = site.distribution
            coupling = coupling_of(d)
            if (known := context(site.name)) is not None and known.shape[1:] == d.batch_shape + d.event_shape:
                return as_drawn(known[leader], d)
            return coupling.value(d, torch.randn(coupling.shape(d), generator=self._generator).to(example(d).device))

        recording = Recording(self._program, choose)
        self.learned_left |= recording.tape.learned_left
        return recording

    def _add(self, recording: Recording) -> None:
        self.recordings.append(recording)
        self._guards.append(_guards_by_name(recording))
        self._handovers[recording] = cache(partial(Handovers, recording))
        self._steps += len(recording.steps)

    def _case(
        self, name: str, parents: Mapping[str, Tensor], recording: Recording, guards: Mapping[str, list[int]]
    ) -> Case | None:
        step, tape = recording.steps.get(name), recording.tape
        if step is None and recording.error is not None:
            return None
        live = sum(tape.bits.get(parent, 0) for parent in parents)
        if step and (step.mask & STRAY or step.mask & ~live >= FIRST_INPUT):
            raise CannotBatch  # This run shows a cause that extraction did not.
        end = step.guards_before if step else len(tape.guards)
        tests: dict[object, tuple[Replay, object]] = {}
        for position in sorted({p for parent in parents for p in guards.get(parent, ()) if p < end}):
            node = tape.guards[position].node
            replay = Replay([node], live)
            tests.setdefault((node.key, replay.held() if node.mask & ~live else ()), (replay, content(node.value)))
        identity = tuple((key, outcome) for key, (_, outcome) in tests.items())
        if identity not in self._cases[name]:
            self._cases[name][identity] = Case(step, live, self._handovers.get(recording), tests)
        return self._cases[name][identity]


def _guards_by_name(recording: Recording) -> Mapping[str, list[int]]:
    """For each variable, the positions of the guards that read it."""
    guards = defaultdict(list)
    for position, guard in enumerate(recording.tape.guards):
        for name in guard.names:
            guards[name].append(position)
    return guards


def _group(test: Replay, parents: Mapping[str, Tensor], units: Units, most: int) -> Sequence[tuple[object, Units]]:
    """The units by their outcome of a test."""
    names = test.names
    columns = [parents[name][units] for name in names]
    [outcomes] = _for_each(lambda *row: test(dict(zip(names, row, strict=True))), columns, units, False)
    flat = outcomes.reshape(len(outcomes), -1)
    if all_true(flat == flat[0]):
        return [(content(outcomes[0]), units)]
    if flat.shape[1] == 1 and flat.dtype == torch.bool:
        groups = [flat[:, 0].nonzero()[:, 0], (~flat[:, 0]).nonzero()[:, 0]]
    else:
        groups = _equal_rows(flat, most)
    if len(groups) > most:
        raise CannotBatch
    return [(content(outcomes[rows[0]]), rows if isinstance(units, slice) else units[rows]) for rows in groups]


def _equal_rows(flat: Tensor, most: int) -> list[Tensor]:
    if flat.shape[1] == 1 and not flat.is_floating_point() and int(flat.max()) - int(flat.min()) < 8:
        groups = ((flat[:, 0] == value).nonzero()[:, 0] for value in range(int(flat.min()), int(flat.max()) + 1))
        return [rows for rows in groups if len(rows)]
    _, labels, counts = torch.unique(
        flat if flat.shape[1] > 1 else flat[:, 0],
        dim=0 if flat.shape[1] > 1 else None,
        return_inverse=True,
        return_counts=True,
    )
    if len(counts) > most:
        raise CannotBatch
    return list(labels.argsort(stable=True).split(counts.tolist()))
