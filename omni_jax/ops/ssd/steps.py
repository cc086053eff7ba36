"""What every form of the scan takes: one device's tokens, with padding and documents already folded in."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

type State = Float[Array, "rows groups heads head_size state"]
type Outputs = Float[Array, "rows time groups heads head_size"]


class Steps(NamedTuple):
    """S_t = [not starts_t] exp(log_decay_t) S_(t-1) + dt_t x_t b_t^T, and y_t = S_t c_t. `heads` are one group's.

    A step of all zeros leaves the state as it is.
    """

    x: Float[Array, "rows time groups heads head_size"]
    dt: Float[Array, "rows time groups heads"]
    log_decay: Float[Array, "rows time groups heads"]
    b: Float[Array, "rows time groups state"]
    c: Float[Array, "rows time groups state"]
    starts: Bool[Array, "rows time"]

    def padded_to(self, multiple: int) -> "Steps":
        missing = -self.x.shape[1] % multiple
        return jax.tree.map(lambda v: jnp.pad(v, [(0, 0), (0, missing)] + [(0, 0)] * (v.ndim - 2)), self)
