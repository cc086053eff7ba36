"""Generation's compiled programs, and the few sizes at which they compile."""

from functools import lru_cache, partial
from typing import Any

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


class Blueprint:
    """A model without its weights, as a static argument that compares by identity. The weights travel as a flat
    dictionary, since walking a tree of modules at every token would take longer than the token."""

    def __init__(self, structure: Any) -> None:
        self._structure = structure

    def filled(self, weights: Weights) -> Omni:
        return with_weights(self._structure.unflatten([]), weights)


def blueprint_of(model: Omni) -> Blueprint:
    """Like models get the same one, and so share their compiled programs."""
    return _one_blueprint(jax.tree.structure(with_weights(model, dict.fromkeys(weights_of(model)))))


_one_blueprint = lru_cache(Blueprint)


@partial(jax.jit, static_argnums=(0, 1, 2))
def new_cache(blueprint: Blueprint, slots: int, context: int) -> Cache:
    return empty_cache(blueprint.filled({}).language, slots, context)


@partial(jax.jit, static_argnums=0)
def encode(blueprint: Blueprint, weights: Weights, batch: Batch) -> Float[Array, "outputs width"]:
    """One row's patches, or else its sounds."""
    model = blueprint.filled(weights)
    if batch.patches is not None:
        return shard(model.see(batch.patches), REPLICATED)[0]
    assert batch.sounds is not None
    return shard(model.hear(batch.sounds), REPLICATED)[0]


@partial(jax.jit, static_argnums=0, donate_argnums=2)
def prefill(
    blueprint: Blueprint,
    weights: Weights,
    cache: Cache,
    token_ids: Int[Array, "rows time"],
    media: Float[Array, "rows time width"],
    is_media: Bool[Array, "rows time"],
    lengths: Int[Array, " rows"],
) -> Cache:
    language = blueprint.filled(weights).language
    left = shard(lengths[:, None] - jnp.arange(token_ids.shape[1]), TOKENS)
    x = jnp.where(is_media[..., None], shard(media, TOKENS), language.embed(token_ids))
    hidden, memories = language.extend(x, (left > 0).astype(jnp.int32), cache.memories)
    last = jnp.where((left == 1)[..., None], hidden, 0).sum(1)
    return Cache(memories, language.logits(last)).laid_out_like(cache)


@partial(jax.jit, static_argnums=0, donate_argnums=2)
def decode(
    blueprint: Blueprint, weights: Weights, cache: Cache, draw: Draw
) -> tuple[Cache, tuple[Int[Array, " slots"], Float[Array, " slots"]]]:
    """Take a token in each active slot, and feed it back."""
    language = blueprint.filled(weights).language
    tokens, logprobs = sample(cache.logits, draw)
    segment_ids = shard(draw.active[:, None].astype(jnp.int32), TOKENS)
    hidden, memories = language.extend(language.embed(tokens[:, None]), segment_ids, cache.memories)
    return Cache(memories, language.logits(hidden[:, 0])).laid_out_like(cache), (tokens, logprobs)
