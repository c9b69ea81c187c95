"""The training objective and its gradient."""

from .arrays import Array


def l_simple(eps_theta: Array, eps: Array) -> tuple[Array, Array]:
    """Each image's mean squared error, and the gradient of it by eps_theta. [DDPM Eq. 14]"""
    error = eps_theta - eps  # (N, ...)
    return (error * error).reshape(len(error), -1).mean(axis=1), error * (2 / error[0].size)
