"""A function's instructions: how deep the stack is at each, where each leads, and where the arms of a test join."""

from __future__ import annotations

import dis
import itertools
from functools import cached_property, lru_cache
from types import CodeType
from typing import NamedTuple

from causalppl.graph.dag import reach

_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")


class Arm(NamedTuple):
    """What can run from some block until a join, unless it can only raise. A block is known by its first index."""

    start: int
    join: int | None
    blocks: list[int]
    #: The blocks that every way through it passes.
    sure: set[int]
    stored: set[str]
    yields: bool
    loops: bool
    #: The stack is left alone below this depth.
    floor: int


class Code:
    def __init__(self, code: CodeType) -> None:
        self.code = code
        self.instructions: list[dis.Instruction] = []
        #: The instruction at each offset. A prefix belongs to the instruction after it.
        self.index: dict[int, int] = {}
        for instruction in dis.get_instructions(code):
            self.index[instruction.offset] = len(self.instructions)
            self.instructions += [instruction] * (instruction.opname != "EXTENDED_ARG")
        self.prefixes = self.index.keys() - {instruction.offset for instruction in self.instructions}
        self._entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
        self.next = [self._successors(index) for index in range(len(self.instructions))]
        self.depth = self._depths()
        self.blocks = self._blocks()
        #: For each block in the body of a `try` that can carry on after an exception, its handler.
        self.handler = {start: found for start in self.blocks if (found := self._catcher(start)) is not None}
        self._arms: dict[tuple[int, int | None], Arm] = {}

    def effect(self, index: int, jump: bool = False) -> int:
        instruction = self.instructions[index]
        if instruction.opname == "PRECALL":  # Python 3.11 books a call's operands to this instruction.
            return 0
        booked = instruction.opname == "CALL" and self.instructions[index - 1].opname == "PRECALL"
        return dis.stack_effect(instruction.opcode, instruction.arg, jump=jump) - booked * (instruction.arg or 0)

    def join(self, index: int) -> int | None:
        """Where the ways on from this instruction's block meet, if before the end. One that raises counts for none."""
        start = self._block_of[index]
        return self._by_unavoidable.get(self._unavoidable[start] & ~self._bit[start])

    def arm(self, start: int, join: int | None) -> Arm:
        if (start, join) not in self._arms:
            ahead = reach([start], self._after, [] if join is None else [join]) if start != join else set()
            blocks = sorted(block for block in ahead if self._unavoidable[block] > 0)
            indices = [index for block in blocks for index in self.blocks[block]]
            steps = [self.instructions[index] for index in indices]
            self._arms[start, join] = Arm(
                start,
                join,
                blocks,
                {block for block in blocks if self._unavoidable[start] & self._bit[block]},
                {name for step in steps if step.opname.startswith("STORE_") for name in names_of(step)},
                any(step.opname == "YIELD_VALUE" for step in steps),
                any(after <= block and after in ahead for block in blocks for after in self._after(block)),
                min(map(self._lowest, [start, *indices])),
            )
        return self._arms[start, join]

    @property
    def returns_something(self) -> bool:
        """Whether it may return a true value."""
        returned = [
            step if step.opname == "RETURN_CONST" else before
            for before, step in itertools.pairwise(self.instructions)
            if step.opname.startswith("RETURN_") and step.opname != "RETURN_GENERATOR"
        ]
        return any("_CONST" not in step.opname or step.argval for step in returned)

    def _lowest(self, index: int) -> int:
        """The depth at an instruction, less the slots that it reorders, as the short way out of `a < b < c` does."""
        instruction = self.instructions[index]
        return self.depth[index] - (instruction.argval if instruction.opname == "SWAP" else 0)

    def _successors(self, index: int) -> list[int]:
        """The target of a jump comes first."""
        name, instruction = self.instructions[index].opname, self.instructions[index]
        falls = name not in _ENDS and not (name.startswith("JUMP") and "IF" not in name)
        jumps = [self.index[instruction.argval]] if instruction.opcode in _JUMPS else []
        return jumps + [index + 1] * (falls and index + 1 < len(self.instructions))

    def _depths(self) -> list[int]:
        depths: dict[int, int] = {}
        pending = [(self.index[entry.target], entry.depth + entry.lasti + 1) for entry in self._entries] + [(0, 0)]
        while pending:
            index, depth = pending.pop()
            if index not in depths:
                depths[index] = depth = max(0, depth)
                pending += [(to, depth + self.effect(index, to != index + 1)) for to in self.next[index]]
        return [depths.get(index, 0) for index in range(len(self.instructions))]

    def _blocks(self) -> dict[int, range]:
        starts = {0, len(self.instructions)}
        for index, successors in enumerate(self.next):
            starts.update([] if successors == [index + 1] else [index + 1, *successors])
        starts.update(self.index[at] for e in self._entries for at in (e.start, e.end, e.target) if at in self.index)
        return {start: range(start, stop) for start, stop in itertools.pairwise(sorted(starts))}

    def _catcher(self, index: int) -> int | None:
        """The first handler around an instruction that does not just clean up and raise again."""
        for _ in self._entries:
            offset = self.instructions[index].offset
            index = next((self.index[e.target] for e in self._entries if e.start <= offset < e.end), -1)
            if index < 0:
                break
            exits = any(step.opname == "WITH_EXCEPT_START" for step in self.instructions[index : index + 2])
            if index in self._returning and (not exits or "suppress" in self.code.co_names):
                return index
        return None

    @cached_property
    def _returning(self) -> set[int]:
        """The handlers that do not always raise."""
        ahead = {self.index[e.target]: reach([self.index[e.target]], self.next.__getitem__) for e in self._entries}
        return {start for start, found in ahead.items() if any(map(self._leaves, found))}

    def _leaves(self, index: int) -> bool:
        return self.instructions[index].opname in ("RETURN_VALUE", "RETURN_CONST")

    def _ends_a_turn(self, index: int) -> bool:
        """Whether it jumps back in a loop that never returns, as that of an endless generator."""
        back = self.instructions[index].opname == "JUMP_BACKWARD"
        return back and not any(map(self._leaves, reach([index], self.next.__getitem__)))

    def _after(self, start: int) -> list[int]:
        return self.next[self.blocks[start][-1]] + ([self.handler[start]] if start in self.handler else [])

    @cached_property
    def _block_of(self) -> dict[int, int]:
        return {index: start for start, block in self.blocks.items() for index in block}

    @cached_property
    def _bit(self) -> dict[int, int]:
        return {start: 1 << position for position, start in enumerate(self.blocks)}

    @cached_property
    def _unavoidable(self) -> dict[int, int]:
        """For each block, those on every way from it to a return. That is all of them where there is no such way."""
        unavoidable, changed = dict.fromkeys(self.blocks, -1), True
        ends = {
            start for start, block in self.blocks.items() if self._leaves(block[-1]) or self._ends_a_turn(block[-1])
        }
        while changed:
            changed = False
            for start in reversed(self.blocks):
                after = 0 if start in ends else -1
                for successor in self._after(start):
                    after &= unavoidable[successor]
                changed |= unavoidable[start] != after | self._bit[start]
                unavoidable[start] = after | self._bit[start]
        return unavoidable

    @cached_property
    def _by_unavoidable(self) -> dict[int, int]:
        return {blocks: start for start, blocks in self._unavoidable.items() if blocks > 0}


def names_of(instruction: dis.Instruction) -> tuple[str, ...]:
    """The names in an instruction. Since Python 3.13 there can be two."""
    return instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)


def read_code(code: CodeType) -> Code:
    return _read(id(code), code)


@lru_cache(maxsize=64)
def _read(identity: int, code: CodeType) -> Code:
    """Equal code objects are kept apart, since functions are matched to their frames by identity."""
    return Code(code)
