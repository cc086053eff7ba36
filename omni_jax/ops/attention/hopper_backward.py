"""Flash attention's gradients for Hopper, in Pallas Mosaic GPU.

tokamax's backward kernels mask by key ranges but still visit every block, which is quadratic in a packed row. These
visit only the blocks in range. One kernel runs twice: it holds a tile of queries and streams keys past it, then holds
a tile of keys and streams queries.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from omni_jax.ops.attention.ranges import KeyRanges, segment_ranges
from omni_jax.ops.hopper import MULTIPLIERS, WARPGROUP_ROWS, launch, pipeline, swizzled

type Ref = Any
type Heads = Float[Array, "time heads size"]
type PerQuery = Float[Array, "heads time"]

TILE = MULTIPLIERS * WARPGROUP_ROWS
_LOG2_E = math.log2(math.e)


class Streaming(NamedTuple):
    tokens: int  # a step
    stages: int  # steps in flight


def _load_vector(ref: Ref, axis: int) -> Array:
    """In the registers where it broadcasts against the other axis of a product."""
    return plgpu.load(ref, layout=plgpu.Layout.WGMMA.reduce(1 - axis), optimized=False)


def _gradients_of(
    side: str,
    held: tuple[Heads, Heads],
    streamed: tuple[Heads, Heads],
    statistics: tuple[PerQuery, PerQuery],
    ranges: tuple[KeyRanges, KeyRanges],
    longest_last: bool,
    streaming: Streaming,
) -> tuple[Heads, ...]:
    """One pair is (query, d_output) and the other (key, value). `ranges` are those of held and streamed tokens."""
    of_keys = side == "keys"
    block, stages = streaming
    (time, heads, size), dtype = held[0].shape, held[0].dtype
    streamed_heads, scale = streamed[0].shape[1], size**-0.5
    scores_shape = (WARPGROUP_ROWS, block)
    outputs = 2 if of_keys else 1

    def body(held: Ref, streamed: Ref, statistics: Ref, ranges: Ref, *results: Ref, tiles: Ref, loaded: Ref) -> None:
        head, tile, warpgroup = (jax.lax.axis_index(name) for name in ("head", "tile", "warpgroup"))
        tile = time // TILE - 1 - tile if longest_last else tile  # long tiles go first, so that all cores end together
        own = pl.ds(tile * TILE + warpgroup * WARPGROUP_ROWS, WARPGROUP_ROWS)
        own_tiles = [tiles.at[warpgroup, index] for index in range(2)]
        # Both bounds rise along the row, so a tile's ends give their extremes.
        (earliest_start, latest_start), (earliest_stop, latest_stop) = (
            (bound[tile * TILE], bound[tile * TILE + TILE - 1]) for bound in ranges[0]
        )
        first_block, first_head = jax.lax.div(earliest_start, block), jax.lax.div(head * streamed_heads, heads)

        def product(left: Ref, right: Ref) -> Array:
            def multiply(total: Ref) -> Array:
                plgpu.wgmma(total, left, right.T)
                return total[...]

            return pl.run_scoped(multiply, plgpu.ACC(scores_shape))

        def step(index: tuple[Array, Array], first: Ref, second: Ref, *rest: Any) -> Any:
            *streamed_statistics, carry = rest
            totals, own_statistics = carry
            offset = (first_block + index[1]) * block

            def spread(vector: Array, axis: int = 0) -> Array:
                return jax.lax.broadcast_in_dim(vector, scores_shape, [axis])

            def statistic(which: int) -> Array:
                if of_keys:
                    return spread(_load_vector(streamed_statistics[which], 1), 1)
                return spread(own_statistics[which])

            def hide(weights: Array) -> Array:
                # By the streamed tokens' ranges: their positions, which would serve too, take more registers.
                start, stop = (spread(_load_vector(bound.at[pl.ds(offset, block)], 1), 1) for bound in ranges[1])
                position = own.start + plgpu.broadcasted_iota(jnp.int32, scores_shape, 0, layout=plgpu.Layout.WGMMA)
                return jnp.where((position >= start) & (position < stop), weights, 0)

            weights = jnp.exp2(product(own_tiles[0], first) * (scale * _LOG2_E) - statistic(0))
            on_edge = (offset < latest_start) | (offset + block > earliest_stop)
            weights = jax.lax.cond(on_edge, hide, lambda weights: weights, weights).astype(dtype)  # frees registers
            d_scores = weights.astype(jnp.float32) * (product(own_tiles[1], second) - statistic(1))
            if of_keys:
                plgpu.commit_smem()  # orders the reads of the statistics before the copy that replaces them
            for total, left, right in zip(totals, (d_scores, weights), (first, second), strict=False):
                plgpu.wgmma(total, left.astype(dtype), right)
            plgpu.wgmma_wait(0)
            return carry

        def sum_and_store(run_steps: Callable[[Any], Any], *totals: Ref) -> None:
            for source, target in zip(held, own_tiles, strict=True):
                plgpu.copy_gmem_to_smem(source.at[own, head], target, loaded.at[warpgroup])
            own_statistics = [] if of_keys else [_load_vector(ref.at[head, own], 0) for ref in statistics]
            plgpu.barrier_wait(loaded.at[warpgroup])
            run_steps((totals, own_statistics))
            for total, factor, staging, result in zip(totals, (scale, 1.0), own_tiles, results, strict=False):
                staging[...] = (total[...] * factor).astype(dtype)
                plgpu.commit_smem()
                plgpu.copy_smem_to_gmem(staging, result.at[own, head])
            plgpu.wait_smem_to_gmem(0)

        def multiplier(run_steps: Callable[[Any], Any]) -> None:
            pl.run_scoped(partial(sum_and_store, run_steps), *[plgpu.ACC((WARPGROUP_ROWS, size))] * outputs)

        tokens = plgpu.BlockSpec(
            (block, None, size), lambda h, b: (first_block + b, first_head + h, 0), transforms=swizzled(size, dtype)
        )
        vector = plgpu.BlockSpec((None, block), lambda h, b: (first_head + h, first_block + b))
        operands = (*streamed, *statistics) if of_keys else streamed
        steps = (max(1, streamed_heads // heads), pl.cdiv(latest_stop, block) - first_block)
        pipeline(step, multiplier, steps, (tokens, tokens, vector, vector)[: len(operands)], stages)(*operands)

    return launch(
        body,
        f"attention_gradient_of_{side}",
        [jax.ShapeDtypeStruct(held[0].shape, dtype)] * outputs,
        {"tile": time // TILE, "head": heads},
        tiles=plgpu.SMEM((MULTIPLIERS, 2, WARPGROUP_ROWS, size), dtype, transforms=swizzled(size, dtype)),
        loaded=plgpu.Barrier(num_arrivals=2, num_barriers=MULTIPLIERS),
    )(held, streamed, statistics, ranges)


def attention_gradients(
    query: Heads,
    key: Float[Array, "time kv_heads size"],
    value: Float[Array, "time kv_heads size"],
    ranges: KeyRanges,
    output: Heads,
    log_total: PerQuery,
    d_output: Heads,
    causal: bool,
    streaming: tuple[Streaming, Streaming],
) -> tuple[Array, Array, Array]:
    """For one row of whole tiles, with the ranges of its segments. `log_total` is the log of the softmax's divisor."""
    statistics = log_total * _LOG2_E, (output.astype(jnp.float32) * d_output).sum(-1).T
    seen_by = ranges
    if causal:
        seen_by = KeyRanges(jnp.arange(len(key)), segment_ranges(ranges.start[None] + 1, causal=False).stop[0])
    (d_query,) = _gradients_of(
        "queries", (query, d_output), (key, value), statistics, (ranges, seen_by), causal, streaming[0]
    )
    d_key, d_value = _gradients_of(
        "keys", (key, value), (query, d_output), statistics, (seen_by, ranges), False, streaming[1]
    )
    return d_query, d_key, d_value
