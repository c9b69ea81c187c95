from pathlib import Path

import pytest

import ddpm_np
from ddpm_np.io.checkpoint import load_checkpoint
from tests.helpers import TINY, blobs


def first_step(out, **options):
    model = ddpm_np.train(blobs(8), out=out, max_minutes=1e-9, **TINY, **options)
    return load_checkpoint(Path(out, "checkpoint.npz"))[0].plan.recipe.max_steps, model.params


@pytest.mark.parametrize(("seconds", "steps"), [(9, 3000), (0.046, 5500), (1e-4, 10_000)])
def test_the_default_length_follows_the_machine(monkeypatch, seconds, steps):
    monkeypatch.setattr("ddpm_np.jobs.train.seconds_a_step", lambda *_: seconds)
    assert first_step("default")[0] == steps and first_step("given", max_steps=77)[0] == 77


def test_measuring_leaves_no_trace_in_the_run():
    steps, params = first_step("default")
    assert (params == first_step("given", max_steps=steps)[1]).all()
