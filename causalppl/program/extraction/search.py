"""Decide each variable's parents: all that tracing lets through, less what probes rule out."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import pairwise

import torch

from causalppl.errors import CausalError
from causalppl.program import runtime
from causalppl.program.extraction.bounds import Bounds, Reach
from causalppl.program.extraction.coverage import Explorer
from causalppl.program.extraction.probes import Knob, Probe, Prober, Settings
from causalppl.program.extraction.summary import summarise
from causalppl.program.extraction.surroundings import Surroundings
from causalppl.program.extraction.witnesses import Witnesses
from causalppl.program.stray import ENTROPY, stray_randomness, watching
from causalppl.program.structure import Structure

_WHOLE_STORY = 64  # A story with no more settings than this is run with all of them,
_ONE_VARIABLE = 64  # and so are the knobs that might reach one variable.
_ONE_TEST = 1024  # settings of the knobs behind a test that hides a draw
_MORE_TRACES = 8
_TRIALS = 6  # runs in which all the numbers that seem not to matter to a variable change at once


def extract(program: Callable[[], object], surroundings: Surroundings) -> Structure:
    with runtime.isolated():
        _run_plainly(program)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Wild values overflow.
            search = _Search(Prober(program, surroundings))
            decided_by = search.run(surroundings.hides_tensors)
    return summarise(search.prober, decided_by, search.seen.opaque or search.unreached)


def _run_plainly(program: Callable[[], object]) -> None:
    """The user's own errors come from here, and parameters get their first values."""
    for _ in range(2):  # What the first run shows may come from imports, and other work that is done once.
        with watching() as seen:
            runtime.run_plainly(program)
        if not seen:
            return
    if ENTROPY in seen:
        raise stray_randomness("The story")
    raise CausalError("The story hands work to other threads, where its values cannot be followed. Call it directly.")


