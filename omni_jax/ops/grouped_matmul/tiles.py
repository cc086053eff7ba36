"""Cuts groups of rows into tiles of one size."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int


class RowTiles(NamedTuple):
    """Tile i begins at row `first[i]`; its rows from `start[i]` up to `stop[i]` belong to `group[i]`."""

    used: Int[Array, " 1"]  # the tiles after these have no rows
    group: Int[Array, " tiles"]
    first: Int[Array, " tiles"]
    start: Int[Array, " tiles"]
    stop: Int[Array, " tiles"]


def row_tiles(group_sizes: Int[Array, " groups"], rows: int, tile: int, alignment: int = 1) -> RowTiles:
    """Tiles begin at multiples of `alignment`. An empty group gets none."""
    stops = jnp.cumsum(group_sizes)
    starts = stops - group_sizes
    firsts = starts // alignment * alignment
    counts = jnp.where(group_sizes > 0, -((firsts - stops) // tile), 0)
    ends = jnp.cumsum(counts)
    index = jnp.arange(min(rows, (rows + len(group_sizes) * (alignment - 1)) // tile + len(group_sizes)))
    group = (index[:, None] >= ends[:-1]).sum(1)
    first = firsts[group] + (index - (ends - counts)[group]) * tile
    return RowTiles(ends[-1:], group, first, jnp.maximum(first, starts[group]), jnp.minimum(first + tile, stops[group]))
