from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from ddpm_np.backends.backend import Backend
from ddpm_np.backends.cpu.fast_cpu import CpuBackend, CpuOps
from ddpm_np.extensions.targets import AsEps, coefficients
from ddpm_np.io.settings import Diffusion
from ddpm_np.nn.operations import Ops
from ddpm_np.nn.unet import UNet
from ddpm_np.training import Recipe, draw_batch, loss_and_gradient
from tests.cases import ODD, all_cases
from tests.helpers import blobs, random_params

CASES = {case.name: case for case in all_cases()}
ABAR = Diffusion().alpha_bars()


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("ops", [Ops(), CpuOps()], ids=["reference", "fast"])
def test_backward_matches_finite_differences(ops, name):
    assert CASES[name].gradient_error(ops) < 1e-6


def test_the_check_sees_a_slightly_wrong_derivative():
    class Wrong(Ops):
        def silu_backward(self, dy, z):
            return super().silu_backward(dy, z) * 1.0001

    assert CASES["residual block"].gradient_error(Wrong()) > 1e-6


def batch_gradient(backend, params, config=ODD, target="eps"):
    unet, images = UNet(config), blobs(7, size=(8, 12), channels=3)
    work = partial(loss_and_gradient, AsEps(unet, *coefficients(target, ABAR)), ABAR)
    return backend.gradient(unet, work)(params, draw_batch(images, 1000, Recipe(batch_size=7), 1))


@pytest.fixture
def params():
    return random_params(UNet(ODD).layout).astype(np.float64)


@pytest.mark.parametrize("target", ["eps", "v", "x0", "mean"])
def test_the_gradient_of_the_batch_loss(params, target):
    direction = np.random.default_rng(1).normal(size=params.shape) * 1e-6
    gradient = partial(batch_gradient, CpuBackend(), target=target)
    above, below = (gradient(params + d)[0] for d in (direction, -direction))
    _, grad, norm = gradient(params)
    assert grad @ direction == pytest.approx((above - below) / 2, 1e-6, 0)
    assert norm == pytest.approx(np.linalg.norm(grad))


@pytest.mark.parametrize("kind", [Backend, CpuBackend])
@pytest.mark.parametrize(("threads", "shard_images"), [(1, 2), (2, 1), (3, 2), (16, 8)])
def test_sharding_changes_nothing_even_with_dropout(params, kind, threads, shard_images):
    backend = kind(threads)
    backend.shard_images, backend.least_values = shard_images, 1
    backend.in_processes = lambda unet: False
    (loss, grad, _), whole = (batch_gradient(each, params) for each in (backend, Backend()))
    assert loss == pytest.approx(whole[0])
    np.testing.assert_allclose(grad, whole[1], atol=1e-10)
    assert loss != pytest.approx(batch_gradient(backend, params, replace(ODD, dropout=0))[0])
