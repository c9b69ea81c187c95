"""Matrix products, through one cuBLAS call.

CuPy's batched matmul copies transposed operands and computes float16 in float32, and none of its
cuBLAS calls may be recorded in a graph. So this calls the library itself.
"""

import ctypes
import weakref
from ctypes import c_float, c_int, c_longlong, c_size_t, c_void_p
from typing import Any

from ...arrays import Array

# From cublas_api.h and library_types.h.
DATA_TYPES = {"float32": 0, "float16": 2}
COMPUTE_32F, GEMM_DEFAULT = 68, -1
MATH_DISALLOW_REDUCED_PRECISION_REDUCTION = 16
MATRIX = (c_void_p, c_int, c_int, c_longlong)  # address, type, leading dimension, batch stride
SIGNATURES = {
    "cublasCreate_v2": (c_void_p,),
    "cublasDestroy_v2": (c_void_p,),
    "cublasSetMathMode": (c_void_p, c_int),
    "cublasSetStream_v2": (c_void_p, c_void_p),
    "cublasSetWorkspace_v2": (c_void_p, c_void_p, c_size_t),
    "cublasGemmStridedBatchedEx": (
        *(c_void_p, c_int, c_int, c_int, c_int, c_int),  # handle, two transposes, m, n, k
        *(c_void_p, *MATRIX, *MATRIX, c_void_p, *MATRIX),  # alpha, A, B, beta, C
        *(c_int, c_int, c_int),  # batch count, compute type, algorithm
    ),
}
STATUS_ALLOC_FAILED = 3
WORKSPACE_BYTES = 2**25  # what NVIDIA recommends for Hopper


class Blas:
    """Sums are always in float32, even the partial ones of a product that cuBLAS splits."""

    def __init__(self, xp: Any) -> None:
        from cuda.pathfinder import load_nvidia_dynamic_lib  # as CuPy does, to get the same one

        self.xp, self.library = xp, ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
        for name, argtypes in SIGNATURES.items():
            getattr(self.library, name).argtypes = argtypes
        self.workspace = xp.empty(WORKSPACE_BYTES, "uint8")  # else cuBLAS allocates while recording
        self.handle = c_void_p()
        self.call("cublasCreate_v2", ctypes.byref(self.handle))
        weakref.finalize(self, self.library.cublasDestroy_v2, self.handle).atexit = False
        self.call("cublasSetMathMode", self.handle, MATH_DISALLOW_REDUCED_PRECISION_REDUCTION)

    def call(self, name: str, *args: Any) -> None:
        if status := getattr(self.library, name)(*args):
            kind = MemoryError if status == STATUS_ALLOC_FAILED else RuntimeError
            raise kind(f"{name} failed with status {status}")

    def matmul(self, a: Array, b: Array, dtype: Any = None) -> Array:
        out = self.xp.empty((*a.shape[:-1], b.shape[-1]), dtype or a.dtype)
        self.matmul_into(out, a, b)
        return out

    def matmul_into(self, out: Array, a: Array, b: Array, scale: float = 1) -> None:
        """out = scale a @ b, for views of matrices or of stacks of them. Nothing is copied."""
        self.call("cublasSetStream_v2", self.handle, self.xp.cuda.get_current_stream().ptr)
        # Setting the stream has reset the workspace.
        self.call("cublasSetWorkspace_v2", self.handle, self.workspace.data.ptr, WORKSPACE_BYTES)
        # cuBLAS is column-major, so it sees every matrix transposed: ask it for b^T a^T.
        (flip_a, A), (flip_b, B), (flip_out, C) = describe(a), describe(b), describe(out)
        if flip_out:
            raise ValueError("the rows of a product must be contiguous")
        sizes = out.shape[-1], out.shape[-2], a.shape[-1]
        alpha, beta = ctypes.byref(c_float(scale)), ctypes.byref(c_float(0))
        self.call(
            "cublasGemmStridedBatchedEx",
            *(self.handle, flip_b, flip_a, *sizes, alpha, *B, *A, beta, *C),
            *(len(out) if out.ndim == 3 else 1, COMPUTE_32F, GEMM_DEFAULT),
        )


def describe(x: Array) -> tuple[int, tuple[int, int, int, int]]:
    """Whether x is a transposed view, and its four arguments. An axis of 1 may have any stride."""
    *batch, down, along = (stride // x.itemsize for stride in x.strides)
    rows, columns = x.shape[-2:]
    if along == 1 or columns == 1:
        transposed, leading = 0, down if rows > 1 else columns
    elif down == 1 or rows == 1:
        transposed, leading = 1, along
    else:
        raise ValueError(f"cuBLAS needs contiguous rows or columns, not strides {x.strides}")
    return transposed, (x.data.ptr, DATA_TYPES[x.dtype.name], leading, batch[0] if batch else 0)
