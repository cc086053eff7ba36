"""tokamax's attention kernels, on one device's arrays. Called directly, none can fall back to a dense form."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int
from tokamax._src.ops.attention import pallas_mosaic_gpu_kernel_sm90 as hopper
from tokamax._src.ops.experimental.tpu.splash_attention import splash_attention_kernel as splash

from omni_jax.errors import UserError
from omni_jax.ops.attention import hopper_backward
from omni_jax.ops.attention.ranges import KeyRanges, segment_ranges

type Queries = Float[Array, "rows time heads size"]
type Keys = Float[Array, "rows time kv_heads size"]

# Not persistent: documents make tiles uneven, and the hardware's scheduler balances them better than a fixed order.
HOPPER_TILING = hopper.Config(block_q=64, block_kv=128, num_stages=2, persistent=False)
SPLASH_BLOCK = 1024
_SPLASH_STEP = 256  # keys of a block whose scores are in VMEM at once
_LANES = 128
_MOST_SPLASH_BLOCKS = 50_000  # the list of blocks takes 13 bytes for each, of 1 MiB of scalar memory


def _as_one_row(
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
    query, key, value = (jnp.pad(jax.lax.collapse(array, 0, 2), ((0, len(filler)), (0, 0), (0, 0))) for array in inputs)
    return attention(query, key, value, ranges)[: rows * time].reshape(inputs[0].shape)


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
    return _as_one_row(partial(_flash, causal), block, (query, key, value), ranges)


def _splash_blocks(time: int, block: int, longest: int, causal: bool) -> list[splash.MaskInfo]:
    """The blocks that a segment could reach, by queries and by keys; the kernel drops those that none does.

    The library would find them by evaluating every pair of tokens on the host.
    """
    index = np.arange(time // block)
    distance, reach = index[:, None] - index, -(-(longest - 1) // block)
    reached = (distance <= reach) & (distance >= (0 if causal else -reach))
    if reached.sum() > _MOST_SPLASH_BLOCKS:
        raise UserError(
            f"Segments of up to {longest} among one device's {time} tokens or patches are too many blocks for splash "
            "attention. Raise --accumulation or --mesh.data, or lower --max_image_tokens or --seq_len."
        )
    return [
        splash.MaskInfo(
            mask_next=None,
            active_rows=major.astype(np.int16),
            active_cols=minor.astype(np.int16),
            block_mask=np.where(causal & (major == minor), 1, 2).astype(np.int8),  # 1 applies the causal mask
            num_active_blocks=np.array([len(major)], np.int32),
            partial_mask_blocks=None,
            q_sequence=np.arange(time, dtype=np.int32) if causal else None,
        )
        for major, minor in (reached.nonzero(), reached.T.nonzero())
    ]


def splash_attention(
    query: Queries,
    key: Keys,
    value: Keys,
    segment_ids: Int[Array, "rows time"],
    causal: bool,
    *,
    longest: int | None = None,
    interpret: bool = False,
) -> Queries:
    """For TPU. No segment may be longer than `longest`."""
    time = query.shape[1]
    block = min(SPLASH_BLOCK, -(-time // _LANES) * _LANES)
    step = _SPLASH_STEP if block % _SPLASH_STEP == 0 else _LANES
    config = splash.SplashConfig(
        block_q=block,
        block_kv=block,
        block_kv_compute=step,
        block_q_dkv=block,
        block_kv_dkv=block,
        block_kv_dkv_compute=step,
        residual_checkpoint_name="attention",
        interpret=interpret,
    )

    def attention(query: Array, key: Array, value: Array, ranges: KeyRanges) -> Array:
        kernel = splash.SplashAttentionKernel(
            *_splash_blocks(len(query), block, min(longest or time, time), causal),
            config=config,
            is_mqa=False,
            save_residuals=False,
            mask_value=splash.base.DEFAULT_MASK_VALUE,
            mask_function=jnp.greater_equal if causal else None,
            fwd_mask_sparsity=1.0,
            dkv_mask_sparsity=1.0,
        )
        query = (query.astype(jnp.float32) * query.shape[-1] ** -0.5).astype(query.dtype)
        # As ids, starts rise along the row, which makes the skipping exact, and each padding token has its own.
        ids = splash.base.SegmentIds(ranges.start, ranges.start)
        return kernel(*(array.swapaxes(0, 1) for array in (query, key, value)), ids).swapaxes(0, 1)

    return _as_one_row(attention, block, (query, key, value), segment_ranges(segment_ids, causal))
