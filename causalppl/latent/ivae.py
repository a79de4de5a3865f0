"""The identifiable variational autoencoder."""

from __future__ import annotations

import math
from typing import Any

import pyro
from torch import Tensor, nn

from causalppl.errors import CausalError
from causalppl.inference.training.schedule import check_amount
from causalppl.latent.auxiliary import Auxiliary, read_auxiliary
from causalppl.latent.contrastive import Contrastive, check_law
from causalppl.latent.neural import Autoencoder
from causalppl.latent.priors import source_distribution
from causalppl.latent.stages import Stages


class IVAE(Contrastive, Autoencoder):
    """A VAE whose sources are independent given an auxiliary variable u (Khemakhem et al. 2020).

    Args:
        prior: "gaussian" or "laplace" sources. By default the data choose.
        continuous: whether u is continuous. By default it is if it holds numbers or times that seldom repeat.
        contrast: the weight of log p(u | z) beside the ELBO. By default it grows with the rows, up to 30. With 0 the
            objective is the plain ELBO, and there is no contrastive first stage.
    """

    def __init__(
        self,
        latent_dim: int,
        *,
        prior: str | None = None,
        continuous: bool | None = None,
        contrast: float | None = None,
        encoder: nn.Module | None = None,
        decoder: nn.Module | None = None,
        steps: int | None = None,
        batch_size: int = 512,
        learning_rate: float | None = None,
    ) -> None:
        super().__init__(latent_dim, encoder, decoder, steps, batch_size, learning_rate)
        self.prior, self.continuous = check_law(prior), continuous if continuous is None else bool(continuous)
        self.contrast = None if contrast is None else check_amount("contrast", contrast)

    def model(self, x: Tensor, u: Any = None) -> None:
        """p(z | u) p(x | z), and the contrastive factor. The guide does not see u, or it could pass u on in z."""
        prior, decoder = self._module("prior"), self._module("decoder")
        law, weight = self._fitted.layout["law"], self._fitted.layout["contrast"]
        with self._rows(x) as rows:
            u = u.index_select(0, rows)
            loc, log_deviation = prior(u)
            z = pyro.sample("z", source_distribution(law, loc, log_deviation.exp()).to_event(1))
            pyro.sample("x", decoder.likelihood(z), obs=x.index_select(0, rows))
            if weight:
                pyro.factor("u", weight * prior.log_chance(u, z, law))

    def _read_u(self, u: Any, rows: int) -> Auxiliary:
        if u is None:
            raise CausalError("IVAE needs an auxiliary variable: call fit(x, u). With none, see SparseICA.")
        return read_auxiliary(u, rows, self.continuous)

    def _layout(self, x: Tensor, u: Any) -> dict[str, Any]:
        # On few rows a strong factor is learned by heart, which the ELBO resists.
        weight = 30 * math.sqrt(min(1, len(x) / (8000 * self.latent_dim))) if self.contrast is None else self.contrast
        return super()._layout(x, u) | {"contrast": weight} | ({} if weight else {"curves": 0})

    def _train(self, x: Tensor, u: Auxiliary, stages: Stages) -> None:
        self._start_linear(x, u)
        if self.contrast != 0:
            self._contrast(x, u, stages, steps=1500)
        schedule = self._schedule(min(2000, max(500, len(x) // 2)), 0.01)
        self._start_autoencoder(x)
        self._maximise_elbo(x, u.given, stages=stages, schedule=schedule)
