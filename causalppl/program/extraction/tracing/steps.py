"""The table of models, one for each kind of instruction, and what they share."""

from __future__ import annotations

import re
from collections.abc import Callable
from dis import Instruction
from functools import cache

from causalppl.program.extraction.tracing.containers import made
from causalppl.program.extraction.tracing.frames import Events, Frame
from causalppl.program.extraction.tracing.heap import Value
from causalppl.program.extraction.tracing.library import Library
from causalppl.program.extraction.tracing.taints import escaped, hide

NOTHING = Events()
Step = Callable[[Library, Frame, Instruction, Events], None]
_STEPS: list[tuple[str, Step]] = []


@cache
def model_for(name: str) -> Step:
    return next((model for pattern, model in _STEPS if re.fullmatch(pattern, name)), _unknown)


def models(pattern: str) -> Callable[[Step], Step]:
    """Make a function the model of the instructions whose names match."""

    def register(model: Step) -> Step:
        _STEPS.append((pattern, model))
        return model

    return register


def effect_of(frame: Frame) -> int:
    """How the running instruction changes the depth of the stack."""
    return frame.code.effect(frame.index or 0)


def happened(heap: Library, events: Events) -> int:
    """The taint of all that escaped, was drawn or was returned while the instruction ran."""
    return 0 if events is NOTHING else events.escapes | events.draws | events.count | heap.whole(*events.results)


def truth(heap: Library, value: Value, events: Events) -> int:
    sized = value.held and (value.held.items is not None or value.held.keys is not None)
    return escaped((heap.size(value) if sized else heap.whole(value)) | happened(heap, events))


def _unknown(heap: Library, frame: Frame, instruction: Instruction, events: Events) -> None:
    effect = effect_of(frame)
    operands = frame.pop(1 - effect) if effect <= 0 else frame.stack[-1 - ("MATCH" in instruction.opname) :]
    frame.stack += [made(hide(heap.whole(*operands) | happened(heap, events)), operands)] * max(1, effect)
