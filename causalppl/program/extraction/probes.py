"""Runs of a story with chosen values and forced branches, and the facts that they bring to light."""

from __future__ import annotations

import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import takewhile
from types import FrameType

import torch
from torch import Tensor

from causalppl.errors import CausalError
from causalppl.program import runtime, stray
from causalppl.program.collector import uncollected
from causalppl.program.extraction.surroundings import Surroundings, is_users
from causalppl.program.extraction.tracing import Escape, Tracer
from causalppl.program.extraction.values import TYPICAL, Values
from causalppl.program.noise import coupling_of
from causalppl.program.recording import Enough, Recording, Step
from causalppl.program.runtime import Site, TooManyVariables, Unending
from causalppl.program.tape import Guard
from causalppl.program.tape.nodes import STRAY

#: What a probe can set: a variable, by name, or the outcome of a test such as `x > 3`, by its hash.
Knob = str | int
#: For a variable the position of its value, and for a test 0 or 1.
Settings = dict[Knob, int]
ABSENT = 0

_MOST_FORCED = 32  # tests at one place in the code; a `while` loop would make new ones for ever
_MOST_VARIANTS = 12
_TRACED = 5 * runtime.MOST_SECONDS  # A tracer slows a run that has already ended in time.


@dataclass(eq=False)
class Probe:
    settings: Settings
    #: For each variable reached, a hash of how its distribution is computed.
    signatures: dict[str, int] = field(default_factory=dict)
    #: The draws and the escapes, in order.
    events: list[Escape | str] = field(default_factory=list)
    #: A hash of each draw with its place in the code, and likewise for each escape.
    draws: set[int] = field(default_factory=set)
    escapes: set[int] = field(default_factory=set)
    complete: bool = True
    extreme: bool = False

    def signature(self, name: str) -> int | None:
        """None if the run broke off before it could show."""
        return self.signatures.get(name, ABSENT if self.complete else None)


@dataclass
class Read:
    """A place where the story first reads a knob after drawing a variable."""

    knob: Knob
    probe: Probe
    context: tuple[Knob, ...]
    tried: set[int] = field(default_factory=set)


