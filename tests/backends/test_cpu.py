from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest

from ddpm_np import select_backend
from ddpm_np.app.check import NETWORKS
from ddpm_np.backends.agreement import disagreement
from ddpm_np.backends.backend import Backend
from ddpm_np.backends.cpu import attention, fast_cpu, group_norm, products
from ddpm_np.backends.cpu.convolution import conv, conv_backward, transform_filters
from ddpm_np.backends.cpu.fast_cpu import CpuBackend, CpuOps
from ddpm_np.backends.guest import working
from ddpm_np.backends.threads import Team, here, in_threads
from ddpm_np.backends.winograd import make_tiling, tiles
from ddpm_np.nn.operations import Dropout, Geometry, Norm, Ops
from ddpm_np.rng import Random
from tests.cases import ODD, all_cases
from tests.helpers import random_model

TILINGS = [(tile, upsample) for upsample in (False, True) for tile in tiles(upsample)]


@pytest.fixture(params=["Haswell", "SkylakeX"])
def either_kernel(request, monkeypatch):
    """Takes the paths meant for this kernel of OpenBLAS, whichever one does the work."""
    library = SimpleNamespace(info=lambda: [{"architecture": request.param}])
    monkeypatch.setattr(products, "blas", lambda: library)
    products.avx512.cache_clear()
    products.piece.cache_clear()
    yield
    products.avx512.cache_clear()
    products.piece.cache_clear()


def test_the_fast_operations_are_the_cpu_default():
    assert type(select_backend("cpu")) is CpuBackend


@pytest.mark.usefixtures("either_kernel")
@pytest.mark.parametrize("case", list(all_cases()), ids=lambda case: case.name)
def test_float32_agrees_with_the_reference(case, monkeypatch):
    monkeypatch.setattr(group_norm, "blocks", lambda count, width=1: [slice(0, 3), slice(3, count)])
    assert case.difference(CpuBackend()) < 5e-5


@pytest.mark.usefixtures("either_kernel")
@pytest.mark.parametrize("case", list(all_cases())[-3:], ids=lambda case: case.name)
def test_gradients_of_work_in_pieces(case):
    assert case.gradient_error(CpuOps()) < 1e-6


@pytest.mark.usefixtures("either_kernel")
@pytest.mark.parametrize("upsample", [False, True])
@pytest.mark.parametrize(("shape", "c_out"), [((70, 63, 3, 24), 8), ((12, 12, 7, 320), 192)])
def test_convolution_without_a_backward_pass(shape, c_out, upsample):
    rng, geometry, fast = (
        np.random.default_rng(0),
        Geometry(upsample=upsample),
        CpuOps(training=False),
    )
    x, weight = rng.normal(size=shape), rng.normal(size=(3, 3, shape[3], c_out))
    bias = rng.normal(size=(shape[2], c_out))
    ((found, _),) = in_threads(lambda x: fast.conv(x, weight, bias, geometry), [x], cores=3)
    np.testing.assert_allclose(found, Ops().conv(x, weight, bias, geometry)[0], atol=1e-7)


@pytest.mark.usefixtures("either_kernel")
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("m", "k", "n"),
    [(9, 10, 30_000), (9, 10, 30_011), (5000, 24, 24), (5003, 24, 24), (8, 130, 900)],
)
def test_products_in_pieces(m, k, n, transposed):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(m, k)), rng.normal(size=(2, k, n))
    b = b.swapaxes(1, 2).copy().swapaxes(1, 2) if transposed else b
    wider = np.zeros((2, m, n + 3))
    products.multiply(a, b, wider[..., 3:])
    for found in (products.multiply(a, b), wider[..., 3:]):
        np.testing.assert_allclose(found, a @ b, atol=1e-10)


def test_the_reference_convolution_by_its_definition():
    rng = np.random.default_rng(0)
    x, weight = rng.normal(size=(4, 5, 2, 3)), rng.normal(size=(3, 3, 3, 6))
    y, _ = Ops().conv(x, weight, np.zeros(6), Geometry())
    np.testing.assert_allclose(y[2, 1], np.einsum("ijnc,ijck->nk", x[1:4, 0:3], weight))
    np.testing.assert_allclose(y[0, 4], np.einsum("ijnc,ijck->nk", x[:2, 3:], weight[1:, :2]))


