"""The recorded expression graph, and its replay on other inputs."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyro
import torch
from torch import Tensor

from causalppl.program import private

# A mask has one bit for each input of a tape, above these two.
LEARNED = 1  # comes from a trainable parameter, whose present value may not last
STRAY = 2  # comes from random numbers drawn outside pyro.sample
FIRST_INPUT = 4
#: In single precision, one less a chance that is this near to 1 has under five digits left.
FINE = 1e-3


class Node:
    """A tensor of the recorded run, and how to compute it again.

    `mask` holds the inputs that it depends on. Where its elements differ in that, `taint` has a mask for each.
    An input has a `name`; a constant has neither that nor an `op`. A `fine` node comes from Python numbers so near
    0 or 1 that single precision spoils them as chances, so it keeps its `op` even if it is constant.
    """

    __slots__ = ("_key", "args", "fine", "inputs", "kwargs", "mask", "name", "op", "origin", "taint", "value")

    def __init__(
        self,
        value: Tensor,
        mask: int = 0,
        op: Callable[..., Any] | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        name: str | None = None,
    ) -> None:
        self.value, self.mask, self.op, self.name = value, mask, op, name
        self.args, self.kwargs = args, kwargs or {}
        self.inputs: list[Node] = gather((args, self.kwargs), Node) if op else []
        self.taint: np.ndarray | None = None
        self.fine = False
        for source in self.inputs:
            self.fine |= source.fine
        self._key: int | None = None
        #: For a constant that is learned, the tensor that it was copied from.
        self.origin: Tensor | None = None

    @property
    def varies(self) -> bool:
        return self.mask > LEARNED

    def set_taint(self, taint: np.ndarray | int) -> None:
        distinct = set(taint.flat) if isinstance(taint, np.ndarray) else {taint}
        self.mask = union(distinct)
        self.taint = np.asarray(taint) if len(distinct) > 1 else None

    @property
    def key(self) -> int:
        """A hash that equal expressions share across runs, whatever values the inputs had."""
        if self._key is None and not self.inputs:
            self._key = self._hash()
        if self._key is None:
            for node in upstream([self], lambda node: node._key is None, lambda node: bool(node.mask) or node.fine):
                node._key = node._hash()
        assert self._key is not None
        return self._key

    def _hash(self) -> int:
        if self.name is not None:
            return hash((self.name, self.value.shape))
        if self.op is None or not (self.mask or self.fine):  # Two unknowns differ, even while they hold the same value.
            return hash((content(self.value), _lasts(self.origin) and id(self.origin)))
        return hash((self.op, repr(substitute((self.args, self.kwargs), Node, lambda node: node._key))))


def _lasts(tensor: Tensor | None) -> bool:
    """Whether a learned tensor is the same object in every run."""
    marked = isinstance(tensor, torch.nn.Parameter) or hasattr(tensor, "is_unknown")
    return marked or (tensor is not None and pyro.get_param_store().param_name(tensor) is not None)


def content(tensor: Tensor) -> tuple[object, ...]:
    """A hashable value that differs whenever the tensor does."""
    if tensor.dim() == 0:
        return tensor.dtype, repr(tensor.item() + 0)  # Adding zero makes -0.0 and 0.0 one value.
    flat = (tensor.detach().to_dense().cpu().reshape(-1) + False).contiguous()
    return tensor.dtype, tensor.shape, hash(flat.view(torch.uint8).numpy().tobytes())


def union(masks: Iterable[int]) -> int:
    total = 0
    for mask in masks:
        total |= mask
    return total


def gather(item: Any, kind: type, found: list[Any] | None = None) -> list[Any]:
    """The instances of `kind` in a call's arguments."""
    found = [] if found is None else found
    if isinstance(item, slice):
        item = item.start, item.stop, item.step
    for part in item.values() if isinstance(item, dict) else item:
        if isinstance(part, kind):
            found.append(part)
        elif isinstance(part, (tuple, list, dict, slice)):
            gather(part, kind, found)
    return found


def substitute(item: Any, kind: type | tuple[type, ...], change: Callable[[Any], Any]) -> Any:
    """A copy of a call's arguments with each instance of `kind` changed."""
    if isinstance(item, kind):
        return change(item)
    if not isinstance(item, (tuple, list, dict, slice)):
        return item
    if isinstance(item, (tuple, list)) and not isinstance(item, torch.Size):
        parts = [substitute(part, kind, change) for part in item]
        return parts if isinstance(item, list) else tuple(parts)
    if isinstance(item, dict):
        return {key: substitute(part, kind, change) for key, part in item.items()}
    if isinstance(item, slice):
        return slice(*substitute((item.start, item.stop, item.step), kind, change))
    return item


def upstream(
    roots: Iterable[Node], wanted: Callable[[Node], bool], opened: Callable[[Node], bool] = lambda _: True
) -> Iterator[Node]:
    """The wanted nodes that the roots are computed from, inputs first. Tapes outgrow Python's stack."""
    seen: set[Node] = set()
    pending = [(root, False) for root in roots]
    while pending:
        node, ready = pending.pop()
        if ready:
            yield node
        elif node not in seen and wanted(node):
            seen.add(node)
            pending.append((node, True))
            if opened(node):
                pending.extend((source, False) for source in node.inputs)


class Replay:
    """Computes some nodes from new values of the inputs in `live`. All else stays as it was recorded.

    The nodes in `given` are not computed: a call gets their values too.
    """

    def __init__(self, outputs: Sequence[Node], live: int, given: Container[Node] = ()) -> None:
        self._outputs = outputs
        self._steps = list(upstream(outputs, lambda node: bool(node.mask & live) and node not in given))
        self.names = [node.name for node in self._steps if node.name is not None]
        self.size = sum(node.value.numel() for node in self._steps)
        self._last_use = {source: step for step in self._steps for source in step.inputs}
        for output in outputs:
            self._last_use.pop(output, None)

    def held(self) -> tuple[object, ...]:
        """The recorded values of the inputs that are not live."""
        inputs = upstream(self._outputs, lambda node: node.varies)
        return tuple(content(node.value) for node in inputs if node.name and node.name not in self.names)

    def __call__(self, inputs: Mapping[str, Tensor], given: Iterable[tuple[Node, Tensor]] = ()) -> list[Tensor]:
        values = dict(given)

        def value(node: Node) -> Tensor:
            return values.get(node, node.value)

        for step in self._steps:
            if step.name is not None:
                result = inputs[step.name]
            else:
                assert step.op is not None
                args = [value(arg) if type(arg) is Node else substitute(arg, Node, value) for arg in step.args]
                result = step.op(*args, **(step.kwargs and substitute(step.kwargs, Node, value)))
            # vmap promotes the types of scalars differently from a plain call.
            values[step] = result if result.dtype == step.value.dtype else result.to(step.value.dtype)
            for source in step.inputs:
                if self._last_use.get(source) is step:
                    values.pop(source, None)
        return [value(output) for output in self._outputs]


def vectorised(function: Callable[..., Any], *batches: Tensor, random: bool = False) -> Any:
    """Apply a function of one unit's tensors to every unit, with the unit dimension hidden from it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        return private.flat_vmap(function, batches, "different" if random else "error")
