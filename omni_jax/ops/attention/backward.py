"""Flash attention's gradients on a GPU: the arithmetic that the chips' kernels share.

tokamax's backward kernels mask by key ranges but still visit every block, which is quadratic in a packed row. Ours
visit only the blocks in range. One kernel runs twice: it holds a tile of queries and streams keys past it, then holds
a tile of keys and streams queries.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from omni_jax.ops.attention.ranges import KeyRanges, segment_ranges
from omni_jax.ops.hopper import WARPGROUP_ROWS

type Ref = Any
type Heads = Float[Array, "time heads size"]
type PerQuery = Float[Array, "heads time"]
type Scores = Float[Array, "held streamed"]

_LOG2_E = math.log2(math.e)
_PROGRAM_ROWS = 128  # a multiprocessor holds this many tokens at once
_WAVES = 1.5  # of programs. Causal ones are uneven, and the short ones need a long one's time to fill


class Pass(NamedTuple):
    """One run of the kernel. One pair is (query, d_output) and the other (key, value)."""

    side: str  # what is held: "queries" or "keys"
    held: tuple[Heads, Heads]
    streamed: tuple[Heads, Heads]
    statistics: tuple[PerQuery, PerQuery]
    ranges: tuple[KeyRanges, KeyRanges]  # of held and of streamed tokens
    longest_last: bool = False
    splits: int = 1  # programs that share one held head. Each takes some streamed heads and has its own result

    @property
    def results(self) -> list[jax.ShapeDtypeStruct]:
        time, heads, size = self.held[0].shape
        result = jax.ShapeDtypeStruct((time, heads * self.splits, size), self.held[0].dtype)
        return [result] * (2 if self.side == "keys" else 1)


class Streaming(Protocol):
    """A chip's kernel, with its block sizes."""

    def run(self, work: Pass) -> list[Heads]: ...


def load_vector(ref: Ref, axis: int) -> Array:
    """In the registers where it broadcasts against the other axis of a product."""
    return plgpu.load(ref, layout=plgpu.Layout.WGMMA.reduce(1 - axis), optimized=False)


class Program:
    """What one program of the grid ("tile", "head") holds, and which blocks of `block` tokens it streams."""

    def __init__(self, work: Pass, ranges: Ref, tile_rows: int, block: int) -> None:
        (time, heads, size), streamed_heads = work.results[0].shape, work.streamed[0].shape[1]
        tile, self.head = jax.lax.axis_index("tile"), jax.lax.axis_index("head")
        if work.longest_last:  # long tiles go first, so that all cores end together
            tile = time // tile_rows - 1 - tile
        self.first_row = tile * tile_rows
        self.held_head = jax.lax.div(self.head, work.splits)
        self.first_head = jax.lax.div(self.head * streamed_heads, heads)
        # Both bounds rise along the row, so a tile's ends give their extremes.
        (earliest_start, self._latest_start), (self._earliest_stop, latest_stop) = (
            (bound[self.first_row], bound[self.first_row + tile_rows - 1]) for bound in ranges[0]
        )
        self.first_block = jax.lax.div(earliest_start, block)
        self.steps = (max(1, streamed_heads // heads), pl.cdiv(latest_stop, block) - self.first_block)
        self.scale = size**-0.5
        self._of_keys, self._dtype = work.side == "keys", work.held[0].dtype
        self._streamed_ranges, self._block = ranges[1], block

    def score_gradients(
        self, step: Array, own: pl.Slice, product: Callable[[int], Scores], statistic: Callable[[int], Array]
    ) -> tuple[Scores, Scores]:
        """The unscaled gradient of the scores, and the softmax's weights, for the held tokens `own`.

        `product(i)` is held[i] @ streamed[i].T, and `statistic(i)` is statistics[i] of this step's queries.
        """
        shape, offset = (WARPGROUP_ROWS, self._block), (self.first_block + step) * self._block

        def spread(vector: Array, axis: int) -> Array:
            return jax.lax.broadcast_in_dim(vector, shape, [axis])

        def hide(weights: Array) -> Array:
            # By the streamed tokens' ranges: their positions, which would serve too, take more registers.
            start, stop = (
                spread(load_vector(bound.at[pl.ds(offset, self._block)], 1), 1) for bound in self._streamed_ranges
            )
            position = own.start + plgpu.broadcasted_iota(jnp.int32, shape, 0, layout=plgpu.Layout.WGMMA)
            return jnp.where((position >= start) & (position < stop), weights, 0)

        query_axis = int(self._of_keys)
        weights = jnp.exp2(product(0) * (self.scale * _LOG2_E) - spread(statistic(0), query_axis))
        on_edge = (offset < self._latest_start) | (offset + self._block > self._earliest_stop)
        weights = jax.lax.cond(on_edge, hide, lambda weights: weights, weights)
        if self._of_keys:  # their two gradients leave no registers for float32
            weights = weights.astype(self._dtype)
        d_scores = weights.astype(jnp.float32) * (product(1) - spread(statistic(1), query_axis))
        return d_scores.astype(self._dtype), weights.astype(self._dtype)


def head_splits(time: int, heads: int, kv_heads: int) -> int:
    """The fewest parts of a key's query heads that give every multiprocessor work."""
    cores = jax.sharding.get_abstract_mesh().abstract_device.num_cores or 1
    group, programs = heads // kv_heads, time // _PROGRAM_ROWS * kv_heads
    return next((n for n in range(1, group) if group % n == 0 and n * programs >= _WAVES * cores), group)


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
    time, kv_heads, size = key.shape
    statistics = log_total * _LOG2_E, (output.astype(jnp.float32) * d_output).sum(-1).T
    seen_by = ranges
    if causal:
        seen_by = KeyRanges(jnp.arange(time), segment_ranges(ranges.start[None] + 1, causal=False).stop[0])
    queries, keys, splits = (query, d_output), (key, value), head_splits(time, query.shape[1], kv_heads)
    (d_query,) = streaming[0].run(Pass("queries", queries, keys, statistics, (ranges, seen_by), longest_last=causal))
    parts = streaming[1].run(Pass("keys", keys, queries, statistics, (seen_by, ranges), splits=splits))
    d_key, d_value = (part.reshape(time, kv_heads, splits, size).sum(2, dtype=jnp.float32) for part in parts)
    return d_query, d_key.astype(key.dtype), d_value.astype(value.dtype)
