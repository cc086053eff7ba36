"""What generation keeps on the devices: for each slot, every layer's memory and the next token's logits."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from omni_jax.model.attention import Attention
from omni_jax.model.language import LanguageModel, Memory
from omni_jax.model.mamba import Mamba, MambaMemory
from omni_jax.ops.attention.cached import KeyValues, cache_shape
from omni_jax.sharding import HISTORY, REPLICATED, ROWS, SCAN_STATE, WHOLE_TIME, Layout, spec


class Cache(NamedTuple):
    memories: list[Memory | None]
    logits: Float[Array, "slots vocabulary"]

    def laid_out_like(self, other: "Cache") -> "Cache":
        """A step must return the layout that it was given, or the next would compile anew."""
        return jax.tree.map(lambda new, old: jax.reshard(new, jax.typeof(old).sharding.spec), self, other)


def empty_cache(model: LanguageModel, slots: int, context: int) -> Cache:
    """Call it under jit."""
    config, mamba, dtype = model.config, model.config.mamba, model.execution.dtype

    def zeros(shape: tuple[int, ...], dtype: DTypeLike, layout: Layout) -> Array:
        return jnp.zeros((slots, *shape), dtype, out_sharding=spec((slots, *shape), layout))

    def memory(mixer: object) -> Memory | None:
        if isinstance(mixer, Mamba):
            state = zeros((mamba.heads, mamba.head_size, mamba.state_size), jnp.float32, SCAN_STATE)
            return MambaMemory(
                state, tuple(zeros((mamba.conv_taps - 1, width), dtype, HISTORY) for width in mixer.widths)
            )
        if isinstance(mixer, Attention):
            shape = cache_shape(context, config.query_heads, config.kv_heads, config.head_size)
            return KeyValues(
                zeros(shape, dtype, WHOLE_TIME), zeros(shape, dtype, WHOLE_TIME), zeros((), jnp.int32, ROWS)
            )
        return None

    return Cache([memory(layer.mixer) for layer in model.layers], zeros((config.vocabulary,), jnp.float32, REPLICATED))


@partial(jax.jit, donate_argnums=0)
def copy_into(cache: Cache, prompt: Cache, slots: Bool[Array, " slots"]) -> Cache:
    """Overwrite the chosen slots, whole, with the one row of `prompt`, whose context may be shorter."""

    def copy(old: Array, new: Array) -> Array:
        new = jnp.pad(new, [(0, 0), *((0, a - b) for a, b in zip(old.shape[1:], new.shape[1:], strict=True))])
        return jnp.where(slots.reshape(-1, *[1] * (old.ndim - 1)), new, old)

    return jax.tree.map(copy, cache, prompt).laid_out_like(cache)


@jax.jit
def keep_slots(cache: Cache, slots: Int[Array, " fewer"]) -> Cache:
    """A smaller cache that has only these."""

    def take(array: Array) -> Array:
        _, *others = jax.typeof(array).sharding.spec
        by_slot = spec(slots.shape, ROWS)[0] if array is not cache.logits else None
        return array.at[slots].get(out_sharding=jax.P(by_slot, *others))

    return jax.tree.map(take, cache)
