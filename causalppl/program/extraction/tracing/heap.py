"""The shadows of Python values and objects, with a log of what the present arm of a test has written."""

from __future__ import annotations

import sys
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import BuiltinFunctionType, CodeType, EllipsisType, FunctionType, ModuleType, NoneType
from typing import Any

import numpy as np
from torch import Tensor

from causalppl.program import private
from causalppl.program.extraction.surroundings import is_followed
from causalppl.program.extraction.tracing.taints import Lost, escaped, gate

UNKNOWN: Any = object()
ATOMS = (int, float, str, bytes, complex, range, slice, NoneType, EllipsisType, np.number, np.bool_, np.str_)
ARRAYS = (Tensor, np.ndarray)
MOST_CELLS = 10_000  # A longer list or array has one taint for all of its elements.
_MOST_WORK = 1_500_000


@dataclass(slots=True, eq=False)
class Value:
    """A shadow. `obj` is the real value, where that is known without running any of the story's code."""

    taint: int = 0
    obj: Any = UNKNOWN
    held: Held | None = None
    #: Objects that this may be, or be part of, in another run or for all that is known.
    others: tuple[Held, ...] = ()
    #: If it is a variable just as it was drawn or converted, the calls that gave it. Any arm gets the same from those.
    origin: tuple[str, ...] = ()

    @property
    def helds(self) -> tuple[Held, ...]:
        return (self.held, *self.others) if self.held else self.others

    def plus(self, taint: int) -> Value:
        return Value(self.taint | taint, self.obj, self.held, self.others) if taint else self

    def blurred(self, *rivals: Value) -> Value:
        """Any one of these values."""
        taint = self.taint
        for rival in rivals:
            taint |= rival.taint
        return Value(taint, others=tuple({held: None for each in (self, *rivals) for held in each.helds}))


CLEAN = Value()


@dataclass(slots=True, eq=False)
class Box:
    """A variable, an attribute or an element. A `shared` one stands for several, so nothing overwrites it."""

    value: Value = CLEAN
    shared: bool = False
    #: Whether its key is known to be in its dict, so that a write leaves the size alone.
    present: bool = False


@dataclass(slots=True, eq=False)
class Held:
    """What an object holds."""

    #: The elements of a sequence, a dict or a set, and an array, where they are known one by one.
    items: Any = None
    keys: dict[Any, Box] | None = None
    grid: np.ndarray | None = None
    #: Its attributes, or the variables that a function closes over.
    attributes: dict[str, Box] = field(default_factory=dict)
    #: The taint of what was put at an unknown place, and of which keys there are.
    rest: int = 0
    size: int = 0
    #: Objects that it may read, and whether a write to it may reach them.
    links: tuple[Held, ...] = ()
    is_view: bool = False
    #: Whether a library made it, so that it may be new or may be one of its links.
    is_made: bool = False
    #: For a function or a generator, its code. A generator that has not started also has the call that made it.
    code: CodeType | None = None
    call: Any = None
    #: For an iterator, the shadows of what is still to come.
    turns: Iterator[Value] | None = None

    def boxes(self) -> list[Box]:
        grid = () if self.grid is None else self.grid.flat
        return [*(self.items or ()), *(self.keys or {}).values(), *grid, *self.attributes.values()]


@dataclass(eq=False)
class Effects:
    """What an arm did, or would do."""

    #: The boxes written, with what they held before, and those written on every way through the arm.
    boxes: dict[Box, Value] = field(default_factory=dict)
    sure: set[Box] = field(default_factory=set)
    appended: Counter[Held] = field(default_factory=Counter)
    resized: set[Held] = field(default_factory=set)
    spoiled: set[Held] = field(default_factory=set)
    #: All that a skipped arm reads, or that a real one takes out of lists.
    reads: int = 0
    #: The objects that a skipped arm hands on, and whether it may draw a variable.
    passes: dict[Held, None] = field(default_factory=dict)
    draws: bool = False
    #: The calls that it cannot avoid and that look like draws: the name given, if known, and whether to Pyro itself.
    sites: set[tuple[str | None, bool]] = field(default_factory=set)
    #: The origins of what it puts in each box, appends to each list, or under None leaves as its result.
    origins: defaultdict[object, set[tuple[str, ...]]] = field(default_factory=lambda: defaultdict(set))

    def add(self, later: Effects) -> None:
        self.boxes = later.boxes | self.boxes
        self.appended += later.appended
        self.resized |= later.resized
        self.spoiled |= later.spoiled
        self.reads |= later.reads


