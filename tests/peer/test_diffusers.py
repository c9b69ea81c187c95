"""Finite differences show that backward matches forward. diffusers shows that forward is right."""

from dataclasses import replace

import numpy as np
import pytest

import ddpm_np
from ddpm_np.app.presets import make_plan
from ddpm_np.backends.backend import Backend, Weights
from ddpm_np.backends.cpu.fast_cpu import CpuBackend
from ddpm_np.forward import to_pixels
from ddpm_np.io.diffusers import their_views, unet_to_json
from ddpm_np.io.settings import Diffusion
from ddpm_np.loss import l_simple
from ddpm_np.nn.config import UNetConfig
from ddpm_np.rng import Random
from ddpm_np.training import Recipe, State, descend
from tests.cases import ODD
from tests.helpers import random_model

pytestmark = pytest.mark.peer
PUBLISHED = "google/ddpm-cifar10-32"
torch = diffusers = None


@pytest.fixture(autouse=True, scope="module")
def peers():
    global torch, diffusers  # here, so that the other tests are collected without them
    import diffusers
    import torch


def nchw(array):
    return torch.tensor(array).permute(0, 3, 1, 2)


def assert_close(found, expected):
    assert abs(found - expected).max() <= 1e-4 * abs(expected).max()


def inputs(model, count=3):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(count, *model.image_shape)).astype(np.float32)
    return x, np.linspace(1, model.diffusion.timesteps, count).astype(int)


def assert_same_output(model, unet):
    x, t = inputs(model)
    expected = unet.eval()(nchw(x), torch.tensor(t - 1)).sample.detach().permute(0, 2, 3, 1)
    assert_close(model.predict(x, t), expected.numpy())


CONFIGS = {
    "paper": UNetConfig(),
    "small": make_plan("small", (28, 28, 1), {}).unet,
    "non-square": ODD,
    "many heads": replace(ODD, attention_head_dim=4, attention_levels=(0, 1)),
    "downsample_padding": replace(ODD, downsample_padding=1),
    "flip_sin_to_cos": replace(ODD, flip_sin_to_cos=True),
    "freq_shift": replace(ODD, freq_shift=0),
    "norm_eps": replace(ODD, norm_eps=0.1),
}


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("backend", [Backend(), CpuBackend()], ids=["reference", "fast"])
def test_output_and_all_gradients(backend, name):
    model = random_model(replace(CONFIGS[name], dropout=0.0), backend=backend)
    unet = diffusers.UNet2DModel.from_pretrained(ddpm_np.export(model) / "unet")
    assert_same_output(model, unet)

    (x, t), network, grad = inputs(model), model.unet, np.zeros_like(model.params)
    eps, run = np.sin(9 * x), backend.begin(Weights(network, model.params), grad, 3)
    losses, doutput = l_simple(network.forward(run, x, t), eps)
    loss, _ = losses.mean(), network.backward(run, doutput / 3)
    their_loss = torch.nn.functional.mse_loss(unet(nchw(x), torch.tensor(t - 1)).sample, nchw(eps))
    their_loss.backward()
    assert loss == pytest.approx(their_loss.item(), rel=1e-5)
    grads = their_views(network.layout, grad, len(network.config.widths))
    for tensor, parameter in unet.named_parameters():
        if tensor.endswith("to_k.bias"):  # softmax ignores it, so both are rounding error
            assert abs(grads[tensor]).max() < 1e-6 * abs(grad).max()
        else:
            assert_close(grads[tensor], parameter.grad.numpy())


@pytest.mark.parametrize("seed", range(10))
def test_a_random_pipeline_loads_and_exports_again(seed):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    kinds = [pick("", "Attn") for _ in range(pick(1, 2, 3))]
    channels = pick(1, 3)
    unet = diffusers.UNet2DModel(
        sample_size=pick(8, (12, 20), 28),
        in_channels=channels,
        out_channels=channels,
        block_out_channels=[pick(16, 24, 40) for _ in kinds],
        down_block_types=[f"{kind}DownBlock2D" for kind in kinds],
        up_block_types=[f"{kind}UpBlock2D" for kind in reversed(kinds)],
        layers_per_block=pick(1, 2),
        norm_num_groups=pick(1, 4, 8),
        attention_head_dim=pick(None, 4, 8),
        downsample_padding=pick(0, 1),
        flip_sin_to_cos=pick(False, True),
        freq_shift=pick(0, 1),
        norm_eps=pick(1e-6, 1e-2),
    )
    scheduler = diffusers.DDPMScheduler(
        num_train_timesteps=pick(100, 1000),
        beta_end=pick(0.012, 0.02),
        beta_schedule=("linear", "scaled_linear", "squaredcos_cap_v2", "sigmoid")[seed % 4],
        prediction_type=pick("epsilon", "sample", "v_prediction"),
        variance_type=pick("fixed_small", "fixed_large"),
        clip_sample=pick(False, True),
    )
    diffusers.DDPMPipeline(unet, scheduler).save_pretrained("theirs")
    model = ddpm_np.load("theirs", device="cpu")
    assert_same_output(model, unet)
    np.testing.assert_allclose(model.abar[1:], scheduler.alphas_cumprod, rtol=1e-4)

    again = diffusers.DDPMPipeline.from_pretrained(ddpm_np.export(model))
    assert_same_output(model, again.unet)
    np.testing.assert_allclose(again.scheduler.betas, scheduler.betas, rtol=1e-5)
    for name in ("prediction_type", "variance_type", "clip_sample"):
        assert again.scheduler.config[name] == scheduler.config[name]
    images = again(num_inference_steps=2, output_type="np").images
    assert images.shape == (1, *model.image_shape) and np.isfinite(images).all()