class _Search:
    def __init__(self, prober: Prober) -> None:
        self.prober, self.explorer = prober, Explorer(prober)
        self.seen = Witnesses(self.explorer)
        #: Whether some draw was out of reach. Only the loop notices a unit that comes to it.
        self.unreached = False

    def run(self, hides_tensors: bool) -> dict[str, set[str]]:
        """For each variable, the parents that reach it other than through the tape."""
        prober, seen = self.prober, self.seen
        if prober.knobs:
            self.explorer.learn_computed_values()
        if self._has_hidden_route() or hides_tensors:
            prober.knobs.update({name: (name,) for name in prober.values})
            seen.opaque = True
        if not prober.knobs:
            return {}
        if self._try_everything():
            seen.reconcile()
            return {name: self._names(seen.witnessed[name]) for name in prober.flows_in}
        reach = self._explore()
        for name in prober.flows_in:
            seen.suspects[name].update(dict.fromkeys([*self._steering(reach[name]), *reach[name].plain]))
        self._try_combinations()
        idle = self._idle_numbers(reach)
        seen.reconcile()
        return {name: self._parents(name, reach[name], idle[name]) - {name} for name in prober.flows_in}

    def _names(self, knobs: Iterable[Knob]) -> set[str]:
        return {name for knob in knobs for name in self.prober.knobs[knob]}

    def _has_hidden_route(self) -> bool:
        """Values that never left torch cannot change a signature, unless compiled code read them unseen."""
        prober = self.prober
        others: Settings = {name: values.other(1) for name, values in prober.values.items()}
        probe = prober.run(others | self.explorer.settings_of(prober.base, prober.knobs))
        if all(probe.signature(name) in (None, known) for name, known in prober.base.signatures.items()):
            return False
        if prober.run(prober.base.settings).signatures != prober.base.signatures:
            raise stray_randomness("The story")
        return True

    def _try_everything(self) -> bool:
        prober, known = self.prober, 0
        while all(map(prober.finite, prober.knobs)) and known != sum(map(prober.size, prober.knobs)):
            known = sum(map(prober.size, prober.knobs))
            if (every := self.explorer.combinations(list(prober.knobs), _WHOLE_STORY)) is None:
                return False
            for settings in every:
                prober.run(settings)
        return all(map(prober.finite, prober.knobs)) and all(probe.complete for probe in prober.probes)

    def _explore(self) -> defaultdict[str, Reach]:
        """Find every branch that probes can, and trace enough runs to bound the parents of every variable."""
        prober, explorer, bounds = self.prober, self.explorer, Bounds(self.prober)
        explorer.open_up()
        explorer.cover()
        bounds.follow_every_draw()
        explorer.sweep(bounds.tested(), most=max(40, 3000 // len(prober.flows_in)))
        explorer.cover()
        bounds.follow_every_draw()
        self._reach_every_draw(bounds)
        for _ in range(_MORE_TRACES):
            reach = bounds.reach()
            doubtful = [name for name in prober.flows_in if reach[name].possible - self._shown(name, reach[name])]
            if not (doubtful and bounds.follow_another(doubtful)):
                return reach
        return bounds.reach()

    def _reach_every_draw(self, bounds: Bounds) -> None:
        """A test of Python values cannot be forced, so try all that it reads if it hides a draw."""
        prober, tried = self.prober, set[tuple[Knob, ...]]()
        while left := {knobs: name for knobs, name in bounds.unreached().items() if knobs not in tried}:
            knobs, name = left.popitem()
            tried.add(knobs)
            if every := self.explorer.combinations(list(knobs), _ONE_TEST):
                known = len(prober.flows_in)
                for settings in every:
                    self.explorer.run_random(settings)
                    if len(prober.flows_in) > known:  # That may have been the only one.
                        tried.remove(knobs)
                        break
                self.explorer.cover()
                bounds.follow_every_draw()
            elif name and all(map(prober.finite, knobs)):
                raise CausalError(
                    f"The story draws {name!r} only for some of more than {_ONE_TEST:,} combinations of Python values, "
                    "and finding its graph came upon none of those. Test the tensors themselves, or always draw it."
                )
            else:
                self.unreached = True

    def _shown(self, name: str, reach: Reach) -> set[str]:
        return self._names([*reach.plain, *reach.gated]).union(self.prober.flows_in[name])

    def _steering(self, reach: Reach) -> list[Knob]:
        """The knobs that may reach a variable through a test."""
        knobs = self.prober.knobs if reach.possible else {}
        return list({**reach.gated, **{k: None for k, names in knobs.items() if not reach.possible.isdisjoint(names)}})

    def _untried(self, name: str, knobs: list[Knob]) -> list[Settings] | None:
        """The settings of the knobs under which no probe has shown the variable, or None if there are too many."""
        if (every := self.explorer.combinations(knobs, _ONE_VARIABLE)) is None:
            return None
        tried = self.seen.groups(name, knobs)
        return [settings for settings in every if tuple(settings.values()) not in tried]

    def _try_combinations(self) -> None:
        """Where a variable's suspects have few settings in all, run each."""
        lacking = (self._untried(name, list(knobs)) for name, knobs in self.seen.suspects.items())
        self.explorer.serve([settings for some in lacking for settings in some or ()], most=2000)

    def _idle_numbers(self, reach: dict[str, Reach]) -> defaultdict[str, set[Knob]]:
        """The knobs that reach each variable by arithmetic alone and do not change it, as a weight of zero has it."""
        prober, seen = self.prober, self.seen
        plain = {name: set(reach[name].plain).difference(self._steering(reach[name])) for name in prober.flows_in}
        self._change_each(plain)
        idle = defaultdict(set, {name: knobs - seen.witnessed[name].keys() for name, knobs in plain.items()})
        held = {name: [k for k in seen.suspects[name] if k not in knobs] for name, knobs in idle.items() if knobs}
        showing = {name: next(probe for probe in prober.probes if name in probe.signatures) for name in held}
        for _ in range(_TRIALS if held else 0):
            self.explorer.serve([self.explorer.settings_of(showing[name], knobs) for name, knobs in held.items()])
        for name, knobs in held.items():
            groups = seen.groups(name, knobs).values()
            varied = {k for k in idle[name] if any(self._varies(k, name, group) for group in groups)}
            idle[name] = set() if seen.conflict(name, knobs) else varied
        return idle

    def _varies(self, knob: Knob, name: str, probes: Iterable[Probe]) -> bool:
        """Whether the knob has different values in those of the probes that draw both it and the variable.

        Two settings of a count may well be the same number.
        """
        prober, needed = self.prober, {name, *self.prober.knobs[knob]}
        settings = {prober.setting(probe, knob) or 0 for probe in probes if needed <= probe.signatures.keys()}
        if not isinstance(knob, str):
            return len(settings) > 1
        return any(not torch.equal(*pair) for pair in pairwise(prober.values[knob][at] for at in settings))

    def _change_each(self, plain: dict[str, set[Knob]]) -> None:
        """Change each knob from the base run. Knobs that no variable has in common share a probe."""
        prober, seen = self.prober, self.seen
        readers = defaultdict[Knob, set[str]](set)
        for name, suspects in seen.suspects.items():
            for knob in suspects:
                readers[knob].add(name)
        teams: list[tuple[list[Knob], set[str]]] = []
        wanted = set[Knob]().union(*plain.values())
        for knob in (knob for knob in prober.knobs if knob in wanted):
            if (team := next((team for team in teams if team[1].isdisjoint(readers[knob])), None)) is None:
                teams.append(team := ([], set()))
            team[0].append(knob)
            team[1].update(readers[knob])
        for knobs, _ in teams:
            probe = prober.run(prober.base.settings | {knob: self._another(knob) for knob in knobs})
            for knob in knobs:
                for name in readers[knob]:
                    if probe.signature(name) not in (None, prober.base.signature(name)):
                        seen.witnessed[name][knob] = None

    def _another(self, knob: Knob) -> int:
        """A setting with another value than the base run has."""
        prober = self.prober
        return prober.values[knob].unlike_first() if isinstance(knob, str) else 1 - prober.base.settings.get(knob, 0)

    def _parents(self, name: str, reach: Reach, idle: set[Knob]) -> set[str]:
        seen, suspects = self.seen, list(self.seen.suspects[name])
        if self._untried(name, suspects) == [] and not seen.opaque:
            needless = set(seen.unwitnessed(name))
            if seen.conflict(name, needed := [knob for knob in suspects if knob not in needless]) is None:
                return self._names(needed)
        parents = self._names(knob for knob in [*reach.gated, *reach.plain] if knob not in idle)
        return parents | self._names(seen.witnessed[name]) | reach.possible | (reach.drawn if seen.opaque else set())
