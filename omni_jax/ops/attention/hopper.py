"""Flash attention for Hopper: tokamax's forward kernel and our backward. Called directly, it has no dense fallback."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array
from tokamax._src.ops.attention import pallas_mosaic_gpu_kernel_sm90 as hopper

from omni_jax.ops.attention import hopper_backward
from omni_jax.ops.attention.hopper_backward import Streaming
from omni_jax.ops.attention.one_row import Keys, Queries, as_one_row
from omni_jax.ops.attention.ranges import KeyRanges


class Blocks(NamedTuple):
    forward: Streaming
    d_query: Streaming
    d_key_value: Streaming  # two gradients leave registers for a shorter step


BLOCKS = {
    "default": Blocks(Streaming(128, 2), Streaming(128, 2), Streaming(64, 4)),
    "deep": Blocks(Streaming(128, 3), Streaming(64, 4), Streaming(64, 4)),
    "short": Blocks(Streaming(64, 2), Streaming(64, 4), Streaming(64, 2)),
}


def _flash_forward(
    causal: bool, blocks: Blocks, query: Array, key: Array, value: Array, ranges: KeyRanges
) -> tuple[Array, tuple]:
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
        # Not persistent: documents make tiles uneven, and the hardware's scheduler balances them better.
        config=hopper.Config(
            block_q=64, block_kv=blocks.forward.tokens, num_stages=blocks.forward.stages, persistent=False
        ),
    )
    output, log_total = checkpoint_name((output, peak + jnp.log(total)), "attention")
    return output, (query, key, value, ranges, output, log_total)


def _flash_backward(causal: bool, blocks: Blocks, saved: tuple, d_output: Array) -> tuple[Array, Array, Array, None]:
    return *hopper_backward.attention_gradients(*saved, d_output, causal, blocks[1:]), None  # type: ignore[misc]


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _flash(causal: bool, blocks: Blocks, query: Array, key: Array, value: Array, ranges: KeyRanges) -> Array:
    return _flash_forward(causal, blocks, query, key, value, ranges)[0]


_flash.defvjp(_flash_forward, _flash_backward)


def flash_attention(query: Queries, key: Keys, value: Keys, ranges: KeyRanges, causal: bool, blocks: Blocks) -> Queries:
    """For Hopper. For gradients, `ranges` must come from `segment_ranges`."""
    return as_one_row(partial(_flash, causal, blocks), hopper_backward.TILE, (query, key, value), ranges)
