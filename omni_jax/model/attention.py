"""The attention mixer. It has no position signal: the Mamba layers supply order."""

from flax import nnx
from jaxtyping import Array, Float, Int

from omni_jax.config import LanguageConfig
from omni_jax.model.layers import Execution, Linear
from omni_jax.ops.attention import attend, query_dtype
from omni_jax.ops.attention.cached import KeyValues, attend_cached
from omni_jax.ops.costs import attention_cost


class Attention(nnx.Module):
    def __init__(self, config: LanguageConfig, execution: Execution) -> None:
        self.head_size = config.head_size
        self.kernel = execution.kernels.attention
        self.q_proj = Linear(config.width, config.query_heads * config.head_size)
        self.k_proj = Linear(config.width, config.kv_heads * config.head_size)
        self.v_proj = Linear(config.width, config.kv_heads * config.head_size)
        self.o_proj = Linear(config.query_heads * config.head_size, config.width)

    def __call__(
        self, x: Float[Array, "rows time width"], segment_ids: Int[Array, "rows time"], cache: KeyValues | None
    ) -> tuple[Float[Array, "rows time width"], KeyValues | None]:
        dtype = query_dtype(self.kernel, x.dtype) if cache is None else x.dtype
        projections = self.q_proj(x, dtype), self.k_proj(x), self.v_proj(x)
        query, key, value = (projection.reshape(*x.shape[:2], -1, self.head_size) for projection in projections)
        if cache is None:
            with attention_cost(query, keys_seen=query.shape[1] / 2):
                mixed = attend(query, key, value, segment_ids, causal=True, kernel=self.kernel)
        else:
            mixed, cache = attend_cached(query, key, value, segment_ids, cache, kernel=self.kernel)
        return self.o_proj(mixed.reshape(*x.shape[:2], -1)), cache
