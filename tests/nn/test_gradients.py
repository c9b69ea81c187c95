from dataclasses import replace

import numpy as np
import pytest

from ddpm_np.checks.cases import TINY, all_cases
from ddpm_np.checks.measure import gradient_error
from ddpm_np.loss import l_simple
from ddpm_np.nn.network import Inputs, Network
from ddpm_np.ops.cpu import CpuOps
from ddpm_np.ops.reference import Ops
from ddpm_np.rng import Random
from tests.helpers import random_params

CASES = {case.name: case for case in all_cases()}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("ops", [Ops(), CpuOps(1)], ids=["reference", "fast"])
def test_backward_matches_finite_differences(ops, name):
    assert gradient_error(ops, CASES[name]) < 1e-6


def test_the_check_sees_a_slightly_wrong_derivative():
    class Wrong(Ops):
        def silu_backward(self, dy, z):
            return super().silu_backward(dy, z) * 1.0001

    assert gradient_error(Wrong(), CASES["residual block"]) > 1e-6


def batch_gradient(ops, params, config=TINY):
    x, eps = np.random.default_rng(0).normal(size=(2, 7, 8, 12, 3))
    t, random = np.arange(7) * 100 + 1, Random.for_images(np, 0, range(7))
    network = Network(config, ops)
    return network.gradient(
        params, Inputs(x, t, random), lambda output, rows: l_simple(output, eps[rows])
    )


@pytest.fixture
def params():
    return random_params(Network(TINY, Ops()).layout).astype(np.float64)


def test_the_gradient_of_the_batch_loss(params):
    direction = np.random.default_rng(1).normal(size=params.shape) * 1e-6
    above, below = (batch_gradient(CpuOps(2), params + d)[0] for d in (direction, -direction))
    assert batch_gradient(CpuOps(2), params)[1] @ direction == pytest.approx(
        (above - below) / 2, 1e-6, 0
    )


@pytest.mark.parametrize(("threads", "shard_images"), [(1, 2), (2, 1), (3, 2), (16, 8)])
def test_sharding_changes_nothing_even_with_dropout(params, threads, shard_images):
    ops = CpuOps(threads)
    ops.shard_images, ops.least_values = shard_images, 1
    (loss, grad), (whole_loss, whole_grad) = (batch_gradient(o, params) for o in (ops, Ops()))
    assert loss == pytest.approx(whole_loss)
    np.testing.assert_allclose(grad, whole_grad, atol=1e-10)
    assert loss != pytest.approx(batch_gradient(ops, params, replace(TINY, dropout=0))[0])
