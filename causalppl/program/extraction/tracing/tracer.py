"""Python's trace hook, which drives the shadows and notes what reaches each draw."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from inspect import CO_GENERATOR, CO_OPTIMIZED
from types import FrameType
from typing import Any, NamedTuple

from causalppl.program.extraction.surroundings import is_followed
from causalppl.program.extraction.tracing import arms, machine
from causalppl.program.extraction.tracing.arms import Region
from causalppl.program.extraction.tracing.code import Code, read_code
from causalppl.program.extraction.tracing.frames import CONTEXT, Call, Events, Frame
from causalppl.program.extraction.tracing.functions import bind, code_of
from causalppl.program.extraction.tracing.heap import CLEAN, UNKNOWN, Effects, Value
from causalppl.program.extraction.tracing.library import EXHAUSTIVE, Library, name_of
from causalppl.program.extraction.tracing.taints import (
    DRAWN,
    PLAIN,
    Escape,
    Lost,
    Sources,
    escaped,
    gate,
    hidden,
    maybe,
)


class Bound(NamedTuple):
    """What reaches one draw in one run."""

    taint: int
    #: The earlier draws that the run vouches for: if one of these is not in `taint`, it is no parent in any run.
    judged: int


class Skipped(NamedTuple):
    """What looks like a draw, in an arm that a run skipped."""

    arm: object
    condition: int
    name: str | None
    #: Whether it calls Pyro itself, so that `name` is the variable's.
    direct: bool


def _may_swallow_errors(frame: Frame) -> bool:
    """Whether it is a context manager of the story's that makes a `with` act as a `try`."""
    real = frame.real
    if real.f_code.co_flags & CO_GENERATOR:
        return bool(frame.code.handler and real.f_back and real.f_back.f_globals is vars(contextlib))
    return real.f_code.co_name == "__exit__" and frame.code.returns_something


