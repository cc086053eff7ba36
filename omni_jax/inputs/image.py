"""Still images: the dynamic-resolution grid, and reading a file as a viewer would show it."""

import math
import struct
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import IO, Any

import numpy as np
from jaxtyping import Real, UInt8
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.TiffImagePlugin import TiffImageFile

from omni_jax.batch import MERGE, PATCHES_PER_TOKEN
from omni_jax.config import VisionConfig
from omni_jax.inputs.example import Grid
from omni_jax.inputs.source import Source, reading

MAX_PIXELS = 128_000_000
MAX_ASPECT = 10_000
_HUGE_PIXELS = 32_000_000
_STRIP_PIXELS = 2**17  # few enough to stay in cache
_ONE_HUGE_IMAGE = threading.Lock()
# What each EXIF orientation needs: the sideways ones a transpose, and then these flips.
_SIDEWAYS = (5, 6, 7, 8)
_FLIPPED_AXES = {2: (1,), 3: (0, 1), 4: (0,), 6: (1,), 7: (0, 1), 8: (0,)}
_PREVIEW_OR_MASK, _WHITE_IS_ZERO = 0b101, 0  # values of a TIFF's tags
_CAMERA_WHITES = (2**10 - 1, 2**12 - 1, 2**14 - 1)  # in 16-bit samples
_OVERSHOOT = 0.25  # of white; resizing and sharpening leave floats a little outside their range

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is the limit here


def image_grid(height: int, width: int, config: VisionConfig, images: int = 1) -> Grid:
    """The released processor's grid for one of a chat's `images` images."""
    budget = max(PATCHES_PER_TOKEN * (config.processor_context - 4), config.min_patches * images)
    budget = max(min(budget, config.max_patches or budget), config.min_patches)
    # Not a ceiling: ties go to the even number, so an odd whole number of patches gains one.
    grid = _scale_down(Grid(*(round(side / config.patch_size + 0.5) for side in (height, width))), budget)
    if grid.patches < config.min_patches < budget:
        growth = math.sqrt(config.min_patches / grid.patches)
        grid = Grid(*(math.ceil(growth * side) for side in grid))
    return _whole_squares(grid, budget)


def shrink_grid(grid: Grid, budget: int) -> Grid:
    """A grid of about the same shape within `budget` patches."""
    if grid.patches <= budget:
        return grid
    longest = max(MERGE, budget // PATCHES_PER_TOKEN * MERGE)  # for a sliver, whose short side cannot shrink
    return Grid(*(min(side, longest) for side in _whole_squares(_scale_down(grid, budget), budget)))


def _scale_down(grid: Grid, budget: int) -> Grid:
    factor = min(1.0, math.sqrt(budget / grid.patches))
    return Grid(*(max(1, math.floor(factor * side)) for side in grid))


def _whole_squares(grid: Grid, budget: int) -> Grid:
    def even(side: int, other: int) -> int:
        if side % MERGE == 0:
            return side
        return side + 1 if (side + 1) * other <= budget else max(MERGE, side - 1)

    rows = even(grid.rows, grid.columns)
    return Grid(rows, even(grid.columns, rows))


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow turns these itself
        return 1
    try:
        # The PNG plug-in's own getexif decodes the whole image.
        return Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, struct.error):  # viewers ignore a damaged EXIF block
        return 1


def _identify(file: str | IO[bytes]) -> Image.Image:
    try:
        return Image.open(file)
    except UnidentifiedImageError:
        import pillow_heif  # only HEIC photos need it

        pillow_heif.register_heif_opener()
        return Image.open(file)


def _pages(image: Image.Image) -> int:
    """An animation's frames are no pages. Nor are a TIFF's previews and masks, which are marked as subfiles."""
    if image.format == "HEIF":
        return getattr(image, "n_frames", 1)
    if not (isinstance(image, TiffImageFile) and image.is_animated):
        return 1
    pages = 1
    for number in range(1, image.n_frames):
        image.seek(number)
        pages += not image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & _PREVIEW_OR_MASK
    image.seek(0)
    return pages


