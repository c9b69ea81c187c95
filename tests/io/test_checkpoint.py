import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import ddpm_np
from ddpm_np.io.checkpoint import VECTORS, load_checkpoint, save_checkpoint
from ddpm_np.nn.unet import UNet


def changed_copy(run, change):
    arrays = dict(np.load(run / "checkpoint.npz"))
    header = json.loads(arrays.pop("header").item())
    change(header, arrays)
    np.savez("changed.npz", header=json.dumps(header), **arrays)
    return "changed.npz"


def test_it_holds_the_settings_both_weights_and_adam(tiny_run):
    header, vectors = load_checkpoint(tiny_run / "checkpoint.npz", *VECTORS)
    assert (header.step, header.unet.widths, header.diffusion.timesteps) == (
        40,
        (8, 16),
        50,
    )
    assert vectors["m"].any() and vectors["v"].max() > 0 and (vectors["v"] >= 0).all()
    assert (vectors["ema"] != vectors["params"]).any()
    assert (ddpm_np.load(tiny_run, device="cpu").params == vectors["ema"]).all()
    assert (ddpm_np.load(tiny_run, device="cpu", ema=False).params == vectors["params"]).all()
    with np.load(tiny_run / "checkpoint.npz", allow_pickle=False) as archive:
        assert {archive[name].dtype.kind for name in archive} == {"f", "U"}


@pytest.mark.parametrize("version", ["version_1", "version_2", "version_3"])
def test_a_released_checkpoint_opens_whole_and_resumes(version):
    fixtures = Path(__file__).parents[1] / "fixtures"
    expected = np.load(fixtures / f"{version}_expected.npz")
    for ema in (True, False):
        output = ddpm_np.load(fixtures / version, device="cpu", ema=ema).predict(expected["x"], 7)
        np.testing.assert_allclose(output, expected["ema" if ema else "raw"], atol=1e-5)
    shutil.copytree(fixtures / version, "run")
    resumed = ddpm_np.train(resume="run", max_steps=31, device="cpu")
    np.testing.assert_allclose(resumed.predict(expected["x"], 7), expected["resumed"], atol=1e-4)


def test_a_failed_save_leaves_the_old_checkpoint_whole(tiny_run, tmp_path, monkeypatch):
    path = Path(shutil.copy(tiny_run / "checkpoint.npz", tmp_path))
    before, (header, vectors) = path.read_bytes(), load_checkpoint(path, *VECTORS)

    def full_disk(file, **arrays):
        file.write(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(np, "savez", full_disk)
    with pytest.raises(OSError):
        save_checkpoint(path, header, UNet(header.unet).layout, vectors)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda h, a: h.update(version=99), "version 99; upgrade"),
        (lambda h, a: h["plan"]["unet"].update(widths=[8, 24]), "should be"),
        (lambda h, a: h["plan"]["unet"].update(blocks=10**9), "--blocks"),
        (lambda h, a: h["plan"].pop("diffusion"), "damaged"),
        (lambda h, a: a.pop("ema/conv_in.bias"), "conv_in.bias"),
        (lambda h, a: a["ema/conv_in.bias"].fill(np.nan), "NaN"),
        (lambda h, a: a.update({"ema/conv_in.bias": np.array([print] * 8)}), "damaged"),
    ],
)
def test_a_wrong_checkpoint_is_explained(tiny_run, change, message):
    with pytest.raises(ddpm_np.UserError, match=f"changed.npz.*{message}"):
        ddpm_np.load(changed_copy(tiny_run, change))


def test_a_cut_checkpoint_is_explained(tiny_run):
    whole = (tiny_run / "checkpoint.npz").read_bytes()
    for length in (0, 3, 1000, len(whole) - 1):
        Path("cut.npz").write_bytes(whole[:length])
        with pytest.raises(ddpm_np.UserError, match="cut short"):
            ddpm_np.load("cut.npz")


def test_a_run_with_offset_noise_goes_on_without_it_and_says_so_once(capsys):
    def as_version_2(header, arrays):
        header["plan"]["recipe"]["offset_noise"] = 0.3

    Path("run").mkdir()
    fixture = Path(__file__).parents[1] / "fixtures" / "version_2"
    shutil.move(changed_copy(fixture, as_version_2), "run/checkpoint.npz")
    for steps, times_said in ((31, 1), (32, 0)):
        ddpm_np.train(resume="run", max_steps=steps, device="cpu")
        assert capsys.readouterr().err.count("offset noise") == times_said
