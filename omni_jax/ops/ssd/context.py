"""The scan over time that is split between devices. The state is linear in its start, so shards pass only summaries."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from omni_jax.ops.ssd.steps import State, Steps
from omni_jax.sharding import Axes


def boundary_states(steps: Steps, initial_state: State, time_axes: Axes) -> tuple[State, State]:
    """The state that enters this shard, and the state that leaves the last."""
    decays, added = jax.lax.all_gather(_summary(steps), time_axes)
    entering = state = initial_state
    for shard in range(len(decays)):
        entering = jnp.where(jax.lax.axis_index(time_axes) == shard, state, entering)
        state = decays[shard, ..., None, None] * state + added[shard]
    return entering, state


@jax.checkpoint
def _summary(steps: Steps) -> tuple[Float[Array, "rows groups heads"], State]:
    """These steps turn a state S into decay * S + added."""
    # Summed from the end, so the tokens that still matter have small, exact sums.
    log_decay = jnp.where(steps.starts[..., None, None], -jnp.inf, steps.log_decay)
    remaining = jnp.exp(jax.lax.cumsum(jnp.pad(log_decay, ((0, 0), (0, 1), (0, 0), (0, 0))), axis=1, reverse=True))
    weighted = (steps.x * (steps.dt * remaining[:, 1:])[..., None]).astype(steps.x.dtype)
    return remaining[:, 0], jnp.einsum("rtghp,rtgn->rghpn", weighted, steps.b, preferred_element_type=jnp.float32)
