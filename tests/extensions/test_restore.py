from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ddpm_np.app.route import SAMPLERS
from ddpm_np.extensions.repaint import resampled
from ddpm_np.extensions.restore import keeping_pixels
from ddpm_np.forward import eps_from_x_0, from_pixels
from ddpm_np.io.given import read_small_image
from ddpm_np.io.settings import Diffusion
from ddpm_np.sampling import ancestral
from ddpm_np.schedule import uniform_times
from tests.helpers import GaussianModel, blobs, command, random_model, refusal

IMAGE = np.random.default_rng(0).integers(256, size=(8, 12, 3), dtype=np.uint8)
HOLE = np.zeros((8, 12), bool)
HOLE[2:4, 3:9] = True


@pytest.mark.parametrize("resample", [None, 1, 3])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_known_pixels_are_exact_and_the_fill_is_the_models(sampler, resample):
    model = GaussianModel(Diffusion())
    route = {"sampler": sampler, "spacing": "logsnr", "resample": resample}
    images = model.sample(inpaint=IMAGE, mask=HOLE, steps=185, **route)
    assert (images[:, ~HOLE] == IMAGE[~HOLE]).all() and len(model.calls) == 185
    fill = from_pixels(images[:, HOLE])
    assert (fill.mean(), fill.std()) == pytest.approx((model.MEAN, model.STD), abs=0.035)


def test_inpainting_resamples_by_default_within_the_calls_asked_for():
    for steps in (*range(1, 60), 251, 1000):
        model = GaussianModel(Diffusion())
        model.sample(1, inpaint=IMAGE, mask=HOLE, steps=steps)
        assert len(model.calls) == steps and (steps < 5 or model.calls[:100].count(1000) > 1)


def test_resampling_makes_the_fill_agree_with_what_is_known():
    """Two pixels that are always equal, one of which is known to be 1."""
    abar, rng = Diffusion().alpha_bars(), np.random.default_rng(0)

    def denoise(x, t):
        both = abar[t] ** 0.5 * x.sum(axis=1, keepdims=True) / (1 + abar[t])
        return eps_from_x_0(x, both.repeat(2, axis=1), abar[t])

    def seam(sampler):
        asked = []

        def noise(t):
            asked.append(t)
            return rng.normal(size=(500, 2))

        inpaint = keeping_pixels(1.0, np.array([False, True]))
        *_, x = sampler(denoise, noise(0), abar, uniform_times(1000, 20), noise, clip=inpaint)
        assert len(set(asked)) == len(asked)
        return abs(x[:, 1] - 1).mean()

    assert seam(resampled(ancestral, 10, 20)) < seam(ancestral) / 2


@pytest.mark.parametrize("size", [(4, 6), (2, 3), (6, 9), (1, 2), (5, 8), (7, 10), (3, 4)])
@pytest.mark.parametrize("clip", [1.0, None])
def test_an_upscaled_image_shrinks_back_even_where_it_is_black_or_white(size, clip):
    small = IMAGE[: size[0], : size[1]].copy()
    small[0, 0], small[-1, -1] = (0, 255, 1), (254, 0, 255)
    images = random_model(diffusion=Diffusion(clip=clip)).sample(3, upscale=small, steps=3)
    assert len(np.unique(images, axis=0)) == 3
    for image in images:
        back = Image.fromarray(image).resize(size[::-1], Image.Resampling.BOX)
        assert abs(np.asarray(back).astype(int) - small).max() <= 1


def test_a_small_image_of_other_proportions_keeps_its_centre():
    assert (read_small_image(IMAGE, (32, 32, 3)) == IMAGE[:, 2:10]).all()
    assert read_small_image(IMAGE[..., 0], (32, 32, 3)).shape == (8, 8, 3)


def test_the_commands_and_their_refusals(tiny_run, capsys):
    photo = np.kron(blobs(1, size=(8, 12), channels=3)[0], np.ones((9, 9, 1), np.uint8))
    pictures = {"photo": photo, "mask": HOLE, "small": IMAGE[:4, :4], "black": HOLE & False}
    pictures["grey"] = np.arange(100, 196, dtype=np.uint8).reshape(8, 12)
    for name, pixels in pictures.items():
        Image.fromarray(pixels).save(f"{name}.png")
    Path("text.png").write_text("no picture")
    sample = f"sample --model '{tiny_run}' --steps 3 --num-samples 3"
    for flags, words in (
        ("--inpaint photo.png", "go together"),
        ("--inpaint photo.png --mask black.png", "all black"),
        ("--inpaint photo.png --mask grey.png", "mostly grey"),
        ("--inpaint photo.png --mask text.png", "text.png"),
        ("--inpaint none.png --mask mask.png", "none.png"),
        ("--upscale photo.png", "72x108 already"),
        ("--upscale small.png --inpaint photo.png --mask mask.png", "only one"),
        ("--resample 2", "--inpaint"),
        ("--upscale small.png --resample 4", "--resample"),
    ):
        assert words in refusal(capsys, f"{sample} {flags}")
    assert not Path("samples").exists()
    for out, flags in (("a", "--inpaint photo.png --mask mask.png"), ("b", "--upscale small.png")):
        assert command(f"{sample} {flags} --resample 2 --trajectory --out {out}") == 0
        assert Image.open(f"{out}/before_after.png").size == (4 * 66 + 2, 66 + 2)
