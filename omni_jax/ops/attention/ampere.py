"""Flash attention for Ampere and Ada. Every entry fits the 99 KiB of shared memory that an L4 gives a program."""

from tokamax._src.ops.attention import pallas_mosaic_gpu_kernel_sm80 as library

from omni_jax.ops.attention.flash import Blocks
from omni_jax.ops.attention.mma_backward import Streaming

BLOCKS = {
    "default": Blocks(library, library.Config(block_q=64, block_kv=64), (Streaming(32, 3), Streaming(32, 3))),
    "long": Blocks(library, library.Config(block_q=128, block_kv=64), (Streaming(64, 2), Streaming(32, 2))),
}
