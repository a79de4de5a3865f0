"""The base of the templates that train networks, and the guide that the autoencoders share."""

from __future__ import annotations

import copy
import math
from typing import Any

import pyro
import torch
from torch import Tensor, nn

from causalppl.errors import CausalError
from causalppl.inference.training import Schedule
from causalppl.inference.training.schedule import check_amount, check_count
from causalppl.latent.auxiliary import Auxiliary
from causalppl.latent.networks import BODIES, Decoder, Encoder, Spread, Straightened
from causalppl.latent.stages import Stages
from causalppl.latent.template import Template

#: The gain in nats per row, over a quarter of a run, under which it has converged.
_TOLERANCE = 1e-3


class NeuralTemplate(Template):
    """A Pyro `model` and `guide` around an encoder and a decoder. Both take x as standardised by the fit."""

    def __init__(
        self,
        latent_dim: int,
        encoder: nn.Module | None,
        decoder: nn.Module | None,
        steps: int | None,
        batch_size: int,
        learning_rate: float | None,
    ) -> None:
        super().__init__(latent_dim)
        self._own = {"encoder": encoder, "decoder": decoder}
        for role, network in self._own.items():
            if not isinstance(network, nn.Module | None):
                raise CausalError(f"The {role} must be a torch.nn.Module, not {network!r}.")
        self.steps = None if steps is None else check_count("steps", steps)
        self.batch_size = self._batch = check_count("batch_size", batch_size, 2)
        self.learning_rate = (
            learning_rate if learning_rate is None else check_amount("learning_rate", learning_rate, False)
        )

    @property
    def encoder(self) -> nn.Module:
        """The trained network from standardised x to the sources. Its `body` is a copy of the one that you gave."""
        return self._parts.encoder

    @property
    def decoder(self) -> nn.Module:
        """The trained network from the sources to standardised x. Its `body` is a copy of the one that you gave."""
        return self._parts.decoder

    def _module(self, name: str) -> Any:
        """A part, with its weights known to Pyro. `pyro.module` would warn of each frozen one."""
        for path, weight in self._parts[name].named_parameters():
            if weight.requires_grad:
                pyro.param(f"{name}.{path}", weight)
        return self._parts[name]

    def _rows(self, x: Tensor, share: float = 1) -> Any:
        """The plate over a minibatch of rows, or a share of one."""
        return pyro.plate("rows", len(x), subsample_size=min(math.ceil(share * self._batch), len(x)), device=x.device)

    def _schedule(self, steps: int, learning_rate: float) -> Schedule:
        """The user's settings, or these. A network of the user's may be deep or large, so it gets a gentler rate."""
        gentle = min(learning_rate, 0.01) if any(net is not None for net in self._own.values()) else learning_rate
        return Schedule(self.steps or steps, self.learning_rate or gentle, _TOLERANCE)

    def _layout(self, x: Tensor, u: Auxiliary | None) -> dict[str, Any]:
        wide = ["wide", max(64, 4 * self.latent_dim), 3]
        return {role: wide if network is None else None for role, network in self._own.items()}

    def _build(self, layout: dict[str, Any]) -> dict[str, nn.Module]:
        own: dict[str, Any] = {}
        for role, network in self._own.items():
            if (network is None) != (layout[role] is not None):
                whose = f"a network of your own: pass {role}= again" if network is None else "the default: leave it out"
                raise CausalError(f"The saved {role} is {whose}.")
            own[role] = None if network is None else copy.deepcopy(network).to("cpu", torch.get_default_dtype())
        shape, size = layout["shape"], self.latent_dim
        if own["encoder"] is None:
            (kind, *sizes), inputs, curves = layout["encoder"], math.prod(shape), layout.get("curves")
            body = BODIES[kind](size if curves else inputs, *sizes)
            own["encoder"] = Straightened(inputs, size, curves, body) if curves else body
        _, width, depth = layout["decoder"] or ("", 1, 1)
        decoder = Decoder(own["decoder"], shape, size, width, depth)
        return {"encoder": Encoder(own["encoder"], shape, size), "decoder": decoder}

    def _learn(self, x: Tensor, u: Auxiliary | None, stages: Stages) -> None:
        self._batch = stages.share(self.batch_size)
        with torch.no_grad():
            self._train(x, u, stages)

    def _train(self, x: Tensor, u: Any, stages: Stages) -> None:
        raise NotImplementedError


class Autoencoder(NeuralTemplate):
    """A template that is trained by the ELBO, with a normal guide around the encoder's sources."""

    #: Whether the guide's sources may be correlated. An uncorrelated guide favours decoders with orthogonal columns.
    _correlated = True

    def model(self, x: Tensor, u: Any = None) -> None:
        raise NotImplementedError

    def guide(self, x: Tensor, u: Any = None) -> None:
        """q(z | x)."""
        encoder, spread = self._module("encoder"), self._module("spread")
        with self._rows(x) as rows:
            features = encoder.features(x.index_select(0, rows))
            pyro.sample("z", spread(encoder.head(features), features))

    def _build(self, layout: dict[str, Any]) -> dict[str, nn.Module]:
        parts: dict[str, Any] = super()._build(layout)
        return parts | {"spread": Spread(parts["encoder"].width, self.latent_dim, self._correlated)}

    def _start_autoencoder(self, x: Tensor) -> None:
        """Match the decoder and the guide to the encoder as it stands. Less noise would stick at that solution."""
        self._parts.decoder.start(self._each(self._parts.encoder, x), x, noise=0.2)
        self._parts.spread.start(0.1)

    def _maximise_elbo(self, *data: Tensor, stages: Stages, schedule: Schedule) -> None:
        stages.run(self.model, self.guide, *data, modules=[self._parts], schedule=schedule)