@contextmanager
def _open(source: Source) -> Iterator[Image.Image]:
    with reading(source) as file, _identify(file) as image:
        if image.height * image.width > MAX_PIXELS:
            raise ValueError(f"it has {image.height * image.width:,} pixels, and the limit is {MAX_PIXELS:,}")
        if max(image.size) > MAX_ASPECT * min(image.size):
            raise ValueError(f"it is {image.width:,} x {image.height:,}, and the limit is {MAX_ASPECT:,} to 1")
        if image.format == "EPS":
            raise ValueError("it is a PostScript program; convert it to PNG")
        if (pages := _pages(image)) > 1:
            raise ValueError(f"it is a {image.format} of {pages:,} pages; give each page as an image of its own")
        yield image


def image_size(source: Source) -> tuple[int, int]:
    """Height and width when upright, from the header."""
    with _open(source) as image:
        return image.size if _orientation(image) in _SIDEWAYS else (image.height, image.width)


def read_image(source: Source) -> Real[np.ndarray, "height width 3"]:
    """Upright RGB from 0 to 255, with transparency on white."""
    with _open(source) as image, _ONE_HUGE_IMAGE if image.height * image.width > _HUGE_PIXELS else nullcontext():
        orientation = _orientation(image)
        image.load()
        picture = _deep_grey(image) if image.mode.startswith(("I", "F")) else _by_strips(image, _on_white)
        image.close()  # frees its pixels before the next huge image is let in
    picture = picture.transpose(1, 0, 2) if orientation in _SIDEWAYS else picture
    return np.flip(picture, _FLIPPED_AXES.get(orientation, ()))


def _by_strips(image: Image.Image, convert: Callable[[Image.Image], np.ndarray]) -> np.ndarray:
    """Converting a whole scan would hold several copies of it."""
    rows = max(1, _STRIP_PIXELS // image.width)
    if rows >= image.height:
        return convert(image)
    for top in range(0, image.height, rows):
        strip = convert(image.crop((0, top, image.width, min(top + rows, image.height))))
        if top == 0:
            whole = np.empty((image.height, *strip.shape[1:]), strip.dtype)
        whole[top : top + rows] = strip
    return whole


def _on_white(image: Image.Image) -> UInt8[np.ndarray, "height width 3"]:
    if image.has_transparency_data:
        layer = image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _deep_grey(image: Image.Image) -> Real[np.ndarray, "height width 3"]:
    """Grey of more than 8 bits, which Pillow's conversion would clip at 255."""
    grey = _by_strips(image, lambda strip: np.array(strip, np.float32))
    if not np.isfinite(grey).all():
        raise ValueError("it has pixels that are not finite")
    tags = image.tag_v2 if isinstance(image, TiffImageFile) else {}
    darkest, brightest = grey.min(), grey.max()
    white, overshoot = _white(image.mode, tags, brightest), _OVERSHOOT if image.mode == "F" else 0
    if darkest < -overshoot * white or brightest > (1 + overshoot) * white:
        raise ValueError(f"its pixels run from {darkest:g} to {brightest:g}, so its white is unknown")
    if "transparency" in image.info:
        grey[grey == image.info["transparency"]] = white
    if tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:  # Pillow inverts only up to 8 bits
        np.subtract(white, grey, out=grey)
    grey /= white / 255
    return np.broadcast_to(grey.clip(0, 255, out=grey)[..., None], (*grey.shape, 3))


def _white(mode: str, tiff_tags: Mapping[int, Any], brightest: float) -> int:
    """Pillow stretches other formats' integers to 16 bits, but leaves a TIFF's as they are stored."""
    if mode == "F":  # floats and 32-bit integers state no range, so it is the smaller usual one if that holds them
        return 1 if brightest <= 1 + _OVERSHOOT else 255
    (bits,) = tiff_tags.get(ExifTags.Base.BitsPerSample, (16,))
    if bits == 32:
        return 255 if brightest <= 255 else 65535
    (stated,) = tiff_tags.get(ExifTags.Base.MaxSampleValue, (0,))
    if stated >= brightest and stated in _CAMERA_WHITES:
        return stated
    is_signed = bool(tiff_tags) and mode == "I"
    return 2 ** (bits - is_signed) - 1
