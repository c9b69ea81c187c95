"""The shape of a U-Net."""

from dataclasses import dataclass


@dataclass(frozen=True)
class UNetConfig:
    """The defaults are the paper's CIFAR-10 network. [DDPM App. B]"""

    image_size: tuple[int, int] = (32, 32)
    channels: int = 3
    widths: tuple[int, ...] = (128, 256, 256, 256)  # channels at each level; a level halves the map
    blocks: int = 2  # residual blocks a level going down; one more going up
    attention_levels: tuple[int, ...] = (1,)  # level 0 is the image's own size
    groups: int = 32
    dropout: float = 0.1
    labels: int = 0  # how many class labels it can be told, besides the time
    outputs: int = 1  # for each channel; a second one can stand for a variance

    # These five change no tensor's shape. Names and meanings are those of diffusers.
    attention_head_dim: int | None = None  # channels per head; None is one head
    downsample_padding: int = 0  # 0 pads the bottom and right; 1 pads all round
    flip_sin_to_cos: bool = False
    freq_shift: float = 1
    norm_eps: float = 1e-6

    def map_size(self, level: int) -> tuple[int, int]:
        return self.image_size[0] >> level, self.image_size[1] >> level
