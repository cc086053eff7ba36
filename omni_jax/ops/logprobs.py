"""Log-probabilities of chosen tokens, without an array of tokens x vocabulary."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from omni_jax.ops.rounds import sum_over_rounds
from omni_jax.ops.tokenwise import tokenwise

type Logits = Callable[[Any, Float[Array, "chunk width"]], Float[Array, "chunk vocabulary"]]


class Predictions(NamedTuple):
    logprobs: Float[Array, "rows time"]  # 0 outside the mask
    wrong: Bool[Array, "rows time"]  # in the mask, and not the likeliest token


def _chunk_scores(
    logits_of: Logits, index: Array, head: Any, hidden: Array, targets: Array, chunks: Int[Array, "rounds chunk"]
) -> Float[Array, "tokens 2"]:
    tokens = chunks[index]
    logits = logits_of(head, hidden.at[tokens].get(mode="fill", fill_value=0))
    is_target = jnp.arange(logits.shape[-1]) == targets.at[tokens].get(mode="clip")[:, None]
    target_logits = jnp.where(is_target, logits, 0).sum(-1)
    scores = jnp.stack([target_logits - jax.nn.logsumexp(logits, -1), target_logits < logits.max(-1)], -1)
    return jnp.zeros((len(hidden), 2)).at[tokens].set(scores, mode="drop")


def target_logprobs(
    logits_of: Logits,
    head: Any,
    hidden: Float[Array, "rows time width"],
    targets: Int[Array, "rows time"],
    mask: Bool[Array, "rows time"],
    *,
    chunk_size: int,
) -> Predictions:
    """Only the tokens in `mask` reach `logits_of(head, hidden)`, `chunk_size` at a time."""

    def on_device(head: Any, hidden: Array, targets: Array, mask: Array) -> Predictions:
        size = min(chunk_size, len(mask))
        most = -(-len(mask) // size)
        chunks = jnp.flatnonzero(mask, size=most * size, fill_value=len(mask)).reshape(most, size)
        rounds = 1 if most == 1 else -(-mask.sum() // size)
        scores = sum_over_rounds(partial(_chunk_scores, logits_of), rounds, head, hidden, targets, chunks)
        return Predictions(scores[:, 0], scores[:, 1] > 0)

    return tokenwise(on_device, head, hidden, targets, mask)
