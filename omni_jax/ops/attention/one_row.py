"""A batch as one long row of whole blocks, which is what the accelerators' kernels take."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from omni_jax.ops.attention.ranges import KeyRanges

type Queries = Float[Array, "rows time heads size"]
type Keys = Float[Array, "rows time kv_heads size"]


def _whole_blocks(tokens: Float[Array, "time heads size"], block: int, at_least: int) -> Array:
    """A kernel may ignore a last block that is not whole."""
    missing = max(-len(tokens) % block, at_least - len(tokens))
    return jnp.pad(tokens, ((0, missing), (0, 0), (0, 0))) if missing else tokens


def as_one_row(
    attention: Callable[[Array, Array, Array, KeyRanges], Array],
    block: int,
    inputs: tuple[Array, ...],
    ranges: KeyRanges,
) -> Queries:
    """Join the rows, so that each skips blocks on its own, and fill the last block with tokens that see themselves."""
    rows, time = ranges.start.shape
    filler = jnp.arange(rows * time, rows * time + -(rows * time) % block)
    offset = jnp.arange(rows)[:, None] * inputs[1].shape[1]  # a cache has more keys than queries
    ranges = KeyRanges(jnp.append(ranges.start + offset, filler), jnp.append(ranges.stop + offset, filler + 1))
    query, key, value = (_whole_blocks(jax.lax.collapse(array, 0, 2), block, len(ranges.start)) for array in inputs)
    return attention(query, key, value, ranges)[: rows * time].reshape(inputs[0].shape)
