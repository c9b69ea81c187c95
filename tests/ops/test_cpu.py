import threading
from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
from threadpoolctl import threadpool_info

from ddpm_np.checks.cases import TINY, all_cases, cpu_cases
from ddpm_np.checks.measure import disagreement, gradient_error
from ddpm_np.ops import attention, group_norm, products
from ddpm_np.ops.convolution import transform_filters
from ddpm_np.ops.cpu import CpuOps
from ddpm_np.ops.device import select_ops
from ddpm_np.ops.reference import SAME, Dropout, Geometry, Norm, Ops
from ddpm_np.ops.winograd import cheapest_tiling, make_tiling, tiles
from ddpm_np.rng import Random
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
    assert isinstance(select_ops("cpu"), CpuOps)


@pytest.mark.usefixtures("either_kernel")
@pytest.mark.parametrize("case", list(cpu_cases()), ids=lambda case: case.name)
def test_float32_agrees_with_the_reference(case, monkeypatch):
    monkeypatch.setattr(group_norm, "blocks", lambda count, width=1: [slice(0, 3), slice(3, count)])
    assert disagreement(CpuOps(2), case) < 5e-5


@pytest.mark.usefixtures("either_kernel")
@pytest.mark.parametrize("case", list(cpu_cases())[-4:], ids=lambda case: case.name)
def test_gradients_of_work_in_pieces(case):
    assert gradient_error(CpuOps(2), case) < 1e-6


@pytest.mark.usefixtures("either_kernel")
@pytest.mark.parametrize("upsample", [False, True])
@pytest.mark.parametrize(("shape", "c_out"), [((70, 63, 3, 24), 8), ((12, 12, 7, 320), 192)])
def test_convolution_without_a_backward_pass(shape, c_out, upsample):
    rng, geometry, fast = np.random.default_rng(0), Geometry(upsample=upsample), CpuOps(3)
    x, weight = rng.normal(size=shape), rng.normal(size=(3, 3, shape[3], c_out))
    bias = rng.normal(size=(shape[2], c_out))
    plain, _ = Ops().conv(x, weight, bias, None, geometry)
    filters = fast.prepare({"w": weight}, {"w": (geometry, shape[:3])}, training=False)["w"]
    found, _ = fast.conv(x, filters, bias, np.cos(plain), geometry)
    np.testing.assert_allclose(found, plain + np.cos(plain), atol=1e-7)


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
    y, _ = Ops().conv(x, weight, np.zeros(6), None, SAME)
    np.testing.assert_allclose(y[2, 1], np.einsum("ijnc,ijck->nk", x[1:4, 0:3], weight))
    np.testing.assert_allclose(y[0, 4], np.einsum("ijnc,ijck->nk", x[:2, 3:], weight[1:, :2]))


@pytest.mark.parametrize(("tile", "upsample"), TILINGS)
def test_every_tiling_at_every_overhang(tile, upsample):
    rng, geometry, fast = np.random.default_rng(0), Geometry(upsample=upsample), CpuOps(1)
    weight, bias = rng.normal(size=(3, 3, 3, 5)), rng.normal(size=5)
    filters = transform_filters(weight, make_tiling(tile, upsample, np.float64), True)
    h, w = tile
    for H, W in product(range(1, 2 * h + 2), (1, w, w + 1, 3 * w - 1)):
        x, results = rng.normal(size=(H, W, 1 + H % 2, 3)), []
        for ops, form in ((Ops(), weight), (fast, filters)):
            y, saved = ops.conv(x, form, bias, None, geometry)
            results.append([y, *ops.conv_backward(np.cos(y), saved, form, geometry)])
        for expected, found in zip(*results, strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-8)


def test_the_check_command_reaches_the_tilings_that_it_names():
    used = set()
    for case in all_cases():
        for name, (geometry, size) in case.convs.items():
            c_in, c_out = case.layout.parameters[name].shape[2:]
            if tiling := cheapest_tiling(size, c_in, c_out, geometry.upsample, True, np.float32):
                used |= {(side.m, geometry.upsample) for side in (tiling.down, tiling.across)}
    assert used >= {(m, upsample) for tile, upsample in TILINGS for m in tile} - {(2, True)}


