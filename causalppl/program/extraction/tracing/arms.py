"""Tests of escaped values. All that either arm writes depends on the test, and on all that the skipped arm reads."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field

from causalppl.program.extraction.tracing import machine
from causalppl.program.extraction.tracing.code import Arm
from causalppl.program.extraction.tracing.frames import NULL, Call, Frame
from causalppl.program.extraction.tracing.functions import imagine_call
from causalppl.program.extraction.tracing.heap import ATOMS, Box, Effects, Held, Value
from causalppl.program.extraction.tracing.library import Library
from causalppl.program.extraction.tracing.taints import gate, maybe

_TURNS = 4  # of a skipped loop. Each lets an object move on to another variable.


@dataclass(eq=False)
class Region:
    """The part of a run from a test to where its arms join, or to the end of the call."""

    frame: Frame
    join: int | None
    condition: int
    skipped: Effects
    #: The stack is left alone below this depth.
    floor: int = sys.maxsize
    #: Whether it comes from a test or a `try` in the frame's own code, rather than from how the frame was called.
    is_own: bool = True
    #: For the body of a `try`, its handler. Any value there may raise, so `condition` grows.
    handler: int | None = None
    done: Effects = field(default_factory=Effects)

    @property
    def control(self) -> int:
        return self.condition and gate(self.condition) | maybe(self.skipped.reads)


def imagine(heap: Library, frame: Frame, start: int, join: int | None, floor: int) -> Effects:
    """What an arm would do from the present state. Keys that it computes from constants are worked out."""
    arm = frame.code.arm(start, join)
    variables = {name: frame.box(name).value.blurred() for name in arm.stored}
    with heap.imagined() as effects:
        for _ in range(_TURNS if arm.loops else 1):
            known = set(effects.passes)
            effects.appended.clear()
            _read_arm(heap, frame, arm, variables, floor)
            if known == effects.passes.keys():
                break
    return effects


def _read_arm(heap: Library, frame: Frame, arm: Arm, variables: dict[str, Value], floor: int) -> None:
    """Go once through its blocks. `variables` has what those that it sets may hold as a block starts."""
    effects, ghost = heap.log, Frame(frame.real, frame.code, frame.boxes, keywords=frame.keywords)
    stacks: dict[int | None, list[Value]] = {arm.start: list(frame.stack)}
    written: dict[int | None, set[Box]] = {}  # by every way to a block, or under None to a return
    for block in sorted(arm.blocks, key=lambda block: block < arm.start):
        ghost.stack, ghost.imagined = list(stacks.get(block) or _blurred(frame.stack, floor)), dict(variables)
        heap.sure, effects.sure = block in arm.sure, set(written.get(block, ()))
        successors: list[int | None] = [*_run_block(heap, ghost, block)]
        for after in successors or [None]:
            stacks[after] = _merged(stacks.get(after), ghost.stack)
            written[after] = written.get(after, effects.sure) & effects.sure
        for name, value in ghost.imagined.items():
            if value is not variables[name]:
                variables[name] = value.blurred() if heap.sure else value.blurred(variables[name])
    for value in stacks.get(arm.join, [])[floor : frame.code.depth[arm.join]] if arm.join is not None else ():
        heap.hand_on(value)
    effects.sure = written.get(arm.join, set())


def imagine_instead(heap: Library, call: Call) -> Effects:
    """What a call might have done that it did not do."""
    with heap.imagined() as effects:
        heap.log.reads |= heap.whole(call.callee, *call.operands)
        imagine_call(heap, call)
    return effects


def _run_block(heap: Library, ghost: Frame, block: int) -> list[int]:
    code = ghost.code
    heap.spend(len(code.blocks[block]) + len(ghost.imagined) // 8)
    for ghost.index in code.blocks[block]:
        ghost.resize(code.depth[index := ghost.index])
        if ghost.stack and code.instructions[index].opname in ("RETURN_VALUE", "YIELD_VALUE"):
            heap.hand_on(ghost.stack[-1])
        elif len(code.next[index]) > 1:
            heap.log.reads |= machine.condition(heap, ghost, index)
        machine.step(heap, ghost, index)
        heap.log.reads |= ghost.stack[-1].taint if len(ghost.stack) >= max(1, code.depth[index]) else 0
    return code.next[code.blocks[block][-1]]


def _blurred(stack: list[Value], floor: int) -> list[Value]:
    return stack[:floor] + [value if value is NULL else value.blurred() for value in stack[floor:]]


def _merged(known: list[Value] | None, stack: list[Value]) -> list[Value]:
    if known is None:
        return list(stack)
    return [old if old is new else old.blurred(new) for old, new in zip(known, stack, strict=False)]


def settle(heap: Library, region: Region, stack: list[Value], outer: Region | None) -> None:
    """The arms have joined, so mark what either of them changes. It is also what the arm around them does."""
    if region.condition:
        stack[region.floor :] = [value if value is NULL else _marked(value, region) for value in stack[region.floor :]]
        _mark_boxes(heap, region, alike := _grow_alike(region))
        changed = _mark_objects(heap, region, alike)
        if outer:
            outer.skipped.boxes |= region.skipped.boxes
            outer.skipped.resized |= region.skipped.resized
            outer.skipped.spoiled |= changed
    if outer:
        outer.done.add(region.done)


def _grow_alike(region: Region) -> list[Held]:
    """The lists to which each arm only appends, and as often."""
    done, skipped = region.done, region.skipped
    spoiled = done.spoiled | skipped.spoiled
    return [held for held, count in done.appended.items() if skipped.appended[held] == count and held not in spoiled]


def _mark_boxes(heap: Library, region: Region, alike: list[Held]) -> None:
    done, skipped = region.done, region.skipped
    appended = {box: held for held in alike for box in list(held.items or ())[-done.appended[held] :]}
    for box, old in done.boxes.items():
        if box in skipped.sure or box in appended:
            box.value = _marked(box.value, region, appended.get(box, box))
        else:
            box.value = _marked(box.value, region, box, old.helds).plus(maybe(region.control | heap.whole(old)))
    for box in skipped.boxes.keys() - done.boxes.keys():
        box.value = _marked(box.value, region, box).plus(maybe(region.control))


def _mark_objects(heap: Library, region: Region, alike: list[Held]) -> set[Held]:
    """Mark the objects whose sizes or unknown parts differ between the arms, and return the latter."""
    done, skipped, control = region.done, region.skipped, region.control
    for held in done.resized | skipped.resized:
        written = {*done.boxes, *skipped.boxes}.intersection((held.keys or {}).values())
        if not all(box in done.boxes and box in skipped.sure for box in written):
            held.size |= maybe(control)
    changed = {*done.spoiled, *done.appended, *skipped.spoiled, *skipped.appended}.difference(alike)
    for held in changed:
        both = held in skipped.spoiled or held in skipped.appended
        heap.stain(held, (maybe(control) if both else control) | maybe(done.reads))
    return changed


def _marked(value: Value, region: Region, place: object = None, kept: tuple[Held, ...] = ()) -> Value:
    """A value for which the other arm has another. If both just draw, a run of the other may show that they agree."""
    origins = region.skipped.origins.get(place, set())
    if value.origin and origins == {value.origin}:
        return value
    doubtful = any(origins) or (isinstance(place, Box) and place not in region.done.boxes)
    rivals = (*value.others, *kept, *region.skipped.passes) if not isinstance(value.obj, ATOMS) else ()
    mark = maybe(region.control) if doubtful else region.control
    return Value(value.taint | mark, value.obj, value.held, tuple(dict.fromkeys(rivals)))
