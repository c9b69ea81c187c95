"""Our settings, to and from diffusers' config.json and scheduler_config.json."""

import json
from typing import Any

import numpy as np

from ..nn.config import UNetConfig
from ..schedule import SCHEDULES, cosine_betas
from .errors import require, require_int
from .settings import Diffusion, validate_unet

Json = dict[str, Any]
# Options that have the same meaning on both sides: their name, our name, their default.
SHARED = [
    ("in_channels", "channels", 3),
    ("layers_per_block", "blocks", 2),
    ("norm_num_groups", "groups", 32),
    ("dropout", "dropout", 0.0),
    ("attention_head_dim", "attention_head_dim", 8),
    ("downsample_padding", "downsample_padding", 1),
    ("flip_sin_to_cos", "flip_sin_to_cos", True),
    ("freq_shift", "freq_shift", 0),
    ("norm_eps", "norm_eps", 1e-5),
]
# Options of which only these values are implemented.
UNET_ONLY: dict[str, list[Any]] = {
    "_class_name": ["UNet2DModel"],
    "act_fn": ["silu", "swish"],
    "add_attention": [True],
    "center_input_sample": [False],
    "class_embed_type": [None],
    "downsample_type": ["conv"],
    "mid_block_scale_factor": [1],
    "mid_block_type": ["UNetMidBlock2D"],
    "resnet_time_scale_shift": ["default"],
    "time_embedding_type": ["positional"],
    "upsample_type": ["conv"],
}
PREDICTIONS = {"epsilon": "eps", "sample": "x0", "v_prediction": "v"}
VARIANCES = {
    "fixed_small": "small",
    "fixed_small_log": "small",
    "fixed_large": "large",
    "learned_range": "learned",
}
SCHEDULER_ONLY: dict[str, list[Any]] = {
    "prediction_type": list(PREDICTIONS),
    "rescale_betas_zero_snr": [False],
    "set_alpha_to_one": [True],
    "steps_offset": [0],
    "thresholding": [False],
    "timestep_spacing": ["leading", "trailing", "linspace"],  # all the same at T steps
    "timestep_values": [None],
    "variance_type": list(VARIANCES),
}
# Options that change nothing here, such as those of thresholding and of EMAModel.
UNUSED = """num_train_timesteps dynamic_thresholding_ratio sample_max_value decay min_decay power
    optimization_step update_after_step use_ema_warmup inv_gamma tensor_format""".split()


def refuse_the_rest(options: Json, implemented: dict[str, list[Any]]) -> None:
    for name, value in options.items():
        bookkeeping = name in UNUSED or name.startswith("_")
        known = value in implemented[name] if name in implemented else bookkeeping
        require(known, f"its option {name} = {json.dumps(value)} is not implemented")


def unet_to_json(unet: UNetConfig) -> Json:
    H, W = unet.image_size
    kinds = ["Attn" if i in unet.attention_levels else "" for i in range(len(unet.widths))]
    return {
        "_class_name": "UNet2DModel",
        "sample_size": H if H == W else [H, W],
        "out_channels": unet.outputs * unet.channels,
        "num_class_embeds": unet.labels or None,
        "block_out_channels": list(unet.widths),
        "down_block_types": [f"{kind}DownBlock2D" for kind in kinds],
        "up_block_types": [f"{kind}UpBlock2D" for kind in reversed(kinds)],
        **{theirs: getattr(unet, ours) for theirs, ours, _ in SHARED},
    }


