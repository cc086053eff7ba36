"""AdamW with clipping, and its schedule."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float

from omni_jax.errors import UserError
from omni_jax.model.state import Weights

_LARGEST_BFLOAT16_BETA = 0.99  # rounding moves a bfloat16 number by up to 0.4%
_SHORTEST_SECOND_WARMUP = 10  # steps
_FLOAT32 = np.finfo(np.float32)


@dataclass(frozen=True)
class Optimizer:
    """AdamW. The learning rate rises linearly, then falls along a cosine."""

    warmup_share: float = 0.05
    """The share of the steps over which the rate rises."""
    final_share: float = 0.1
    """The last step's rate, as a share of the peak."""
    weight_decay: float = 0.033
    """On matrices only."""
    clip_norm: float = 1.0
    """The largest global norm of the gradient."""
    beta1: float = 0.9
    beta2: float = 0.95
    eps: float = 1e-8
    moments_dtype: Literal["float32", "bfloat16"] = "float32"
    """How Adam's moments are stored. bfloat16 saves 4 bytes for each trained weight; the update stays float32."""

    def __post_init__(self) -> None:
        for name in ("warmup_share", "final_share"):
            if not 0 <= getattr(self, name) <= 1:
                raise UserError(f"--optimizer.{name} is {getattr(self, name)}; it must lie between 0 and 1.")
        # The update is in float32, where a beta may round to 1 and eps to 0. Either would divide 0 by 0.
        for name in ("beta1", "beta2"):
            if not 0 <= getattr(self, name) <= 1 - float(_FLOAT32.eps):
                raise UserError(f"--optimizer.{name} is {getattr(self, name)}; it must be at least 0 and below 1.")
        for name, least in (("eps", float(_FLOAT32.tiny)), ("weight_decay", 0.0)):
            if not least <= getattr(self, name) <= float(_FLOAT32.max):
                raise UserError(
                    f"--optimizer.{name} is {getattr(self, name)}; it must be at least {least:.2g}, and finite."
                )
        if not self.clip_norm >= float(_FLOAT32.tiny):
            raise UserError(f"--optimizer.clip_norm is {self.clip_norm}; it must be positive.")
        if self.moments_dtype == "bfloat16" and max(self.beta1, self.beta2) > _LARGEST_BFLOAT16_BETA:
            raise UserError(
                f"--optimizer.moments_dtype bfloat16 needs betas of at most {_LARGEST_BFLOAT16_BETA}: "
                "a slower decay is lost in rounding."
            )

    def learning_rates(
        self, peak: float, steps: int, done: int = 0, last_rate: float | None = None
    ) -> Float[np.ndarray, " steps"]:
        """The first is above zero, so no step is wasted.

        A resumed run has `done` steps, the last at `last_rate`. Where more steps or a higher peak have lifted the
        schedule above that, the rate warms up again until it meets the schedule.
        """
        warmup = max(1, round(self.warmup_share * steps))
        schedule = optax.warmup_cosine_decay_schedule(
            0.0, peak, warmup, max(steps, warmup + 1), peak * self.final_share
        )
        rates = np.array(jax.jit(schedule)(np.arange(1, steps + 1)), np.float64)
        if self.warmup_share and last_rate is not None and rates[done - 1] > 1.001 * last_rate:
            rise = peak / max(warmup, _SHORTEST_SECOND_WARMUP)
            rates[done:] = np.minimum(rates[done:], last_rate + rise * np.arange(1, steps - done + 1))
        return rates

    def update(
        self,
        weights: Weights,
        gradients: Weights,
        gradient_norm: Float[Array, ""],
        moments: optax.ScaleByAdamState,
        learning_rate: Float[Array, ""],
        decayed: Mapping[str, Bool[Array, ""] | bool],
        applied: Bool[Array, ""],
    ) -> tuple[Weights, optax.ScaleByAdamState]:
        """Unless `applied`, nothing changes: for the moments, the gradients become 0 and the betas 1.

        Clipping and skipping are scalars, so they fuse into the update. On the CPU, a choice between the old moments
        and the new would copy them.
        """
        clipped = optax.tree.scale(jnp.minimum(1, self.clip_norm / gradient_norm), gradients)
        clipped = jax.tree.map(lambda gradient: jnp.where(applied, gradient, 0), clipped)
        count = moments.count + applied

        def averaged(old: Any, beta: float, power: int) -> tuple[Any, Any]:
            kept, added = jnp.where(applied, beta, 1), 1 - beta
            new = jax.tree.map(
                lambda old, gradient: kept * old.astype(jnp.float32) + added * gradient**power, old, clipped
            )
            return optax.tree.cast(new, self.moments_dtype), optax.tree.bias_correction(
                new, beta, jnp.maximum(count, 1)
            )

        (mu, mean), (nu, square) = averaged(moments.mu, self.beta1, 1), averaged(moments.nu, self.beta2, 2)

        def updated(path: str, weight: Array) -> Array:
            decay = self.weight_decay * decayed.get(path, False)
            direction = mean[path] / (jnp.sqrt(square[path]) + self.eps) + decay * weight
            return jnp.where(applied, weight - learning_rate * direction, weight)

        return {path: updated(path, weight) for path, weight in weights.items()}, optax.ScaleByAdamState(count, mu, nu)


def moment_shapes(weights: Weights, dtype: str = "float32") -> optax.ScaleByAdamState:
    """Moments lie where their weights do."""
    shapes = {path: jax.ShapeDtypeStruct(w.shape, dtype, sharding=w.sharding) for path, w in weights.items()}
    everywhere = next(iter(shapes.values())).sharding.update(spec=jax.P())
    return optax.ScaleByAdamState(jax.ShapeDtypeStruct((), jnp.int32, sharding=everywhere), shapes, shapes)
