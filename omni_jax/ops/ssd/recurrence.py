"""The scan as its definition, a token at a time: the decoding step, and the form to read first."""

import jax
import jax.numpy as jnp

from omni_jax.ops.ssd.steps import Outputs, State, Steps


def scan(steps: Steps, state: State) -> tuple[Outputs, State]:
    def advance(state: State, step: Steps) -> tuple[State, jax.Array]:
        decay = jnp.where(step.starts[:, None, None], 0, jnp.exp(step.log_decay))
        b, c = step.b[:, :, None, None, :], step.c[:, :, None, None, :]
        state = decay[..., None, None] * state + (step.dt[..., None] * step.x)[..., None] * b
        return state, jnp.sum(state * c, axis=-1).astype(step.x.dtype)

    state, y = jax.lax.scan(advance, state, jax.tree.map(lambda v: v.swapaxes(0, 1), steps))
    return y.swapaxes(0, 1), state
