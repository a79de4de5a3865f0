"""A query made concrete: the nodes that it needs, its evidence, and how to simulate both."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from causalppl.errors import CausalError, listing
from causalppl.inference.evidence import equals, evidence_for
from causalppl.inference.pinning import Pins
from causalppl.inference.situation import Situation, statement
from causalppl.program.batch import Batch, Noise, NoiseKey
from causalppl.program.cases import Cases
from causalppl.program.engine import LOOP_UNITS, Engine, NeedsLoop
from causalppl.program.functions import Function
from causalppl.program.network import Network, Node, World, ancestors, rule_for
from causalppl.program.noise import agree, check_coupled
from causalppl.program.schedule import Schedule, capacity
from causalppl.program.structure import Family, Structure

#: A sum of nodes with these signs. Its expectation is one answer.
Quantity = Sequence[tuple[int, Node]]
_CHECKED_UNITS = 200
_FULL_SPEED = 30_000  # In smaller batches, calling an operation costs more than its work.
_TRUE = torch.ones(1, dtype=torch.bool)


class Plan:
    """`rows` are the table rows that it covers; `ask` builds the quantities, and with them any further worlds.

    Without `clamp`, seen variables are drawn like the others and then compared with the evidence. The plans
    of one query share the `recorded` runs of the story. If the quantities are `apart`, each stands for a query of its
    own, and they need not describe the same units.
    """

    def __init__(
        self,
        situation: Situation,
        structure: Structure,
        rows: np.ndarray,
        ask: Callable[[Plan], Sequence[Quantity]],
        clamp: bool = True,
        recorded: Cases | None = None,
        apart: bool = False,
    ) -> None:
        self.situation, self.structure, self.rows, self.clamp = situation, structure, rows, clamp
        self._apart = apart
        self.network = Network(situation.story, structure)
        self.engine = Engine(self.network, recorded=recorded)
        #: The values seen at each node: one row for all units, or one for each of `rows`.
        self.evidence: dict[Node, Tensor] = {}
        #: The noise that is drawn wider than its prior, because its tails have proved to matter.
        self.widened: set[str] = set()
        self.worlds: list[World] = []
        for layer in situation.layers:
            self.worlds.append(self.changed(layer.changes))
            self._hold(layer.held)
            for name, value in layer.evidence:
                self._see(name, value)
        self.quantities = ask(self)
        self._check_broken_branches(recorded)

    @property
    def world(self) -> World:
        return self.worlds[-1]

    def changed(self, changes: Mapping[str, Any]) -> World:
        """The last world with further changes. A node as a value lends its own."""
        story = self.situation.story
        rules = {n: v if isinstance(v, Node) else rule_for(story, self.structure, n, v) for n, v in changes.items()}
        return self.network.world({**(self.world.rules if self.worlds else {}), **rules})

    def _hold(self, held: Mapping[tuple[str, str], Any]) -> None:
        """Each effect takes its value from a side world, where its held causes are set and the others are as here."""
        for effect in sorted({effect for _, effect in held}, key=self.world.rank.__getitem__):
            parents = self.structure.variables[effect].parents
            inputs = {p: held[p, effect] if (p, effect) in held else self.network.node(self.world, p) for p in parents}
            self.worlds[-1] = self.changed({effect: self.network.node(self.changed(inputs), effect)})

    def _see(self, name: str, value: Any) -> None:
        seen = evidence_for(self.situation.story, self.structure, name, value, self.rows)
        if seen is None:
            return
        if isinstance(seen, Function):
            self.evidence[self.network.function(self.world, seen, name)] = _TRUE
            return
        node = self.network.node(self.world, name)
        if node in self.evidence:
            if not agree(self.evidence[node], seen).all():
                raise self.impossible(f"{name!r} is seen with two different values")
            self.evidence[node] = max(self.evidence[node], seen, key=len)
        elif self.clamp and self.network.is_first(node):
            self.evidence[node] = seen
        elif len(seen) == 1 and self.structure.variables[name].always_discrete:
            self.evidence[self.network.function(self.world, equals(name, seen[0]), name)] = _TRUE
        elif self.clamp:
            raise CausalError(
                f"Evidence on {name!r} in a counterfactual world would fix noise that an earlier world has used. "
                "Give a predicate, such as a range, in place of the value."
            )
        else:
            raise CausalError(
                f"Rejection sampling cannot wait for {name!r} to hit a continuous value, or a table's. "
                'Give a predicate, or use method="weighting".'
            )

    def _check_broken_branches(self, recorded: Cases | None) -> None:
        """A branch that raises shows no edge. So let the story raise at tests that no node seems to depend on."""
        tests = [
            (world, group)
            for world in self.network.worlds
            for group, drawn in self.structure.fragile.items()
            if not world.nodes.keys() >= set(group)
            and any(n.natural and n.name not in drawn for n in world.nodes.values())
        ]
        if not tests:
            return
        nodes = ancestors([self.network.node(world, name) for world, group in tests for name in group])
        engine = Engine(self.network, recorded=recorded)
        for rows in self.distinct_rows.split(2 * LOOP_UNITS):
            try:
                batch = self.start(rows, 2 * LOOP_UNITS // len(rows), "branches")
                engine.fill(batch, nodes, patient=False)
            except NeedsLoop:
                batch = self.start(rows, max(1, _CHECKED_UNITS // len(rows)), "branches")
                engine.fill(batch, nodes)
            for world, group in tests:
                engine.check_group(batch, world, group)

    @cached_property
    def targets(self) -> list[Node]:
        return list(dict.fromkeys(node for quantity in self.quantities for _, node in quantity))

    @cached_property
    def nodes(self) -> list[Node]:
        return ancestors([*self.evidence, *self.targets])

    @cached_property
    def pins(self) -> Pins:
        return Pins(self.engine, self.evidence, self._shared, self._pilot)

    def _pilot(self, size: int) -> Batch:
        return self.start(self.all_rows[:size], max(1, size // len(self.rows)), "pilot")

    @cached_property
    def all_rows(self) -> Tensor:
        return torch.arange(len(self.rows))

    @cached_property
    def distinct_rows(self) -> Tensor:
        """The first of each set of rows that have the same evidence."""
        size = len(self.rows)
        first, labels = np.zeros(1, dtype=np.int64), np.zeros(size, dtype=np.int64)
        for column in (c for seen in self.evidence.values() if len(seen) > 1 for c in seen.reshape(size, -1).T):
            if len(first) < size:
                codes = np.unique(column.cpu().numpy(), return_inverse=True)[1]
                _, first, labels = np.unique(labels * size + codes, return_index=True, return_inverse=True)
        return torch.from_numpy(np.sort(first))

    @cached_property
    def _schedule(self) -> Schedule:
        return Schedule(self.nodes, {*self.evidence, *self.targets}, self.structure.rank)

    def _lean_schedule(self) -> Schedule | None:
        """Pinning goes back to earlier values, so it needs them all."""
        return self._schedule if self.engine.can_forget and not self.pins.pivots else None

    def chunk(self, lean: bool = False) -> int:
        """How many units to simulate at once."""
        return self.engine.chunk(self.nodes, self._lean_schedule() if lean else None)

    def worlds_that_fit(self, target: Node) -> int:
        """In how many worlds at once a target like this can be computed before its batches grow too small."""
        nodes = ancestors(kept := {*self.evidence, target})
        schedule = Schedule(nodes, kept, self.structure.rank) if self.engine.can_forget else None
        return max(1, capacity(nodes, schedule) // _FULL_SPEED)

    @cached_property
    def _shared(self) -> set[str]:
        if not self._apart:
            return self.shared_among(self.nodes)
        each = (ancestors([*self.evidence, *(node for _, node in quantity)]) for quantity in self.quantities)
        return set().union(*map(self.shared_among, each))

    @staticmethod
    def shared_among(nodes: Iterable[Node]) -> set[str]:
        return {noise for noise, count in Counter(node.noise for node in nodes).items() if count > 1}

    def start(
        self, rows: Tensor, particles: int, seed: object, draws: Mapping[NoiseKey, Tensor] | None = None
    ) -> Batch:
        """A batch with `particles` units for each of these rows, one row after the other.

        With `draws`, even none, every value is a function of the noise, which starts with those.
        """
        size = len(rows) * particles
        observed = {}
        for node, seen in self.evidence.items():
            seen = seen if len(seen) in (1, len(rows)) else seen.index_select(0, rows.to(seen.device))
            observed[node] = seen[:, None].expand(len(rows), particles, *seen.shape[1:]).flatten(0, 1)
        return Batch(Noise(size, (seed, int(self.rows[0])), draws), observed, self._shared, explicit=draws is not None)

    def simulate(
        self, batch: Batch, nodes: Sequence[Node] | None = None, patient: bool = True, lean: bool = False
    ) -> Tensor | None:
        """Fill the batch, and return each unit's log weight if there is evidence.

        If `lean`, only the targets' values may be left, and `NeedsLoop` can be raised even if `patient`.
        """
        self.pins.solve(batch, patient)
        if lean and (schedule := self._lean_schedule()):
            self.engine.fill(batch, schedule.nodes, patient, schedule.spent)
        else:
            self.engine.fill(batch, self.nodes if nodes is None else nodes, patient)
        if nodes is None:
            self.engine.check(batch, self.nodes)
        if batch.log_weight is not None and not (batch.log_weight < torch.inf).all():
            raise CausalError(
                f"The evidence ({self.seen()}) has an infinite or undefined density for some units. "
                "Move it off the edge of its distribution's support."
            )
        return batch.log_weight

    def families(self, node: Node) -> Iterable[Family]:
        """What the node draws from. For a function that is known only once it has run."""
        return node.variable.families if node.natural and node.variable else self.engine.families.get(node, ())

    def is_determined(self, nodes: Iterable[Node] | None = None) -> bool:
        """Whether the evidence leaves no noise free that the nodes, by default the targets, depend on."""
        return self._determined().issuperset(self.targets if nodes is None else nodes)

    def has_equal_weights(self) -> bool:
        """Whether the evidence fixes all that it depends on, so that every unit of a row explains it equally well."""
        return self.is_determined(source for node in self.evidence for source in node.inputs.values())

    def _determined(self) -> set[Node]:
        fixed: set[str] = set()
        known: set[Node] = set(self.evidence)
        for _ in range(2):  # Noise that the first pass fixes can determine nodes that it has already passed.
            for node in self.nodes:
                if node in self.pins.pivots and self.pins.fixes(node, known):
                    fixed.add(node.noise)
                if not known.issuperset(node.inputs.values()):
                    continue
                families, variable = self.families(node), node.variable
                continuous = not any(family.discrete for family in families)
                if node in self.evidence and continuous and variable and not (variable.computed and families):
                    fixed.add(node.noise)
                if not families or node.noise in fixed:
                    known.add(node)
        return known

    def assumptions(self, jointly: bool = False) -> tuple[str, ...]:
        """The couplings that the answer depends on. One that is needed and does not exist is refused.

        A coupling matters where one term, together with the evidence, involves a variable in two worlds.
        """
        coupled: dict[str, tuple[str, set[Family]]] = {}
        for terms in ([self.targets] if jointly else [[node] for node in self.targets]) if self._shared else []:
            copies = defaultdict(list)
            for node in ancestors([*self.evidence, *terms]):
                copies[node.noise].append(node)
            for noise, nodes in copies.items():
                if len(nodes) > 1:
                    coupled[noise] = (nodes[0].name, {family for node in nodes for family in self.families(node)})
        holders: defaultdict[str | None, dict[str, None]] = defaultdict(dict)
        for name, families in coupled.values():
            check_coupled(name, sorted(families, key=str))
            for family in sorted(families, key=str):
                holders[family.coupling][name] = None
        return tuple(f"{'each of ' * (len(names) > 1)}{listing(names, 6)} {what}" for what, names in holders.items())

    def seen(self) -> str:
        pairs = [statement(name, value) for layer in self.situation.layers for name, value in layer.evidence]
        return ", ".join(pairs[:12]) + ", ..." * (len(pairs) > 12)

    def where(self, row: int) -> str:
        """The evidence of one of this plan's rows, in words."""
        return self.seen() if self.situation.rows is None else f"row {self.rows[row]} of the table"

    def impossible(self, why: str = "", row: int = 0) -> CausalError:
        return CausalError(
            f"The evidence ({self.where(row)}) has probability zero in {self.situation.story.name}"
            f"{': ' * bool(why)}{why}. Check the values, or let the story allow them."
        )


def not_drawn(node: Node) -> CausalError:
    names = [node.name] if node.variable else [n for n, i in node.inputs.items() if i.variable and i.variable.exists_by]
    return CausalError(
        f"The story does not draw {listing(names)} for every unit, so this has no value for some. Condition on the "
        "branch that draws it, or ask about a function that reads it only there."
    )
