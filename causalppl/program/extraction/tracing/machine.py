"""Run an instruction on shadows, with the models of those that handle variables, iteration and calls.

The stack's depth is known beforehand, so an instruction that only pops needs no model.
"""

from __future__ import annotations

import re
from dis import Instruction
from functools import cache, cached_property
from inspect import CO_GENERATOR
from types import CodeType

from causalppl.program.extraction.tracing import operations  # noqa: F401 (It adds its models.)
from causalppl.program.extraction.tracing.code import names_of
from causalppl.program.extraction.tracing.containers import Method, Super, made, sequence
from causalppl.program.extraction.tracing.frames import CONTEXT, NULL, Call, Events, Frame
from causalppl.program.extraction.tracing.functions import code_of, imagine_call
from causalppl.program.extraction.tracing.heap import CLEAN, UNKNOWN, Held, Value
from causalppl.program.extraction.tracing.library import CONVERSIONS, DRAWS, Library, name_of, with_yields
from causalppl.program.extraction.tracing.steps import NOTHING, effect_of, happened, model_for, models, truth
from causalppl.program.extraction.tracing.taints import escaped, gate, hide


def step(heap: Library, frame: Frame, index: int) -> None:
    """Model an instruction that has run, or that a skipped arm would run."""
    instruction = frame.code.instructions[index]
    model_for(instruction.opname)(heap, frame, instruction, frame.events or NOTHING)


def condition(heap: Library, frame: Frame, index: int) -> int:
    """The taint that decides where a test or a loop goes on. It is asked before `step`."""
    name, top, events = frame.code.instructions[index].opname, frame.stack[-1], frame.events or NOTHING
    if name in ("FOR_ITER", "SEND"):
        return gate(heap.size(top) | events.count)
    return gate(escaped(top.taint) if "NONE" in name else truth(heap, top, events))


@models(r"(POP_|JUMP|RETURN|RAISE|RERAISE|END_FOR|DELETE_(FAST|NAME|DEREF|GLOBAL)|YIELD|SETUP|COPY_FREE).*")
@models("NOP|RESUME|PRECALL|MAKE_CELL|NOT_TAKEN")
def _pass(heap: Library, frame: Frame, instruction: Instruction, events: Events) -> None:
    if instruction.opname == "RETURN_CONST":
        frame.stack.append(CLEAN)


@models("LOAD_CONST|LOAD_SMALL_INT")
def _constant(heap: Library, frame: Frame, instruction: Instruction, events: Events) -> None:
    frame.stack.append(Value(obj=instruction.argval))


@models("PUSH_NULL|LOAD_CLOSURE|LOAD_BUILD_CLASS|LOAD_ASSERTION_ERROR|LOAD_COMMON_CONSTANT|LOAD_LOCALS")
def _blank(heap: Library, frame: Frame, instruction: Instruction, events: Events) -> None:
    frame.stack.append(NULL if instruction.opname == "PUSH_NULL" else CLEAN)


@models("KW_NAMES")
def _keywords(heap: Library, frame: Frame, instruction: Instruction, events: Events) -> None:
    frame.keywords = frame.code.code.co_consts[instruction.arg or 0]


@models("COPY|SWAP")
def _shuffle(heap: Library, frame: Frame, instruction: Instruction, events: Events) -> None:
    stack, other = frame.stack, -instruction.argval
    if instruction.opname == "COPY":
        stack.append(stack[other])
    else:
        stack[-1], stack[other] = stack[other], stack[-1]


