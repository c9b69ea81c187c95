"""Compiling and launching the kernels in kernels/."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ...arrays import Array

FOLDER = Path(__file__).with_name("kernels")
C_TYPES = {np.dtype(np.float16): "__half", np.dtype(np.float32): "float"}
BLOCK = 128  # threads
WARP = 32
BUSY = 2**17  # about as many threads as keep a large card's memory busy


def cut_strips(rows: int, columns: int, *widths: int) -> tuple[int, int, int]:
    """(lanes, strips, threads): a thread takes `lanes` columns of every `strips`-th row.

    There are enough threads to be busy, with several rows each. Lanes divide all of `widths` too.
    """
    lanes = math.gcd(4, columns, *widths)
    across = columns // lanes
    strips = min(math.ceil(BUSY / across), math.ceil(rows / 8), 1024)
    return lanes, strips, strips * across


def source(file: str, constants: dict[str, Any]) -> str:
    defines = [f"#define {name} {C_TYPES.get(value, value)}" for name, value in constants.items()]
    return "\n".join(defines + [(FOLDER / f"{name}.cu").read_text() for name in ("common", file)])


class Kernels:
    """Compiles a file on its first use with each set of constants. CuPy caches that on disk."""

    def __init__(self, xp: Any) -> None:
        self.xp = xp
        self.modules: dict[Any, Any] = {}

    def get(
        self, file: str, name: str, dtype: Any = np.float32, lanes: int = 1, **constants: Any
    ) -> Callable[..., None]:
        """The kernel `name`, to be called with its number of threads and its other arguments."""
        constants |= {"STORED": np.dtype(dtype), "LANES": lanes}
        key = file, *constants.items()
        if key not in self.modules:
            self.modules[key] = self.xp.RawModule(code=source(file, constants))
        kernel = self.modules[key].get_function(name)

        def launch(threads: int, *args: Array) -> None:
            if threads > 2**31 - BLOCK:
                raise MemoryError(f"{name} would need {threads:,} threads")
            kernel((math.ceil(threads / BLOCK),), (BLOCK,), tuple(map(c_value, (threads, *args))))

        return launch


def c_value(value: Any) -> Any:
    """CuPy would pass Python's numbers as 64 bits, and would ignore an array's strides."""
    if isinstance(value, int | np.integer):
        return np.int32(int(value))
    if isinstance(value, float | np.floating):
        return np.float32(value)
    if value is not None and not value.flags.c_contiguous:
        raise ValueError(f"a kernel needs contiguous arrays, not strides {value.strides}")
    return value
