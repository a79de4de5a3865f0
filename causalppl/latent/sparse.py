"""Nonlinear ICA with no auxiliary variable, by a sparse decoder."""

from __future__ import annotations

import copy
import math
import statistics
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from causalppl.inference.training.schedule import check_amount
from causalppl.latent import identifiability, square
from causalppl.latent.rotation import disputed, overlap, sparse_rotations, support_of
from causalppl.latent.stages import Stages
from causalppl.latent.vae import PlainVAE
from causalppl.program import runtime

#: The rows of a batch at which the Jacobian is taken, and the step of its finite differences.
_PROBES, _NUDGE = 48, 0.1
#: Slopes well above this cost little more, so the penalty counts them more than it shrinks them.
_SMALL_SLOPE = 0.04
_TRIALS = 4
#: The least noise during those trials. With less, encoder and decoder hold each other too tightly to move.
_LOOSE = 0.1
#: Trials within this many nats per row fit alike.
_TIE = 0.06
#: The nats that an entry of the support costs under the exact likelihood, for each unit of `sparsity`.
_PRICE = 130
#: The share of the rows that an exact decoder must be able to give.
_REACHED = 0.99


class _Start(NamedTuple):
    rotation: Tensor
    support: Tensor


class _Trial(NamedTuple):
    loss: float
    overlap: float
    z: Tensor
    state: dict[str, Tensor]


