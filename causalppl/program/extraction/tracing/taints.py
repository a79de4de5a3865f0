"""A taint is an integer with four bits for each source, which say how that source reaches a value."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from causalppl.program.tape.nodes import union

PLAIN = 1  # through arithmetic alone, so that any change of the source shows
GATED = 2  # through a test, a lookup or an unknown function, which may hide it from all but a few values
MAYBE = 4  # not in this run, but perhaps in one that takes another arm or another key
DRAWN = 8  # as a tensor, which the tape follows more closely

_MOST_SOURCES = 100_000
_PLAINS = int("1" * _MOST_SOURCES, 16)
_LEFT_TORCH, _HIDDEN, _DRAWS = _PLAINS * (PLAIN | GATED | MAYBE), _PLAINS * (GATED | MAYBE), _PLAINS * DRAWN


class Lost(Exception):
    """The run cannot be followed any further."""


class Escape(NamedTuple):
    """A value that left torch: the knobs that steer it, and the variables that it was computed from."""

    knobs: tuple[str | int, ...]
    names: tuple[str, ...]


Source = Escape | str


class Sources:
    """The sources of all runs of one story. A string is the draw of that variable."""

    def __init__(self) -> None:
        self._known: list[Source] = []
        self._position: dict[Source, int] = {}

    def taint(self, source: Source, kind: int) -> int:
        if source not in self._position:
            if len(self._known) == _MOST_SOURCES:
                raise Lost
            self._position[source] = len(self._known)
            self._known.append(source)
        return kind << 4 * self._position[source]

    def read(self, taint: int) -> Iterator[tuple[Source, int]]:
        """Each source in a taint, with the ways in which it arrives."""
        for digit in re.finditer("[^0]", f"{taint:x}"[::-1]):
            yield self._known[digit.start()], int(digit.group(), 16)


def gate(taint: int) -> int:
    plain = taint & _PLAINS
    return taint ^ plain | plain << 1


def maybe(taint: int) -> int:
    return ((taint | taint >> 1 | taint >> 2 | taint >> 3) & _PLAINS) << 2


def escaped(taint: int) -> int:
    """The part that the tape cannot see."""
    return taint & _LEFT_TORCH


def hidden(taint: int) -> int:
    return taint & _HIDDEN


def hide(taint: int) -> int:
    """After a step in which escaped values may decide which tensors are used at all."""
    return gate(taint) | maybe(taint & _DRAWS) if escaped(taint) else taint


def scale(taints: list[int]) -> int:
    """After a product or a selection. To the tape, an escaped zero or index is fixed, and cuts the other factors."""
    total = union(taints)
    if sum(map(bool, taints)) < 2:
        return total
    return hide(total) if any(taint and taint == escaped(taint) for taint in taints) else gate(total)