@pytest.mark.usefixtures("either_kernel")
@pytest.mark.parametrize("ops", [Ops(), CpuOps(1)], ids=["reference", "fast"])
@pytest.mark.parametrize(("offset", "gain"), [(1000, 1), (0, 300)])
@pytest.mark.filterwarnings("error")
def test_group_norm_with_a_large_mean_or_a_large_output(ops, offset, gain):
    x = (np.random.default_rng(0).normal(size=(8, 8, 2, 8)) + offset).astype(np.float32)
    gamma, beta, norm = np.full(8, gain, np.float32), np.zeros(8, np.float32), Norm(2, 1e-6, True)
    results = []
    for backend, values in ((ops, x), (Ops(), x.astype(np.float64))):
        y, saved = backend.group_norm(values, gamma, beta, norm, None, True)
        results.append([y, *backend.group_norm_backward(np.sin(values), saved, gamma, norm)])
    for found, expected in zip(*results, strict=True):
        assert abs(found - expected).max() < 1e-3 * abs(expected).max()


@pytest.mark.parametrize(("heads", "gain"), [(1, 1), (3, 1), (3, 30)])
@pytest.mark.parametrize("block", [50, 2000, 2**16])
def test_attention_in_blocks(heads, gain, block, monkeypatch):
    monkeypatch.setattr("ddpm_np.ops.threads.BLOCK", block)
    monkeypatch.setattr(attention, "blocks", attention.blocks.__wrapped__)
    qkv = gain * np.random.default_rng(0).normal(size=(5, 7, 3, 36))
    found, _ = CpuOps(2).attention(qkv, heads, save=False)
    np.testing.assert_allclose(found, Ops().attention(qkv, heads)[0], atol=1e-9)


@pytest.mark.parametrize("head_size", [None, 4])
@pytest.mark.parametrize("batch", [1, 3])
def test_sampling_with_folded_attention_and_idle_cores_helping(head_size, batch, monkeypatch):
    for name in ("SMALL", "TINY", "WORTH_A_THREAD"):
        monkeypatch.setattr(f"ddpm_np.ops.threads.{name}", 1)
    config = replace(TINY, attention_head_dim=head_size)
    x = np.random.default_rng(0).normal(size=(batch, 8, 12, 3))
    found, expected = (random_model(config, ops=ops).predict(x, 9) for ops in (CpuOps(3), Ops()))
    assert abs(found - expected).max() < 1e-5 * abs(expected).max()


@pytest.mark.usefixtures("either_kernel")
def test_timing_cannot_change_a_products_bits(monkeypatch):
    monkeypatch.setattr("ddpm_np.ops.threads.WORTH_A_THREAD", 1)
    rng, threads = np.random.default_rng(0), CpuOps(4).threads
    for shapes in (((7, 99, 200), (7, 200, 33)), ((777, 200), (200, 33)), ((6, 6), (5, 6, 9999))):
        a, b = (rng.random(shape, np.float32) for shape in shapes)
        threads.started, threads.finished = 4, []
        all_busy = threads.matmul(a, b)
        threads.finished = [None] * 3
        assert (threads.matmul(a, b) == all_busy).all()


def test_dropout_drops_its_share_and_keeps_the_mean():
    x = np.random.default_rng(0).normal(size=(20, 20, 4, 16))
    dropout = Dropout(0.25, Random.for_images(np, 0, range(4)), 1)
    y, _ = CpuOps(1).group_norm(x, np.zeros(16), np.ones(16), Norm(1, 1e-6, False), dropout, False)
    assert ((y == 0).mean(), y.mean()) == pytest.approx((0.25, 1), abs=0.015)


def test_shards_cover_the_batch_evenly_within_the_limit():
    for threads, batch in product((1, 2, 5), range(1, 70)):
        shares = CpuOps(threads).shards(batch, Ops.shard_values // 6)
        pieces = [range(batch)[rows] for share in shares for rows in share]
        assert [i for piece in pieces for i in piece] == list(range(batch))
        assert len(shares) == min(threads, batch) and all(shares)
        assert max(map(len, pieces)) <= min(6, min(map(len, pieces)) + 1)


def test_little_work_is_not_spread_over_many_threads():
    assert len(CpuOps(64).shards(32, Ops.least_values // 8)) == 4


def test_threads_run_together_with_one_blas_thread_each_and_put_it_back():
    def blas_threads():
        return [info["num_threads"] for info in threadpool_info() if info["user_api"] == "blas"]

    before, meeting = blas_threads(), threading.Barrier(3, timeout=30)

    def work(item):
        meeting.wait()
        return item, blas_threads()

    assert CpuOps(3).map(work, "abc") == [(item, [1] * len(before)) for item in "abc"]
    with pytest.raises(ZeroDivisionError):
        CpuOps(2).map(lambda item: 1 / item, [1, 0, 1])
    assert blas_threads() == before
