"""Small runs that several test files make."""

import numpy as np

import ddpm_np
from ddpm_np.checks.steps import CONFIG
from ddpm_np.io.settings import Diffusion
from ddpm_np.nn.network import Network
from ddpm_np.training import Recipe, State, train_steps

IMAGES = np.random.default_rng(0).integers(256, size=(12, 8, 8, 3), dtype=np.uint8)


def train(out, device, **options):
    settings = {
        "max_steps": 4,
        "batch_size": 4,
        "multipliers": (1, 2),
        "dropout": 0.1,
        "flip": True,
    }
    return ddpm_np.train(IMAGES, out=out, device=device, **settings | options)


def other_jobs(folder, device):
    """Resume a run from the other device, evaluate it, film it and plan a fine-tuning."""
    run = folder / "run"
    train(run, {"cpu": "gpu", "gpu": "cpu"}[device], loss="vlb", timesteps=20, max_steps=2)
    ddpm_np.train(IMAGES, resume=run, max_steps=6, device=device)
    bound = ddpm_np.evaluate(run, IMAGES[:2], out=folder / "bound", exact=True, device=device)
    film = {"num_samples": 2, "steps": 3, "sampler": "ddim", "trajectory": True}
    ddpm_np.sample(run, out=folder / "film", device=device, **film)
    ddpm_np.train(IMAGES, init=run, out=folder / "plan", dry_run=True, batch_size=2, device=device)
    return [*logged_losses(run), bound["bits_per_dim"]]


def extensions(folder, device):
    """Learn classes and a variance; then guide, inpaint and upscale. Returns losses and images."""
    data = ddpm_np.Dataset(IMAGES, np.arange(12) % 2)
    options = {"max_steps": 4, "batch_size": 4, "multipliers": (1, 2), "lr": 1e-3}
    model = ddpm_np.train(
        data, out=folder, device=device, conditional=True, loss="hybrid", predict="v", **options
    )
    requests = (
        {"guidance": 3, "sampler": "dpm++"},
        {"inpaint": IMAGES[0], "mask": np.eye(8), "resample": 2},
        {"upscale": IMAGES[0, :3, :3], "class_": 1},
    )
    return logged_losses(folder), np.array([model.sample(3, steps=4, **r) for r in requests])


def logged_losses(run):
    return np.genfromtxt(run / "log.csv", delimiter=",", names=True)["loss"]


def start_training(ops, images=IMAGES, config=CONFIG, **recipe):
    """The state, and the iterator that trains it."""
    network = Network(config, ops)
    state = State.starting_at(ops.xp.asarray(network.layout.initial(0)))
    recipe = Recipe(**{"batch_size": 4, "lr": 2e-3, "warmup": 0} | recipe)
    return state, train_steps(network, state, images, Diffusion().alpha_bars(), recipe)


def pixel_difference(a, b):
    return np.abs(a.astype(int) - b)
