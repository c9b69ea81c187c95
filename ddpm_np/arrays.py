"""The arrays that every module shares. The first axis counts images, or points of any shape."""

from typing import Any, TypeAlias

# A NumPy or a CuPy array. NumPy's functions hand the latter on to CuPy, as does `like=`.
Array: TypeAlias = Any


def per_image(values: Array, x: Array) -> Array:
    """(N,) values as (N, 1, ...), so that each meets its own image of x."""
    return values.reshape(-1, *[1] * (x.ndim - 1))
