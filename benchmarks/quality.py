"""Score models on held-out images. Needs the `peers` extra, and downloads microsoft/resnet-50.

    python benchmarks/quality.py --data fashion-mnist runs/mine runs/mine/snapshot_*.npz

For each model: the squared error in v at fixed noise; the spread and the bias of its samples' mean
colour; their Frechet distance in ResNet-50's features; and our own `sample_distance`. With several
models it ends with the rank correlation of the last two. Files of `--samples` get no error.
"""

import argparse
import sys
from functools import cache
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import numpy as np
import torch
from transformers import ResNetModel

import ddpm_np
from ddpm_np.extensions.distance import distances
from ddpm_np.forward import from_pixels, q_sample

LOG_SNRS = (-4, -2, 0, 2, 4)


@cache
def resnet() -> ResNetModel:
    return ResNetModel.from_pretrained("microsoft/resnet-50").eval()


@torch.no_grad()
def features(images: np.ndarray) -> np.ndarray:
    x = torch.tensor(images).permute(0, 3, 1, 2).expand(-1, 3, -1, -1) / 255
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    x = (torch.nn.functional.interpolate(x, size=64, mode="bilinear") - mean) / std
    return torch.cat([resnet()(part).pooler_output.flatten(1) for part in x.split(100)]).numpy()


def frechet_distance(a: np.ndarray, b: np.ndarray) -> float:
    """With fewer images than features, the root of the covariances' product is a small SVD."""
    A, B = ((x - x.mean(axis=0)) / np.sqrt(len(x) - 1) for x in (a, b))
    shared = np.linalg.svd(A @ B.T, compute_uv=False).sum()
    return float(((a.mean(0) - b.mean(0)) ** 2).sum() + (A * A).sum() + (B * B).sum() - 2 * shared)


def error_in_v(model: ddpm_np.Model, images: np.ndarray) -> float:
    """100 times the geometric mean over LOG_SNRS. It compares models of any schedule."""
    x_0, abar, errors = from_pixels(images), np.array(model.abar), []
    eps = np.random.default_rng(0).standard_normal(x_0.shape)
    for log_snr in LOG_SNRS:
        t = abs(abar - 1 / (1 + np.exp(-log_snr))).argmin()
        x_t, times = q_sample(x_0, eps, abar[t]), np.full(len(x_0), t)
        guess = model.map(model.network.forward, x_t, times, model.labels(None, len(x_0)))
        errors.append(np.mean((guess[..., : eps.shape[-1]] - eps) ** 2) / abar[t])
    return 100 * float(np.exp(np.mean(np.log(errors))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*")
    parser.add_argument("--data", required=True, help="its test split, if it has one")
    parser.add_argument("--samples", nargs="*", default=[], help="files of samples, made already")
    parser.add_argument("--count", type=int, default=1000, help="0 gives the error alone")
    args = parser.parse_args()
    real = ddpm_np.load_data(args.data, split="test").images[:1000]
    target, colours, scores = args.count and features(real), real.mean(axis=(1, 2)), []
    print("| Model | Error | Spread | Bias | ResNet | sample_distance | real_distance |")
    print("|---|---|---|---|---|---|---|")
    for name in (*args.models, *args.samples):
        if name in args.models:
            model = ddpm_np.load(name)
            error = f"{error_in_v(model, real[:256]):.2f}"
            if not args.count:
                print(f"| {name} | {error} |", flush=True)
                continue
            samples = model.sample(args.count, steps=20, sampler="dpm++")
        else:
            error, samples = "", ddpm_np.load_data(name, channels=real.shape[3]).images
        found = samples.mean(axis=(1, 2))
        spread = (found.std(axis=0) / colours.std(axis=0)).mean()
        bias = abs(found.mean(axis=0) - colours.mean(axis=0)).max()
        theirs = frechet_distance(features(samples), target)
        ours, floor = distances(samples, real).values()
        scores.append((theirs, ours))
        figures = f"{spread:.2f} | {bias:.1f} | {theirs:.1f} | {ours:.1f} | {floor:.1f}"
        print(f"| {name} | {error} | {figures} |", flush=True)
    if len(scores) > 2:
        ranks = np.argsort(np.argsort(scores, axis=0), axis=0)
        print(f"\nRank correlation over {len(scores)}: {np.corrcoef(ranks.T)[0, 1]:.2f}")


if __name__ == "__main__":
    main()
