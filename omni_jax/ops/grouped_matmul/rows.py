"""How the GPU kernels treat a block that holds rows of several groups."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from omni_jax.ops.hopper import ALIGNMENT
from omni_jax.ops.mma import publish

type Ref = Any

DECODING_ROWS = 64  # up to this many, a product is bound by reading the weights
_MASKED_COLUMNS = 64  # pass through registers at once


def pad_rows(array: Float[Array, "rows width"], at_least: int) -> Float[Array, "padded width"]:
    return jnp.pad(array, ((0, max(at_least - len(array), -len(array) % ALIGNMENT)), (0, 0)))


def store_rows(
    copy: Callable[[Ref, Ref], None],
    source: Ref,
    target: Ref,
    first: Array,
    start: Array,
    stop: Array,
    columns: pl.Slice,
) -> None:
    """`source` begins at row `first`. A copy's size is static, so there is one for each binary digit of the count."""
    start = jnp.maximum(start, first)
    count = jnp.maximum(jnp.minimum(stop, first + source.shape[0]) - start, 0)
    for digit in range(source.shape[0].bit_length()):
        size = 1 << digit
        row = start + (count & (size - 1))
        parts = source.at[pl.ds(row - first, size)], target.at[pl.ds(row, size), columns]
        pl.when((count & size) != 0)(partial(copy, *parts))


def keep_rows(block: Ref, start: Array, stop: Array, layout: Any = plgpu.Layout.WGMMA) -> None:
    """Zero the other rows, in shared memory."""
    for column in range(0, block.shape[1], _MASKED_COLUMNS):
        part = block.at[:, column : column + _MASKED_COLUMNS]
        row = plgpu.broadcasted_iota(jnp.int32, part.shape, 0, layout=layout)
        part[...] = jnp.where((row >= start) & (row < stop), plgpu.load(part, layout=layout), 0)
    publish()
