"""Choose probes: typical and extreme ones, every arm of every branch, and those that others ask for."""

from __future__ import annotations

import random
from collections.abc import Iterable
from itertools import product
from math import prod

from causalppl.errors import CausalError
from causalppl.program.extraction.probes import Knob, Probe, Prober, Read, Settings
from causalppl.program.extraction.values import TYPICAL

_MOST_PROBES = 20_000
_MOST_DEPTH = 200  # branches that show only once the one before them is forced


class Explorer:
    def __init__(self, prober: Prober) -> None:
        self.prober = prober
        self._random = random.Random(0)

    def settings_of(self, probe: Probe, knobs: Iterable[Knob]) -> Settings:
        return {knob: value for knob in knobs if (value := self.prober.setting(probe, knob)) is not None}

    def combinations(self, knobs: list[Knob], most: int) -> list[Settings] | None:
        """Every way to set the knobs, if there are no more than `most`."""
        if not all(map(self.prober.finite, knobs)) or prod(map(self.prober.size, knobs)) > most:
            return None
        return [dict(zip(knobs, row, strict=True)) for row in product(*map(range, map(self.prober.size, knobs)))]

    def run_random(self, fixed: Settings) -> Probe:
        prober, settings = self.prober, {}
        wild = min(0.5, 2 / len(prober.knobs))  # More wild values than this would break most runs.
        for knob in [knob for knob in prober.knobs if knob not in fixed]:
            size = prober.size(knob) if prober.finite(knob) or self._random.random() < wild else TYPICAL
            if (knob, setting := self._random.randrange(size)) not in prober.risky:
                settings[knob] = setting
        return prober.run(settings | fixed)

    def serve(self, requests: list[Settings], most: int = _MOST_PROBES) -> None:
        """Run random probes until each request is part of one. Requests that agree share a probe."""
        self._random.shuffle(requests)
        for _ in range(most):
            if not requests:
                return
            fixed: Settings = {}
            waiting = []
            for request in requests:
                if all(fixed.get(knob, setting) == setting for knob, setting in request.items()):
                    fixed.update(request)
                else:
                    waiting.append(request)
            self.run_random(fixed)
            requests = waiting

    def learn_computed_values(self) -> None:
        if any(values.computed for values in self.prober.values.values()):
            for turn in range(16):
                self.prober.note_computed_values(self._any_values(turn))

    def open_up(self) -> None:
        """The first probes: enough to meet most branches."""
        for high in (True, False, True, False):  # The first of each may break, and the second avoids the cause.
            self.prober.run({}, extreme=high)
        for _ in range(8):
            self.run_random({})

    def cover(self) -> None:
        """Give every setting to each knob that has few, at each place where the story reads it."""
        prober = self.prober
        for _ in range(_MOST_DEPTH):
            reads = list(prober.reads.values())
            if not any(map(self._untried, reads)):
                return
            self.serve(
                [
                    self.settings_of(read.probe, read.context) | {read.knob: setting}
                    for read in reads
                    for setting in self._untried(read)
                ]
            )
            for read in reads:  # What is still missing needs more of its context: all of it.
                for setting in self._untried(read):
                    prober.run(read.probe.settings | {read.knob: setting})
                    read.tried.add(setting)
            if len(prober.probes) > _MOST_PROBES:
                break
        raise CausalError(
            "The story has no fixed set of variables and branches: each one that is tried leads to more. "
            "Cap its loops, or choose between values with torch.where in place of if."
        )

    def sweep(self, knobs: Iterable[Knob], most: int) -> None:
        """Give one variable at a time the far-out and suspicious values that random probes seldom pick."""
        prober = self.prober
        wide = [knob for knob in knobs if not prober.finite(knob)]
        changes = [(knob, setting) for knob in wide for setting in range(TYPICAL, prober.size(knob))]
        self._random.shuffle(changes)
        for knob, setting in sorted(changes, key=lambda change: change[1] > TYPICAL + 1)[:most]:
            prober.run(prober.base.settings | {knob: setting})

    def _untried(self, read: Read) -> list[int]:
        size = self.prober.size(read.knob) if self.prober.finite(read.knob) else 0
        return [setting for setting in range(size) if setting not in read.tried]

    def _any_values(self, turn: int) -> Settings:
        drawn = {name: values for name, values in self.prober.values.items() if not values.computed}
        if turn in (4, 5):
            return {name: values.extreme(turn == 4) for name, values in drawn.items()}
        return {
            name: self._random.randrange(len(values) if turn > 5 or values.states is not None else TYPICAL)
            for name, values in drawn.items()
        }
