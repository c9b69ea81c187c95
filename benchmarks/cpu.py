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
from functools import partial
from pathlib import Path
from statistics import median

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
from benchmarks.workloads import HEADLINE, WIDE, WORKS, Steps, count_for, our_steps, seconds
from ddpm_np.app.check import describe_machine
from ddpm_np.io.machine import available_cores
from ddpm_np.io.settings import Plan


def peer_steps(peer: Peer, work: str, images: np.ndarray, micro_batch: int) -> Steps:
    step = partial(peer.train_step, peer.images(images), micro_batch)
    if work == "sampling":
        step = partial(peer.sample_step, peer.images(images), 500, micro_batch)
    return lambda count: [step() for _ in range(count)]


def best_peer_steps(
    plan: Plan, work: str, images: np.ndarray, args: argparse.Namespace
) -> tuple[Steps, str]:
    def trial(peer: Peer, micro_batch: int) -> float:
        peer_steps(peer, work, images[:micro_batch], micro_batch)(1)  # warm up, or compile
        steps = peer_steps(peer, work, images[:32], micro_batch)
        once = seconds(steps, 1)
        return once if once > 0.5 else seconds(steps, round(1 / once))

    autocast = torch.bfloat16 if args.bfloat16 else None
    peers = {"eager": Peer(plan.unet, autocast=autocast)}
    sizes = sorted({min(size, len(images)) for size in (8, 16, 32)})
    micro_batch = min(sizes, key=partial(trial, peers["eager"]))
    mode = "eager"
    if not args.no_compile:
        torch.compiler.reset()
        peers["compiled"] = Peer(plan.unet, autocast=autocast, compiled=True)
        mode = min(peers, key=lambda mode: trial(peers[mode], micro_batch))
    return peer_steps(peers[mode], work, images, micro_batch), f"{mode}, {micro_batch} at a time"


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
        theirs, setup = best_peer_steps(plan, case.work, case.images(), args)
        ours = our_steps(case, threads)
        count = count_for(ours, 1)
        rounds = [(seconds(ours, count), seconds(theirs, count)) for _ in range(args.rounds)]
        our_ms, their_ms = (1000 * median(side) / case.batch for side in zip(*rounds, strict=True))
        ratio = median(their_time / our_time for our_time, their_time in rounds)
        print(f"| {case} | {our_ms:.4g} | {their_ms:.4g} | {ratio:.2f}x | {setup} |", flush=True)


if __name__ == "__main__":
    main()