class Tracer:
    """Follows one run. If it loses track, all that came before a draw counts as reaching it."""

    def __init__(self, sources: Sources) -> None:
        self.bounds: dict[str, Bound] = {}
        #: All that some test or lookup has used.
        self.tested = 0
        #: The arms that tests took, and the draws in those that they skipped.
        self.taken: set[object] = set()
        self.skipped: list[Skipped] = []
        self._sources, self._heap = sources, Library()
        self._frames: list[Frame] = []
        self._suspended: dict[FrameType, tuple[Frame, list[Region]]] = {}
        self._regions: list[Region] = []
        self._codes: dict[int, Code] = {}
        self._escapes = self._draws = self._judged = 0
        self._lost = self._heard = False

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        previous = sys.gettrace()
        sys._getframe().f_trace_opcodes = True  # Python 3.12 reports instructions only if some frame asked beforehand.
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(previous)
            self._frames.clear()
            self._suspended.clear()
            self._regions.clear()
            self._heap = Library()  # It holds on to every object of the run.

    def escape(self, escape: Escape) -> None:
        taint = self._sources.taint(escape, PLAIN)
        self._escapes |= taint
        if self._frames:
            self._events(self._frames[-1]).escapes |= taint

    def draw(self, name: str) -> None:
        own = self._sources.taint(name, DRAWN)
        self._attempt(self._bound, name, own)
        if self._lost or not self._heard:
            self.bounds[name] = Bound(self._draws | (self._escapes and gate(self._escapes) | maybe(self._draws)), 0)
        self.tested |= hidden(self.bounds[name].taint)
        self._draws |= own

    def _bound(self, name: str, own: int) -> None:
        taint = gate(self._heap.nowhere.rest)
        for region in self._regions:
            taint |= region.control if region.skipped.draws else gate(region.condition)
        for frame in self._frames:
            for value in frame.stack:
                taint |= escaped(value.taint) if value.obj is CONTEXT else 0
        if self._frames:
            events = self._events(frame := self._frames[-1])
            taint |= self._heap.whole(*frame.operands(), *events.results) | events.escapes
            events.draws |= own
        self.bounds[name] = Bound(taint, self._judged)
        # A skipped arm may draw this variable too, and then use it in ways that this run cannot tell.
        self._judged |= 0 if any(region.condition and region.skipped.draws for region in self._regions) else own

    def _attempt(self, action: Callable[..., None], *arguments: Any) -> None:
        if not self._lost:
            try:
                action(*arguments)
            except Exception:  # The story must not see it. Losing track costs spare edges only.
                self._lost = True

    def _on_call(self, real: FrameType, event: str, argument: object) -> Any:
        if self._lost or not is_followed(real.f_globals):
            return None
        real.f_trace = self._on_event
        real.f_trace_lines, real.f_trace_opcodes = False, True
        self._attempt(self._enter, real)
        return self._on_event

    def _on_event(self, real: FrameType, event: str, argument: object) -> Any:
        if self._lost:
            real.f_trace_opcodes = False
        elif event == "opcode":
            self._attempt(self._advance, real)
        elif event == "return":
            self._attempt(self._leave, argument)
        return self._on_event

    @staticmethod
    def _events(frame: Frame) -> Events:
        frame.events = frame.events or Events()
        return frame.events

    def _enter(self, real: FrameType) -> None:
        caller = self._frames[-1] if self._frames else None
        call, operands = (caller.call(), caller.operands()) if caller else (None, [])
        is_generator = bool(real.f_code.co_flags & CO_GENERATOR)
        direct = bool(call and caller and real.f_back is caller.real and code_of(call.callee)[0] is real.f_code)
        if real in self._suspended:
            frame, regions = self._suspended.pop(real)
            frame.stack[-1] = self._sent(caller, call) if caller else CLEAN
        else:
            frame, regions = self._new_frame(real, call if direct else None, operands), []
        self._frames.append(frame)
        if caller:
            events = self._events(caller)
            events.direct = direct and not is_generator
            self._called(frame, call, operands, events)
        for region in regions:
            self._open(region)

    @staticmethod
    def _sent(caller: Frame, call: Call | None) -> Value:
        """What a generator's `yield` gives as it goes on."""
        if call and name_of(call.callee) == "send":
            return CLEAN.blurred(*call.operands)
        return caller.stack[-1].blurred() if caller.opname == "SEND" else CLEAN

    def _new_frame(self, real: FrameType, call: Call | None, operands: list[Value]) -> Frame:
        code = real.f_code
        if id(code) not in self._codes:  # Code objects hash by their whole content, which is slow for long ones.
            self._codes[id(code)] = read_code(code)
        frame = Frame(real, self._codes[id(code)])
        if _may_swallow_errors(frame):
            raise Lost
        if code.co_flags & CO_GENERATOR:
            near = [each.held for each in operands if each.held and each.held.code is code]
            near = near or list(self._heap.within(held for each in operands for held in each.helds))
            waiting = [held for held in near if held.code is code and isinstance(held.call, Call)]
            if len(waiting) == 1:
                call, waiting[0].call = waiting[0].call, frame
        bind(self._heap, frame, call, operands)
        return frame

    def _called(self, frame: Frame, call: Call | None, operands: list[Value], events: Events) -> None:
        """Whether a function runs at all may depend on which one was picked, or on what a library has seen so far."""
        heap, condition = self._heap, escaped(operands[0].taint) if operands else 0
        skipped = Effects(draws=True)
        if call and condition and events.direct:
            skipped = arms.imagine_instead(heap, call)
        elif call and not events.direct and name_of(call.callee) not in EXHAUSTIVE:
            condition |= escaped(heap.whole(*events.results) | events.escapes)
        if condition:
            self._open(Region(frame, None, condition, skipped, is_own=False))

    def _advance(self, real: FrameType) -> None:
        frame, self._heard = self._frames[-1], True
        code, last = frame.code, frame.index
        index, repeated = code.index[real.f_lasti], frame.prefixed
        frame.prefixed = real.f_lasti in code.prefixes
        if repeated and index == last:
            return
        self._heap.spend(4)
        if last is not None and index in code.next[last]:  # Otherwise the instruction raised,
            self._finish(frame, last, index)
        elif last is not None and code.instructions[last].opname == "FOR_ITER":  # or Python skipped a loop's clean-up.
            self._finish(frame, last, end := code.next[last][0])
            self._close(frame, end)
        frame.index, frame.events = index, None
        if len(frame.stack) != code.depth[index]:
            frame.resize(code.depth[index])
        if self._regions and index in code.blocks:
            self._close(frame, index)
        if index in code.handler:
            self._try(frame, index)

    def _finish(self, frame: Frame, last: int, index: int) -> None:
        code, heap = frame.code, self._heap
        condition = machine.condition(heap, frame, last) if len(code.next[last]) > 1 else 0
        if condition:
            join, jumped = code.join(last), index != last + 1
            taken, start = code.next[last][:: 1 if jumped else -1]
            arm, floor = code.arm(start, join), min(code.arm(each, join).floor for each in (taken, start))
            skipped = arms.imagine(heap, frame, start, join, floor)
            self.taken.add((id(code.code), taken))
            self.skipped += [Skipped((id(code.code), start), condition, *site) for site in skipped.sites]
            region = Region(frame, join, condition, skipped, floor)
            frame.count |= region.control if arm.yields or code.arm(taken, join).yields else 0
            self._open(region)
        cut_short = self._cut_short(frame)
        machine.step(heap, frame, last)
        if cut_short:
            skipped, floor = arms.imagine_instead(heap, cut_short), len(frame.stack) - 1
            self._open(Region(frame, None, escaped(frame.stack[-1].taint), skipped, floor))
            self._settle_last(frame)
        for region in self._regions:
            if region.handler is not None:
                top = frame.stack[-1].taint if frame.stack else 0
                region.condition |= escaped(top | (frame.events.escapes if frame.events else 0))

    @staticmethod
    def _cut_short(frame: Frame) -> Call | None:
        """A call that may take a generator further in another run: `any`, or one step of a generator that filters."""
        if not frame.events or all(frame.events.ended.values()):
            return None
        call = Call(Value(obj=next), frame.operands(), {}) if frame.opname == "FOR_ITER" else frame.call()
        return call if call and (frame.events.count or name_of(call.callee) not in ("next", "send")) else None

    def _try(self, frame: Frame, index: int) -> None:
        code = frame.code
        if not any(region.frame is frame and region.handler == code.handler[index] for region in self._regions):
            join = code.join(index)
            floor = code.arm(index, join).floor
            skipped = arms.imagine(self._heap, frame, index, join, floor)
            skipped.sure, skipped.spoiled = set(), skipped.spoiled.union(skipped.appended)  # It can stop anywhere.
            skipped.origins.clear()
            self._open(Region(frame, join, 0, skipped, floor, handler=code.handler[index]))

    def _open(self, region: Region) -> None:
        self._regions.append(region)
        self._heap.log = region.done

    def _close(self, frame: Frame, join: int | None) -> list[Region]:
        """End the frame's regions that join here, or with None all of them."""
        closed = []
        while any(region.frame is frame and join in (None, region.join) for region in reversed(self._regions)):
            closed.append(self._settle_last(frame))
        return closed[::-1]

    def _settle_last(self, frame: Frame) -> Region:
        region = self._regions.pop()
        outer = self._regions[-1] if self._regions else None
        self.tested |= region.condition
        self._heap.log = outer.done if outer else self._heap.outermost
        arms.settle(self._heap, region, frame.stack, outer)
        return region

    def _leave(self, returned: object) -> None:
        frame = self._frames.pop()
        name = frame.opname
        if name == "RETURN_CONST" or not frame.stack:
            frame.stack.append(CLEAN)
        for region in self._regions:
            if region.frame is frame:
                region.floor = min(region.floor, len(frame.stack) - 1)
            if region.handler is not None and frame.events:
                region.condition |= frame.events.escapes
        regions, yields = self._close(frame, None), name == "YIELD_VALUE"
        value = self._heap.know(frame.stack[-1], returned if name.startswith(("RETURN", "YIELD")) else UNKNOWN)
        if yields:
            unfinished = [region for region in regions if region.is_own]
            self._suspended[frame.real] = frame, unfinished
            frame.index = None
        if self._frames:
            self._hand_back(frame, value, name, self._events(self._frames[-1]))

    def _hand_back(self, frame: Frame, value: Value, name: str, events: Events) -> None:
        if not frame.real.f_code.co_flags & CO_GENERATOR:
            if frame.real.f_code.co_name == "__init__":
                own = frame.real.f_code.co_varnames[0]
                value = self._heap.read(frame.box(own), frame.real.f_locals.get(own, UNKNOWN)).plus(value.taint)
            elif not frame.real.f_code.co_flags & CO_OPTIMIZED:  # It is the body of a class.
                value = Value(self._heap.whole(*[Value(box.value.taint) for box in frame.boxes.values()]))
            events.results.append(value)
        elif name.startswith(("RETURN", "YIELD")):  # Otherwise it raised, or is being closed.
            events.count |= frame.count
            events.ended[frame] = name != "YIELD_VALUE"
            events.returned |= self._heap.whole(value) if name != "YIELD_VALUE" else 0
            events.results += [value.plus(frame.count)] * (name == "YIELD_VALUE")
