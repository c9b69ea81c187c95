"""Winograd convolution on the GPU: a kernel for each transform, and cuBLAS in between.

One algorithm, F(4x4, 3x3), serves every geometry. Only its matrices differ. One kernel and its
transpose serve all three transforms, since filters (3, 3, C, K) are a map of just one tile.
"""

import math
from functools import cache
from typing import Any

import numpy as np

from ...arrays import Array
from ...nn.operations import Geometry, Gradients, Ops
from ..winograd import make_transform
from .cublas import Blas
from .launch import Kernels

Transform = dict[str, Any]  # the constants that tiles.cu is compiled with
IMAGE_CHANNELS = 3  # feature maps have more


def transform(matrix: Array, step: int, lanes: int = 2) -> Transform:
    matrix = matrix.round(12)  # so that an inverse's zeros are exact, and the compiler drops them
    side, window = matrix.shape
    # For the transpose: what each of three tiles in a row adds to the middle piece of the map.
    reach = np.pad(matrix, ((0, 0), (step - (window - step) // 2,) * 2))  # (side, 3 step)
    weights = np.vstack(np.hsplit(reach, 3)[::-1])  # the tile before reaches it with its far end
    terms = np.flatnonzero(weights.any(axis=1))
    tables = {"MATRIX": matrix, "GATHER": weights[terms].T}
    tables |= {"ENTRY": terms % side, "NEIGHBOUR": terms // side - 1}
    sizes = {"SIDE": side, "WINDOW": window, "STEP": step, "TERMS": len(terms), "LANES": lanes}
    braces = str.maketrans("[]", "{}")
    return sizes | {name: str(table.tolist()).translate(braces) for name, table in tables.items()}


@cache
def transforms_for(geometry: Geometry) -> tuple[Transform, Transform, Transform]:
    """Of the input, the filters and the output. Parameters are not aligned for several lanes."""
    AT, BT, G, _, step = make_transform(4, geometry.upsample, np.float64)
    if geometry.stride == 2:
        AT = AT[1 - geometry.pad :: 2]  # every other output, which leaves one product unused
    used = AT.any(axis=0)
    return transform(BT[used], step), transform(G[used], 3, lanes=1), transform(AT.T[used], len(AT))


class ConvolutionOps(Ops):
    filters: dict[int, Any] | None = None  # in sampling, those that have been transformed
    in_use: tuple[Any, ...] = ()  # what a graph of this pass would point into

    def __init__(self, xp: Any, precision: str) -> None:
        self.xp, self.dtype = xp, np.dtype(np.float16 if precision == "fp16" else np.float32)
        self.kernels, self.blas = Kernels(xp), Blas(xp)

    def conv(self, x: Array, weight: Array, bias: Array, geometry: Geometry) -> tuple[Array, Any]:
        (BT, G, A), (H, W, N, C) = transforms_for(geometry), x.shape
        # Near t = 0 the noise is a hundredth of the image, and float16 would round 1% of it away.
        dtype = np.dtype(np.float32) if C <= IMAGE_CHANNELS else self.dtype
        filters = {} if self.filters is None else self.filters
        if id(weight) not in filters:  # it is kept too, so that its id stays its own
            filters[id(weight)] = self.to_tiles(weight, G, dtype), weight
        U, V = filters[id(weight)][0], self.to_tiles(x.astype(dtype, "C", copy=False), BT, dtype)
        sides = (2 * H, 2 * W) if geometry.upsample else (H, W)
        sides_out = ((side + geometry.pad - 2) // geometry.stride + 1 for side in sides)
        shape, M = (*sides_out, N, weight.shape[3]), self.blas.matmul(V[..., :C], U)
        return self.from_tiles(M, A, shape, self.dtype, bias), (V, U, x.shape)

    def conv_backward(self, dy: Array, saved: Any, weight: Array, geometry: Geometry) -> Gradients:
        """The forward pass's linear maps, transposed and in reverse."""
        (BT, G, A), (V, U, shape), (C, K) = transforms_for(geometry), saved, weight.shape[2:]
        dy = dy.astype(self.dtype, "C", copy=False)
        dM, (products, tiles, _), parts = self.to_tiles(dy, A, V.dtype), V.shape, 1
        # A few small products over very many tiles would leave most of the card idle: split them.
        while parts < 16 and parts * C * K < 2**16 and tiles % (parts * 256) == 0:
            parts *= 2
        V_parts, dM_parts = (x.reshape(products * parts, tiles // parts, -1) for x in (V, dM))
        dU = self.blas.matmul(V_parts[..., :C].swapaxes(1, 2), dM_parts, np.float32)
        dweight = self.from_tiles(dU, G, (3, 3, parts * C, K), dU.dtype)
        if parts > 1:
            dweight = dweight.reshape(3, 3, parts, C, K).sum(axis=2)
        self.blas.matmul_into(V[..., :C], dM, U.swapaxes(1, 2))  # V is spent, so dV takes its place
        return self.from_tiles(V, BT, shape, V.dtype), dweight, self.pixel_sums(dy)

    def to_tiles(self, x: Array, how: Transform, dtype: Any) -> Array:
        (H, W, N, C), lanes = x.shape, math.gcd(how["LANES"], x.shape[3])
        down, across = math.ceil(H / how["STEP"]), math.ceil(W / how["STEP"])
        padded = 8 * math.ceil(C / 8)  # with zeros, since tensor cores want rows of 16 bytes
        tiles = self.xp.empty((how["SIDE"] ** 2, down * across * N, padded), dtype)
        kernel = self.kernels.get("tiles", "to_tiles", x.dtype, lanes, TILE=dtype, **how)
        kernel(tiles.shape[1] * padded // lanes, x, tiles, *x.shape, padded, across)
        return tiles

    def from_tiles(
        self, tiles: Array, how: Transform, shape: Any, dtype: Any, bias: Array = None
    ) -> Array:
        (H, W, N, C), lanes = shape, math.gcd(how["LANES"], shape[3])
        down, across = math.ceil(H / how["STEP"]), math.ceil(W / how["STEP"])
        y, bias_stride = self.xp.empty(shape, dtype), C if np.ndim(bias) == 2 else 0
        kernel = self.kernels.get("tiles", "from_tiles", dtype, lanes, TILE=tiles.dtype, **how)
        threads = down * across * N * C // lanes
        kernel(threads, tiles, y, bias, bias_stride, *shape, tiles.shape[2], down, across)
        return y
