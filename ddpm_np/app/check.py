"""Testing this machine."""

import platform
from functools import partial
from typing import Any

import numpy as np
import PIL

from .. import __version__
from ..backends.agreement import disagreement
from ..backends.cpu.fast_cpu import CpuBackend, CpuOps
from ..backends.gpu.card import FastGpu, PlainGpu
from ..backends.guest import blas
from ..io.errors import UserError
from ..io.machine import available_cores
from ..nn.config import UNetConfig
from ..nn.gradient_check import gradient_errors
from ..nn.operations import Ops
from ..nn.unet import UNet
from ..rng import Random
from .device import find_cupy
from .options import MACHINE, PRECISIONS, SEED, taking

# Between them they have every layer, every size of tile, and work that is cut into pieces.
NETWORKS = {
    "8x12, with dropout": UNetConfig((8, 12), 3, (8, 12), 1, (1,), 2, 0.2),
    "12x4, with many heads": UNetConfig((12, 4), 1, (8, 8, 16), 1, (), 2, 0, 0, 1, 4, 1),
    "28x28, as `small`": UNetConfig((28, 28), 1, (24, 32, 32), 1, (), 4, 0),
    "16x16, wide": UNetConfig((16, 16), 3, (64, 128), 1),
}


def describe_machine(cupy: Any = None) -> str:
    text = f"ddpm_np {__version__}, Python {platform.python_version()}, NumPy {np.__version__}, "
    text += f"Pillow {PIL.__version__}, {platform.system()} {platform.machine()}\nBLAS:"
    for info in blas().info() or [{"internal_api": "not", "version": "identified"}]:
        text += f" {info['internal_api']} {info['version']} {info.get('architecture', '')}"
    if cupy:
        runtime = cupy.cuda.runtime
        card = runtime.getDeviceProperties(runtime.getDevice())
        text += f"\nGPU: {card['name'].decode()}, sm_{card['major']}{card['minor']}, "
        text += f"{card['totalGlobalMem'] / 2**30:.0f} GiB, CuPy {cupy.__version__}, "
        text += f"CUDA runtime {runtime.runtimeGetVersion()}, driver {runtime.driverGetVersion()}"
    return text


@taking(*MACHINE, SEED)
def check(
    device: str = "auto", threads: Any = None, precision: Any = None, seed: int = 0, **flags: bool
) -> bool:
    """Test every backward pass and every fast operation, print the errors, and say if all pass."""
    try:
        cupy = None if device == "cpu" else find_cupy()
    except UserError as reason:
        if device == "gpu":
            print(f"{describe_machine()}\nFAILED: {reason}")
            return False
        cupy = None
    tests: dict[str, Any] = {"Plain gradients": partial(gradient_error, Ops(), seed)}
    if cupy:
        tests["Plain CuPy"] = lambda config: disagreement(PlainGpu(cupy), config)
    if not flags.get("reference"):
        tests["Fast gradients"] = partial(gradient_error, CpuOps(), seed)
        tests["Fast CPU"] = partial(disagreement, CpuBackend(threads or available_cores()))
        for kind in PRECISIONS:
            if cupy and precision in (kind, None):
                tests[f"Fast GPU, {kind}"] = lambda c, k=kind: disagreement(FastGpu(cupy, k), c)
    print(f"{describe_machine(cupy)}\n\nEach network's worst error, as a share of its tolerance")
    failed = 0
    for title, test in tests.items():
        for name in list(NETWORKS)[: 2 if "gradients" in title else None]:
            try:
                error, where = test(NETWORKS[name])
            except Exception as failure:  # in full, since it may be a compiler's log
                error, where = np.inf, f"{type(failure).__name__}: {failure}"
            failed += not error < 1
            print(f"{title:17}{name:23}{error:6.3f}  {'ok' if error < 1 else 'FAILED'}  ({where})")
    print(f"\n{failed} checks FAILED" if failed else "\nAll checks passed")
    return not failed


def gradient_error(ops: Ops, seed: int, config: UNetConfig) -> tuple[float, str]:
    unet, random = UNet(config), Random.for_images(seed, range(2))
    x, t = random.normal(*config.image_size, config.channels).astype(float), np.array([1, 700])
    errors = gradient_errors(unet, unet.layout, x, t, ops=ops, random=random)
    return max((np.nan_to_num(error, nan=np.inf) / 1e-6, name) for name, error in errors.items())
