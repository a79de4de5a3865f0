"""Compare probes, to see which knobs change each variable."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from causalppl.program.extraction.coverage import Explorer
from causalppl.program.extraction.probes import Knob, Probe
from causalppl.program.extraction.tracing import Escape
from causalppl.program.stray import stray_randomness


class Witnesses:
    def __init__(self, explorer: Explorer) -> None:
        self.prober, self.explorer = explorer.prober, explorer
        #: Whether some value changed a variable by a route that the tape does not see.
        self.opaque = False
        #: For each variable, the knobs that were seen to change it, and with them those that might.
        self.witnessed: defaultdict[str, dict[Knob, None]] = defaultdict(dict)
        self.suspects: defaultdict[str, dict[Knob, None]] = defaultdict(dict)

    def groups(self, name: str, knobs: Sequence[Knob]) -> dict[tuple[int | None, ...], list[Probe]]:
        """The probes that show this variable, by their settings of the knobs."""
        defaults = [self.prober.setting(Probe({}), knob) for knob in knobs]
        groups = defaultdict(list)
        for probe in self.prober.probes:
            if probe.complete or name in probe.signatures:
                groups[tuple(map(probe.settings.get, knobs, defaults))].append(probe)
        return groups

    def conflict(self, name: str, knobs: Sequence[Knob]) -> tuple[Probe, Probe] | None:
        """Two probes that agree on the knobs but not on the variable."""
        for first, *others in self.groups(name, knobs).values():
            signature = first.signature(name)
            for other in others:
                if other.signature(name) != signature:
                    return first, other
        return None

    def reconcile(self) -> None:
        """Add suspects until they explain every difference between probes."""
        prober, count = self.prober, 0
        while count != len(prober.probes):
            count = len(prober.probes)
            for name in list(prober.flows_in):
                while pair := self.conflict(name, list(self.suspects[name])):
                    knobs = dict.fromkeys([*prober.knobs, *pair[0].settings, *pair[1].settings])
                    differing = [k for k in knobs if prober.setting(pair[0], k) != prober.setting(pair[1], k)]
                    read = [knob for knob in differing if knob in prober.knobs]
                    if not differing:
                        raise stray_randomness(f"The distribution of {name!r}")
                    self._bisect(*pair, read or differing, list(prober.flows_in))

    def _bisect(self, first: Probe, second: Probe, knobs: list[Knob], names: list[str]) -> None:
        """Find which of the knobs that two probes differ in accounts for each unexplained difference."""
        prober, changed = self.prober, set(knobs)
        names = [n for n in names if first.signature(n) != second.signature(n)]
        names = [n for n in names if None not in (first.signature(n), second.signature(n))]
        names = [n for n in names if changed.isdisjoint(self.suspects[n])]
        if names and len(knobs) > 1:
            front, back = knobs[: len(knobs) // 2], knobs[len(knobs) // 2 :]
            for early, late in ((front, back), (back, front)):
                kept = {knob: value for knob, value in first.settings.items() if knob not in early}
                middle = prober.run(kept | self.explorer.settings_of(second, early), until=names)
                self._bisect(first, middle, early, names)
                self._bisect(middle, second, late, names)
                if not (names := [name for name in names if middle.signature(name) is None]):
                    return
        for name in names:  # With several knobs left, the story broke in between, so all that it read count.
            for knob in knobs if len(knobs) == 1 else self._read_before(name, knobs, (first, second)):
                if isinstance(knob, str) and knob not in prober.knobs:
                    prober.knobs[knob], self.opaque = (knob,), True
                self.witnessed[name][knob] = self.suspects[name][knob] = None

    @staticmethod
    def _read_before(name: str, knobs: list[Knob], probes: Iterable[Probe]) -> list[Knob]:
        read = set[Knob]()
        for probe in probes:
            for what in probe.events:
                if what == name:
                    break
                read.update(what.knobs if isinstance(what, Escape) else ())
        return [knob for knob in knobs if knob in read] or knobs

    def unwitnessed(self, name: str) -> list[Knob]:
        """The suspects that no two probes have shown to matter."""
        knobs = list(self.suspects[name])
        for knob in knobs:
            if knob not in self.witnessed[name] and self.conflict(name, [k for k in knobs if k != knob]):
                self.witnessed[name][knob] = None
        return [knob for knob in knobs if knob not in self.witnessed[name]]