@models(r"(LOAD|STORE)_(FAST|DEREF|NAME|GLOBAL).*")
def _variable(heap: Library, frame: Frame, instruction: Instruction, events: Events) -> None:
    code, opname = frame.code.code, instruction.opname
    for action, name in zip(_actions(opname), names_of(instruction), strict=False):
        is_global = "GLOBAL" in opname or ("NAME" in opname and action == "LOAD" and name not in frame.boxes)
        if action == "STORE":
            [value] = frame.pop(1)
            if is_global:
                heap.set_element(heap.scope(frame.real.f_globals), Value(obj=name), value)
            else:
                heap.write(frame.box(name), value)
            frame.imagined.update({name: value} if heap.imagining else {})
        elif "FAST" in opname and (name in code.co_cellvars or name in code.co_freevars):
            frame.stack.append(CLEAN)  # It is the cell, on its way into a closure.
        else:
            frame.stack += [NULL] * ("GLOBAL" in opname and effect_of(frame) == 2)
            frame.stack.append(frame.imagined.get(name) or (_global if is_global else _local)(heap, frame, name))


@cache
def _actions(opname: str) -> list[str]:
    return re.findall("LOAD|STORE", opname)


def _local(heap: Library, frame: Frame, name: str) -> Value:
    box = frame.box(name)
    stale = box.value.obj is UNKNOWN or box.shared or name in frame.code.code.co_freevars
    return heap.read(box, frame.real.f_locals.get(name, UNKNOWN) if stale else UNKNOWN)


def _global(heap: Library, frame: Frame, name: str) -> Value:
    if name not in frame.real.f_globals and name in frame.real.f_builtins:
        return Value(obj=frame.real.f_builtins[name])
    return heap.element(heap.scope(frame.real.f_globals), Value(obj=name))


@models("LOAD_ATTR|LOAD_METHOD")
def _attribute(heap: Library, frame: Frame, instruction: Instruction, events: Events) -> None:
    _load_attribute(heap, frame, instruction.argval, effect_of(frame), events)


def _load_attribute(heap: Library, frame: Frame, name: str, called: int, events: Events) -> None:
    [owner] = frame.pop(1)
    value = events.results[-1].plus(owner.taint) if events.results else heap.attribute(owner, name)
    if events.results and isinstance(getattr(type(owner.obj), name, None), cached_property):
        heap.set_attribute(owner, name, value)
    if isinstance(value.obj, Method) and not called and not callable(value.obj.function):
        value = Value(heap.whole(owner), others=owner.helds)  # It is data that some library keeps.
    frame.stack += [NULL] * called + [value.plus(events.escapes | events.draws)]


@models("LOAD_SUPER_ATTR")
def _inherited(heap: Library, frame: Frame, instruction: Instruction, events: Events) -> None:
    _, kind, owner = frame.pop(3)
    frame.stack.append(Value(obj=Super(owner, kind.obj)))
    _load_attribute(heap, frame, instruction.argval, effect_of(frame) + 2, events)


def _super(heap: Library, frame: Frame, call: Call) -> Value:
    kind, owner = call.args or [_local(heap, frame, name) for name in ("__class__", frame.code.code.co_varnames[0])]
    return Value(owner.taint, Super(owner, kind.obj), others=owner.helds)


@models("STORE_ATTR|DELETE_ATTR")
def _set_attribute(heap: Library, frame: Frame, instruction: Instruction, events: Events) -> None:
    *value, owner = frame.pop(-effect_of(frame))
    heap.set_attribute(owner, instruction.argval, (value[0] if value else CLEAN).plus(events.escapes))


@models("GET_ITER|GET_YIELD_FROM_ITER")
def _iterate(heap: Library, frame: Frame, instruction: Instruction, events: Events) -> None:
    [source] = frame.pop(1)
    frame.stack.append(heap.iterator(events.results[-1] if events.results else source).plus(events.escapes))


@models("FOR_ITER")
def _turn(heap: Library, frame: Frame, instruction: Instruction, events: Events) -> None:
    source = frame.stack[-1]
    if source.held and source.held.call in events.ended and events.results:
        frame.stack.append(events.results[-1].plus(source.taint))
    else:
        frame.stack.append(next(heap.turns(source)).plus(source.taint | happened(heap, events)))


