"""Files of format version 1. Every later release must open them and give these answers."""

from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
from safetensors.numpy import load_file

from causalppl import parameter, scm
from causalppl.latent import IVAE, TCL

SAVED = Path(__file__).parent / "saved"


@scm(states={"coin": ["tails", "heads"]})
def flips():
    pyro.sample("coin", dist.Bernoulli(parameter("bias", dist.Beta(1.0, 1.0))))


def test_a_fitted_story():
    """It saw 300 heads in 1,000 flips."""
    answer = flips.restore(SAVED / "flips.safetensors").prob({"coin": "heads"})
    assert (answer.value, answer.stderr) == pytest.approx((301 / 1002, (0.3 * 0.7 / 1000) ** 0.5), rel=0.01)


def test_a_template():
    template = IVAE.restore(SAVED / "ivae.safetensors")
    np.testing.assert_allclose(template.transform([[0.5, -0.5]]), [[-0.40551, 0.25106]], atol=1e-4)
    assert template.scm.states["u"] == tuple("abcdef")


def test_a_template_with_a_flow():
    sources = TCL.restore(SAVED / "flow.safetensors").transform([[0.5, -0.5]])
    np.testing.assert_allclose(sources, [[0.20916, 0.12640]], atol=1e-4)


@pytest.mark.parametrize(("name", "restore"), [("flips", flips.restore), ("ivae", IVAE.restore), ("flow", TCL.restore)])
def test_nothing_is_lost_on_opening(tmp_path, name, restore):
    """Saved again, it has every tensor that the old file has."""
    restore(SAVED / f"{name}.safetensors").save(tmp_path / "again")
    old, new = load_file(SAVED / f"{name}.safetensors"), load_file(tmp_path / "again")
    assert old
    for key, tensor in old.items():
        np.testing.assert_allclose(new[key], tensor, rtol=1e-6, err_msg=key)