class Heap:
    def __init__(self) -> None:
        self._objects: dict[int, tuple[Held, object]] = {}
        self._work = 0
        #: Globals, and the variables of closures that are older than the run.
        self.outside = Held()
        #: What was written into objects of which nothing is known. Any later draw may read it.
        self.nowhere = Held()
        self.scopes: dict[int, dict[str, Any]] = {}
        #: For each code object's id, the functions that the run has made of it.
        self.closures = defaultdict[int, list[Held]](list)
        #: What the innermost arm has written, and what was written outside of any.
        self.log = self.outermost = Effects()
        #: While a skipped arm is read, writes are only logged. `sure` says if it cannot avoid the present block.
        self.imagining = self.sure = False

    @contextmanager
    def imagined(self) -> Iterator[Effects]:
        log, self.log, self.imagining = self.log, Effects(), True
        try:
            yield self.log
        finally:
            self.log, self.imagining = log, False

    def spend(self, work: int) -> None:
        self._work += work
        if self._work > _MOST_WORK:
            raise Lost

    def know(self, value: Value, obj: Any) -> Value:
        """The shadow, now that its real value has shown."""
        if obj is UNKNOWN or isinstance(obj, ATOMS):
            return value if obj is UNKNOWN else Value(value.taint, obj, origin=value.origin)
        if id(obj) not in self._objects:
            self._objects[id(obj)] = self._meet(value.held or Held(), obj), obj
        held = self._objects[id(obj)][0]
        if isinstance(obj, list | tuple | deque) and (held.items is None or len(held.items) != len(obj)):
            self.mix(held)
            boxes = [Box() for _ in range(len(obj))] if len(obj) <= MOST_CELLS else None
            held.items = deque(boxes, obj.maxlen) if boxes is not None and isinstance(obj, deque) else boxes
        # Another route may have met the object first, without what was put in it as it was built.
        twin = value.held if value.obj is UNKNOWN and value.held is not held else None
        others = (*value.others, twin) if twin and not twin.is_made else value.others
        return Value(value.taint, obj, held, others, value.origin)

    def _meet(self, held: Held, obj: Any) -> Held:
        if isinstance(obj, ARRAYS) and held.grid is None and not held.is_view:
            base = obj.base if isinstance(obj, np.ndarray) else private.base_of(obj)
            held.is_view = base is not None and obj.ndim > 0
            held.links = self.know(CLEAN, base).helds if held.is_view else ()
        elif isinstance(obj, dict | set) and held.keys is None:
            held.keys = {}
        elif isinstance(obj, FunctionType):
            held.code = obj.__code__
        elif held.is_made and _may_wrap(obj):
            held.is_view = True
        held.is_made = False
        return held

    def scope(self, names: dict[str, Any]) -> Value:
        """The globals of a module."""
        value = self.know(CLEAN, names)
        if value.held and id(names) not in self.scopes:
            self.scopes[id(names)] = names
            self.outside.links += (value.held,)
        return value

    def read(self, box: Box, obj: Any = UNKNOWN) -> Value:
        if self.imagining and box in self.log.boxes:
            return box.value.blurred(Value(others=tuple(self.log.passes)))
        box.value = self.know(box.value, box.value.obj if obj is UNKNOWN else obj)
        return box.value

    def write(self, box: Box, value: Value) -> None:
        self.log.boxes.setdefault(box, box.value)
        if self.imagining:
            self.log.sure.add(box)
            self.hand_on(value, box)
        else:
            box.value = value.blurred(box.value) if box.shared else value

    def hand_on(self, value: Value, place: object = None) -> None:
        """A skipped arm leaves this value for later code."""
        self.log.origins[place].add(value.origin)
        self.log.reads |= self.whole(value)
        self.log.passes.update(dict.fromkeys(value.helds))

    def whole(self, *values: Value) -> int:
        """The taint of these values and of all that they hold."""
        taint, helds = 0, list[Held]()
        for value in values:
            taint |= value.taint
            helds += value.helds
        for held in self.within(helds):
            taint |= held.rest | held.size
            for box in held.boxes():
                taint |= box.value.taint
        return taint

    def within(self, helds: Iterable[Held]) -> Iterator[Held]:
        seen, pending = set[Held](), list(helds)
        while pending:
            if (held := pending.pop()) not in seen:
                seen.add(held)
                yield held
                self.spend(1 + len(boxes := held.boxes()) // 8)
                pending += held.links
                pending += [inner for box in boxes if box.value.held or box.value.others for inner in box.value.helds]

    def around(self, value: Value) -> int:
        """The taint that any part of an object has, whatever was put there."""
        rivals = gate(self.whole(Value(others=value.others))) if value.others else 0
        return value.taint | rivals

    def loose(self, held: Held) -> Value:
        """What an object may hold at a place where no write was seen."""
        return Value(held.rest | self.whole(Value(others=held.links)), others=held.links)

    def size(self, value: Value) -> int:
        """The taint of how many elements there are."""
        taint, seen, pending = value.taint, set[Held](), list(value.helds)
        while pending:
            if (held := pending.pop()) not in seen:
                seen.add(held)
                taint |= held.rest | held.size
                pending += held.links
        return escaped(taint)

    def mix(self, held: Held) -> None:
        """The elements may have changed places."""
        for box in held.items or ():
            held.rest |= box.value.taint
            held.links += box.value.helds

    def spoil(self, helds: Iterable[Held], value: Value) -> None:
        """The value may have been put anywhere in these objects."""
        if self.imagining:
            self.hand_on(value, self)
        for held in helds:
            self.log.spoiled.add(held)
            if not self.imagining:
                self.mix(held)
                self.stain(held, value.taint)
                held.links = tuple({*held.links, *value.helds} - {held})

    def stain(self, held: Held, taint: int) -> None:
        held.rest |= taint
        for box in held.boxes() if taint and held.items is None else ():
            box.value = box.value.plus(taint)

    def aliases(self, value: Value) -> list[Held]:
        """The further objects that a write through this value may change."""
        held = value.held
        return self.changeable([*value.others, *(held.links if held and (held.is_view or held.is_made) else ())])

    def changeable(self, helds: Iterable[Held]) -> list[Held]:
        """These objects and those in them, apart from code."""
        return [held for held in self.within(helds) if held.code is None]


def _may_wrap(obj: Any) -> bool:
    """Whether it is a library's object that may write to what it was made from, as a `ChainMap` or a `partial` does."""
    module = sys.modules.get(type(obj).__module__)
    return (
        not isinstance(obj, (*ARRAYS, list, tuple, deque, dict, set)) and bool(module) and not is_followed(vars(module))
    )


def is_data(value: Value) -> bool:
    return bool(value.others) or not isinstance(value.obj, ModuleType | type | FunctionType | BuiltinFunctionType)
