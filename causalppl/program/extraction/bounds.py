"""What traced runs show can reach each variable through plain Python."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, field

from causalppl.program.extraction.probes import Knob, Probe, Prober
from causalppl.program.extraction.tracing import DRAWN, GATED, MAYBE, PLAIN, Escape, Sources, Tracer, escaped
from causalppl.program.tape.nodes import union


@dataclass
class Reach:
    """What can reach one variable."""

    #: The knobs that did in some run: by arithmetic alone, and through something that may hide them.
    plain: dict[Knob, None] = field(default_factory=dict)
    gated: dict[Knob, None] = field(default_factory=dict)
    #: The variables that an arm or a key might bring in, and that no run has cleared.
    possible: set[str] = field(default_factory=set)
    #: The variables whose tensors went into it. The tape knows better, unless compiled code hid them.
    drawn: set[str] = field(default_factory=set)


class Bounds:
    def __init__(self, prober: Prober) -> None:
        self._prober, self._sources = prober, Sources()
        self._tracers: list[Tracer] = []
        self._followed: set[Probe] = set()
        #: For a variable that a traced run broke off before, all that was drawn earlier.
        self._unbounded = defaultdict[str, set[str]](set)
        self._draws, self._escapes = set[int](), set[int]()
        self._signatures: set[tuple[str, int]] = set()

    def follow_every_draw(self) -> None:
        """Trace enough of the probes to see each variable at each place where it is drawn."""
        while (probe := max(self._prober.probes, key=lambda probe: len(probe.draws - self._draws))).draws - self._draws:
            self._follow(probe)

    def follow_another(self, names: list[str]) -> bool:
        """Trace the probe that differs most from those so far, if any may compute these variables in a new way."""
        settings = [probe.settings for probe in self._followed]

        def novelty(probe: Probe) -> float:
            if probe.extreme and probe.settings not in settings:  # One of them takes `any` or `all` to its end.
                return math.inf
            signatures = {(name, probe.signatures[name]) for name in names if name in probe.signatures}
            return len(probe.escapes - self._escapes) + len(signatures - self._signatures)

        probe = max((p for p in self._prober.probes if p not in self._followed), key=novelty, default=None)
        if probe is None or not novelty(probe):
            return False
        self._follow(probe)
        return True

    def _follow(self, probe: Probe) -> None:
        self._tracers.append(tracer := Tracer(self._sources))
        self._prober.follow(probe, tracer)
        drawn = list(probe.signatures)
        for position, name in enumerate(drawn):
            self._unbounded[name].update(drawn[:position] if name not in tracer.bounds else ())
        self._followed.add(probe)
        self._draws |= probe.draws
        self._escapes |= probe.escapes
        self._signatures.update(probe.signatures.items())

    def tested(self) -> list[Knob]:
        """The knobs that may decide which code runs."""
        return self._knobs(union(tracer.tested for tracer in self._tracers))

    def unreached(self) -> dict[tuple[Knob, ...], str | None]:
        """The tests behind which a variable may lie that no probe drew: their knobs, and its name if that is known."""
        taken, known = set[object]().union(*(tracer.taken for tracer in self._tracers)), self._prober.flows_in
        found: dict[tuple[Knob, ...], str | None] = {}
        for arm, condition, name, direct in {site: None for tracer in self._tracers for site in tracer.skipped}:
            # A handler may have put a prefix before the name.
            is_new = name not in known and not any(name and other.endswith(name) for other in known)
            if is_new and ((direct and name) or arm not in taken):
                found[tuple(self._knobs(escaped(condition)))] = name
        return found

    def _knobs(self, taint: int) -> list[Knob]:
        sources = list(self._sources.read(taint))
        names = {name for source, kinds in sources if kinds & MAYBE for name in _names(source)}
        seen = {knob for source, _ in sources if isinstance(source, Escape) for knob in source.knobs}
        return [knob for knob, behind in self._prober.knobs.items() if knob in seen or not names.isdisjoint(behind)]

    def reach(self) -> defaultdict[str, Reach]:
        found = defaultdict[str, Reach](Reach)
        seen = defaultdict[str, list[tuple[set[str], int]]](list)
        for tracer in self._tracers:
            for name, bound in tracer.bounds.items():
                seen[name].append((self._add(found[name], bound.taint), bound.judged))
        for name, reach in found.items():
            for unseen, judged in ((reach.possible - names, judged) for names, judged in seen[name]):
                reach.possible -= {other for other in unseen if judged & self._sources.taint(other, DRAWN)}
            reach.possible.discard(name)
        for name, earlier in self._unbounded.items():
            found[name].possible |= earlier
        return found

    def _add(self, reach: Reach, taint: int) -> set[str]:
        """Note a run's taint, and return the variables that it lets through."""
        through = set[str]()
        for source, kinds in self._sources.read(taint):
            through.update(_names(source) if kinds != DRAWN else ())
            reach.possible.update(_names(source) if kinds & MAYBE else ())
            if isinstance(source, Escape):
                reach.plain.update(dict.fromkeys(source.knobs if kinds & PLAIN else ()))
                reach.gated.update(dict.fromkeys(source.knobs if kinds & GATED else ()))
            elif kinds & DRAWN:
                reach.drawn.add(source)
        return through


def _names(source: Escape | str) -> tuple[str, ...]:
    return source.names if isinstance(source, Escape) else (source,)
