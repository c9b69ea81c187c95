"""Choosing the backend: the fastest that is there and that computes the right thing."""

import os
import sys
from typing import Any

from ..checks.steps import STEP_TOLERANCES, largest_difference, run_steps
from ..io.errors import UserError, require_choice, require_int
from ..io.machine import available_cores
from .cpu import CpuOps
from .gpu.fast import FastOps
from .gpu.plain import PlainOps, first_line
from .reference import Ops

DEVICES = ("auto", "gpu", "cpu")
PRECISIONS = ("fp32", "fp16")
PLAIN_SWITCH = "DDPM_NP_PLAIN_GPU"  # set to 1 in the environment, it keeps the fast tier out


def select_ops(
    device: str = "auto", threads: int | None = None, precision: str | None = None
) -> Ops:
    threads = validate_device(device, threads, precision)
    if device != "cpu":
        try:
            return gpu_ops(precision or "fp16")
        except UserError as reason:
            if device == "gpu":
                print(f"Using NumPy on the CPU, because {reason}", file=sys.stderr)
    elif precision == "fp16":
        print("--precision fp16 is for a GPU; the CPU computes in float32", file=sys.stderr)
    return CpuOps(threads)


def validate_device(device: str, threads: int | None, precision: str | None) -> int:
    """Returns the number of threads."""
    require_choice("--device", device, DEVICES)
    if precision is not None:
        require_choice("--precision", precision, PRECISIONS)
    threads = available_cores() if threads is None else threads
    require_int("--threads", threads, 1, 1024)
    return threads


def gpu_ops(precision: str = "fp16") -> Ops:
    """The fast tier if it agrees with the plain one on this card, or else the plain one."""
    cupy = find_cupy()
    if os.environ.get(PLAIN_SWITCH) == "1":
        return PlainOps(cupy)
    try:
        trial = FastOps(cupy, precision)
        error, where = largest_difference(run_steps(trial), run_steps(PlainOps(cupy)))
        if error < STEP_TOLERANCES[precision]:
            return FastOps(cupy, precision, trial.graphs)  # a new one, with no loss scale yet
        reason = f"disagrees with it by {error:.0e} in {where}"
    except Exception as failure:  # whatever it is, the plain tier may still work
        reason = f"failed ({first_line(failure)})"
    print(
        f"Using plain CuPy in float32, which is slower, because the fast GPU code {reason}. "
        f"`python -m ddpm_np check --device gpu` says more; {PLAIN_SWITCH}=1 skips the attempt.",
        file=sys.stderr,
    )
    return PlainOps(find_cupy())  # a kernel's fault can leave the card unusable to this process


def find_cupy() -> Any:
    """CuPy with a GPU that works, or a UserError that says why not."""
    try:
        import cupy
    except ImportError as error:
        raise UserError(
            f"CuPy cannot be imported ({first_line(error)}). For an NVIDIA GPU: "
            'pip install "cupy-cuda13x[ctk]", or "cupy-cuda12x[ctk]" with a CUDA 12 driver.'
        ) from error
    try:  # CuPy imports without a driver, so run a real kernel and a real cuBLAS product
        probe = cupy.ones((2, 2), "float32")
        float((probe @ probe).sum())
    except Exception as error:  # the driver, NVRTC and cuBLAS each raise types of their own
        raise UserError(
            f"CuPy found no usable GPU ({first_line(error)}). Check that nvidia-smi lists one, "
            "and that the CuPy package matches the CUDA version shown there."
        ) from error
    return cupy
