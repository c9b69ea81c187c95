import json
import shutil

import numpy as np
import pytest
from PIL import Image, ImageFilter

import ddpm_np
from ddpm_np.backends.guest import working
from ddpm_np.extensions.distance import distances
from tests.helpers import blobs, command

CLOTHES = ddpm_np.load_data().images
REAL, OTHERS = CLOTHES[:900].repeat(3, axis=3), CLOTHES[900:1350].repeat(3, axis=3)
FAULTS = {
    "blur": lambda x: [Image.fromarray(image).filter(ImageFilter.GaussianBlur(0.6)) for image in x],
    "grain": lambda x: x + np.random.default_rng(0).normal(0, 6, x.shape),
    "tint": lambda x: x + np.array([12, 0, 0]),
    "collapse": lambda x: x[np.arange(len(x)) % 10],
}


@pytest.fixture(autouse=True)
def one_blas_thread():
    with working():
        yield


def test_real_images_get_about_the_real_distance():
    found = distances(OTHERS, REAL)
    assert found["sample_distance"] == pytest.approx(found["real_distance"], rel=0.35)  # noise


@pytest.mark.parametrize("fault", FAULTS)
def test_it_notices(fault):
    found = distances(np.clip(FAULTS[fault](OTHERS), 0, 255).astype(np.uint8), REAL)
    assert found["sample_distance"] > 1.7 * found["real_distance"]


def test_with_fewer_images_than_features_the_scale_stays_and_a_tint_is_not_drowned():
    tinted = np.clip(FAULTS["tint"](OTHERS), 0, 255).astype(np.uint8)
    few, many = distances(tinted, REAL[:160]), distances(tinted, REAL)
    assert 1.7 * few["real_distance"] < few["sample_distance"]
    assert few["real_distance"] < 5 * many["real_distance"]


def test_the_command_takes_an_archive_or_a_folder_with_or_without_a_model(tiny_run, capsys):
    np.save("real.npy", blobs(60, seed=1))
    ddpm_np.sample(tiny_run, out="made", num_samples=20, steps=3)
    results = []
    for flags in ("made/samples.npz", "made/images", f"made --model '{tiny_run}'"):
        assert command(f"evaluate --data real.npy --samples {flags}") == 0
        results.append(json.loads(capsys.readouterr().out))
    assert results[0] == results[1] and results[0].items() < results[2].items()
    assert results[0]["sample_distance"] > results[0]["real_distance"] > 0
    assert "bits_per_dim" in results[2]


def test_a_newest_run_of_other_images_does_not_change_the_distance(tiny_run):
    alone = ddpm_np.evaluate(data=REAL[:60], samples=FAULTS["tint"](OTHERS[:30]).clip(0, 255))
    shutil.copytree(tiny_run, "runs/other")
    beside = ddpm_np.evaluate(data=REAL[:60], samples=FAULTS["tint"](OTHERS[:30]).clip(0, 255))
    assert alone.items() < beside.items()


def test_grey_samples_are_far_from_data_in_colour():
    coloured = (REAL * np.array([1, 0.8, 0.6])).astype(np.uint8)
    grey = np.array([Image.fromarray(image).convert("L") for image in coloured[300:400]])
    found = ddpm_np.evaluate(data=coloured[:300], samples=grey)
    assert found["sample_distance"] > 5 * found["real_distance"]
