from dataclasses import replace
from itertools import islice

import numpy as np
import pytest

import ddpm_np
from ddpm_np.backends.agreement import TINY
from ddpm_np.backends.cpu.fast_cpu import CpuBackend
from ddpm_np.backends.gpu import card
from ddpm_np.training import loss_and_gradient
from tests.gpu.helpers import on_gpu, start_training

pytestmark = on_gpu


def watched(cupy, size=1.0):
    """Training on `size` times the loss. Also gives that factor, and the last step's scale."""
    factor, scale = cupy.full((), size, "float32"), cupy.zeros((), "float32")

    def loss(unet, abar, run, batch):
        scale[...] = batch.weight.sum()
        return loss_and_gradient(unet, abar, run, batch._replace(weight=batch.weight * factor))

    return *start_training(card.FastGpu(cupy, "fp16"), loss=loss), factor, scale


def test_an_overflow_skips_the_step_and_lowers_the_scale(cupy):
    state, steps, factor, scale = watched(cupy)
    assert all(np.isfinite(float(report.grad_norm)) for report in islice(steps, 3))
    before, first = state.params.get(), float(scale)
    factor.fill(2**17)
    assert not any(np.isfinite(float(report.grad_norm)) for report in islice(steps, 2))
    assert np.array_equal(state.params.get(), before) and float(scale) == first / 2
    assert any(np.isfinite(float(report.grad_norm)) for report in islice(steps, 15))


def test_the_scale_grows_again(cupy, monkeypatch):
    monkeypatch.setattr(card, "PATIENCE", 3)
    _, steps, _, scale = watched(cupy)
    scales = [float(scale) for _ in islice(steps, 7)]
    assert [each / scales[0] for each in scales] == [1, 1, 1, 2, 2, 2, 4]


@pytest.mark.parametrize("size", [1e-2, 1e6])
def test_the_first_scale_suits_a_small_or_a_huge_loss(cupy, size):
    expected = next(start_training(CpuBackend(1))[1]).grad_norm
    assert float(next(watched(cupy, size)[1]).grad_norm) == pytest.approx(size * expected, rel=1e-2)


def test_float16_learns_as_well_as_float32(cupy):
    images = np.ascontiguousarray(ddpm_np.load_data(image_size=8).images[:256])
    config = replace(TINY, channels=1)

    def losses(backend):
        _, steps = start_training(backend, images, config, batch_size=8, max_steps=150)
        figures = np.array([(float(report.loss), float(report.grad_norm)) for report in steps])
        assert np.isfinite(figures).all()  # no step was skipped
        return figures[:, 0]

    half, full = losses(card.FastGpu(cupy, "fp16")), losses(CpuBackend(1))
    assert full[-50:].mean() < 0.2 * full[0]
    assert half[-50:].mean() == pytest.approx(full[-50:].mean(), rel=0.04)
