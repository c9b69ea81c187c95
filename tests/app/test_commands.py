import json
import os
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ddpm_np
from ddpm_np.app.request import Request
from ddpm_np.backends.cpu.fast_cpu import CpuOps
from ddpm_np.nn.config import UNetConfig
from tests.helpers import ROOT, TINY_FLAGS, blobs, command, refusal

ONE_LEVEL = UNetConfig((8, 8), 1, (16,), 1, (), 2)


def test_the_two_front_doors():
    def run(script, flags):
        line = [sys.executable, ROOT / script, *flags.split()]
        return subprocess.run(line, capture_output=True, text=True, check=True)

    trained = run("train.py", f"--max-steps 3 {TINY_FLAGS}")
    assert "3/3 steps" in trained.stderr and "\r" not in trained.stderr and not trained.stdout
    (folder,) = Path("runs").iterdir()
    assert f"newest run, {folder}" in run("sample.py", "--steps 20").stderr
    (samples,) = Path("samples").glob("*/samples.npz")
    assert np.load(samples)["arr_0"].shape == (16, 8, 8, 1)


def test_the_run_folder(tiny_run):
    pictures = {"data", "loss", "nearest", "samples", "preview_0000015", "preview_0000030"}
    names = {"checkpoint.npz", "log.csv", "held_out.csv", ".lock"} | {
        f"{name}.png" for name in pictures
    }
    assert {path.name for path in tiny_run.iterdir()} == names
    assert all(np.asarray(Image.open(tiny_run / f"{name}.png")).std() > 9 for name in pictures)
    log = np.genfromtxt(tiny_run / "log.csv", delimiter=",", names=True)
    assert log.dtype.names == ("step", "loss", "lr", "grad_norm", "seconds")
    assert log["step"].tolist() == list(range(1, 41)) and log["loss"][-1] < log["loss"][0]


def test_the_samples_folder(tiny_run):
    assert command(f"sample --model '{tiny_run}' --out out --num-samples 5 --batch-size 2") == 0
    images = np.load("out/samples.npz")["arr_0"]
    files = [np.asarray(Image.open(path)) for path in sorted(Path("out/images").iterdir())]
    assert images.dtype == np.uint8 and (images[..., 0] == files).all()
    assert (images == ddpm_np.load(tiny_run).sample(5, batch_size=2)).all()
    assert sorted(os.listdir("out")) == ["grid.png", "images", "samples.npz"]


@pytest.mark.parametrize(("steps", "count"), [(1, 1), (12, 11)])
def test_a_trajectory_is_drawn_and_changes_no_sample(tiny_run, steps, count):
    flags = f"--model '{tiny_run}' --steps {steps} --num-samples {count} --batch-size 3"
    assert (
        command(f"sample {flags} --out a --trajectory") == command(f"sample {flags} --out b") == 0
    )
    assert (np.load("a/samples.npz")["arr_0"] == np.load("b/samples.npz")["arr_0"]).all()
    assert Image.open("a/trajectory.gif").n_frames == steps + 1
    assert Image.open("a/trajectory.png").width == 2 + 66 * min(11, steps + 1)


def test_interpolation_takes_images_of_any_size_and_mode(tiny_run):
    Image.new("RGB", (50, 30), "white").save("a.jpg")
    Image.new("L", (4, 4)).save("b.png")
    assert (
        command(f"sample --model '{tiny_run}' --out o --interpolate a.jpg b.png --num-samples 4")
        == 0
    )
    brightness = np.load("o/samples.npz")["arr_0"].mean(axis=(1, 2, 3))
    assert brightness[0] > brightness[-1] and Image.open("o/interpolation.png").width == 2 + 6 * 66


def test_evaluate_prints_one_json_object(tiny_run, capsys):
    np.save("held_out.npy", blobs(30, seed=1))
    assert (
        command(f"evaluate --model '{tiny_run}' --data held_out.npy --num-images 20 --out o") == 0
    )
    result = json.loads(capsys.readouterr().out)
    assert result.keys() >= {"bits_per_dim", "standard_error", "prior", "rate", "distortion"}
    assert result["num_images"] == 20 and 0 < result["standard_error"] < result["bits_per_dim"]
    t, rate, error = np.loadtxt("o/rate_distortion.csv", delimiter=",", skiprows=1).T
    assert (np.diff(t) < 0).all() and (np.diff(rate) >= 0).all() and error[-1] < error[0]
    assert Path("o/rate_distortion.png").exists()


def test_a_dry_run_estimates_and_leaves_room_for_the_real_one(capsys):
    assert command(f"train --dry-run --out run --max-steps 3 {TINY_FLAGS}") == 0
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("3,968 images", "s a step", "GB"))
    assert sorted(os.listdir("run")) == ["data.png", "plan.txt"]
    assert command(f"train --out run --max-steps 3 {TINY_FLAGS}") == 0


def test_an_interrupted_sampling_run_keeps_its_finished_images(tiny_run, monkeypatch):
    generate = Request.generate

    def until_the_third_batch(self, indices, watch):
        if indices.start == 4:
            raise KeyboardInterrupt
        return generate(self, indices, watch)

    monkeypatch.setattr(Request, "generate", until_the_third_batch)
    assert command(f"sample --model '{tiny_run}' --out out --steps 2 --batch-size 2") == 130
    assert os.listdir("out") == ["images"] and len(os.listdir("out/images")) == 4


