"""The grouped products as a loop over tiles of rows. A group with no rows is never read."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

type Visit = Callable[[Array, Array, Array, Bool[Array, "tile 1"]], Array]


def _tile_rows(rows: int, groups: int) -> int:
    """About an average group: a smaller tile reads each matrix more often, a larger one is mostly waste."""
    return 1 if rows <= groups // 4 else min(rows, 512, -(-rows // groups // 8) * 8 or 4)


def _for_tiles(visit: Visit, result: Array, group_sizes: Array, rows: int, tile: int) -> Array:
    """Fold `visit(result, group, first_row, rows_in_group)` over tiles that cover every group."""
    stops, tiles = jnp.cumsum(group_sizes), -(-group_sizes // tile)
    most = min(rows, rows // tile + len(group_sizes))
    groups = jnp.repeat(jnp.arange(len(group_sizes)), tiles, total_repeat_length=most)
    starts = (stops - group_sizes)[groups] + (jnp.arange(most) - (jnp.cumsum(tiles) - tiles)[groups]) * tile

    def step(index: Array, result: Array) -> Array:
        first = jnp.minimum(starts[index], rows - tile)
        row = first + jnp.arange(tile)[:, None]
        return visit(result, groups[index], first, (row >= starts[index]) & (row < stops[groups[index]]))

    return jax.lax.fori_loop(0, tiles.sum(), step, result)


def rows_by_weight(
    rows: Float[Array, "rows k"],
    weight: Float[Array, "groups _ _"],
    group_sizes: Int[Array, " groups"],
    transpose: bool,
) -> Float[Array, "rows n"]:
    """`weight` is [groups, n, k] with `transpose`, and [groups, k, n] without."""
    tile = _tile_rows(len(rows), len(weight))

    def visit(result: Array, group: Array, first: Array, in_group: Array) -> Array:
        matrix = weight[group].astype(rows.dtype)
        product = jax.lax.dynamic_slice_in_dim(rows, first, tile) @ (matrix.T if transpose else matrix)
        product = jnp.where(in_group, product, jax.lax.dynamic_slice_in_dim(result, first, tile))
        return jax.lax.dynamic_update_slice_in_dim(result, product, first, 0)

    result = jnp.zeros((len(rows), weight.shape[1 if transpose else 2]), rows.dtype)
    return _for_tiles(visit, result, group_sizes, len(rows), tile)


def rows_by_rows(
    left: Float[Array, "rows m"], right: Float[Array, "rows n"], group_sizes: Int[Array, " groups"], dtype: DTypeLike
) -> Float[Array, "groups m n"]:
    tile = _tile_rows(len(left), len(group_sizes))

    def visit(result: Array, group: Array, first: Array, in_group: Array) -> Array:
        tiles = (jnp.where(in_group, jax.lax.dynamic_slice_in_dim(side, first, tile), 0) for side in (left, right))
        product = jnp.einsum("rm,rn->mn", *tiles, preferred_element_type=jnp.float32)
        return jax.lax.dynamic_update_index_in_dim(result, result[group] + product, group, 0)

    result = jnp.zeros((len(group_sizes), left.shape[1], right.shape[1]))
    return _for_tiles(visit, result, group_sizes, len(left), tile).astype(dtype)
