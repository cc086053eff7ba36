"""The grouped products for Hopper, in Pallas Mosaic GPU.

The libraries' kernels either want a transposed copy of the weights or mask rows by multiplying, which lets NaN through.
Here each multiprocessor walks over tiles of the result: one warpgroup loads, and two multiply 64 rows of the tile each.
A load past an array's edge gives zeros, so a tile need not divide a width.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from omni_jax.ops.grouped_matmul.rows import DECODING_ROWS, keep_rows, pad_rows, store_rows
from omni_jax.ops.grouped_matmul.tiles import RowTiles, row_tiles
from omni_jax.ops.hopper import ALIGNMENT, MULTIPLIERS, WARPGROUP_ROWS, launch, pipeline, swizzled

type Ref = Any


class Tiling(NamedTuple):
    columns: int  # of the result; a multiple of 64, at most 256
    depth: int  # of one step along the summed axis; a multiple of 64
    stages: int  # steps in flight


class Blocks(NamedTuple):
    training: Tiling
    decoding: Tiling


# 192 columns divide 2688 and waste 3% of 1856. The stages fill shared memory. Decoding is bound by reading the weights,
# so its narrow tiles put every multiprocessor to work on a few experts.
BLOCKS = {
    "default": Blocks(Tiling(columns=192, depth=64, stages=4), Tiling(columns=64, depth=64, stages=8)),
    "wide": Blocks(Tiling(columns=256, depth=64, stages=3), Tiling(columns=128, depth=64, stages=5)),
    "narrow": Blocks(Tiling(columns=128, depth=64, stages=5), Tiling(columns=64, depth=128, stages=4)),
}
_TILE_ROWS = MULTIPLIERS * WARPGROUP_ROWS
_PART_COLUMNS = 64  # pass through registers or a store buffer at once


class _Tile(NamedTuple):
    """How to make one tile of the result."""

    steps: Array | int
    specs: tuple[plgpu.BlockSpec, plgpu.BlockSpec]
    operands: tuple[Ref, Ref]
    accumulate: Callable[[Array, Ref, Ref, Ref], None]  # given the step, the sum, and a block of each operand
    store: Callable[[Ref, int], None]  # given some of a warpgroup's columns in shared memory, and the first's index


def _block(shape: tuple[Any, ...], index: Callable[[Array], tuple[Any, ...]]) -> plgpu.BlockSpec:
    return plgpu.BlockSpec(shape, index, transforms=swizzled(shape[1], jnp.bfloat16))


def _copy_out(source: Ref, target: Ref) -> None:
    plgpu.copy_smem_to_gmem(source, target, commit_group=False)


def _own_rows() -> pl.Slice:
    return pl.ds(jax.lax.axis_index("warpgroup") * WARPGROUP_ROWS, WARPGROUP_ROWS)


def _for_tiles(grid: tuple[Any, ...], describe: Callable[..., _Tile], tiling: Tiling, staging: Ref) -> None:
    def products(tile: _Tile) -> Any:
        def step(index: tuple[Array], left: Ref, right: Ref, total: Ref) -> Ref:
            tile.accumulate(index[0], total, left, right)
            plgpu.wgmma_wait(0)  # the other warpgroup keeps the tensor cores busy meanwhile
            return total

        def sum_and_store(run_steps: Callable[[Ref], Ref], total: Ref) -> None:
            run_steps(total)
            result = total[...].astype(staging.dtype)
            for part, column in enumerate(range(0, tiling.columns, _PART_COLUMNS)):
                slot = staging.at[jax.lax.axis_index("warpgroup"), part % 2]
                plgpu.wait_smem_to_gmem(min(part, 1), wait_read_only=True)
                slot[...] = result[:, column : column + _PART_COLUMNS]
                plgpu.commit_smem()
                tile.store(slot, column)
                plgpu.commit_smem_to_gmem_group()

        def multiplier(run_steps: Callable[[Ref], Ref]) -> None:
            pl.run_scoped(partial(sum_and_store, run_steps), plgpu.ACC((WARPGROUP_ROWS, tiling.columns)))

        return pipeline(step, multiplier, (tile.steps,), tile.specs, tiling.stages, loader_registers=40)

    def walk(buffers: Any) -> None:
        @plgpu.nd_loop(grid, collective_axes="core")
        def _(position: plgpu.NDLoopInfo) -> None:
            tile = describe(*position.index)
            products(tile)(*tile.operands, allocations=buffers)

    # The buffers outlive a tile, so the next tile loads while this one is stored.
    sample = describe(*(jnp.int32(0) for _ in grid))
    pl.run_scoped(walk, products(sample).get_allocations(*sample.operands), collective_axes="warpgroup")
    plgpu.wait_smem_to_gmem(0)


def _on_every_core(
    body: Callable[..., None], name: str, result: jax.ShapeDtypeStruct, row_unit: int, **scratch: Any
) -> Any:
    shape = (MULTIPLIERS, 2, WARPGROUP_ROWS, _PART_COLUMNS)
    staging = plgpu.SMEM(shape, result.dtype, transforms=swizzled(_PART_COLUMNS, result.dtype, row_unit))
    cores = jax.sharding.get_abstract_mesh().abstract_device.num_cores or 1
    return launch(body, name, result, {"core": cores}, staging=staging, **scratch)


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
    tiling = tiling._replace(columns=min(tiling.columns, width), depth=min(tiling.depth, depth))
    order = -1 if transpose else 1

    def body(rows: Ref, weight: Ref, tiles: RowTiles, result: Ref, staging: Ref) -> None:
        def describe(index: Array, column_tile: Array) -> _Tile:
            first, start, stop = pl.multiple_of(tiles.first[index], ALIGNMENT), tiles.start[index], tiles.stop[index]

            def accumulate(_: Array, total: Ref, left: Ref, right: Ref) -> None:
                plgpu.wgmma(total, left.at[_own_rows()], right.T if transpose else right)

            def store(part: Ref, column: int) -> None:
                columns = pl.ds(column_tile * tiling.columns + column, _PART_COLUMNS)
                own_first = first + _own_rows().start
                pl.when(columns.start < width)(
                    lambda: store_rows(_copy_out, part, result, own_first, start, stop, columns)
                )

            specs = (
                _block((pl.Element(_TILE_ROWS), tiling.depth), lambda step: (first, step)),
                _block((tiling.depth, tiling.columns)[::order], lambda step: (step, column_tile)[::order]),
            )
            return _Tile(pl.cdiv(depth, tiling.depth), specs, (rows, weight.at[tiles.group[index]]), accumulate, store)

        _for_tiles((tiles.used[0], pl.cdiv(width, tiling.columns)), describe, tiling, staging)

    rows = pad_rows(rows, _TILE_ROWS)
    kernel = _on_every_core(body, "rows_by_weight", jax.ShapeDtypeStruct((len(rows), width), rows.dtype), row_unit=1)
    return kernel(rows, weight.astype(rows.dtype), row_tiles(group_sizes, count, _TILE_ROWS, ALIGNMENT))[:count]


def rows_by_rows(
    left: Float[Array, "rows m"],
    right: Float[Array, "rows n"],
    group_sizes: Int[Array, " groups"],
    dtype: DTypeLike,
    blocks: Blocks,
) -> Float[Array, "groups m n"]:
    groups, height, width = len(group_sizes), left.shape[1], right.shape[1]
    if height < _TILE_ROWS:  # only a tile's columns can be fewer
        return rows_by_rows(right, left, group_sizes, dtype, blocks).mT
    tiling = blocks.training._replace(columns=min(blocks.training.columns, width))

    def body(left: Ref, right: Ref, edges: Ref, result: Ref, staging: Ref, cleaned: Ref) -> None:
        def describe(group: Array, row_tile: Array, column_tile: Array) -> _Tile:
            start, stop, end = edges[group], edges[group + 1], edges[groups]
            first = pl.multiple_of(start - jax.lax.rem(start, ALIGNMENT), ALIGNMENT)

            def accumulate(step: Array, total: Ref, left: Ref, right: Ref) -> None:
                row, left = first + step * tiling.depth, left.at[:, _own_rows()]
                pl.when((row < start) | (row + tiling.depth > stop))(lambda: keep_rows(left, start - row, stop - row))

                # Zeros on the left hide another group's rows, but not the NaN that may follow the last group.
                @pl.when(row + tiling.depth > end)
                def _() -> None:
                    pl.when(jax.lax.axis_index("warpgroup") == 0)(lambda: keep_rows(right, start - row, stop - row))
                    plgpu.barrier_arrive(cleaned)
                    plgpu.barrier_wait(cleaned)

                plgpu.wgmma(total, left.T, right)

            def store(part: Ref, column: int) -> None:
                rows = pl.ds(row_tile * _TILE_ROWS + _own_rows().start, WARPGROUP_ROWS)
                columns = pl.ds(column_tile * tiling.columns + column, _PART_COLUMNS)
                copy = partial(_copy_out, part, result.at[group, rows, columns])
                pl.when((rows.start < height) & (columns.start < width))(copy)

            specs = (
                _block((pl.Element(tiling.depth), _TILE_ROWS), lambda step: (first + step * tiling.depth, row_tile)),
                _block(
                    (pl.Element(tiling.depth), tiling.columns), lambda step: (first + step * tiling.depth, column_tile)
                ),
            )
            steps = jnp.where(stop > start, pl.cdiv(stop - first, tiling.depth), 0)
            return _Tile(steps, specs, (left, right), accumulate, store)

        _for_tiles((groups, pl.cdiv(height, _TILE_ROWS), pl.cdiv(width, tiling.columns)), describe, tiling, staging)

    result = jax.ShapeDtypeStruct((groups, height, width), dtype)
    kernel = _on_every_core(body, "rows_by_rows", result, ALIGNMENT, cleaned=plgpu.Barrier(num_arrivals=MULTIPLIERS))
    edges = jnp.cumulative_sum(group_sizes, include_initial=True)
    return kernel(pad_rows(left, tiling.depth), pad_rows(right, tiling.depth), edges)
