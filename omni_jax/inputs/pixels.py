"""Resize, normalise and cut a picture into patches, in one pass.

The resize is antialiased bicubic in float32 with its overshoot kept. Its weights are a band, so each square of patches
is two small matrix products, and only a strip of the picture is ever held as floats.
"""

import functools
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from jaxtyping import Float, Int, Real

from omni_jax.batch import MERGE
from omni_jax.config import VisionConfig
from omni_jax.inputs.example import Grid, round_up

RESIZING_THREADS = 2
# OpenBLAS keeps a product of up to this many multiplications in the calling thread. Its own threads would spin on the
# cores that other files and frames need.
_UNTHREADED = 2**18


def _cubic(distance: Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
    """Keys' kernel with a = -0.5."""
    x = np.minimum(np.abs(distance), 2)
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)


@functools.lru_cache(maxsize=64)
def _bands(
    size: int, blocks: int, side: int
) -> tuple[Int[np.ndarray, "blocks taps"], Float[np.ndarray, "blocks taps side"]]:
    """For each block of `side` outputs along one axis, the inputs that it reads and their weights."""
    scale = size / (blocks * side)
    stretch = max(scale, 1.0)
    centres = (np.arange(blocks * side).reshape(blocks, 1, side) + 0.5) * scale - 0.5
    taps = min(size, math.ceil((side - 1) * scale + 4 * stretch) + 1)
    first = np.clip(np.ceil(centres[:, 0, :1] - 2 * stretch).astype(int), 0, size - taps)
    inputs = first + np.arange(taps)
    weights = _cubic(((inputs[:, :, None] - centres) / stretch).astype(np.float32))
    return inputs, weights / weights.sum(axis=1, keepdims=True)


def to_patches(
    picture: Real[np.ndarray, "height width 3"], grid: Grid, config: VisionConfig, threads: int = RESIZING_THREADS
) -> Float[np.ndarray, "patches values"]:
    """Patches of a picture with values from 0 to 255: square by square, each (channel, y, x)."""
    height, width, _ = picture.shape
    patch, side = config.patch_size, MERGE * config.patch_size
    down, across = grid.rows // MERGE, grid.columns // MERGE
    rows, row_weights = _bands(height, down, side)
    columns, column_weights = _bands(width, across, side)
    std = np.repeat(np.array(config.pixel_std, np.float32), patch**2)
    gain, shift = 1 / (255 * std), np.repeat(np.array(config.pixel_mean, np.float32), patch**2) / std

    patches = np.empty((down, across, MERGE, MERGE, 3, patch, patch), np.float32)
    taps = rows.shape[1]
    piece = max(1, _UNTHREADED // (taps * side * 16)) * 16

    def fill(lines: range) -> None:
        strip = np.zeros((taps, round_up(3 * width, piece)), np.float32)
        pieces = strip.reshape(taps, -1, piece).transpose(1, 2, 0)
        for line in lines:
            strip[:, : 3 * width].reshape(taps, width, 3)[...] = picture[rows[line, 0] : rows[line, -1] + 1]
            by_column = (pieces @ row_weights[line]).reshape(-1, side)[: 3 * width].reshape(width, 3 * side)
            squares = by_column[columns].transpose(0, 2, 1) @ column_weights
            patches[line] = squares.reshape(across, 3, MERGE, patch, MERGE, patch).transpose(0, 2, 4, 1, 3, 5)
            values = patches[line].reshape(-1, config.patch_values)
            values *= gain
            values -= shift

    with ThreadPoolExecutor(threads) as pool:
        list((pool.map if threads > 1 else map)(fill, (range(first, down, threads) for first in range(threads))))
    return patches.reshape(grid.patches, config.patch_values)
