"""Denoising diffusion (Ho et al. 2020) from scratch, on NumPy or CuPy.

The files beside this one and nn/ are the method. The names below load on first use, so that
importing the method brings in nothing else.
"""

from importlib import import_module
from typing import Any

__version__ = "0.3.0"
HOMES = {
    "app.check": ["check"],
    "app.device": ["select_backend"],
    "app.evaluate": ["evaluate"],
    "app.generate": ["sample"],
    "app.load": ["export", "load"],
    "app.model": ["Model"],
    "app.run": ["train"],
    "io.datasets": ["Dataset", "load_data"],
    "io.errors": ["UserError"],
}
__all__ = [name for names in HOMES.values() for name in names]


def __getattr__(name: str) -> Any:
    for home, names in HOMES.items():
        if name in names:
            return getattr(import_module(f".{home}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *__all__]
