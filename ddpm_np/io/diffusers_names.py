"""Our tensors under the names and in the axis order of diffusers' UNet2DModel, and back."""

import re

import numpy as np

from ..arrays import Array
from ..nn.parameters import Layout
from .errors import require

OLD_ATTENTION = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}


def their_names(name: str, levels: int) -> list[str]:
    """One name, or three for our q, k and v side by side."""
    # They number the levels on the way up from the bottom.
    name = re.sub(r"^up\.(\d+)", lambda match: f"up.{levels - 1 - int(match[1])}", name)
    for ours, theirs in (
        (r"^time\.dense", "time_embedding.linear_"),
        (r"^time\.label", "class_embedding"),
        (r"^norm_out", "conv_norm_out"),
        (r"^(down|up)\.(\d+)\.resample", r"\1_blocks.\2.\1samplers.0.conv"),
        (r"^(down|up)\.(\d+)\.(\d+)", r"\1_blocks.\2.resnets.\3"),
        (r"^middle", "mid_block.resnets"),
        (r"resnets\.(\d+)\.attention\.norm", r"attentions.\1.group_norm"),
        (r"resnets\.(\d+)\.attention\.out", r"attentions.\1.to_out.0"),
        (r"resnets\.(\d+)\.attention", r"attentions.\1"),
        (r"\.time\.", ".time_emb_proj."),
        (r"\.shortcut\.", ".conv_shortcut."),
    ):
        name = re.sub(ours, theirs, name)
    return [name.replace("qkv", f"to_{part}") for part in "qkv"] if "qkv" in name else [name]


def their_views(layout: Layout, flat: Array, levels: int) -> dict[str, Array]:
    """Views of the flat vector. Their weights are (out, in, ...) where ours are (..., in, out)."""
    views: dict[str, Array] = {}
    for name, tensor in layout.views(flat).items():
        if name != "time.label.weight":
            tensor = tensor.transpose(3, 2, 0, 1) if tensor.ndim == 4 else tensor.T
        if name.endswith("shortcut.weight"):
            tensor = tensor[..., None, None]
        names = their_names(name, levels)
        views.update(zip(names, np.split(tensor, len(names)), strict=True))
    return views


def from_their_tensors(tensors: dict[str, Array], layout: Layout, levels: int) -> Array:
    """The flat vector. Every tensor on either side must have a partner."""
    tensors = {
        ".".join(OLD_ATTENTION.get(part, part) for part in name.split(".")): tensor
        for name, tensor in tensors.items()
    }
    flat = np.empty(layout.size, np.float32)
    views = their_views(layout, flat, levels)
    odd = sorted(tensors.keys() ^ views.keys())
    require(not odd, f"its weights do not fit its config.json: {', '.join(odd[:3])}")
    for name, view in views.items():
        tensor = tensors[name]
        require(tensor.shape == view.shape, f"{name} is {tensor.shape}, but should be {view.shape}")
        view[...] = tensor
    require(np.isfinite(flat).all(), "its weights hold NaN or infinite values")
    return flat
