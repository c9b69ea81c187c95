"""The variational bound on -log p(x_0): L_T + L_{T-1} + ... + L_0. [DDPM Eq. 5]

Terms are in bits per dimension, one for each image. Arithmetic is float64.
"""

import math
from functools import cache

import numpy as np

from ..arrays import Array, per_image
from ..forward import q_posterior
from ..sampling import reverse_variance

HALF_BIN = 1 / 255
FAR = 1e4  # stands for infinity, in units where pixels span -1..1


def bits_per_dim(nats: Array) -> Array:
    return nats.reshape(len(nats), -1).mean(axis=1) / math.log(2)


def normal_kl(mean_q: Array, var_q: Array, mean_p: Array, var_p: Array) -> Array:
    """KL(q || p) of two Gaussians, in nats."""
    return 0.5 * (np.log(var_p / var_q) + (var_q + (mean_q - mean_p) ** 2) / var_p - 1)


def prior_term(x_0: Array, abar_T: float) -> Array:
    """L_T: how far q(x_T | x_0) is from pure noise. The model cannot change it."""
    return bits_per_dim(normal_kl(abar_T**0.5 * x_0, 1 - abar_T, 0.0, 1.0))


def decoder_nll(x_0: Array, mean: Array, std: Array) -> tuple[Array, Array, Array]:
    """-log of a Gaussian's mass in x_0's grey level. [DDPM Eq. 13]

    The bins of black and white reach to infinity, so the 256 masses sum to one.
    Also returns the gradients by the mean and by the logarithm of the variance.
    """
    level = ((x_0 + 1) * 127.5).round()
    centre = level / 127.5 - 1
    low = (np.where(level == 0, -FAR, centre - HALF_BIN) - mean) / std
    high = (np.where(level == 255, FAR, centre + HALF_BIN) - mean) / std
    # Mirror bins below the mean: a difference of two small tails keeps its digits.
    near, far = log_tail(np.maximum(low, -high)), log_tail(np.maximum(high, -low))
    log_mass = near + np.log1p(-np.exp(far - near))
    at_low, at_high = (np.exp(log_density(edge) - log_mass) for edge in (low, high))
    return -log_mass, (at_high - at_low) / std, (high * at_high - low * at_low) / 2


def step_term(
    guess: Array, largeness: Array, x_0: Array, x_t: Array, t: Array, abar: Array
) -> tuple[Array, Array, Array]:
    """L_{t-1} for each image's own t, and its gradients by the guess of x_0 and by `largeness`."""
    t, x_0 = per_image(t, x_0), x_0.astype("float64")
    mean_q, _ = q_posterior(x_0, x_t, abar[t], abar[t - 1])
    mean_p, _ = q_posterior(guess, x_t, abar[t], abar[t - 1])
    # The posterior of t = 1 has no variance, so the decoder borrows those of t = 2.
    u = np.maximum(t, 2)
    if isinstance(largeness, float):  # not learned: the paper's decoder takes the small one
        largeness = np.where(t == 1, 0.0, largeness)
    var_q, var_p, large = (reverse_variance(abar[u], abar[u - 1], k) for k in (0, largeness, 1))

    error = mean_p - mean_q
    kl = normal_kl(mean_q, var_q, mean_p, var_p)  # Eq. 8
    terms = [kl, error / var_p, (1 - (var_q + error * error) / var_p) / 2]
    if not isinstance(t, np.ndarray) or (t == 1).any():  # a GPU's recorded step cannot branch
        both = zip(decoder_nll(x_0, mean_p, var_p**0.5), terms, strict=True)
        terms = [np.where(t == 1, first, later) for first, later in both]
    nats, dmean, dlog_var = terms
    per_dim = 1 / (x_0[0].size * math.log(2))
    dguess, _ = q_posterior(per_dim * dmean, 0.0, abar[t], abar[t - 1])  # the mean is linear in it
    return bits_per_dim(nats), dguess, per_dim * dlog_var * np.log(large / var_q)


@cache
def correction() -> list[float]:
    """A polynomial p with erfc(x) = u exp(p(2 u - 1) - x^2), where u = 2 / (2 + x) and x >= 0."""
    u = np.polynomial.chebyshev.chebpts1(64) * 0.463 + 0.537  # erfc underflows below u = 0.07
    x = 2 / u - 2
    exact = np.log([math.erfc(value) for value in x]) + x * x - np.log(u)
    return np.polynomial.polynomial.polyfit(2 * u - 1, exact, deg=18).tolist()


def log_tail(z: Array) -> Array:
    """log P(Z > z) for a standard normal Z, in float64. NumPy has no erfc."""
    u = 2 / (2 + abs(z) / math.sqrt(2))
    position, p = 2 * u - 1, 0.0
    for coefficient in reversed(correction()):
        p = p * position + coefficient
    outer = np.log(u / 2) + p - z * z / 2
    return np.where(z < 0, np.log1p(-np.exp(outer)), outer)


def log_density(z: Array) -> Array:
    return -z * z / 2 - math.log(2 * math.pi) / 2
