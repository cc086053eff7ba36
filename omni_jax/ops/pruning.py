"""Video pruning (EVS) with static shapes. The host knows how many of a video's tokens stay; here is decided which."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from omni_jax.batch import NO_MEDIA, Batch, Pruning
from omni_jax.ops.gather import take_in_row
from omni_jax.sharding import ROWS, TOKENS, shard


def novelty[A](outputs: Float[A, "... width"], earlier: Float[A, "... width"]) -> Float[A, "..."]:
    """1 - cosine, for NumPy and JAX arrays alike."""
    a, b = outputs.astype("float32"), earlier.astype("float32")  # type: ignore[attr-defined]
    return 1 - (a * b).sum(-1) / ((a * a).sum(-1) ** 0.5 * (b * b).sum(-1) ** 0.5 + 1e-16)


def _arrange_row(scores: Array, pruning: Pruning, index: Array, token_ids: Array, targets: Array) -> tuple[Array, ...]:
    # Within each video the most novel outputs come first, so its placeholders now name those that stay.
    ranked = jnp.lexsort((-scores, pruning.video))
    index = jnp.where(index == NO_MEDIA, NO_MEDIA, ranked[index])
    moves = (index != NO_MEDIA) & (pruning.earlier[index] != NO_MEDIA)
    position = jnp.arange(len(index))
    order = jnp.lexsort((jnp.where(moves, index, len(scores)), jnp.where(moves, pruning.closing[index], position)))
    arranged = token_ids[order]
    return index[order], arranged, jnp.where(jnp.roll(arranged != token_ids, -1), jnp.roll(arranged, -1), targets)


def prune_videos(batch: Batch, outputs: Float[Array, "rows outputs width"]) -> Batch:
    """The batch with each video's surviving tokens under their own tubelet's label."""
    patches = batch.patches
    assert patches is not None and patches.pruning is not None
    outputs, earlier = jax.lax.stop_gradient(outputs), patches.pruning.earlier
    scores = jnp.where(earlier == NO_MEDIA, -jnp.inf, novelty(outputs, take_in_row(outputs, earlier)))
    inputs = (scores, patches.pruning, patches.output_index, batch.token_ids, batch.targets)
    inputs = jax.tree.map(lambda array: shard(array, ROWS), inputs)
    by_row = jax.shard_map(jax.vmap(_arrange_row), out_specs=jax.typeof(inputs[0]).sharding.spec, check_vma=False)
    index, token_ids, targets = (shard(array, TOKENS) for array in by_row(*inputs))
    return replace(
        batch, token_ids=token_ids, targets=targets, patches=replace(patches, output_index=index, pruning=None)
    )
