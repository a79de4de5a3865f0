"""The contract that every template keeps."""

import copy
import functools
import pickle
from html import escape

import numpy as np
import pandas as pd
import polars as pl
import pyro
import pytest
import torch
from matplotlib import pyplot
from torch import nn

from causalppl import CausalError
from causalppl.inference.training.objective import Objective
from causalppl.inference.training.optimizer import Optimizer
from causalppl.inference.training.processes import Processes
from causalppl.inference.training.step import Step
from causalppl.latent import IVAE, TCL, BetaVAE, FactorVAE, LinearICA, SparseICA, mcc, nonstationary, plot_sources
from causalppl.latent.stages import Stages

X, U, S = nonstationary(7, dim=2, segments=6, per_segment=200, layers=2, observed=3)
NEURAL = [IVAE, TCL, BetaVAE, FactorVAE, SparseICA]
every = pytest.mark.parametrize("kind", [*NEURAL, LinearICA])
neural = pytest.mark.parametrize("kind", NEURAL)


def make(kind, size=2, **options):
    return kind(size) if kind is LinearICA else kind(size, **{"steps": 50, "batch_size": 64} | options)


@pytest.fixture(scope="module")
def fitted(device):
    return functools.cache(lambda kind: make(kind).fit(X, U, device=device))


@every
def test_every_kind_of_input_gives_the_same_fit(kind, fitted, device):
    z, state = fitted(kind).transform(X), torch.get_rng_state()
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    template = make(kind)
    assert template.fit(frame, pd.Series(U).map("abcdef".__getitem__), device=device) is template
    assert isinstance(z, np.ndarray) and z.shape == (1200, 2)
    for x in (X, X.tolist(), frame[["c", "a", "b"]], pl.DataFrame(dict(frame))):
        np.testing.assert_allclose(template.transform(x), z, atol=1e-5)
    tensor = make(kind).fit(torch.tensor(X), torch.eye(6)[U], device=device).transform(torch.tensor(X), U + 100)
    np.testing.assert_allclose(tensor.cpu().numpy(), z, atol=1e-5)
    assert torch.equal(state, torch.get_rng_state()) and not any("encoder" in name for name in pyro.get_param_store())
    with pytest.raises(CausalError, match="lacks the column 'b'"):
        template.transform(frame[["a", "c"]])


@every
def test_units_and_constant_columns_do_not_matter(kind, fitted, device):
    x = X * [1e-9, -1e6, 1] + [0, 5, 1e9]
    template = make(kind).fit(x, U, device=device)
    assert mcc(template.transform(x), fitted(kind).transform(X)) > 0.99
    x = np.column_stack([x, np.full(len(x), 0.1)])
    # One step, since a wider network starts from other random weights.
    template, plain = (make(kind, steps=1).fit(table, U, device=device) for table in (x, X))
    assert mcc(template.transform(x), plain.transform(X)) > 0.99
    back = template.inverse_transform(template.transform(x))
    assert np.allclose(back[:, 3], 0.1) and (np.std(back - x, 0) < 0.4 * x.std(0))[:3].all()


@every
@pytest.mark.parametrize(
    ("x", "u", "size", "message"),
    [
        (np.where(np.arange(1200)[:, None] == 5, np.nan, X), U, 2, "row 5, column 0.* missing"),
        (np.where(np.arange(3) == 1, np.inf, X), U, 2, "column 1.* infinite"),
        (pd.DataFrame({"a": X[:, 0], "b": "text"}), U, 2, "column 'b'.* not a number"),
        (pd.DataFrame(X, columns=[*"abc"]).replace(X[7, 1], 9999), U, 2, "row 7, column 'b' is 9999, so far beyond"),
        (X, U[1:], 2, "1,200 rows but u has 1,199"),
        (X, np.where(U == 2, np.nan, U), 2, "In u, row 400"),
        (X, U, 4, "3 observed dimensions, too few to recover 4"),
        (X[:, [0, 0, 1]], U, 3, "only 2 independent directions"),
        (np.ones_like(X), U, 2, "only 0 independent directions"),
        (X[:5], U[:5], 2, "5 rows"),
    ],
)
def test_bad_input_is_named_and_keeps_the_last_fit(kind, x, u, size, message, fitted):
    template = copy.copy(fitted(kind)) if size == 2 else make(kind, size)
    with pytest.raises(CausalError, match=message):
        template.fit(x, u)
    if size == 2:
        assert np.array_equal(template.transform(X), fitted(kind).transform(X))


