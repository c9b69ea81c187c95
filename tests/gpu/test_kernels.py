"""Each operation of both tiers, against NumPy."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import ddpm_np
from ddpm_np.backends.agreement import TINY, disagreement
from ddpm_np.backends.backend import Backend
from ddpm_np.backends.gpu.card import FastGpu
from ddpm_np.backends.gpu.fast_gpu import GpuOps
from ddpm_np.nn.operations import Dropout, Geometry, Norm, Ops
from ddpm_np.rng import Random
from ddpm_np.training import Recipe, State, descend
from tests.cases import all_cases, conv_case
from tests.gpu.helpers import TIERS, backend_for, on_gpu, on_new_device, plant

pytestmark = on_gpu
TOLERANCES = {"plain": 1e-4, "fp32": 1e-4, "fp16": 6e-2}


def without_pool(cupy):
    """Each array is then an allocation of its own, whose bounds the emulator checks."""
    cuda = cupy.cuda
    return cuda.using_allocator(lambda size: cuda.MemoryPointer(cuda.Memory(size), 0))


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("case", list(all_cases()), ids=lambda case: case.name)
def test_each_layer_equals_the_reference_and_stays_in_bounds(cupy, case, tier):
    backend = backend_for(cupy, tier)
    with without_pool(cupy):
        assert case.difference(backend) < TOLERANCES[tier]


@on_new_device()
def test_a_small_overrun_shows_only_without_the_pool(cupy, monkeypatch):
    plant(monkeypatch, "row < strip.rows", "row <= strip.rows")
    ops = GpuOps(cupy, "fp32")
    cupy.get_default_memory_pool().free_all_blocks()
    cupy.empty(2**16)  # the pool cuts the next arrays from this block
    ops.column_sums(cupy.ones((4, 32), "float32")).get()
    with without_pool(cupy), pytest.raises(RuntimeError, match=r"(?i)illegal_?address"):
        ops.column_sums(cupy.ones((4, 32), "float32")).get()


def test_the_check_passes_on_every_tier(capsys):
    passed, printed = ddpm_np.check("gpu", threads=1), capsys.readouterr().out
    assert passed and "without CUDA graphs" not in printed, printed
    assert all(title in printed for title in ("Plain CuPy", "Fast GPU, fp32", "Fast GPU, fp16"))


@pytest.mark.parametrize("size", [(1, 1), (2, 3), (4, 9), (7, 5)])
@pytest.mark.parametrize("geometry", [{}, {"stride": 2, "pad": 1}, {"upsample": True}])
def test_convolutions_of_maps_smaller_than_a_tile_or_odd(cupy, geometry, size):
    case, backend = conv_case("", (*size, 2, 3), 6, **geometry), FastGpu(cupy, "fp32")
    with without_pool(cupy):
        assert case.difference(backend) < TOLERANCES["fp32"]


@pytest.mark.parametrize(
    "changes",
    [
        {"image_size": (6, 10), "widths": (6, 9), "groups": 3, "channels": 1},
        {"image_size": (2, 2), "attention_head_dim": 1},
        {"attention_levels": (0, 1), "attention_head_dim": 8, "downsample_padding": 1},
    ],
)
def test_steps_of_awkward_networks_in_uneven_shards(cupy, changes):
    backend = FastGpu(cupy, "fp32")
    backend.shard_images = 2
    excess, where = disagreement(backend, replace(TINY, **changes), batch=5)
    assert excess < 1, where


@pytest.mark.parametrize("channels", [5, 6, 8])
def test_dropout_drops_the_same_values_as_on_the_cpu(cupy, channels):
    def dropped(ops, xp):
        x, gamma = xp.zeros((5, 3, 4, channels), "float32"), xp.ones(channels, "float32")
        dropout = Dropout(0.4, Random(xp.asarray(Random.for_images(7, range(4)).keys)), label=33)
        return cupy.asnumpy(ops.norm_silu_dropout(x, gamma, gamma, Norm(1, 1e-5), dropout)[0]) == 0

    assert np.array_equal(dropped(GpuOps(cupy, "fp16"), cupy), dropped(Ops(), np))


def test_group_norm_keeps_its_digits_under_a_large_mean(cupy):
    x = np.random.default_rng(0).normal(1000, 1, (16, 16, 2, 8)).astype(np.float32)
    ones, norm = cupy.ones(8, "float32"), Norm(2, 1e-6)
    found, _ = GpuOps(cupy, "fp32").group_norm(cupy.asarray(x), ones, ones, norm)
    expected, _ = Ops().group_norm(x.astype(float), 1, 1, norm)
    np.testing.assert_allclose(found.get(), expected, atol=1e-3)


def test_attention_survives_scores_beyond_float16(cupy):
    qkv = (300 * np.random.default_rng(0).normal(size=(6, 7, 1, 24))).astype("float16")
    found, _ = GpuOps(cupy, "fp16").attention(cupy.asarray(qkv), 1)
    np.testing.assert_allclose(found.get(), Ops().attention(qkv.astype(float), 1)[0], atol=2)


def test_faint_noise_on_an_image_survives_the_first_convolution(cupy):
    x, weight = cupy.full((4, 4, 1, 1), 1.0003, "float32"), cupy.zeros((3, 3, 1, 4), "float32")
    weight[1, 1] = 1  # and x is 1 in float16
    y, _ = GpuOps(cupy, "fp16").conv(x, weight, cupy.full(4, -1, "float32"), Geometry())
    np.testing.assert_allclose(y.get(), 3e-4, rtol=0.02)


@pytest.mark.parametrize("norm", [0.0, 0.5, 40.0, np.inf, np.nan])
@pytest.mark.parametrize("step", [1, 7, 10**6])
def test_the_fused_optimiser_equals_descend(cupy, norm, step):
    expected, recipe = np.random.default_rng(0).random((5, 333)), Recipe(max_norm=0.7)
    found, norm_there = map(partial(cupy.asarray, dtype="float32"), (expected, norm))
    FastGpu(cupy, "fp16").descend(State(*found[:4], step), found[4], norm_there, 0.1, recipe)
    descend(State(*expected[:4], step), expected[4], norm, 0.1, recipe)
    np.testing.assert_allclose(found.get(), expected, 1e-5, 1e-6)


def test_a_strided_array_or_too_many_threads_is_refused(cupy):
    kernel, x = GpuOps(cupy, "fp32").kernels.get("softmax", "softmax"), cupy.ones(8, "float32")
    with pytest.raises(ValueError, match="contiguous"):
        kernel(32, x[::2], x, 4)
    with pytest.raises(MemoryError, match="threads"):  # which leads to smaller shards
        kernel(2**31, x, x, 4)


def test_nan_is_the_largest_disagreement(cupy):
    backend = FastGpu(cupy, "fp32")
    backend.norm = lambda grad: Backend.norm(backend, grad) * cupy.full((), np.nan, "float32")
    assert disagreement(backend)[0] > 1e100
