"""The values that probes give to a variable: every state, or typical, far-out and suspicious numbers."""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from causalppl.program.noise import coupling_of, example, is_discrete
from causalppl.program.runtime import Rows, core

#: The first values of a variable with no end of them are typical; then come the lowest and the highest.
TYPICAL = 4
_SIZES = (0.001, 0.5, 1, 2, 3, 5, 10, 30, 100, 2000, 1e6)
_MOST_CONSTANTS = 40


class Values:
    """The values for one variable in one shape. `first` is the position of the one that the base run has."""

    def __init__(self, name: str, distribution: Any, constants: Iterable[float]) -> None:
        self._distribution, self._constants = distribution, constants
        self._coupling = coupling_of(distribution)
        self._generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        self.computed = self._coupling.shape(distribution) == (0,)
        self.base = self._typical()
        self.seen: list[Tensor] = []  # what a deterministic variable came to in other runs
        self._drawn = [self.base]
        self.states = self._states()
        self.first = 0
        if self.states is not None and self.states.dim() == 1:
            self.first = int((self.states.double() - self.base.double().nan_to_num()).abs().argmin())

    def __len__(self) -> int:
        return len(self._many) if self.states is None else len(self.states)

    def __getitem__(self, position: int) -> Tensor:
        if self.states is not None:
            return self.states[min(position, len(self) - 1)].expand(self.base.shape)
        return self._usual(position) if position < TYPICAL else self._many[min(position, len(self) - 1)]

    def other(self, turn: int) -> int:
        """The position of another typical value."""
        return turn if self.states is None else (self.first + turn) % len(self.states)

    def unlike_first(self) -> int:
        """The position of a value that differs from that of the base run, if there is one."""
        turns = (self.other(turn) for turn in range(1, TYPICAL + 2))  # The last two are the lowest and the highest.
        return next((at for at in turns if not torch.equal(self[at], self[self.first])), self.first)

    def extreme(self, high: bool) -> int:
        return TYPICAL + high if self.states is None else (len(self) - 1) * high

    def _states(self) -> Tensor | None:
        if isinstance(rows := self._distribution, Rows) and rows.size <= 1000 * len(self.base):
            count = len(self.base)  # A loop over the plate draws other variables for other rows, so visit each.
            return (torch.arange(-(-rows.size // count) * count, device=self.base.device) % rows.size).view(-1, count)
        if self.base.numel() != 1:
            return None
        if self.base.dtype == torch.bool:
            return torch.tensor([False, True], device=self.base.device)
        if isinstance(core(self._distribution), torch.distributions.Binomial):
            return None  # Another run may have more trials.
        table = self._coupling.table(self._distribution)
        return None if table is None else table[0].to(self.base.dtype)

    def _typical(self, width: float = 1.0) -> Tensor:
        d = self._distribution
        noise = width * torch.randn(self._coupling.shape(d), generator=self._generator)
        value = self._coupling.value(d, noise.to(example(d).device)).detach()
        return value.nan_to_num(1.0, 1.0, -1.0) if value.is_floating_point() else value.clone()

    def _usual(self, position: int) -> Tensor:
        while len(self._drawn) <= position:
            spare = self.seen[len(self._drawn) - 1 :] if self.computed else [self._typical()]
            self._drawn.append(spare[0] if spare else self.base)
        return self._drawn[position]

    @cached_property
    def _many(self) -> list[Tensor]:
        typical = [self._usual(position) for position in range(TYPICAL)]
        tails = self.seen if self.computed else [self._typical(width) for width in (2, 2, 3, 3)]
        wide = [value for value in map(self._filled, self._numbers(typical + tails)) if value is not None]
        ranked = sorted(typical + tails + wide, key=lambda value: float(value.double().sum()))
        return [*typical, ranked[0], ranked[-1], *tails, *wide]

    def _numbers(self, usual: list[Tensor]) -> list[float]:
        constants = sorted(list(self._constants)[:_MOST_CONSTANTS])
        if isinstance(self._distribution, Rows):
            return []
        whole = all((value == value.double().round()).all() for value in usual)
        if self.computed and whole:  # A computed count may set a loop's length, so it must stay within reach.
            return [0, 1]
        if whole and is_discrete(self._distribution):
            near = (round(c) + step for c in constants for step in (0, 1))
            return list(dict.fromkeys([*range(13), *(size for size in _SIZES if 13 < size <= 2000), *near]))
        between = ((a + b) / 2 for a, b in pairwise(constants))
        return list(dict.fromkeys([0, 0.999, *_SIZES, *(-size for size in _SIZES), *constants, *between]))

    def _filled(self, number: float) -> Tensor | None:
        value = torch.full_like(self.base, number)
        try:
            return value if self._distribution.support.check(value).all() else None
        except NotImplementedError:
            return value
