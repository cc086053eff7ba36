"""The grouped products for TPU: tokamax's second-generation Mosaic kernels.

They are called directly, as `tokamax.ragged_dot` offers the weight gradient only through its own derivative.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int
from tokamax._src.ops.gmm_v2 import gmm_v2, tgmm_v2

# The most rows of a tile. Without a bound, tokamax's rules take the largest tiles that the chip's VMEM holds.
BLOCKS = {"default": None, "rows256": 256, "rows128": 128}
_SUBLANE_ROWS, _LANES = 16, 128

type Rule = Callable[[Any], gmm_v2.TileSizes]


def rows_by_weight(
    rows: Float[Array, "rows k"],
    weight: Float[Array, "groups _ _"],
    group_sizes: Int[Array, " groups"],
    transpose: bool,
    blocks: int | None = None,
) -> Float[Array, "rows n"]:
    """`weight` is [groups, n, k] with `transpose`, and [groups, k, n] without."""
    # Only k must be whole lanes. A cast copies the weights anyway, and with n padded too that copy serves both ways.
    n_multiple = 1 if weight.dtype == rows.dtype else _LANES
    multiples = (1, n_multiple, _LANES) if transpose else (1, _LANES, n_multiple)
    return gmm_v2.gmm_v2(
        _padded(rows, _SUBLANE_ROWS, _LANES),
        _padded(weight.astype(rows.dtype), *multiples),
        group_sizes,
        tile_info=_bounded(gmm_v2.calculate_tiling_from_request, blocks),
        transpose_rhs=transpose,
        maybe_quantize_lhs=False,
        zero_initialize=False,
    )[: len(rows), : weight.shape[1 if transpose else 2]]


def rows_by_rows(
    left: Float[Array, "rows m"],
    right: Float[Array, "rows n"],
    group_sizes: Int[Array, " groups"],
    dtype: DTypeLike,
    blocks: int | None = None,
) -> Float[Array, "groups m n"]:
    return tgmm_v2.tgmm_v2(
        _padded(left, _SUBLANE_ROWS, _LANES),
        _padded(right, _SUBLANE_ROWS, _LANES),
        group_sizes,
        len(group_sizes),
        tile_info=_bounded(tgmm_v2.calculate_tgmm_tiling_from_request, blocks),
        preferred_element_type=jnp.dtype(dtype),
    )[:, : left.shape[1], : right.shape[1]]


@cache  # the rule is a static argument of a jitted function
def _bounded(rule: Rule, most_rows: int | None) -> Rule:
    """Tiles only shrink, so they still fit."""

    def bounded(request: Any) -> gmm_v2.TileSizes:
        tiles = rule(request)
        rows = min(tiles.tile_m, most_rows or tiles.tile_m)
        return replace(tiles, tile_m=rows, bucket_base=min(tiles.bucket_base, rows))

    return bounded


def _padded(array: Array, *multiples: int) -> Array:
    """With zeros. Mosaic's layout passes refuse a width that is not whole lanes, such as 1,856."""
    return jnp.pad(array, [(0, -size % multiple) for size, multiple in zip(array.shape, multiples, strict=True)])
