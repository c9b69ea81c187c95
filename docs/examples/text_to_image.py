"""GLIDE (Nichol et al. 2021) in miniature: from "a red sneaker on blue" to a picture of one.

A one-block transformer turns the caption into a vector, which the U-Net adds to its embedding of
the time. The two learn together, from the diffusion loss alone. Each garment has one colour that
training never shows it in, so to draw that, the model must have learned what each word means.
"""

import sys
import time
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from threadpoolctl import threadpool_limits

sys.path.insert(0, str(Path(__file__).parents[2]))  # the checkout, so nothing need be installed
from ddpm_np import load_data, select_backend
from ddpm_np.backends.backend import Weights
from ddpm_np.extensions.ddim import quadratic_times
from ddpm_np.extensions.guidance import Guided
from ddpm_np.extensions.muon import Muon
from ddpm_np.extensions.targets import AsEps, coefficients
from ddpm_np.forward import to_pixels
from ddpm_np.io.figures import grid
from ddpm_np.nn.blocks import Attention
from ddpm_np.nn.layers import Dense, Embedding
from ddpm_np.nn.unet import UNet, UNetConfig
from ddpm_np.rng import Random
from ddpm_np.sampling import ancestral
from ddpm_np.schedule import alpha_bars, cosine_betas
from ddpm_np.training import Recipe, State, draw_batch, loss_and_gradient, train_steps

threadpool_limits(1)  # the backend shares out the work; BLAS's own threads would only spin
SIZE, STEPS, SAMPLES = (12, 600, 50) if "--quick" in sys.argv else (20, 2400, 200)
T, GUIDANCE = 1000, 3  # a guidance above 1 trades variety for obedience
COLOURS = {
    "red": (255, 0, 0),
    "green": (0, 200, 0),
    "blue": (0, 0, 255),
    "yellow": (255, 255, 0),
    "white": (255, 255, 255),
    "black": (0, 0, 0),
}
GARMENTS = ["t-shirt", "trouser", "pullover", "sneaker", "bag", "ankle-boot"]  # unlike in outline
WORDS, LENGTH, BLANK = ["", "a", "on", *COLOURS, *GARMENTS], 5, 0

# ---- The data: the bundled grey images, coloured in. A scene is (colour, garment, background).


def caption(scene):
    return "a {} {} on {}".format(*scene)


def tokens_of(scenes):
    return np.array([[WORDS.index(word) for word in caption(scene).split()] for scene in scenes])


def is_held_out(colour, garment, background):
    return list(COLOURS).index(colour) == GARMENTS.index(garment)


def paint(grey, colour, garment, background):
    cover = np.sqrt(grey / 255)  # the root makes dark cloth show its colour too
    return (cover * COLOURS[colour] + (1 - cover) * COLOURS[background]).astype(np.uint8)


# ---- The network


class TextToImage:
    """The U-Net, told a caption. The transformer's weights join the U-Net's flat vector."""

    def __init__(self, unet, width=64):
        layout, self.unet = unet.layout, unet
        self.words = Embedding(layout, "text.words", len(WORDS), width)
        # Without these, "red on blue" and "blue on red" would be the same bag of words.
        self.places = layout.add("text.places", (LENGTH, 1, 1, width), spread=1)
        self.attention = Attention(layout, "text.attention", width, unet.config)
        self.widen = Dense(layout, "text.widen", width, 4 * width)
        self.narrow = Dense(layout, "text.narrow", 4 * width, width)
        self.out = Dense(layout, "text.out", width, 4 * unet.config.widths[0])

    def forward(self, run, x_t, t, tokens):
        # To the U-Net's attention, a caption is a feature map one word wide: (LENGTH, 1, N, C).
        h = self.words.forward(run, tokens.T.ravel()).reshape(LENGTH, 1, len(tokens), -1)
        h = self.attention.forward(run, h + run.weights[self.places])
        z = self.widen.forward(run, h)
        run.save(self, z)
        h = h + self.narrow.forward(run, run.ops.silu(z))
        condition = self.out.forward(run, h.mean(axis=(0, 1)))
        return self.unet.forward(run, x_t, t, condition)

    def backward(self, run, dy):
        _, dcondition = self.unet.backward(run, dy)
        dh = np.tile(self.out.backward(run, dcondition) / LENGTH, (LENGTH, 1, 1, 1))
        dz = run.ops.silu_backward(self.narrow.backward(run, dh), run.restore(self))
        dh = self.attention.backward(run, dh + self.widen.backward(run, dz))
        run.add_grad(self.places, dh.sum(axis=2, keepdims=True))
        self.words.backward(run, dh.reshape(-1, dh.shape[-1]))


# ---- Training and sampling


