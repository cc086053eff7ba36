"""tokamax's splash attention for TPU, on one device's arrays."""

import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Bool, Int
from tokamax._src.ops.splash_attention import splash_attention_kernel as splash

from omni_jax.errors import UserError
from omni_jax.ops.attention.one_row import Keys, Queries, as_one_row
from omni_jax.ops.attention.ranges import KeyRanges, segment_ranges

BLOCKS = {"default": 1024, "short": 512, "long": 2048}  # queries or keys a block
_SPLASH_STEP = 256  # keys of a block whose scores are in VMEM at once
_LANES = 128
_MOST_SPLASH_BLOCKS = 50_000  # the list of blocks takes 13 bytes for each, of 1 MiB of scalar memory


def _largest_block() -> int:
    """The backward kernel takes up to 16 MiB of VMEM with blocks of 1,024, and asks for 64 with blocks of 2,048."""
    vmem = pltpu.get_tpu_info().vmem_capacity_bytes // 2**20
    return 512 if vmem <= 16 else 1024 if vmem <= 64 else 2048


def _reached(tokens: int, block: int, longest: int, causal: bool) -> Bool[np.ndarray, "blocks blocks"]:
    """Whether a segment could hold both a query of one block and a key of another."""
    index = np.arange(-(-tokens // block))
    distance, reach = index[:, None] - index, -(-(longest - 1) // block)
    return (distance <= reach) & (distance >= (0 if causal else -reach))


def _block_size(wanted: int, rows: int, time: int, longest: int, causal: bool, interpret: bool) -> int:
    """The nearest to `wanted` that the chip holds, and that leaves few enough blocks to list."""
    largest = wanted if interpret else _largest_block()
    block = min(wanted, largest, -(-time // _LANES) * _LANES)
    while _reached(rows * time, block, longest, causal).sum() > _MOST_SPLASH_BLOCKS:
        block *= 2
        if block > largest:
            raise UserError(
                f"Segments of up to {longest} among one device's {rows * time} tokens or patches are too many blocks "
                "for splash attention. Raise --accumulation or --mesh.data, or lower --max_image_tokens or --seq_len."
            )
    return block


def _splash_blocks(time: int, block: int, longest: int, causal: bool) -> list[splash.MaskInfo]:
    """The blocks that a segment could reach, by queries and by keys; the kernel drops those that none does.

    The library would find them by evaluating every pair of tokens on the host.
    """
    reached = _reached(time, block, longest, causal)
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
    blocks: int,
    *,
    longest: int | None = None,
    interpret: bool = False,
) -> Queries:
    """For TPU. No segment may be longer than `longest`."""
    time = query.shape[1]
    longest = min(longest or time, time)
    block = _block_size(blocks, len(query), time, longest, causal, interpret)
    step = _SPLASH_STEP if block % _SPLASH_STEP == 0 else _LANES
    config = splash.SplashConfig(
        block_q=block,
        block_kv=block,
        block_kv_compute=step,
        block_q_dkv=block,
        block_kv_dkv=block,
        block_kv_dkv_compute=step,
        residual_checkpoint_name="attention",
        q_prescaled_log2e=True,
        interpret=interpret,
    )

    def attention(query: Array, key: Array, value: Array, ranges: KeyRanges) -> Array:
        kernel = splash.SplashAttentionKernel(
            *_splash_blocks(len(query), block, longest, causal),
            config=config,
            is_mqa=False,
            save_residuals=False,
            mask_value=splash.base.DEFAULT_MASK_VALUE,
            mask_function=jnp.greater_equal if causal else None,
            fwd_mask_sparsity=1.0,
            dkv_mask_sparsity=1.0,
        )
        # The kernel takes no scale. Left to it, the change to base 2 would round the query once more.
        query = (query.astype(jnp.float32) * (query.shape[-1] ** -0.5 * splash.LOG2E)).astype(key.dtype)
        # As ids, starts rise along the row, which makes the skipping exact, and each padding token has its own.
        ids = splash.base.SegmentIds(ranges.start, ranges.start)
        return kernel(*(array.swapaxes(0, 1) for array in (query, key, value)), ids).swapaxes(0, 1)

    return as_one_row(attention, block, (query, key, value), segment_ranges(segment_ids, causal))
