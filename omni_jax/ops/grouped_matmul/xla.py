"""The grouped products as loops over tiles of rows. A group with no rows takes no time."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from omni_jax.ops.costs import noting
from omni_jax.ops.grouped_matmul.tiles import row_tiles
from omni_jax.ops.linear import linear

# Given the result so far, a few tiles' groups and rows, and whether a group may have several tiles. An index past the
# end stands for no group or no row.
type Visit = Callable[[Array, Int[Array, " tiles"], Int[Array, "tiles size"], bool], Array]

# In average groups. Every tile pays for a pass over its matrix, so most groups should take one, of a size that fits.
TILE_SIZES = (0.3, 0.65, 1.15, 1.8, 3.0)
_PAIRED = 256  # tiles up to this size go two at a time: one is too little work to split over cores
_LARGEST_AVERAGE = 512  # beyond this the pass over the matrix no longer counts
_SMALL_MATRIX = 2**16  # below this, more sizes cost more to compile than they save


def _tile_sizes(rows: int, groups: int, matrix_size: int) -> list[int]:
    average = min(rows / groups, _LARGEST_AVERAGE)
    sizes = (math.ceil(average * share) for share in (TILE_SIZES if matrix_size >= _SMALL_MATRIX else (1,)))
    # On a CPU, two rows take as long as four.
    return sorted({min(rows, size if size == 1 else 4 if size <= 4 else size + -size % 8) for size in sizes})


def _for_tiles(visit: Visit, result: Array, group_sizes: Array, rows: int, matrix_size: int) -> Array:
    """Fold `visit` over tiles that cover every group, in a loop for each size. Only the largest repeats in a group."""
    sizes = _tile_sizes(rows, len(group_sizes), matrix_size)
    tiles = row_tiles(group_sizes, rows, sizes[-1])
    filled, count = tiles.stop - tiles.start, len(tiles.start)
    average = rows / len(group_sizes)

    def step(size: int, turns: Int[Array, "turns tiles"], turn: Array, result: Array) -> Array:
        group, start, stop = (
            values.at[turns[turn]].get(mode="fill", fill_value=none)
            for values, none in ((tiles.group, len(group_sizes)), (tiles.start, 0), (tiles.stop, 0))
        )
        row = start[:, None] + jnp.arange(size)
        return visit(result, group, jnp.where(row < stop[:, None], row, rows), size == sizes[-1])

    for smaller, size in zip([0, *sizes], sizes, strict=False):
        together = 2 if size <= _PAIRED else 1
        fits = (filled > smaller) & (filled <= size)
        turns = jnp.flatnonzero(fits, size=count + -count % together, fill_value=count).reshape(-1, together)
        at_even_routing = (
            len(group_sizes) * math.ceil(average / size) if smaller < min(average, sizes[-1]) <= size else 0
        )
        with noting(turns=math.ceil(at_even_routing / together)):
            result = jax.lax.fori_loop(0, -(-fits.sum() // together), partial(step, size, turns), result)
    return result


def rows_by_weight(
    rows: Float[Array, "rows k"],
    weight: Float[Array, "groups _ _"],
    group_sizes: Int[Array, " groups"],
    transpose: bool,
) -> Float[Array, "rows n"]:
    """`weight` is [groups, n, k] with `transpose`, and [groups, k, n] without."""

    def visit(result: Array, groups: Array, places: Array, _: bool) -> Array:
        matrices, tiles = weight.at[groups].get(mode="clip").astype(rows.dtype), rows.at[places].get(mode="clip")
        return result.at[places].set(linear(tiles, matrices) if transpose else tiles @ matrices, mode="drop")

    # Any filler serves. With a constant one, XLA would make every layer's buffer at the start of the step.
    result = jnp.full((len(rows), weight.shape[1 if transpose else 2]), rows[0, 0])
    return _for_tiles(visit, result, group_sizes, len(rows), math.prod(weight.shape[1:]))


def rows_by_rows(
    left: Float[Array, "rows m"], right: Float[Array, "rows n"], group_sizes: Int[Array, " groups"], dtype: DTypeLike
) -> Float[Array, "groups m n"]:
    def visit(result: Array, groups: Array, places: Array, again: bool) -> Array:
        tiles = (side.at[places].get(mode="fill", fill_value=0) for side in (left, right))
        products = jnp.einsum("trm,trn->tmn", *tiles, preferred_element_type=jnp.float32)
        return result.at[groups].add(products, mode="drop") if again else result.at[groups].set(products, mode="drop")

    result = jnp.zeros((len(group_sizes), left.shape[1], right.shape[1]))
    return _for_tiles(visit, result, group_sizes, len(left), math.prod(result.shape[1:])).astype(dtype)
