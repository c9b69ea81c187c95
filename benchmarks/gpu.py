"""Time both GPU tiers beside diffusers on PyTorch. Needs the `gpu` and `peers` extras.

    python benchmarks/gpu.py

Each contender has a process of its own, and only one is timed at once. torch.compile is slow to
start, so its cases compile side by side. Whatever is not ready in time is reported as such.
A training step includes clipping, Adam and the EMA on all sides.
"""

import argparse
import gc
import multiprocessing
import sys
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).parent.parent))

import numpy as np

from ddpm_np.app.check import describe_machine
from ddpm_np.app.device import find_cupy, select_backend
from ddpm_np.app.model import Model, as_eps
from ddpm_np.app.presets import make_plan
from ddpm_np.backends.gpu.card import FastGpu, PlainGpu
from ddpm_np.backends.gpu.graphs import first_line
from ddpm_np.io.errors import UserError
from ddpm_np.io.settings import Plan
from ddpm_np.nn.operations import Ops
from ddpm_np.nn.unet import UNet
from ddpm_np.training import State, draw_batch, loss_and_gradient, train_steps

SHAPES = {"cifar10": (32, 32, 3), "small": (28, 28, 1)}
TORCH_DEVICE = "cuda"
FAST, PLAIN = "fast tier, float16", "plain tier, float32"
TF32, EAGER, COMPILED = "PyTorch, TF32", "PyTorch, bfloat16 eager", "PyTorch, bfloat16 compiled"
FILLER_SIDE = 1024  # of a product that takes longer than launching one kernel does
Steps = Callable[[int], object]  # takes this many steps, and waits for them


class Case(NamedTuple):
    preset: str
    work: str
    batch: int

    def plan(self) -> Plan:
        options = {"batch_size": self.batch, "max_steps": 10**8}
        return make_plan(self.preset, SHAPES[self.preset], options)

    def images(self) -> np.ndarray:
        shape = (self.batch, *SHAPES[self.preset])
        return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


@dataclass
class Result:
    seconds: float = 0.0  # a step
    memory: int = 0  # bytes taken from the card, which pools keep at their peak
    profile: list[tuple[str, int, float]] = field(default_factory=list)  # name, calls, ms


def seconds_per_step(steps: Steps, seconds: float) -> float:
    def timed(count: int) -> float:
        start = time.perf_counter()
        steps(count)
        return (time.perf_counter() - start) / count

    count = min(max(2, round(seconds / 3 / timed(2))), 1000)
    return median(timed(count) for _ in range(3))


# ---- Our side


def our_backend(cupy: Any, contender: str) -> PlainGpu:
    return FastGpu(cupy, "fp16") if contender == FAST else PlainGpu(cupy)


def our_steps(backend: PlainGpu, case: Case) -> Steps:
    plan = case.plan()
    unet, diffusion, recipe = UNet(plan.unet), plan.diffusion, plan.recipe
    params = backend.to_device(unet.layout.initial(0))
    if case.work == "sampling":
        model = Model(plan.unet, diffusion, params, backend)
        return lambda count: model.sample(case.batch, steps=count, batch_size=case.batch)
    network, abar = as_eps(unet, diffusion, backend), backend.to_device(diffusion.alpha_bars())
    gradient = backend.gradient(unet, partial(loss_and_gradient, network, abar))
    draw = partial(draw_batch, case.images(), diffusion.timesteps, recipe)
    reports = train_steps(draw, gradient, State.starting_at(params), recipe, backend.descend)
    return lambda count: float(deque(islice(reports, count), maxlen=1)[0].loss)


def profile(cupy: Any, contender: str, case: Case) -> list[tuple[str, int, float]]:
    """One step launched directly: by kernel for the fast tier, by operation for the plain one."""
    backend: Any = our_backend(cupy, contender)
    backend.recorded = lambda function: function
    filler, spans, inside = cupy.ones((FILLER_SIDE, FILLER_SIDE), np.float32), [], []

    def timed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **keywords: Any) -> Any:
            if inside:  # a convolution calls `dense`, which would then count twice
                return function(*args, **keywords)
            start, end = cupy.cuda.Event(), cupy.cuda.Event()
            cupy.matmul(filler, filler)  # an idle card would count Python's time too
            start.record()
            inside.append(name)
            try:
                return function(*args, **keywords)
            finally:
                inside.pop()
                end.record()
                spans.append((name, start, end))

        return call

    if contender == FAST:
        ops, get = backend.ops, backend.ops.kernels.get
        ops.kernels.get = lambda file, name, *a, **k: timed(name, get(file, name, *a, **k))
        ops.blas.matmul_into = timed("cuBLAS", ops.blas.matmul_into)
    else:
        ops, begin = Ops(), backend.begin
        for name in (name for name in vars(Ops) if not name.startswith("_")):
            setattr(ops, name, timed(name, getattr(ops, name)))
        backend.begin = lambda *args: replace(begin(*args), ops=ops)
        backend.descend = timed("descend", backend.descend)
    steps = our_steps(backend, case)
    steps(1)
    spans.clear()
    steps(1)
    cupy.cuda.runtime.deviceSynchronize()
    calls, totals = Counter(name for name, _, _ in spans), Counter()
    for name, start, end in spans:
        totals[name] += cupy.cuda.get_elapsed_time(start, end)
    return [(name, calls[name], total) for name, total in totals.most_common()]


def measure_ours(contender: str, case: Case, seconds: float, wait: Callable[[], None]) -> Result:
    cupy = find_cupy()
    cupy.get_default_memory_pool().free_all_blocks()
    free = cupy.cuda.runtime.memGetInfo()[0]
    steps = our_steps(our_backend(cupy, contender), case)
    steps(3)
    wait()
    result = Result(seconds_per_step(steps, seconds), free - cupy.cuda.runtime.memGetInfo()[0])
    del steps
    if case.work == "training":
        result.profile = profile(cupy, contender, case)
    return result


