import numpy as np
import pytest

from ddpm_np.extensions.muon import Muon, orthogonalise
from ddpm_np.nn.unet import UNet
from ddpm_np.training import Recipe, State, descend
from tests.cases import ODD


def test_singular_vectors_stay_and_singular_values_come_near_one():
    rng = np.random.default_rng(0)
    U, _, Vt = np.linalg.svd(rng.normal(size=(40, 6)), full_matrices=False)
    (found,) = orthogonalise((U * np.geomspace(1, 30, 6) @ Vt)[None])
    core = U.T @ found @ Vt.T
    np.testing.assert_allclose(core, np.diag(np.diag(core)), atol=1e-9)
    assert np.diag(core) == pytest.approx(np.ones(6), abs=0.35)


def test_only_hidden_matrices_differ_from_adam_and_an_overflow_changes_nothing():
    layout = UNet(ODD).layout
    grad = np.random.default_rng(0).normal(size=layout.size).astype(np.float32)
    adam, muon = (State.starting_at(np.zeros_like(grad)) for _ in range(2))
    for state, update in ((adam, descend), (muon, Muon(layout))):
        state.step = 1
        update(state, grad * np.inf, np.inf, 0.1, Recipe())
        update(state, grad, 0.5, 0.1, Recipe())
    assert (adam.m == muon.m).all() and (adam.v == muon.v).all()
    ours, theirs = layout.views(muon.params), layout.views(adam.params)
    for name in ("conv_in.weight", "time.dense1.weight", "down.0.0.conv1.bias"):
        assert (ours[name] == theirs[name]).all()
    for name in ("down.0.0.conv1.weight", "middle.0.attention.qkv.weight"):
        step = ours[name].reshape(-1, ours[name].shape[-1])
        assert (
            np.linalg.cond(step) < 2 and (step.ravel() * layout.views(grad)[name].ravel()).sum() < 0
        )
