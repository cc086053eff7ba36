"""The decays of a chunk, which every chunked form reads.

Within a chunk that the state S enters, with t and s its tokens:

    y_t = from_start_t S c_t + sum over s <= t in t's document of exp(elapsed_t - elapsed_s) (c_t . b_s) dt_s x_s
    S'  = from_start_last S + sum over s of to_end_s x_s b_s^T

A kernel's backward pass stops at these arrays; JAX differentiates the rest.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from einops import rearrange
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from omni_jax.ops.ssd.steps import Steps

type PerToken = Float[Array, "rows chunks groups heads size"]


class Decays(NamedTuple):
    dt: PerToken
    elapsed: PerToken  # the log decay since the start of the chunk or, if later, of the document
    from_start: PerToken  # what is left of the entering state
    to_end: PerToken  # a token's weight in the leaving state, dt included
    total: Float[Array, "rows chunks groups heads"]  # the last from_start
    document: Int[Array, "rows chunks size"]  # 0 continues the previous chunk's


def chunk_decays(steps: Steps, size: int) -> Decays:
    """`size` must divide the time."""
    dt, log_decay = (rearrange(v, "r (k t) g h -> r k g h t", t=size) for v in (steps.dt, steps.log_decay))
    document = jnp.cumsum(rearrange(steps.starts, "r (k t) -> r k t", t=size), axis=-1)
    # A running sum as a matmul is one fast op on every back end, and lets no rounding pass between documents.
    summed = visible(document).astype(jnp.float32)
    elapsed = jnp.einsum("rkghs,rkts->rkght", log_decay, summed, precision=jax.lax.Precision.HIGHEST)
    per_head = document[:, :, None, None]
    from_start = jnp.exp(jnp.where(per_head == 0, elapsed, -jnp.inf))
    to_end = dt * jnp.exp(jnp.where(per_head == per_head[..., -1:], elapsed[..., -1:] - elapsed, -jnp.inf))
    return Decays(dt, elapsed, from_start, to_end, from_start[..., -1], document)


def visible(document: Int[Array, "rows chunks size"]) -> Bool[Array, "rows chunks size size"]:
    """Whether token t sees token s, at [t, s]."""
    return jnp.tril(document[..., :, None] == document[..., None, :])


def in_parts(values: Float[Array, "*shape"], dtype: DTypeLike) -> list[Float[Array, "*shape"]]:
    """Float32 values as a kernel's matmuls take them: rounded to `dtype`, and then what that lost.

    Every rounding on the way into or out of the state counts in full for a head that forgets little.
    """
    rounded = values.astype(dtype)
    return [rounded, (values - rounded.astype(jnp.float32)).astype(dtype)]
