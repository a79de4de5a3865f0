"""Hand a value that the story carries along, such as a running variance, from one variable to the next.

Each variable is computed from its parents alone. Without this, step t of a recursion would repeat all the steps before
it, and the work would grow with the square of the story's length.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Mapping

from torch import Tensor

from causalppl.program.recording import Recording
from causalppl.program.tape.nodes import Node, upstream

_DEEP = 8  # A shorter chain of operations is as quickly computed again.
_MOST_NUMBERS = 2**23


class Handovers:
    """The `nodes` of a run's tape that one variable computes and a later one needs, and the `variables` with any."""

    def __init__(self, recording: Recording) -> None:
        self.bits = recording.tape.bits
        self.nodes: set[Node] = set()
        self.variables: set[str] = set()
        owner: dict[Node, str] = {}
        depth: dict[Node, int] = {}
        for name, step in recording.steps.items():
            new = list(upstream(step.template.leaves, lambda node: node.varies and node not in owner))
            for node in new:
                owner[node], depth[node] = name, 1 + max((depth.get(source, 0) for source in node.inputs), default=0)
            for source in (*step.template.leaves, *(source for node in new for source in node.inputs)):
                if depth.get(source, 0) > _DEEP and owner[source] != name:
                    self.nodes.add(source)
                    self.variables |= {name, owner[source]}


class Store:
    """The handed values of one batch. It forgets the oldest, which then are computed again."""

    def __init__(self) -> None:
        self._values: OrderedDict[Hashable, Tensor] = OrderedDict()
        self._numbers = 0

    def get(self, key: Hashable) -> Tensor | None:
        if key in self._values:
            self._values.move_to_end(key)
        return self._values.get(key)

    def put(self, key: Hashable, value: Tensor) -> None:
        self._values[key] = value
        self._numbers += value.numel()
        while self._numbers > _MOST_NUMBERS:
            self._numbers -= self._values.popitem(last=False)[1].numel()


class Carry:
    """One variable's access to the store. `sources` tell apart the worlds in which each parent differs."""

    def __init__(self, store: Store, sources: Mapping[str, Hashable]) -> None:
        self._store, self._sources = store, sources

    def get(self, run: Handovers, node: Node) -> Tensor | None:
        return self._store.get(self._key(run, node)) if node in run.nodes else None

    def put(self, run: Handovers, node: Node, value: Tensor) -> None:
        self._store.put(self._key(run, node), value)

    def _key(self, run: Handovers, node: Node) -> Hashable:
        return node, frozenset(pair for pair in self._sources.items() if run.bits.get(pair[0], 0) & node.mask)
