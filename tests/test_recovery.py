"""Short versions of benchmarks/latent.py, and what each template says of identifiability."""

import itertools
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from causalppl import CausalError
from causalppl.latent import (
    IVAE,
    TCL,
    BetaVAE,
    LinearICA,
    SparseICA,
    contrastive,
    mcc,
    nonstationary,
    structural_sparsity,
    structurally_sparse,
)
from causalppl.latent.flow import Flow
from causalppl.latent.identifiability import by_modulation

X, U, S = nonstationary(11, dim=3, segments=12, per_segment=500, layers=2)


def mixed(s):
    first, second = np.linalg.qr(np.random.default_rng(0).normal(size=(2, s.shape[1], s.shape[1]))).Q
    return (np.tanh(s @ first) + 0.2 * s @ first) @ second


@pytest.mark.parametrize(("kind", "layers", "least"), [(IVAE, 2, 0.98), (TCL, 2, 0.98), (TCL, 4, 0.95)])
def test_the_benchmark(kind, layers, least, device):
    x, u, s = nonstationary(12, layers=layers)
    template = kind(5).fit(x, u, device=device)
    assert mcc(template.transform(x), s) > least and template.identifiability()
    assert mcc(LinearICA(5).fit(x).transform(x), s) < 0.8


def test_the_foils_do_not_recover_the_sources(device):
    vae, tcl = BetaVAE(3, 1, steps=300).fit(X, device=device), TCL(3, segments=12, steps=500).fit(X, device=device)
    assert mcc(vae.transform(X), S) < 0.9 < 0.97 < mcc(tcl.transform(X), S)
    assert not vae.identifiability() and not LinearICA(3).fit(X).identifiability()


@pytest.mark.parametrize("law", ["gauss", "laplace"])
def test_the_causal_model_follows_the_prior_and_the_segments(law, device):
    x, u, s = nonstationary(13, dim=3, segments=12, per_segment=500, layers=2, observed=6, law=law)
    template = IVAE(3, steps=500, prior=None if law == "gauss" else law).fit(x, 2000 + 5 * u, device=device)
    z, drawn = template.transform(x), template.scm.do(u=2015).sample(50_000, 0)
    assert mcc(z, s, rank=True) > 0.97 and mcc(z, s) > (0.97 if law == "gauss" else 0.92)
    z0 = drawn["z0"].cpu().numpy()
    assert z0.std() == pytest.approx(z[u == 3, 0].std(), rel=0.15)
    assert np.mean(((z0 - z0.mean()) / z0.std()) ** 4) == pytest.approx(3 if law == "gauss" else 6, rel=0.15)
    assert drawn["x"].std(0).cpu().numpy() == pytest.approx(x[u == 3].std(0), rel=0.15)
    assert template.scm.distribution("u")[2015] == pytest.approx(1 / 12)
    with pytest.raises(CausalError, match="fitted labels 2000, 2005"):
        template.scm.do(u=3)


def test_a_continuous_u(device):
    rng = np.random.default_rng(0)
    u = rng.uniform(0, 60, 6000)
    s = np.exp(0.7 * np.sin(u[:, None] * [0.2, 0.45, 0.7])) * rng.normal(size=(6000, 3))
    template = IVAE(3, steps=600).fit(x := mixed(s), u, device=device)
    assert mcc(template.transform(x), s) > 0.96 and template.identifiability()
    assert template.scm.mean("u").value == pytest.approx(30, abs=0.6)
    with pytest.raises(CausalError, match="'u' cannot be 61"):
        template.scm.do(u=61)
    with pytest.raises(CausalError, match="does not label segments"):
        TCL(3).fit(x, u)


def test_many_segments(device):
    x, u, s = nonstationary(14, dim=3, segments=400, per_segment=20, layers=2)
    assert mcc(TCL(3, steps=400).fit(x, u, device=device).transform(x), s) > 0.95


@pytest.mark.parametrize("kind", [IVAE, TCL])
def test_u_is_needed(kind):
    with pytest.raises(CausalError, match="needs"):
        kind(3).fit(X)
    with pytest.raises(CausalError, match="single value"):
        kind(3).fit(X, np.zeros(len(X)))


@pytest.mark.parametrize(
    ("fault", "segments", "rows", "sound"),
    [
        (None, 12, 500, {0, 1, 2}),
        ("tied", 12, 500, {2}),
        ("still", 12, 500, {2}),
        ("means", 12, 500, set()),
        ("nothing", 12, 500, set()),
        ("nothing", 12, 30, set()),
        (None, 2, 3000, set()),
    ],
)
def test_planted_violations_are_found(fault, segments, rows, sound, device):
    rng, u = np.random.default_rng(3), np.repeat(np.arange(segments), rows)
    scale, loc = rng.uniform(0.5, 3, (segments, 3)), rng.uniform(-2, 2, (segments, 3)) * (fault == "means")
    if fault:
        scale[:, : 2 if fault in ("tied", "still") else 3] = scale[:, :1] if fault == "tied" else 1
    s = loc[u] + scale[u] * rng.normal(size=(len(u), 3))
    template = TCL(3).fit(x := mixed(s), u, device=device)
    verdict, truth = template.identifiability(), np.abs(np.corrcoef(template.transform(x).T, s.T)[:3, 3:])
    assert {truth[i].argmax() for i in range(3) if verdict.sources[i]} == sound, verdict
    assert all(truth[i].max() > 0.95 for i in range(3) if verdict.sources[i])


