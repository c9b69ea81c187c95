"""Train diffusers' UNet2DModel with our best Adam recipe, for `quality.py` to score.

    python benchmarks/peer_training.py --max-steps 4500 --out runs/peer

It has the `small` preset's network, initial weights, schedule, loss, rate and EMA, so that it is
tuned as well as we know how. Needs the `peers` and `hub` extras.
"""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import torch
from diffusers import DDPMPipeline

from ddpm_np.adam import learning_rate
from ddpm_np.app.presets import initial_weights
from ddpm_np.app.start import new_run
from ddpm_np.ema import ramped_decay
from ddpm_np.io.diffusers import save_diffusers
from ddpm_np.training import draw_batch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data")
    parser.add_argument("--max-steps", type=int, required=True)
    parser.add_argument("--out", required=True)
    args = parser.parse_args()
    run = new_run(args.data, {"max_steps": args.max_steps})
    plan, recipe = run.plan, run.plan.recipe
    with tempfile.TemporaryDirectory() as folder:
        save_diffusers(folder, plan.unet, plan.diffusion, initial_weights(plan))
        pipeline = DDPMPipeline.from_pretrained(folder)
    unet, scheduler = pipeline.unet.train(), pipeline.scheduler
    torch.nn.Module.to(unet, memory_format=torch.channels_last)
    torch.manual_seed(recipe.seed)
    params = list(unet.parameters())
    ema = [p.detach().clone() for p in params]
    adam = torch.optim.Adam(params, betas=(0.9, recipe.beta2), fused=True)
    for step in range(1, recipe.max_steps + 1):
        batch = draw_batch(run.images, plan.diffusion.timesteps, recipe, step)
        x_0, t = torch.tensor(batch.x_0).permute(0, 3, 1, 2), torch.tensor(batch.t - 1)
        eps = torch.randn_like(x_0)
        v_theta = unet(scheduler.add_noise(x_0, eps, t), t).sample
        errors = (v_theta - scheduler.get_velocity(x_0, eps, t)).square().mean((1, 2, 3))
        adam.zero_grad()
        (errors * scheduler.alphas_cumprod[t].sqrt()).mean().backward()
        torch.nn.utils.clip_grad_norm_(params, recipe.max_norm, foreach=True)
        rate = learning_rate(step, recipe.lr, recipe.warmup, recipe.cooldown, recipe.max_steps)
        adam.param_groups[0]["lr"] = rate
        adam.step()
        with torch.no_grad():
            torch._foreach_lerp_(ema, params, 1 - ramped_decay(step, recipe.ema_decay))
    for param, average in zip(params, ema, strict=True):
        param.data = average.contiguous()
    pipeline.save_pretrained(args.out)


if __name__ == "__main__":
    main()
