"""Linear solutions, from which the networks start. All work on the CPU in float64."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

#: Each segment's covariance is pulled toward the pooled one by this many rows, so that a short one is not singular.
_PRIOR_ROWS = 2


def least_squares(inputs: Tensor, outputs: Tensor, ridge: float = 1e-6) -> tuple[Tensor, Tensor]:
    """The weight and bias of the best linear map, with a ridge relative to the inputs' variance."""
    x, y = (part.detach().flatten(1).cpu().double() for part in (inputs, outputs))
    centred = x - x.mean(0)
    gram = centred.T @ centred
    gram.diagonal().add_(ridge * gram.diagonal().mean() + 1e-30)
    weight = torch.linalg.solve(gram, centred.T @ y).T
    return weight, y.mean(0) - weight @ x.mean(0)


def whitener(covariance: np.ndarray) -> np.ndarray:
    """The symmetric inverse square root, of one matrix or a stack. A direction with no variance stays small."""
    variances, axes = np.linalg.eigh(covariance)
    floor = 1e-10 * variances[..., -1:] + 1e-300
    return (axes / np.sqrt(np.maximum(variances, floor))[..., None, :]) @ axes.swapaxes(-1, -2)


def segment_means(values: Tensor, segment: Tensor, count: int) -> Tensor:
    """The mean of each segment's rows, and zero for an empty one."""
    totals = values.new_zeros(count, values.shape[1]).index_add_(0, segment, values)
    return totals / segment.bincount(minlength=count).clamp_min(1)[:, None]


def segment_moments(z: Tensor, segment: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The mean and covariance of each segment."""
    z, sizes = z.cpu().double(), segment.bincount(minlength=count)[:, None, None]
    means = segment_means(z, segment, count)
    centred = z - means[segment]
    own = torch.stack([segment_means(centred * column[:, None], segment, count) for column in centred.T], 1)
    pooled = centred.T @ centred / len(z) + 1e-9 * z.var(0).mean() * torch.eye(z.shape[1], device="cpu")
    return means, (sizes * own + _PRIOR_ROWS * pooled) / (sizes + _PRIOR_ROWS)


def joint_diagonaliser(z: Tensor, segment: Tensor) -> Tensor:
    """The matrix W that makes W z as uncorrelated as can be within every segment, with unit variances overall.

    It minimises sum_k p_k log det diag(W C_k W') / 2 - log |det W|, the Gaussian likelihood (Pham and Cardoso 2001).
    """
    from scipy.optimize import minimize

    size, shares = z.shape[1], (segment.bincount() / len(segment)).double().numpy()
    white = whitener(np.atleast_2d(np.cov(z.cpu().double().numpy().T)))
    covariances = white @ segment_moments(z, segment, len(shares))[1].numpy() @ white

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        w = flat.reshape(size, size)
        product = w @ covariances
        diagonal = (product * w).sum(-1)
        slope = np.tensordot(shares, product / diagonal[..., None], 1) - np.linalg.inv(w).T
        return shares @ np.log(diagonal).sum(1) / 2 - np.linalg.slogdet(w)[1], slope.ravel()

    best = minimize(loss, np.eye(size).ravel(), jac=True, method="L-BFGS-B", options={"maxiter": 500}).x
    best = best.reshape(size, size)
    return torch.from_numpy(best / np.linalg.norm(best, axis=1, keepdims=True) @ white)
