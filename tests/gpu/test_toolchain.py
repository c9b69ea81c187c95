"""What NVIDIA's compiler, the real CuPy and the real cuBLAS can tell without a GPU."""

import ctypes
import inspect
import os
import re
import subprocess
import sys
from functools import reduce
from pathlib import Path

import pytest

from ddpm_np.checks.cases import all_cases
from ddpm_np.checks.measure import disagreement
from ddpm_np.checks.steps import run_steps
from ddpm_np.ops.device import PRECISIONS
from ddpm_np.ops.gpu import blas, launch
from ddpm_np.ops.gpu.fast import FastOps
from tests.gpu.helpers import extensions, other_jobs, train
from tests.gpu.stand_in.kernels import kernel_names

pytestmark = pytest.mark.kernel


@pytest.fixture
def wheel():
    """The real CuPy, which imports without a driver. Ask for it before `stand_in`."""
    import cupy

    return cupy


def headers(library):
    from cuda.pathfinder import find_nvidia_header_directory

    return Path(find_nvidia_header_directory(library))


@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_90"])
def test_every_kernel_compiles_with_nvrtc(wheel, stand_in, monkeypatch, architecture):
    from cupy_backends.cuda.libs import nvrtc

    sources, compile_here = set(), stand_in.RawModule
    monkeypatch.setattr(stand_in, "RawModule", lambda code: sources.add(code) or compile_here(code))
    for precision in PRECISIONS:
        run_steps(FastOps(stand_in, precision))
        for case in all_cases():
            disagreement(FastOps(stand_in, precision), case)

    compiled = set()
    for code in sources:
        program = nvrtc.createProgram(code, "kernel.cu", [], [])
        options = [f"-arch={architecture}", "--std=c++17", "-ftz=true", f"-I{headers('cudart')}"]
        try:
            nvrtc.compileProgram(program, options)
        finally:
            assert not nvrtc.getProgramLog(program).strip("\0 \n")
        ptx = nvrtc.getPTX(program).decode()
        assert nvrtc.getCUBIN(program)
        assert ".local" not in ptx, "a tile or a matrix is in memory, not in registers"
        assert ".f64" not in ptx, "double precision is slow on most cards"
        compiled.update(re.findall(r"\.entry (\w+)", ptx))
        nvrtc.destroyProgram(program)
    files = launch.FOLDER.glob("*.cu")
    assert compiled == {name for file in files for name in kernel_names(file.read_text())}


def takes(function, keyword):
    try:
        return keyword in inspect.signature(function).parameters
    except ValueError:  # a ufunc, or compiled code whose docstring begins with its signature
        return keyword in ("out", "dtype") or keyword in function.__doc__.splitlines()[0]


def test_cupy_has_every_name_and_keyword_that_was_used(wheel, stand_in, tmp_path):
    assert isinstance(train(tmp_path / "run", "gpu").ops, FastOps)  # after trying both tiers
    other_jobs(tmp_path / "jobs", "gpu")
    extensions(tmp_path / "extensions", "gpu")
    assert {"where", "ndarray.astype"} <= stand_in.device.names.keys()
    for name, keywords in stand_in.device.names.items():
        function = reduce(getattr, name.split("."), wheel)
        assert all(takes(function, keyword) for keyword in keywords), (name, keywords)
    for ours, theirs in ((stand_in.cuda, wheel.cuda), (stand_in.cuda.runtime, wheel.cuda.runtime)):
        assert [name for name in vars(ours) if not hasattr(theirs, name)] == []


def test_the_cublas_declarations_match_its_header_and_library():
    text = "".join(
        path.read_text()
        for path in (headers("cublas") / "cublas_api.h", headers("cudart") / "library_types.h")
    )
    kinds = {
        r"\*|Handle_t|Stream_t": ctypes.c_void_p,
        "long long": ctypes.c_longlong,
        "size_t": ctypes.c_size_t,
        "": ctypes.c_int,
    }
    library = blas.load_library()
    for name, argtypes in blas.SIGNATURES.items():
        parameters = re.search(rf"CUBLASWINAPI {name}\((.*?)\)", text, re.DOTALL)[1].split(",")
        declared = [next(kinds[k] for k in kinds if re.search(k, each)) for each in parameters]
        assert hasattr(library, name) and list(argtypes) == declared
    constants = {f"CUDA_R_{name[-2:]}F": code for name, code in blas.DATA_TYPES.items()}
    for name in vars(blas):
        if name.startswith(("COMPUTE_", "GEMM_", "MATH_", "STATUS_")):
            constants[f"CUBLAS_{name}"] = getattr(blas, name)
    for name, value in constants.items():
        assert int(re.search(rf"\b{name}\s*=\s*(-?\d+)", text)[1]) == value


def test_address_sanitizer_finds_no_overrun_but_a_planted_one(tmp_path):
    command = ["g++", "-print-file-name=libasan.so"]
    library = subprocess.check_output(command, text=True).strip()
    settings = os.environ | {"LD_PRELOAD": library, "ASAN_OPTIONS": "detect_leaks=0"}

    def run(right, wrong):
        command = [sys.executable, "-m", "tests.gpu.sanitised", tmp_path, right, wrong]
        root = Path(__file__).parents[2]
        return subprocess.run(command, env=settings, cwd=root, capture_output=True, text=True)

    clean = run("", "")
    assert clean.returncode == 0, clean.stderr
    assert "heap-buffer-overflow" in run("row < strip.rows", "row <= strip.rows").stderr
