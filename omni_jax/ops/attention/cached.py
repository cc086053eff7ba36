"""Attention over a cache of earlier keys and values, for prefill chunks and decoding alike."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from omni_jax.ops.attention import KERNELS, repeat_kv_heads
from omni_jax.ops.attention.ranges import KeyRanges
from omni_jax.ops.attention.xla import blockwise_attention
from omni_jax.ops.kernels import name_of
from omni_jax.sharding import ROWS, TOKENS, WHOLE_TIME, shard

_FLASH_KERNELS = ("mosaic_gpu", "tcgen05", "mma")
_FLASH_ROWS = 64  # the queries in one of its tiles


class KeyValues(NamedTuple):
    keys: Float[Array, "rows context kv_heads size"]  # heads as `repeat_kv_heads` gives them
    values: Float[Array, "rows context kv_heads size"]
    lengths: Int[Array, " rows"]


def cache_shape(context: int, query_heads: int, kv_heads: int, size: int) -> tuple[int, ...]:
    """Of one row's keys."""
    return jax.eval_shape(lambda: repeat_kv_heads(jnp.zeros((1, context, kv_heads, size)), query_heads)).shape[1:]


def attend_cached(
    query: Float[Array, "rows time heads size"],
    key: Float[Array, "rows time kv_heads size"],
    value: Float[Array, "rows time kv_heads size"],
    segment_ids: Int[Array, "rows time"],
    cache: KeyValues,
    *,
    kernel: str,
) -> tuple[Float[Array, "rows time heads size"], KeyValues]:
    """Each row continues one document. Padding, on either side, takes no place in the cache."""

    def on_device(query: Array, key: Array, value: Array, real: Array, cache: KeyValues) -> tuple[Array, KeyValues]:
        stops = cache.lengths[:, None] + jnp.cumsum(real, axis=1)
        places = (jnp.arange(len(real))[:, None], jnp.where(real, stops - 1, cache.keys.shape[1]))
        keys, values = (old.at[places].set(new, mode="drop") for old, new in ((cache.keys, key), (cache.values, value)))
        ranges = KeyRanges(jnp.zeros_like(stops), jnp.where(real, stops, 1))
        if name_of(kernel) in _FLASH_KERNELS and query.shape[1] % _FLASH_ROWS == 0:
            from omni_jax.ops.attention.flash import flash_attention  # slow to import

            mixed = flash_attention(query, keys, values, ranges, False, KERNELS.blocks(kernel))
        else:
            mixed = blockwise_attention(query, keys, values, ranges)
        return mixed, KeyValues(keys, values, stops[:, -1])

    key, value = (repeat_kv_heads(array, query.shape[2]) for array in (key, value))
    query, key, value = (shard(array, WHOLE_TIME) for array in (query, key, value))
    specs = jax.tree.map(lambda array: jax.typeof(array).sharding.spec, (query, cache))
    by_heads = jax.shard_map(on_device, out_specs=specs, check_vma=False)
    mixed, cache = by_heads(query, key, value, shard(segment_ids > 0, ROWS), cache)
    return shard(mixed, TOKENS), cache
