"""The torch function mode that writes the tape."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from causalppl.errors import CausalError
from causalppl.program import private
from causalppl.program.runtime import Endless
from causalppl.program.tape import operations, taint
from causalppl.program.tape.memory import Memory, address, positions
from causalppl.program.tape.nodes import (
    FINE,
    FIRST_INPUT,
    LEARNED,
    STRAY,
    Node,
    Replay,
    gather,
    substitute,
    union,
    vectorised,
)

_MOST_NODES = 1_000_000
_MOST_BYTES = 2 * 10**9
_KNOWN_TO_BATCH = operations.ELEMENTWISE | operations.REDUCTIONS | operations.MATRIX_PRODUCTS
_KNOWN_TO_BATCH |= {"stack", "cat", "assemble", "unbind", "detach", "clone"}
_batches: dict[object, bool] = {}


@dataclass(eq=False, slots=True)
class Guard:
    """A value that left torch. What ran afterwards holds only for units that give the same one."""

    node: Node
    names: tuple[str, ...]


class Recorder(TorchFunctionMode):
    """Records one run.

    `on_guard` sees each guard as it arises. Where its second argument is true, it may return a truth value
    for the program to take in place of the real one.
    """

    def __init__(self, on_guard: Callable[[Guard, bool], bool | None] | None = None) -> None:
        super().__init__()
        self.guards: list[Guard] = []
        self.bits: dict[str, int] = {}
        self.stray = False  # whether a guard depended on random numbers of the program's own
        self.learned_left = False  # whether a learned value was branched on or became a Python number
        self._names: list[str] = []
        self._on_guard = on_guard
        self._memory = Memory(self._guard)
        self._count = self._bytes = 0

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        del self._memory, self._on_guard  # They refer back to the tape, and would wait for the garbage collector.

    def add_input(self, name: str, value: Tensor) -> Tensor:
        """A copy of `value` that is tracked under `name`."""
        self.bits[name] = FIRST_INPUT << len(self._names)
        self._names.append(name)
        node = Node(value.clone(), self.bits[name], name=name)
        self._memory.keep(node, [])
        return node.value

    def node(self, tensor: Tensor) -> Node:
        if (lookups := self._memory.lookups(tensor)) and self._memory.is_outdated(tensor):
            args = self.node(lookups[0].table), lookups[0].index
            self._memory.update(tensor, self._computed(Tensor.__getitem__, "__getitem__", args, {}, _copy(tensor)))
        return self._memory.node(tensor)

    def names(self, mask: int) -> tuple[str, ...]:
        """The inputs in a mask, in the order of the run."""
        found, mask = [], mask // FIRST_INPUT
        while mask:
            lowest = mask & -mask
            found.append(self._names[lowest.bit_length() - 1])
            mask ^= lowest
        return tuple(found)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if (name := operations.name_of(func)) in operations.METADATA:
            return func(*args, **kwargs)
        if name == private.VALIDATION:  # The replay checks the parameters of every unit.
            return torch.tensor(True)
        if name in operations.UNINITIALISED:
            return func(*args, **kwargs).zero_()
        if name == "tensor" and args and isinstance(args[0], (int, float)):  # by far the commonest call
            return self._literal(args[:1], func(*args, **kwargs))
        tensors = gather((args, kwargs), Tensor)
        if private.inside_transform():  # The story's own vmap or grad hides its tensors, as compiled code does.
            return func(*args, **kwargs)
        if name in operations.RANDOM or (name in operations.DROPOUT and kwargs.get("training") and kwargs["p"]):
            return self._random(func, name, args, kwargs, tensors)
        if kwargs.get("out") is not None:
            return self._write_out(func, args, dict(kwargs))
        if operations.writes(name, kwargs) and args and isinstance(args[0], Tensor):
            return self._write(func, name, args, kwargs, tensors)
        if not any(map(self._memory.tracks, tensors)):
            result = func(*args, **kwargs)
            return self._literal(args[:1], result) if name in ("tensor", "as_tensor") and not tensors else result
        return self._call(func, name, args, kwargs, tensors)

    def _literal(self, written: Sequence[Any], result: Tensor) -> Tensor:
        """Keep the numbers as they were written, if rounding would spoil them as chances."""
        numbers = gather(written, float)
        if (
            any(0 < min(x, 1 - x) < FINE for x in numbers)
            and result.dtype == torch.float32
            and not result.requires_grad
        ):
            options = {"dtype": result.dtype, "device": result.device}
            node = Node(result, op=torch.tensor, args=self._as_nodes(written), kwargs=options)
            node.fine = True
            self._memory.keep(node, [])
        return result

    def _call(self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
        if name == "broadcast_tensors":
            return tuple(self._expanded(*pair) for pair in zip(tensors, func(*args), strict=True))
        if name in ("__bool__", "is_nonzero") and args[0].numel() == 1:
            forced = self._guard(self._converted(self.node(args[0]), Tensor.bool), True)
            return func(*args) if forced is None else forced
        if name in ("__int__", "__index__", "__float__", "item") and args[0].dtype == torch.bool:
            result, forced = func(*args), self._guard(self.node(args[0]), True)
            return result if forced is None else type(result)(forced)
        result = func(*args, **kwargs)
        if name in ("__int__", "__index__"):
            self._guard(self._converted(self.node(args[0]), Tensor.long))
            return result
        if name == "__deepcopy__":
            self._keep(Tensor.clone, "clone", (self.node(args[0]),), {}, [result], tensors[:1])
            return result
        if name in ("item", "__float__"):
            self._guard(self.node(args[0]))
            return result
        if result is NotImplemented or any(result is tensor for tensor in tensors):
            return result
        results = gather([result], Tensor)
        if self._is_fixed_view(results, tensors):
            return result
        if (lender := operations.LENDS_SHAPE.get(name)) is not None and gather(args[lender : lender + 1], Tensor):
            args = [*args[:lender], Node(torch.zeros_like(args[lender])), *args[lender + 1 :]]
        args, kwargs = self._as_nodes((args, kwargs))
        if not results:
            for node in gather((args, kwargs), Node):
                self._guard(node)
            return result
        if name in operations.CONSTRUCTORS and args:
            func, name, args = (operations.assemble, "assemble", args[-1:] if name == "new_tensor" else args[:1])
            kwargs = {"dtype": result.dtype, "device": result.device}
        elif name == "data":
            func, name = Tensor.detach, "detach"
        self._keep(func, name, args, kwargs, results, tensors, several=result is not results[0])
        return result

    def _as_nodes(self, arguments: Any) -> Any:
        return substitute(
            arguments, (Tensor, np.ndarray), lambda x: self.node(x) if isinstance(x, Tensor) else x.copy()
        )

    def _is_fixed_view(self, results: list[Tensor], tensors: list[Tensor]) -> bool:
        """A view of memory that was written in place is read when it is used, and only where it looks."""
        if not results or not self._memory.was_written(tensors[0]) or any(map(self._memory.tracks, tensors[1:])):
            return False
        return all(address(result) == address(tensors[0]) for result in results)

    def _expanded(self, tensor: Tensor, result: Tensor) -> Tensor:
        if result.shape == tensor.shape:
            return tensor
        if self._memory.tracks(tensor):
            self._keep(Tensor.expand, "expand", (self.node(tensor), result.shape), {}, [result], [tensor], True)
        return result

    def _converted(self, node: Node, convert: Callable[[Tensor], Tensor]) -> Node:
        value = convert(node.value)
        return node if value is node.value else Node(value, node.mask, convert, (node,))

    def _keep(
        self,
        func: Any,
        name: str,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        results: list[Tensor],
        sources: list[Tensor],
        several: bool = False,
    ) -> None:
        for position, result in enumerate(results):
            op = operations.one_result(func, position) if several else func
            self._memory.keep(self._computed(op, name, args, kwargs, result), sources)

    def _computed(self, op: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Tensor) -> Node:
        """The node of a result. Arguments that vmap cannot vary become guards."""
        self._count += 1
        if self._count > _MOST_NODES:
            raise Endless(f"did more than {_MOST_NODES:,} tensor operations in one run")
        node = Node(result, op=op, args=args, kwargs=kwargs)
        self._weigh(node)
        taint.infer(node, name)
        if not node.varies or name in _KNOWN_TO_BATCH or _can_batch(node):
            return node
        # Sizes, indices and masks are the usual obstacle, so try with those alone held fixed.
        for fixed in (lambda source: not source.value.is_floating_point(), lambda source: True):
            held = {source: self._held(source) for source in node.inputs if source.varies and fixed(source)}
            args, kwargs = substitute((node.args, node.kwargs), Node, lambda n, held=held: held.get(n, n))  # type: ignore[misc]
            node = Node(result, op=op, args=args, kwargs=kwargs)
            taint.infer(node, name)
            if not node.varies or _can_batch(node):
                break
        return node

    def _weigh(self, node: Node) -> None:
        """A tape keeps every result, where the story alone would free each in turn. A view takes no room."""
        value = node.value
        if value.numel() > 256 and all(address(value) != address(source.value) for source in node.inputs):
            self._bytes += value.numel() * value.element_size()
            if self._bytes > _MOST_BYTES:
                raise CausalError(
                    f"The story computes more than {_MOST_BYTES / 1e9:g} GB of tensors from its variables in one run, "
                    "which is too much to follow. Use fewer steps, or smaller tensors."
                )

    def _held(self, node: Node) -> Node:
        self._guard(node)
        return Node(node.value.detach().clone())

    def _guard(self, node: Node, forcible: bool = False) -> bool | None:
        self.learned_left |= bool(node.mask & LEARNED)
        if not node.varies:
            return None
        self.stray |= bool(node.mask & STRAY)
        guard = Guard(node, self.names(node.mask))
        self.guards.append(guard)
        if len(self.guards) > _MOST_NODES:
            raise Endless(f"branched more than {_MOST_NODES:,} times in one run")
        return self._on_guard(guard, forcible) if self._on_guard else None

    def _random(self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
        mask = STRAY | union(self.node(tensor).mask for tensor in tensors)
        if operations.writes(name, kwargs):
            self._memory.prepare_write(tensors[0])
            result = func(*args, **kwargs)
            self._memory.write(tensors[0], positions(tensors[0]), Node(tensors[0].detach().clone(), mask))
        else:
            result = func(*args, **kwargs)
            self._memory.keep(Node(result, mask), [])
        return result

    def _write_out(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        out = kwargs.pop("out")
        results = self.__torch_function__(func, (), args, kwargs)
        for target, result in zip(gather([out], Tensor), gather([results], Tensor), strict=True):
            if target.shape != result.shape:
                self.__torch_function__(Tensor.resize_, (), (target, result.shape))
            self.__torch_function__(Tensor.copy_, (), (target, result))
        return out

    def _write(self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
        target, memory = args[0], self._memory
        tracked = any(map(memory.tracks, tensors)) or memory.is_viewed(target)
        if name in operations.RESHAPES_IN_PLACE or not tracked:
            memory.prepare_write(target, tracked=False)
            memory.forget(target)
            return func(*args, **kwargs)
        rest, options = self._as_nodes((args[1:], kwargs))
        block = name == "__setitem__" and not any(node.varies for node in gather(rest[:1], Node))
        before = None if block or name == "copy_" else self.node(target)
        # `table[i] += x` changes the whole table, so that one run holds for every i.
        lookups = [] if before is None else memory.lookups(target)
        tables = [self.node(lookup.table) for lookup in lookups]
        written = lookups[-1].table if lookups else target
        memory.prepare_write(written)
        result = func(*args, **kwargs)
        where = positions(written)
        if before is None:
            if block:
                where = torch.as_tensor(where, device=target.device)[args[1]].cpu().numpy()
            spread = (rest[1 if block else 0], where.shape, target.dtype, target.device)
            value = operations.spread(*substitute(spread, Node, lambda node: node.value))
            node = self._computed(operations.spread, "spread", spread, {}, value)
        else:
            masked = name == "__setitem__" and getattr(args[1], "dtype", None) == torch.bool
            op = operations.fill_where if masked and np.ndim(args[2]) == 0 else operations.on_copy(func)
            node = self._computed(op, name[:-1], (before, *rest), options, _copy(target))
        for lookup, table in zip(lookups, tables, strict=True):
            put = operations.on_copy(Tensor.__setitem__)
            node = self._computed(put, "put", (table, lookup.index, node), {}, _copy(lookup.table))
        memory.write(written, where, node)
        return result


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


def _can_batch(node: Node) -> bool:
    """Whether vmap can run this kind of call, tried once on two copies of the recorded unit."""

    def describe(source: Node) -> object:
        return source.varies, source.value.dtype, source.value.dim()

    blank = substitute(substitute((node.args, node.kwargs), float, lambda _: 0.0), int, lambda n: min(n, 0))
    kind = node.op, repr(substitute(blank, Node, describe))
    if kind not in _batches:
        varying = [source for source in node.inputs if source.varies]
        names = [str(i) for i in range(len(varying))]
        stand_ins = {source: Node(source.value, 1, name=name) for source, name in zip(varying, names, strict=True)}
        args, kwargs = substitute((node.args, node.kwargs), Node, lambda n: stand_ins.get(n) or Node(n.value))
        replay = Replay([Node(node.value, 1, node.op, args, kwargs)], 1)
        try:
            pairs = (torch.stack([source.value.detach()] * 2) for source in varying)
            [result] = vectorised(lambda *values: replay(dict(zip(names, values, strict=True))), *pairs)
            _batches[kind] = result.shape[1:] == node.value.shape
        except Exception:
            _batches[kind] = False
    return _batches[kind]
