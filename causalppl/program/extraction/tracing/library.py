"""What a call of Python's or a library's function does to shadows."""

from __future__ import annotations

import builtins
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, SimpleNamespace, WrapperDescriptorType
from typing import Any

import numpy as np

from causalppl.program.extraction.tracing.containers import Containers, Method, is_literal, made, sequence
from causalppl.program.extraction.tracing.frames import Call, Events
from causalppl.program.extraction.tracing.heap import ARRAYS, ATOMS, CLEAN, UNKNOWN, Box, Held, Value, is_data
from causalppl.program.extraction.tracing.taints import Lost, escaped, gate, hide, maybe, scale
from causalppl.program.tape.nodes import union


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Any change of an operand shows in the result.
_SMOOTH = _names("""
    float item tolist numpy detach cpu clone copy double tensor as_tensor from_numpy array asarray stack cat sum fsum
    mean exp log log1p sqrt sin cos tanh sigmoid expit list tuple to_event expand
""")
_PRODUCTS = _names("dot matmul mul multiply")
# The result is no longer a tensor, or has only the shape of one.
CONVERSIONS = _names("float int bool item tolist numpy zeros_like ones_like")
_SAME_MEMORY = _names("detach numpy from_numpy")
#: These use all that a generator yields.
EXHAUSTIVE = _names("sum fsum prod max min sorted list tuple set dict join extend fmean mean")
#: These change an object although their result is used. So may any call whose result is dropped.
CHANGES = _names("""
    append appendleft extend insert add update remove discard clear sort reverse rotate pop popleft popitem setdefault
    setattr heappush heappop heappushpop heapreplace next send put get_nowait write fill shuffle
    extendleft move_to_end subtract difference_update intersection_update symmetric_difference_update setitem delitem
    delattr heapify insort insort_left insort_right put_nowait writelines writerow writerows copyto putmask
    fill_diagonal
""")
DRAWS = ("sample", "deterministic")
_EVALUATED = _names("abs chr divmod float format int max min ord range round str")
_SEE_VARIABLES = (builtins.eval, builtins.exec, builtins.locals, builtins.vars)


def name_of(callee: Value) -> str:
    obj = callee.obj
    return obj.name if isinstance(obj, Method) else obj.__name__ if _is_named(obj) else ""


def _is_named(obj: Any) -> bool:
    is_numpys = type(obj).__module__.startswith("numpy") and hasattr(obj, "__name__")
    return is_numpys or isinstance(obj, type | FunctionType | BuiltinFunctionType)


def _is_torchs(callee: Value) -> bool:
    """Whether it is code whose use of tensors the tape sees. So is a method of a value that has no other parts."""
    if isinstance(callee.obj, Method):
        owner = callee.obj.owner
        if owner.obj is UNKNOWN:
            return owner.taint != escaped(owner.taint) and not (owner.held and owner.held.items)
        return type(owner.obj).__module__.startswith(("torch", "pyro"))
    return _is_named(callee.obj) and str(getattr(callee.obj, "__module__", "")).startswith(("torch", "pyro"))


def _bound(call: Call) -> Call:
    """`list.append(xs, x)` as `xs.append(x)`."""
    obj = call.callee.obj
    on_class = isinstance(obj, Method) and isinstance(obj.owner.obj, type) and call.args
    if not (on_class and isinstance(obj.function, MethodDescriptorType | WrapperDescriptorType)):
        return call
    callee = Value(call.callee.taint, replace(obj, owner=call.args[0]), others=call.args[0].helds)
    return replace(call, callee=callee, args=call.args[1:])


def _sees_variables(call: Call, name: str) -> bool:
    """Whether it can read the caller's variables without being given them, as pandas does for `query("x > @y")`."""
    if any(call.callee.obj is each for each in _SEE_VARIABLES):
        return not (name == "vars" and call.args)
    text = call.args[0].obj if call.args and name in ("query", "eval") else None
    return isinstance(text, str) and ("@" in text or not isinstance(call.callee.obj, Method))


def _record(kind: type, call: Call) -> Value | None:
    """A new named tuple, or a dict or a namespace made of keywords."""
    if issubclass(kind, tuple) and "_fields" in vars(kind):
        return sequence(
            [*call.args, *(call.kwargs.get(name, CLEAN) for name in vars(kind)["_fields"][len(call.args) :])]
        )
    if call.args or kind not in (dict, SimpleNamespace):
        return None
    boxes = {name: Box(value) for name, value in call.kwargs.items()}
    return Value(held=Held(keys=boxes) if kind is dict else Held(attributes=boxes))


