"""The chunked scan in plain XLA: matmuls within a chunk, the recurrence between chunks."""

from functools import partial

import jax
import jax.numpy as jnp
from einops import rearrange

from omni_jax.ops.ssd.steps import Outputs, State, Steps

_einsum = partial(jnp.einsum, preferred_element_type=jnp.float32)


def scan(steps: Steps, state: State, chunk_size: int) -> tuple[Outputs, State]:
    time = steps.x.shape[1]
    size = min(chunk_size, time)
    chunks = jax.tree.map(lambda v: rearrange(v, "r (k t) ... -> k r t ...", t=size), steps.padded_to(size))
    state, y = jax.lax.scan(jax.checkpoint(_chunk, prevent_cse=False), state, chunks)
    return rearrange(y, "k r t ... -> r (k t) ...")[:, :time], state


def _chunk(state: State, steps: Steps) -> tuple[State, Outputs]:
    x, dt, log_decay, b, c, starts = steps
    dtype = x.dtype
    elapsed = jnp.moveaxis(jnp.cumsum(log_decay, axis=1), 1, -1)
    document = jnp.cumsum(starts, axis=1)[:, None, None]
    visible = jnp.tril(document[..., :, None] == document[..., None, :])
    decay = jnp.exp(jnp.where(visible, elapsed[..., :, None] - elapsed[..., None, :], -jnp.inf))
    from_start = jnp.where(document == 0, jnp.exp(elapsed), 0)
    u = jnp.moveaxis(x * dt[..., None], 1, 3)
    mixing = _einsum("rtgn,rsgn->rgts", c, b)[:, :, None] * decay
    y = _einsum("rghts,rghsp->rghtp", mixing.astype(dtype), u.astype(dtype))
    y += from_start[..., None] * _einsum("rtgn,rghpn->rghtp", c, state.astype(dtype))
    added = _einsum("rghsp,rsgn->rghpn", (u * decay[..., -1, :, None]).astype(dtype), b)
    return from_start[..., -1, None, None] * state + added, jnp.moveaxis(y, 3, 1).astype(dtype)
