"""The variational bound on -log p(x_0): L_T + L_{T-1} + ... + L_0. [DDPM Eq. 5]

Terms are in bits per dimension, one for each image. Arithmetic is float64.
"""

import math
from typing import Any

from ..arrays import Array
from ..forward import q_posterior
from ..sampling import Estimate, p_step
from .normal import log_density, log_tail

HALF_BIN = 1 / 255
FAR = 1e4  # stands for infinity, in units where pixels span -1..1


def bits_per_dim(nats: Array) -> Array:
    return nats.mean(axis=(1, 2, 3)) / math.log(2)


def normal_kl(xp: Any, mean_q: Array, var_q: Array, mean_p: Array, var_p: Array) -> Array:
    """KL(q || p) of two Gaussians, in nats."""
    return 0.5 * (xp.log(var_p / var_q) + (var_q + (mean_q - mean_p) ** 2) / var_p - 1)


def prior_term(xp: Any, x_0: Array, abar_T: float) -> Array:
    """L_T: how far q(x_T | x_0) is from pure noise. The model cannot change it."""
    return bits_per_dim(normal_kl(xp, abar_T**0.5 * x_0, 1 - abar_T, 0.0, 1.0))


def decoder_nll(xp: Any, x_0: Array, mean: Array, std: Array) -> tuple[Array, Array, Array]:
    """-log of a Gaussian's mass in x_0's grey level. [DDPM Eq. 13]

    The bins of black and white reach to infinity, so the 256 masses sum to one.
    Also returns the gradients by the mean and by the logarithm of the variance.
    """
    level = ((x_0 + 1) * 127.5).round()
    centre = level / 127.5 - 1
    low = (xp.where(level == 0, -FAR, centre - HALF_BIN) - mean) / std
    high = (xp.where(level == 255, FAR, centre + HALF_BIN) - mean) / std
    # Mirror bins below the mean: a difference of two small tails keeps its digits.
    near, far = log_tail(xp, xp.maximum(low, -high)), log_tail(xp, xp.maximum(high, -low))
    log_mass = near + xp.log1p(-xp.exp(far - near))
    at_low, at_high = (xp.exp(log_density(edge) - log_mass) for edge in (low, high))
    return -log_mass, (at_high - at_low) / std, (high * at_high - low * at_low) / 2


def step_term(
    xp: Any, estimate: Estimate, x_0: Array, x_t: Array, t: Array, abar: Array
) -> tuple[Array, Estimate]:
    """L_{t-1} for each image's own t (N,), and its gradients by both parts of the estimate."""
    t, x_0 = t.reshape(-1, 1, 1, 1), x_0.astype("float64")
    mean_q, _ = q_posterior(x_0, x_t, abar[t], abar[t - 1])
    mean_p, _ = q_posterior(estimate.x_0, x_t, abar[t], abar[t - 1])
    # The posterior of t = 1 has no variance, so the decoder borrows those of t = 2.
    u, largeness = xp.maximum(t, 2), estimate.largeness
    if isinstance(largeness, float):  # not learned: the paper's decoder takes the small one
        largeness = xp.where(t == 1, 0.0, largeness)
    var_q, var_p, large = (
        p_step(Estimate(0.0, k), 0.0, abar[u], abar[u - 1])[1] for k in (0.0, largeness, 1.0)
    )

    error = mean_p - mean_q
    kl = normal_kl(xp, mean_q, var_q, mean_p, var_p)  # Eq. 8
    terms = [kl, error / var_p, (1 - (var_q + error * error) / var_p) / 2]
    if xp.__name__ != "numpy" or (t == 1).any():  # a GPU's recorded step cannot branch
        both = zip(decoder_nll(xp, x_0, mean_p, var_p**0.5), terms, strict=True)
        terms = [xp.where(t == 1, first, later) for first, later in both]
    nats, dmean, dlog_var = terms
    per_dim = 1 / (x_0[0].size * math.log(2))
    dx_0, _ = q_posterior(per_dim * dmean, 0.0, abar[t], abar[t - 1])  # the mean is linear in x_0
    return bits_per_dim(nats), Estimate(dx_0, per_dim * dlog_var * xp.log(large / var_q))