def test_the_newest_run_is_the_default(tiny_run, capsys):
    for name, seconds in (("a", 1), ("b", 3), ("c", 2)):
        shutil.copytree(tiny_run, f"runs/{name}")
        os.utime(f"runs/{name}/checkpoint.npz", (seconds, seconds))
    assert command("sample --steps 1") == 0 and str(Path("runs/b")) in capsys.readouterr().err


def test_nothing_is_overwritten(tiny_run, capsys, monkeypatch):
    monkeypatch.setattr("time.strftime", lambda layout: "same-second")
    assert [command(f"sample --model '{tiny_run}' --steps 1") for _ in range(2)] == [0, 0]
    assert sorted(os.listdir("samples")) == ["same-second", "same-second_2"]
    Path("mine.txt").write_text("precious")
    for line in ("train", f"sample --model '{tiny_run}'", f"export --model '{tiny_run}'"):
        for out in ("samples", "mine.txt"):
            assert "already exists" in refusal(capsys, f"{line} --out {out}")
    assert Path("mine.txt").read_text() == "precious"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "required"),
        ("paint", "paint"),
        ("train --stepz 3", "--stepz"),
        ("train --preset huge", "cifar10"),
        ("train --max-steps 0", "--max-steps"),
        ("train --max-steps 1e3", "--max-steps"),
        ("train --batch-size -1", "--batch-size"),
        ("train --lr nan", "--lr"),
        ("train --ema-decay 1", "--ema-decay"),
        ("train --dropout 1", "--dropout"),
        ("train --save-every 0", "--save-every"),
        ("train --seed -1", "--seed"),
        ("train --threads 0", "--threads"),
        ("train --width 9", "--width"),
        ("train --multipliers 1,0", "--multipliers"),
        ("train --multipliers a", "--multipliers"),
        ("train --attention 16", "[28, 14, 7]"),
        ("train --timesteps 5", "--timesteps"),
        ("train --image-size big", "N or HxW"),
        ("train --image-size 27", "--image-size 26x26 or 28x28"),
        ("train --predict mean", "--loss vlb"),
        ("train --max-minutes 0", "--max-minutes"),
        ("train --image-size 5000", "from 1 to 2048"),
        ("train --width 1024 --multipliers 4,4,4 --blocks 8", "over the limit"),
        ("train --minutes 0", "--minutes"),
        ("train --minutes 1 --max-steps 5", "not both"),
        ("train --hold-out 4096", "from 0 to 4095"),
        ("train --optimizer sgd", "muon"),
        ("sample --model RUN --strength 0.5", "--edit"),
        ("sample --model RUN --edit a.png --strength 2", "--strength"),
        ("train --resume", "train one first"),
        ("train --resume nowhere", "nowhere"),
        ("train --predict x0 --loss vlb", "--predict v"),
        ("train --data nowhere", "nowhere"),
        ("train --data .", "no image files"),
        ("train --out foreign.npz/run", "--out"),
        ("sample", "train one first"),
        ("sample --model nowhere", "nowhere"),
        ("sample --model runs/typo", "runs/typo"),
        ("sample --model .", "checkpoint.npz"),
        ("sample --model foreign.npz", "not a ddpm_np checkpoint"),
        ("sample --model RUN --steps 51", "from 1 to 50"),
        ("sample --model RUN --steps 0", "from 1 to 50"),
        ("sample --model RUN --num-samples 0", "--num-samples"),
        ("sample --model RUN --eta 1", "--sampler ddim"),
        ("sample --model RUN --sampler ddim --eta 2", "--eta"),
        ("sample --model RUN --sampler ddim --variance large", "--eta"),
        ("sample --model RUN --noise foreign.npz", "--noise"),
        ("sample --model RUN --noise wrong.npy", "N x 8 x 8 x 1"),
        ("sample --model RUN --interpolate a.png b.png", "a.png"),
        ("evaluate --model RUN", "--data"),
        ("evaluate --model RUN --data wrong.npy --num-images 0", "--num-images"),
    ],
)
def test_a_mistake_gives_one_line_and_leaves_nothing(tiny_run, capsys, line, cause):
    np.savez("foreign.npz", x=1)
    np.save("wrong.npy", np.zeros((2, 1, 8, 8)))
    assert cause in refusal(capsys, line.replace("RUN", f"'{tiny_run}'"))
    assert sorted(os.listdir()) == ["foreign.npz", "wrong.npy"]


def test_check_passes_and_can_fail(monkeypatch, capsys):
    monkeypatch.setattr(import_module("ddpm_np.app.check"), "NETWORKS", {"one": ONE_LEVEL})
    assert command("check --device cpu") == 0 and "BLAS" in capsys.readouterr().out
    monkeypatch.setattr(CpuOps, "pixel_sums", lambda self, x: x.sum(axis=(0, 1)) * 1.001)
    assert command("check --device cpu") == 1 and "FAILED" in capsys.readouterr().out
