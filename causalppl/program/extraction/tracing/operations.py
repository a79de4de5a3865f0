"""Models of the instructions that build, index, combine and compare values."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable
from dis import Instruction
from typing import Any

from causalppl.program.extraction.tracing.containers import is_literal, made, sequence
from causalppl.program.extraction.tracing.frames import Events, Frame
from causalppl.program.extraction.tracing.heap import ARRAYS, CLEAN, UNKNOWN, Held, Value
from causalppl.program.extraction.tracing.library import Library, evaluated
from causalppl.program.extraction.tracing.steps import NOTHING, effect_of, happened, models, truth
from causalppl.program.extraction.tracing.taints import escaped, gate, hide, scale
from causalppl.program.tape.nodes import union

_OPERATORS = {
    **{"+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv, "%": operator.mod},
    **{"==": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
}


def _key(parts: list[Value], events: Events, build: Callable[..., Any] = slice) -> Value:
    """A key of several parts, or of one."""
    taint = events.escapes | union(part.taint for part in parts)
    known = all(is_literal(part.obj) for part in parts)
    return Value(taint, build(*[part.obj for part in parts]) if known else UNKNOWN)


@models("BINARY_SUBSCR|BINARY_SLICE")
def _element(heap: Library, frame: Frame, instruction: Instruction, events: Events) -> None:
    owner, *parts = frame.pop(1 - effect_of(frame))
    key = parts[0].plus(events.escapes) if len(parts) == 1 else _key(parts, events)
    value = heap.element(owner, key)
    if events.results:  # A method of the story's ran, or the factory of a defaultdict.
        value = value.plus(heap.whole(*events.results)) if isinstance(owner.obj, defaultdict) else events.results[-1]
    frame.stack.append(value.plus(owner.taint | events.draws))


@models("STORE_SUBSCR|STORE_SLICE")
def _set_element(heap: Library, frame: Frame, instruction: Instruction, events: Events) -> None:
    value, owner, *parts = frame.pop(-effect_of(frame))
    key = parts[0] if len(parts) == 1 else _key(parts, NOTHING)
    steering = events.escapes if not is_literal(key.obj) else 0  # Otherwise an array made a number of the value.
    heap.set_element(owner, key.plus(steering), value.plus(events.escapes))


@models("DELETE_SUBSCR")
def _delete_element(heap: Library, frame: Frame, instruction: Instruction, events: Events) -> None:
    owner, key = frame.pop(2)
    heap.change(owner, Value(gate(heap.whole(key) | events.escapes)))


@models("BUILD_(LIST|TUPLE|SLICE|STRING)|FORMAT_.*|CONVERT_VALUE|UNARY_NEGATIVE")
def _build(heap: Library, frame: Frame, instruction: Instruction, events: Events) -> None:
    name, parts = instruction.opname, frame.pop(1 - effect_of(frame))
    if name == "BUILD_SLICE":
        value = _key(parts, events)
    elif name in ("BUILD_LIST", "BUILD_TUPLE"):
        value = sequence(parts)
        value.obj = _key(parts, events, lambda *objects: objects).obj if name == "BUILD_TUPLE" else UNKNOWN
    elif (taint := heap.whole(*parts) | happened(heap, events)) or not all(is_literal(part.obj) for part in parts):
        value = Value(taint if name == "UNARY_NEGATIVE" else gate(taint))
    else:
        converts = name == "CONVERT_VALUE" or (name == "FORMAT_VALUE" and (instruction.arg or 0) & 3)
        builders = {"UNARY_NEGATIVE": operator.neg, "BUILD_STRING": lambda *texts: "".join(texts)}
        value = CLEAN if converts else evaluated(builders.get(name, format), *parts)
    frame.stack.append(value)


@models("BUILD_(MAP|CONST_KEY_MAP|SET)")
def _build_keyed(heap: Library, frame: Frame, instruction: Instruction, events: Events) -> None:
    parts, owner = frame.pop(1 - effect_of(frame)), Value(held=Held(keys={}))
    if instruction.opname == "BUILD_CONST_KEY_MAP":
        keys, values = [Value(obj=key) for key in parts[-1].obj], parts[:-1]
    else:
        keys, values = (parts[::2], parts[1::2]) if instruction.opname == "BUILD_MAP" else (parts, [CLEAN] * len(parts))
    for key, value in zip(keys, values, strict=True):
        heap.set_element(owner, key, value)
    frame.stack.append(owner)


@models("LIST_APPEND|LIST_EXTEND|SET_ADD|SET_UPDATE|MAP_ADD|DICT_UPDATE|DICT_MERGE")
def _add(heap: Library, frame: Frame, instruction: Instruction, events: Events) -> None:
    parts = frame.pop(-effect_of(frame))
    owner, name = frame.stack[-instruction.argval], instruction.opname
    if name == "LIST_APPEND":
        heap.append(owner, parts[0])
    elif name.endswith("_ADD"):
        heap.set_element(owner, parts[0], parts[1] if name == "MAP_ADD" else CLEAN)
    else:
        _extend(heap, owner, parts[0].plus(happened(heap, events)))


def _extend(heap: Library, owner: Value, more: Value) -> None:
    ours, theirs = owner.held or Held(), more.held or Held()
    if ours.items is not None and theirs.items is not None and not heap.size(more):
        for position in range(len(theirs.items)):
            heap.append(owner, heap.element(more, Value(obj=position)))
    elif ours.keys is not None and type(more.obj) is dict and heap.has_fixed_keys(more):
        for key in more.obj:
            heap.set_element(owner, Value(obj=key), heap.element(more, Value(obj=key)))
    else:
        heap.change(owner, Value(heap.whole(more), others=more.helds))
        ours.items = ours.items if heap.imagining else None


@models("BINARY_OP|COMPARE_OP")
def _binary(heap: Library, frame: Frame, instruction: Instruction, events: Events) -> None:
    symbol = instruction.argrepr.removeprefix("bool(").removesuffix(")")
    if symbol == "[]":
        return _element(heap, frame, instruction, events)
    in_place = instruction.opname == "BINARY_OP" and symbol.endswith("=")
    symbol, (left, right) = symbol[: len(symbol) - in_place], frame.pop(2)
    if symbol == "+" and left.held and left.held.items is not None and not heap.imagining:
        grows = in_place and not isinstance(left.obj, tuple)
        value = left if grows else heap.element(left, Value(obj=slice(None)))
        if right.held and right.held.items is not None and value.held and value.held.items is not None:
            _extend(heap, value, right)
            return frame.stack.append(value)
    value = _combined(heap, symbol, left, right, events)
    if in_place and left.helds and not isinstance(left.obj, tuple):
        heap.change(left, value)
    return frame.stack.append(value)


def _combined(heap: Library, symbol: str, left: Value, right: Value, events: Events) -> Value:
    taints = [heap.whole(left), heap.whole(right)]
    total, numbers = taints[0] | taints[1], [isinstance(each.obj, int | float) for each in (left, right)]
    if not total and symbol in _OPERATORS and is_literal(left.obj) and is_literal(right.obj):
        return evaluated(_OPERATORS[symbol], left, right) if symbol != "*" or all(numbers) else CLEAN
    if symbol in ("*", "@") or (symbol == "/" and not taints[1]):
        total = scale(taints)
    elif symbol not in ("+", "-"):
        total = gate(total)
    plain = all(each.held is None or isinstance(each.obj, ARRAYS) for each in (left, right))
    total = hide(total | happened(heap, events)) if events is not NOTHING else total
    return Value(total) if plain else made(total, [left, right])


@models("CONTAINS_OP")
def _contains(heap: Library, frame: Frame, instruction: Instruction, events: Events) -> None:
    key, owner = frame.pop(2)
    found = heap.element(owner, key) if owner.held and owner.held.keys is not None else owner
    frame.stack.append(Value(hide(heap.whole(key, found) | happened(heap, events))))


@models("IS_OP|UNARY_NOT|TO_BOOL")
def _test(heap: Library, frame: Frame, instruction: Instruction, events: Events) -> None:
    first, *second = frame.pop(1 - effect_of(frame))
    frame.stack.append(Value(gate(escaped(first.taint | second[0].taint) if second else truth(heap, first, events))))
