import importlib
import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import ddpm_np
from ddpm_np.checks.cases import TINY
from ddpm_np.io.diffusers import WEIGHTS
from ddpm_np.io.diffusers_names import OLD_ATTENTION
from ddpm_np.io.settings import Diffusion
from tests.helpers import command, random_model, refusal

pytestmark = pytest.mark.hub
UNET, SCHEDULER = "unet/config.json", "scheduler/scheduler_config.json"


@pytest.fixture
def safetensors():
    return importlib.import_module("safetensors.numpy")


@pytest.fixture
def folder(safetensors):
    return ddpm_np.export(random_model(), out="exported")


@pytest.mark.parametrize(
    "diffusion",
    [
        Diffusion(),
        Diffusion(300, "cosine", "v", "small", clip=None),
        Diffusion(20, predict="x0", clip=2.0),
        Diffusion(3, (0.1, 0.5, 0.6)),
        Diffusion(variance="learned", class_names=("cat", 'a "dog"', "é")),
    ],
)
def test_export_and_load_lose_nothing(safetensors, diffusion):
    config = replace(TINY, attention_head_dim=4, flip_sin_to_cos=True, norm_eps=1e-3)
    model = random_model(config, diffusion)
    config = model.network.config
    loaded = ddpm_np.load(ddpm_np.export(model), device="cpu")
    assert (loaded.network.config, loaded.diffusion) == (config, diffusion)
    assert (loaded.params == model.params).all()


def test_the_flat_layout_with_old_attention_names(folder, safetensors):
    Path("flat").mkdir()
    for name in (UNET, SCHEDULER):
        shutil.copy(folder / name, "flat")
    tensors = safetensors.load_file(folder / "unet" / WEIGHTS)
    for old, new in OLD_ATTENTION.items():
        tensors = {name.replace(new, old): tensor for name, tensor in tensors.items()}
    assert "mid_block.attentions.0.proj_attn.bias" in tensors
    safetensors.save_file(tensors, f"flat/{WEIGHTS}")
    assert (ddpm_np.load("flat", device="cpu").params == random_model().params).all()


def test_a_unet_folder_finds_its_scheduler(safetensors):
    folder = ddpm_np.export(random_model(diffusion=Diffusion(predict="v")))
    assert ddpm_np.load(folder / "unet").diffusion.predict == "v"


@pytest.mark.parametrize(
    ("file", "name", "value"),
    [
        (UNET, "_class_name", "UNet2DConditionModel"),
        (UNET, "act_fn", "gelu"),
        (UNET, "center_input_sample", True),
        (UNET, "mid_block_scale_factor", 2),
        (UNET, "attn_norm_num_groups", 1),
        (UNET, "out_channels", 6),
        (UNET, "out_channels", 9),
        (UNET, "class_embed_type", "timestep"),
        (UNET, "down_block_types", ["SkipDownBlock2D", "AttnDownBlock2D"]),
        (UNET, "up_block_types", ["UpBlock2D", "UpBlock2D"]),
        (UNET, "invented_next_year", 1),
        (SCHEDULER, "thresholding", True),
        (SCHEDULER, "rescale_betas_zero_snr", True),
        (SCHEDULER, "beta_schedule", "laplace"),
        (SCHEDULER, "variance_type", "learned"),
        (SCHEDULER, "variance_type", "learned_range"),  # with no second output
        (SCHEDULER, "prediction_type", "flow"),
        (SCHEDULER, "trained_betas", [0.1]),
        ("model_index.json", "vqvae", ["diffusers", "VQModel"]),
    ],
)
def test_an_option_that_is_not_implemented_is_refused_by_name(folder, capsys, file, name, value):
    path = folder / file
    path.write_text(json.dumps(json.loads(path.read_text()) | {name: value}))
    assert name in refusal(capsys, f"sample --model {folder}")


def test_a_pickle_is_not_opened(folder, capsys):
    (folder / "unet" / WEIGHTS).rename(folder / "unet" / "diffusion_pytorch_model.bin")
    assert "save_pretrained" in refusal(capsys, f"sample --model {folder}")


def test_damaged_or_mismatched_weights(folder, safetensors, capsys):
    path = folder / "unet" / WEIGHTS
    safetensors.save_file(safetensors.load_file(path) | {"extra.weight": np.ones(1)}, path)
    assert "extra.weight" in refusal(capsys, f"sample --model {folder}")
    path.write_bytes(path.read_bytes()[:-9])
    assert "damaged" in refusal(capsys, f"sample --model {folder}")


def test_a_missing_extra_gives_the_install_command(tiny_run, monkeypatch, capsys):
    for module in ("safetensors.numpy", "huggingface_hub"):
        monkeypatch.setitem(sys.modules, module, None)
    for line in (f"export --model {tiny_run}", "sample --model google/ddpm-cifar10-32"):
        assert "pip install safetensors huggingface_hub" in refusal(capsys, line)


def test_a_mean_model_is_not_exported(safetensors):
    with pytest.raises(ddpm_np.UserError, match="--predict mean"):
        ddpm_np.export(random_model(diffusion=Diffusion(predict="mean")), out="out")
    assert not Path("out").exists()


def test_the_export_command_keeps_the_samples(safetensors, tiny_run):
    assert command(f"export --model {tiny_run} --out out --device cpu") == 0
    assert (ddpm_np.load("out").sample(2) == ddpm_np.load(tiny_run).sample(2)).all()
