"""Flash attention for Hopper."""

from functools import partial

from tokamax._src.ops.attention import pallas_mosaic_gpu_kernel_sm90 as library

from omni_jax.ops.attention.flash import Blocks
from omni_jax.ops.attention.hopper_backward import Streaming

# Not persistent: documents make tiles uneven, and the hardware's scheduler balances them better than a fixed order.
_config = partial(library.Config, block_q=64, persistent=False)

# Keys have two gradients, which leave registers for a shorter step.
BLOCKS = {
    "default": Blocks(library, _config(block_kv=128, num_stages=2), (Streaming(128, 2), Streaming(64, 4))),
    "deep": Blocks(library, _config(block_kv=128, num_stages=3), (Streaming(64, 4), Streaming(64, 4))),
    "short": Blocks(library, _config(block_kv=64, num_stages=2), (Streaming(64, 4), Streaming(64, 2))),
}
