"""Time training and sampling on the CPU, beside diffusers. Needs the `peers` extra.

    python benchmarks/cpu.py                        # the headline cases
    python benchmarks/cpu.py --wide --no-compile    # other sizes, batches and networks

The peer first gets its best micro-batch, and the faster of eager and torch.compile. Then the two
sides take turns, and the speed-up is the median of the ratios. A training step includes clipping,
Adam and the EMA on both sides, and a sampling step includes the sampler.
"""

import argparse
import os
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path
from statistics import median
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parent.parent))
for setting in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # they can halve NumPy's speed
    os.environ.pop(setting, None)
if "--avx2" in sys.argv:  # the libraries read these when they are imported
    os.environ |= {"OPENBLAS_CORETYPE": "Haswell", "ATEN_CPU_CAPABILITY": "avx2"}
    os.environ |= {"NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR"}
    os.environ |= {"ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}

import numpy as np
import torch

from benchmarks.peer import Peer
from ddpm_np.io.machine import available_cores
from ddpm_np.jobs.check import describe_machine
from ddpm_np.model import Model
from ddpm_np.ops.device import select_ops
from ddpm_np.presets import Plan, make_plan
from ddpm_np.processes import make_network
from ddpm_np.request import Request
from ddpm_np.rng import Random
from ddpm_np.sampling import ancestral
from ddpm_np.training import State, train_steps

Step = Callable[[], object]


class Case(NamedTuple):
    preset: str
    shape: tuple[int, int, int]
    work: str
    batch: int
    head_size: int | None = None  # with one, attention has many heads, and is on level 1 too
    threads: int | None = None

    def plan(self) -> Plan:
        plan = make_plan(self.preset, self.shape, {"batch_size": self.batch, "max_steps": 10**6})
        heads = {"attention_head_dim": self.head_size, "attention_levels": (1,)}
        return replace(plan, unet=replace(plan.unet, **heads)) if self.head_size else plan

    def __str__(self) -> str:
        heads = f", heads of {self.head_size}" if self.head_size else ""
        threads = ", one thread" if self.threads else ""
        network = f"`{self.preset}`{heads}{threads}"
        return f"{network} | {'x'.join(map(str, self.shape))} | {self.work} | {self.batch}"


GREY, COLOUR, WORKS = (28, 28, 1), (32, 32, 3), ("sampling", "training")
HEADLINE = [
    Case("cifar10", COLOUR, "training", 128),
    Case("cifar10", COLOUR, "sampling", 32),
    Case("cifar10", COLOUR, "sampling", 1),
    Case("small", GREY, "training", 20),
    Case("small", GREY, "sampling", 16),
]
WIDE = [
    *(Case("small", GREY, work, batch) for work in WORKS for batch in (1, 3, 17, 256)),
    *(Case("small", shape, work, 17) for shape in ((48, 48, 3), (64, 64, 1)) for work in WORKS),
    *(Case("small", (24, 40, 3), work, 17) for work in WORKS),
    *(Case("small", (256, 256, 3), work, 3) for work in WORKS),
    *(Case("small", COLOUR, work, 17, head_size=8) for work in WORKS),
    *(Case("small", GREY, work, 17, threads=1) for work in WORKS),
    *(Case("cifar10", COLOUR, "training", batch) for batch in (1, 3)),
    *(Case("cifar10", COLOUR, "sampling", batch) for batch in (3, 17)),
    *(Case("cifar10", shape, "sampling", 3) for shape in ((64, 64, 3), (24, 40, 1))),
    *(Case("cifar10", COLOUR, work, 4, head_size=8) for work in WORKS),
    Case("cifar10", COLOUR, "sampling", 3, threads=1),
    Case("lsun256", (256, 256, 3), "sampling", 1),
]


def seconds(step: Step, at_least: float = 1) -> float:
    time.sleep(0.25)  # the other side's idle threads spin for a while
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < at_least or not calls:
        step()
        calls += 1
    return elapsed / calls


def our_step(plan: Plan, work: str, images: np.ndarray, threads: int) -> Step:
    network = make_network(plan.unet, select_ops("cpu", threads))
    params, abar = network.layout.initial(0), plan.diffusion.alpha_bars()
    if work == "training":
        steps = train_steps(network, State.starting_at(params), images, abar, plan.recipe)
        return partial(next, steps)
    model, indices = Model(network, plan.diffusion, params), range(len(images))
    denoise, random = (
        Request(model, len(images)).denoiser(indices),
        Random.for_images(np, 0, indices),
    )

    def noise(t: int) -> np.ndarray:
        return random.fork(t).normal(*images.shape[1:])

    x, times = noise(0), cycle(range(500, 400, -1))
    return lambda: next(ancestral(denoise, x, model.abar, [t := next(times), t - 1], noise))


def peer_step(peer: Peer, work: str, images: np.ndarray, micro_batch: int) -> Step:
    if work == "sampling":
        return partial(peer.sample_step, peer.images(images), 500, micro_batch)
    return partial(peer.train_step, peer.images(images), micro_batch)


def best_peer_step(
    plan: Plan, work: str, images: np.ndarray, args: argparse.Namespace
) -> tuple[Step, str]:
    def trial(peer: Peer, micro_batch: int) -> float:
        peer_step(peer, work, images[:micro_batch], micro_batch)()  # warm up, or compile
        return seconds(peer_step(peer, work, images[:32], micro_batch), 0.5)

    autocast = torch.bfloat16 if args.bfloat16 else None
    peers = {"eager": Peer(plan.unet, autocast=autocast)}
    sizes = sorted({min(size, len(images)) for size in (8, 16, 32)})
    micro_batch = min(sizes, key=partial(trial, peers["eager"]))
    mode = "eager"
    if not args.no_compile:
        torch.compiler.reset()
        peers["compiled"] = Peer(plan.unet, autocast=autocast, compiled=True)
        mode = min(peers, key=lambda mode: trial(peers[mode], micro_batch))
    return peer_step(peers[mode], work, images, micro_batch), f"{mode}, {micro_batch} at a time"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--wide", action="store_true", help="other sizes, batches and networks")
    add("--preset", help="only the cases of this preset")
    add("--work", choices=WORKS, help="only the cases of this work")
    add("--threads", type=int, default=available_cores())
    add("--rounds", type=int, default=5)
    add("--no-compile", action="store_true", help="saves minutes of compiling")
    add("--bfloat16", action="store_true", help="the peer autocasts; we stay in float32")
    add("--avx2", action="store_true", help="limit NumPy, BLAS and PyTorch to AVX2")
    args = parser.parse_args()
    print(f"{describe_machine()}\nPyTorch {torch.__version__}, {args.threads} threads\n")
    print("| Network | Image | Work | Batch | ms an image | Peer | Speed-up | The peer's set-up |")
    print("|---|---|---|---|---|---|---|---|")
    for case in WIDE if args.wide else HEADLINE:
        if args.preset not in (None, case.preset) or args.work not in (None, case.work):
            continue
        plan, threads = case.plan(), case.threads or args.threads
        torch.set_num_threads(threads)
        images = np.random.default_rng(0).integers(256, size=(case.batch, *case.shape), dtype="u1")
        theirs, setup = best_peer_step(plan, case.work, images, args)
        ours = our_step(plan, case.work, images, threads)
        ours()
        rounds = [(seconds(ours), seconds(theirs)) for _ in range(args.rounds)]
        our_ms, their_ms = (1000 * median(side) / case.batch for side in zip(*rounds, strict=True))
        ratio = median(their_time / our_time for our_time, their_time in rounds)
        print(f"| {case} | {our_ms:.4g} | {their_ms:.4g} | {ratio:.2f}x | {setup} |", flush=True)


if __name__ == "__main__":
    main()