def unet_from_json(config: Json) -> UNetConfig:
    refuse_the_rest({name: config[name] for name in UNET_ONLY if name in config}, UNET_ONLY)
    C = config.get("in_channels", 3)
    require(C in (1, 2, 3), f"it has {C!r} channels (in_channels), and at most 3 are implemented")
    size: Any = config.get("sample_size")
    require(size, "its config.json has no sample_size; add the images' size there")
    down: Any = config.get("down_block_types", ["DownBlock2D"] + ["AttnDownBlock2D"] * 3)
    unet = UNetConfig(
        image_size=(size, size) if isinstance(size, int) else tuple(size),
        widths=tuple(config.get("block_out_channels", (224, 448, 672, 896))),
        attention_levels=tuple(i for i, kind in enumerate(down) if kind == "AttnDownBlock2D"),
        labels=config.get("num_class_embeds") or 0,
        outputs=2 if config.get("out_channels", 3) == 2 * C else 1,
        **{ours: config.get(theirs, default) for theirs, ours, default in SHARED},
    )
    validate_unet(unet)
    # The rest must agree with the network that these settings give.
    implied = {name: [value] for name, value in unet_to_json(unet).items()}
    implied["time_embedding_dim"] = [None, 4 * unet.widths[0]]
    implied["attn_norm_num_groups"] = [None, unet.groups]
    implied["sample_size"] = [size]
    refuse_the_rest(config, UNET_ONLY | implied)
    return unet


def diffusion_to_json(diffusion: Diffusion) -> Json:
    predictions = {ours: theirs for theirs, ours in PREDICTIONS.items()}
    problem = f"diffusers cannot sample from a model trained with --predict {diffusion.predict}"
    require(diffusion.target in predictions, problem)
    betas, learned = diffusion.betas(), diffusion.variance == "learned"
    schedule: Json = {"trained_betas": betas.tolist()}
    if diffusion.schedule == "cosine":
        schedule = {"beta_schedule": "squaredcos_cap_v2"}
    elif np.allclose(betas, np.linspace(betas[0], betas[-1], len(betas)), rtol=1e-9, atol=0):
        schedule = {"beta_schedule": "linear", "beta_start": betas[0], "beta_end": betas[-1]}
    return {
        "_class_name": "DDPMScheduler",
        "num_train_timesteps": diffusion.timesteps,
        **schedule,
        "prediction_type": predictions[diffusion.target],
        "variance_type": "learned_range" if learned else f"fixed_{diffusion.variance}",
        "clip_sample": diffusion.clip is not None,
        "clip_sample_range": diffusion.clip or 1.0,
        "timestep_spacing": "trailing",  # our uniform spacing: a short run still starts at T
    }


def diffusion_from_json(config: Json, class_names: tuple[str, ...]) -> Diffusion:
    options, kind = dict(config), config.get("_class_name", "DDPMScheduler")
    problem = f"its scheduler, {kind}, is not implemented; if it was trained as a DDPM, keep only"
    kept = "num_train_timesteps, prediction_type and the beta options in scheduler_config.json"
    require(kind in ("DDPMScheduler", "DDIMScheduler"), f"{problem} {kept}")
    T = options.pop("num_train_timesteps", 1000)
    require_int("num_train_timesteps", T, 2, 100_000)
    start, end = options.pop("beta_start", 1e-4), options.pop("beta_end", 0.02)
    schedules = {
        "linear": np.linspace(start, end, T),
        "scaled_linear": np.linspace(start**0.5, end**0.5, T) ** 2,
        "sigmoid": start + (end - start) / (1 + np.exp(-np.linspace(-6, 6, T))),
        "squaredcos_cap_v2": cosine_betas(T),
    }
    trained = options.pop("trained_betas", None)
    default = "epsilon" if options.pop("predict_epsilon", True) else "sample"  # its older name
    clips, clip_range = options.pop("clip_sample", True), options.pop("clip_sample_range", 1.0)
    refuse_the_rest(options, SCHEDULER_ONLY | {"beta_schedule": list(schedules)})
    betas = schedules[options.get("beta_schedule", "linear")]
    if trained is not None:
        require(len(trained) == T, f"it has {len(trained)} trained_betas for {T} timesteps")
        betas = np.array(trained, float)
    same = [name for name, f in SCHEDULES.items() if np.allclose(f(T), betas, 1e-9, 0)]
    return Diffusion(
        timesteps=T,
        schedule=same[0] if same else tuple(betas.tolist()),
        predict=PREDICTIONS[options.get("prediction_type", default)],
        variance=VARIANCES[options.get("variance_type", "fixed_small")],
        clip=clip_range if clips else None,
        class_names=class_names,
    )
