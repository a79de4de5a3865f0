"""The unknowns as one vector of unconstrained numbers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import biject_to, constraints, transform_to

from causalppl.errors import CausalError, listing
from causalppl.inference.fitting.likelihood import Learned
from causalppl.program.unknowns import Unknown

#: For some unknowns, what computes a location and a scale.
Spreads = dict[str, Callable[[Learned], Tensor]]


class Coordinates:
    """The map from the vector to each unknown's value."""

    def __init__(self, unknowns: Mapping[str, Unknown]) -> None:
        self.unknowns, self._onto = unknowns, {name: _onto(unknown.support) for name, unknown in unknowns.items()}
        self.first = {n: self._onto[n].inv(u.value.detach().double()).nan_to_num(0, 5, -5) for n, u in unknowns.items()}
        self.start = torch.cat([part.reshape(-1) for part in self.first.values()]).numpy()
        self.owners = np.repeat(list(unknowns), [part.numel() for part in self.first.values()])
        #: The coordinates that are their unknown's own value, which can have either sign.
        self.signed = np.isin(self.owners, [n for n, u in unknowns.items() if _inner(u.support) is constraints.real])
        self._names = {id(unknown.value): name for name, unknown in unknowns.items()}
        #: The unknowns that are counted in scales from a location.
        self.standard: Spreads = {}

    def of_kind(self, kind: str) -> np.ndarray:
        """Which coordinates belong to unknowns of this kind."""
        return np.isin(self.owners, [name for name, unknown in self.unknowns.items() if unknown.kind == kind])

    def named(self, chosen: np.ndarray) -> str:
        """The unknowns that own these coordinates, for a message."""
        return listing(dict.fromkeys(self.owners[chosen].tolist()))

    def split(self, vector: Tensor) -> dict[str, Tensor]:
        parts = vector.split([part.numel() for part in self.first.values()], -1)
        return {
            n: part.reshape((*part.shape[:-1], *self.first[n].shape)) for n, part in zip(self.first, parts, strict=True)
        }

    def values(self, free: Mapping[str, Tensor]) -> dict[str, Tensor]:
        name = next(iter(free))
        if self.standard and free[name].dim() > self.first[name].dim() and len(free[name]):
            each = [self.values(dict(zip(free, row, strict=True))) for row in zip(*free.values(), strict=True)]
            return {name: torch.stack([values[name] for values in each]) for name in free}
        values = {name: self._onto[name](part) for name, part in free.items()}
        for name, spread in self.standard.items():
            if values[name].numel():
                location, scale = spread(self.lookup(values))
                values[name] = location + scale * values[name]
        return values

    def at(self, vector: np.ndarray) -> dict[str, Tensor]:
        """The values at one vector, or at each of several."""
        return self.values(self.split(torch.from_numpy(vector)))

    def vector(self, values: Mapping[str, Tensor]) -> np.ndarray:
        return torch.cat([onto.inv(values[name]).reshape(-1) for name, onto in self._onto.items()]).numpy()

    def learned(self, free: Mapping[str, Tensor]) -> Learned:
        return self.lookup(self.values(free))

    def learned_at(self, vector: Tensor) -> Learned:
        return self.learned(self.split(vector))

    def lookup(self, values: Mapping[str, Tensor]) -> Learned:
        def learned(origin: Tensor) -> Tensor:
            if id(origin) not in self._names:
                raise CausalError(
                    "The story uses a trainable tensor that is no pyro.param or module weight. Make it one."
                )
            return values[self._names[id(origin)]]

        return learned

    def stretch(self, free: Mapping[str, Tensor], learned: Learned) -> Tensor:
        """A `pyro.param` is uniform over a bounded support, and otherwise flat in these coordinates."""
        total = torch.zeros((), dtype=torch.float64)
        for name, unknown in self.unknowns.items():
            if unknown.kind == "prior" or _is_bounded(unknown.support):
                total = total + self._onto[name].log_abs_det_jacobian(free[name], self._onto[name](free[name])).sum()
        for name, spread in self.standard.items():
            total = total + spread(learned)[1].log().expand(free[name].shape).sum()
        return total


def _onto(support: Any) -> Any:
    try:
        return biject_to(support)
    except NotImplementedError:
        return transform_to(support)


def _inner(support: Any) -> Any:
    return _inner(support.base_constraint) if hasattr(support, "base_constraint") else support


def _is_bounded(support: Any) -> bool:
    inner = _inner(support)
    return inner in (constraints.simplex, constraints.corr_cholesky) or (
        hasattr(inner, "upper_bound") and hasattr(inner, "lower_bound")
    )
