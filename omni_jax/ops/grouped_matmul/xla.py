"""The grouped products as loops over tiles of rows. A group with no rows is never read."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from omni_jax.ops.grouped_matmul.tiles import row_tiles

# Given the result so far, a group, its tile's first row, which of the tile's rows to use, and whether the group may
# have been visited before.
type Visit = Callable[[Array, Array, Array, Bool[Array, "tile 1"], bool], Array]

# In average groups. Every tile pays for a pass over its matrix, so most groups should take one, of a size that fits.
TILE_SIZES = (0.4, 1.15, 2.5, 6.0)
_LARGEST_AVERAGE = 512  # beyond this the pass over the matrix no longer counts
_SMALL_MATRIX = 2**16  # below this, more sizes cost more to compile than they save


def _tile_sizes(rows: int, groups: int, matrix_size: int) -> list[int]:
    average = min(rows / groups, _LARGEST_AVERAGE)
    sizes = (math.ceil(average * share) for share in (TILE_SIZES if matrix_size >= _SMALL_MATRIX else (1,)))
    # On a CPU, one or two rows take longer than four.
    return sorted({min(rows, 4 if size <= 4 else size + -size % 8) for size in sizes})


def _for_tiles(visit: Visit, result: Array, group_sizes: Array, rows: int, matrix_size: int) -> Array:
    """Fold `visit` over tiles that cover every group, in a loop for each size. Only the largest repeats in a group."""
    sizes = _tile_sizes(rows, len(group_sizes), matrix_size)
    tiles = row_tiles(group_sizes, rows, sizes[-1])

    def step(size: int, chosen: Array, turn: Array, result: Array) -> Array:
        index = chosen[turn]
        first = jnp.minimum(tiles.start[index], rows - size)
        row = first + jnp.arange(size)[:, None]
        in_use = (row >= tiles.start[index]) & (row < tiles.stop[index])
        return visit(result, tiles.group[index], first, in_use, size == sizes[-1])

    filled = tiles.stop - tiles.start
    for smaller, size in zip([0, *sizes], sizes, strict=False):
        fits = (filled > smaller) & (filled <= size)
        result = jax.lax.fori_loop(0, fits.sum(), partial(step, size, *jnp.nonzero(fits, size=len(fits))), result)
    return result


def rows_by_weight(
    rows: Float[Array, "rows k"],
    weight: Float[Array, "groups _ _"],
    group_sizes: Int[Array, " groups"],
    transpose: bool,
) -> Float[Array, "rows n"]:
    """`weight` is [groups, n, k] with `transpose`, and [groups, k, n] without."""

    def visit(result: Array, group: Array, first: Array, in_use: Array, _: bool) -> Array:
        matrix = weight[group].astype(rows.dtype)
        product = jax.lax.dynamic_slice_in_dim(rows, first, len(in_use)) @ (matrix.T if transpose else matrix)
        product = jnp.where(in_use, product, jax.lax.dynamic_slice_in_dim(result, first, len(in_use)))
        return jax.lax.dynamic_update_slice_in_dim(result, product, first, 0)

    # Any filler serves. With a constant one, XLA would make every layer's buffer at the start of the step.
    result = jnp.full((len(rows), weight.shape[1 if transpose else 2]), rows[0, 0])
    return _for_tiles(visit, result, group_sizes, len(rows), math.prod(weight.shape[1:]))


def rows_by_rows(
    left: Float[Array, "rows m"], right: Float[Array, "rows n"], group_sizes: Int[Array, " groups"], dtype: DTypeLike
) -> Float[Array, "groups m n"]:
    def visit(result: Array, group: Array, first: Array, in_use: Array, again: bool) -> Array:
        tiles = (jnp.where(in_use, jax.lax.dynamic_slice_in_dim(side, first, len(in_use)), 0) for side in (left, right))
        product = jnp.einsum("rm,rn->mn", *tiles, preferred_element_type=jnp.float32)
        return jax.lax.dynamic_update_index_in_dim(result, result[group] + product if again else product, group, 0)

    result = jnp.zeros((len(group_sizes), left.shape[1], right.shape[1]))
    return _for_tiles(visit, result, group_sizes, len(left), math.prod(result.shape[1:])).astype(dtype)
