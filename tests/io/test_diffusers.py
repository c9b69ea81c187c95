import importlib
import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import ddpm_np
from ddpm_np.io.diffusers import OLD_ATTENTION, WEIGHTS
from ddpm_np.io.settings import Diffusion
from tests.cases import ODD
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
    config = replace(ODD, attention_head_dim=4, flip_sin_to_cos=True, norm_eps=1e-3)
    model = random_model(config, diffusion)
    config = model.unet.config
    loaded = ddpm_np.load(ddpm_np.export(model), device="cpu")
    assert (loaded.unet.config, loaded.diffusion) == (config, diffusion)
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
        (UNET, "in_channels", 4),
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
    edit(folder / file, **{name: value})
    assert name in refusal(capsys, f"sample --model '{folder}'")


def test_a_pickle_is_not_opened(folder, capsys):
    (folder / "unet" / WEIGHTS).rename(folder / "unet" / "diffusion_pytorch_model.bin")
    assert "save_pretrained" in refusal(capsys, f"sample --model '{folder}'")


def test_damaged_or_mismatched_weights(folder, safetensors, capsys):
    path = folder / "unet" / WEIGHTS
    safetensors.save_file(safetensors.load_file(path) | {"extra.weight": np.ones(1)}, path)
    assert "extra.weight" in refusal(capsys, f"sample --model '{folder}'")
    path.write_bytes(path.read_bytes()[:-9])
    assert "damaged" in refusal(capsys, f"sample --model '{folder}'")


def test_a_missing_extra_gives_the_install_command(tiny_run, monkeypatch, capsys):
    shutil.copytree(tiny_run, "run")
    for module in ("safetensors.numpy", "huggingface_hub"):
        monkeypatch.setitem(sys.modules, module, None)
    for line in ("export --model run", "sample --model google/ddpm-cifar10-32"):
        assert "pip install safetensors huggingface_hub" in refusal(capsys, line)


def test_a_mean_model_is_not_exported(safetensors):
    with pytest.raises(ddpm_np.UserError, match="--predict mean"):
        ddpm_np.export(random_model(diffusion=Diffusion(predict="mean")), out="out")
    assert not Path("out").exists()


def test_the_export_command_keeps_the_samples(safetensors, tiny_run):
    shutil.copytree(tiny_run, "run")
    assert command("export --model run --out out --device cpu") == 0
    assert (ddpm_np.load("out").sample(2) == ddpm_np.load(tiny_run).sample(2)).all()


def edit(path, **options):
    path.write_text(json.dumps(json.loads(path.read_text()) | options))


@pytest.mark.parametrize("below", ["", "unet", "unet_ema"])
def test_a_training_checkpoint_takes_its_runs_scheduler(folder, below):
    edit(folder / SCHEDULER, prediction_type="sample")
    for name in ("unet", "unet_ema"):
        shutil.copytree(folder / "unet", folder / "checkpoint-500" / name)
    edit(folder / "checkpoint-500/unet_ema/config.json", decay=0.9999, use_ema_warmup=True)
    assert ddpm_np.load(folder / "checkpoint-500" / below).diffusion.predict == "x0"


@pytest.mark.parametrize("variant", ["", ".fp16"])
def test_variants_and_shards(folder, safetensors, variant):
    tensors = list(safetensors.load_file(folder / "unet" / WEIGHTS).items())
    (folder / "unet" / WEIGHTS).unlink()
    stem = folder / "unet/diffusion_pytorch_model"
    Path(f"{stem}.non_ema.safetensors").write_text("not read")
    shards = [Path(f"{stem}{variant}-0000{i}-of-00002.safetensors") for i in (1, 2)]
    for i, shard in enumerate(shards):
        safetensors.save_file({name: t.copy() for name, t in tensors[i::2]}, shard)
    assert (ddpm_np.load(folder, device="cpu").params == random_model().params).all()
    shards[1].unlink()
    with pytest.raises(ddpm_np.UserError, match="files missing"):
        ddpm_np.load(folder)


def test_bfloat16_is_not_called_damaged(folder, safetensors):
    path = folder / "unet" / WEIGHTS
    tensors = safetensors.load_file(path)
    upper_halves = {name: (t.view(np.uint32) >> 16).astype("u2") for name, t in tensors.items()}
    content = safetensors.save(upper_halves)
    end = 8 + int.from_bytes(content[:8], "little")
    header = content[8:end].replace(b'"U16"', b'"BF16"')
    path.write_bytes(len(header).to_bytes(8, "little") + header + content[end:])
    with pytest.raises(ddpm_np.UserError, match="are bfloat16"):
        ddpm_np.load(folder)


def test_another_scheduler_is_named(folder):
    edit(folder / SCHEDULER, _class_name="DPMSolverMultistepScheduler", variance_type=None)
    with pytest.raises(ddpm_np.UserError, match="DPMSolverMultistepScheduler"):
        ddpm_np.load(folder)


def test_a_hub_models_settings_are_checked_before_its_weights_come(folder, monkeypatch):
    asked = []

    def snapshot_download(name, allow_patterns):
        asked.extend(allow_patterns)
        return folder

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    edit(folder / "model_index.json", vae=["diffusers", "AutoencoderKL"])
    with pytest.raises(ddpm_np.UserError, match=r"cannot load some/name: .*vae"):
        ddpm_np.load("some/name")
    assert asked == ["*.json"]


def test_an_export_that_fills_the_disk_leaves_nothing(safetensors, monkeypatch):
    def fill_the_disk(tensors, path, metadata):
        path.write_text("half")
        raise OSError("No space left on device")

    monkeypatch.setattr(safetensors, "save_file", fill_the_disk)
    with pytest.raises(ddpm_np.UserError, match="No space left"):
        ddpm_np.export(random_model(), out="out")
    assert not Path("out").exists()
