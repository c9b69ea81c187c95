"""Testing this machine."""

import platform
from typing import Any

import numpy as np
import PIL

from ..checks.cases import cpu_cases
from ..checks.gpu import describe_gpu, tier_checks
from ..checks.measure import FLOAT32_TOLERANCE, GRADIENT_TOLERANCE, disagreement, gradient_error
from ..io.errors import UserError, require_int
from ..io.settings import MAX_SEED
from ..ops.device import PRECISIONS, find_cupy, select_ops, validate_device
from ..ops.products import blas
from ..ops.reference import Ops
from ..version import __version__


def describe_machine() -> str:
    libraries = [
        f"{info['internal_api']} {info['version']} ({info.get('architecture', 'kernel unknown')})"
        for info in blas().info()
    ]
    return (
        f"ddpm_np {__version__}, Python {platform.python_version()}, NumPy {np.__version__}, "
        f"Pillow {PIL.__version__}, {platform.system()} {platform.machine()}\n"
        f"BLAS: {', '.join(libraries) or 'not identified'}"
    )


def check(
    device: str = "auto", threads: int | None = None, precision: str | None = None, seed: int = 0
) -> bool:
    """Test every backward pass and every fast operation, print the errors, and say if all pass."""
    require_int("--seed", seed, 0, MAX_SEED)
    validate_device(device, threads, precision)
    print(describe_machine())
    cupy = None
    if device != "cpu":
        try:
            cupy = find_cupy()
        except UserError as reason:
            if device == "gpu":
                print(f"FAILED: {reason}")
                return False
    failed = check_cpu(select_ops("cpu", threads), seed)  # the GPU is held to what this proves
    if cupy:
        failed += check_gpu(cupy, precision, seed)
    print(f"\n{failed} checks FAILED" if failed else "\nAll checks passed")
    return not failed


def check_cpu(ops: Ops, seed: int) -> int:
    print(f"Device: {ops.name}\n\nRelative errors. Gradients are float64, against differences.")
    print(f"{'':40}{'reference':>12}{'device':>12}{'device':>12}")
    print(f"{'':40}{'gradient':>12}{'gradient':>12}{'in float32':>12}")
    limits = GRADIENT_TOLERANCE, GRADIENT_TOLERANCE, FLOAT32_TOLERANCE
    print(f"{'limit':40}" + "".join(f"{limit:12.0e}" for limit in limits))
    failed = 0
    for case in cpu_cases():
        errors = [gradient_error(backend, case, seed) for backend in (Ops(), ops)]
        errors.append(disagreement(ops, case, seed))
        passed = all(error < limit for error, limit in zip(errors, limits, strict=True))
        failed += not passed
        figures = "".join(f"{error:12.0e}" for error in errors)
        print(f"{case.name:40}{figures}  {'ok' if passed else 'FAILED'}", flush=True)
    return failed


def check_gpu(cupy: Any, precision: str | None, seed: int) -> int:
    print(f"\nDevice: {describe_gpu(cupy)}")
    print("\nRelative errors of outputs and gradients, against the reference on the CPU.")
    failed = 0
    for tier in (None, *([precision] if precision else PRECISIONS)):
        print(f"\n{f'Fast tier, {tier}' if tier else 'Plain tier':40}{'error':>12}{'limit':>12}")
        try:
            for name, limit, measure in tier_checks(cupy, tier, seed):
                print(f"{name:40}", end="", flush=True)
                error = measure()
                failed += not error < limit
                print(f"{error:12.0e}{limit:12.0e}  {'ok' if error < limit else 'FAILED'}")
        except Exception as failure:  # in full, since it may be a compiler's log
            print(f"FAILED: {type(failure).__name__}: {failure}")
            failed += 1
    return failed
