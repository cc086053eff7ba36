"""From logits to a token. Each slot has its own settings, which are data and never shapes."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from omni_jax.errors import UserError, require_positive

NO_TOKEN = -1


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int = 1024
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    stop_token_ids: tuple[int, ...] = ()
    stop: tuple[str, ...] = ()
    reasoning_budget: int | None = None  # tokens of thought after which </think> is forced
    seed: int = 0
    logprob_temperature: float = 1.0  # at which log-probabilities are reported; top-k and top-p never count

    def __post_init__(self) -> None:
        require_positive(self, "max_new_tokens", "top_p", "logprob_temperature")
        for name in ("temperature", "top_k", "reasoning_budget", "seed"):
            if not 0 <= (getattr(self, name) or 0) < math.inf:
                raise UserError(f"--{name} is {getattr(self, name)}; it must be 0 or more.")
        if self.top_p > 1 or "" in self.stop:
            raise UserError("--top_p must be at most 1, and a stop string must not be empty.")


class Draw(NamedTuple):
    """How each slot takes its next token. The host supplies the randomness, so no mesh or neighbour can alter it."""

    active: Bool[Array, " slots"]
    temperature: Float[Array, " slots"]
    top_k: Int[Array, " slots"]
    top_p: Float[Array, " slots"]
    uniform: Float[Array, " slots"]  # in [0, 1)
    forced: Int[Array, " slots"]  # or NO_TOKEN
    logprob_temperature: Float[Array, " slots"]


def _keep_top(
    probabilities: Float[Array, "slots vocabulary"],
    weights: Float[Array, "slots vocabulary"],
    needed: Float[Array, " slots"],
    on: Bool[Array, " slots"],
) -> Float[Array, "slots vocabulary"]:
    """Keep the fewest likeliest tokens whose `weights` reach `needed`.

    Positive floats order as their bits do, so the threshold is found bit by bit, which is cheaper than a sort.
    """
    bits = jax.lax.bitcast_convert_type(probabilities, jnp.int32)

    def try_bit(index: Array, threshold: Array) -> Array:
        trial = threshold | (1 << (29 - index))  # 1.0 sets none higher
        return jnp.where(on & (jnp.where(bits >= trial[:, None], weights, 0).sum(-1) >= needed), trial, threshold)

    threshold = jax.lax.fori_loop(0, jnp.where(on.any(), 30, 0), try_bit, jnp.zeros(len(bits), jnp.int32))
    return jnp.where(bits >= threshold[:, None], probabilities, 0)


def sample(logits: Float[Array, "slots vocabulary"], draw: Draw) -> tuple[Int[Array, " slots"], Float[Array, " slots"]]:
    """The tokens and their log-probabilities."""
    shifted = logits - logits.max(-1, keepdims=True)

    def at_random() -> Array:
        kept = jnp.exp(shifted / jnp.maximum(draw.temperature, 1e-20)[:, None])
        kept = _keep_top(kept, jnp.ones_like(kept), draw.top_k, draw.top_k > 0)
        kept = _keep_top(kept, kept, draw.top_p * kept.sum(-1), draw.top_p < 1)
        running = jnp.where(kept > 0, jnp.cumsum(kept, -1), -1)
        return jnp.argmax(running >= draw.uniform[:, None] * running.max(-1, keepdims=True), -1)

    likeliest, is_random = logits.argmax(-1), draw.temperature > 0
    tokens = jnp.where(is_random, jax.lax.cond(is_random.any(), at_random, lambda: likeliest), likeliest)
    tokens = jnp.where(draw.forced == NO_TOKEN, tokens, draw.forced)
    logprobs = jax.nn.log_softmax(shifted / draw.logprob_temperature[:, None])
    return tokens, jnp.take_along_axis(logprobs, tokens[:, None], -1)[:, 0]
