"""The shadow of one call of a function of the story."""

from __future__ import annotations

from dataclasses import dataclass, field
from types import FrameType

from causalppl.program.extraction.tracing.code import Code
from causalppl.program.extraction.tracing.heap import Box, Held, Value

#: The empty slot beside a callable.
NULL = Value()
#: What stays on the stack while the body of a `with` runs has this as its `obj`.
CONTEXT = object()


@dataclass(slots=True, eq=False)
class Call:
    callee: Value
    args: list[Value]
    kwargs: dict[str, Value]
    #: Whether some of `args` are to be unpacked in a way that is not known.
    starred: bool = False

    @property
    def operands(self) -> list[Value]:
        return [*self.args, *self.kwargs.values()]


def _unpacked(callee: Value, args: Value, kwargs: Value | None = None) -> Call | None:
    """The call `callee(*args, **kwargs)`, if each of its operands has a shadow of its own."""
    positional, named = _plain(args), _plain(kwargs) if kwargs else Held(keys={})
    if not positional or positional.items is None or not named or named.keys is None:
        return None
    return Call(callee, [box.value for box in positional.items], {key: box.value for key, box in named.keys.items()})


def _plain(value: Value) -> Held | None:
    held = value.held
    return None if not held or value.taint or value.others or held.rest or held.size or held.links else held


@dataclass(slots=True)
class Events:
    """What happened while one instruction ran."""

    escapes: int = 0
    draws: int = 0
    #: What functions of the story returned or yielded to it, and the taint of how often they yielded.
    results: list[Value] = field(default_factory=list)
    count: int = 0
    #: The taint of what generators returned to it as they ended.
    returned: int = 0
    #: The frames that it ran, each with whether it came to its end.
    ended: dict[Frame, bool] = field(default_factory=dict)
    #: Whether it called a function of the story itself, with no library in between.
    direct: bool = False


@dataclass(slots=True, eq=False)
class Frame:
    real: FrameType
    code: Code
    boxes: dict[str, Box] = field(default_factory=dict)
    stack: list[Value] = field(default_factory=list)
    #: The instruction that is running. It is modelled once it has run.
    index: int | None = None
    events: Events | None = None
    keywords: tuple[str, ...] = ()
    #: Whether the last event was that of a prefix, after which some versions of Python report the instruction again.
    prefixed: bool = False
    #: For a generator, the taint of the tests that decide whether it yields.
    count: int = 0
    #: While a skipped arm is read, the variables that it sets.
    imagined: dict[str, Value] = field(default_factory=dict)

    @property
    def opname(self) -> str:
        return self.code.instructions[self.index].opname if self.index is not None else ""

    def box(self, name: str) -> Box:
        return self.boxes.get(name) or self.boxes.setdefault(name, Box())

    def pop(self, count: int) -> list[Value]:
        start = max(0, len(self.stack) - count)
        taken, self.stack[start:] = self.stack[start:], []
        return [Value()] * (count - len(taken)) + taken

    def resize(self, depth: int) -> None:
        self.stack[depth:] = [Value()] * (depth - len(self.stack))

    def operands(self) -> list[Value]:
        """What the running instruction has taken from the stack, or a little more."""
        count = 1 - self.code.effect(self.index) if self.index is not None else 0
        stores = self.opname.startswith(("STORE", "DELETE"))
        return [value for value in self.stack[-max(1, count - stores) :] if value is not NULL]

    def call(self) -> Call | None:
        """The running instruction, if it is a call."""
        name = self.opname
        if name not in ("CALL", "CALL_KW", "CALL_FUNCTION_EX"):
            return None
        callee, *args = self.operands() or [Value()]
        if name == "CALL_FUNCTION_EX":
            return _unpacked(callee, *args) or Call(callee, args, {}, starred=True)
        keywords = args.pop().obj if name == "CALL_KW" else self.keywords
        split = len(args) - len(keywords)
        return Call(callee, args[:split], dict(zip(keywords, args[split:], strict=True)))
