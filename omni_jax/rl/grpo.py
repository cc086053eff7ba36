"""Group relative policy optimisation: its advantages and its loss."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from omni_jax.batch import Batch
from omni_jax.errors import UserError
from omni_jax.train.step import Metrics


@dataclass(frozen=True)
class Grpo:
    """The objective. It reads the values `advantages` and, with a KL term, `reference_logprobs`.

    `old_logprobs` are the trainer's own, from before the first update on these replies; without them this update is the
    first. `sampler_logprobs` are those that the replies were drawn with, which rounding makes a little different.
    """

    group_size: int = 8
    """Replies to each prompt. It must divide the batch size."""
    clip_low: float = 0.2
    """The ratio of new to old probability stops counting below 1 - clip_low and above 1 + clip_high."""
    clip_high: float = 0.2
    kl_weight: float = 0.0
    """Of the divergence from the starting weights, which then stay in memory too."""
    shuffle_rewards: bool = False
    """A control: learn from rewards dealt out at random. The logged reward should then stay flat."""
    sampler_cap: float = 2.0
    """A token is weighted by the trainer's probability over the sampler's, up to this."""

    def __post_init__(self) -> None:
        if self.group_size < 2 or not min(self.clip_low, self.clip_high, self.kl_weight) >= 0:
            raise UserError("--grpo.group_size must be at least 2, and the clips and kl_weight must not be negative.")
        if not self.sampler_cap >= 1:
            raise UserError(f"--grpo.sampler_cap is {self.sampler_cap}; it must be at least 1.")

    @property
    def value_names(self) -> tuple[str, ...]:
        """Of `rl`'s batches."""
        return ("advantages", "sampler_logprobs", *(["reference_logprobs"] if self.kl_weight else []))

    def advantages(self, rewards: Float[np.ndarray, " samples"]) -> Float[np.ndarray, " samples"]:
        """Standardised within each group. Equal rewards give zeros."""
        groups = rewards.reshape(-1, self.group_size)
        centred = np.where(np.ptp(groups, axis=1, keepdims=True) > 0, groups - groups.mean(1, keepdims=True), 0)
        return (centred / (groups.std(1, ddof=1, keepdims=True) + 1e-6)).ravel()

    def __call__(self, logprobs: Float[Array, "rows time"], batch: Batch) -> Metrics:
        def masked(values: Array) -> Array:
            return jnp.where(batch.loss_mask, values, 0)

        old = batch.values.get("old_logprobs", jax.lax.stop_gradient(logprobs))
        sampled = batch.values.get("sampler_logprobs", old)
        weights = jnp.minimum(jnp.exp(masked(old - sampled)), self.sampler_cap)
        advantages = weights * masked(batch.values["advantages"])
        ratio = jnp.exp(masked(logprobs - old))
        clipped = jnp.clip(ratio, 1 - self.clip_low, 1 + self.clip_high)
        sums = {
            "loss": -jnp.minimum(ratio * advantages, clipped * advantages).sum(),
            "clipped_share": (clipped * advantages < ratio * advantages).sum(),
            "logprob_gap": jnp.abs(masked(logprobs - sampled)).max(),
        }
        if self.kl_weight:
            shift = masked(batch.values["reference_logprobs"] - logprobs)
            sums["kl"] = (jnp.expm1(shift) - shift).sum()  # unbiased, and never negative
            sums["loss"] += self.kl_weight * sums["kl"]
        return sums
