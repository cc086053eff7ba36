"""Accumulate gradients of a loss that compares rows, such as a pairwise one, without ever splitting what it sees.

A first pass takes the log-probabilities, a micro-batch at a time. The loss then sees the whole batch, and gives its
slope at each token. The step's own loss is the log-probabilities times those slopes: a sum, with the same gradient.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from omni_jax.batch import Batch
from omni_jax.model.omni import Omni
from omni_jax.sharding import TOKENS, spec
from omni_jax.train.step import Loss, Metrics, is_maximum, micro_batches


def linear_loss(logprobs: Float[Array, "rows time"], batch: Batch) -> Metrics:
    return {"loss": (logprobs * batch.values["slopes"]).sum()}


@partial(jax.jit, static_argnames=("loss", "temperature", "parts"))
def linearise(model: Omni, batch: Batch, loss: Loss, temperature: float, parts: int) -> tuple[Array, Metrics]:
    """The values that `linear_loss` needs, and the figures that a step with `loss` would give."""
    by_part = jax.lax.map(lambda part: model(part, temperature).logprobs, micro_batches(batch, parts))
    logprobs = jnp.reshape(by_part.swapaxes(0, 1), batch.extent, out_sharding=spec(batch.extent, TOKENS))

    def total(logprobs: Float[Array, "rows time"]) -> tuple[Array, Metrics]:
        sums = loss(logprobs, batch)
        return sums["loss"], sums

    slopes, sums = jax.grad(total, has_aux=True)(logprobs)
    slopes = jnp.where(batch.loss_mask, slopes, 0)
    supervised = jnp.maximum(batch.loss_mask.sum(), 1)
    figures = {name: value if is_maximum(name) else value / supervised for name, value in sums.items()}
    return jnp.where(jnp.isfinite(sums["loss"]), slopes, jnp.nan), figures  # the step then skips, as it would have