class Prober:
    def __init__(self, program: Callable[[], object], surroundings: Surroundings) -> None:
        self._program, self._constants, self._generators = program, surroundings.numbers, surroundings.generators
        self._values: dict[tuple[object, ...], Values] = {}
        self._limits = runtime.MOST_VARIABLES, runtime.MOST_SECONDS
        self._forced: Counter[object] = Counter()
        self.probes: list[Probe] = []
        self.values: dict[str, Values] = {}
        #: The knobs that some run has read, with the variables behind each.
        self.knobs: dict[Knob, tuple[str, ...]] = {}
        self.risky: set[tuple[Knob, int]] = set()
        self.fragile: dict[tuple[str, ...], frozenset[str]] = {}
        self.reads: dict[object, Read] = {}
        self.flows_in: dict[str, dict[str, None]] = {}
        self.variants: defaultdict[str, dict[object, Step]] = defaultdict(dict)
        self.factors: dict[str, None] = {}

        started = time.perf_counter()
        self.base = self.run({}, strict=True)
        most = min(runtime.MOST_VARIABLES, 1000 + 4 * len(self.base.signatures))
        self._limits = most, min(runtime.MOST_SECONDS, 2 + 50 * (time.perf_counter() - started))

    def setting(self, probe: Probe, knob: Knob) -> int | None:
        found = probe.settings.get(knob)
        return self.values[knob].first if found is None and isinstance(knob, str) else found

    def size(self, knob: Knob) -> int:
        return len(self.values[knob]) if isinstance(knob, str) else 2

    def finite(self, knob: Knob) -> bool:
        return not isinstance(knob, str) or self.values[knob].states is not None

    def run(
        self, settings: Settings, extreme: bool | None = None, strict: bool = False, until: Iterable[str] = ()
    ) -> Probe:
        """Run with these settings. Other knobs stay as in the base run, or go to an extreme.

        With `until`, the run ends once it has drawn those variables.
        """
        with uncollected():  # A tape is freed as its run ends. A collection would only scan the whole heap for it.
            return self._run(settings, extreme, strict, until)

    def _run(self, settings: Settings, extreme: bool | None, strict: bool, until: Iterable[str]) -> Probe:
        probe = Probe(dict(settings), extreme=extreme is not None)
        before = stray.states(self._generators)
        recording = _Run(self, probe, extreme, until).record(self._program, *self._limits)
        wild = any(setting >= TYPICAL and not self.finite(knob) for knob, setting in probe.settings.items())
        if isinstance(recording.error, Unending) and not (wild or strict):  # A slow arm must not be passed over.
            probe = Probe(dict(settings), extreme=extreme is not None)
            recording = _Run(self, probe, extreme).record(self._program, self._limits[0], runtime.MOST_SECONDS)
        if isinstance(recording.error, TooManyVariables) and not strict:
            raise CausalError(
                f"The story has no fixed set of variables: some runs draw {list(recording.steps)[-1]!r} and "
                "go on. Cap the loop, as in range(min(int(n), 50)), or draw a fixed number and mask the rest."
            )
        if recording.error is not None:
            if strict:
                raise recording.error
            self._blame(probe)
        where, after = self._stray(recording, before), stray.states(self._generators)
        if where and self._stray(_Run(self, Probe(probe.settings), None).record(self._program, *self._limits), after):
            raise stray.stray_randomness(where)
        self._note(probe, recording)
        return probe

    def follow(self, probe: Probe, tracer: Tracer) -> None:
        """Run a probe again, under a tracer."""
        with uncollected():
            _Run(self, Probe(dict(probe.settings)), None, tracer=tracer).record(self._program, self._limits[0], _TRACED)

    def note_computed_values(self, settings: Settings) -> None:
        """Let the deterministic variables follow their parents once, to learn values that they can take."""

        def choose(site: Site) -> Tensor:
            values = self.values_for(site)
            if not values.computed:
                return values[settings.get(site.name, values.first)]
            value = site.distribution.v.detach().clone()
            if not any(torch.equal(value, other) for other in (values.base, *values.seen)):
                values.seen.append(value)
            return value

        Recording(self._program, choose, None, *self._limits)

    def values_for(self, site: Site) -> Values:
        d = site.distribution
        key = site.name, type(d), d.batch_shape, d.event_shape, coupling_of(d).shape(d)
        if key not in self._values:
            values = self._values[key] = Values(site.name, d, self._constants)
            known = self.values.setdefault(site.name, values)
            if known.states is not None and (values.states is None or len(values) > len(known)):
                values.first = known.first
                self.values[site.name] = values
        return self._values[key]

    def knobs_of(self, guard: Guard, forcible: bool, place: object) -> tuple[Knob, ...]:
        """A test is forced, unless the states of a single variable can take it both ways for real."""
        if forcible and not (len(guard.names) == 1 and self.finite(guard.names[0])):
            key = guard.node.key
            if key in self.knobs or self._forced[place] < _MOST_FORCED:
                self._forced[place] += key not in self.knobs
                self.knobs[key] = guard.names
                return (key,)
        self.knobs.update({name: (name,) for name in guard.names})
        return guard.names

    def _stray(self, recording: Recording, before: object) -> str | None:
        """What used randomness of its own. It is asked twice, since a parameter's first value may be random."""
        for name, step in recording.steps.items():
            if step.mask & STRAY:
                return f"The distribution of {name!r}"
        return "The story" if recording.tape.stray or before != stray.states(self._generators) else None

    def _blame(self, probe: Probe) -> None:
        """Wild values may break the story through no fault of its own. Avoid the last one read from now on."""
        probe.complete = False
        for event in reversed(probe.events):
            for knob in event.knobs if isinstance(event, Escape) else ():
                setting = self.setting(probe, knob)
                if setting is not None and setting != self.setting(self.base, knob):
                    self.risky.add((knob, setting))
                    last = takewhile(lambda what: isinstance(what, Escape), reversed(probe.events))
                    names = {name for what in last for name in getattr(what, "names", ())}.union(self.knobs[knob])
                    group, drawn = tuple(sorted(names)), frozenset(e for e in probe.events if isinstance(e, str))
                    self.fragile[group] = self.fragile.get(group, drawn) & drawn
                    return

    def _note(self, probe: Probe, recording: Recording) -> None:
        self.probes.append(probe)
        probe.complete &= recording.finished
        self.factors.update(dict.fromkeys(recording.factors))
        for name, step in recording.steps.items():
            signature = probe.signatures[name] = step.template.key
            variants, d = self.variants[name], step.site.distribution
            if signature not in variants:
                self.flows_in.setdefault(name, {}).update(dict.fromkeys(recording.tape.names(step.mask)))
                kind = type(runtime.core(d)), step.value.shape, step.site.has_data, coupling_of(d).shape(d)
                variants.setdefault(signature if len(variants) < _MOST_VARIANTS else kind, step)


