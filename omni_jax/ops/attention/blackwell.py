"""Flash attention for Blackwell. The forward kernel multiplies with tcgen05, and the backward with the slower `mma`."""

from functools import partial

from tokamax._src.ops.attention import pallas_mosaic_gpu_kernel_sm100 as library

from omni_jax.ops.attention.flash import Blocks
from omni_jax.ops.attention.mma_backward import Streaming

_config = partial(library.Config, block_q=128, block_kv=128, collective=False)

BLOCKS = {
    "default": Blocks(library, _config(num_stages=2), (Streaming(64, 2), Streaming(32, 4))),
    "short": Blocks(library, _config(num_stages=1), (Streaming(32, 2), Streaming(32, 2))),
}
