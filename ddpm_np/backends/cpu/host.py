"""The fast CPU backend: its operations, and processes in place of threads for small networks."""

import sys
from typing import Any

from ... import training
from ...arrays import Array
from ...nn.layers import Pass
from ...nn.unet import UNet
from ...training import Recipe, State
from ..backend import Backend, Weights, Work, load_of
from .fast_cpu import CpuOps
from .folding import folded
from .processes import borrowed, code_of

MOST_PARAMETERS = 2**22  # with more, threads lose little, and each process repeats too much
MOST_PROCESSES = 32  # each holds a Python and a NumPy of its own
LEAST_VALUES = 2**18  # of work for one process; with less, the messages cost what it would gain
UNSHARED = "app", "io", "backends", "__main__"  # the parts that workers need not agree on


class CpuBackend(Backend):
    def __init__(self, threads: int = 1) -> None:
        super().__init__(threads)
        self.name = self.name.removesuffix(", plain operations")
        self.code: dict[str, Any] | None = None

    def begin(self, weights: Weights, grad: Array, images: int) -> Pass:
        run = super().begin(weights, grad, images)
        run.ops = CpuOps(grad is not None, weights, images)
        if grad is None and weights.unet.config.attention_head_dim is None:
            if "folded" not in weights.derived:
                weights.derived["folded"] = folded(weights.named)
            run.weights = weights.derived["folded"]
        return run

    def in_processes(self, unet: UNet) -> bool:
        return unet.layout.size <= MOST_PARAMETERS

    def workers(self, unet: UNet, count: int) -> int:
        if not self.in_processes(unet):
            return super().workers(unet, count)
        most = min(self.threads, MOST_PROCESSES, count, count * load_of(unet)[0] // LEAST_VALUES)
        return max(1, most)

    def run_shares(self, work: Work, weights: Weights, shares: Any, grads: Any) -> list[Any]:
        if len(shares) > 1 and self.in_processes(weights.unet) and weights.params.itemsize == 4:
            ours = [name for name in list(sys.modules) if name.startswith("ddpm_np.")]
            self.code = self.code or code_of([n for n in ours if n.split(".")[1] not in UNSHARED])
            with borrowed(len(shares) - 1, len(weights.params), self.code) as pool:
                if pool:
                    return pool.run(self, work, weights, shares, grads)
        return super().run_shares(work, weights, shares, grads)

    def descend(self, state: State, grad: Array, norm: Array, lr: float, recipe: Recipe) -> None:
        """The method's own, on one part of the vectors at a time."""

        def descend(part: slice) -> None:
            params, ema, m, v = state.params[part], state.ema[part], state.m[part], state.v[part]
            training.descend(State(params, ema, m, v, state.step), grad[part], norm, lr, recipe)

        self.by_parts(descend, grad)
