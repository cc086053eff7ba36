"""Flash attention on a GPU: tokamax's forward kernel and our backward. Called directly, it has no dense fallback."""

from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array

from omni_jax.ops.attention.backward import Streaming, attention_gradients
from omni_jax.ops.attention.one_row import Keys, Queries, as_one_row
from omni_jax.ops.attention.ranges import KeyRanges

_TILE = 128  # every kernel's blocks divide it


class Blocks(NamedTuple):
    library: ModuleType  # of tokamax's forward kernel for the chip
    forward: Any  # its `Config`
    backward: tuple[Streaming, Streaming]  # for the queries' gradient, and for the keys' and values'


def _flash_forward(
    causal: bool, blocks: Blocks, query: Array, key: Array, value: Array, ranges: KeyRanges
) -> tuple[Array, tuple]:
    output, (peak, total) = blocks.library.flash_attention_kernel(
        query,
        key,
        value,
        bias=None,
        mask=None,
        k_start=ranges.start[None],
        k_end=ranges.stop[None],
        is_causal=False,  # the ranges say it; the kernel's own causal loop spills registers
        logits_soft_cap=None,
        logits_scale=query.shape[-1] ** -0.5,
        out_dtype=query.dtype,
        normalize_output=True,
        return_residuals=True,
        use_stable_softmax=True,
        rescale_threshold=1.0,
        config=blocks.forward,
    )
    output, log_total = checkpoint_name((output, peak + jnp.log(total)), "attention")
    return output, (query, key, value, ranges, output, log_total)


def _flash_backward(causal: bool, blocks: Blocks, saved: tuple, d_output: Array) -> tuple[Array, Array, Array, None]:
    return *attention_gradients(*saved, d_output=d_output, causal=causal, streaming=blocks.backward), None  # type: ignore[misc]


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _flash(causal: bool, blocks: Blocks, query: Array, key: Array, value: Array, ranges: KeyRanges) -> Array:
    return _flash_forward(causal, blocks, query, key, value, ranges)[0]


_flash.defvjp(_flash_forward, _flash_backward)


def flash_attention(query: Queries, key: Keys, value: Keys, ranges: KeyRanges, causal: bool, blocks: Blocks) -> Queries:
    """For gradients, `ranges` must come from `segment_ranges`."""
    return as_one_row(partial(_flash, causal, blocks), _TILE, (query, key, value), ranges)
