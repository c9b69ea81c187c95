"""Denoising diffusion (Ho et al. 2020) from scratch, on NumPy or CuPy."""

from .io.datasets import Dataset, load_data
from .io.errors import UserError
from .jobs.check import check
from .jobs.evaluate import evaluate
from .jobs.load import export, load
from .jobs.sample import sample
from .jobs.train import train
from .model import Model
from .version import __version__

__all__ = [
    "Dataset",
    "Model",
    "UserError",
    "__version__",
    "check",
    "evaluate",
    "export",
    "load",
    "load_data",
    "sample",
    "train",
]
