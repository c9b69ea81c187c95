"""Two changes to the paper's initial weights that help a run of a few thousand steps."""

import numpy as np

from ..arrays import Array

BLUR = np.outer([0.25, 0.5, 0.25], [0.25, 0.5, 0.25])


def quicken(weights: dict[str, Array]) -> None:
    """Change freshly initialised weights in place."""
    for name, tensor in weights.items():
        if name.endswith(("norm1.bias", "norm2.bias")):
            tensor[...] = -0.8  # SiLU's outputs then average about zero, which conditions Adam well
        elif name.endswith("resample.weight"):  # nearly a plain resize, so the image gets through
            tensor[...] = 0.3 * tensor + BLUR[..., None, None] * np.eye(tensor.shape[-1])
