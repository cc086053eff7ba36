"""Flash attention in plain XLA. It visits only the blocks of keys that a block of queries can see."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Float

from omni_jax.ops.attention.ranges import KeyRanges
from omni_jax.ops.costs import noting
from omni_jax.sharding import on_cpu

_HIDDEN = -1e30
_CPU_BLOCK, _ACCELERATOR_BLOCK = 128, 1024
_SHORT_ROW_BLOCKS = 2
_einsum = partial(jnp.einsum, preferred_element_type=jnp.float32)

# Axes: r rows, g key heads, m query heads of one key head, q queries, k keys, d head size.


def _over_key_blocks(
    visit: Callable[[Array, tuple], tuple], start: tuple, ranges: KeyRanges, keys: int, block: int
) -> tuple:
    blocks = -(-keys // block)
    # On an accelerator each turn of a data-dependent loop waits for the host, and a short row has little to skip.
    if blocks <= _SHORT_ROW_BLOCKS and not on_cpu():
        return jax.lax.fori_loop(0, blocks, visit, start)
    with noting(turns=(blocks + 1) / 2):  # if the keys are one causal document
        return jax.lax.fori_loop(ranges.start.min() // block, -(-ranges.stop.max() // block), visit, start)


def _block_scores(index: Array, query: Array, key: Array, value: Array, ranges: KeyRanges, block: int) -> tuple:
    # The last block may slide back over keys that the one before has counted.
    offset = jnp.minimum(index * block, key.shape[1] - block)
    key, value = (jax.lax.dynamic_slice_in_dim(array, offset, block, 1).astype(query.dtype) for array in (key, value))
    position = offset + jnp.arange(block)
    visible = (position >= jnp.maximum(ranges.start, index * block)[..., None]) & (position < ranges.stop[..., None])
    scores = _einsum("rgmqd,rkgd->rgmqk", query, key) * query.shape[-1] ** -0.5
    return jnp.where(visible[:, None, None], scores, _HIDDEN), key, value, offset


def _forward(queries: Array, key: Array, value: Array, ranges: KeyRanges, block: int) -> tuple[Array, tuple]:
    def attend_block(inputs: tuple[Array, KeyRanges]) -> tuple[Array, Array]:
        query, ranges = inputs

        def visit(index: Array, running: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            output, peak, total = running
            scores, _, values, _ = _block_scores(index, query, key, value, ranges, block)
            new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
            weights, fade = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            output = output * fade + _einsum("rgmqk,rkgd->rgmqd", weights.astype(query.dtype), values)
            return output, new_peak, total * fade + weights.sum(-1, keepdims=True)

        zero = jnp.zeros((*query.shape[:-1], 1))
        start = (jnp.zeros(query.shape), zero + _HIDDEN, zero)
        output, peak, total = _over_key_blocks(visit, start, ranges, key.shape[1], block)
        return (output / total).astype(query.dtype), peak + jnp.log(total)

    outputs, log_totals = jax.lax.map(attend_block, (queries, ranges))
    return outputs, (queries, key, value, ranges, outputs, log_totals)


def _backward(block: int, saved: tuple, d_outputs: Array) -> tuple[Array, Array, Array, None]:
    queries, key, value, ranges, outputs, log_totals = saved

    def add_at(total: Array, part: Array, offset: Array) -> Array:
        part += jax.lax.dynamic_slice_in_dim(total, offset, block, 1)
        return jax.lax.dynamic_update_slice_in_dim(total, part, offset, 1)

    def query_block(d_key_value: tuple[Array, Array], inputs: tuple) -> tuple[tuple[Array, Array], Array]:
        query, ranges, output, log_total, d_output = inputs
        expected = (output.astype(jnp.float32) * d_output).sum(-1, keepdims=True)

        def visit(index: Array, gradients: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            d_query, d_key, d_value = gradients
            scores, keys, values, offset = _block_scores(index, query, key, value, ranges, block)
            weights = jnp.exp(scores - log_total)
            d_scores = weights * (_einsum("rgmqd,rkgd->rgmqk", d_output, values) - expected) * query.shape[-1] ** -0.5
            weights, d_scores = weights.astype(query.dtype), d_scores.astype(query.dtype)
            return (
                d_query + _einsum("rgmqk,rkgd->rgmqd", d_scores, keys),
                add_at(d_key, _einsum("rgmqk,rgmqd->rkgd", d_scores, query), offset),
                add_at(d_value, _einsum("rgmqk,rgmqd->rkgd", weights, d_output), offset),
            )

        start = (jnp.zeros(query.shape), *d_key_value)
        d_query, d_key, d_value = _over_key_blocks(visit, start, ranges, key.shape[1], block)
        return (d_key, d_value), d_query.astype(query.dtype)

    zeros = (jnp.zeros(key.shape), jnp.zeros(value.shape))
    (d_key, d_value), d_queries = jax.lax.scan(query_block, zeros, (queries, ranges, outputs, log_totals, d_outputs))
    return d_queries, d_key.astype(key.dtype), d_value.astype(value.dtype), None


@partial(jax.custom_vjp, nondiff_argnums=(4,))
def _attention(queries: Array, key: Array, value: Array, ranges: KeyRanges, block: int) -> Array:
    return _forward(queries, key, value, ranges, block)[0]


_attention.defvjp(_forward, _backward)


def blockwise_attention(
    query: Float[Array, "rows time heads size"],
    key: Float[Array, "rows keys kv_heads size"],
    value: Float[Array, "rows keys kv_heads size"],
    ranges: KeyRanges,
) -> Float[Array, "rows time heads size"]:
    rows, time = query.shape[:2]
    # Small blocks stay in a CPU's cache; an accelerator needs large ones to be busy.
    block = _CPU_BLOCK if on_cpu() else _ACCELERATOR_BLOCK
    longest_short_row = block if on_cpu() else _SHORT_ROW_BLOCKS * block
    if rows > 1 and time > longest_short_row:  # as one long row, each row skips blocks on its own
        offset = jnp.arange(rows)[:, None] * key.shape[1]
        joined = (query, key, value, KeyRanges(ranges.start + offset, ranges.stop + offset))
        joined = jax.tree.map(lambda array: array.reshape(1, -1, *array.shape[2:]), joined)
        return blockwise_attention(*joined).reshape(query.shape)

    size = min(block, time)
    query, ranges = jax.tree.map(
        lambda array: jnp.pad(array, [(0, 0), (0, -time % size)] + [(0, 0)] * (array.ndim - 2), mode="edge"),
        (query, ranges),
    )
    queries = rearrange(query, "r (n q) (g m) d -> n r g m q d", q=size, g=key.shape[2])
    ranges = jax.tree.map(lambda bound: rearrange(bound, "r (n q) -> n r q", q=size), ranges)
    outputs = _attention(queries, key, value, ranges, min(block, key.shape[1]))
    return rearrange(outputs, "n r g m q d -> r (n q) (g m) d")[:, :time]
