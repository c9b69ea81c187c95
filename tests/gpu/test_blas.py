import itertools

import numpy as np
import pytest

from ddpm_np.backends.gpu.cublas import Blas
from tests.gpu.helpers import on_gpu

pytestmark = on_gpu


def view_of(cupy, values, layout):
    """The same values, laid out in another way."""
    if layout == "transposed":
        return cupy.asarray(values.swapaxes(1, 2).copy()).swapaxes(1, 2)
    if layout == "interleaved":  # as the heads of attention are
        return cupy.asarray(values.swapaxes(0, 1).copy()).swapaxes(0, 1)
    return cupy.asarray(values)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_products_of_views_with_axes_of_any_length(cupy, dtype):
    blas, rng = Blas(cupy), np.random.default_rng(0)
    layouts = ("plain", "transposed", "interleaved")
    for count, m, k, n in itertools.product((1, 2), (1, 3), (1, 5), (1, 8)):
        a, b = (rng.normal(size=(count, *shape)).astype(dtype) for shape in ((m, k), (k, n)))
        for first, second, third in itertools.product(layouts, layouts, layouts[::2]):
            out = view_of(cupy, np.full((count, m, n), np.nan, np.float32), third)
            blas.matmul_into(out, view_of(cupy, a, first), view_of(cupy, b, second), 0.5)
            np.testing.assert_allclose(out.get(), 0.5 * a.astype(float) @ b, atol=1e-5)


def test_views_that_cublas_cannot_take_are_refused(cupy):
    blas, x = Blas(cupy), cupy.ones((4, 4), "float32")
    with pytest.raises(ValueError, match="contiguous rows or columns"):
        blas.matmul(x[::2, ::2], x[:2])
    with pytest.raises(ValueError, match="rows of a product"):
        blas.matmul_into(cupy.empty_like(x).T, x, x)


def test_a_status_becomes_an_exception(cupy):
    a, b = cupy.ones((2, 2), "float32"), cupy.ones((2, 2), "float16")
    with pytest.raises(RuntimeError, match="cublasGemmStridedBatchedEx failed with status"):
        Blas(cupy).matmul(a, b)
