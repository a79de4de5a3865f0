"""SparseICA with as many columns as sources, where the covariance alone cannot choose the rotation."""

import numpy as np
import pytest
import torch

from causalppl.latent import SparseICA, mcc, square, structurally_sparse
from causalppl.latent.masked import MaskedDecoder


def test_curvature_settles_the_rotation(device, tmp_path):
    x, support, s = structurally_sparse(3, dim=4, rows=5000, observed=4)
    x, support = np.insert(x, 1, 7.0, 1), np.insert(support, 1, False, 0)
    template = SparseICA(4, steps=300).fit(x, device=device)
    z = template.transform(x)
    assert mcc(z, s) > 0.99 and template.identifiability()
    assert sorted(map(tuple, template.support.T)) == sorted(map(tuple, support.T))
    assert np.abs(template.inverse_transform(z) - x).mean() < 0.03
    template.save(path := tmp_path / "fit.safetensors")
    np.testing.assert_array_equal(SparseICA.restore(path).transform(x), z)


def test_a_linear_ring_has_a_twin_and_is_not_identified(device):
    weights = np.eye(5) + 0.6 * np.roll(np.eye(5), 1, 1)
    twin = 0.6 * np.eye(5) + np.roll(np.eye(5), 1, 1)
    assert np.allclose(weights @ weights.T, twin @ twin.T)
    x = np.random.default_rng(0).normal(size=(3000, 5)) @ weights.T
    verdict = SparseICA(5, steps=100).fit(x, device=device).identifiability()
    assert not any(verdict.sources) and "another sparse decoder fits as well" in str(verdict)


def test_curving_each_column_of_a_linear_mixture_identifies_nothing(device):
    rng = np.random.default_rng(0)
    weights = np.diag([1.0, 0.9, 1.1, 1.0]) + np.roll(np.diag([0.8, -1.0, 0.9, 0.9]), 1, 1)
    x = np.sinh(rng.normal(size=(3000, 4)) @ weights.T / 2)
    assert not any(SparseICA(4, steps=100).fit(x, device=device).identifiability().sources)


def test_straight_sources_are_those_of_the_linear_part():
    x, ring, s = structurally_sparse(3, dim=4, rows=4000, observed=4)
    more = np.random.default_rng(0).normal(size=(4000, 4))
    with torch.device("cpu"), torch.no_grad():
        linear = torch.eye(4) + 0.6 * torch.eye(4).roll(1, 1)
        y = square.normal_columns(torch.tensor(np.c_[x, more @ linear.numpy().T]), 8).float()
        support = torch.block_diag(torch.tensor(ring), linear > 0)
        solution = MaskedDecoder(support, y.dtype).fit(y, torch.tensor(np.c_[s, more]).float(), 15)
        assert square.straight(solution, y) == [4, 5, 6, 7]


def test_the_density_and_its_scores_against_autograd():
    with torch.device("cpu"):
        draws = torch.Generator().manual_seed(0)
        support = (torch.eye(3) + torch.eye(3).roll(1, 1)).bool()
        decoder = MaskedDecoder(support, torch.float64)
        weights = 0.03 * torch.randn(3, 40, dtype=torch.float64, generator=draws)
        weights[:, -4:-1] += torch.eye(3)
        z = torch.randn(4, 3, dtype=torch.float64, generator=draws)
        y = decoder._decode(weights, z)[0]
        solution = decoder._invert(weights, y, y, 8)
        slopes = torch.autograd.functional.jacobian(lambda z: decoder._decode(weights, z)[0].sum(0), z).transpose(0, 1)
        assert not slopes[:, ~support].any()
        torch.testing.assert_close(solution.log_density, -z.square().sum(1) / 2 - slopes.det().abs().log())
        scores = torch.autograd.functional.jacobian(lambda w: decoder._invert(w, y, y, 8).log_density, weights)
        torch.testing.assert_close(decoder._scores(weights, z, solution.jacobians), scores.flatten(1))


@pytest.mark.parametrize("change", [np.round, lambda x: x.clip(0), lambda x: x[:500], lambda x: np.tile(x, 2)])
def test_point_masses_few_rows_and_more_columns_have_no_exact_fit(change):
    x = np.random.default_rng(0).normal(size=(2000, 3))
    assert square.normal_columns(torch.from_numpy(x), 3) is not None
    assert square.normal_columns(torch.from_numpy(change(x)), 3) is None
