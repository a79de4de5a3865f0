"""A few rows in place of many, for the part of a story that is linear and Gaussian in its unseen values.

There a row's log likelihood is quadratic in its cells, so rows with the same mean and covariance have the same total.
Whether a story is of that kind is not read from its code: the totals are compared.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from causalppl.inference.fitting import roles
from causalppl.inference.fitting.density import UNBATCHABLE, Block, Cells, Density
from causalppl.program.plated import ROW

#: It must leave at most this share of the rows.
_WORTHWHILE = 0.4


def condense(density: Density) -> None:
    """Give the density fewer rows, if they agree with all rows near the story's start."""
    start = density.coordinates.start
    with suppress(*UNBATCHABLE):  # The story need not run on cells that no row has.
        density.blocks = (_integrated if density.is_noisy else _exact)(density) or density.whole
        if holds(density, [start + 0.3 * np.sin(1 + np.arange(len(start)))]):
            return
    density.blocks = density.whole


def holds(density: Density, points: Iterable[np.ndarray]) -> bool:
    """Whether the density's rows stand for all rows at these vectors. If not, it gets them all back."""
    if density.blocks is not density.whole:
        whole = density.on(density.whole)
        losses = np.array([(density(at)[0], whole(at)[0]) for at in points])
        if not (np.isfinite(losses).all() and np.allclose(losses[:, 0], losses[:, 1], 1e-9, 1e-3)):
            density.blocks = density.whole
            return False
    return True


def _exact(density: Density) -> list[Block] | None:
    found = _few(density, density.problem.seen, density.problem.intervened)
    return None if found is None else density.split(found[0], found[1], False, found[2])


def _integrated(density: Density) -> list[Block] | None:
    """Variables that are seen along with their causes keep their rows. Each part takes the other's variables as set."""
    rows = torch.cat([block.rows.repeat_interleave(block.weights.long()) for block in density.whole if block.integral])
    seen, intervened = density.cells(rows)
    variables, always = density.structure.variables, torch.ones(len(rows), dtype=torch.bool)
    full = {name for name, cells in seen.items() if not cells.isnan().any()}
    plain = {name for name in full if variables[name].families and full >= set(variables[name].parents)}
    if (found := _few(density, seen, intervened | dict.fromkeys(plain, always))) is None:
        return None
    like, weights, few = found
    rest = seen, intervened | dict.fromkeys(seen.keys() - plain, always)
    return [
        *(block for block in density.whole if not block.integral),
        *(density.split(rows, always.double(), False, rest) if plain else ()),
        *density.split(rows[like], weights, True, few),
    ]


def _few(density: Density, seen: dict[str, Tensor], flags: dict[str, Tensor]) -> tuple[Tensor, Tensor, Cells] | None:
    """For each new row, an old one that it is like, its weight, and its cells."""
    used = [name for name in roles.assign(density.structure, seen, flags).order if name in seen]
    smooth = [n for n in used if n != ROW and not density.structure.variables[n].ever_discrete]
    if not smooth or (found := _stand_ins(seen, smooth, [seen[n] for n in used if n not in smooth], flags)) is None:
        return None
    like, cells, weights = found
    return like, weights, ({n: c[like] for n, c in seen.items()} | cells, {n: c[like] for n, c in flags.items()})


def _stand_ins(
    seen: Mapping[str, Tensor], smooth: list[str], labels: list[Tensor], flags: Mapping[str, Tensor]
) -> tuple[Tensor, dict[str, Tensor], Tensor] | None:
    """For each new row: an old one with the same labels, flags and empty cells; its `smooth` cells; and its weight."""
    table = torch.cat([seen[name].reshape(len(seen[name]), -1) for name in smooth], 1).numpy()
    keys = [part.reshape(len(table), -1).double().nan_to_num(np.inf).numpy() for part in (*labels, *flags.values())]
    _, kind, counts = np.unique(np.hstack([np.isnan(table), *keys]), axis=0, return_inverse=True, return_counts=True)
    if np.minimum(counts, table.shape[1] + 1).sum() > _WORTHWHILE * len(table):
        return None
    groups = np.split(np.argsort(kind.ravel(), kind="stable"), counts.cumsum()[:-1])
    parts = [_simplex(table[group]) for group in groups]
    sizes = np.array([len(part) for part in parts])
    columns = torch.from_numpy(np.vstack(parts)).split([seen[name][0].numel() for name in smooth], 1)
    cells = {name: part.reshape(-1, *seen[name].shape[1:]) for name, part in zip(smooth, columns, strict=True)}
    like, weights = (torch.from_numpy(np.repeat(each, sizes)) for each in ([g[0] for g in groups], counts / sizes))
    return like, cells, weights


def _simplex(table: np.ndarray) -> np.ndarray:
    """One row more than there are columns, with the table's mean and covariance. An empty column stays empty."""
    from scipy.linalg import helmert

    (rows, width), mean = table.shape, table.mean(0)
    if rows <= width + 1:
        return table
    return mean + ((width + 1) / rows) ** 0.5 * helmert(width + 1).T @ np.linalg.qr(np.nan_to_num(table - mean), "r")
