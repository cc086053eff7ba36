"""A self-contained HTML page of examples as the model sees them."""

import base64
import html
import io
import itertools
import math
from collections.abc import Iterator

import numpy as np
from einops import rearrange
from jaxtyping import Float, UInt8
from PIL import Image

from omni_jax.batch import MERGE
from omni_jax.config import OmniConfig, VisionConfig
from omni_jax.data.dataset import Dataset
from omni_jax.data.lazy import read_items
from omni_jax.data.survey import Survey
from omni_jax.inputs.audio import SAMPLE_RATE
from omni_jax.inputs.example import Clip, Example, Grid, Span
from omni_jax.inputs.processor import Processor

_SPANS_DRAWN = 16  # of one example
_LOSSLESS_PIXELS = 2**17  # a page of full-sized photographs would be 100 MB as PNG
_HEAD = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><title>Examples as the model sees them</title>
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font-family: sans-serif; max-width: 70em; margin: 2em auto; padding: 0 1em; color: #111; background: #fff }
pre { white-space: pre-wrap; overflow-wrap: anywhere; background: #f5f5f5; padding: 1em }
mark { background: #c8f0c0 }
b { color: #23a }
img { max-width: 100%; vertical-align: middle; border: 1px solid #999 }
small { color: #555 }
</style></head><body>
<h1>Examples as the model sees them</h1>
<p>Supervised text is <mark>marked</mark>, and control tokens are <b>bold</b>.</p>
"""


def preview_page(dataset: Dataset, processor: Processor, found: Survey, count: int) -> str:
    parts = [_HEAD, f"<pre>{html.escape(str(found))}</pre>"]
    for index in _varied(found, count):
        example = dataset[index]
        sizes = dataset.blame(index, f"{len(example):,} tokens, {example.loss_mask.sum():,} supervised")
        parts += [
            f"<h2>{html.escape(str(example.id))}</h2>",
            f"<p>{html.escape(sizes)}{', shrunk to fit' * (index in found.shrunk)}</p>",
            f"<pre>{''.join(_pieces(example, processor))}</pre>",
        ]
    return "\n".join([*parts, "</body></html>\n"])


def _varied(found: Survey, count: int) -> list[int]:
    """The first of each combination of modalities, and of the shrunk, in turn."""
    turns = itertools.zip_longest(found.shrunk, *found.modalities.values())
    chosen = (index for turn in itertools.islice(turns, count) for index in turn if index is not None)
    return sorted(list(dict.fromkeys(chosen))[:count])


def _pieces(example: Example, processor: Processor) -> Iterator[str]:
    controls, done = set(processor.tokenizer.controls.values()), 0

    def text(end: int) -> Iterator[str]:
        tokens = zip(example.token_ids[done:end].tolist(), example.loss_mask[done:end].tolist(), strict=True)
        for supervised, run in itertools.groupby(tokens, lambda token: token[1]):
            yield "<mark>" * supervised
            for is_control, ids in itertools.groupby((id_ for id_, _ in run), controls.__contains__):
                escaped = html.escape(processor.decode(ids))
                yield f"<b>{escaped}</b>" if is_control else escaped
            yield "</mark>" * supervised

    for number, span in enumerate(example.spans):
        yield from text(span.start)
        yield _media(span, processor.config, drawn=number < _SPANS_DRAWN)
        done = span.start + span.tokens
    yield from text(len(example))


def _media(span: Span, config: OmniConfig, *, drawn: bool) -> str:
    item = span.item
    if isinstance(item, Clip):
        size = f"{item.samples / SAMPLE_RATE:.2f} s"
        pictures = [_spectrogram(mel) for mel in read_items([item], config)] if drawn else []
    else:
        assert config.vision
        size = f"{item.grid.columns * config.vision.patch_size} x {item.grid.rows * config.vision.patch_size}"
        pictures = list(_frames(read_items([item], config)[0], item.grid, config.vision)) if drawn else []
    return "".join(map(_image_element, pictures)) + f"<small>[{size}, {span.tokens:,} tokens]</small>"


def _frames(
    patches: Float[np.ndarray, "patches values"], grid: Grid, config: VisionConfig
) -> UInt8[np.ndarray, "frames height width 3"]:
    """The very values that the tower is given, put back together."""
    sizes = {"down": grid.rows // MERGE, "i": MERGE, "j": MERGE, "y": config.patch_size, "x": config.patch_size}
    frames = rearrange(patches, "(down across i j) (f c y x) -> f (down i y) (across j x) c", c=3, **sizes)
    return (255 * (frames * config.pixel_std + config.pixel_mean)).round().clip(0, 255).astype(np.uint8)


def _spectrogram(mel: Float[np.ndarray, "frames bands"]) -> UInt8[np.ndarray, "bands frames"]:
    return (128 + 48 * mel.T[::-1]).clip(0, 255).astype(np.uint8)


def _image_element(picture: UInt8[np.ndarray, "height width *channels"]) -> str:
    file, kind = io.BytesIO(), "png" if math.prod(picture.shape[:2]) <= _LOSSLESS_PIXELS else "jpeg"
    Image.fromarray(picture).save(file, kind, quality=90)
    return f'<img alt="" src="data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}">'
