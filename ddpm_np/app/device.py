"""Choosing the backend: the fastest that is there and that agrees with the plain operations."""

import os
import platform
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from .. import __version__
from ..backends.agreement import disagreement
from ..backends.backend import Backend
from ..backends.cpu.fast_cpu import CpuBackend
from ..backends.gpu.card import FastGpu, PlainGpu
from ..backends.gpu.graphs import first_line
from ..backends.ranks import Ranks
from ..io.errors import UserError, require
from ..io.machine import available_cores
from ..io.progress import say
from .options import MACHINE, taking

PLAIN_SWITCH = "DDPM_NP_PLAIN_GPU"  # 1 in the environment is --reference, on a GPU only
CUDA_12, CUDA_13 = '"cupy-cuda12x[ctk]>=14"', '"cupy-cuda13x[ctk]>=14"'
INSTALL = f"pip install {CUDA_13}, or {CUDA_12} for a CUDA 12 driver, a P100 or a V100"


@taking(*MACHINE)
def select_backend(
    device: str = "auto",
    threads: int | None = None,
    precision: str | None = None,
    reference: bool = False,
    ranks: Ranks | None = None,
) -> Backend:
    """Each of several `ranks` gets its share of its machine's cores, or a GPU of its own."""
    ranks, cupy = ranks or Ranks(), None
    place = platform.node(), getattr(os, "sched_getaffinity", lambda _: None)(0)
    places = ranks.everyones(place)  # a launcher may have bound each rank to its own cores
    threads = threads or max(1, available_cores() // places.count(place))
    if device != "cpu":
        local_rank = [host for host, _ in places[: ranks.rank]].count(place[0])
        try:
            cupy = find_cupy(local_rank if ranks.size > 1 else None)
        except UserError as reason:
            if device == "gpu":
                say(f"Using NumPy on the CPU, because {reason}")
    elif precision == "fp16":
        say("--precision fp16 is for a GPU; the CPU computes in float32")

    if cupy is None:
        fast = not reference and agrees(CpuBackend, "the plain operations")
        backend = (CpuBackend if fast else Backend)(threads)
    else:
        plain, precision = reference or os.environ.get(PLAIN_SWITCH) == "1", precision or "fp16"
        if not plain and int(cupy.__version__.split(".")[0]) < 14:
            say(f"CuPy {cupy.__version__} is too old to be fast. Uninstall it, then {INSTALL}")
        fast = not plain and agrees(lambda: FastGpu(cupy, precision, say), "plain CuPy in float32")
        # A kernel's fault can leave the card unusable to this process, so look for it again.
        backend = FastGpu(cupy, precision, say) if fast else PlainGpu(find_cupy(), say)
    if ranks.size > 1:
        kinds = sorted(set(ranks.everyones(backend.name if cupy else "CPU")))
        require(len(kinds) == 1, f"the ranks have {' and '.join(kinds)}; use --device cpu")
        backend.ranks, backend.name = ranks, f"{backend.name}, on each of {ranks.size} ranks"
    return backend


def agrees(make_fast: Callable[[], Backend], instead: str) -> bool:
    """So an edit to the plain operations takes effect, and an untried BLAS or card is caught."""
    try:
        excess, where = disagreement(make_fast())
        reason = f"disagrees with nn/ in {where}" if excess >= 1 else ""
    except Exception as failure:  # whatever it is, the plain operations may still work
        reason = f"failed ({first_line(failure)})"
    if reason:
        say(f"Using {instead}, more slowly, because the fast code {reason}; `check` says more")
    return not reason


def find_cupy(local_rank: int | None = None) -> Any:
    """CuPy with a GPU that works, or a UserError that says why not and what would."""
    try:
        cupy = import_module("cupy")
    except ImportError as error:
        problem = f"CuPy cannot be imported ({first_line(error)})"
        raise UserError(f"{problem}. For an NVIDIA GPU: {INSTALL}") from error
    cure = f"If nvidia-smi lists one, uninstall this CuPy, then {INSTALL}"
    try:  # CuPy imports without a driver, so run a real kernel and a real cuBLAS product
        if local_rank is not None:  # before anything opens card 0
            cupy.cuda.Device(local_rank % cupy.cuda.runtime.getDeviceCount()).use()
        if (card := int(cupy.cuda.Device().compute_capability)) < 75:
            cure = f"CUDA 13 has dropped this card (sm_{card}), whatever nvidia-smi says: "
            cure += f"pip uninstall -y cupy-cuda13x && pip install {CUDA_12}"
        cache = Path(os.environ.get("CUPY_CACHE_DIR", "~/.cupy/kernel_cache")).expanduser()
        if not (mark := cache / f"ddpm_np-{__version__}-sm_{card}").exists():
            say("Compiling kernels for this GPU. They are kept, so only the first start is slow")
            with suppress(OSError):
                mark.mkdir(parents=True)  # beside the kernels, so that it goes when they go
        probe = cupy.ones((2, 2), "float32")
        cupy.asnumpy(probe @ probe)
    except Exception as error:  # the driver, NVRTC and cuBLAS each raise types of their own
        raise UserError(f"CuPy found no usable GPU ({first_line(error)}). {cure}") from error
    return cupy
