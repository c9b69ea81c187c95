import os
import re
import shlex
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ddpm_np import UserError, load_data
from ddpm_np.io import datasets
from ddpm_np.io.datasets import BUNDLED, load_held_out, require_contrast

PIXELS = np.random.default_rng(0).integers(256, size=(5, 8, 10, 3), dtype=np.uint8)


def put(name, image, **options):
    path = Path("data", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)
    return path


def test_the_bundled_images():
    data = load_data()
    assert data.images.shape == (4096, 28, 28, 1) and BUNDLED.stat().st_size < 2_000_000
    assert data.class_names[data.labels[0]] == "ankle-boot" and np.bincount(data.labels).min() > 350


def test_a_folder_in_path_order_with_classes_and_clutter():
    for name, pixels in zip(
        ["a/1.PNG", "a/2.bmp", "b/deep/0.tiff", "b/z.png"], PIXELS, strict=False
    ):
        put(name, pixels)
    for clutter in ("a/._1.png", "__MACOSX/a/1.png", ".ipynb_checkpoints/1.png"):
        put(clutter, PIXELS[4])
    Path("data/Thumbs.db").write_text("x")
    if sys.platform != "win32":  # there a link needs special rights
        os.symlink("..", "data/b/loop")
    data = load_data("data")
    assert (data.images == PIXELS[:4]).all()
    assert (data.labels.tolist(), data.class_names) == ([0, 0, 1, 1], ["a", "b"])


def test_default_size_and_channels():
    put("grey-as-rgb.png", PIXELS[0, ..., :1].repeat(3, axis=2))
    assert load_data("data").images.shape == (1, 8, 10, 1) and load_data("data").labels is None
    put("other-size.png", Image.new("RGB", (20, 20), "red"))
    assert load_data("data").images.shape == (2, 32, 32, 3)
    assert load_data("data", image_size="6x4", channels=1).images.shape == (2, 6, 4, 1)
    assert load_data(np.zeros((1, 65, 65), np.uint8), channels=3).images.shape == (1, 32, 32, 3)


def test_the_centre_is_kept():
    pixels = np.zeros((100, 300), np.uint8)
    pixels[:, 80:220] = 200
    assert (load_data(put("wide.png", pixels)).images == 200).all()


def test_exif_orientation():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert (load_data(put("a.png", np.rot90(PIXELS[0]), exif=exif)).images == PIXELS[0]).all()


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparency_shows_white(mode):
    image = Image.new(mode, (8, 8), 0)
    assert (
        load_data(put("a.png", image, **{"transparency": 0} if mode == "P" else {})).images == 255
    ).all()


def test_palette_and_cmyk_keep_their_colour():
    orange = Image.new("RGB", (90, 90), (255, 102, 0))
    put("a.gif", orange.convert("P"))
    put("b.jpg", orange.convert("CMYK"))
    assert abs(load_data("data").images - np.array([255, 102, 0])).max() <= 2


