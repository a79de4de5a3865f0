"""Reads and writes of elements and attributes, and iteration, on shadows."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np

from causalppl.program.extraction.tracing.heap import ARRAYS, ATOMS, CLEAN, MOST_CELLS, UNKNOWN, Box, Heap, Held, Value
from causalppl.program.extraction.tracing.taints import escaped, gate, maybe


@dataclass(slots=True, eq=False)
class Method:
    """An attribute that no write was seen to set, as a method is. `function` is what the class has of that name."""

    owner: Value
    name: str
    function: Any


@dataclass(slots=True, eq=False)
class Super:
    """What `super()` gives in a method of the class `kind`."""

    owner: Value
    kind: type


def is_literal(obj: Any) -> bool:
    return isinstance(obj, ATOMS) or (type(obj) is tuple and len(obj) < 100 and all(map(is_literal, obj)))


def sequence(values: Iterable[Value], size: int = 0) -> Value:
    return Value(held=Held(items=[Box(value) for value in values], rest=size))


def made(taint: int, operands: Iterable[Value]) -> Value:
    """The result of a step that is not modelled."""
    links = tuple(held for operand in operands for held in operand.helds)
    return Value(taint, held=Held(links=links, is_made=True) if links else None)


class Containers(Heap):
    def element(self, owner: Value, key: Value) -> Value:
        held = owner.held
        if steering := escaped(self.whole(key) | (held.rest if held and held.items is not None else 0)):
            return Value(gate(steering) | key.taint | owner.taint | maybe(self.whole(owner)), others=owner.helds)
        found = self._locate(owner, key.obj)
        if found is None or held is None:
            return self._any_part(owner).plus(self.whole(key))
        around = self.around(owner) | (self.loose(held).taint if held.items is not None else 0)
        if isinstance(found, Box):
            value = self.read(found, _real_element(owner.obj, key.obj))
            return Value(value.taint | around, value.obj, value.held, value.others + owner.others)
        if isinstance(found, np.ndarray):
            return Value(around, held=Held(grid=found), others=owner.others)
        return Value(around, held=Held(items=[Box(box.value) for box in found]))

    def set_element(self, owner: Value, key: Value, value: Value) -> None:
        steering, held = escaped(self.whole(key)), owner.held if owner.helds else self.nowhere
        found = None if steering else self._locate(owner, key.obj)
        if held and held.keys is not None and isinstance(found, Box):
            self.log.resized.update([] if found.present and not held.size else [held])
            found.present |= self.log is self.outermost and not isinstance(owner.obj, set)
        if held and held.grid is not None:  # An array copies the numbers.
            value = Value(self.whole(value), origin=value.origin)
        if isinstance(found, Box | np.ndarray):
            for box in [found] if isinstance(found, Box) else found.flat:
                self.write(box, value)
        elif held:
            self.spoil([held], value.plus(gate(self.whole(key)) | (maybe(value.taint) if steering else 0)))
        self._write_through(owner, value.plus(steering))

    def attribute(self, owner: Value, name: str) -> Value:
        obj, held = owner.obj, owner.held
        if isinstance(obj, ModuleType):
            return self.element(self.scope(vars(obj)), Value(obj=name)).plus(owner.taint)
        if isinstance(obj, Super):
            bases = itertools.dropwhile(lambda kind: kind is not obj.kind, _classes(obj.owner.obj))
            return _as_method(obj.owner, name, _class_attribute(list(bases)[1:], name))
        if isinstance(obj, tuple) and name in (fields := getattr(type(obj), "_fields", ())):
            return self.element(owner, Value(obj=fields.index(name)))
        own, inherited = _real_attribute(obj, name)
        if held and (name in held.attributes or own is not UNKNOWN):
            value = self.read(self._box(held, held.attributes, name), own)
            return Value(value.taint | self.around(owner), value.obj, value.held, value.others + owner.others)
        if inherited is not UNKNOWN and not hasattr(type(inherited), "__get__"):
            kind = next(kind for kind in _classes(obj) if name in vars(kind))
            return self.attribute(self.know(CLEAN, kind), name).plus(self.around(owner) | (held.rest if held else 0))
        if name in ("shape", "ndim", "dtype", "device"):
            return Value(self.size(owner))
        return _as_method(owner, name, inherited)

    def set_attribute(self, owner: Value, name: str, value: Value) -> None:
        if isinstance(owner.obj, ModuleType):
            return self.set_element(self.scope(vars(owner.obj)), Value(obj=name), value)
        if owner.held and isinstance(owner.obj, ARRAYS):
            self.spoil([owner.held], value)
        elif owner.held:
            self.write(self._box(owner.held, owner.held.attributes, name), value)
        elif not owner.others:
            self.spoil([self.nowhere], value)
        return self._write_through(owner, value)

    def append(self, owner: Value, value: Value) -> None:
        held = owner.held
        if not held or held.items is None or (self.imagining and not self.sure):
            return self.change(owner, value)
        self.log.appended[held] += 1
        self.write(box := Box(), value)
        if self.imagining:
            self.hand_on(value, held)
        else:
            held.items.append(box)
        return self._write_through(owner, value)

    def change(self, owner: Value, value: Value) -> None:
        """Some unknown change to the object, which may put the value in it."""
        self.spoil([owner.held] if owner.held else [], value)
        self._write_through(owner, value)

    def iterator(self, source: Value, turns: Iterator[Value] | None = None, *more: Value) -> Value:
        if turns is None and source.held and (source.held.turns or source.held.code):
            return source
        sources = source.blurred(*more)
        return Value(sources.taint, held=Held(links=sources.others, turns=turns or self.turns(source)))

    def turns(self, source: Value) -> Iterator[Value]:
        """The shadows of what iteration gives. There is no end to them, so only the real loop ends."""
        held, known = source.held, iter(list[Value]())
        if held and not self.imagining:
            if held.turns:
                known = held.turns
            elif held.items is not None or held.grid is not None:
                count = itertools.count() if held.grid is None else range(len(held.grid))
                known = (self.element(source, Value(obj=position)) for position in count)
            elif isinstance(source.obj, dict) and self.has_fixed_keys(source):
                known = (Value(obj=key) for key in list(source.obj))
        return itertools.chain(known, (self._any_part(source) for _ in itertools.count()))

    def has_fixed_keys(self, mapping: Value) -> bool:
        """Whether a real dict has the same keys here in every run."""
        return not self.imagining and all(map(is_literal, mapping.obj)) and not self.size(mapping)

    def meet_parts(self, values: list[Value]) -> None:
        """Match the objects inside these with their shadows, before a library can hand them out by another route."""
        pending, seen = list(values), set[Held]()
        while pending:
            value = pending.pop()
            if (held := value.held) and held not in seen and value.obj is not UNKNOWN and not self.imagining:
                seen.add(held)
                for key, box in (*enumerate(() if held.rest else held.items or ()), *(held.keys or {}).items()):
                    pending += [self.read(box, _real_element(value.obj, key))] if box.value.held else []
                for name, box in held.attributes.items():
                    pending += [self.read(box, _real_attribute(value.obj, name)[0])] if box.value.held else []

    def _any_part(self, owner: Value) -> Value:
        return Value(self.whole(owner), others=owner.helds)

    def _write_through(self, owner: Value, value: Value) -> None:
        """Where another run may have another object in this one's place, either of them may change."""
        if aliases := self.aliases(owner):
            steering = gate(escaped(owner.taint))
            self.spoil([*aliases, owner.held] if steering and owner.held else aliases, value.plus(steering))

    def _box(self, held: Held, boxes: dict[Any, Box], key: Any) -> Box:
        if key not in boxes:
            boxes[key] = Box(Value(self.loose(held).taint))
        return boxes[key]

    def _locate(self, owner: Value, key: Any) -> Any:
        """The box under a key, a list or an array of them, or None if that cannot be told."""
        held = owner.held
        if held is None or not is_literal(key):
            return None
        if isinstance(owner.obj, ARRAYS) and held.grid is None and not held.is_view:
            self._lay_out(held, tuple(owner.obj.shape))
        try:
            if held.keys is not None:
                return self._box(held, held.keys, key)
            return (held.items if held.grid is None else held.grid)[key]
        except (TypeError, IndexError):
            return None

    def _lay_out(self, held: Held, shape: tuple[int, ...]) -> None:
        if shape and (count := int(np.prod(shape))) <= MOST_CELLS:
            self.spend(count // 8)
            loose = Value(self.loose(held).taint)
            held.grid = np.fromiter((Box(loose) for _ in range(count)), object, count).reshape(shape)


def _real_element(obj: Any, key: Any) -> Any:
    if isinstance(obj, dict):
        return dict.get(obj, key, UNKNOWN)
    if type(obj) in (list, tuple, deque, np.ndarray):
        try:
            return obj[key]
        except IndexError:
            pass
    return UNKNOWN


def _classes(obj: Any) -> tuple[type, ...]:
    return obj.__mro__ if isinstance(obj, type) else type(obj).__mro__


def _class_attribute(classes: Iterable[type], name: str) -> Any:
    return next((vars(kind)[name] for kind in classes if name in vars(kind)), UNKNOWN)


def _as_method(owner: Value, name: str, inherited: Any) -> Value:
    return Value(owner.taint, Method(owner, name, getattr(inherited, "__func__", inherited)), others=owner.helds)


def _real_attribute(obj: Any, name: str) -> tuple[Any, Any]:
    """What the object itself has of this name, and what its class has. No code of theirs runs."""
    if obj is UNKNOWN or isinstance(obj, Method):
        return UNKNOWN, UNKNOWN
    inherited = _class_attribute(_classes(obj), name)
    try:
        if isinstance(inherited, MemberDescriptorType) and not isinstance(obj, type):
            return inherited.__get__(obj), UNKNOWN
        own = object.__getattribute__(obj, "__dict__").get(name, UNKNOWN)
    except AttributeError:
        own = UNKNOWN
    bound = isinstance(obj, type) and hasattr(type(own), "__get__") and not isinstance(own, FunctionType)
    return UNKNOWN if bound else own, inherited
