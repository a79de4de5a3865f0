"""Bayesian networks in the Bayesian Interchange Format."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from math import prod
from pathlib import Path

import numpy as np

from causalppl.errors import CausalError, listing, unknown
from causalppl.files import decode, fault
from causalppl.graph.dag import Cycle, causal_order
from causalppl.inference.situation import Situation
from causalppl.model import SCM
from causalppl.program.tabular import tabular_story

_TOKEN = re.compile(
    r"""(?P<comment>//[^\n]*|/\*.*?(?:\*/|\Z))
      | "[^"\n]*" | [{}()\[\],;|"] | (?:[^\s{}()\[\],;|"/]|/(?![/*]))++""",
    re.VERBOSE | re.DOTALL,
)
_PROPERTY = re.compile(r'(?:"[^"\n]*"|[^;\n"])*+;')
_PLAIN = re.compile(r'[^{}()\[\];|"/]*+')
_MARKS = frozenset('{}()[],;|"')
_MOST_CELLS, _MOST_PARENTS, _LONGEST_WORD = 20_000_000, 30, 1000
_ROUNDING = 0.0101  # Rows such as 0.33, 0.33, 0.33 are rescaled.


@dataclass
class _Block:
    """A probability block, as written: each entry has its line, its parents' states or keyword, and its numbers."""

    line: int
    parents: list[str]
    entries: list[tuple[int, list[str] | str, list[float]]] = field(default_factory=list)


def read_bif(content: bytes, file: Path) -> SCM:
    parser = _Parser(decode(content, file), file.name)
    parser.read()
    tables = parser.tables()
    parents = {name: parser.blocks[name].parents for name in tables}
    states = {name: list(parser.states[name]) for name in tables}
    return SCM(Situation(tabular_story(file.stem, states, parents, tables)))


class _Parser:
    def __init__(self, text: str, file: str) -> None:
        self._file, self._text, self._position, self._line = file, text, 0, 1
        self.states: dict[str, dict[str, int]] = {}  # Each state's position.
        self.blocks: dict[str, _Block] = {}
        self._declared_at: dict[str, int] = {}

    def read(self) -> None:
        readers = {"network": self._network, "variable": self._variable, "probability": self._probability}
        while keyword := self._token(skip_properties=True):
            if keyword.lower() not in readers:
                raise self._error(f"expected network, variable or probability, but found {keyword[:40]!r}.")
            readers[keyword.lower()]()
        if not self.states:
            raise self._error("the file declares no variable.")

    def _error(self, message: object, line: int | None = None) -> CausalError:
        return fault(self._file, line or self._line, message)

    def _token(self, skip_properties: bool) -> str:
        """The next word or mark, or nothing at the end. A property is free text, up to its semicolon."""
        while match := _TOKEN.search(self._text, self._position):
            self._line += self._text.count("\n", self._position, match.end())
            self._position, token = match.end(), match[0]
            if skip_properties and token.lower() == "property":
                if not (rest := _PROPERTY.match(self._text, self._position)):
                    raise self._error("a property must close its quotes and end with ';' on the same line.")
                self._position = rest.end()
            elif not match.lastgroup:
                if len(token) > _LONGEST_WORD:
                    raise self._error(f"{token[:40]!r}... is longer than {_LONGEST_WORD:,} characters.")
                return token
        return ""

    def _next(self, *expected: str) -> str:
        token = self._token(skip_properties=bool(expected))
        if not token or (expected and token.lower() not in expected):
            found = f"found {token[:40]!r}" if token else "the file ends"
            raise self._error(f"expected {' or '.join(map(repr, expected)) or 'more'}, but {found}.")
        return token

    def _items(self, end: str, also: str = "") -> list[list[str]]:
        """The words up to `end`, grouped by the commas between them."""
        if (plain := self._plain_items(end)) is not None:
            return plain
        groups: list[list[str]] = [[]]
        while (token := self._next()) != end:
            if token in (",", also):
                groups.append([])
            elif token in _MARKS:
                raise self._error(f"expected {end!r}, but found {token!r}.")
            else:
                groups[-1].append(token.strip('"'))
        return [group for group in groups if group]

    def _plain_items(self, end: str) -> list[list[str]] | None:
        """Most lists have no quote, comment or fault, and are split at once."""
        run = match[0] if (match := _PLAIN.match(self._text, self._position)) else ""
        if not self._text.startswith(end, stop := self._position + len(run)):
            return None
        groups = [words for part in run.split(",") if (words := part.split())]
        if len(run) > _LONGEST_WORD and any(len(word) > _LONGEST_WORD for words in groups for word in words):
            return None
        self._position, self._line = stop + 1, self._line + run.count("\n")
        return groups

    def _names(self, end: str, count: int | None = None) -> list[str]:
        """Names with commas between them may hold spaces. Without commas, spaces separate them."""
        groups = self._items(end)
        return groups[0] if len(groups) == 1 and count != 1 else [" ".join(group) for group in groups]

    def _network(self) -> None:
        self._items("{")
        self._next("}")

    def _variable(self) -> None:
        name = "".join(self._names("{", 1))
        if not name or name in self.states:
            raise self._error(f"{name!r} is declared twice." if name else "the variable has no name.")
        self._declared_at[name] = self._line
        for expected in ("type", "discrete", "["):
            self._next(expected)
        size = self._next()
        self._next("]")
        self._next("{")
        states = self._names("}", 1 if size == "1" else None)
        self.states[name] = {state: position for position, state in enumerate(states)}
        if size != str(len(states)) or len(set(states)) < len(states) or not states:
            raise self._error(f"{name!r} must list {size} different states, and it lists {listing(states) or 'none'}.")
        if self._next(";", "}") == ";":
            self._next("}")

    def _probability(self) -> None:
        self._next("(")
        groups = self._items(")", also="|")
        spaced = [" ".join(group) for group in groups]
        names = groups[0] if len(groups) == 1 and spaced[0] not in self.states else spaced
        if not names or names[0] in self.blocks:
            raise self._error(f"{names[0]!r} has two probability blocks." if names else "the block names no variable.")
        block = self.blocks[names[0]] = _Block(self._line, names[1:])
        self._next("{")
        while (start := self._next("(", "table", "default", "}").lower()) != "}":
            line, key = self._line, self._names(")", len(block.parents)) if start == "(" else start
            words = [word for group in self._items(";") for word in group]
            block.entries.append((line, key, [self._probability_of(word, line) for word in words]))

    def _probability_of(self, word: str, line: int) -> float:
        try:
            if 0 <= (number := float(word)) <= 1:
                return number
        except ValueError:
            pass
        raise self._error(f"{word[:40]!r} is not a probability. Write numbers from 0 to 1, with a decimal point.", line)

    def tables(self) -> dict[str, np.ndarray]:
        cells = 0
        for name, block in self.blocks.items():
            for variable in (name, *block.parents):
                if variable not in self.states:
                    raise self._error(unknown("variable", variable, "the file", self.states), block.line)
            if len({name, *block.parents}) <= len(block.parents):
                raise self._error(f"the block for {name!r} names a variable twice.", block.line)
            if len(block.parents) > _MOST_PARENTS:
                raise self._error(f"{name!r} has more than {_MOST_PARENTS} parents.", block.line)
            cells += prod(len(self.states[variable]) for variable in (name, *block.parents))
            if cells > _MOST_CELLS:
                raise self._error(f"the tables need more than {_MOST_CELLS:,} cells.", block.line)
            if len(defaults := [line for line, key, _ in block.entries if key == "default"]) > 1:
                raise self._error(f"{name!r} has a default already.", defaults[1])
        for name in self.states:
            if name not in self.blocks:
                raise self._error(f"{name!r} has no probability block.", self._declared_at[name])
        try:
            order = causal_order({name: self.blocks[name].parents for name in self.states}, "the network")
        except Cycle as cycle:
            raise self._error(cycle, min(self.blocks[name].line for name in cycle.members)) from None
        return {name: self._table(name, self.blocks[name]) for name in order}

    def _table(self, name: str, block: _Block) -> np.ndarray:
        table = np.full([len(self.states[variable]) for variable in (*block.parents, name)], np.nan)
        size, given = table.shape[-1], set[tuple[int, ...]]()  # A whole table counts as the empty tuple of states.
        for line, key, numbers in sorted(block.entries, key=lambda entry: entry[1] == "default"):
            needed = table.size if key == "table" else size
            if len(numbers) != needed:
                raise self._error(f"{name!r} needs {needed} probabilities here, and there are {len(numbers)}.", line)
            count = needed // size  # In a whole table, the variable's own state changes slowest.
            for total in (sum(numbers[row::count]) for row in range(count)):
                if abs(total - 1) > _ROUNDING:
                    raise self._error(f"the probabilities of {name!r} add up to {total:g}, not 1.", line)
            if key == "default":
                table[np.isnan(table[..., 0])] = numbers
                continue
            where = () if key == "table" else self._row(block, key, line)
            if given and (not where or where in given or () in given):
                raise self._error(f"these probabilities of {name!r} were given before.", line)
            given.add(where)
            table[where] = numbers if where else np.reshape(numbers, (size, -1)).T.reshape(table.shape)
        if np.isnan(totals := table.sum(-1, keepdims=True)).any():
            cell = np.unravel_index(np.isnan(table).argmax(), table.shape)
            lacking = [list(self.states[parent])[i] for parent, i in zip(block.parents, cell, strict=False)]
            raise self._error(f"{name!r} has no probabilities for ({', '.join(lacking)}).", block.line)
        table /= totals
        return table

    def _row(self, block: _Block, states: list[str] | str, line: int) -> tuple[int, ...]:
        if len(states) != len(block.parents):
            raise self._error(f"expected one state for each of {listing(block.parents) or 'no parents'}.", line)
        for parent, state in zip(block.parents, states, strict=True):
            if state not in self.states[parent]:
                raise self._error(unknown("state", state, repr(parent), self.states[parent]), line)
        return tuple(self.states[parent][state] for parent, state in zip(block.parents, states, strict=True))
