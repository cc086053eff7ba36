"""Documents from segment ids. Id 0 is padding wherever it stands: it neither starts nor ends a document."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from omni_jax.sharding import ROWS, shard


def document_starts(segment_ids: Int[Array, "rows time"]) -> Bool[Array, "rows time"]:
    """Where the past must be forgotten: at the first token of each document but the row's first. Time comes whole."""
    ids = shard(segment_ids, ROWS)
    last_real = jax.lax.cummax(jnp.where(ids != 0, jnp.arange(ids.shape[1]), 0), axis=1)
    latest_id = jnp.take_along_axis(ids, last_real, axis=1)
    previous_id = jnp.pad(latest_id[:, :-1], ((0, 0), (1, 0)))
    return (previous_id != 0) & (previous_id != latest_id)


def document_numbers(segment_ids: Int[Array, "rows time"]) -> Int[Array, "rows time"]:
    """Each token's document, counted from 1 whatever the ids are, and 0 for padding. Time comes whole."""
    ids = shard(segment_ids, ROWS)
    return jnp.where(ids != 0, 1 + jnp.cumsum(document_starts(ids), axis=1), 0)
