"""Compute nodes for a batch of units: variable by variable where that is possible, and otherwise by the loop."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from causalppl.program import loop, runtime
from causalppl.program.batch import Batch, Column
from causalppl.program.carry import Carry, Store
from causalppl.program.cases import CannotBatch, Case, Cases, Context, Units, unit_at
from causalppl.program.functions import RESULT
from causalppl.program.mechanism import all_valid, finish, inputs_of, log_likelihood, noise_key, usable_noise, validity
from causalppl.program.network import Network, Node, World
from causalppl.program.noise import coupling_of, example, family_of
from causalppl.program.noise.uncoupled import Native
from causalppl.program.schedule import Schedule, capacity
from causalppl.program.structure import Family
from causalppl.program.tape.nodes import FINE

_CHUNK_UNITS = 2**17
LOOP_UNITS = 10_000
_CHECKED = 1000
_CERTAIN = torch.zeros((), dtype=torch.float64)


class NeedsLoop(Exception):
    """The batch is too large or too lean for the loop, which the engine has only now found that it needs."""


class Engine:
    """Lives for one query, so that it always reads the story's present parameters."""

    def __init__(self, network: Network, batched: bool = True, recorded: Cases | None = None) -> None:
        self.network = network
        self._batched = batched and not network.structure.opaque
        self._story = recorded or Cases(network.story.program)
        self._story.variables = network.structure.variables
        self._functions: dict[Node, Cases] = {}
        self._may_loop = True
        self._looped: set[str | Node] = set()
        #: The families that function nodes were seen to draw from.
        self.families: dict[Node, set[Family]] = {}

    @property
    def loops(self) -> bool:
        return bool(self._looped) or not self._batched

    @property
    def can_forget(self) -> bool:
        """Whether a node needs only its inputs. A new run of the story, to record or to loop, needs every value."""
        return not self.loops and not self.network.structure.fragile and self._story.never_branches

    @contextmanager
    def without_new_loop(self) -> Iterator[None]:
        """Within this, what cannot be batched raises, unless the query needs the loop anyway."""
        self._may_loop = self.loops
        try:
            yield
        finally:
            self._may_loop = True

    def chunk(self, nodes: Sequence[Node], schedule: Schedule | None = None) -> int:
        """How many units to compute at once."""
        return min(LOOP_UNITS if self.loops else _CHUNK_UNITS, capacity(nodes, schedule))

    def fill(
        self, batch: Batch, nodes: Sequence[Node], patient: bool = True, spent: Mapping[Node, list[Node]] | None = None
    ) -> None:
        """Compute the nodes, which come inputs first. Unless `patient`, do not start a long loop unannounced.

        With a schedule's `spent`, values and noise are freed after their last use.
        """
        last_user = {node.noise: node for node in nodes}
        store = Store()
        with runtime.isolated(), torch.no_grad():
            for position, node in enumerate(nodes):
                if node in batch.columns:
                    continue
                try:
                    self._fill(batch, node, Carry(store, node.inputs))
                except CannotBatch as failure:
                    if not self._may_loop:
                        raise
                    # Let the story raise for a unit at fault. The loop may draw other and fewer units, and miss it.
                    for unit in failure.args if batch.noise.is_plain else ():
                        loop.fill(self.network, batch.of_unit(unit), [node], self.families)
                    self._looped.add(node.name if node.natural else node)
                    if (not patient and batch.size > LOOP_UNITS) or (spent and node.natural):
                        raise NeedsLoop from None
                    rest = [n for n in nodes[position:] if n.variable and n not in batch.columns]
                    loop.fill(self.network, batch, rest if node.natural else [node], self.families)
                if last_user[node.noise] is node and (spent or not (batch.explicit or node.noise in batch.shared)):
                    batch.release(node.noise)
                for source in spent[node] if spent else ():
                    del batch.columns[source]

    def check(self, batch: Batch, nodes: Sequence[Node]) -> None:
        """Let the story raise where it would for these units, also at a test that no variable depends on."""
        worlds = dict.fromkeys(node.world for node in nodes if node.world) if self.network.structure.fragile else ()
        for world in worlds if self._looped.isdisjoint(self.network.structure.variables) else ():
            for group in self.network.structure.fragile:
                self.check_group(batch, world, group)

    def check_group(self, batch: Batch, world: World, group: tuple[str, ...]) -> None:
        """As `check`, for the tests of these variables, if the batch has them all."""
        known = {name: column.value for name, node in world.nodes.items() if (column := batch.column(node))}
        if known.keys() >= set(group):
            with runtime.isolated():
                try:
                    list(self._story.split(f"the end, by {group}", {n: known[n] for n in group}, known.get, 256))
                except CannotBatch as failure:
                    loop.rerun(self.network, batch, world, [*failure.args, *range(min(batch.size, _CHECKED))])

    def split(self, node: Node, inputs: dict[str, Tensor], context: Context, most: int) -> Iterator[tuple[Case, Units]]:
        """The ways in which the node is computed from these inputs, each with its units."""
        variables = [source.variable for source in (node, *node.inputs.values())]
        if (
            not self._batched
            or (node.name if node.natural else node) in self._looped
            or any(v and v.ragged for v in variables)
        ):
            raise CannotBatch
        if node.program is None:
            return self._story.split(node.name, inputs, context, most)
        if node not in self._functions:
            self._functions[node] = Cases(node.program)
        return self._functions[node].split(RESULT, inputs, context, most)

    def _fill(self, batch: Batch, node: Node, carry: Carry) -> None:
        if node.value is not None:
            batch.columns[node] = Column(node.value.expand(batch.size, *node.value.shape))
            return
        columns = {name: batch.column(source) for name, source in node.inputs.items()}
        inputs = inputs_of(node, {name: column for name, column in columns.items() if column})

        def context(name: str) -> Tensor | None:
            column = batch.column(node.world.nodes[name]) if node.world and name in node.world.nodes else None
            return column.value if column else None

        parts: list[tuple[Units, Tensor]] = []
        weights: list[tuple[Units, Tensor]] = []
        for case, units in self.split(node, inputs, context, 64 + batch.size // 16):
            if case.step is None:
                continue
            if not node.natural and (family := family_of(case.step.site.distribution)):
                self.families.setdefault(node, set()).add(family)
            if node in batch.observed:
                weights.append((units, _observe(batch, node, case, inputs, units, carry)))
            else:
                parts.append((units, _draw(batch, node, case, inputs, units, carry, len(parts))))
        if node in batch.observed:
            batch.columns[node] = Column(batch.observed[node])
            batch.weigh(term := _assemble(weights, batch.size, _CERTAIN - math.inf).value)
            if batch.terms is not None:
                batch.terms[node] = term.cpu()
        else:
            filler = node.variable.example if node.variable else parts[0][1][0] if parts else _CERTAIN
            batch.columns[node] = _assemble(parts, batch.size, filler)
        finish(batch, node)


def _draw(
    batch: Batch, node: Node, case: Case, inputs: dict[str, Tensor], units: Units, carry: Carry, number: int
) -> Tensor:
    assert case.step is not None
    d = case.step.site.distribution
    coupling, explicit = coupling_of(d), batch.explicit or node.noise in batch.shared
    if batch.compact and node.noise not in batch.shared and coupling.kind == "gumbel" and coupling.shape(d)[-1] > 8:
        explicit = False  # Its quick draw is a function of the noise too.
    noise = batch.noise_for(noise_key(node.noise, coupling, d, explicit), example(d).device)[units]

    def apply(draw: Callable[[Any, Tensor], Tensor], random: bool = False) -> Tensor:
        value, valid = case.apply(
            lambda d, z: (draw(d, z), validity(d)), inputs, units, noise, random=random, carry=carry
        )
        _check(valid, units)
        return value

    if explicit or not (coupling.has_quick_draw or isinstance(coupling, Native)):
        return apply(coupling.value)
    if isinstance(coupling, Native):
        with runtime.seeded(batch.noise.stream((node.noise, number)), noise.device):
            if case.is_constant and all_valid(validity(d)):
                return d.sample((len(noise),))
            return apply(lambda d, _: d.sample(), random=True)
    rng = batch.noise.generator((node.noise, number))
    return apply(lambda d, z: coupling.draw(d, z, rng))


def _check(validities: Tensor, units: Units) -> None:
    if not all_valid(validities):  # The loop meets the same fault inside the user's code, and reports it from there.
        raise CannotBatch(unit_at(units, int(validities.isnan().nonzero()[0, 0])))


def _observe(batch: Batch, node: Node, case: Case, inputs: dict[str, Tensor], units: Units, carry: Carry) -> Tensor:
    """The log likelihood of what was seen. If another world shares the node's noise, that is settled too."""
    assert case.step is not None
    d = case.step.site.distribution
    coupling, seen, key = coupling_of(d), batch.observed[node][units], noise_key(node.noise, coupling_of(d), d)
    settles, weighs = node.noise in batch.shared and coupling.name, batch.weighs or not coupling.everywhere
    fresh = batch.fresh(key, coupling, example(d).device)[units] if settles else seen

    def observe(d: Any, x: Tensor, z: Tensor | None = None) -> tuple[Tensor, ...]:
        weight = [log_likelihood(coupling, d, x)] if weighs else []
        return validity(d), *weight, *([coupling.noise(d, x, x if z is None else z)] if settles else [])

    extra = seen, *[fresh] * bool(settles and not coupling.one_to_one)
    valid, *results = case.apply(observe, inputs, units, *extra, carry=carry)
    _check(valid, units)
    if weighs and coupling.finite and seen.dim() == 1 and results[0].exp().mean() < FINE and case.rounds_chances:
        with suppress(CannotBatch):  # So small a chance may be what rounding has left of one less another.
            valid, *refined = case.apply(observe, inputs, units, *extra, replay=case.precisely())
            results = refined if all_valid(valid) else results
    weight = results[0] if weighs else _CERTAIN.expand(len(seen))
    if settles:
        batch.settle(key, units, usable_noise(node, results[-1], fresh, weight))
    return weight


def _assemble(parts: list[tuple[Units, Tensor]], size: int, filler: Tensor) -> Column:
    if len(parts) == 1 and isinstance(parts[0][0], slice):
        return Column(parts[0][1])
    if any(part.shape[1:] != filler.shape for _, part in parts):
        raise CannotBatch
    complete = sum(len(part) for _, part in parts) == size
    dtype = reduce(
        torch.promote_types, (part.dtype for _, part in parts), parts[0][1].dtype if complete else filler.dtype
    )
    device = parts[0][1].device if parts else filler.device
    value = filler.to(device, dtype).expand(size, *filler.shape).clone()
    exists = None if complete else torch.zeros(size, dtype=torch.bool, device=device)
    for units, part in parts:
        value[units] = part.to(dtype)
        if exists is not None:
            exists[units] = True
    return Column(value, exists)
