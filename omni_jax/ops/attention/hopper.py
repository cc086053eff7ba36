"""Flash attention for Hopper: tokamax's forward kernel and our backward. Called directly, it has no dense fallback."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array
from tokamax._src.ops.attention import pallas_mosaic_gpu_kernel_sm90 as hopper

from omni_jax.ops.attention import hopper_backward
from omni_jax.ops.attention.one_row import Keys, Queries, as_one_row
from omni_jax.ops.attention.ranges import KeyRanges

# Not persistent: documents make tiles uneven, and the hardware's scheduler balances them better than a fixed order.
HOPPER_TILING = hopper.Config(block_q=64, block_kv=128, num_stages=2, persistent=False)


def _flash_forward(causal: bool, query: Array, key: Array, value: Array, ranges: KeyRanges) -> tuple[Array, tuple]:
    output, (peak, total) = hopper.flash_attention_kernel(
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
        config=HOPPER_TILING,
    )
    output, log_total = checkpoint_name((output, peak + jnp.log(total)), "attention")
    return output, (query, key, value, ranges, output, log_total)


def _flash_backward(causal: bool, saved: tuple, d_output: Array) -> tuple[Array, Array, Array, None]:
    return *hopper_backward.attention_gradients(*saved, d_output=d_output, causal=causal), None  # type: ignore[misc]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _flash(causal: bool, query: Array, key: Array, value: Array, ranges: KeyRanges) -> Array:
    return _flash_forward(causal, query, key, value, ranges)[0]


_flash.defvjp(_flash_forward, _flash_backward)


def flash_attention(query: Queries, key: Keys, value: Keys, ranges: KeyRanges, causal: bool) -> Queries:
    """For Hopper. For gradients, `ranges` must come from `segment_ranges`."""
    block = max(hopper_backward.TILE, 2 * HOPPER_TILING.block_q, HOPPER_TILING.block_kv)
    return as_one_row(partial(_flash, causal), block, (query, key, value), ranges)
