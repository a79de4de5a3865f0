"""Calls of the story's own functions: how operands reach parameters, and what a skipped call might do."""

from __future__ import annotations

import dis
from functools import lru_cache
from inspect import CO_VARARGS, CO_VARKEYWORDS
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from causalppl.program.extraction.surroundings import closed_over, is_followed
from causalppl.program.extraction.tracing.containers import Containers, Method, sequence
from causalppl.program.extraction.tracing.frames import CONTEXT, Call, Frame
from causalppl.program.extraction.tracing.heap import CLEAN, UNKNOWN, Box, Held, Value, is_data
from causalppl.program.extraction.tracing.library import CHANGES, DRAWS, name_of
from causalppl.program.extraction.tracing.taints import Lost, hide


def code_of(callee: Value) -> tuple[CodeType | None, list[Value]]:
    """The story's code that a call would run, if that is known, with the operand that Python puts first."""
    obj, first = callee.obj, []
    if isinstance(obj, Method):
        kind = obj.owner.obj if isinstance(obj.owner.obj, type) else type(obj.owner.obj)
        is_static = any(isinstance(vars(base).get(obj.name), staticmethod) for base in kind.__mro__)
        obj, first = obj.function, [] if is_static else [obj.owner]
    elif isinstance(obj, MethodType):
        obj, first = obj.__func__, [Value(callee.taint)]
    elif isinstance(obj, type):
        obj, first = obj.__init__, [CLEAN]  # type: ignore[misc]
    elif obj is not UNKNOWN and not isinstance(obj, FunctionType) and callable(obj):
        obj, first = type(obj).__call__, [callee]
    if isinstance(obj, FunctionType):
        return obj.__code__ if is_followed(obj.__globals__) else None, first
    return callee.held.code if callee.held and obj is UNKNOWN else None, first


def bind(heap: Containers, frame: Frame, call: Call | None, operands: list[Value]) -> None:
    """Give a new frame its parameters: from a call of this very code, or else from any of these operands."""
    code = frame.code.code
    count = code.co_argcount + code.co_kwonlyargcount
    names = code.co_varnames[: count + bool(code.co_flags & CO_VARARGS) + bool(code.co_flags & CO_VARKEYWORDS)]
    function = _closure(heap, frame, [call.callee] if call else operands)
    spare = Value(heap.whole(Value(others=function.links)))  # the defaults
    given: dict[str, Value] = {}
    if call and not call.starred:
        args = code_of(call.callee)[1] + call.args
        given = dict(zip(names[: code.co_argcount], args, strict=False))
        given |= {name: value for name, value in call.kwargs.items() if name in names[:count]}
        if code.co_flags & CO_VARARGS:
            given[names[count]] = sequence(args[code.co_argcount :])
        if code.co_flags & CO_VARKEYWORDS:
            keys = {name: Box(value) for name, value in call.kwargs.items() if name not in names[:count]}
            given[names[-1]] = Value(held=Held(keys=keys))
    elif names:
        operands = [call.callee, *call.operands] if call else operands
        operands = [each.obj.owner if isinstance(each.obj, Method) else each for each in operands]
        real = frame.real.f_locals
        given = {name: each for name in names for each in operands if each.held and each.obj is real.get(name)}
        others = [each for each in operands if all(each is not value for value in given.values())]
        spare = Value(
            spare.taint | hide(heap.whole(*(operands if len(given) < len(names) - 1 else others or operands)))
        )
    frame.boxes.update({name: Box(given.get(name, spare)) for name in names})


def _closure(heap: Containers, frame: Frame, callees: list[Value]) -> Held:
    """Give a frame the variables of its closure, and return the function."""
    code, made = frame.code.code, heap.closures[id(frame.code.code)]
    if len(made) > 1:
        direct = [each.held for each in callees if each.held and each.held.code is code]
        direct = [held for held in direct if held and held.call is None]
        near = direct or [h for h in heap.within(h for each in callees for h in each.helds) if h.code is code]
        made = [held for held in near if held.call is None and len(held.attributes) >= len(code.co_freevars)] or made
    for name in code.co_freevars:
        boxes = list({held.attributes[name]: None for held in made})
        if len(boxes) > 1 and name in _rebound(code):
            raise Lost
        if len(boxes) > 1:
            boxes = [Box(Value(CLEAN.blurred(*[box.value for box in boxes]).taint), shared=True)]
        frame.boxes[name] = boxes[0] if boxes else heap.outside.attributes.setdefault(name, Box(shared=True))
    return Held(links=tuple(link for held in made for link in held.links))


