"""Memory stays flat, and a card that is short of it slows the work at worst."""

import gc
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ddpm_np
from ddpm_np.app import device, journal, monitor
from ddpm_np.backends.agreement import TINY, disagreement
from ddpm_np.backends.gpu.graphs import Replay
from tests.gpu.emulator.counters import counters
from tests.gpu.helpers import (
    MIB,
    backend_for,
    emulated,
    logged,
    on_gpu,
    on_new_device,
    start_training,
    train,
)
from tests.gpu.test_graphs import replay
from tests.helpers import random_model

pytestmark = [*on_gpu, emulated]
two_tiers = pytest.mark.parametrize("tier", ["plain", "fp16"])


def held(cupy):
    """Bytes on the device, besides those that CuPy would give up, and bytes pinned."""
    cupy.get_default_memory_pool().free_all_blocks()
    return counters().device_bytes, counters().pinned_bytes


@contextmanager
def room_for(cupy, size):
    """Takes the rest of the card, and what is spare in the blocks that the pool is using."""
    (pool := cupy.get_default_memory_pool()).free_all_blocks()
    crumbs = [cupy.empty(512, "uint8") for _ in range(pool.free_bytes() // 512)]
    taken = cupy.cuda.runtime.malloc(cupy.cuda.runtime.memGetInfo()[0] - size)
    yield
    cupy.cuda.runtime.free(taken)
    crumbs.clear()


def assert_flat(sizes, slack=2**16):
    """The slack is for small arrays that happen to keep a larger block of the pool in use."""
    assert np.all(np.array(sizes[1:]) <= np.array(sizes[0]) + slack), sizes


@pytest.fixture
def no_collector():
    """Python's collector knows nothing of the card's memory, so nothing may wait for it."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def test_memory_is_flat_over_previews(cupy, no_collector):
    sizes = []
    train("run", max_steps=12, save_every=1, on_step=lambda _: sizes.append(held(cupy)))
    assert len(list(Path("run").glob("preview_*"))) == 11
    assert_flat(sizes[3:])


def test_memory_is_flat_over_calls_in_one_process(cupy, no_collector):
    sizes = []
    for i in range(4):
        train(f"run{i}", max_steps=3).sample(2, steps=3)
        ddpm_np.load(f"run{i}", device="gpu").sample(3, steps=3)
        ddpm_np.sample(f"run{i}", device="gpu", num_samples=2, steps=3)
        sizes.append(held(cupy))
    assert_flat(sizes)


def test_memory_is_flat_over_batches_of_many_sizes(cupy, no_collector):
    model, sizes = random_model(TINY, backend=backend_for(cupy, "fp16")), []
    for count in (4, 3, 2, 1) * 3:
        model.sample(count, steps=2)
        sizes.append(held(cupy))
    assert_flat([np.max(sizes[:8], axis=0), *sizes[8:]])


@on_new_device(DRY=1, MIB=15000)
@pytest.mark.parametrize(("preset", "side"), [("cifar10", 32), ("lsun256", 256)])
def test_the_papers_runs_get_through_previews_on_a_15_gb_card(cupy, monkeypatch, preset, side):
    """Nothing is computed, so whatever would read a result is taken out."""
    monkeypatch.setattr(device, "agrees", lambda *_: True)
    monkeypatch.setattr(journal.Journal, "save", lambda *_, **__: None)
    monkeypatch.setattr(journal, "loss_chart", lambda *_: Image.new("L", (1, 1)))
    monkeypatch.setattr(journal, "MAX_SKIPPED", np.inf)
    monkeypatch.setattr(monitor, "nearest_images", lambda images, run: (images, 0))
    mapped = ddpm_np.Model.map
    monkeypatch.setattr(ddpm_np.Model, "map", lambda *a, **k: np.ones_like(mapped(*a, **k)))
    data, sizes = np.random.default_rng(0).integers(256, size=(16, side, side, 3), dtype="u1"), []
    options = {"max_steps": 8, "save_every": 1, "on_step": lambda _: sizes.append(held(cupy))}
    ddpm_np.train(data, preset=preset, device="gpu", out="run", **options)
    assert len(list(Path("run").glob("preview_*"))) == 7
    assert_flat(sizes[2:], slack=16 * MIB)


@on_new_device(MIB=48)
def test_a_dataset_larger_than_the_card_trains_and_is_not_pinned(monkeypatch):
    monkeypatch.setattr(monitor, "SEARCHED", 2**16)  # only to save time
    shape = 64 * MIB // 192, 8, 8, 3
    np.save("large.npy", np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8))
    for name in ("gpu", "cpu"):
        train(name, name, "large.npy", max_steps=3, save_every=2)
    np.testing.assert_allclose(logged("gpu"), logged("cpu"), 1e-2)
    assert counters().pinned_bytes < MIB


def test_weights_are_not_pinned(cupy):
    cupy.get_default_pinned_memory_pool().free_all_blocks()
    before = counters().pinned_bytes
    backend_for(cupy, "plain").to_device(np.zeros(MIB))
    assert counters().pinned_bytes == before


@on_new_device(MIB=128)
def test_a_preview_that_does_not_fit_is_skipped_and_changes_nothing(cupy, monkeypatch, capsys):
    draw, replays, batches = journal.Journal.draw, [], []

    def crowded(self, name, **size):
        with room_for(cupy, 2**14 if self.step < 3 else 32 * MIB):
            draw(self, name, **size)
        batches.append(self.run.model().full_batch())

    train("roomy", max_steps=6)
    monkeypatch.setattr(journal.Journal, "draw", crowded)
    train("run", max_steps=6, save_every=1, on_step=lambda _: replays.append(counters().replays))
    said = capsys.readouterr().err
    assert said.count("Skipped") == said.count("one image at a time does not fit") == 2
    assert Path("run/preview_0000003.png").exists() and min(batches) > 1
    assert logged("run").tolist() == logged("roomy").tolist() and min(np.diff(replays)) == 1


def test_a_preview_that_cannot_be_recorded_leaves_training_its_graph(monkeypatch, capsys):
    record, draw, replays = Replay.record, journal.Journal.draw, []

    def no_room(*args):
        raise MemoryError("no room")

    def unrecorded(*args, **size):
        monkeypatch.setattr(Replay, "record", no_room)
        draw(*args, **size)
        monkeypatch.setattr(Replay, "record", record)

    monkeypatch.setattr(journal.Journal, "draw", unrecorded)
    train("run", save_every=1, on_step=lambda _: replays.append(counters().replays))
    said = capsys.readouterr().err
    assert said.count("without CUDA graphs") == 1 and "Skipped" not in said
    assert np.diff(replays).tolist() == [1, 1, 1]


@on_new_device(MIB=128)
@two_tiers
def test_shards_suit_the_room_and_shrink_if_that_was_misjudged(cupy, capsys, tier):
    config = replace(TINY, image_size=(16, 16), widths=(8, 8))
    for misjudged in (False, True):
        backend = backend_for(cupy, tier)
        if misjudged:
            backend.bytes_per_value = 1
        with room_for(cupy, 4 * MIB):
            assert disagreement(backend, config, batch=16)[0] < 1
        assert backend.fitting[config, True] < 16
        assert ("Out of GPU memory" in capsys.readouterr().out) == misjudged


@on_new_device(MIB=128)
@two_tiers
def test_if_one_image_does_not_fit_the_message_says_so(cupy, capsys, tier):
    state, steps = start_training(backend_for(cupy, tier))
    before = state.params.get()
    with room_for(cupy, before.nbytes + 2**14), pytest.raises(MemoryError, match="one image at a"):
        list(islice(steps, 1))
    assert np.array_equal(state.params.get(), before)


@on_new_device(MIB=16)
def test_a_recording_short_of_memory_never_keeps_freed_blocks(cupy):
    def function(x):
        first = (cupy.ones(2**15) * x)[-1].copy()
        return first + (cupy.ones(2**15 + 99) * x)[-1]

    failures = []
    for room in range(13 * 2**16, 2**21, 2**17):
        with room_for(cupy, room):
            step, said, _ = replay(cupy, function)
            assert [float(step(cupy.full((), i))) for i in range(4)] == [0, 2, 4, 6]
            failures.append(len(said))
            del step
    assert failures[0] == 1 and failures[-1] == 0
