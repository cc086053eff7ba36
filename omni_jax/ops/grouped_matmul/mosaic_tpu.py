"""The grouped products for TPU: tokamax's second-generation Mosaic kernels.

They are called directly, as `tokamax.ragged_dot` offers the weight gradient only through its own derivative.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int
from tokamax._src.ops.gmm_v2 import gmm_v2, tgmm_v2

# The rows of a tile. With 0, tokamax's rules take the largest tiles that the chip's VMEM holds, and shorten a group's
# last tile, which no fixed size does as well on every chip.
BLOCKS = {"default": 0, "rows256": 256, "rows512": 512, "rows128": 128}
_SUBLANE_ROWS = 16


def rows_by_weight(
    rows: Float[Array, "rows k"],
    weight: Float[Array, "groups _ _"],
    group_sizes: Int[Array, " groups"],
    transpose: bool,
    blocks: int,
) -> Float[Array, "rows n"]:
    """`weight` is [groups, n, k] with `transpose`, and [groups, k, n] without."""
    return gmm_v2.gmm_v2(
        _whole_sublanes(rows),
        weight.astype(rows.dtype),
        group_sizes,
        tile_info=_with_rows(gmm_v2.calculate_tiling_from_request, blocks),
        transpose_rhs=transpose,
        maybe_quantize_lhs=False,
        zero_initialize=False,
    )[: len(rows)]


def rows_by_rows(
    left: Float[Array, "rows m"],
    right: Float[Array, "rows n"],
    group_sizes: Int[Array, " groups"],
    dtype: DTypeLike,
    blocks: int,
) -> Float[Array, "groups m n"]:
    return tgmm_v2.tgmm_v2(
        _whole_sublanes(left),
        _whole_sublanes(right),
        group_sizes,
        len(group_sizes),
        tile_info=_with_rows(tgmm_v2.calculate_tgmm_tiling_from_request, blocks),
        preferred_element_type=jnp.dtype(dtype),
    )


@cache  # the rule is a static argument of a jitted function
def _with_rows(rule: Callable[..., gmm_v2.TileSizes], rows: int) -> Callable[..., gmm_v2.TileSizes]:
    if not rows:
        return rule
    return lambda request: replace(rule(request), tile_m=rows, bucket_base=rows)


def _whole_sublanes(rows: Float[Array, "rows width"]) -> Float[Array, "padded width"]:
    return jnp.pad(rows, ((0, -len(rows) % _SUBLANE_ROWS), (0, 0)))