# ---- PyTorch's side


def measure_peer(contender: str, case: Case, seconds: float, wait: Callable[[], None]) -> Result:
    import torch

    from benchmarks.peer import Peer

    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high")  # TF32, which convolutions use already
    torch.cuda.empty_cache()
    autocast = None if contender == TF32 else torch.bfloat16
    peer = Peer(case.plan().unet, TORCH_DEVICE, autocast, compiled=contender == COMPILED)
    images = peer.images(case.images())

    def steps(count: int) -> None:
        for _ in range(count):
            peer.train_step(images) if case.work == "training" else peer.sample_step(images, 500)
        peer.wait()

    steps(3)
    torch.cuda.empty_cache()  # what the search for the best convolutions used
    wait()
    return Result(seconds_per_step(steps, seconds), torch.cuda.memory_reserved())


# ---- Taking turns


def work(pipe: Connection, contender: str, cases: list[Case], seconds: float) -> None:
    """For each case: warm up, send None, wait for a turn, and send a result. Or send an error."""

    def wait() -> None:
        pipe.send(None)
        pipe.recv()

    measure = measure_ours if contender in (FAST, PLAIN) else measure_peer
    for case in cases:
        gc.collect()
        try:
            pipe.send(measure(contender, case, seconds, wait))
        except Exception as error:  # one contender's failure must not cost the whole table
            pipe.send(f"failed: {type(error).__name__}: {first_line(error)}")


def receive(pipe: Connection, deadline: float) -> Result | str | None:
    try:
        return pipe.recv() if pipe.poll(max(0, deadline - time.monotonic())) else "out of time"
    except (EOFError, OSError):
        return "failed: its process died"


def run_side_by_side(
    contender: str, shares: list[list[Case]], seconds: float, deadline: float, reserve: float
) -> dict[Case, Result | str]:
    """A process for each share of the cases. Warming up must end `reserve` before the deadline."""
    context, results = multiprocessing.get_context("spawn"), {}
    workers = []
    for cases in shares:
        pipe, their_end = context.Pipe()
        process = context.Process(target=work, args=(their_end, contender, cases, seconds))
        process.start()
        their_end.close()
        workers.append((process, pipe))

    def collect(case: Case, process: Any, pipe: Connection, until: float) -> None:
        results[case] = receive(pipe, until)
        if results[case] == "out of time":
            process.kill()  # before it can disturb another's timing

    try:
        for cases in zip(*shares, strict=True):
            for case, worker in zip(cases, workers, strict=True):
                collect(case, *worker, deadline - reserve)
            for case, (process, pipe) in zip(cases, workers, strict=True):
                if results[case] is None:
                    with suppress(OSError):  # if it has died, collecting says so
                        pipe.send("your turn")
                    collect(case, process, pipe, deadline)
            if "out of time" in results.values():
                break
    finally:
        for process, _ in workers:
            process.kill()
            process.join()
    return {case: results.get(case, "out of time") for cases in shares for case in cases}


def report(contender: str, results: dict[Case, Result | str], fast: dict[Case, Any]) -> None:
    for case, result in results.items():
        figures = f"{result} | | | |"
        if isinstance(result, Result):
            ours = fast[case]
            ratio = f"{result.seconds / ours.seconds:.2f}x" if isinstance(ours, Result) else ""
            pace = f"{1000 * result.seconds:.3g} | {1 / result.seconds:.4g}"
            figures = f"{pace} | {result.memory / 2**30:.2f} | {ratio} |"
        print(f"| {contender} | {case.preset} | {case.work} | {case.batch} | {figures}", flush=True)


def report_profiles(contender: str, results: dict[Case, Result | str]) -> None:
    for case, result in results.items():
        if isinstance(result, Result) and result.profile:
            print(f"\nOne training step of {case.preset}, {contender}, without the array code")
            print("around these.\n\n| Part | Calls | ms |\n|---|---|---|")
            for name, calls, total in result.profile:
                print(f"| {name} | {calls} | {total:.3f} |")


def main() -> None:
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--preset", choices=SHAPES, help="default: both")
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--seconds", type=float, default=1.5, help="of timing for each case")
    parser.add_argument("--max-minutes", type=float, default=7.5)
    parser.add_argument("--no-compile", action="store_true", help="saves minutes of compiling")
    args = parser.parse_args()
    deadline = started + 60 * args.max_minutes
    try:
        print(describe_machine(find_cupy()))
        print(f"The start-up comparison chooses: {select_backend('gpu').name}\n")
    except UserError as error:
        sys.exit(f"error: {error}")
    find_cupy().get_default_memory_pool().free_all_blocks()

    works = ("training", args.batch_size), ("sampling", args.batch_size), ("sampling", 1)
    cases = [Case(name, *w) for name in SHAPES if args.preset in (None, name) for w in works]
    print("The ms of one sampling step are also the seconds of 1,000.\n")
    print("| Contender | Network | Work | Batch | ms a step | Steps a second | Peak GiB | ", end="")
    print("Time / fast tier's |\n|---|---|---|---|---|---|---|---|", flush=True)
    results = {}
    for contender in (FAST, PLAIN, EAGER, TF32, *([] if args.no_compile else [COMPILED])):
        shares = [[case] for case in cases] if contender == COMPILED else [cases]
        reserve = 3 * args.seconds * len(shares)
        results[contender] = run_side_by_side(contender, shares, args.seconds, deadline, reserve)
        report(contender, results[contender], results[FAST])
    for contender in (FAST, PLAIN):
        report_profiles(contender, results[contender])


if __name__ == "__main__":
    main()
