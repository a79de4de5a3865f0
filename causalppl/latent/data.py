"""Read observations as numbers, and take their units out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from causalppl.errors import CausalError, listing
from causalppl.table import is_missing, read_columns

#: A direction with less than this share of the largest one's spread is rounding error.
_ROUNDING = 1e-6


def as_array(name: str, value: Any) -> tuple[np.ndarray, list[str] | None]:
    """An array with no empty cell and rows first, and the names of its columns if it came as a table."""
    names = None
    if hasattr(value, "columns") or isinstance(value, dict):
        columns = read_columns(value)
        if any(column.ndim > 1 for column in columns.values()):
            raise CausalError(f"Each column of {name} must hold one value for each row.")
        kinds = {column.dtype.kind for column in columns.values()}
        kind = np.int64 if kinds == {"i"} else np.float64 if kinds <= set("biuf") else object  # Long ids stay apart.
        names, array = list(map(str, columns)), np.stack([column.astype(kind) for column in columns.values()], 1)
    else:
        value = value.double() if isinstance(value, Tensor) and value.is_floating_point() else value
        array = read_columns({name: value})[name]
    empty = is_missing(array) | (np.ma.getmaskarray(value) if np.ma.isMaskedArray(value) else False)
    refuse_cells(name, names, empty, "is missing (NaN). Drop or fill in such rows")
    return array, names


def as_numbers(name: str, value: Any) -> tuple[np.ndarray, list[str] | None]:
    """As `as_array`, for finite float64 numbers in at least two dimensions."""
    array, names = as_array(name, value)
    if array.dtype.kind == "O":
        refuse_cells(name, names, ~np.vectorize(_is_number)(array), "is not a number")
    elif array.dtype.kind not in "biuf":
        raise CausalError(f"{name} must hold real numbers, not {array.dtype}.")
    array = array.astype(np.float64).reshape(len(array), *array.shape[1:] or (1,))
    refuse_cells(name, names, np.isinf(array), "is infinite")
    return array, names


def _is_number(cell: Any) -> bool:
    return hasattr(cell, "__float__") and not isinstance(cell, str)


def refuse_cells(name: str, names: Sequence[str] | None, bad: np.ndarray, problem: str) -> None:
    if bad.any():
        row, *rest = map(int, np.unravel_index(bad.argmax(), bad.shape))
        column = f", column {names[rest[0]] if names else rest[0] if len(rest) == 1 else tuple(rest)!r}" if rest else ""
        others = f" ({bad.sum():,} cells in all)" if bad.sum() > 1 else ""
        raise CausalError(f"In {name}, row {row}{column}{others} {problem}.")


def like_fitted(x: Any, shape: Sequence[int], columns: Sequence[str] | None) -> np.ndarray:
    """New observations, with a table's columns matched by name to those of the fit."""
    if columns and (hasattr(x, "columns") or isinstance(x, dict)):
        found = {str(name): column for name, column in read_columns(x).items()}
        if missing := [name for name in columns if name not in found]:
            raise CausalError(f"x lacks the column {listing(missing)}, which the fit used.")
        x = {name: found[name] for name in columns}
    array, _ = as_numbers("x", x)
    if list(array.shape[1:]) != list(shape):
        raise CausalError(f"Each row of x must have the fitted shape {tuple(shape)}, but x has shape {np.shape(x)}.")
    return array


def principal_axes(x: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The leading directions of centred rows, as columns, and the standard deviation along each."""
    if x.shape[1] <= 512:
        variances, axes = (part.flip(-1)[..., :count] for part in torch.linalg.eigh(x.T @ x / len(x)))
    else:
        from sklearn.utils.extmath import randomized_svd

        _, values, rows = randomized_svd(x.numpy(), count, random_state=0)
        variances, axes = torch.from_numpy(values**2 / len(x)), torch.from_numpy(rows.T.copy())
    # A sign that depends on the data alone, so that each machine and each choice of units finds the same axes.
    return axes * torch.where(((x @ axes) ** 3).sum(0) < 0, -1, 1), variances.clamp_min(0).sqrt()


class Scaler(nn.Module):
    """Standardises and whitens x, in float64. The cells of an image share one scale.

    Whitening shrinks the leading principal directions to the spread of the last one that a source needs. The
    others are left small, since they hold curvature and noise.
    """

    mean: Tensor
    scale: Tensor
    axes: Tensor
    shrink: Tensor
    unit: Tensor

    def __init__(self, shape: Sequence[int], latent_dim: int) -> None:
        super().__init__()
        self.shape, size = tuple(shape), int(np.prod(shape))
        sizes = {"mean": (size,), "scale": (size,), "axes": (size, latent_dim), "shrink": (latent_dim,), "unit": ()}
        for name, dimensions in sizes.items():
            self.register_buffer(name, torch.ones(dimensions, dtype=torch.float64))

    def learn(self, x: Tensor) -> None:
        x, count = x.flatten(1), len(self.shrink)
        self.mean = x.mean(0)
        reach = (x - self.mean).abs().amax(0)
        varies = reach > 1e-14 * self.mean.abs()
        spread = torch.where(varies, ((x - self.mean) / reach).square().mean(0).sqrt() * reach, 0)
        if len(self.shape) > 1:
            spread = torch.where(varies, (spread[varies] / spread.max()).square().mean().sqrt() * spread.max(), 0)
        self.scale = spread
        self.axes, spreads = principal_axes(self._standard(x), count)
        if (rank := int((spreads > _ROUNDING * spreads[0]).sum())) < count:
            raise CausalError(
                f"x varies in only {rank} independent directions, too few for {count} sources: its other columns are "
                "constant or linear combinations of the rest. Lower latent_dim."
            )
        self.unit, self.shrink = spreads[-1].clone(), spreads[-1] / spreads

    def spans(self, x: Tensor) -> bool:
        """Whether the leading directions hold next to all of x."""
        flat = self._standard(x.flatten(1))
        return bool((flat - flat @ self.axes @ self.axes.T).square().sum() < 1e-3 * len(x) * self.unit**2)

    def largest_share(self, residuals: Tensor, count: int) -> float:
        """The residuals' largest variance in any direction, as a share of x's own there.

        A minor direction is held against the last of the `count` leading ones instead, since noise may fill it.
        """
        flat, spreads = torch.where(self.scale > 0, residuals.flatten(1) / self.scale, 0), self.unit / self.shrink
        floor = spreads[count - 1]
        flat = (flat + (flat @ self.axes * (floor / spreads.maximum(floor) - 1)) @ self.axes.T) / floor
        return float(principal_axes(flat - flat.mean(0), 1)[1].square())

    def _standard(self, x: Tensor) -> Tensor:
        return torch.where(self.scale > 0, (x - self.mean) / self.scale, 0)

    def forward(self, x: Tensor) -> Tensor:
        flat = self._standard(x.flatten(1)) / self.unit
        return (flat + (flat @ self.axes * (self.shrink - 1)) @ self.axes.T).reshape(x.shape)

    def unwhiten(self, y: Tensor) -> Tensor:
        """Standardised x, flattened. This map is linear."""
        flat, axes = y.flatten(1), self.axes.to(y.dtype)
        return (flat + flat @ axes @ (axes * (1 / self.shrink - 1).to(y.dtype)).T) * self.unit

    def inverse(self, y: Tensor) -> Tensor:
        return (self.unwhiten(y.double()) * self.scale + self.mean).reshape(-1, *self.shape)