@pytest.mark.parametrize(("gaussian", "sound"), [(0, 4), (1, 4), (2, 2)])
def test_linear_ica(gaussian, sound):
    rng = np.random.default_rng(0)
    s = np.column_stack([rng.normal(size=(5000, gaussian)), rng.laplace(size=(5000, 4 - gaussian))])
    template = LinearICA(4).fit(x := s @ rng.normal(size=(4, 6)))
    assert sum(template.identifiability().sources) == sound and mcc(template.transform(x), s[:, gaussian:]) > 0.99
    assert template.scm.sample(50_000, 0)["x"].std(0).cpu().numpy() == pytest.approx(x.std(0), rel=0.03)


@pytest.mark.parametrize(("kind", "size"), [(LinearICA, 1), (LinearICA, 2), (TCL, 1), (SparseICA, 1)])
def test_too_few_sources_are_not_identified(kind, size, device):
    segments = 24 if kind is TCL else 1  # The others assume one distribution for all rows.
    x, u, _ = nonstationary(1, dim=4, segments=segments, per_segment=9600 // segments, layers=1, law="laplace")
    template = kind(size) if kind is LinearICA else kind(size, steps=100)
    verdict = template.fit(x, u, device=device).identifiability()
    assert not any(verdict.sources) and "unexplained" in str(verdict)


@pytest.mark.parametrize("law", ["normal", "laplace"])
def test_an_outlier_identifies_nothing(law):
    rng = np.random.default_rng(0)
    s = getattr(rng, law)(size=(2000, 2))
    s[:3] = [60], [25], [10]  # With no gap below it, which `fit` would refuse.
    template = LinearICA(2).fit(x := s @ rng.normal(size=(2, 2)))
    assert mcc(template.transform(x[1:]), s[1:]) < 0.9 and not any(template.identifiability().sources)


def test_rows_learned_by_heart_are_no_modulation(device):
    for seed in range(3):
        x = np.repeat(np.random.default_rng(seed).normal(size=(300, 2)), 8, 0)
        assert not any(TCL(2, 12, steps=300).fit(x, device=device).identifiability().sources)


def test_mixing_that_is_left_over_is_found():
    rng, u = np.random.default_rng(0), np.repeat(np.arange(12), 400)
    s = rng.uniform(0.5, 3, (12, 2))[u] * rng.normal(size=(len(u), 2))
    assert by_modulation(s, u, "gaussian")
    s[:, 0] += np.sin(4 * s[:, 1])
    assert "partly a function of z1" in by_modulation(s, u, "gaussian").reasons[0]


def test_mixing_that_no_single_source_shows_is_found():
    rng, u = np.random.default_rng(0), np.repeat(np.arange(20), 200)
    s = (scale := rng.uniform(0.5, 3, (20, 3))[u]) * rng.normal(size=(len(u), 3))
    assert by_modulation(s, u, "gaussian")
    s[:, 0] += 0.8 * scale[:, 0] * np.tanh(s[:, 1]) * np.tanh(s[:, 2])
    assert "partly a function of the others together" in by_modulation(s, u, "gaussian").reasons[0]


@pytest.mark.parametrize("law", ["gaussian", "laplace"])
def test_mixing_that_leaves_the_sources_uncorrelated_is_found(law):
    """Turning two sources by an angle that depends on their length is too fine for any low-order test."""
    _, u, s = nonstationary(3, dim=2, segments=20, per_segment=800, law="laplace" if law == "laplace" else "gauss")
    assert by_modulation(s, u, law)
    turned = (s @ [1, 1j]) * np.exp(0.7j * np.sin(6 * np.linalg.norm(s, axis=1)))
    z = np.column_stack([turned.real, turned.imag])
    assert mcc(z, s) < 0.9 and "than the fit has found" in str(verdict := by_modulation(z, u, law))
    assert not any(verdict.sources) and "A yes means" not in str(verdict)


def test_a_wavy_function_of_two_other_sources_is_found():
    _, u, s = nonstationary(3, dim=3, segments=20, per_segment=300)
    s[:, 0] += 1.5 * np.sin(1.5 * s[:, 1]) * np.sin(1.5 * s[:, 2]) * s[:, 0].reshape(20, -1).std(1)[u]
    assert "the other sources predict" in by_modulation(s, u, "gaussian").reasons[0]


def test_sources_that_drift_in_time_are_not_taken_for_mixed():
    from scipy.signal import lfilter

    rng, u = np.random.default_rng(0), np.repeat(np.arange(20), 1000)
    s = rng.uniform(0.5, 3, (20, 3))[u] * lfilter([1], [1, -0.9], rng.normal(size=(len(u), 3)), axis=0)
    assert "A yes means" in str(verdict := by_modulation(s, u, "gaussian")) and verdict


def test_a_poor_fit_of_a_wavy_mixture_gets_no_yes(device):
    _, u, s = nonstationary(3, dim=2, segments=20, per_segment=200)
    x = s / s.std()
    x[:, 0] += 1.2 * np.sin(4 * x[:, 1])
    x[:, 1] += 1.2 * np.sin(4 * x[:, 0])
    template = TCL(2, steps=200).fit(x, u, device=device)
    assert mcc(template.transform(x), s, rank=True) < 0.9 and not any(template.identifiability().sources)


def test_the_flow_against_autograd():
    torch.manual_seed(0)
    flow, x = Flow(3, 4).double(), torch.randn(5, 3, dtype=torch.float64)
    torch.testing.assert_close(flow(x), x, atol=1e-5, rtol=0)
    for weight in flow.parameters():
        torch.nn.init.normal_(weight, std=0.4)
    jacobians = torch.func.vmap(torch.func.jacrev(lambda row: flow(row[None])[0]))(x)
    torch.testing.assert_close(flow.with_volume(x)[1], jacobians.slogdet()[1], atol=1e-5, rtol=0)


def test_few_rows_and_columns_that_add_nothing(device, tmp_path):
    """Without the flow this is recovered at about 0.87."""
    x, u, s = nonstationary(106, per_segment=100, activation="lrelu")
    x = np.column_stack([x, np.ones(len(x)), x[:, 0] - x[:, 1]])
    template = TCL(5).fit(x, u, device=device)
    assert mcc(z := template.transform(x), s) > 0.95 and template.identifiability()
    template.save(tmp_path / "fit")
    assert np.array_equal(TCL.restore(tmp_path / "fit").transform(x), z)


def test_sparsity_recovers_gaussian_sources(device):
    x, support, s = structurally_sparse(5, dim=3, rows=4000)
    sparse, dense = (SparseICA(3, weight, steps=400).fit(x, device=device) for weight in (0.15, 0))
    assert mcc(dense.transform(x), s) < 0.9 < 0.95 < mcc(sparse.transform(x), s)
    assert sorted(map(tuple, sparse.support.T)) == sorted(map(tuple, support.T))
    assert sparse.identifiability() and not dense.identifiability()
    assert not SparseICA(3, steps=300).fit(mixed(s), device=device).identifiability()


@given(arrays(bool, st.tuples(st.integers(1, 5), st.integers(1, 4))))
def test_structural_sparsity_against_its_definition(support):
    parents = [set(np.flatnonzero(row)) for row in support]
    groups = [group for size in range(1, 6) for group in itertools.combinations(parents, size)]
    expected = [any(set.intersection(*group) == {k} for group in groups) for k in range(support.shape[1])]
    assert list(structural_sparsity(support)) == expected


@given(st.integers(0, 99), st.integers(1, 4))
def test_mcc_against_every_permutation(seed, size):
    z, s = np.random.default_rng(seed).normal(size=(2, 12, size))
    table = np.abs(np.corrcoef(z.T, s.T)[:size, size:])
    best = max(table[range(size), order].mean() for order in itertools.permutations(range(size)))
    assert mcc(z, s) == pytest.approx(best) and mcc(-np.exp(s[:, ::-1]), s, rank=True) == pytest.approx(1)
    assert mcc(np.zeros_like(s), s) == 0 and mcc(s[:, :1], s) == pytest.approx(1 / size)


SCRIPT = """
import os, sys, numpy as np
from causalppl.latent import IVAE, TCL, nonstationary
x, u, s = nonstationary(11, dim=3, segments=12, per_segment=500, layers=2)
fits = TCL(3, steps=50), IVAE(3, steps=300)
found = [fit.fit(x, u, device="cpu", checkpoint=sys.argv[1] + "/run").transform(x) for fit in fits]
np.save(sys.argv[1] + "/" + os.environ["RANK"], found)
try:
    fits[0].fit(x, u, device="cpu", seed=int(os.environ["RANK"]))
except Exception as error:
    print(error)
"""


def test_two_processes_against_one(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command = [sys.executable, *launch, "--local-addr=127.0.0.1", tmp_path / "script.py", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and done.stdout.count("processes differ") == 2, done.stderr
    first, second = (np.load(tmp_path / f"{rank}.npy") for rank in range(2))
    assert np.array_equal(first, second)
    # TCL draws no noise, so the two halves of each batch add up to the same steps.
    np.testing.assert_allclose(first[0], TCL(3, steps=50).fit(X, U, device="cpu").transform(X), atol=0.02)
    assert mcc(first[1], IVAE(3, steps=300).fit(X, U, device="cpu").transform(X)) > 0.995


def test_a_source_is_not_folded(device, monkeypatch):
    """Here the linear start leads toward one source's size, which tells the segments apart as well as the source."""
    monkeypatch.setattr(contrastive, "_CURVES", {"wide": 0})  # As for more columns than sources. A flow cannot fold.
    x, u, s = nonstationary(2, activation="lrelu")
    assert mcc(TCL(5, steps=1600).fit(x, u, device=device).transform(x), s) > 0.95