@pytest.mark.parametrize("white", [4095, 65535])
def test_deep_images_share_one_scale(white):
    put("bright.png", np.full((4, 4), white, np.uint16))
    put("dark.tif", np.full((4, 4), white // 5, np.uint16))
    assert load_data("data").images[:, 0, 0, 0].tolist() == [255, 51]


def test_a_float_image_of_unclear_range_is_skipped_and_named(capsys):
    put("a.tif", np.full((4, 4), 0.2, np.float32))
    put("angles.tif", np.full((4, 4), -3.14, np.float32))
    put("b.png", np.full((4, 4), 65535, np.uint16))
    assert load_data("data").images[:, 0, 0, 0].tolist() == [51, 255]
    assert "angles.tif: its values run from" in capsys.readouterr().err


def test_naming_the_default_size_changes_no_pixel():
    """Resuming names the size, and must find the same data."""
    rng = np.random.default_rng(0)
    put("photo.jpg", rng.integers(256, size=(600, 700, 3), dtype=np.uint8))
    put("deep.png", rng.integers(4096, size=(40, 50), dtype=np.uint16))
    put("small.png", PIXELS[0])
    assert (load_data("data").images == load_data("data", 32, 3).images).all()


def test_unreadable_files_are_named_and_counted(capsys):
    good = put("good.png", PIXELS[0])
    Path("data/cut.png").write_bytes(good.read_bytes()[:100])
    Path("data/phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    assert len(load_data("data").images) == 1
    message = capsys.readouterr().err
    assert "1 of 2" in message and "cut.png" in message
    assert "unsupported: 1 .heic; left out as unreadable: 1 .png" in load_data("data").summary
    good.unlink()
    with pytest.raises(UserError, match="no image could be read"):
        load_data("data")


@pytest.mark.parametrize(
    "array",
    [
        PIXELS,
        PIXELS / 255,
        PIXELS / 127.5 - 1,
        PIXELS.astype(np.float32),
        PIXELS.astype(np.int64),
        PIXELS.astype(np.uint16) * 257,
        PIXELS.transpose(0, 3, 1, 2),
        np.concatenate([PIXELS / 255, np.ones((5, 8, 10, 1))], axis=3),
        np.concatenate([PIXELS, np.full_like(PIXELS[..., :1], 255)], axis=3),
    ],
)
def test_array_layouts_and_ranges(array):
    np.save("a.npy", array)
    assert (load_data("a.npy").images == PIXELS).all() and (load_data(array).images == PIXELS).all()


@pytest.mark.parametrize("keys", [("images", "labels"), ("x_train", "y_train"), ("arr_0", "arr_1")])
def test_npz_names(keys):
    np.savez("a.npz", **dict(zip(keys, (PIXELS[..., 0], [2, 0, 1, 1, 0]), strict=True)))
    data = load_data("a.npz")
    assert (data.images == PIXELS[..., :1]).all() and data.labels.tolist() == [2, 0, 1, 1, 0]


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (PIXELS / 40 - 3, "black and white are unclear"),
        (PIXELS * np.nan, "NaN"),
        (PIXELS[0], "one colour image"),
        (PIXELS.reshape(5, -1), "its shape is"),
        (PIXELS[:0], "its shape is"),
        (np.zeros((2, 8, 8, 7)), "no axis of 1, 3 or 4 channels"),
        (np.tanh(np.random.default_rng(0).normal(size=(5, 4, 8, 8))), "fourth channel"),
        (np.dstack([PIXELS[0], PIXELS[1, ..., 0]])[None] / 255, "fourth channel"),
        (np.array([print]), "plain numbers"),
    ],
)
def test_bad_arrays_are_explained(array, message):
    np.savez("a.npz", images=array)
    with pytest.raises(UserError, match=f"a.npz.*{message}"):
        load_data("a.npz")


def fill(counts):
    for folder, count in counts.items():
        for i in range(count):
            put(f"{folder}/{i}.png", PIXELS[i % 5])


@pytest.mark.parametrize("layout", ["{0}/{1}", "pets/v1/{0}/{1}", "{1}/{0}", "{0}/{0}/{1}"])
@pytest.mark.parametrize(
    "names",
    [
        "train val test",
        "Training VALID Testing",
        "training_set validation test_set",
        "seg_train seg_val seg_test",
        "train2017 val2017 test_stg1",
    ],
)
def test_split_folders(names, layout):
    counts = zip(names.split(), (4, 1, 2), strict=True)
    fill({layout.format(name, pet): n for name, n in counts for pet in ("cat", "dog")})
    found = load_data("data"), load_held_out("data", 8, 1), load_data("data", split="test")
    assert [len(data.images) for data in found] == [8, 2, 4]
    assert all(data.class_names == ["cat", "dog"] for data in found)
    assert re.search("train split, not validation or test.* 6 .png", found[0].summary)


def test_classes_that_only_sound_like_splits():
    fill({"bus": 1, "test_tube": 1, "train": 1})
    assert load_data("data").class_names == ["bus", "test_tube", "train"]
    assert load_held_out("data", 8, 1) is None


def test_held_out_images_are_few_and_never_those_trained_on(monkeypatch, capsys):
    fill({"val": 1, "test/a": 5, "test/b": 5})
    Path("data/test/a/0.png").write_text("damaged")
    monkeypatch.setattr(datasets, "HELD_OUT_FILES", 4)
    assert len(load_data("data").images) == 1
    assert load_held_out("data", 8, 1).labels.tolist() == [0, 1, 1] and not capsys.readouterr().err
    np.save("a.npy", PIXELS)
    np.savez("a.npz", x_test=PIXELS)
    for source in (None, PIXELS, "a.npy", "a.npz", "data/test"):
        assert load_held_out(source, 8, 1) is None


def test_its_own_output_is_not_data():
    fill({".": 2, "samples/2026-01-02_030405/images": 1, "drawn/images": 1})
    for name in ("run/data.png", "dry/data.png", "drawn/grid.png", "bits/rate_distortion.png"):
        put(name, PIXELS[4])
    for name in ("run/checkpoint.npz", "dry/plan.txt", "bits/result.json"):
        Path("data", name).touch()
    put("icons/grid.png", PIXELS[2])
    data = load_data("data")
    assert (data.images == PIXELS[:3]).all() and "own output: 5" in data.summary


def test_a_runs_previews_are_not_data(tiny_run):
    with pytest.raises(UserError, match="a run's folder"):
        load_data(tiny_run)


def test_a_samples_folder_gives_its_samples():
    fill({"images": 3})
    put("grid.png", PIXELS[4])
    assert (load_data("data").images == PIXELS[:3]).all()
    np.savez("data/samples.npz", PIXELS[:3], [1, 0, 1], class_names=["a", "b"])
    for source in ("data", "data/samples.npz", "data/images"):
        assert (load_data(source).images == PIXELS[:3]).all()
    assert load_data("data").class_names == ["a", "b"]


@pytest.mark.parametrize(
    "array",
    [
        PIXELS / 255_000,
        PIXELS / 255 * 20,
        PIXELS // 4,
        PIXELS // 16 + 120,
        np.concatenate([np.full_like(PIXELS, 255), PIXELS[..., :1]], axis=3),
        np.concatenate([PIXELS[:1], *[PIXELS // 16] * 5]),
        np.broadcast_to(np.uint8([255, 0, 0]), PIXELS.shape),
    ],
    ids=["faint", "to 20", "14 bits", "grey", "white icons", "one bright", "red"],
)
def test_blank_images_load_but_are_not_trained_on(array):
    with pytest.raises(UserError, match="blank"):
        require_contrast(load_data(load_data(array)))


def test_sparse_or_flat_images_that_differ_have_contrast():
    require_contrast(load_data(PIXELS > 250))
    require_contrast(load_data(np.repeat([40, 200], 32).reshape(4, 4, 4)))


@pytest.mark.parametrize("suffix", ["tif", "gif", "png"])
def test_every_frame_of_a_stack_but_one_of_an_animation_among_others(suffix):
    first, *rest = map(Image.fromarray, PIXELS[..., 0])
    path = put(f"a.{suffix}", first, save_all=True, append_images=rest)
    assert np.array_equal(load_data(path).images, PIXELS[..., :1])
    put("b.png", first)
    data = load_data("data")
    count, note = (6, "5 from multi-frame") if suffix == "tif" else (2, "1 cut to the first frame")
    assert len(data.images) == count and note in data.summary


def test_a_photos_further_frames_are_not_images():
    first, second = map(Image.fromarray, PIXELS[:2])
    path = put("a.jpg", first, format="MPO", save_all=True, append_images=[second])
    assert len(load_data(path).images) == 1


def test_an_odd_exif_tag_beside_the_orientation():
    turned, text_for_a_number = (0x112, 3, 1, b"\6"), (0x11A, 2, 3, b"72")
    tags = b"".join(struct.pack("<HHI4s", *tag) for tag in (turned, text_for_a_number))
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    data = load_data(put("a.jpg", PIXELS[0], exif=exif))
    expected = load_data(put("b.jpg", PIXELS[0])).images
    assert np.array_equal(data.images, np.rot90(expected, -1, (1, 2)))
    assert "resized" not in data.summary


def test_the_summary_says_what_was_done_and_survives_another_load():
    put("cover.png", Image.new("RGBA", (128, 32)))
    for name in ("train.csv", "a.raf", "b.RAF"):
        Path("data", name).touch()
    data = load_data("data")
    assert data.summary == (
        "1 image of 32x32x1; read from data; left out as unsupported: 2 .raf, 1 .csv; "
        "1 with transparency shown white; resized from 32x128 to 32x32, cropping up to 75%"
    )
    assert load_data(data).summary == data.summary
    assert load_data(data, 24).summary.endswith("75%; resized from 32x32 to 24x24")
    rows = load_data(np.linspace(0, 1, 256).reshape(2, 1, 128)).summary
    assert "read as 0..1; resized from 1x128 to 32x32, cropping up to 99%" in rows


def test_numbers_sort_as_numbers_and_wrappers_are_no_classes():
    fill({"all/10": 1, "all/2": 1, "all/9": 1})
    data = load_data("data")
    assert (data.labels.tolist(), data.class_names) == ([2, 0, 1], ["2", "9", "10"])
    put("all/stray.png", PIXELS[0])
    data = load_data(load_data("data"))
    assert data.labels is None and "stray.png" in data.why_no_labels


def test_one_hot_labels_are_read_and_others_explained():
    np.savez("a.npz", images=PIXELS, labels=np.eye(3)[[2, 0, 1, 1, 0]])
    assert load_data("a.npz").labels.tolist() == [2, 0, 1, 1, 0]
    np.savez("a.npz", images=PIXELS, labels=np.ones((5, 3)))
    assert "(5, 3)" in load_data("a.npz").why_no_labels


def test_class_names_may_be_bytes():
    names = np.array([b"cat", "é".encode()])
    np.savez("a.npz", images=PIXELS, labels=names[[0, 1, 1, 0, 0]])
    np.savez("b.npz", images=PIXELS, labels=[0, 1, 1, 0, 0], class_names=names)
    assert load_data("a.npz").class_names == load_data("b.npz").class_names == ["cat", "é"]


def test_a_list_of_images_of_several_sizes_is_explained():
    with pytest.raises(UserError, match="of one size"):
        load_data([PIXELS[0], PIXELS[1, :4]])


def test_an_archive_is_to_be_unpacked():
    Path("images.zip").touch()
    with pytest.raises(UserError, match="unpack"):
        load_data("images.zip")


def test_the_command_for_one_npy_an_image_works():
    for i, pixels in enumerate(PIXELS):
        np.save(f"{i}.npy", pixels)
    with pytest.raises(UserError) as refused:
        load_data(".")
    arguments = shlex.split(str(refused.value).partition(": python ")[2])
    subprocess.run([sys.executable, *arguments], check=True)
    assert (load_data("all.npy").images == PIXELS).all()


def test_a_small_npy_is_copied():
    np.save("a.npy", PIXELS)
    data = load_data("a.npy")
    np.save("a.npy", PIXELS[:1, ::-1])
    data.require_unchanged()
    assert (data.images == PIXELS).all()


@pytest.mark.parametrize("given", [str, lambda path: np.load(path, "r"), load_data])
def test_a_large_npy_is_mapped_and_a_change_noticed(given, monkeypatch):
    monkeypatch.setattr(datasets, "COPIED_BYTES", 0)
    np.save("a.npy", PIXELS.transpose(0, 3, 1, 2).copy())
    os.utime("a.npy", (1e9, 1e9))
    data = load_data(given("a.npy"))
    data.require_unchanged()
    with open("a.npy", "r+b") as file:
        file.write(b"x")
    with pytest.raises(UserError, match=r"a\.npy was changed"):
        data.require_unchanged()