@pytest.mark.parametrize(
    ("shape", "rows", "cell", "message"),
    [
        ((20, 3), [4], (2,), "row 4, column 2 is"),
        ((1000, 3), range(5, 1000, 10), (0,), r"row 5, column 0 \(100 cells in all\) is"),
        ((500, 4, 4), [9], (1, 3), r"row 9, column \(1, 3\) is"),
    ],
)
def test_codes_for_missing_values_are_refused(shape, rows, cell, message):
    x = np.random.default_rng(0).laplace(size=shape)
    x[(list(rows), *cell)] = -999
    with pytest.raises(CausalError, match=f"{message} -999"):
        LinearICA(2).fit(x)


@pytest.mark.parametrize("seed", range(5))
def test_heavy_tails_rare_events_and_far_groups_are_no_outliers(seed):
    rng, rows = np.random.default_rng(seed), 2000
    tails = [rng.standard_cauchy(rows), rng.lognormal(0, 2, rows), rng.standard_t(2, rows)]
    rare = [rng.random(rows) < 0.005, rng.poisson(0.1, rows), rng.exponential(50, rows) * (rng.random(rows) < 0.02)]
    x = np.column_stack([*tails, *rare, rng.normal(size=rows) + 100 * (np.arange(rows) < 100)])
    assert mcc(LinearICA(7).fit(x).transform(x), x) > 0.95


def test_a_large_beta_leaves_the_sources_in_use(device):
    template = BetaVAE(2, steps=300).fit(X, device=device)
    assert (np.var(template.inverse_transform(template.transform(X)) - X, 0) < 0.2 * X.var(0)).all()


@every
def test_a_notebook_shows_the_verdict(kind, fitted):
    page = fitted(kind)._repr_html_()
    assert kind.__name__ in page and "(3,)" in page and ("6 segments" in page) == (kind in (IVAE, TCL))
    assert all(escape(reason) in page for reason in fitted(kind).identifiability().reasons)
    assert "Not fitted" in make(kind)._repr_html_()


def test_column_names_stay_text_in_a_notebook():
    page = LinearICA(2).fit(pd.DataFrame(X, columns=["<i>", "b", "c"]))._repr_html_()
    assert "&lt;i&gt;" in page and "<i>" not in page


@every
def test_saving(kind, fitted, tmp_path):
    path, original = tmp_path / "fit.safetensors", fitted(kind)
    with pytest.raises(CausalError, match="not been fitted"):
        make(kind).save(path)
    original.save(path)
    for restored in (kind(2).restore(path), kind.restore(path)):
        assert np.array_equal(restored.transform(X), original.transform(X)) and repr(restored) == repr(original)
        assert (restored.identifiability(), restored.training) == (original.identifiability(), original.training)
    assert torch.equal(restored.scm.sample(5, 0)["x"], original.scm.sample(5, 0)["x"])
    assert np.array_equal(pickle.loads(pickle.dumps(original)).transform(X), original.transform(X))
    with pytest.raises(CausalError, match="has 2 sources"):
        kind(3).restore(path)
    with pytest.raises(CausalError, match=f"holds a saved {kind.__name__}"):
        (TCL if kind is IVAE else IVAE).restore(path)


@every
def test_the_causal_model(kind, fitted):
    template = fitted(kind)
    model, z = template.scm, template.transform(X[:1])[0]
    causes = {("u", "z0"), ("u", "z1")} if kind in (IVAE, TCL) else set()
    assert set(model.graph.edges) == {("z0", "x"), ("z1", "x")} | causes
    expected = template.inverse_transform([[1.0, z[1]], z])
    np.testing.assert_allclose(model.do(z0=1.0, z1=z[1]).mean("x").value, expected[0], atol=0.02)
    answer = model.condition(x=X[0], z0=z[0], z1=z[1]).counterfactual(z0=1.0).mean("x")
    np.testing.assert_allclose(answer.value, X[0] + expected[0] - expected[1], atol=1e-4)


def test_long_ids_stay_apart_and_inference_mode_is_harmless(fitted, device):
    with torch.inference_mode():
        template = make(TCL).fit(X, pd.DataFrame({"id": U + 10**17}), device=device)
    found, expected = template.scm.do(u=str(10**17 + 3)), fitted(TCL).scm.do(u=3)
    assert found.mean("z0").value == pytest.approx(expected.mean("z0").value)


