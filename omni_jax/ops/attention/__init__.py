"""Attention in which each query sees one range of keys: that covers documents, causality, images and caches."""

import math

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from omni_jax.ops.attention.ranges import segment_ranges
from omni_jax.ops.attention.xla import blockwise_attention
from omni_jax.ops.kernels import Kernel, KernelTable, name_of, on_ampere, on_blackwell, on_hopper, on_tpu
from omni_jax.sharding import ROWS, TIME, TOKENS, WHOLE_TIME, axis_size, dividing, shard

_SPLASH = ("splash", "splash_interpret")


def _fits_tiles(head_size: int, _: DTypeLike) -> bool:
    return head_size % 16 == 0 and 64 <= head_size <= 128


def _fits_gpu_tiles(head_size: int, dtype: DTypeLike) -> bool:
    return _fits_tiles(head_size, dtype) and jnp.dtype(dtype) == jnp.bfloat16


def _runs_ampere_forward() -> bool:
    """With an older jax, tokamax 0.0.17's kernel calls a function that is not there."""
    return on_ampere() and jax.__version_info__ >= (0, 12)


KERNELS = KernelTable(
    __name__,
    {
        "mosaic_gpu": Kernel("hopper", on_hopper, _fits_gpu_tiles),
        "tcgen05": Kernel("blackwell", on_blackwell, _fits_gpu_tiles),
        "mma": Kernel("ampere", _runs_ampere_forward, _fits_gpu_tiles),
        "splash": Kernel("splash", on_tpu, _fits_tiles),
        "splash_interpret": Kernel("splash", only_on_request=True),
        "xla": Kernel("xla"),
    },
)


def supports(kernel: str, head_size: int, dtype: DTypeLike) -> bool:
    return KERNELS.supports(kernel, head_size, dtype)


def candidates(head_size: int, dtype: DTypeLike) -> list[str]:
    return KERNELS.candidates(head_size, dtype)


def query_dtype(kernel: str, dtype: DTypeLike) -> DTypeLike:
    """Splash takes no scale for its scores, so its query is scaled first and should be rounded only then."""
    return jnp.float32 if name_of(kernel) in _SPLASH else dtype


def repeat_kv_heads(array: Float[Array, "rows time kv_heads size"], query_heads: int) -> Array:
    """Repeat heads until every device's query heads find their own beside them."""
    rows, time, heads, size = array.shape
    needed = math.lcm(heads, axis_size(dividing(query_heads, TIME)))
    if needed == heads:
        return array
    repeated = jnp.broadcast_to(
        array[:, :, :, None], (rows, time, heads, needed // heads, size), out_sharding=jax.typeof(array).sharding
    )
    return repeated.reshape(rows, time, needed, size)


def attend(
    query: Float[Array, "rows time heads size"],
    key: Float[Array, "rows time kv_heads size"],
    value: Float[Array, "rows time kv_heads size"],
    segment_ids: Int[Array, "rows time"],
    *,
    causal: bool,
    kernel: str,
    longest: int | None = None,
) -> Float[Array, "rows time heads size"]:
    """Self-attention within each segment. Devices take whole rows of a few heads, so causal work is balanced.

    `query` has the keys' dtype, or better `query_dtype`.
    `longest` promises that no segment is longer. A TPU needs it for rows of over 200,000 tokens that are not causal.
    """
    if not supports(kernel, query.shape[-1], key.dtype):
        raise ValueError(f"The {kernel} attention kernel does not take {key.dtype} heads of {query.shape[-1]}.")

    def on_device(query: Array, key: Array, value: Array, segment_ids: Array) -> Array:
        ranges = segment_ranges(segment_ids, causal)
        name, module, blocks = name_of(kernel), KERNELS.module(kernel), KERNELS.blocks(kernel)
        if name == "xla":
            return blockwise_attention(query, key, value, ranges)
        if name in _SPLASH:
            return module.splash_attention(
                query, key, value, segment_ids, causal, blocks, longest=longest, interpret=name != "splash"
            )
        from omni_jax.ops.attention.flash import flash_attention  # slow to import

        return flash_attention(query, key, value, ranges, causal, blocks)

    key, value = (repeat_kv_heads(array, query.shape[2]) for array in (key, value))
    query, key, value = (shard(array, WHOLE_TIME) for array in (query, key, value))
    by_heads = jax.shard_map(on_device, out_specs=jax.typeof(query).sharding.spec, check_vma=False)
    return shard(by_heads(query, key, value, shard(segment_ids, ROWS)), TOKENS)
