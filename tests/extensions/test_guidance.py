from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import ddpm_np
from ddpm_np.app.request import label_of
from ddpm_np.extensions.guidance import Guided, drop_labels
from ddpm_np.io.settings import Diffusion
from ddpm_np.training import Recipe, draw_batch
from tests.helpers import TINY, blobs, command, random_model, refusal

LABELS = np.arange(64) % 2
DARK_AND_LIGHT = blobs(64) // 4 + (170 * LABELS).astype(np.uint8).reshape(-1, 1, 1, 1)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classes")
    for i, image in enumerate(DARK_AND_LIGHT):
        place = folder / "data" / ("dark", "Light one")[i % 2]
        place.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[..., 0]).save(place / f"{i}.png")
    options = TINY | {"max_steps": 200, "timesteps": 50, "predict": "v", "conditional": True}
    ddpm_np.train(folder / "data", out=folder / "run", **options)
    return folder / "run"


def test_it_draws_the_class_that_is_asked_for(run):
    model = ddpm_np.load(run)
    assert model.class_names == ["Light one", "dark"]
    for class_, light in (("Light one", True), (0, True), ("DARK", False), ("1", False)):
        images = model.sample(6, steps=10, class_=class_, guidance=2)
        assert ((images.mean(axis=(1, 2, 3)) > 110) == light).all()
    unguided = [model.sample(2, steps=10, class_=class_, guidance=0) for class_ in (0, 1)]
    assert abs(unguided[0].astype(int) - unguided[1]).max() <= 1


def test_without_a_class_they_take_turns_and_the_labels_are_saved(run):
    assert command(f"sample --model '{run}' --steps 10 --num-samples 5 --batch-size 3 --out o") == 0
    with np.load("o/samples.npz") as samples:
        dark = samples["arr_0"].mean(axis=(1, 2, 3)) < 110
        assert samples["arr_1"].tolist() == dark.tolist() == [0, 1, 0, 1, 0]
        assert samples["class_names"].tolist() == ["Light one", "dark"]


def test_the_preview_shows_every_class():
    data = ddpm_np.Dataset(blobs(140), np.arange(140) % 70)
    ddpm_np.train(data, out="run", conditional=True, max_steps=2, **TINY)
    width, height = Image.open("run/samples.png").size
    assert (width // 66) * (height // 66) >= 70


def test_guidance_is_one_call_and_leaves_a_learned_variance_alone():
    calls = []

    def forward(run, x_t, t, labels):
        calls.append(labels.tolist())
        return np.ones((len(x_t), 1, 1, 2)) * labels.reshape(-1, 1, 1, 1)

    found = Guided(SimpleNamespace(forward=forward), 3, 5).forward(
        None, np.zeros((2, 1, 1, 1)), np.ones(2), np.array([1, 4])
    )
    assert found.reshape(2, 2).tolist() == [[5 + 3 * (1 - 5), 1], [5 + 3 * (4 - 5), 4]]
    assert calls == [[1, 4, 5, 5]]


def test_a_tenth_of_the_labels_is_dropped():
    batch = draw_batch(1.0 * LABELS, 50, Recipe(batch_size=20_000), 1, conditions=LABELS)
    labels = drop_labels(batch, 2).condition
    assert (labels == 2).mean() == pytest.approx(0.1, abs=0.01)
    assert (labels == batch.x_0)[labels != 2].all()


def test_numbers_as_names_and_classes_without_images():
    data = ddpm_np.Dataset(blobs(8), np.array([1, 5] * 4))
    names = ddpm_np.train(data, conditional=True, max_steps=1, **TINY).class_names
    assert names == ["1", "5"] and [label_of(wanted, names, 3) for wanted in (1, "5")] == [0, 1]


def test_a_resumed_run_has_the_same_bits_and_the_same_labels():
    data = ddpm_np.Dataset(DARK_AND_LIGHT, LABELS)
    options = TINY | {"conditional": True, "loss": "hybrid", "max_steps": 6}
    ddpm_np.train(data, out="run", max_minutes=1e-9, **options)
    with pytest.raises(ddpm_np.UserError, match="other labels"):
        ddpm_np.train(ddpm_np.Dataset(DARK_AND_LIGHT, 1 - LABELS), resume="run")
    resumed = ddpm_np.train(data, resume="run", **options)
    assert (resumed.params == ddpm_np.train(data, **options).params).all()


def test_fine_tuning_adds_classes_and_a_variance_without_forgetting(tiny_run, run):
    x, barely = np.random.default_rng(0).normal(size=(2, 8, 8, 1)), {"max_steps": 1, "lr": 1e-9}
    data = ddpm_np.Dataset(DARK_AND_LIGHT, LABELS, ["dark", "new"])
    grown = ddpm_np.train(data, init=tiny_run, conditional=True, loss="hybrid", **barely)
    before = ddpm_np.load(tiny_run).predict(x, 9)
    np.testing.assert_allclose(grown.predict(x, 9, "new")[..., :1], before, atol=1e-4)
    assert ddpm_np.train(data, init=grown, **barely).diffusion == grown.diffusion

    moved = ddpm_np.train(data, init=run, **barely).predict(x, 9, ["dark", "new"])
    np.testing.assert_allclose(moved, ddpm_np.load(run).predict(x, 9, ["dark", None]), atol=1e-4)


def test_evaluating_and_interpolating_use_any_class(run):
    assert 0 < ddpm_np.evaluate(run, DARK_AND_LIGHT[:4])["bits_per_dim"] < 16
    path = ddpm_np.load(run).sample(3, steps=10, interpolate=[DARK_AND_LIGHT[0]] * 2)
    assert abs(path.astype(int) - path[0]).max() <= 1


def test_refusals(run, tiny_run, capsys):
    np.save("plain.npy", blobs(4))
    for line, words in (
        (f"sample --model '{run}' --class cat", "0 Light one, 1 dark"),
        (f"sample --model '{run}' --class 2", "no class '2'"),
        (f"sample --model '{run}' --guidance nan", "--guidance"),
        (f"sample --model '{tiny_run}' --class 0", "--conditional"),
        (f"sample --model '{tiny_run}' --guidance 2", "--conditional"),
        (f"sample --model '{tiny_run}' --variance learned", "--loss hybrid"),
        (f"sample --model '{tiny_run}' --sampler dpm++ --variance large", "ancestral"),
        (f"sample --model '{tiny_run}' --sampler dpm++ --eta 1", "DDIM"),
        (f"train --resume '{tiny_run}' --conditional", "conflicts"),
        ("train --data plain.npy --conditional", "sub-folder"),
        ("train --data plain.npy --loss hybrid --predict mean", "--loss vlb"),
    ):
        assert words in refusal(capsys, line)
    assert not Path("samples").exists() and not Path("runs").exists()


def test_a_model_without_a_label_for_any_class_is_not_guided():
    model = random_model(diffusion=Diffusion(class_names=("a", "b")))
    model.class_names = ["a", "b", "c"]
    assert len(model.sample(3, steps=1)) == 3
    with pytest.raises(ddpm_np.UserError, match="any class"):
        model.sample(1, steps=1, guidance=2)
