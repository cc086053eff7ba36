import io

import numpy as np
import pytest
from einops import rearrange
from PIL import Image, ImageOps

from omni_jax.inputs.example import Grid
from omni_jax.inputs.image import image_grid, image_size, read_image, shrink_grid
from omni_jax.inputs.pixels import to_patches
from tests.inputs.media import RELEASED_CONFIG

VISION = RELEASED_CONFIG.vision
NOISE = np.random.default_rng(0).integers(0, 256, (32, 64, 3), np.uint8)


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("width", "height", "tokens"),
    [
        *[(224, 224, 256), (512, 512, 256), (64, 32, 276), (528, 528, 289), (640, 480, 300), (1000, 500, 512)],
        *[(1280, 720, 920), (1920, 1080, 2040), (4000, 3000, 3300), (4096, 4096, 3306), (3000, 40, 381), (1, 1, 256)],
        (48, 16, 276),  # odd whole numbers of patches gain one, which a ceiling would not give
    ],
)
def test_grids_follow_dynamic_resolution(width, height, tokens):
    assert image_grid(height, width, VISION).patches == 4 * tokens


@pytest.mark.parametrize("grid", [Grid(114, 116), Grid(24, 46), Grid(2, 6252), Grid(6252, 2)])
def test_a_shrunk_grid_is_close_under_its_budget(grid):
    small = shrink_grid(grid, 1024)
    assert 900 <= small.patches <= 1024
    assert small.rows % 2 == small.columns % 2 == 0


@pytest.mark.parametrize(("height", "width"), [(64, 96), (1, 1), (23, 41), (500, 333), (40, 900)])
def test_pixels_equal_a_float_bicubic_resize_in_square_order(height, width):
    picture = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    planes = [Image.fromarray(plane.astype(np.float32)) for plane in picture.transpose(2, 0, 1)]
    resized = np.stack([plane.resize((96, 64), Image.Resampling.BICUBIC) for plane in planes], axis=-1)
    normalised = (resized / 255 - VISION.pixel_mean) / VISION.pixel_std
    expected = rearrange(normalised, "(h i y) (w j x) c -> (h w i j) (c y x)", i=2, j=2, y=16, x=16)
    np.testing.assert_allclose(to_patches(picture, Grid(4, 6), VISION), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_orientation_applies_to_both_size_and_pixels(kind):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        file = saved(Image.fromarray(NOISE), kind, exif=exif)
        assert image_size(file) == ((64, 32) if orientation > 4 else (32, 64))
        np.testing.assert_array_equal(read_image(file), ImageOps.exif_transpose(Image.open(io.BytesIO(file))))


def test_transparency_lies_on_white():
    marks = np.zeros((1, 2, 4), np.uint8)
    marks[0, 0, 3] = 255
    palette = Image.fromarray(np.array([[0, 1]], np.uint8), "P")
    palette.putpalette([0] * 6)
    for file in (saved(Image.fromarray(marks)), saved(palette, transparency=1)):
        assert read_image(file).tolist() == [[[0] * 3, [255] * 3]]


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_a_16_bit_ramp_is_kept(kind):
    ramp = np.arange(256, dtype=np.uint16).reshape(16, 16)
    np.testing.assert_array_equal(read_image(saved(Image.fromarray(ramp * 257), kind)), np.dstack([ramp] * 3))