@every
def test_plots(kind, fitted):
    template = fitted(kind)
    assert len(template.plot_traversals().axes) == len(plot_sources(template.transform(X), S).axes) == 2
    if kind is not LinearICA:
        assert tuple(template.plot_loss().axes[0].lines[0].get_ydata()) == template.training.losses
    pyplot.close("all")


def networks():
    torch.manual_seed(0)
    encoder = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Dropout(0.05), nn.Flatten())
    encoder[0].bias.requires_grad_(False)
    return {"encoder": encoder, "decoder": nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 16))}


@neural
@pytest.mark.filterwarnings("error")
def test_own_networks_on_images(kind, tmp_path, device):
    x, own = (X @ np.random.default_rng(0).normal(size=(3, 16))).reshape(-1, 1, 4, 4), networks()
    template = make(kind, **own).fit(x, U, device=device)
    assert not template.training.route.startswith("eager")
    for role, network in own.items():
        assert torch.equal(network[0].weight, networks()[role][0].weight)
        assert not torch.equal(network[0].weight.cpu(), getattr(template, role).body[0].weight)
    assert template.scm.sample(3)["x"].shape == (3, 1, 4, 4) and template.plot_traversals().axes[1].images
    template.save(tmp_path / "fit")
    assert np.array_equal(kind(2, **networks()).restore(tmp_path / "fit").transform(x), template.transform(x))
    with pytest.raises(CausalError, match="pass encoder= again"):
        kind.restore(tmp_path / "fit")
    with pytest.raises(CausalError, match="decoder gives 5 numbers"):
        make(kind, decoder=nn.Linear(2, 5)).fit(x, U)
    pyplot.close("all")


@neural
def test_an_interrupted_fit_is_usable_and_resumes(kind, fitted, tmp_path, monkeypatch, device):
    expected, run, calls = fitted(kind).transform(X), Step.run, iter(range(100))

    def interrupted(self, *args):
        if next(calls) == 1:
            raise KeyboardInterrupt
        return run(self, *args)

    monkeypatch.setattr(Step, "run", interrupted)
    template = make(kind)
    with pytest.raises(KeyboardInterrupt):
        template.fit(X, U, device=device, checkpoint=tmp_path / "run")
    assert template.training.interrupted and np.isfinite(template.transform(X)).all()
    assert np.array_equal(template.fit(X, U, device=device, checkpoint=tmp_path / "run").transform(X), expected)


def assert_runs_on_the_meta_device(model, guide, modules, data):
    place = torch.device("meta")
    modules, moved = [module.to(place) for module in modules], [part.to(place) for part in data]
    objective = Objective(model, guide, moved, modules, 0, place, Processes(place))
    step = Step(objective, Optimizer(objective.parameters, True), Processes(place), traced=True)
    assert step.route == "traced" and step.run(2, 0.01, 0).is_meta and not step._trace.uses_host
    assert all(tensor.is_meta or not tensor.dim() for tensor in step._trace.inputs)


@pytest.mark.parametrize(("kind", "u"), [*((kind, U) for kind in NEURAL), (IVAE, np.linspace(0, 1, 1200)[:, None])])
def test_model_and_guide_run_in_stock_pyro_and_on_the_meta_device(kind, u):
    template = make(kind, steps=1).fit(X, u, device="cpu")
    data = [torch.tensor(X, dtype=torch.float32, device="cpu"), torch.tensor(u, device="cpu")]
    with pyro.get_param_store().scope():
        svi = pyro.infer.SVI(template.model, template.guide, pyro.optim.Adam({}), pyro.infer.Trace_ELBO())
        assert np.isfinite(svi.step(*data))
    assert_runs_on_the_meta_device(template.model, template.guide, [template._parts], data)


@pytest.mark.parametrize(("size", "rows"), [(3, 1), (2, 5)])
def test_every_stage_runs_on_the_meta_device(size, rows, monkeypatch):
    """With only the modules that the stage names moved there. The first case has a flow, and the second none."""
    run, seen = Stages.run, []

    def checked(self, model, guide, *data, modules, **options):
        twin, parts = copy.deepcopy((model, modules))
        seen.append(assert_runs_on_the_meta_device(twin, guide, parts, data))
        run(self, model, guide, *data, modules=modules, **options)

    monkeypatch.setattr(Stages, "run", checked)
    make(TCL, size, steps=1).fit(np.tile(X, (rows, 1)), np.tile(U, rows), device="cpu")
    assert len(seen) == 3
