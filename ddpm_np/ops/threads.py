"""Running NumPy on several cores."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache

import numpy as np

from ..arrays import Array
from .products import avx512, blas, multiply
from .reference import Item, Result

BLOCK = 2**16  # values that stay in the cache while several passes go over them
ROW_BUFFER = 1024  # NumPy copies a broadcast row that is shorter than its buffer, 8,192 by default
SMALL = 2**17  # values; a product of less is never worth cutting
TINY = 2**10  # values in each result of a stack; with fewer, threads queue for a lock in OpenBLAS
WORTH_A_THREAD = 2**23  # multiply-adds; waking a thread takes as long as a third of these


@cache
def blocks(count: int, width: float = 1) -> list[slice]:
    """Cut `count` rows of `width` values into even pieces of about BLOCK values."""
    size = math.ceil(count / max(1, round(count * width / BLOCK)))
    return [slice(start, start + size) for start in range(0, count, size)]


class Threads:
    """One BLAS thread in each of ours, so that elementwise work runs in parallel too.

    `map` gives each thread whole items. Cores that it leaves idle, as with a batch of one image,
    help inside those items through `each` and `matmul`.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self.outer, self.inner = (ThreadPoolExecutor(max(1, count - 1)) for _ in range(2))
        self.started = 1  # threads that `map` set to work,
        self.finished: list[None] = []  # and a mark for each that has run out of items

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        self.started, self.finished = max(1, min(self.count, len(items))), []
        with blas().limit(limits=1):
            return share(self.outer, self.started, function, items, self.finished)

    def cores_each(self) -> int:
        return self.count // max(1, self.started - len(self.finished))

    def each(self, function: Callable[[Item], object], items: Sequence[Item]) -> None:
        if (threads := min(self.cores_each(), len(items))) > 1:
            share(self.inner, threads, function, items, [])
        else:
            for item in items:
                function(item)

    def matmul(self, a: Array, b: Array, out: Array = None) -> Array:
        """a @ b, in pieces if cores are idle. BLAS's own threads gain far less."""
        queueing = b.shape[-1] * a.shape[-2] < TINY and not avx512()
        if self.count == 1 or a.size + b.size < SMALL or queueing:
            return multiply(a, b, out)
        stack = a.shape[:-2] or b.shape[:-2]
        # Cutting a single matrix can change its rounding, so that must not depend on timing.
        cores = self.cores_each() if stack else self.count // self.started
        if cores == 1:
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
                left, right = a[cut] if a.ndim == out.ndim else a, b[cut] if b.ndim > 2 else b
                multiply(left, right, out[cut])

        self.each(multiply_part, range(parts))
        return out


ONE_THREAD = Threads(1)  # for work that `each` has shared out already


def share(
    pool: ThreadPoolExecutor,
    threads: int,
    function: Callable[[Item], Result],
    items: Sequence[Item],
    finished: list[None],
) -> list[Result]:
    """The caller is one of the `threads`. Each takes the next item until none is left."""
    results: dict[int, Result] = {}
    waiting = iter(enumerate(items))

    @np.errstate(over="ignore", invalid="ignore")  # callers test the results instead
    def work() -> None:
        np.setbufsize(ROW_BUFFER)  # errstate puts it back
        for index, item in waiting:
            results[index] = function(item)
        finished.append(None)

    helpers = [pool.submit(work) for _ in range(threads - 1)]
    try:
        work()
    finally:
        wait(helpers)
    for helper in helpers:
        helper.result()
    return [results[index] for index in range(len(items))]
