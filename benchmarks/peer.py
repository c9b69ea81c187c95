"""The peer: diffusers' UNet2DModel on PyTorch, set up to be as fast as it can be."""

import numpy as np
import torch
from diffusers import UNet2DModel

from ddpm_np.io.diffusers import unet_to_json
from ddpm_np.io.settings import Diffusion
from ddpm_np.nn.config import UNetConfig


def diffusers_unet(config: UNetConfig) -> UNet2DModel:
    return UNet2DModel.from_config(unet_to_json(config))


class Peer:
    """Training and sampling steps that do the same work as ours. Call `wait` before timing ends."""

    def __init__(
        self,
        config: UNetConfig,
        device: str = "cpu",
        autocast: torch.dtype | None = None,
        compiled: bool = False,
    ) -> None:
        self.device, self.autocast = device, autocast
        self.module = diffusers_unet(config)
        torch.nn.Module.to(self.module, device, memory_format=torch.channels_last)
        self.network = torch.compile(self.module, dynamic=False) if compiled else self.module
        self.params = list(self.module.parameters())
        self.ema = [p.detach().clone() for p in self.params]
        self.adam = torch.optim.Adam(self.params, lr=2e-4, fused=True)
        self.abar = torch.tensor(Diffusion().alpha_bars(), dtype=torch.float32, device=device)

    def images(self, pixels: np.ndarray) -> torch.Tensor:
        """From uint8 (N, H, W, C). The permuted view is channels-last already."""
        return torch.tensor(pixels, device=self.device).permute(0, 3, 1, 2) / 127.5 - 1

    def predict(self, x_t: torch.Tensor, t: torch.Tensor) -> torch.Tensor:
        with torch.autocast(self.device, self.autocast, enabled=self.autocast is not None):
            return self.network(x_t, t - 1).sample.float()

    def train_step(self, images: torch.Tensor, micro_batch: int | None = None) -> None:
        self.module.train()
        self.adam.zero_grad()
        for x_0 in images.split(micro_batch or len(images)):
            t = torch.randint(1, len(self.abar), (len(x_0),), device=self.device)
            abar, eps = self.abar[t].view(-1, 1, 1, 1), torch.randn_like(x_0)
            output = self.predict(abar.sqrt() * x_0 + (1 - abar).sqrt() * eps, t)
            (torch.nn.functional.mse_loss(output, eps) * len(x_0) / len(images)).backward()
        torch.nn.utils.clip_grad_norm_(self.params, 1.0, foreach=True)
        self.adam.step()
        with torch.no_grad():
            torch._foreach_lerp_(self.ema, self.params, 1e-4)

    @torch.no_grad()
    def sample_step(self, x: torch.Tensor, t: int, micro_batch: int | None = None) -> torch.Tensor:
        self.module.eval()
        pieces = x.split(micro_batch or len(x))
        eps = torch.cat(
            [self.predict(p, torch.full((len(p),), t, device=x.device)) for p in pieces]
        )
        abar_t, abar_s = self.abar[t], self.abar[t - 1]
        beta = 1 - abar_t / abar_s
        x_0 = ((x - (1 - abar_t).sqrt() * eps) / abar_t.sqrt()).clamp(-1, 1)
        mean = (abar_s.sqrt() * beta * x_0 + (1 - beta).sqrt() * (1 - abar_s) * x) / (1 - abar_t)
        return mean + beta.sqrt() * torch.randn_like(x)

    def wait(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()
