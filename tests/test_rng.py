import numpy as np
import pytest

from ddpm_np.rng import GOLDEN, Random, scramble


def test_the_hash_is_splitmix64():
    assert scramble(np.array([GOLDEN], np.uint64))[0] == 0xE220A8397B1DCDAF


def test_normal_has_the_right_moments():
    z = Random.for_images(0, range(100)).normal(100, 50)
    assert z.dtype == np.float32
    assert [np.mean(z**k) for k in (1, 2, 3, 4)] == pytest.approx([0, 1, 0, 3], abs=0.03)


def test_seeds_images_forks_and_neighbours_are_uncorrelated():
    sources = [Random.for_images(seed, range(3)).fork(k) for seed in (0, 1) for k in (0, 1, 2)]
    z = np.concatenate([source.normal(20_000) for source in sources])
    z = np.concatenate([z, np.roll(z, 1, axis=1)])
    assert abs(np.corrcoef(z) - np.eye(len(z))).max() < 0.03


def test_an_image_gets_the_same_numbers_in_any_batch():
    alone, together = (Random.for_images(7, r).fork(3) for r in (range(5, 6), range(9)))
    assert (alone.normal(4, 3)[0] == together.normal(4, 3)[5]).all()
    assert (alone.chance(0.5, 33)[0] == together.chance(0.5, 33)[5]).all()


def test_chance():
    draws = Random.for_images(0, range(50)).chance(0.1, 4001)
    assert draws.mean() == pytest.approx(0.1, abs=0.003)
