"""Gathers and sums whose indices range over a whole table or row. They split the width, so nothing is replicated."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from omni_jax.sharding import DATA, EVERY_AXIS, ROWS, TIME, TOKENS, WHOLE_TIME, Layout, dividing, shard


def embed(table: Float[Array, "entries width"], ids: Int[Array, "rows time"]) -> Float[Array, "rows time width"]:
    """Each device looks every token up in its own columns, so the table and its gradient need not move.

    A pod's batch can have far more tokens than the table has entries. Then a device takes only its own rows' tokens,
    and the table is gathered along `data`.
    """
    columns = dividing(table.shape[1], TIME if ids.size > len(table) else EVERY_AXIS)
    rows = () if DATA in columns else dividing(len(ids), (DATA,))
    layout: Layout = (rows, (), columns)
    look_up = jax.shard_map(
        lambda table, ids: table.at[ids].get(mode="clip"),
        out_specs=jax.P(*(axes or None for axes in layout)),
        check_vma=False,
    )
    # Two moves of one axis each compile to all-to-alls; a single move would be an all-gather.
    return shard(shard(look_up(shard(table, ((), columns)), shard(ids, (rows,))), WHOLE_TIME), TOKENS)


def _by_row(function: Callable[[Array, Array], Array], values: Array, index: Array) -> Array:
    values = shard(values, WHOLE_TIME)
    by_row = jax.shard_map(jax.vmap(function), out_specs=jax.typeof(values).sharding.spec, check_vma=False)
    return shard(by_row(values, shard(index, ROWS)), TOKENS)


def take_in_row(
    values: Float[Array, "rows items width"], index: Int[Array, "rows time"]
) -> Float[Array, "rows time width"]:
    return _by_row(lambda values, index: values.at[index].get(mode="clip"), values, index)


def document_sums(
    values: Float[Array, "rows time width"], segment_ids: Int[Array, "rows time"]
) -> Float[Array, "rows time width"]:
    """Entry i of a row sums its document i + 1. Padding is left out."""
    return _by_row(
        lambda values, ids: jnp.zeros_like(values).at[ids - 1].add(values, mode="drop", wrap_negative_indices=False),
        values,
        segment_ids,
    )


def count_documents(segment_ids: Int[Array, "rows time"]) -> Int[Array, ""]:
    return (document_sums(jnp.ones_like(segment_ids)[..., None], segment_ids) > 0).sum()
