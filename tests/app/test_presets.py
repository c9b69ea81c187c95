import numpy as np
import pytest

from ddpm_np import UserError
from ddpm_np.app.presets import initial_weights, make_plan
from ddpm_np.nn.operations import Ops
from ddpm_np.nn.unet import UNet


@pytest.mark.parametrize(
    ("preset", "side", "count"), [("cifar10", 32, 35_746_307), ("lsun256", 256, 113_673_219)]
)
def test_the_papers_parameter_counts(preset, side, count):
    assert UNet(make_plan(preset, (side, side, 3), {}).unet).layout.size == count


def test_the_default_is_eps_and_l_simple():
    plan = make_plan("small", (28, 28, 1), {})
    assert (plan.diffusion.predict, plan.recipe.loss) == ("eps", "simple")


@pytest.mark.parametrize(
    ("size", "levels"), [((8, 8), 1), ((28, 28), 3), ((30, 50), 2), ((64, 64), 4), ((48, 96), 4)]
)
def test_small_fits_itself_to_the_data(size, levels):
    assert len(make_plan("small", (*size, 3), {}).unet.widths) == levels


def test_options_override_the_preset():
    options = {"width": 20, "multipliers": [1, 3], "attention": [32], "dropout": 0, "flip": False}
    plan = make_plan("cifar10", (32, 32, 3), options | {"lr": 0.5, "timesteps": 99})
    assert (plan.unet.widths, plan.unet.attention_levels, plan.unet.groups) == ((20, 60), (0,), 4)
    assert (plan.unet.dropout, plan.unet.blocks, plan.recipe.flip) == (0, 2, False)
    assert (plan.recipe.lr, plan.diffusion.timesteps) == (0.5, 99)


def test_a_wider_small_network_keeps_its_groups_and_slows_down():
    plain, wide = (make_plan("small", (28, 28, 1), options) for options in ({}, {"width": 64}))
    assert (plain.unet.widths, wide.unet.widths, wide.unet.groups) == (
        (24, 32, 32),
        (64, 88, 88),
        4,
    )
    assert wide.recipe.lr == pytest.approx(plain.recipe.lr * 24 / 64)


def test_only_small_starts_deaf_to_the_quick_sinusoids():
    for preset, silent in (("small", 2 * 5), ("cifar10", 0)):
        plan = make_plan(preset, (32, 32, 3), {"width": 24})
        rows = UNet(plan.unet).layout.views(initial_weights(plan))["time.dense1.weight"]
        assert (~rows.any(axis=1)).sum() == silent and rows[[11, 23]].all()


def test_only_small_starts_with_single_pixels_and_centred_activations():
    z = np.random.default_rng(0).standard_normal(10_000)
    for preset, taps, mean in (("small", 1, 0), ("cifar10", 9, 0.21)):
        plan = make_plan(preset, (32, 32, 3), {"width": 24})
        named = UNet(plan.unet).layout.views(initial_weights(plan))
        assert named["conv_in.weight"].any(axis=(2, 3)).sum() == taps
        for norm in ("down.0.0.norm1", "up.1.1.norm2", "norm_out"):
            assert Ops().silu(z + named[f"{norm}.bias"][0]).mean() == pytest.approx(mean, abs=0.03)


def test_a_presets_attention_stays_near_16_pixels():
    assert make_plan("cifar10", (64, 64, 3), {}).unet.attention_levels == (2,)


def test_an_impossible_size_names_the_nearest_possible():
    with pytest.raises(UserError, match="--image-size 24x48 or 32x56"):
        make_plan("cifar10", (30, 50, 3), {})
