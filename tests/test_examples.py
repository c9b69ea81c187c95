"""The examples' quick forms and the tutorial, run as a user would: from another folder."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

DOCS = Path(__file__).parents[1] / "docs"
MOST_LINES = {
    "own_loop": 50,
    "swiss_roll": 100,
    "new_layer": 70,
    "classifier_guidance": 150,
    "text_to_image": 200,
}


def run(name):
    command = [sys.executable, DOCS / "examples" / f"{name}.py", "--quick"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=1200)
    assert result.returncode == 0, result.stderr
    return result.stdout


def numbers(pattern, text):
    return [float(number) for number in re.findall(pattern.replace("#", r"([\d.e+-]+)"), text)]


def picture(output):
    """The one file that was written, which the output must name."""
    (path,) = Path().iterdir()
    assert path.name in output
    with Image.open(path) as image:
        return np.asarray(image)


@pytest.mark.parametrize("path", sorted(DOCS.glob("examples/*.py")), ids=lambda path: path.stem)
def test_an_example_is_short_and_does_without_the_app(path):
    source = path.read_text(encoding="utf-8")
    assert len(source.splitlines()) <= MOST_LINES[path.stem]
    assert "ddpm_np.app" not in source


def test_new_layer_passes_the_check_and_its_bug_does_not():
    *right, buggy_dx = numbers("relative error #", run("new_layer"))
    assert len(right) == 3 and max(right) < 1e-6 and buggy_dx > 1e-2


def test_swiss_roll_samples_lie_on_the_roll_along_all_its_length():
    output = run("swiss_roll")
    assert numbers("of the roll: #%", output)[0] > 85  # of noise, a tenth would
    assert numbers("has from #%", output)[0] > 2.5  # an even share is 5
    assert picture(output).std() > 0


@pytest.mark.example
def test_own_loop_learns_to_put_something_bright_on_a_dark_ground():
    output = run("own_loop")
    assert numbers("loss #", output)[-1] < 0.3  # it starts at 1
    tiles = picture(output)[2:, 2:].reshape(4, 58, 8, 58).swapaxes(1, 2)[..., :56, :56]
    assert tiles[..., 20:36, 20:36].mean() > tiles[..., :4].mean() + 40


@pytest.mark.example
def test_classifier_guidance_gives_the_class_asked_for():
    output = run("classifier_guidance")
    guided, unguided = numbers("asked for in #%", output)
    assert guided > 55 and unguided < 30  # chance is 10
    assert picture(output).std() > 0


@pytest.mark.example
def test_text_to_image_follows_its_captions():
    output = run("text_to_image")
    seen, unseen = numbers("all right in #%", output)
    assert seen > 55 and unseen > 25  # chance is 0.6, or 17 if the colours are right
    assert picture(output).shape[-1] == 3


def test_the_tutorial_is_small():
    assert (DOCS / "tutorial.ipynb").stat().st_size < 10**6


@pytest.mark.example
def test_the_tutorial_runs_and_shows_its_pictures(monkeypatch):
    import nbclient
    import nbformat

    def pictures():
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
        return sum("image/png" in output.get("data", {}) for output in outputs)

    monkeypatch.setenv("TUTORIAL_STEPS", "40")
    monkeypatch.setenv("PYTHONPATH", str(DOCS.parent))
    notebook = nbformat.read(DOCS / "tutorial.ipynb", as_version=4)
    saved = pictures()
    nbclient.execute(notebook, timeout=1200)
    assert pictures() == saved > 0
    printed = [output.get("text", "") for c in notebook.cells for output in c.get("outputs", [])]
    before, after = numbers("loss #\n", "".join(printed))[:2]
    assert after < before  # the one step against the gradient
