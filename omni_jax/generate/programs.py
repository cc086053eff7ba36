"""Generation's compiled programs, and the few sizes at which they compile."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from omni_jax.batch import Batch
from omni_jax.generate.cache import Cache, empty_cache
from omni_jax.generate.sampling import Draw, sample
from omni_jax.model.omni import Omni
from omni_jax.model.state import Weights, weights_of, with_weights
from omni_jax.sharding import REPLICATED, TOKENS, shard

_SMALLEST = 64


def size_ladder(most: int, *, half_steps: bool = False) -> list[int]:
    """Powers of two, and with `half_steps` the sizes midway, up to `most` itself."""
    powers = [_SMALLEST << step for step in range(most.bit_length())]
    sizes = powers + [power * 3 // 2 for power in powers[1:] if half_steps]
    return [*sorted(size for size in sizes if size < most), most]


def rung(ladder: list[int], size: int) -> int:
    return next(step for step in ladder if step >= size)


class Programs:
    """Weights are a flat dictionary: walking a tree of modules at every token would take longer than the token."""

    def __init__(self, model: Omni) -> None:
        self._model = with_weights(model, dict.fromkeys(weights_of(model)))
        self.empty_cache = jax.jit(partial(empty_cache, self._model.language), static_argnums=(0, 1))
        self.encode = jax.jit(self._encode)
        self.prefill = jax.jit(self._prefill, donate_argnums=1)
        self.decode = jax.jit(self._decode, donate_argnums=1)

    def _encode(self, weights: Weights, batch: Batch) -> Float[Array, "outputs width"]:
        """One row's patches, or else its sounds."""
        model = with_weights(self._model, weights)
        if batch.patches is not None:
            return shard(model.see(batch.patches), REPLICATED)[0]
        assert batch.sounds is not None
        return shard(model.hear(batch.sounds), REPLICATED)[0]

    def _prefill(
        self,
        weights: Weights,
        cache: Cache,
        token_ids: Int[Array, " time"],
        media: Float[Array, "time width"],
        is_media: Bool[Array, " time"],
        length: Int[Array, ""],
    ) -> Cache:
        language = with_weights(self._model, weights).language
        position = shard(jnp.arange(len(token_ids))[None], TOKENS)
        x = jnp.where(is_media[:, None], shard(media[None], TOKENS), language.embed(token_ids[None]))
        hidden, memories = language.extend(x, (position < length).astype(jnp.int32), cache.memories)
        last = jnp.where((position == length - 1)[..., None], hidden, 0).sum(1)
        return Cache(memories, language.logits(last)).laid_out_like(cache)

    def _decode(
        self, weights: Weights, cache: Cache, draw: Draw
    ) -> tuple[Cache, tuple[Int[Array, " slots"], Float[Array, " slots"]]]:
        """Take a token in each active slot, and feed it back."""
        language = with_weights(self._model, weights).language
        tokens, logprobs = sample(cache.logits, draw)
        segment_ids = shard(draw.active[:, None].astype(jnp.int32), TOKENS)
        hidden, memories = language.extend(language.embed(tokens[:, None]), segment_ids, cache.memories)
        return Cache(memories, language.logits(hidden[:, 0])).laid_out_like(cache), (tokens, logprobs)
