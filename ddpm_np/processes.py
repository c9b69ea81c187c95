"""Small networks on several cores: a process for each share of the batch, in place of a thread.

Their products are so small that threads lose a third of the time to Python's and BLAS's locks.
"""

import math
from dataclasses import dataclass, field
from functools import lru_cache, partial
from operator import call
from typing import Any

import numpy as np

from .arrays import Array
from .nn.config import UNetConfig
from .nn.network import Inputs, Loss, Network
from .ops.cpu import CpuOps
from .ops.reference import Ops
from .workers import ask_parent, borrowed

MOST_PARAMETERS = 2**22  # with more, threads lose little, and sending the weights costs more
MOST_PROCESSES = 32  # each holds a Python and a NumPy of its own
LEAST_VALUES = 2**18  # of work for one process; with less, the messages cost what it would gain


def make_network(config: UNetConfig, ops: Ops) -> Network:
    network = Network(config, ops)
    small = network.layout.size <= MOST_PARAMETERS
    return ProcessNetwork(config, ops) if small and ops.workers > 1 else network


@dataclass(eq=False)
class Weights:
    """The parameters, and by batch size what this process has prepared from them."""

    config: UNetConfig
    params: Array
    prepared: dict[int, Any] = field(default_factory=dict)

    def predict(self, inputs: Inputs) -> Array:
        network = one_core(self.config)
        if len(inputs) not in self.prepared:
            self.prepared = {len(inputs): network.prepare(self.params, len(inputs))}
        return network.predict(self.prepared[len(inputs)], inputs)


class ProcessNetwork(Network):
    """This process takes the first share of a batch, and a worker each of the others."""

    def shares(self, batch: int) -> list[slice]:
        most = min(self.ops.workers, MOST_PROCESSES, batch * self.activations // LEAST_VALUES)
        count = math.ceil(batch / math.ceil(batch / max(1, most)))  # more would finish no sooner
        return [slice(batch * i // count, batch * (i + 1) // count) for i in range(count)]

    def prepare(self, params: Array, batch: int, training: bool = False) -> Any:
        alone = len(self.shares(batch)) == 1
        return super().prepare(params, batch, training) if alone else Weights(self.config, params)

    def predict(self, weights: Any, inputs: Inputs) -> Array:
        mine, *theirs = self.shares(len(inputs))
        if not theirs:
            return super().predict(weights, inputs)
        with borrowed(len(theirs)) as workers:
            for worker, rows in zip(workers, theirs, strict=True):
                news = None if worker.holds is weights else Weights(self.config, weights.params)
                worker.start(predict_share, news, inputs[rows])
                worker.holds = weights
            return np.concatenate([weights.predict(inputs[mine]), *(w.finish() for w in workers)])

    def gradient(self, params: Array, inputs: Inputs, loss: Loss) -> tuple[Array, Array]:
        (mine, *theirs), batch = self.shares(len(inputs)), len(inputs)
        if not theirs:
            return super().gradient(params, inputs, loss)
        with borrowed(len(theirs)) as workers:
            pairs = list(zip(workers, theirs, strict=True))
            # Send first, while the cores are idle. Then a thread answers each worker.
            sends = [
                partial(w.start, gradient_share, self.config, params, inputs[r]) for w, r in pairs
            ]
            self.ops.map(call, sends)
            own = partial(
                one_core(self.config).gradient, params, inputs[mine], share_of(loss, mine, batch)
            )
            others = [partial(w.finish, share_of(loss, rows, batch)) for w, rows in pairs]
            totals, grads = zip(*self.ops.map(call, [own, *others]), strict=True)
        return sum(totals), self.ops.sum_gradients(grads)


def share_of(loss: Loss, mine: slice, batch: int) -> Loss:
    """The loss for a network that sees only these rows, so that all the shares' results add up."""
    share = (mine.stop - mine.start) / batch

    def my_loss(output: Array, rows: slice) -> tuple[Array, Array]:
        losses, doutput = loss(output, slice(mine.start + rows.start, mine.start + rows.stop))
        return share * losses, share * doutput

    return my_loss


@lru_cache(maxsize=4)
def one_core(config: UNetConfig) -> Network:
    return Network(config, CpuOps(1))


# ---- These run in a worker

held: list[Weights] = []


def predict_share(news: Weights | None, inputs: Inputs) -> Array:
    if news:
        held[:] = [news]
    return held[0].predict(inputs)


def gradient_share(config: UNetConfig, params: Array, inputs: Inputs) -> tuple[Array, Array]:
    return one_core(config).gradient(params, inputs, loss=ask_parent)
