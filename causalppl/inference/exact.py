"""Exact answers for discrete stories, on all three rungs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import prod

import numpy as np
import torch

from causalppl.errors import CausalError
from causalppl.inference import couplings, elimination, tables
from causalppl.inference.elimination import ROW, Factor
from causalppl.inference.plan import Plan, not_drawn
from causalppl.inference.tables import MOST_CELLS, NotExact, Table
from causalppl.program import values
from causalppl.program.batch import Column
from causalppl.program.network import Node, ancestors
from causalppl.program.noise import agree


class Exact:
    """The tables of a plan's nodes. Raises `NotExact` where there are none, or they would be too large."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._tables: dict[Node, Table] = {}
        self._likelihoods: dict[Node, np.ndarray] = {}
        #: For each node, the positions of the states that it can be in, and those states.
        self._kept: dict[Node, np.ndarray] = {}
        self._states: dict[Node, np.ndarray] = {}
        #: For each node that is seen in different states, the one of each row.
        self._by_row: dict[Node, np.ndarray] = {}
        finite = {node: self._is_finite(node) for node in plan.nodes}
        for node in plan.nodes:
            inputs = [self._states[source] for source in node.inputs.values()]
            if finite[node]:
                self._add(node, tables.tabulate(plan.engine, node, inputs))
            else:
                self._states[node] = plan.evidence[node].cpu().double().numpy()
                self._likelihoods[node] = tables.likelihood(plan.engine, node, inputs, plan.evidence[node][0])
        if plan.structure.fragile:  # Tables do not show where the story raises.
            for rows in plan.distinct_rows.split(10_000):
                plan.simulate(plan.start(rows, max(1, 10_000 // len(plan.distinct_rows)), "check"))

    def distribution(self, node: Node) -> tuple[np.ndarray, np.ndarray]:
        """The node's states, and their probabilities in each row."""
        states, rows = self._states[node], len(self.plan.rows)
        keep = [node.serial] if node not in self._by_row and len(states) > 1 else []
        chunks = []
        for some, _, _, result in self._solve([node], keep):
            log = np.broadcast_to(elimination.aligned(result, [ROW, node.serial]), (len(some), len(states)))
            p = np.exp(log - log.max(1, keepdims=True))
            chunks.append(
                np.arange(len(states)) == self._by_row[node][some, None]
                if node in self._by_row
                else p / p.sum(1, keepdims=True)
            )
        p = np.broadcast_to(np.concatenate(chunks), (rows, len(states)))
        lacking = tables.absent(states)
        if p[:, lacking].any():
            raise not_drawn(node)
        possible = p.any(0)
        return states[possible], p[:, possible]

    def sample(self, nodes: Sequence[Node], n: int, seed: Sequence[int]) -> list[Column]:
        """Independent draws from the posterior, row after row."""
        rng, parts = np.random.default_rng(seed), defaultdict(list)
        for some, variables, steps, _ in self._solve(nodes, [], collect=True):
            rows = np.repeat(np.arange(len(some) if self._by_row else len(self.plan.rows)), n)
            drawn = elimination.draw(variables, steps, rows, rng)
            for node in nodes:
                seen = self._by_row[node][some][rows] if node in self._by_row else np.zeros(len(rows), dtype=int)
                parts[node].append(drawn.get(node.serial, seen))
        columns = []
        for node in nodes:
            index, states = torch.from_numpy(np.concatenate(parts[node])), self._states[node]
            value, lacking = (tables.as_values(node, states)[index], torch.from_numpy(tables.absent(states))[index])
            columns.append(Column(value, ~lacking.to(value.device) if lacking.any() else None))
        return columns

    def _is_finite(self, node: Node) -> bool:
        """False for a variable that is no table but is seen, and so only weighs its parents' states."""
        variable = node.variable
        if not (node.natural and variable and variable.families):
            return True
        if all(family.finite for family in variable.families) and not variable.example.dim():
            return True
        if len(self.plan.evidence.get(node, ())) == 1:
            return False
        raise NotExact(f"{node.name!r} does not have a short list of states")

    def _add(self, node: Node, table: Table) -> None:
        states, seen = table.states, self.plan.evidence.get(node)
        if node.variable and not node.natural and node.value is None:
            for state in states[~tables.absent(states) & table.p.reshape(-1, len(states)).any(0)]:
                try:
                    values.constant(node.variable, state)
                except CausalError:
                    raise NotExact(f"the policy for {node.name!r} can give a value that it cannot take") from None
        if seen is None:
            [kept] = np.nonzero(table.p.reshape(-1, len(states)).any(0))
        else:
            table, kept = self._observe(node, table, seen.cpu().double().numpy())
        self._tables[node], self._kept[node], self._states[node] = table, kept, table.states[kept]

    def _observe(self, node: Node, table: Table, seen: np.ndarray) -> tuple[Table, np.ndarray]:
        states = table.states
        if len(seen) * states.size > MOST_CELLS:
            raise NotExact(f"{node.name!r} has too many states for this many rows")
        matches = states[None] == seen[:, None]
        if node.variable and node.variable.computed:
            matches = agree(torch.from_numpy(states[None]), torch.from_numpy(seen[:, None])).numpy()
        matches = matches.reshape(len(seen), len(states), -1).all(-1)
        if not matches.any(1).all():
            raise self.plan.impossible(f"the story never gives {node.name!r} that value", int(matches.any(1).argmin()))
        index = matches.argmax(1)
        if matches.sum() > len(seen):  # Rounding has split one value, as in 0.1 + 0.2 and 0.3.
            if any(self.plan.families(node)):
                raise NotExact(f"{node.name!r} has states that differ only by rounding")
            target = np.where(matches.any(0), index[matches.argmax(0)], np.arange(len(states)))
            table = Table(states, table.p @ (target[:, None] == np.arange(len(states))))
        if len(seen) == 1:
            return table, index
        kept, by_row = np.unique(index, return_inverse=True)
        if len(kept) > 1:
            self._by_row[node] = by_row
        return table, kept

    def _solve(
        self, targets: Sequence[Node], keep: list[int], collect: bool = False
    ) -> Iterator[tuple[np.ndarray, list[int], list[Factor], Factor]]:
        """Eliminate all but `keep`, for as many rows at a time as fit in memory."""
        copies = defaultdict(list)
        for node in ancestors([*self.plan.evidence, *targets]):
            copies[node.noise if any(self.plan.families(node)) else node].append(node)
        scopes = [
            list(dict.fromkeys([*(s for n in nodes for s in n.inputs.values()), *nodes])) for nodes in copies.values()
        ]
        sizes = {
            node.serial: 1 if node in self._by_row else len(self._states[node]) for scope in scopes for node in scope
        }
        variables, largest = elimination.order([[node.serial for node in scope] for scope in scopes], sizes, keep)
        if largest > MOST_CELLS:
            raise NotExact(f"it needs a table of more than {MOST_CELLS:,} cells")
        with np.errstate(divide="ignore"):
            logs = [self._log_table(nodes, scope) for nodes, scope in zip(copies.values(), scopes, strict=True)]
        rows = np.arange(len(self.plan.rows) if self._by_row else 1)
        step = max(1, MOST_CELLS // 8 // largest // (len(variables) if collect and variables else 1))
        for some in (rows[start : start + step] for start in range(0, len(rows), step)):
            factors = [self._factor(scope, log, some) for scope, log in zip(scopes, logs, strict=True)]
            steps: list[Factor] = []
            result = elimination.eliminate(factors, variables, steps if collect else None)
            possible = (
                np.isfinite(elimination.aligned(result, [ROW, *keep])).reshape(-1, prod(sizes[v] for v in keep)).any(1)
            )
            if not possible.all():
                raise self.plan.impossible(row=int(some[possible.argmin()]))
            yield some, variables, steps, result

    def _factor(self, scope: list[Node], log: np.ndarray, rows: np.ndarray) -> Factor:
        free = [node.serial for node in scope if node not in self._by_row]
        if len(free) == len(scope):
            return Factor.of(free, log)
        seen = [axis for axis, node in enumerate(scope) if node in self._by_row]
        picked = np.moveaxis(log, seen, range(len(seen)))[tuple(self._by_row[scope[axis]][rows] for axis in seen)]
        return Factor.of([ROW, *free], picked)

    def _log_table(self, nodes: list[Node], scope: list[Node]) -> np.ndarray:
        """The joint log probability of a variable's copies given their inputs, with an axis per node of `scope`."""
        if len(nodes) == 1:
            node = nodes[0]
            if node in self._likelihoods:
                return self._likelihoods[node][..., None]
            p, kept = self._tables[node].p, self._kept[node]
            return np.log(p if len(kept) == p.shape[-1] else p[..., kept])
        if any(node in self._likelihoods for node in nodes):
            raise NotExact(f"{nodes[0].name!r} does not have a short list of states")
        if not set(nodes).isdisjoint(source for node in nodes for source in node.inputs.values()):
            raise NotExact(f"{nodes[0].name!r} depends on its own value in another world")
        states = np.unique(np.concatenate([self._tables[node].states for node in nodes]))
        inputs = scope[: -len(nodes)]
        if prod(len(self._states[node]) for node in inputs) * len(states) ** len(nodes) > MOST_CELLS // 8:
            raise NotExact(f"the copies of {nodes[0].name!r} need too large a table")
        spread, places = [], []
        for node in nodes:
            table, axes = self._tables[node], [inputs.index(source) for source in node.inputs.values()]
            places.append(np.searchsorted(states, table.states))
            p = np.zeros((*table.p.shape[:-1], len(states)))
            p[..., places[-1]] = table.p
            shape = [len(self._states[source]) if axis in axes else 1 for axis, source in enumerate(inputs)]
            spread.append(p.transpose(*np.argsort(axes), -1).reshape(*shape, len(states)))
        gumbel = any(family.noise[0] == "gumbel" and family.noise[1] != (2,) for family in self.plan.families(nodes[0]))
        if gumbel and len(nodes) > 2:
            raise NotExact(f"{nodes[0].name!r} is categorical in more than two worlds")
        joint = couplings.share_gumbels(*spread) if gumbel else couplings.share_uniform(spread)
        for position, (node, place) in enumerate(zip(nodes, places, strict=True)):
            joint = joint.take(place[self._kept[node]], position - len(nodes))
        return np.log(joint)