class SparseICA(PlainVAE):
    """A VAE that pays for each pair of a source and a column that it moves (Zheng, Ng and Zhang 2022).

    Args:
        sparsity: the weight of that penalty, as a share of what the fit gains on each column. With 0 it is a VAE
            with a correlated guide.
    """

    _correlated = True

    def __init__(
        self,
        latent_dim: int,
        sparsity: float = 0.15,
        *,
        encoder: nn.Module | None = None,
        decoder: nn.Module | None = None,
        steps: int | None = None,
        batch_size: int = 256,
        learning_rate: float | None = None,
    ) -> None:
        super().__init__(latent_dim, encoder, decoder, steps, batch_size, learning_rate)
        self.sparsity = self._weight = check_amount("sparsity", sparsity)

    def model(self, x: Tensor, u: Any = None) -> None:
        """p(z) p(x | z), less the penalty."""
        with self._rows(x) as rows:
            z = self._draw_sources(x)
            self._observe(z, x.index_select(0, rows))
            if self._weight:
                slopes = (self._jacobians(z[:_PROBES].detach()).square().mean(0) + 1e-6).sqrt()
                pyro.factor("sparsity", -self._weight * (slopes / _SMALL_SLOPE).log1p().sum())

    @property
    def support(self) -> np.ndarray:
        """For each column of x and each source, whether the source moves the column."""
        return np.array(self._fitted.layout["support"], dtype=bool)

    def _jacobians(self, z: Tensor) -> Tensor:
        """The decoder's Jacobian at these rows, as rows by columns by sources."""
        nudges = _NUDGE * torch.eye(self.latent_dim + 1, self.latent_dim, dtype=z.dtype, device=z.device)
        moved = self._parts.decoder((z + nudges[:, None]).flatten(0, 1))
        moved = self._parts.scaler.unwhiten(moved).view(len(nudges), len(z), -1)
        return ((moved[:-1] - moved[-1]) / _NUDGE).permute(1, 2, 0)

    def _train(self, x: Tensor, u: None, stages: Stages) -> None:
        """Fit the data first, or the penalty would settle for a sparse decoder that does not fit them."""
        layout, some = self._fitted.layout, x[:: max(1, len(x) // 256)]
        self._parts.encoder.start(x, self._parts.scaler.axes.T)
        self._start_autoencoder(x)
        self._weight, layout["rivals"], layout["straight"] = 0.0, [], []
        self._maximise_elbo(x, stages=stages, schedule=self._schedule(800, 0.01))
        starts = self._rotations(some, stages) if self.sparsity and not stages.interrupted else []
        if not (starts and self._fit_exactly(x, starts, stages)):
            self._fit_with_penalty(x, some, starts, stages)

    def _rotations(self, some: Tensor, stages: Stages) -> list[_Start]:
        """Gaussian sources fit alike under every rotation, and descent sticks in the wrong ones. So try a few."""
        jacobians = self._jacobians(self._parts.encoder(some))
        with runtime.seeded(stages.seed, torch.device("cpu")):
            return [_Start(turn, support_of(jacobians @ turn)) for turn in sparse_rotations(jacobians, _TRIALS)]

    def _fit_exactly(self, x: Tensor, starts: list[_Start], stages: Stages) -> bool:
        """Find the sources by exact likelihood and teach them to the networks. False if the data do not suit that."""
        x, layout = x[square.spaced(len(x))], self._fitted.layout
        varies = self._parts.scaler.scale > 0
        y = square.normal_columns(self._parts.scaler.unwhiten(x)[:, varies], self.latent_dim)
        if y is None or any(network is not None for network in self._own.values()):
            return False
        z = self._each(self._parts.encoder, x)
        guesses = [(start.support[varies], z @ start.rotation) for start in starts]
        best, rivals = square.search(y := y.to(z), guesses, _PRICE * self.sparsity)
        if best.reached.double().mean() < _REACHED:
            return False
        x, z, found = x[best.reached], z[best.reached], best.z[best.reached]
        left, _, right = torch.linalg.svd(z.T @ found)
        self._rotate(left @ right)
        stages.run(self._imitate, None, x, found, modules=[self._parts], schedule=self._schedule(1200, 0.01))
        self._parts.spread.start(float(self._parts.decoder.log_noise.exp()))
        support = torch.zeros(len(varies), self.latent_dim, dtype=torch.bool)
        support[varies] = best.support
        layout["support"], layout["rivals"] = support.int().tolist(), disputed(best.z, rivals)
        layout["straight"] = square.straight(best, y)
        return True

    def _imitate(self, x: Tensor, z: Tensor) -> None:
        """Regress known sources on x, and x on them."""
        encoder, noise = self._module("encoder"), self._parts.decoder.log_noise.exp()
        with self._rows(x) as rows:
            x, z = x.index_select(0, rows), z.index_select(0, rows)
            self._observe(z, x)
            pyro.sample("z", dist.Normal(encoder(x), noise).to_event(1), obs=z)

    def _fit_with_penalty(self, x: Tensor, some: Tensor, starts: list[_Start], stages: Stages) -> None:
        log_noise = self._parts.decoder.log_noise.requires_grad_(False)  # Or it could call a source noise.
        fitted = float(log_noise)
        log_noise.clamp_(min=math.log(_LOOSE))
        self._weight = self.sparsity * self._gain()
        if starts:
            self._choose_rotation(x, some, [start.rotation for start in starts], stages)
        log_noise.fill_((fitted + float(log_noise)) / 2)
        self._maximise_elbo(x, stages=stages, schedule=self._schedule(800, 0.005))
        self._fitted.layout["support"] = support_of(self._jacobians(self._parts.encoder(some))).int().tolist()

    def _choose_rotation(self, x: Tensor, some: Tensor, rotations: list[Tensor], stages: Stages) -> None:
        start, schedule, trials = copy.deepcopy(self._parts.state_dict()), self._schedule(800, 0.01), []
        for rotation in rotations:
            self._parts.load_state_dict(start)
            self._rotate(rotation)
            self._maximise_elbo(x, stages=stages, schedule=replace(schedule, steps=math.ceil(schedule.steps / 2)))
            if stages.interrupted or stages.main is None:
                return
            z, state = self._parts.encoder(some), copy.deepcopy(self._parts.state_dict())
            trials.append(_Trial(statistics.fmean(stages.main.losses[-3:]), overlap(self._jacobians(z)), z, state))
        tied = [trial for trial in trials if trial.loss < min(other.loss for other in trials) + _TIE]
        best = min(tied, key=lambda trial: trial.overlap)
        self._parts.load_state_dict(best.state)
        self._fitted.layout["rivals"] = disputed(best.z, [trial.z for trial in tied])

    def _gain(self) -> float:
        """About how many nats for each column the fit gains over independent columns.

        A penalty above that would buy a sparser decoder with dependent sources.
        """
        scaler = self._parts.scaler
        columns, noise = int((scaler.scale > 0).sum()), self._parts.decoder.log_noise + scaler.unit.log()
        log_volume = (scaler.unit / scaler.shrink).log().sum() + (columns - self.latent_dim) * noise
        return round(max(-float(log_volume) / columns, 0.01), 2)

    def _rotate(self, rotation: Tensor) -> None:
        decoder = self._parts.decoder
        self._parts.encoder.follow_with(rotation.T, torch.zeros(self.latent_dim))
        decoder.turn = decoder.turn @ rotation.to(decoder.turn)
        self._parts.spread.start(float(decoder.log_noise.exp()))

    def _build(self, layout: dict[str, Any]) -> dict[str, nn.Module]:
        parts: dict[str, Any] = super()._build(layout)
        parts["decoder"].turn = torch.eye(self.latent_dim)
        return parts

    def _judge(self, z: Tensor, u: Any) -> identifiability.Identifiability:
        layout = self._fitted.layout
        return identifiability.by_sparsity(z.numpy(), self.support, layout["rivals"], layout["straight"])
