"""Winograd convolution on the GPU: a kernel for each transform, and cuBLAS in between.

One algorithm, F(4x4, 3x3), serves every geometry. Only its matrices differ.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ...arrays import Array
from ..reference import Geometry
from ..winograd import Transform, make_transform
from .blas import Blas
from .launch import C_TYPES, Kernels

Constants = dict[str, Any]
IMAGE_CHANNELS = 3  # feature maps have more


class Transforms(NamedTuple):
    """A tiling, as the constants that the kernels are compiled with."""

    step: int
    filters: Constants
    input: Constants
    output: Constants
    output_backward: Constants
    input_backward: Constants


def transform_for(geometry: Geometry) -> Transform:
    whole = make_transform(4, geometry.upsample, np.float64)
    if geometry.stride == 1:
        return whole
    AT = whole.AT[1 - geometry.pad :: 2]  # every other output, which leaves one product unused
    used = AT.any(axis=0)
    return Transform(AT[:, used], whole.BT[used], whole.G[used], 2, int(used.sum()), whole.step)


def table(matrix: Array) -> tuple[tuple[float, ...], ...]:
    """Rounded, so that the zeros of an inverse are exact and the compiler drops their terms."""
    return tuple(map(tuple, matrix.round(12).tolist()))


def to_tiles_constants(matrix: Array, step: int) -> Constants:
    return {"MATRIX": table(matrix), "SIDE": len(matrix), "WINDOW": matrix.shape[1], "STEP": step}


def from_tiles_constants(matrix: Array, step: int) -> Constants:
    """For the transpose of to_tiles(matrix): what each of three tiles adds to the middle piece."""
    side, window = matrix.shape
    reach = np.pad(matrix.round(12), ((0, 0), (step - (window - step) // 2,) * 2))  # (side, 3 step)
    weights = np.vstack(np.hsplit(reach, 3)[::-1])  # the tile before reaches it with its far end
    terms = np.flatnonzero(weights.any(axis=1))
    return {
        "MATRIX": table(weights[terms].T),
        "ENTRY": tuple((terms % side).tolist()),
        "NEIGHBOUR": tuple((terms // side - 1).tolist()),
        "TERMS": len(terms),
        "SIDE": side,
        "STEP": step,
    }


@cache
def transforms_for(geometry: Geometry) -> Transforms:
    AT, BT, G, m, _, step = transform_for(geometry)
    GG = np.kron(G, G)
    return Transforms(
        step,
        filters={"GG": table(GG), "PRODUCTS": len(GG)},
        input=to_tiles_constants(BT, step),
        output=from_tiles_constants(AT.T, m),
        output_backward=to_tiles_constants(AT.T, m),
        input_backward=from_tiles_constants(BT, step),
    )


def padded(channels: int) -> int:
    """Tensor cores want rows of 16 bytes, so tiles and filters get extra channels of zeros."""
    return 8 * math.ceil(channels / 8)


class Convolution:
    def __init__(self, kernels: Kernels, blas: Blas, dtype: Any) -> None:
        self.xp, self.kernels, self.blas, self.dtype = kernels.xp, kernels, blas, dtype

    def transform_filters(self, weight: Array, geometry: Geometry) -> Array:
        constants, (C, K) = transforms_for(geometry).filters, weight.shape[2:]
        # Near t = 0 the noise is a hundredth of the image, and float16 would round 1% of it away.
        dtype = np.float32 if C <= IMAGE_CHANNELS else self.dtype
        U = self.xp.empty((constants["PRODUCTS"], padded(C), padded(K)), dtype)
        kernel = self.kernels.get("filters", "transform_filters", dtype, **constants)
        kernel(padded(C) * padded(K), weight, U, C, K, padded(K))
        return U

    def forward(
        self, x: Array, U: Array, bias: Array, residual: Array | None, geometry: Geometry
    ) -> tuple[Array, Any]:
        transforms, (H, W, N, _) = transforms_for(geometry), x.shape
        grid = math.ceil(H / transforms.step), math.ceil(W / transforms.step)
        sides = (2 * H, 2 * W) if geometry.upsample else (H, W)
        shape = (*((side + geometry.pad - 2) // geometry.stride + 1 for side in sides), N)
        V = self.to_tiles(x.astype(U.dtype, order="C", copy=False), transforms.input, grid, U.dtype)
        M = self.blas.matmul(V, U)
        y = self.from_tiles(M, transforms.output, grid, (*shape, bias.shape[-1]), bias, residual)
        return y, (V, grid, x.shape)

    def backward(self, dy: Array, saved: Any, U: Array, geometry: Geometry) -> tuple[Array, Array]:
        """dx and dweight: the forward pass's linear maps, transposed and in reverse."""
        transforms, (V, grid, shape) = transforms_for(geometry), saved
        dM = self.to_tiles(dy, transforms.output_backward, grid, U.dtype)
        dweight = self.xp.empty((3, 3, shape[-1], dy.shape[-1]), np.float32)
        self.filter_gradient(dweight, V, dM, transforms.filters)
        self.blas.matmul_into(V, dM, U.swapaxes(1, 2))  # V is spent, so dV takes its place
        return self.from_tiles(V, transforms.input_backward, grid, shape), dweight

    def filter_gradient(self, dweight: Array, V: Array, dM: Array, constants: Constants) -> None:
        # A few small products over very many tiles would leave most of the card idle: split them.
        (products, tiles, padded_C), padded_K, parts = V.shape, dM.shape[-1], 1
        while parts < 16 and parts * padded_C * padded_K < 2**16 and tiles % (parts * 256) == 0:
            parts *= 2
        V, dM = (array.reshape(products * parts, tiles // parts, -1) for array in (V, dM))
        dU = self.blas.matmul(V.swapaxes(1, 2), dM, np.float32)
        kernel = self.kernels.get("filters", "transform_filters_backward", V.dtype, **constants)
        C, K = dweight.shape[2:]
        kernel(C * K, dU, dweight, parts, K, padded_C, padded_K)

    def to_tiles(self, x: Array, constants: Constants, grid: tuple[int, int], dtype: Any) -> Array:
        (H, W, N, C), lanes = x.shape, math.gcd(2, x.shape[-1])
        tiles = self.xp.empty((constants["SIDE"] ** 2, math.prod(grid) * N, padded(C)), dtype)
        constants = constants | {"TILE": C_TYPES[dtype.name]}
        kernel = self.kernels.get("to_tiles", "to_tiles", x.dtype, lanes, **constants)
        kernel(math.prod(tiles.shape[1:]) // lanes, x, tiles, H, W, N, C, padded(C), grid[1])
        return tiles

    def from_tiles(
        self,
        tiles: Array,
        constants: Constants,
        grid: tuple[int, int],
        shape: tuple[int, ...],
        bias: Array = None,
        residual: Array = None,
    ) -> Array:
        C, lanes = shape[-1], math.gcd(2, shape[-1])
        y = self.xp.empty(shape, self.dtype)
        constants = constants | {"TILE": C_TYPES[tiles.dtype.name]}
        bias_stride = C if bias is not None and bias.ndim == 2 else 0
        kernel = self.kernels.get("from_tiles", "from_tiles", y.dtype, lanes, **constants)
        threads = tiles.shape[1] * C // lanes
        kernel(threads, tiles, y, bias, bias_stride, residual, *shape, padded(C), *grid)
        return y
