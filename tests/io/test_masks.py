import numpy as np
import pytest
from PIL import Image

from ddpm_np import UserError
from ddpm_np.io.given import read_image, read_mask

IMAGE = np.random.default_rng(0).integers(256, size=(8, 12, 3), dtype=np.uint8)
HOLE = np.zeros((8, 12), bool)
HOLE[2:4, 3:9] = True


def masks():
    grey, zero = HOLE.astype(np.uint8) * 255, np.zeros(HOLE.shape, np.uint8)
    yield "bits.png", Image.fromarray(HOLE)
    yield "ones.png", Image.fromarray(HOLE.astype(np.uint8))
    yield "deep.png", Image.fromarray(HOLE.astype(np.uint16) * 65535)
    yield "palette.gif", Image.fromarray(grey).convert("P")
    yield "red.png", Image.fromarray(np.dstack([grey, zero, zero]))
    yield "strokes.png", Image.fromarray(np.dstack([~zero, ~zero, ~zero, grey]))
    yield "erased.png", Image.fromarray(np.dstack([zero, zero, zero, ~grey]))
    yield "erased_photo.png", Image.fromarray(np.dstack([IMAGE, ~grey]))
    yield "faint_strokes.png", Image.fromarray(np.dstack([~zero, grey // 3]))
    yield "large.jpg", Image.fromarray(grey.repeat(30, axis=0).repeat(30, axis=1)).convert("CMYK")
    yield "stretched.png", Image.fromarray(grey.repeat(3, axis=0))


@pytest.mark.parametrize(("name", "mask"), list(masks()))
def test_masks_as_people_save_them(name, mask):
    mask.save(name)
    assert (read_mask(name, IMAGE, (8, 12))[..., 0] == HOLE).all()


def test_a_mask_is_cropped_with_its_image_and_a_thin_stroke_survives():
    photo, mask = np.zeros((400, 800, 3), np.uint8), np.zeros((400, 800), np.float32)
    mask[120, 200:300] = 1
    assert np.argwhere(read_mask(mask, photo, (8, 8))[..., 0]).tolist() == [[2, 0], [2, 1]]
    with pytest.raises(UserError, match="outside the centre"):
        read_mask(np.roll(mask, -150, axis=1), photo, (8, 8))


@pytest.mark.parametrize(
    ("paint", "opaque"),
    [(0, HOLE), (IMAGE, HOLE), (255, ~HOLE), (255 * np.roll(HOLE, 3, axis=0)[..., None], ~HOLE)],
    ids=["black on clear", "a cut-out", "erased from white", "both drawn and erased"],
)
def test_a_mask_that_can_be_read_two_ways_is_refused(paint, opaque):
    pixels = np.dstack([np.broadcast_to(paint, IMAGE.shape), 255 * opaque]).astype(np.uint8)
    with pytest.raises(UserError, match="ambiguous"):
        read_mask(pixels, IMAGE, (8, 12))


@pytest.mark.parametrize("grey", [0, 255])
def test_a_given_image_may_be_flat_or_the_start_of_an_animation(grey):
    flat = Image.new("L", (12, 8), grey)
    flat.save("a.gif", save_all=True, append_images=[Image.fromarray(IMAGE)])
    for source in (flat, "a.gif"):
        assert (read_image(source, IMAGE.shape) == grey).all()
