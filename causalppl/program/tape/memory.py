"""Which node a tensor holds, through views and in-place writes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from causalppl.program.tape import operations, taint
from causalppl.program.tape.nodes import LEARNED, Node

_COPIED_AT_ONCE = 4096  # Larger constants are copied only if something is about to overwrite them.


def address(tensor: Tensor) -> int:
    """What all views of one block of memory share."""
    return (tensor.layout == torch.strided and tensor.untyped_storage().data_ptr()) or id(tensor)


def positions(tensor: Tensor) -> np.ndarray:
    """Where in its block each element lies."""
    total = np.full(tensor.shape, tensor.storage_offset())
    for index, stride in zip(np.indices(tensor.shape, sparse=True), tensor.stride(), strict=True):
        total += index * stride
    return total


class _Block:
    """For each position of a block of memory, the node and the element that was last written there."""

    def __init__(self, tensor: Tensor) -> None:
        size = tensor.untyped_storage().nbytes() // tensor.element_size()
        self.tensor = tensor  # While this lives, no other block can get the same address.
        self.writers = [Node(tensor.detach().as_strided((size,), (1,), 0).clone())]
        self.writer = np.zeros(size, dtype=np.int64)
        self.element = np.arange(size)

    def write(self, where: np.ndarray, node: Node) -> None:
        self.writer[where] = len(self.writers)
        self.element[where] = np.arange(where.size).reshape(where.shape)
        self.writers.append(node)

    def read(self, tensor: Tensor) -> Node:
        where = positions(tensor)
        used, rank = np.unique(self.writer[where], return_inverse=True)
        sources = [self.writers[i] for i in used]
        if not any(source.mask for source in sources):
            return Node(tensor.detach().clone())
        starts = np.cumsum([0, *(source.value.numel() for source in sources)])
        index = torch.as_tensor(starts[rank.reshape(where.shape)] + self.element[where], device=tensor.device)
        node = Node(tensor.detach().clone(), op=operations.pick, args=(sources, Node(index)))
        taint.infer(node, "pick")
        return node


class Lookup(NamedTuple):
    """How a view such as `table[i]` was taken. `index` holds nodes, and `layout` is the table's at that time."""

    table: Tensor
    index: Any
    layout: object


def _layout(tensor: Tensor) -> object:
    return address(tensor), tensor.shape, tensor.stride(), tensor.storage_offset()


class Memory:
    """The tensors of one run. It keeps them alive, so that their ids and addresses stay theirs."""

    def __init__(self, pin: Callable[[Node], object]) -> None:
        self._pin = pin
        self._seen: dict[int, tuple[Tensor, Node, int]] = {}
        self._owners: dict[int, Node] = {}
        self._blocks: dict[int, _Block] = {}
        self._writes: dict[int, int] = {}
        self._holders: defaultdict[int, list[Node]] = defaultdict(list)
        self._chosen_by: dict[int, list[Node]] = {}
        self._lookups: dict[int, Lookup] = {}
        self._viewed: set[int] = set()

    def tracks(self, tensor: Tensor) -> bool:
        """Whether the tensor may hold anything but a constant."""
        if id(tensor) in self._seen or tensor.requires_grad:
            return True
        place = address(tensor)
        return place in self._owners or place in self._blocks

    def is_viewed(self, tensor: Tensor) -> bool:
        """Whether a node's tensor shares its memory, and so changes with it even if it is a constant."""
        return address(tensor) in self._viewed

    def was_written(self, tensor: Tensor) -> bool:
        return bool(self._blocks) and address(tensor) in self._blocks and id(tensor) not in self._chosen_by

    def lookups(self, view: Tensor) -> list[Lookup]:
        """The indexings, last first, that led to a view whose place differs between units. Else none."""
        found = []
        while id(view) in self._chosen_by:
            lookup = self._lookups.get(id(view))
            if lookup is None or lookup.layout != _layout(lookup.table):
                return []
            found.append(lookup)
            view = lookup.table
        return found if found and view.is_contiguous() else []  # Elements of another table may share their memory.

    def is_outdated(self, tensor: Tensor) -> bool:
        """Whether its memory was written since its node was noted."""
        return id(tensor) in self._seen and self._seen[id(tensor)][2] != self._writes.get(address(tensor), 0)

    def update(self, tensor: Tensor, node: Node) -> None:
        self._seen[id(tensor)] = tensor, node, self._writes.get(address(tensor), 0)

    def node(self, tensor: Tensor) -> Node:
        entry = self._seen.get(id(tensor))
        if entry and (not self._writes or entry[2] == self._writes.get(address(tensor), 0)):
            return entry[1]
        place = address(tensor)
        if place not in self._owners and place not in self._blocks:
            return self.constant(tensor)
        self._pin_choosers(tensor)
        self.update(tensor, node := self._block(tensor).read(tensor))
        return node

    def constant(self, tensor: Tensor) -> Node:
        mask = LEARNED if tensor.requires_grad else 0
        if tensor.numel() <= _COPIED_AT_ONCE:
            node = Node(tensor.detach().clone() if mask else tensor.clone(), mask)
        else:
            node = Node(tensor.detach(), mask)
            self._holders[address(tensor)].append(node)
        node.origin = tensor if mask else None
        return node

    def keep(self, node: Node, sources: list[Tensor]) -> None:
        """Note that `node.value`, just computed from `sources`, holds `node`."""
        tensor = node.value
        place = address(tensor)
        self.update(tensor, node)
        self._holders[place].append(node)
        self._viewed.add(place)
        if not sources or place != address(sources[0]):
            if all(place != address(source) for source in sources[1:]):
                self._owners[place] = node
        # `table[i]` is a view whose place in memory differs from unit to unit.
        elif choosers := self._chosen_by.get(id(sources[0]), []) + [n for n in node.inputs[1:] if n.varies]:
            self._chosen_by[id(tensor)] = choosers
            if operations.name_of(node.op) == "__getitem__":
                self._lookups[id(tensor)] = Lookup(sources[0], node.args[1], _layout(sources[0]))

    def prepare_write(self, tensor: Tensor, tracked: bool = True) -> None:
        """Save what the recorded nodes hold in the memory that is about to change."""
        place = address(tensor)
        if tracked or place in self._owners:
            self._block(tensor)
        for node in self._holders.pop(place, ()):
            node.value = node.value.detach().clone()
        self._pin_choosers(tensor)

    def write(self, tensor: Tensor, where: np.ndarray, node: Node) -> None:
        self._block(tensor).write(where, node)
        place = address(tensor)
        self._writes[place] = self._writes.get(place, 0) + 1
        if not tensor.untyped_storage().resizable():  # numpy shares this memory, and reads it unseen
            self._pin(node)

    def forget(self, tensor: Tensor) -> None:
        self._seen.pop(id(tensor), None)

    def _pin_choosers(self, tensor: Tensor) -> None:
        self._lookups.pop(id(tensor), None)
        for chooser in self._chosen_by.pop(id(tensor), ()):
            self._pin(chooser)

    def _block(self, tensor: Tensor) -> _Block:
        place = address(tensor)
        if place not in self._blocks:
            block = self._blocks[place] = _Block(tensor.detach())
            if owner := self._owners.get(place):
                block.writers[0].value.zero_()
                block.write(positions(owner.value), owner)
        return self._blocks[place]