@pytest.mark.parametrize("predict", ["eps", "x0", "v", "skip"])
@pytest.mark.parametrize("variance", ["small", "large", "learned"])
def test_ancestral_sampling(predict, variance, monkeypatch):
    how = {"skip": True} if predict == "skip" else {"predict": predict}
    model = random_model(diffusion=Diffusion(40, "cosine", variance=variance, **how))
    pipeline = diffusers.DDPMPipeline.from_pretrained(ddpm_np.export(model))
    random = Random.for_images(0, range(2))
    draws = (nchw(random.fork(t).normal(*model.image_shape)) for t in (0, *range(40, 1, -1)))
    for module in ("pipelines.ddpm.pipeline_ddpm", "schedulers.scheduling_ddpm"):
        monkeypatch.setattr(f"diffusers.{module}.randn_tensor", lambda *a, **k: next(draws))
    theirs = pipeline(2, num_inference_steps=40, output_type="np").images
    assert abs(model.sample(2) - theirs * 255).max() < 1


def test_a_conditional_model_exports_and_keeps_its_names_through_diffusers():
    model = random_model(diffusion=Diffusion(class_names=("cat", "dog")))
    pipeline = diffusers.DDPMPipeline.from_pretrained(ddpm_np.export(model))
    x, t = inputs(model)
    theirs = pipeline.unet(nchw(x), torch.tensor(t - 1), torch.tensor([1, 0, 2])).sample.detach()
    assert_close(nchw(model.predict(x, t, ["dog", 0, None])), theirs)
    pipeline.save_pretrained("again")
    assert ddpm_np.load("again").diffusion == model.diffusion


def test_their_conditional_model_loads():
    torch.manual_seed(0)
    unet = diffusers.UNet2DModel.from_config(unet_to_json(ODD) | {"num_class_embeds": 4}).eval()
    unet.save_pretrained("theirs")
    model = ddpm_np.load("theirs", device="cpu")
    x, t = inputs(model)
    theirs = unet(nchw(x), torch.tensor(t - 1), torch.tensor([3, 3, 3])).sample.detach()
    assert_close(nchw(model.predict(x, t, 3)), theirs)
    assert model.class_names == list("0123") and len(model.sample(2, steps=2, class_=3)) == 2


def test_dpm_solver():
    model = random_model(diffusion=Diffusion(predict="v", clip=None))
    pipeline = diffusers.DDPMPipeline.from_pretrained(ddpm_np.export(model))
    scheduler = diffusers.DPMSolverMultistepScheduler.from_config(pipeline.scheduler.config)
    scheduler.set_timesteps(20)
    noise, _ = inputs(model, 2)
    x = nchw(noise)
    with torch.no_grad():
        for t in scheduler.timesteps:
            x = scheduler.step(pipeline.unet(x, t).sample, t, x).prev_sample
    ours = model.sample(noise=noise, steps=20, sampler="dpm++", spacing="uniform")
    assert abs(ours.astype(int) - to_pixels(x.permute(0, 2, 3, 1).numpy())).max() <= 1


def test_adam_with_clipping():
    rng = np.random.default_rng(0)
    params, ema, m, v = np.zeros((4, 50))
    theirs = torch.zeros(50, dtype=torch.float64, requires_grad=True)
    adam = torch.optim.Adam([theirs], lr=0.01)
    for step in range(1, 30):
        grad = rng.normal(size=50) * step / 100
        descend(State(params, ema, m, v, step), grad, np.linalg.norm(grad), 0.01, Recipe())
        theirs.grad = torch.tensor(grad)
        torch.nn.utils.clip_grad_norm_(theirs, 1.0)
        adam.step()
    assert_close(params, theirs.detach().numpy())


@pytest.fixture(scope="module")
def published(peers):
    return ddpm_np.load(PUBLISHED, device="cpu"), diffusers.UNet2DModel.from_pretrained(PUBLISHED)


def test_the_published_weights(published):
    model, unet = published
    assert (model.diffusion, model.num_parameters) == (Diffusion(), 35_746_307)
    assert_same_output(model, unet)
    assert_same_output(model, diffusers.DDPMPipeline.from_pretrained(ddpm_np.export(model)).unet)


def test_ddim_on_the_published_weights(published):
    model, unet = published
    noise, _ = inputs(model, 2)
    scheduler = diffusers.DDIMScheduler(timestep_spacing="trailing")
    scheduler.set_timesteps(20)
    x = nchw(noise)
    with torch.no_grad():
        for t in scheduler.timesteps:
            x = scheduler.step(unet(x, t).sample, t, x, use_clipped_model_output=True).prev_sample
    ours = model.sample(noise=noise, steps=20, sampler="ddim")
    assert abs(ours.astype(int) - to_pixels(x.permute(0, 2, 3, 1).numpy())).max() <= 1


def test_inversion_on_the_published_weights(published):
    model, _ = published
    images = model.sample(1, steps=20, spacing="quadratic")
    back = model.sample(noise=model.invert(images, steps=100), steps=100, sampler="ddim")
    assert abs(back.astype(int) - images).mean() < 4