@pytest.mark.parametrize(("tile", "upsample"), TILINGS)
def test_every_tiling_at_every_overhang(tile, upsample):
    rng, geometry = np.random.default_rng(0), Geometry(upsample=upsample)
    weight, bias = rng.normal(size=(3, 3, 3, 5)), rng.normal(size=5)
    filters = transform_filters(weight, make_tiling(tile, upsample, np.float64), True)
    h, w = tile
    for H, W in product(range(1, 2 * h + 2), (1, w, w + 1, 3 * w - 1)):
        x = rng.normal(size=(H, W, 1 + H % 2, 3))
        y, padded = Ops().conv(x, weight, bias, geometry)
        plain = y, *Ops().conv_backward(np.cos(y), padded, weight, geometry)[:2]
        y, saved = conv(x, filters, bias)
        for found, expected in zip((y, *conv_backward(np.cos(y), *saved)), plain, strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-8)


def test_the_check_command_reaches_every_size_of_tile(monkeypatch):
    used = set()

    def spy(weight, tiling, training):
        used.update((tiling.down.m, tiling.across.m))
        return transform_filters(weight, tiling, training)

    monkeypatch.setattr(fast_cpu, "transform_filters", spy)
    assert all(disagreement(CpuBackend(), config)[0] < 1 for config in NETWORKS.values())
    assert used == {m for tile, _ in TILINGS for m in tile}


@pytest.mark.usefixtures("either_kernel")
@pytest.mark.parametrize("ops", [Ops(), CpuOps()], ids=["reference", "fast"])
@pytest.mark.parametrize(("offset", "gain"), [(1000, 1), (0, 300)])
@pytest.mark.filterwarnings("error")
def test_group_norm_with_a_large_mean_or_a_large_output(ops, offset, gain):
    x = (np.random.default_rng(0).normal(size=(8, 8, 2, 8)) + offset).astype(np.float32)
    gamma, beta, norm = np.full(8, gain, np.float32), np.zeros(8, np.float32), Norm(2, 1e-6)
    results = []
    for backend, values in ((ops, x), (Ops(), x.astype(np.float64))):
        y, saved = backend.norm_silu_dropout(values, gamma, beta, norm, None)
        results.append([y, *backend.norm_silu_dropout_backward(np.sin(values), saved)])
    for found, expected in zip(*results, strict=True):
        assert abs(found - expected).max() < 1e-3 * abs(expected).max()


@pytest.mark.parametrize(("heads", "gain"), [(1, 1), (3, 1), (3, 30)])
@pytest.mark.parametrize("block", [50, 2000, 2**16])
def test_attention_in_blocks(heads, gain, block, monkeypatch):
    monkeypatch.setattr("ddpm_np.backends.threads.BLOCK", block)
    monkeypatch.setattr(attention, "blocks", attention.blocks.__wrapped__)
    qkv = gain * np.random.default_rng(0).normal(size=(5, 7, 3, 36))
    found, _ = CpuOps(training=False).attention(qkv, heads)
    np.testing.assert_allclose(found, Ops().attention(qkv, heads)[0], atol=1e-9)


@pytest.mark.parametrize("head_size", [None, 4])
@pytest.mark.parametrize("batch", [1, 3])
def test_sampling_with_idle_cores_helping(head_size, batch, monkeypatch):
    for name in ("SMALL", "TINY", "WORTH_A_THREAD"):
        monkeypatch.setattr(products, name, 1)
    config = replace(ODD, attention_head_dim=head_size)
    x = np.random.default_rng(0).normal(size=(batch, 8, 12, 3))
    found, expected = (
        random_model(config, backend=b).predict(x, 9) for b in (CpuBackend(3), Backend())
    )
    assert abs(found - expected).max() < 1e-5 * abs(expected).max()


@pytest.mark.usefixtures("either_kernel")
@working()
def test_timing_cannot_change_a_products_bits(monkeypatch):
    monkeypatch.setattr(products, "WORTH_A_THREAD", 1)
    rng = np.random.default_rng(0)
    for shapes in (((7, 99, 200), (7, 200, 33)), ((777, 200), (200, 33)), ((6, 6), (5, 6, 9999))):
        a, b = (rng.random(shape, np.float32) for shape in shapes)
        monkeypatch.setattr(here, "team", Team(cores=4, started=4))
        all_busy = products.matmul(a, b)
        here.team.finished = [None] * 3
        assert (products.matmul(a, b) == all_busy).all()


def test_dropout_drops_its_share_and_keeps_the_mean():
    x = np.random.default_rng(0).normal(size=(20, 20, 4, 16))
    dropout = Dropout(0.25, Random.for_images(0, range(4)), 1)
    y, _ = Ops().dropout(np.ones_like(x), dropout)
    assert ((y == 0).mean(), y.mean()) == pytest.approx((0.25, 1), abs=0.015)
