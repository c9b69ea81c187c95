"""What NVIDIA's compiler and headers can tell about cards that are not here."""

import ctypes
import re
from pathlib import Path

import pytest

from ddpm_np.backends.agreement import trial
from ddpm_np.backends.gpu import cublas, launch
from ddpm_np.backends.gpu.card import FastGpu
from tests.gpu.helpers import on_gpu

pytestmark = on_gpu


def headers(library):
    from cuda.pathfinder import find_nvidia_header_directory

    return Path(find_nvidia_header_directory(library))


@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_90"])
def test_every_kernel_compiles_with_nvrtc(cupy, architecture):
    from cupy_backends.cuda.libs import nvrtc

    sources, compiled = set(), set()
    for precision in ("fp16", "fp32"):
        trial(backend := FastGpu(cupy, precision))
        sources |= {module.code for module in backend.ops.kernels.modules.values()}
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
    text = "".join(file.read_text() for file in launch.FOLDER.glob("*.cu"))
    assert compiled == set(re.findall(r"^KERNEL (\w+)", text, re.MULTILINE))


def test_the_cublas_declarations_match_its_header_and_library(cupy):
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
    library = cublas.Blas(cupy).library
    for name, argtypes in cublas.SIGNATURES.items():
        parameters = re.search(rf"CUBLASWINAPI {name}\((.*?)\)", text, re.DOTALL)[1].split(",")
        declared = [next(kinds[k] for k in kinds if re.search(k, each)) for each in parameters]
        assert hasattr(library, name) and list(argtypes) == declared
    constants = {f"CUDA_R_{name[-2:]}F": code for name, code in cublas.DATA_TYPES.items()}
    for name in vars(cublas):
        if name.startswith(("COMPUTE_", "GEMM_", "MATH_", "STATUS_")):
            constants[f"CUBLAS_{name}"] = getattr(cublas, name)
    for name, value in constants.items():
        assert int(re.search(rf"\b{name}\s*=\s*(-?\d+)", text)[1]) == value
