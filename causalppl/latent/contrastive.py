"""Time-contrastive learning (Hyvarinen and Morioka 2016): all of TCL's encoder training, and iVAE's first stage."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import pyro
import torch
from torch import Tensor, nn

from causalppl.errors import CausalError
from causalppl.inference.training import Schedule
from causalppl.latent import identifiability
from causalppl.latent.auxiliary import Auxiliary
from causalppl.latent.data import Scaler
from causalppl.latent.linear import joint_diagonaliser
from causalppl.latent.networks import assign
from causalppl.latent.neural import NeuralTemplate
from causalppl.latent.priors import LAWS, SegmentPrior, SmoothPrior
from causalppl.latent.stages import Stages

#: With fewer rows than this for each source, a wide encoder learns the rows by heart.
_ROWS_PER_SOURCE = 3000
_MOST_HELD_OUT = 2048
#: The weight of the log decoding error in the first steps, and the rows of a batch that are decoded.
_UNFOLD, _DECODED_ROWS = 0.3, 128
#: The depth of the flow before each kind of encoder, and the share of a batch that each of its steps takes.
_CURVES, _FLOW_SHARE = {"wide": 20, "narrow": 14}, 3 / 8


def check_law(prior: Any) -> str | None:
    if prior is not None and prior not in LAWS:
        raise CausalError(f"prior must be 'gaussian', 'laplace', or None to choose from the data, not {prior!r}.")
    return prior


class Contrastive(NeuralTemplate):
    """A template whose sources are independent given u, and change their spread with it."""

    prior: str | None

    def _classify(self, x: Tensor, u: Tensor) -> tuple[Tensor, Tensor, Any]:
        """p(u | x), from the density that each value of u gives to the encoder's sources. Returns the batch."""
        encoder, prior = self._module("encoder"), self._module("prior")
        with (plate := self._rows(x)) as rows:
            z = encoder(x := x.index_select(0, rows))
            pyro.factor("u", prior.log_chance(u.index_select(0, rows), z, self.prior))
        return x, z, plate

    def _classify_and_decode(self, x: Tensor, u: Tensor) -> None:
        """As `_classify`, but x must also be recoverable from the sources.

        A source's size tells segments apart as well as the source does, so the encoder could fold it and lose its sign.
        """
        x, z, plate = self._classify(x, u)
        misses = self._module("decoder")(z[:_DECODED_ROWS]) - x[:_DECODED_ROWS]
        with plate:
            pyro.factor("unfolded", -_UNFOLD * (misses.square().sum() / (len(misses) * self.latent_dim) + 0.05).log())

    def _likelihood(self, x: Tensor, u: Tensor) -> None:
        """p(x | u), if the encoder's flow alone gave the sources. The stage names the flow among its modules."""
        body, prior = self._parts.encoder.body, self._module("prior")
        with self._rows(x, _FLOW_SHARE) as rows:
            z, log_volume = body.flow.with_volume(body.before(x.index_select(0, rows).flatten(1)))
            pyro.factor("x", prior.log_density(u.index_select(0, rows), z, self.prior) + log_volume)

    def _layout(self, x: Tensor, u: Any) -> dict[str, Any]:
        layout = super()._layout(x, u)
        if layout["encoder"] and len(x) < _ROWS_PER_SOURCE * self.latent_dim:
            layout["encoder"] = ["narrow", max(16, 3 * self.latent_dim), 6]
        layout["curves"] = _CURVES[layout["encoder"][0]] if layout["encoder"] and self._is_square(x) else 0
        layout["law"] = self.prior or LAWS[0]
        return layout | {"segments": u.count, "labels": u.labels, "u_width": None if u.labels else u.given.shape[1]}

    def _is_square(self, x: Tensor) -> bool:
        """Whether x has only as many directions as sources, as a flow needs. One source has nothing to unmix."""
        scaler = Scaler(x.shape[1:], self.latent_dim)
        scaler.learn(x)
        return self.latent_dim > 1 and scaler.spans(x)

    def _build(self, layout: dict[str, Any]) -> dict[str, nn.Module]:
        sizes = layout["segments"], self.latent_dim
        prior = SegmentPrior(*sizes) if layout["labels"] else SmoothPrior(*sizes, layout["u_width"])
        return super()._build(layout) | {"prior": prior}

    def _start_linear(self, x: Tensor, u: Auxiliary) -> None:
        components = self._parts.scaler.axes.T
        leading = self._each(lambda chunk: chunk.flatten(1).double() @ components.T, x)
        weight = joint_diagonaliser(leading, u.segment)
        changes = identifiability.any_spread_changes((leading @ weight.T).numpy(), u.segment.numpy())
        self._fitted.layout["seen_in_x"] = changes
        self._parts.encoder.start(x, weight @ components)
        self._settle(x, u)

    def _contrast(self, x: Tensor, u: Auxiliary, stages: Stages, steps: int) -> None:
        """Train the encoder to tell segments apart, and choose the sources' law.

        Held-out rows say when to stop. The narrow encoder has too few rows for that, and gets fewer steps instead.
        """
        encoder, prior, layout = self._parts.encoder, self._parts.prior, self._fitted.layout
        narrow = layout["encoder"] and layout["encoder"][0] == "narrow"
        steps, rate = (min(steps, max(100, len(x) // 5)), 0.01) if narrow else (steps, 0.025)
        order = torch.randperm(len(x), generator=torch.Generator().manual_seed(stages.seed % 2**63))
        held, kept = order.tensor_split([0 if narrow else min(len(x) // 5, _MOST_HELD_OUT)])
        score = None if narrow else self._held_out_loss(x[held].to(stages.device), u.given[held].to(stages.device))
        data = x[kept], u.given[kept]
        if layout["curves"]:
            self._straighten(*data, stages=stages, steps=min(self.steps or steps, 2000))
            self._settle(x, u)
            # Less is left to do. On few rows the labels would also soon be learned by heart.
            steps, rate = (steps // 4, 0.002) if narrow else (steps * 3 // 4, 0.015)
        elif not narrow:  # The others start invertible, and do not fold.
            self._parts.decoder.start(self._each(encoder, x), x, noise=0.2)
            first = self._whole(min(math.ceil((self.steps or steps) / 2), 800), 0.03)
            stages.run(self._classify_and_decode, None, *data, modules=[self._parts], schedule=first)
        # The linear start can be a long plateau, so stop early only if the loss rises.
        schedule = replace(self._schedule(steps, rate), tolerance=-0.02)
        stages.run(self._classify, None, *data, modules=[encoder, prior], schedule=schedule, held_out=score)
        layout["law"] = self.prior or LAWS[bool(prior.tail.mean() > 0)]
        self._settle(x, u)

    def _straighten(self, x: Tensor, u: Tensor, stages: Stages, steps: int) -> None:
        """Fit the flow. Telling segments apart is too weak a signal to open up x where the mixing has squeezed it."""
        body, schedule = self._parts.encoder.body, self._whole(steps, 0.03)
        body.requires_grad_(False).flow.requires_grad_()
        stages.run(self._likelihood, None, x, u, modules=[body, self._parts.prior], schedule=schedule)
        body.requires_grad_(False).rest.requires_grad_()
        spread, centre = torch.std_mean(self._each(body.straight, x), 0)
        assign(body.after, torch.diag(1 / spread), -centre / spread)

    def _whole(self, steps: int, learning_rate: float) -> Schedule:
        """Exactly these steps."""
        return replace(self._schedule(steps, learning_rate), steps=steps, tolerance=-math.inf)

    def _held_out_loss(self, x: Tensor, u: Tensor) -> Callable[[], Tensor]:
        """Each row's loss is capped, so that one far-out row does not decide when to stop."""
        return lambda: -self._parts.prior.log_chance(u, self._parts.encoder(x), self.prior).clamp_min(-8).mean()

    def _settle(self, x: Tensor, u: Auxiliary) -> None:
        """Make the sources uncorrelated within segments and standard overall, and fit the prior to them.

        Telling segments apart fixes the sources only up to a linear map where their means do most of the work.
        """
        z = self._each(self._parts.encoder, x).double()
        if not bool(z.isfinite().all() and z.var(0).sum() > 0):
            raise CausalError("The encoder gives the same value for every row, or values that are not finite.")
        weight = joint_diagonaliser(z, u.segment)
        self._parts.encoder.follow_with(weight, -weight @ z.mean(0))
        self._parts.prior.start((z - z.mean(0)) @ weight.T, u)

    def _judge(self, z: Tensor, u: Any) -> identifiability.Identifiability:
        layout = self._fitted.layout
        return identifiability.by_modulation(z.numpy(), u.segment.numpy(), layout["law"], layout["seen_in_x"])