class _Run:
    """Steers one probe, and notes in order what it draws and what leaves torch."""

    def __init__(
        self,
        prober: Prober,
        probe: Probe,
        extreme: bool | None,
        until: Iterable[str] = (),
        tracer: Tracer | None = None,
    ) -> None:
        self._awaited: set[str | None] = set(until) or {None}
        self._prober, self._probe, self._extreme = prober, probe, extreme
        self._tracer = tracer
        self._last_site = ""
        self._context: dict[Knob, None] = {}

    def record(self, program: Callable[[], object], most: int, seconds: float) -> Recording:
        self._outermost = sys._getframe()
        with self._tracer.following() if self._tracer else nullcontext():
            recording = Recording(program, self._choose, self._on_guard, most, seconds)
        del self._outermost
        return recording

    def _choose(self, site: Site) -> Tensor:
        prober, settings, name = self._prober, self._probe.settings, site.name
        if not self._awaited:
            raise Enough
        self._awaited.discard(name)
        values = prober.values_for(site)
        if self._extreme is not None and (name in prober.knobs or values.states is not None):
            position = values.extreme(self._extreme)
            if (name, position) not in prober.risky:
                settings.setdefault(name, position)
        self._probe.events.append(name)
        self._probe.draws.add(hash((name, *self._stack())))
        if self._tracer:
            self._tracer.draw(name)
        self._last_site, self._context = name, {}
        return values[settings.get(name, prober.values[name].first)]

    def _on_guard(self, guard: Guard, forcible: bool) -> bool | None:
        prober, probe, place = self._prober, self._probe, (self._last_site, *self._stack())
        knobs = prober.knobs_of(guard, forcible, (place, guard.names))
        if not knobs:
            return None
        escape, forced = Escape(knobs, guard.names), None
        if isinstance(key := knobs[0], int):
            natural = self._extreme is None or (key, self._extreme) in prober.risky
            outcome = bool(guard.node.value if natural else self._extreme)
            forced = bool(probe.settings.setdefault(key, int(outcome)))
        probe.events.append(escape)
        probe.escapes.add(hash((escape, place)))
        if self._tracer:
            self._tracer.escape(escape)
        for knob in knobs:
            if knob not in self._context and prober.finite(knob):
                identity = place, prober.knobs[knob], len(self._context)
                if identity not in prober.reads:
                    prober.reads[identity] = Read(knob, probe, tuple(self._context))
                prober.reads[identity].tried.add(prober.setting(probe, knob) or 0)
                self._context[knob] = None
        return forced

    def _stack(self) -> list[int]:
        """Where the story's own code is, innermost first."""
        offsets: list[int] = []
        frame: FrameType | None = sys._getframe(2)
        while frame is not self._outermost and frame is not None:
            if is_users(frame.f_code.co_filename):
                offsets.append(frame.f_lasti)
            frame = frame.f_back
        return offsets
