"""What each fast path of the CPU gains: a step's time without it, over its time with it.

    python benchmarks/fast_paths.py [a part of a path's name ...]

One that gains under 5% in every case does not pay for its lines.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from statistics import median
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).parent.parent))

from benchmarks.workloads import COLOUR, GREY, Case, count_for, our_steps, seconds
from ddpm_np.backends import guest, threads
from ddpm_np.backends.backend import Backend
from ddpm_np.backends.cpu import convolution, fast_cpu, group_norm, products
from ddpm_np.io.machine import available_cores
from ddpm_np.nn.operations import Ops

# Changes made here would not reach worker processes, so most cases take one thread.
SMALL = Case("small", GREY, "training", 10, threads=1)
SMALL_SAMPLING = Case("small", GREY, "sampling", 8, threads=1)
LARGE_MAP = Case("small", (256, 256, 3), "sampling", 1, threads=1)
PAPER = Case("cifar10", COLOUR, "sampling", 4, threads=1)


def plain(*names: str) -> list[tuple]:
    return [(fast_cpu.CpuOps, name, getattr(Ops, name)) for name in names]


NORMS = "norm_silu_dropout", "norm_silu_dropout_backward"
PATHS = {  # what switches it off, and the cases that it is there for
    "Winograd convolution": (plain("conv"), [SMALL, PAPER]),
    "GroupNorm and SiLU in few passes": (plain(*NORMS), [SMALL, PAPER]),
    "Several pixels in a row of GroupNorm": (
        [(group_norm, "abreast", lambda *_: 1)],
        [SMALL, LARGE_MAP],
    ),
    "Bands of a large map": ([(convolution, "BLOCK", 2**40)], [LARGE_MAP]),
    "Attention in blocks": (plain("attention"), [PAPER._replace(head_size=8)]),
    "Merged attention layers": (
        [(fast_cpu, "folded", dict)],
        [PAPER._replace(batch=8)],
    ),
    "Keeping freed memory": (
        [(guest, "keeping_freed_memory", nullcontext)],
        [Case("cifar10", COLOUR, "training", 8)],
    ),
    "Processes for small networks": (
        [(fast_cpu.CpuBackend, "run_shares", Backend.run_shares)],
        [Case("small", GREY, "training", 20), Case("small", GREY, "sampling", 16)],
    ),
    "Idle cores helping inside an image": (
        [(threads.Team, "cores_each", lambda _: 1), (products, "SMALL", 2**60)],
        [Case("cifar10", COLOUR, "sampling", 1)],
    ),
    "Adam in parts": (
        [(fast_cpu.CpuBackend, "descend", Backend.descend)],
        [Case("cifar10", COLOUR, "training", 1)],
    ),
}
if products.avx512():
    PATHS["Products in pieces"] = [(products, "piece", lambda m, k, n, _: (m, n))], [SMALL, PAPER]


@contextmanager
def switched_off(changes: list[tuple]) -> Iterator[None]:
    with ExitStack() as patches:
        for change in changes:
            patches.enter_context(patch.object(*change))
        yield


def gain(changes: list[tuple], case: Case, rounds: int = 3) -> float:
    steps = our_steps(case, available_cores())
    without = switched_off(changes)(switched_off(changes)(our_steps)(case, available_cores()))
    count = max(4, count_for(steps, 0.3))  # the first step of a call finds no memory kept
    without(1)
    return median(seconds(without, count) / seconds(steps, count) for _ in range(rounds))


if __name__ == "__main__":
    print("| Fast path | Network | Image | Work | Batch | Gain |\n|---|---|---|---|---|---|")
    for name, (changes, cases) in PATHS.items():
        if any(part in name for part in sys.argv[1:] or [""]):
            for case in cases:
                print(f"| {name} | {case} | {gain(changes, case):.2f}x |", flush=True)
