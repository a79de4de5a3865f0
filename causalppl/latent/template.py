"""What all templates share: reading data, fitting, transforming, saving, and the causal model."""

from __future__ import annotations

import copy
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from causalppl.errors import CausalError, listing
from causalppl.inference import storage
from causalppl.inference.training import Training
from causalppl.inference.training.processes import Device, choose_device
from causalppl.inference.training.schedule import check_count
from causalppl.latent import plots, saving, story
from causalppl.latent.auxiliary import Auxiliary, check_rows
from causalppl.latent.data import Scaler, as_numbers, like_fitted
from causalppl.latent.identifiability import Identifiability, unless_incomplete
from causalppl.latent.outliers import refuse_outliers
from causalppl.latent.stages import Stages
from causalppl.model import SCM
from causalppl.program import runtime
from causalppl.results import html

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FEWEST_ROWS = 20
MOST_SOURCES = 128
_CHUNK = 2**20


@dataclass
class Fit:
    """All that a fit learned. `layout` is plain JSON, and enough to build `parts` again."""

    layout: dict[str, Any]
    parts: Any
    training: Training | None = None
    verdict: Identifiability | None = None


class _OnClassOrInstance:
    """Lets `restore` be called on a template, or on its class for one with no networks of the user's."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method, self.__doc__ = method, method.__doc__

    def __get__(self, instance: Any, owner: Any) -> Callable[[storage.PathLike], Any]:
        if instance is not None:
            return self._method.__get__(instance)
        return lambda path: self._method(owner(**saving.read(path, owner.__name__).settings), path)


class Template:
    """A model of x as a function of `latent_dim` sources. Subclasses say how to build, train and judge it."""

    def __init__(self, latent_dim: int) -> None:
        self.latent_dim = check_count("latent_dim", latent_dim)
        if self.latent_dim > MOST_SOURCES:
            raise CausalError(f"latent_dim is {latent_dim}, and templates handle at most {MOST_SOURCES} sources.")
        self._fit: Fit | None = None

    def __repr__(self) -> str:
        defaults = inspect.signature(type(self)).parameters
        changed = [f"{key}={value!r}" for key, value in self.settings.items() if value != defaults[key].default]
        return f"{type(self).__name__}({', '.join(changed)})"

    def _repr_html_(self) -> str:
        head = html.paragraph(repr(self), "b")
        if self._fit is None:
            return head + html.paragraph("Not fitted yet.")
        layout, run = self._fit.layout, self._fit.training
        facts = [("x", listing(layout["columns"]) if layout["columns"] else f"rows of shape {tuple(layout['shape'])}")]
        if "segments" in layout:
            facts.append(("u", f"{layout['segments']:,} segments" if layout["labels"] else "continuous"))
            facts.append(("prior", layout["law"]))
        if run is not None:
            loss = f", to a loss of {run.losses[-1]:.3g} per row" if run.losses else ""
            facts.append(("training", f"{run.steps:,} steps{loss}" + ", interrupted" * run.interrupted))
        return head + html.table((), facts) + self.identifiability()._repr_html_()

    def __getstate__(self) -> dict[str, Any]:
        """Without the cached `scm`, whose story is a closure that cannot be pickled."""
        return {name: value for name, value in vars(self).items() if name != "scm"}

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments that made this template, apart from networks."""
        names = inspect.signature(type(self)).parameters
        return {name: getattr(self, name) for name in names if name not in ("encoder", "decoder")}

    @torch.inference_mode(False)
    def fit(
        self, x: Any, u: Any = None, seed: int = 0, device: Device = None, *, checkpoint: storage.PathLike | None = None
    ) -> Self:
        """Learn from observations `x`, one to a row, and for `IVAE` and `TCL` each row's `u`.

        Args:
            device: by default CUDA where there is one.
            checkpoint: a file to save to as training goes. The same call resumes from it.
        """
        seed, place = check_count("seed", seed, 0), choose_device(device)
        # All but the steps themselves is done on the CPU, so that a seed starts alike on every device.
        with runtime.host():
            array, columns = as_numbers("x", x)
            self._check_size(array)
            refuse_outliers(array, columns)
            raw, auxiliary = torch.from_numpy(array), self._read_u(u, len(array))
            given = () if auxiliary is None else (auxiliary.given,)
            identity = storage.digest(repr(self), raw, *given)
            stages = Stages(seed, place, checkpoint, identity)
            draft = copy.copy(self)  # A fit that fails leaves the last one in place.
            layout = {"shape": list(array.shape[1:]), "columns": columns, **self._layout(raw, auxiliary)}
            draft._adopt(Fit(layout, draft._blank(layout, seed)))
            draft._parts.scaler.learn(raw)
            draft._learn(draft._each(draft._standard, raw), auxiliary, stages)
            draft._conclude(raw, auxiliary, stages)
        self._adopt(draft._fitted)
        stages.raise_if_interrupted()
        return self

    def transform(self, x: Any, u: Any = None) -> Any:
        """The sources of each row: a tensor for a tensor, and otherwise an array. They do not depend on `u`."""
        layout = self._fitted.layout
        with runtime.host():
            raw = torch.from_numpy(like_fitted(x, layout["shape"], layout["columns"]))
            if u is not None:
                check_rows(u, len(raw))
            return _like(x, self._encode(raw))

    def inverse_transform(self, z: Any) -> Any:
        """The mean of x, in its own units, for each row of sources."""
        with runtime.host():
            sources = torch.from_numpy(as_numbers("z", z)[0])
            if sources.shape[1:] != (self.latent_dim,):
                raise CausalError(f"z must have {self.latent_dim} columns, but has shape {np.shape(z)}.")
            return _like(z, self._each(self._decode, sources))

    @cached_property
    def scm(self) -> SCM:
        """The fit as a causal model over `u` (if any), the sources `z0`, `z1`, ... and `x`."""
        return story.causal_model(type(self).__name__, self._fitted.layout, copy.deepcopy(self._parts))

    def identifiability(self) -> Identifiability:
        """Whether the conditions of this template's theorem hold in the fitted data, and for which sources."""
        assert self._fitted.verdict is not None
        return self._fitted.verdict

    @property
    def training(self) -> Training | None:
        """How the main training run went. `LinearICA` has none."""
        return self._fitted.training

    def save(self, path: storage.PathLike) -> None:
        """Write the fit as one safetensors file. A crash leaves any older file whole."""
        fit = self._fitted
        saving.save(path, type(self).__name__, self.settings, fit.layout, fit.parts, fit.training, fit.verdict)

    @_OnClassOrInstance
    def restore(self, path: storage.PathLike) -> Self:
        """Load a saved fit, with its settings. Networks of your own must be given to the template again."""
        saved = saving.read(path, type(self).__name__)
        if saved.settings["latent_dim"] != self.latent_dim:
            raise CausalError(f"{path} has {saved.settings['latent_dim']} sources, but this is {self!r}.")
        draft = copy.copy(self)
        vars(draft).update(saved.settings)
        with runtime.host():
            parts = draft._blank(saved.layout, 0)
        saved.fill(parts)
        vars(self).update(saved.settings)
        self._adopt(Fit(saved.layout, parts.eval(), saved.training, saved.verdict))
        return self

    def plot_loss(self) -> Figure:
        """The training loss, and the held-out one if there is one."""
        if self.training is None:
            raise CausalError(f"{type(self).__name__} is not trained in steps, so it has no loss to plot.")
        return plots.loss(self.training)

    def plot_traversals(self, z: Any = None, points: int = 9) -> Figure:
        """How x changes as each source in turn moves over its range, while the others stay at `z` or their medians."""
        quantiles = self._parts.summary.quantiles.numpy()
        centre = quantiles[1] if z is None else as_numbers("z", z)[0].reshape(-1)
        if len(centre) != self.latent_dim:
            raise CausalError(f"z must be one row of {self.latent_dim} sources, but has shape {np.shape(z)}.")
        columns = self._fitted.layout["columns"]
        return plots.traversals(self.inverse_transform, centre, quantiles, columns, check_count("points", points, 2))

    def _read_u(self, u: Any, rows: int) -> Auxiliary | None:
        """By default u is not used, and is accepted so that all templates can be fitted by one call."""
        if u is not None:
            check_rows(u, rows)
        return None

    def _layout(self, x: Tensor, u: Auxiliary | None) -> dict[str, Any]:
        """The sizes that this template's networks take for such data."""
        return {}

    def _build(self, layout: dict[str, Any]) -> dict[str, nn.Module]:
        """Untrained modules, among them an `encoder` and a `decoder`."""
        raise NotImplementedError

    def _learn(self, x: Tensor, u: Auxiliary | None, stages: Stages) -> None:
        """Train the modules on standardised x."""
        raise NotImplementedError

    def _judge(self, z: Tensor, u: Auxiliary | None) -> Identifiability:
        raise NotImplementedError

    @property
    def _fitted(self) -> Fit:
        if self._fit is None:
            raise CausalError(f"This {type(self).__name__} has not been fitted. Call fit or restore first.")
        return self._fit

    @property
    def _parts(self) -> Any:
        return self._fitted.parts

    def _adopt(self, fit: Fit) -> None:
        self._fit = fit
        vars(self).pop("scm", None)

    def _check_size(self, x: np.ndarray) -> None:
        if (size := math.prod(x.shape[1:])) < self.latent_dim:
            raise CausalError(
                f"x has {size} observed dimensions, too few to recover {self.latent_dim} sources. Lower latent_dim."
            )
        if len(x) < (least := max(FEWEST_ROWS, 4 * self.latent_dim)):
            raise CausalError(f"x has {len(x)} rows, and {self!r} needs at least {least}. Rows are observations.")

    def _blank(self, layout: dict[str, Any], seed: int) -> nn.ModuleDict:
        with runtime.seeded(seed, torch.device("cpu")):
            own = self._build(layout)
        shared = {"scaler": Scaler(layout["shape"], self.latent_dim), "summary": story.Summary(layout, self.latent_dim)}
        return nn.ModuleDict(own | shared).eval()

    def _conclude(self, raw: Tensor, u: Auxiliary | None, stages: Stages) -> None:
        z = self._encode(raw)
        if not z.isfinite().all():
            raise CausalError("The fitted encoder gives sources that are not finite. Try a lower learning_rate.")
        some = slice(None, None, math.ceil(len(z) / 50_000))
        residuals, scaler = raw[some] - self._each(self._decode, z[some]), self._parts.scaler
        self._parts.summary.learn(z, residuals, scaler.scale, u)
        self._fitted.training = stages.main
        verdict = self._judge(z.double(), u)
        if count := sum(verdict.sources):
            verdict = unless_incomplete(verdict, scaler.largest_share(residuals, count))
        self._fitted.verdict = verdict

    def _each(self, function: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
        """Apply a function in chunks, so that memory does not grow with the networks' width."""
        size = max(16, _CHUNK // max(64, math.prod(self._fitted.layout["shape"])))
        with torch.no_grad():
            return torch.cat([function(chunk) for chunk in rows.split(size)])

    def _standard(self, raw: Tensor) -> Tensor:
        return self._parts.scaler(raw).to(self._parts.summary.quantiles.dtype)

    def _encode(self, raw: Tensor) -> Tensor:
        return self._each(lambda chunk: self._parts.encoder(self._standard(chunk)), raw)

    def _decode(self, z: Tensor) -> Tensor:
        return story.decode(self._parts, z)


def _like(given: Any, result: Tensor) -> Any:
    return result.to(given.device) if isinstance(given, Tensor) else result.numpy()
