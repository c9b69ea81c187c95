import sys
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest

from ddpm_np.app.request import Request
from ddpm_np.backends.agreement import TINY
from ddpm_np.backends.gpu.card import FastGpu
from ddpm_np.backends.gpu.graphs import MOST_GRAPHS, Replay
from ddpm_np.backends.ranks import Ranks
from ddpm_np.nn.config import UNetConfig
from tests.gpu.emulator.counters import counters
from tests.gpu.helpers import emulated, on_gpu, pixel_difference, start_training, train
from tests.helpers import random_model

pytestmark = on_gpu


def replay(cupy, function):
    """Also gives what it says, and the ops of its Pass."""
    said, run = [], SimpleNamespace(ops=SimpleNamespace(in_use=()), saved={})
    recorded = Replay(cupy, lambda run, *arrays: function(*arrays), said.append)
    return lambda *arrays: recorded(run, *arrays), said, run.ops


def test_replays_see_new_arrays_and_keep_old_results(cupy):
    calls = []
    step, said, _ = replay(cupy, lambda x, nothing: calls.append(nothing) or x * x)
    results = [step(cupy.full(2, i, "float32"), None) for i in range(5)]
    assert [y.tolist() for y in results] == [[i * i] * 2 for i in range(5)]
    assert calls == [None, None] and not said


@pytest.mark.parametrize("shapes", [2, MOST_GRAPHS + 1])
def test_each_call_updates_state_exactly_once_whatever_the_shape(cupy, shapes):
    total, sizes = cupy.zeros(()), [*range(1, shapes + 1)] * 3
    step, said, _ = replay(cupy, lambda x: cupy.add(total, x.sum(), total))
    assert [float(step(cupy.ones(size))) for size in sizes] == np.cumsum(sizes).tolist()
    assert not said


def test_other_weights_are_recorded_afresh(cupy):
    step, said, ops = replay(cupy, lambda x: x * ops.in_use[0])
    for weight in (2, 3):
        ops.in_use = (cupy.full((), weight),)
        assert [float(step(cupy.ones(()))) for _ in range(3)] == [weight] * 3
    assert not said


def test_what_cannot_be_recorded_is_reported_once_and_called_directly(cupy):
    step, said, _ = replay(cupy, lambda x: x + cupy.asarray([1, 2]))
    assert [step(cupy.full(2, i)).tolist() for i in range(4)] == [[i + 1, i + 2] for i in range(4)]
    assert len(said) == 1


@emulated
@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_a_step_is_a_replay_for_each_shard_and_never_waits(cupy, precision):
    backend = FastGpu(cupy, precision)
    backend.shard_images = 24  # over 64 KiB, so a copy from pageable memory would be a wait
    images = np.zeros((50, 16, 16, 3), np.uint8)
    config = UNetConfig((16, 16), 3, (8,), blocks=1, attention_levels=(), groups=2)
    _, steps = start_training(backend, images, config, batch_size=47)
    list(islice(steps, 2))
    before = counters()
    list(islice(steps, 2))
    assert (counters().waits, counters().replays) == (before.waits, before.replays + 2 * 2)


@emulated
def test_a_run_waits_only_to_write_its_log():
    waits = []
    train("run", max_steps=12, on_step=lambda _: waits.append(counters().waits))
    assert min(np.diff(waits)) == 4  # on_step itself reads two numbers, at two waits each


@emulated
def test_a_sampling_step_is_one_replay_and_never_waits(cupy):
    model, seen = random_model(TINY, backend=FastGpu(cupy, "fp16")), []
    Request(model, {"num_samples": 2, "steps": 7}).generate(
        range(2), lambda _: seen.append(counters())
    )
    assert len({each.waits for each in seen[2:]}) == 1
    assert np.diff([each.replays for each in seen]).tolist() == [0, 1, 1, 1, 1, 1]


def test_sampling_in_over_eight_shards_keeps_its_graphs(cupy):
    model, calls = random_model(TINY, backend=FastGpu(cupy, "fp32")), []
    forward, model.backend.shard_images = model.raw.forward.function, 2
    model.raw.forward.function = lambda *args: calls.append(None) or forward(*args)
    found, expected = (m.sample(19, steps=2, batch_size=19) for m in (model, random_model(TINY)))
    assert len(calls) == 4  # each size of shard is called once and recorded once
    assert pixel_difference(found, expected).max() <= 1


def test_gpus_reduce_in_place_through_nccl_and_outside_any_graph(cupy, monkeypatch):
    """NCCL needs every rank to record a call, or none; and each rank records as it can."""
    made, calls = [], []

    def all_reduce(source, target, *rest):
        assert source == target and not cupy.cuda.get_current_stream().is_capturing()
        calls.append(rest)

    def communicator(*args):
        made.append(args)
        return SimpleNamespace(allReduce=all_reduce)

    nccl = SimpleNamespace(NcclCommunicator=communicator, NCCL_FLOAT32=7, NCCL_SUM=0)
    nccl.get_unique_id = None  # only the first rank may call it
    monkeypatch.setitem(sys.modules, "cupy.cuda.nccl", nccl)
    monkeypatch.setitem(vars(cupy.cuda), "nccl", nccl)
    backend = FastGpu(cupy, "fp16")
    backend.ranks = Ranks(SimpleNamespace(rank=1, size=2, allgather=lambda mine: ["id", mine]))
    state, steps = start_training(backend)
    with cupy.cuda.Stream() as stream:
        list(islice(steps, 4))
    assert made == [(2, "id", 1)]
    assert calls == [(size, 7, 0, stream.ptr) for size in (1, state.params.size)] * 4