@models("SEND")
def _send(heap: Library, frame: Frame, instruction: Instruction, events: Events) -> None:
    """When `yield from` ends, its result is in one slot or the other, by the version of Python."""
    source, sent = frame.pop(2)
    value = made(hide(heap.whole(source, sent) | happened(heap, events)), [source, sent, *events.results])
    frame.stack += [source.plus(events.returned), value.plus(events.returned)]


@models("UNPACK_SEQUENCE")
def _unpack(heap: Library, frame: Frame, instruction: Instruction, events: Events) -> None:
    source, events = with_yields(frame.pop(1)[0], events)
    turns, more = heap.turns(source), happened(heap, events)
    frame.stack += [next(turns).plus(more) for _ in range(instruction.argval)][::-1]


@models("UNPACK_EX")
def _unpack_some(heap: Library, frame: Frame, instruction: Instruction, events: Events) -> None:
    [source] = frame.pop(1)
    if (
        source.held
        and source.held.items is not None
        and events is NOTHING
        and not (heap.imagining or heap.size(source))
    ):
        parts = [heap.element(source, Value(obj=position)) for position in range(len(source.held.items))]
        start, stop = instruction.argval % 256, len(parts) - instruction.argval // 256
        frame.stack += [*parts[:start], sequence(parts[start:stop]), *parts[stop:]][::-1]
    else:
        part = Value(heap.whole(source) | happened(heap, events), others=source.helds)
        frame.stack += [part] * (effect_of(frame) + 1)


@models("MAKE_FUNCTION|SET_FUNCTION_ATTRIBUTE")
def _function(heap: Library, frame: Frame, instruction: Instruction, events: Events) -> None:
    *defaults, last = frame.pop(1 - effect_of(frame))
    held = last.held or Held()
    if isinstance(last.obj, CodeType):
        held = Held(code=last.obj, attributes={name: frame.box(name) for name in last.obj.co_freevars})
        heap.closures[id(last.obj)].append(held)
    held.links += tuple(inner for default in defaults for inner in default.helds)
    frame.stack.append(Value(held=held))


@models("BEFORE_WITH|LOAD_SPECIAL")
def _enter(heap: Library, frame: Frame, instruction: Instruction, events: Events) -> None:
    [manager] = frame.pop(1)
    taint = hide(heap.whole(manager) | happened(heap, events))
    frame.stack += [Value(taint, CONTEXT), made(taint, [manager, *events.results])]


@models("CALL|CALL_KW|CALL_FUNCTION_EX")
def _call(heap: Library, frame: Frame, instruction: Instruction, events: Events) -> None:
    call = frame.call()
    assert call is not None and frame.index is not None
    code = code_of(call.callee)[0]
    if events.direct:
        value = events.results[-1]
    elif call.callee.obj is super:
        value = _super(heap, frame, call)
    elif code and code.co_flags & CO_GENERATOR and not heap.imagining:
        parts = call.callee.blurred(*call.operands)
        value = Value(call.callee.taint, held=Held(code=code, call=call, links=parts.others))
    else:
        if heap.imagining:
            imagine_call(heap, call)
        dropped = frame.code.instructions[frame.index + 1].opname == "POP_TOP"
        value = CLEAN if call.callee.obj is CONTEXT and dropped else heap.call(call, events, dropped and not code)
    frame.keywords = ()
    frame.pop(1 - effect_of(frame))
    origin = _origin(call, code is not None and (heap.imagining or bool(value.origin)))
    frame.stack.append(Value(value.taint, value.obj, value.held, value.others, origin))


def _origin(call: Call, by_helper: bool) -> tuple[str, ...]:
    name, obj = name_of(call.callee), call.callee.obj
    first = obj.owner if isinstance(obj, Method) and name in CONVERSIONS else call.args[0] if call.args else CLEAN
    if (by_helper or name in DRAWS) and isinstance(first.obj, str):
        return () if first.taint or call.callee.taint else (name, first.obj)
    return (*first.origin, name) if first.origin and name in CONVERSIONS else ()
