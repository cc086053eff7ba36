"""Which keys each query sees."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int


class KeyRanges(NamedTuple):
    """Keys from `start` up to but not including `stop`. No range is empty."""

    start: Int[Array, "rows time"]
    stop: Int[Array, "rows time"]


def segment_ranges(segment_ids: Int[Array, "rows time"], causal: bool) -> KeyRanges:
    """Each segment is one run of its id. A padding token sees only itself, which costs least."""
    time = segment_ids.shape[1]
    position = jnp.broadcast_to(jnp.arange(time), segment_ids.shape)
    padded = jnp.pad(segment_ids, ((0, 0), (1, 1)))
    is_first = (segment_ids == 0) | (segment_ids != padded[:, :-2])
    is_last = (segment_ids == 0) | (segment_ids != padded[:, 2:])
    start = jax.lax.cummax(jnp.where(is_first, position, 0), axis=1)
    last = position if causal else jax.lax.cummin(jnp.where(is_last, position, time), axis=1, reverse=True)
    return KeyRanges(start, last + 1)
