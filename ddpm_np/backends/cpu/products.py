"""Matrix products, cut into pieces that OpenBLAS multiplies in place.

With AVX-512 it has kernels for small products, which read their operands where they lie. For a
larger one it first copies both, and that can take as long as Winograd's thin products themselves.
The limits here are those of its sgemm_small_kernel_permit_skylakex.c.
"""

from functools import cache

import numpy as np

from ...arrays import Array
from ..guest import blas
from ..threads import each, here

MOST_WORK = 10**6  # multiply-adds
MOST_DOTS = 1200  # results, if the right operand is transposed
PANEL = 64  # the columns that the kernel holds in registers
SMALL = 2**17  # values; a product of less is never worth a second thread
TINY = 2**10  # values in each result of a stack; with fewer, threads queue for a lock in OpenBLAS
WORTH_A_THREAD = 2**23  # multiply-adds; waking a thread takes as long as a third of these


@cache
def avx512() -> bool:
    kernels = {library.get("architecture") for library in blas().info()}
    return bool(kernels & {"SkylakeX", "Cooperlake", "SapphireRapids"})


def matmul(a: Array, b: Array, out: Array = None, cores: int = 0) -> Array:
    """a @ b, shared with any cores that are idle. BLAS's own threads gain far less."""
    team, stack = here.team, a.shape[:-2] or b.shape[:-2]
    # Cutting a single matrix can change its rounding, so that must not depend on timing.
    cores = cores or (team.cores_each() if stack else team.cores // team.started)
    if cores == 1 or a.size + b.size < SMALL or (b.shape[-1] * a.shape[-2] < TINY and not avx512()):
        return multiply(a, b, out)
    if out is None:
        out = np.empty((*stack, a.shape[-2], b.shape[-1]), a.dtype)
    work = out.size * max(a.shape[-1], 16) + 16 * b.size  # memory counts too
    by_columns = not stack and b.shape[1] > len(a)
    length = b.shape[1] if by_columns else len(out)
    parts = min(cores, length, 1 + work // WORTH_A_THREAD)

    def multiply_part(part: int) -> None:
        cut = slice(length * part // parts, length * (part + 1) // parts)
        if by_columns:
            multiply(a, b[:, cut], out[:, cut])
        else:
            multiply(a[cut] if a.ndim == out.ndim else a, b[cut] if b.ndim > 2 else b, out[cut])

    each(multiply_part, range(parts), cores)
    return out


def multiply(a: Array, b: Array, out: Array = None) -> Array:
    (m, k), n = a.shape[-2:], b.shape[-1]
    transposed = b.strides[-1] > b.strides[-2]
    if transposed and k <= PANEL and m > 2 * k and avx512():  # too short for dot products
        b, transposed = np.ascontiguousarray(b), False
    rows, columns = piece(m, k, n, transposed)
    if (rows, columns) == (m, n):
        return np.matmul(a, b, out=out, order="C")
    if out is None:
        out = np.empty((*(a.shape[:-2] or b.shape[:-2]), m, n), a.dtype)
    np.matmul(grid(a, rows, k), grid(b, k, columns), out=grid(out, rows, columns))
    return out


def grid(matrices: Array, rows: int, columns: int) -> Array:
    """View each matrix as a matrix of pieces of this size."""
    *stack, m, n = matrices.shape
    return matrices.reshape(*stack, m // rows, rows, n // columns, columns).swapaxes(-2, -3)


@cache
def piece(m: int, k: int, n: int, transposed: bool) -> tuple[int, int]:
    """The rows and columns of the result that are best computed at once."""
    if not avx512():
        return m, n
    if transposed:  # dot products win while each column is used only a few times
        return (4, part(n, MOST_DOTS // 4)) if m % 4 == 0 and m <= 128 <= k else (m, n)
    if m * k * n <= MOST_WORK:
        return m, n
    if n <= PANEL and k <= 1024:  # a tall matrix times narrow weights
        return part(m, MOST_WORK // (k * n)), n
    if m * k < 1024:  # a transform of long rows
        return m, part(n, min(2048, MOST_WORK // (m * k)))
    return m, n


def part(length: int, most: int) -> int:
    """The largest divisor of `length` up to `most`, or all of it if that would be a sliver."""
    return next((size for size in range(most, max(3, most // 8), -1) if length % size == 0), length)


def times_panels(a: Array, panels: Array) -> Array:
    """a @ b for stacks of matrices, where `panels` is grid(b, all its rows, PANEL)."""
    stack, m, k = a.shape
    out = np.empty((stack, m, panels.shape[2] * PANEL), a.dtype)
    rows, _ = piece(m, k, PANEL, False)
    matmul(grid(a, rows, k), panels, grid(out, rows, PANEL))
    return out
