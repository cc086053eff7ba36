"""The attention mixer. It has no position signal: the Mamba layers supply order."""

from flax import nnx
from jaxtyping import Array, Float, Int

from omni_jax.config import LanguageConfig
from omni_jax.model.layers import Execution, Linear
from omni_jax.ops.attention import attend


class Attention(nnx.Module):
    def __init__(self, config: LanguageConfig, execution: Execution) -> None:
        self.head_size = config.head_size
        self.kernel = execution.kernels.attention
        self.q_proj = Linear(config.width, config.query_heads * config.head_size)
        self.k_proj = Linear(config.width, config.kv_heads * config.head_size)
        self.v_proj = Linear(config.width, config.kv_heads * config.head_size)
        self.o_proj = Linear(config.query_heads * config.head_size, config.width)

    def __call__(
        self, x: Float[Array, "rows time width"], segment_ids: Int[Array, "rows time"]
    ) -> Float[Array, "rows time width"]:
        query, key, value = (
            project(x).reshape(*x.shape[:2], -1, self.head_size) for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        mixed = attend(query, key, value, segment_ids, causal=True, kernel=self.kernel)
        return self.o_proj(mixed.reshape(*x.shape[:2], -1))