def imagine_call(heap: Containers, call: Call) -> None:
    """Log what a call in a skipped arm might do, beyond using its operands as a library's would."""
    callee, code = call.callee, code_of(call.callee)[0]
    if code is None and (callee.obj is CONTEXT or name_of(callee)) and not _has_code(heap, call.operands):
        unseen_method = isinstance(callee.obj, Method) and callee.obj.owner.obj is UNKNOWN and callee.others
        heap.log.draws |= name_of(callee) in (*DRAWS, "parameter")
        if name_of(callee) in DRAWS and isinstance(callee.obj, FunctionType):
            _note_site(heap, call, direct=True)
        if not (unseen_method and any(held.attributes for held in heap.within(callee.others))):
            return
    heap.log.draws = True
    values = [callee, *call.operands]
    codes, scopes = _reachable(heap, values)
    heap.log.reads |= heap.whole(*values, *scopes, Value(others=() if code else (heap.outside,)))
    if code and any(step.argval in DRAWS for step in _instructions(code) if step.opname.startswith("LOAD")):
        _note_site(heap, call, direct=False)
    rebound = {name for each in codes for name in _rebound(each)}
    for held in heap.within(held for value in [*values, Value(held=heap.outside)] for held in value.helds):
        for name in rebound if held.code or held is heap.outside or held in heap.outside.links else ():
            if box := held.attributes.get(name) or (held.keys or {}).get(name):
                heap.log.boxes.setdefault(box, box.value)
    if not codes or any(map(_changes_objects, codes)):
        data = [value for value in values + scopes if is_data(value) or (value.held and value.held.code)]
        heap.spoil(heap.changeable(held for value in data for held in value.helds), CLEAN)


def _note_site(heap: Containers, call: Call, direct: bool) -> None:
    name = call.args[0].obj if call.args else None
    heap.log.sites.update([(name if isinstance(name, str) else None, direct)] * heap.sure)


def _has_code(heap: Containers, operands: list[Value]) -> bool:
    return any(each.held and (each.held.code or any(link.code for link in each.held.links)) for each in operands)


def _reachable(heap: Containers, values: list[Value]) -> tuple[list[CodeType], list[Value]]:
    """The story's functions that these values might call, and the objects that those name outside of the run."""
    codes = {id(held.code): held.code for held in heap.within(h for v in values for h in v.helds) if held.code}
    found: dict[int, Value] = {}
    pending: list[Any] = [value.obj.owner.obj if isinstance(value.obj, Method) else value.obj for value in values]
    scopes = [scope for scope in heap.scopes.values() if is_followed(scope)]
    pending += [scope[name] for code in codes.values() for name in _names(code) for scope in scopes if name in scope]
    while pending:
        item = pending.pop()
        if id(item) in found or item is UNKNOWN or isinstance(item, ModuleType):
            continue
        heap.spend(1)
        found[id(item)] = heap.know(CLEAN, item)
        if isinstance(item, FunctionType):
            if is_followed(item.__globals__):
                codes[id(item.__code__)] = item.__code__
                scope = heap.scope(item.__globals__)
                named = [heap.element(scope, Value(obj=name)) for name in _names(item.__code__) if name in scope.obj]
                found.update({id(value): value for value in named})
                pending += [value.obj for value in named] + closed_over(item)
        else:
            kind = item if isinstance(item, type) else type(item)
            pending += [member for base in kind.__mro__ for member in _own(base)]
    return list(codes.values()), [value for value in found.values() if not isinstance(value.obj, ModuleType)]


@lru_cache(maxsize=256)
def _own(kind: type) -> list[FunctionType]:
    members = [
        getattr(m, "__func__", m) if isinstance(m, staticmethod | classmethod) else m for m in vars(kind).values()
    ]
    return [m for m in members if isinstance(m, FunctionType) and is_followed(m.__globals__)]


@lru_cache(maxsize=1024)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    """Those of a function and of all that are nested in it."""
    nested = [step for part in code.co_consts if isinstance(part, CodeType) for step in _instructions(part)]
    return [*dis.get_instructions(code), *nested]


def _names(code: CodeType) -> set[str]:
    return {step.argval for step in _instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}


def _rebound(code: CodeType) -> set[str]:
    """The variables outside of a function that it may set."""
    stores = {step.argval for step in _instructions(code) if step.opname in ("STORE_DEREF", "STORE_GLOBAL")}
    return stores - set(code.co_cellvars)


def _changes_objects(code: CodeType) -> bool:
    return any(
        step.opname.endswith(("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "DELETE_ATTR", "DELETE_SUBSCR"))
        or (step.opname == "BINARY_OP" and step.argrepr.endswith("="))
        or (step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL") and _is_change(step.argval))
        for step in _instructions(code)
    )


def _is_change(name: str) -> bool:
    return name in (*CHANGES, "__setattr__", "__setitem__") or (name.endswith("_") and not name.endswith("__"))