def train(images, tokens):
    recipe = Recipe(STEPS, 20, lr=4e-3, warmup=20, cooldown=1.0, beta2=0.98, flip=False)

    def draw(step):
        batch = draw_batch(images, T, recipe, step, tokens)
        # Blank one caption in ten, so that the network also learns to draw without one.
        told = np.where(rng.random((recipe.batch_size, 1)) < 0.1, BLANK, batch.condition)
        # This weight makes it the error of v. That stresses high noise, where the words matter.
        return batch._replace(condition=told, weight=batch.weight / abar[batch.t])

    gradient = backend.gradient(unet, partial(loss_and_gradient, network, abar))
    state = State.starting_at(unet.layout.initial(seed=0))
    for report in train_steps(draw, gradient, state, recipe, Muon(unet.layout)):
        if report.step % (STEPS // 10) == 0:
            print(f"step {report.step} of {STEPS}: loss {report.loss:.3f}")
    return Weights(unet, state.ema)


def sample(run, tokens, keys):
    """Classifier-free guidance: exaggerate what the caption changes, against a blank one."""

    def eps_theta(x_t, t):
        return Guided(network, GUIDANCE, BLANK).forward(run, x_t, np.full(len(x_t), t), tokens)

    def noise(t):
        return Random(keys).fork(t).normal(SIZE, SIZE, 3)

    *_, x_0 = ancestral(eps_theta, noise(0), abar, quadratic_times(T, steps=25), noise)
    return to_pixels(x_0)


# ---- A judge, which shares nothing with the network


def nearest_colour(rgb):
    return min(COLOURS, key=lambda name: np.linalg.norm(rgb - COLOURS[name]))


def unpaint(image):
    """Its colour, its grey picture and its background."""
    background = np.median(image[[0, 0, -1, -1], [0, -1, 0, -1]], axis=0)  # of the four corners
    cover = np.linalg.norm(image - background, axis=-1)
    colour = image[cover >= np.quantile(cover, 0.95)].mean(axis=0)
    return nearest_colour(colour), cover**2, nearest_colour(background)


def kernel(a, b):
    a, b = (np.reshape(x, (len(x), -1)).astype(np.float32) for x in (a, b))
    cosine = a @ b.T / np.outer(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=1))
    return np.exp(8 * (cosine - 1))


def describe(images):
    """The scene in each image. The garment is found by kernel regression on the grey data."""
    colours, shapes, backgrounds = zip(*map(unpaint, images), strict=True)
    K = kernel(greys, greys) + 0.1 * np.eye(len(greys))
    votes = kernel(shapes, greys) @ np.linalg.solve(K, garments[:, None] == GARMENTS)
    return np.column_stack([colours, np.take(GARMENTS, votes.argmax(axis=1)), backgrounds])


def captioned(image, scene):
    card = Image.new("RGB", (96, 112), "white")
    card.paste(Image.fromarray(image).resize((80, 80), Image.Resampling.NEAREST))
    ImageDraw.Draw(card).text((0, 81), caption(scene).replace(" on ", "\non "), "black")
    return np.asarray(card)


data, rng, backend = load_data(image_size=SIZE), np.random.default_rng(0), select_backend("cpu")
names = np.take(data.class_names, data.labels)
greys, garments = data.images[np.isin(names, GARMENTS)], names[np.isin(names, GARMENTS)]
every = [scene for scene in product(COLOURS, GARMENTS, COLOURS) if scene[0] != scene[2]]
seen = np.array([scene for scene in every if not is_held_out(*scene)])
unseen = np.array([scene for scene in every if is_held_out(*scene)])
scenes = [rng.choice(seen[seen[:, 1] == garment]) for garment in garments]
images = np.array([paint(grey, *scene) for grey, scene in zip(greys, scenes, strict=True)])

abar = alpha_bars(cosine_betas(T, shift=0.1))  # flat, bright colours take much noise to hide
unet = UNet(UNetConfig((SIZE, SIZE), 3, (24, 32, 32), 1, attention_levels=(), groups=4, dropout=0))
network = AsEps(TextToImage(unet), *coefficients("v", abar))  # outputs v, seen as eps
weights = train(images, tokens_of(scenes))

keys, cards = Random.for_images(seed=1, indices=range(SAMPLES)).keys, []
for name, choices in (("seen in training", seen), ("never seen", unseen)):
    asked = rng.choice(choices, SAMPLES)
    samples = np.concatenate(backend.map(sample, weights, (tokens_of(asked), keys)))
    right = describe(samples) == asked
    parts = "colour {:.1%}, garment {:.1%}, background {:.1%}".format(*right.mean(axis=0))
    print(f"Captions {name}: all right in {right.all(axis=1).mean():.1%} ({parts})")
    cards += map(captioned, samples[:16], asked)

path = time.strftime("text_to_image_%Y-%m-%d_%H%M%S.png")
grid(cards, columns=8).save(path)
print(f"Wrote {path}. Training never saw the captions of its last two rows")
