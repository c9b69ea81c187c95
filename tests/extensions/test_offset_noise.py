import numpy as np
import pytest

from ddpm_np.extensions.offset_noise import offset_noise
from ddpm_np.presets import make_plan
from ddpm_np.rng import Random


def test_only_the_noisiest_steps_get_an_offset_for_each_channel():
    random, shape = Random.for_images(np, 0, range(3000)), (2, 2, 3)
    for abar, spread in ((0.0, 0.3), (0.004, 0.3 / np.e), (0.05, 0)):
        eps = offset_noise(np, 0.3)(random, shape, np.full((3000, 1, 1, 1), abar))
        offset = eps - random.normal(*shape)
        assert eps.dtype == np.float32 and offset.std(axis=(1, 2)).max() < 1e-6
        covariance = np.cov(offset[:, 0, 0].T)
        assert covariance == pytest.approx(spread**2 * np.eye(3), abs=0.1 * spread**2 + 1e-9)


def test_the_papers_recipes_and_the_bound_keep_white_noise():
    def strength(preset, **options):
        return make_plan(preset, (32, 32, 3), options).recipe.offset_noise

    assert strength("small") > 0 == strength("cifar10") == strength("small", loss="vlb")
