"""Classifier guidance (Dhariwal and Nichol 2021): a classifier steers an unconditional model.

The U-Net never sees a label. At each step of sampling, the gradient of log p(y | x_t) by the image
pushes x_t towards class y. It comes from the same `backward` that trained the classifier.
In the picture, each column asks for one class. The last two rows have no guidance.
"""

import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

sys.path.insert(0, str(Path(__file__).parents[2]))  # the checkout, so nothing need be installed
from ddpm_np import load_data, select_backend
from ddpm_np.arrays import per_image
from ddpm_np.backends.backend import Weights
from ddpm_np.extensions.muon import Muon
from ddpm_np.extensions.targets import AsEps, coefficients
from ddpm_np.forward import q_sample, to_pixels
from ddpm_np.io.figures import grid
from ddpm_np.nn.blocks import ResBlock, TimeEmbedding
from ddpm_np.nn.layers import Conv, Dense
from ddpm_np.nn.parameters import Layout
from ddpm_np.nn.unet import UNet, UNetConfig, to_images, to_maps
from ddpm_np.rng import Random
from ddpm_np.sampling import ancestral
from ddpm_np.schedule import alpha_bars, cosine_betas
from ddpm_np.training import EPS, Recipe, State, draw_batch, loss_and_gradient, train_steps

threadpool_limits(1)  # the backend shares out the work; BLAS's own threads would only spin
SIZE, STEPS, SAMPLES = (12, 200, 50) if "--quick" in sys.argv else (28, 1000, 150)
T, CLASSES, SCALE = 50, 10, 8  # a scale above 1 trades variety for a surer class
CONFIG = UNetConfig((SIZE, SIZE), 1, (16, 32, 32), 1, attention_levels=(), groups=4, dropout=0)
abar = alpha_bars(cosine_betas(T))


class Classifier:
    """The logits of p(y | x_t, t), from the blocks of the U-Net's way down."""

    def __init__(self, config, width=32):
        self.config, self.layout = config, (layout := Layout())
        self.time = TimeEmbedding(layout, "time", config)
        self.conv_in = Conv(layout, "conv_in", 1, width, stride=2)
        self.halve = Conv(layout, "halve", width, width, stride=2)
        self.blocks = [ResBlock(layout, f"block.{i}", width, width, False, config) for i in (0, 1)]
        self.out = Dense(layout, "out", (SIZE // 4) ** 2 * width, CLASSES, gain=0.1)

    def forward(self, run, x_t, t):
        emb = self.time.forward(run, t)
        h = self.conv_in.forward(run, to_maps(x_t, np.float32))
        h = self.halve.forward(run, self.blocks[0].forward(run, h, emb))
        h = to_images(self.blocks[1].forward(run, h, emb), np.float32)
        return self.out.forward(run, h.reshape(len(h), -1))

    def backward(self, run, dlogits):
        """Returns dx_t. Training has no use for it; guidance has no use for anything else."""
        dh = self.out.backward(run, dlogits).reshape(len(dlogits), SIZE // 4, SIZE // 4, -1)
        dh, demb_1 = self.blocks[1].backward(run, to_maps(dh, np.float32))
        dh, _ = self.halve.backward(run, dh)
        dh, demb_0 = self.blocks[0].backward(run, dh)
        dx_t, _ = self.conv_in.backward(run, dh)
        self.time.backward(run, demb_0 + demb_1)
        return to_images(dx_t, np.float32)


def log_probability(logits, y):
    """log p(y) under the softmax, and its gradient by the logits."""
    log_p = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    one_hot = np.eye(CLASSES, dtype=np.float32)[y]
    return (one_hot * log_p).sum(axis=1), one_hot - np.exp(log_p)


def classifier_loss(run, batch):
    """Cross-entropy on noisy images, since those are what the classifier will be asked about."""
    x_0, t, weight, keys, y = batch
    x_t = q_sample(x_0, Random(keys).fork(EPS).normal(SIZE, SIZE, 1), per_image(abar[t], x_0))
    log_p, dlogits = log_probability(classifier.forward(run, x_t, t), y)
    classifier.backward(run, -weight[:, None] * dlogits)
    return -(weight * log_p).sum()


def train(network, loss, images, labels=None):
    recipe = Recipe(STEPS, 20, lr=4e-3, warmup=20, cooldown=1.0, beta2=0.98, flip=False)
    state = State.starting_at(network.layout.initial(seed=0))
    draw = partial(draw_batch, images, T, recipe, conditions=labels)
    gradient = backend.gradient(network, loss)
    for report in train_steps(draw, gradient, state, recipe, Muon(network.layout)):
        if report.step % (STEPS // 5) == 0:
            print(f"{type(network).__name__}, step {report.step}: loss {report.loss:.3f}")
    return Weights(network, state.ema)


def sample(scale, run, y, keys):
    def eps_theta(x_t, t):
        """[Dhariwal and Nichol Eq. 14]: the noise points away from where class y is likelier."""
        times = np.full(len(y), t)
        there_and_back = backend.begin(guide, np.zeros_like(guide.params), len(y))
        _, dlogits = log_probability(classifier.forward(there_and_back, x_t, times), y)
        dx_t = classifier.backward(there_and_back, dlogits)
        return denoiser.forward(run, x_t, times) - scale * (1 - abar[t]) ** 0.5 * dx_t

    def noise(t):
        return Random(keys).fork(t).normal(SIZE, SIZE, 1)

    *_, x_0 = ancestral(eps_theta, noise(0), abar, range(T, -1, -1), noise)
    return to_pixels(x_0)


def judge(images, data):
    """Each image's class, by kernel regression on clean pixels. The guidance never sees this."""

    def kernel(a, b):
        a, b = (x.reshape(len(x), -1).astype(np.float32) for x in (a, b))
        cosine = a @ b.T / np.outer(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=1))
        return np.exp(8 * (cosine - 1))

    K = kernel(data.images, data.images) + 0.1 * np.eye(len(data.images))
    votes = np.linalg.solve(K, np.eye(CLASSES)[data.labels])
    return (kernel(images, data.images) @ votes).argmax(axis=1)


data, backend = load_data(image_size=SIZE), select_backend("cpu")
unet, classifier = UNet(CONFIG), Classifier(CONFIG)
denoiser = AsEps(unet, *coefficients("v", abar))  # outputs v, which it learns sooner than eps
weights = train(unet, partial(loss_and_gradient, denoiser, abar), data.images)
guide = train(classifier, classifier_loss, data.images, data.labels)

y, shown = np.arange(SAMPLES) % CLASSES, []
keys = Random.for_images(seed=1, indices=range(SAMPLES)).keys
for scale, rows in ((SCALE, 4), (0, 2)):
    samples = np.concatenate(backend.map(partial(sample, scale), weights, (y, keys)))
    right = judge(samples, data) == y
    print(f"Guidance scale {scale}: the class asked for in {right.mean():.1%} of the samples")
    shown += list(samples[: rows * CLASSES])

path = time.strftime("classifier_guidance_%Y-%m-%d_%H%M%S.png")
grid(shown, columns=CLASSES).save(path)
print(f"Wrote {path}. Its columns ask for {', '.join(data.class_names)}")
