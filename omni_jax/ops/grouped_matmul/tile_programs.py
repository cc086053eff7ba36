"""The grouped products with one program for each tile of the result, in Pallas Mosaic GPU.

How a tile is summed depends on the chip, and is the method `sum_products` of its `Tiling`. No block may reach past an
array's edge, so the last tile of an axis slides back over its neighbour, and stores only what is its own.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from omni_jax.ops import mma
from omni_jax.ops.grouped_matmul.rows import DECODING_ROWS, keep_rows, pad_rows, store_rows
from omni_jax.ops.grouped_matmul.tiles import RowTiles, row_tiles
from omni_jax.ops.hopper import ALIGNMENT

type Ref = Any

PART_COLUMNS = 64  # are stored at once; every width is a multiple
_SKEW = 8  # spare columns, which put the rows of a buffer in different banks of shared memory


class Sum(NamedTuple):
    """How to make one tile of the result."""

    shape: tuple[int, int]
    steps: Array | int
    operands: tuple[Ref, Ref]
    block_shapes: tuple[Any, Any]
    corners: tuple[Callable[[Array], Any], Callable[[Array], Any]]  # of each step's blocks
    factors: Callable[[Array, Ref, Ref], tuple[Ref, Ref]]  # given the step and its blocks: [m, depth] and [depth, n]
    store: Callable[[Array, int], None]  # given PART_COLUMNS of the float32 tile, and the first's index

    def blocks(self, **options: Any) -> list[Any]:
        places = zip(self.block_shapes, self.corners, strict=True)
        return [mma.block(shape, corner, jnp.bfloat16, **options) for shape, corner in places]


class Tiling(Protocol):
    @property
    def rows(self) -> int: ...
    @property
    def columns(self) -> int: ...  # 128 or 256
    @property
    def depth(self) -> int: ...  # of one step along the summed axis; 32 or 64

    def sum_products(self, tile: Sum) -> None: ...


class Blocks(NamedTuple):
    training: Tiling
    decoding: Tiling


def _slid(index: Array, size: int, limit: int, unit: int) -> Array:
    """Where a span of `size` begins that would begin at `index`, but must end by `limit`."""
    return pl.multiple_of(jnp.minimum(index, limit - size), unit)


def _tile_columns(tiling: Tiling, width: int) -> int:
    return min(tiling.columns, width - width % 128)


def _copy(source: Ref, target: Ref) -> None:
    if source.shape[0] > 1:
        target[...] = source[...]
    else:  # fewer values than threads, which takes a layout that repeats them
        mma.store(target.at[0], plgpu.load(source.at[0], layout=plgpu.Layout.WGMMA.reduce(1), optimized=False))


def _store(
    target: Ref, corner: tuple[Array, Array], rows: tuple[Array, Any], own_column: Array, part: Array, column: int
) -> None:
    """Of the tile at `corner`, keep the range `rows`, and the columns from `own_column` on."""

    def through(buffer: Ref) -> None:
        staging = buffer.at[:, :PART_COLUMNS]
        mma.store(staging, part.astype(target.dtype))
        store_rows(_copy, staging, target, corner[0], *rows, pl.ds(corner[1] + column, PART_COLUMNS))

    buffer = plgpu.SMEM((len(part), PART_COLUMNS + _SKEW), target.dtype)
    pl.when(corner[1] + column >= own_column)(lambda: pl.run_scoped(through, buffer))


def rows_by_weight(
    rows: Float[Array, "rows k"],
    weight: Float[Array, "groups _ _"],
    group_sizes: Int[Array, " groups"],
    transpose: bool,
    blocks: Blocks,
) -> Float[Array, "rows n"]:
    """`weight` is [groups, n, k] with `transpose`, and [groups, k, n] without."""
    (count, depth), width = rows.shape, weight.shape[1 if transpose else 2]
    tiling = blocks.decoding if count <= DECODING_ROWS else blocks.training
    columns, order = _tile_columns(tiling, width), -1 if transpose else 1

    def body(rows: Ref, weight: Ref, tiles: RowTiles, result: Ref) -> None:
        index = jax.lax.axis_index("row_tile")
        first = _slid(tiles.first[index], tiling.rows, rows.shape[0], ALIGNMENT)
        own_column = jax.lax.axis_index("column_tile") * columns
        first_column = _slid(own_column, columns, width, PART_COLUMNS)

        @pl.when(index < tiles.used[0])
        def _() -> None:
            tile = Sum(
                shape=(tiling.rows, columns),
                steps=depth // tiling.depth,
                operands=(rows, weight.at[tiles.group[index]]),
                block_shapes=((tiling.rows, tiling.depth), (tiling.depth, columns)[::order]),
                corners=(
                    lambda step: (first, step * tiling.depth),
                    lambda step: (step * tiling.depth, first_column)[::order],
                ),
                factors=lambda _, left, right: (left, right.T if transpose else right),
                store=partial(
                    _store, result, (first, first_column), (tiles.start[index], tiles.stop[index]), own_column
                ),
            )
            tiling.sum_products(tile)

    rows, tiles = pad_rows(rows, tiling.rows), row_tiles(group_sizes, count, tiling.rows, ALIGNMENT)
    grid = {"row_tile": len(tiles.first), "column_tile": pl.cdiv(width, columns)}
    kernel = mma.launch(body, "rows_by_weight", jax.ShapeDtypeStruct((len(rows), width), rows.dtype), grid)
    return kernel(rows, weight.astype(rows.dtype), tiles)[:count]


def rows_by_rows(
    left: Float[Array, "rows m"],
    right: Float[Array, "rows n"],
    group_sizes: Int[Array, " groups"],
    dtype: DTypeLike,
    blocks: Blocks,
) -> Float[Array, "groups m n"]:
    groups, height, width = len(group_sizes), left.shape[1], right.shape[1]
    tiling = blocks.training
    columns = _tile_columns(tiling, width)

    def body(left: Ref, right: Ref, edges: Ref, result: Ref) -> None:
        group = jax.lax.axis_index("group")
        own_top = jax.lax.axis_index("row_tile") * tiling.rows
        top = _slid(own_top, tiling.rows, height, PART_COLUMNS)
        own_column = jax.lax.axis_index("column_tile") * columns
        first_column = _slid(own_column, columns, width, PART_COLUMNS)
        start, stop = edges[group], edges[group + 1]
        first = start - jax.lax.rem(start, ALIGNMENT)

        def row(step: Array) -> Array:
            return _slid(first + step * tiling.depth, tiling.depth, left.shape[0], ALIGNMENT)

        def factors(step: Array, left: Ref, right: Ref) -> tuple[Ref, Ref]:
            # A block that slid back repeats rows of the step before.
            own_start, own_stop = jnp.maximum(start, first + step * tiling.depth) - row(step), stop - row(step)

            @pl.when((own_start > 0) | (own_stop < tiling.depth))
            def _() -> None:
                for block in (left, right):  # both, since the rows after the last group may hold NaN
                    keep_rows(block, own_start, own_stop, mma.sum_layout(row_warps=2))

            return left.T, right

        tile = Sum(
            shape=(tiling.rows, columns),
            steps=jnp.where(stop > start, pl.cdiv(stop - first, tiling.depth), 0),
            operands=(left, right),
            block_shapes=((tiling.depth, tiling.rows), (tiling.depth, columns)),
            corners=(lambda step: (row(step), top), lambda step: (row(step), first_column)),
            factors=factors,
            store=partial(_store, result.at[group], (top, first_column), (own_top, height), own_column),
        )
        tiling.sum_products(tile)

    grid = {"group": groups, "row_tile": pl.cdiv(height, tiling.rows), "column_tile": pl.cdiv(width, columns)}
    kernel = mma.launch(body, "rows_by_rows", jax.ShapeDtypeStruct((groups, height, width), dtype), grid)
    edges = jnp.cumulative_sum(group_sizes, include_initial=True)
    return kernel(pad_rows(left, tiling.depth), pad_rows(right, tiling.depth), edges)
