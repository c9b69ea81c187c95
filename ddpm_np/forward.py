"""The forward process q, which turns an image into noise.

Each function takes abar at the times involved: a float, or one `per_image`.
"""

from .arrays import Array


def from_pixels(pixels: Array) -> Array:
    """uint8 0..255 to float32 -1..1. [DDPM Sec. 3.3]"""
    return pixels.astype("float32") / 127.5 - 1


def to_pixels(x: Array) -> Array:
    return ((x + 1) * 127.5).round().clip(0, 255).astype("uint8")


def q_sample(x_0: Array, eps: Array, abar_t: Array) -> Array:
    """The draw from q(x_t | x_0) that belongs to the standard normal eps. [DDPM Eq. 4]"""
    return abar_t**0.5 * x_0 + (1 - abar_t) ** 0.5 * eps


def x_0_from_eps(x_t: Array, eps: Array, abar_t: Array) -> Array:
    """q_sample solved for x_0. [DDPM Eq. 15]"""
    return (x_t - (1 - abar_t) ** 0.5 * eps) / abar_t**0.5


def eps_from_x_0(x_t: Array, x_0: Array, abar_t: Array) -> Array:
    """q_sample solved for eps."""
    return (x_t - abar_t**0.5 * x_0) / (1 - abar_t) ** 0.5


def q_posterior(x_0: Array, x_t: Array, abar_t: Array, abar_s: Array) -> tuple[Array, Array]:
    """Mean and variance of q(x_s | x_t, x_0) for s < t. [DDPM Eq. 7] when s = t - 1."""
    alpha = abar_t / abar_s
    beta = 1 - alpha
    weight_0 = abar_s**0.5 * beta / (1 - abar_t)
    weight_t = alpha**0.5 * (1 - abar_s) / (1 - abar_t)
    return weight_0 * x_0 + weight_t * x_t, beta * (1 - abar_s) / (1 - abar_t)