def with_yields(source: Value, events: Events) -> tuple[Value, Events]:
    """A generator that ran to its end is as good as a list of what it yielded."""
    if source.held and len(events.ended) == 1 and events.ended.get(source.held.call):
        return sequence(events.results, events.count).plus(source.taint), Events(events.escapes, events.draws)
    return source, events


class Library(Containers):
    def call(self, call: Call, events: Events, dropped: bool) -> Value:
        """The result of a call. `dropped` says that the story does not use it."""
        call = _bound(call)
        name, obj = name_of(call.callee), call.callee.obj
        if events.draws and name in DRAWS:
            return Value(events.draws)
        if _sees_variables(call, name) or (name == "backward" and _is_torchs(call.callee)):
            raise Lost
        if call.args:
            first, events = with_yields(call.args[0], events)
            call = replace(call, args=[first, *call.args[1:]])
        modelled = None
        if not (call.starred or events.escapes or events.results):
            if isinstance(obj, Method):
                modelled = self._method(obj.owner, name, call)
            elif obj is vars(builtins).get(name, None) and not call.kwargs:
                modelled = self._builtin(name, call.args)
            elif isinstance(obj, type):
                modelled = _record(obj, call)
        if modelled is None:
            return self._unknown(call, name, events, dropped)
        return modelled if isinstance(obj, Method) else modelled.plus(call.callee.taint)

    def _unknown(self, call: Call, name: str, events: Events, dropped: bool) -> Value:
        callee, torchs = call.callee, _is_torchs(call.callee)
        receiver = [callee.obj.owner] if isinstance(callee.obj, Method) else [callee] * is_data(callee)
        operands = receiver + call.operands
        self.meet_parts([] if torchs else operands)
        inputs = [Value(each.taint) if each.held and each.held.call in events.ended else each for each in operands]
        own = self.whole(callee) if isinstance(callee.obj, type) else callee.taint  # A class has attributes too.
        taints = [*map(self.whole, inputs + events.results), own * (not receiver), events.count]
        taint = self._passed(name, taints, torchs, events)
        for operand in operands:
            if operand.held and not self.imagining:
                operand.held.turns = None
        for target in self._targets(call, name, dropped and not torchs):
            inserted = [operand for operand in operands if operand is not target and not torchs]
            self.change(target, Value(hide(taint)).blurred(*inserted))
        if name in _SAME_MEMORY and operands and isinstance(operands[0].obj, ARRAYS):
            return Value(taint, held=Held(links=operands[0].helds, is_view=True))
        value = made(taint, inputs + events.results)
        is_new = isinstance(callee.obj, type) and not issubclass(callee.obj, ATOMS)
        return Value(taint, held=Held()) if is_new and value.held is None else value

    @staticmethod
    def _passed(name: str, taints: list[int], torchs: bool, events: Events) -> int:
        taint = union(taints)
        if name in CONVERSIONS and (events.escapes or name.endswith("_like")):
            return (escaped(taint) if name in _SMOOTH or torchs else gate(escaped(taint))) | events.escapes
        if name in _SMOOTH or (torchs and name[:1].isupper()):
            return taint | events.escapes | events.draws
        if name in _PRODUCTS:
            return scale(taints) | events.escapes
        return events.draws | (gate(scale(taints) | events.escapes) if torchs else hide(taint | events.escapes))

    @staticmethod
    def _targets(call: Call, name: str, dropped: bool) -> list[Value]:
        """The objects that the call may change."""
        targets = [call.kwargs[name] for name in ("out", "file") if name in call.kwargs]
        if isinstance(call.callee.obj, np.ufunc):
            return targets + call.args[call.callee.obj.nin :]
        targets += [call.callee] * hasattr(type(call.callee.obj), "cache_info")  # It remembers its results.
        in_place = name.endswith("_") or "inplace" in call.kwargs or (name in CHANGES and not _is_torchs(call.callee))
        if in_place or (dropped and name != "print"):
            obj = call.callee.obj
            first = [obj.owner] if isinstance(obj, Method) else [call.callee] * is_data(call.callee)
            is_builtin = isinstance(obj, Method) and (name in CHANGES or in_place)
            targets += first + ([] if is_builtin else call.args[:1] if in_place else call.operands)
        return [target for target in targets if is_data(target)]

    def _builtin(self, name: str, args: list[Value]) -> Value | None:
        if not args:
            return None
        first = args[0]
        if name in _EVALUATED and all(is_literal(arg.obj) and not self.whole(arg) for arg in args):
            return evaluated(vars(builtins)[name], *args)
        if name in ("len", "isinstance", "type"):
            size = self.size(first) if name == "len" else escaped(first.taint)
            return Value(gate(size), len(first.obj) if name == "len" and type(first.obj) in _SIZED else UNKNOWN)
        if name in ("getattr", "setattr") and isinstance(args[1].obj, str) and not args[1].taint:
            if name == "setattr":
                self.set_attribute(first, args[1].obj, args[2])
                return CLEAN
            return self.attribute(first, args[1].obj).plus(self.whole(*args[2:]))
        if name == "enumerate":
            index = Value(self.whole(*args[1:]) | self.size(first))
            return self.iterator(first, (sequence([index, value]) for value in self.turns(first)))
        if name == "zip":
            return self.iterator(first, map(sequence, zip(*map(self.turns, args), strict=True)), *args[1:])
        if name in ("list", "tuple", "reversed") and first.held and first.held.items is not None:
            values = [box.value for box in first.held.items][:: -1 if name == "reversed" else 1]
            copy = sequence(values).plus(self.around(first) | self.loose(first.held).taint)
            return self.iterator(copy) if name == "reversed" else copy
        return None

    def _method(self, owner: Value, name: str, call: Call) -> Value | None:
        held, args = owner.held, call.args
        if name == "__setattr__" and len(args) == 2:
            return self._builtin("setattr", [owner, *args])
        if isinstance(owner.obj, str) and not call.kwargs and not self.whole(owner, *args):
            return evaluated(getattr(str, name), owner, *args) if all(is_literal(a.obj) for a in args) else None
        if held is None or call.kwargs or (owner.obj is not UNKNOWN and type(owner.obj).__module__ not in _STANDARD):
            return None
        if held.keys is not None:
            return self._keyed(owner, name, args)
        return self._listed(owner, held, name, args) if held.items is not None else None

    def _keyed(self, owner: Value, name: str, args: list[Value]) -> Value | None:
        if name in ("add", "discard", "remove"):
            self.set_element(owner, args[0], CLEAN)
            self.set_element(owner, Value(obj=(name, args[0].obj)), CLEAN)  # Arms that do not both add it differ.
            return CLEAN
        if name in ("get", "setdefault"):
            found = self.element(owner, args[0])
            steering = escaped(self.whole(args[0]))
            default = self.whole(*args[1:])
            taint = found.taint | (maybe(default) if steering or escaped(found.taint) else default)
            found = replace(found, taint=taint, others=found.others + CLEAN.blurred(*args[1:]).others)
            if name == "setdefault":
                self.set_element(owner, args[0], found)
            return found
        if name in ("keys", "values", "items") and isinstance(owner.obj, dict):
            pairs = ((key, self.element(owner, key)) for key in self.turns(owner))
            picked = (sequence(pair) if name == "items" else pair[name == "values"] for pair in pairs)
            return self.iterator(owner, picked)
        return None

    def _listed(self, owner: Value, held: Held, name: str, args: list[Value]) -> Value | None:
        if name == "append":
            self.append(owner, args[0])
            return CLEAN
        if name == "copy":
            return self._builtin("list", [owner])
        adds = name in ("insert", "appendleft")
        places = args[:-1] if adds else args
        if self.imagining or owner.others or not (adds or name in ("pop", "popleft", "rotate", "reverse", "clear")):
            return None
        if all(isinstance(place.obj, int) and not place.taint for place in places):
            self.log.reads |= self.whole(owner)
            with suppress(AttributeError, IndexError):
                box = getattr(held.items, name)(
                    *[place.obj for place in places], *[Box(arg) for arg in args[-1:] * adds]
                )
                self.log.spoiled.add(held)
                return box.value.plus(owner.taint | self.loose(held).taint) if box else CLEAN
        return None


_SIZED = (list, tuple, deque, dict, set, str, range)
_STANDARD = ("builtins", "collections")


def evaluated(function: Callable[..., Any], *operands: Value) -> Value:
    """A pure function of constants, worked out so that it can serve as a key."""
    try:
        result = function(*[operand.obj for operand in operands])
    except (ArithmeticError, LookupError, TypeError, ValueError):  # A skipped arm may well fail.
        return CLEAN
    return Value(obj=result) if is_literal(result) else CLEAN
