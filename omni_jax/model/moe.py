"""The mixture-of-experts mixer."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from omni_jax.config import ExpertsConfig
from omni_jax.model.layers import Adapter, Execution, Linear, Mlp, buffer, matrix, parameter, relu_squared
from omni_jax.ops.experts import routed_experts
from omni_jax.ops.gather import document_sums
from omni_jax.ops.grouped_matmul import grouped_matmul
from omni_jax.ops.linear import float32_linear
from omni_jax.ops.low_rank import grouped_low_rank
from omni_jax.ops.tokenwise import tokenwise


class Balance(NamedTuple):
    """How evenly a layer routed its real tokens."""

    load: Int[Array, " experts"]
    auxiliary_loss: Float[Array, ""]  # summed over documents; each is 1 when even
    rounds: Int[Array, ""] | int = 1  # that the busiest device took to apply its experts


def _top(scores: Float[Array, "rows time experts"], count: int) -> Int[Array, "rows time count"]:
    return tokenwise(lambda _, scores: jax.lax.top_k(scores, count)[1], None, jax.lax.stop_gradient(scores))


class Router(nnx.Module):
    def __init__(self, width: int, config: ExpertsConfig) -> None:
        self.config = config
        self.weight = parameter(config.count, width, split=(-1,))
        self.e_score_correction_bias = buffer(config.count)

    def __call__(
        self, x: Float[Array, "rows time width"], segment_ids: Int[Array, "rows time"]
    ) -> tuple[Int[Array, "rows time k"], Float[Array, "rows time k"], Balance]:
        config = self.config
        logits = tokenwise(lambda weight, x: float32_linear(x, weight), self.weight[...].astype(jnp.float32), x)
        scores = jax.nn.sigmoid(checkpoint_name(logits, "routing"))
        # The bias steers the choice, never the gates. The choice is saved: recomputed, a near tie could flip.
        chosen = _top(scores + self.e_score_correction_bias[...], config.per_token)
        chosen = checkpoint_name(jnp.where(segment_ids[..., None] > 0, chosen, config.count), "routing")
        is_chosen = chosen[..., None] == jnp.arange(config.count)
        gates = jnp.where(is_chosen, scores[:, :, None], 0).sum(-1)
        if config.normalize:
            gates /= jnp.where(chosen < config.count, gates.sum(-1, keepdims=True) + 1e-20, 1)
        return (
            chosen,
            gates * config.scale,
            Balance(is_chosen.sum((0, 1, 2)), self._auxiliary_loss(scores, segment_ids)),
        )

    def _auxiliary_loss(self, scores: Float[Array, "rows time experts"], segment_ids: Array) -> Float[Array, ""]:
        """Experts x the sum of (share of a document's unbiased picks) x (mean normalised score)."""
        picked = (_top(scores, self.config.per_token)[..., None] == jnp.arange(self.config.count)).sum(2)
        picks = document_sums(picked / self.config.per_token, segment_ids)
        shares = document_sums(scores / (scores.sum(-1, keepdims=True) + 1e-20), segment_ids)
        lengths = jnp.maximum(picks.sum(-1, keepdims=True), 1)
        return self.config.count * (picks * shares / jnp.square(lengths)).sum()


class GroupedLinear(nnx.Module):
    def __init__(self, count: int, inputs: int, outputs: int, kernel: str) -> None:
        self.weight = matrix(count, outputs, inputs, split=(0, -1, -2))
        self.adapter: Adapter | None = nnx.data(None)
        self.kernel = kernel

    def __call__(
        self, rows: Float[Array, "rows inputs"], sizes: Int[Array, " experts"]
    ) -> Float[Array, "rows outputs"]:
        y = grouped_matmul(rows, self.weight[...], sizes, self.kernel)
        if (adapter := self.adapter) is not None:
            y += grouped_low_rank(rows, adapter.a[...], adapter.b[...], sizes, adapter.scale, self.kernel)
        return y


class Experts(nnx.Module):
    def __init__(self, width: int, config: ExpertsConfig, kernel: str) -> None:
        self.up_proj = GroupedLinear(config.count, width, config.width, kernel)
        self.down_proj = GroupedLinear(config.count, config.width, width, kernel)

    def __call__(
        self, rows: Float[Array, "rows width"], gates: Float[Array, "rows 1"], sizes: Int[Array, " experts"]
    ) -> Float[Array, "rows width"]:
        in_use = jnp.arange(len(rows))[:, None] < sizes.sum()
        inner = jnp.where(in_use, checkpoint_name(self.up_proj(rows, sizes), "projection"), 0)
        # Gating before the last product spares the backward pass from recomputing it.
        return self.down_proj((relu_squared(inner.astype(jnp.float32)) * gates).astype(rows.dtype), sizes)


class MixtureOfExperts(nnx.Module):
    def __init__(self, width: int, config: ExpertsConfig, execution: Execution) -> None:
        self.gate = Router(width, config)
        latent = config.latent_width
        self.fc1_latent_proj = Linear(width, latent) if latent else nnx.data(None)
        self.experts = Experts(latent or width, config, execution.kernels.experts)
        self.fc2_latent_proj = Linear(latent, width) if latent else nnx.data(None)
        self.shared_experts = Mlp(width, config.shared_width, width)

    def __call__(
        self, x: Float[Array, "rows time width"], segment_ids: Int[Array, "rows time"]
    ) -> tuple[Float[Array, "rows time width"], Balance]:
        chosen, gates, balance = self.gate(x, segment_ids)
        if self.fc1_latent_proj is None or self.fc2_latent_proj is None:
            routed, rounds = routed_experts(self.experts, x, chosen, gates)
        else:
            latent, rounds = routed_experts(self.experts, self.fc1_latent_proj(x), chosen, gates)
            routed = self.fc2_latent_proj(latent)
        return routed + self.shared_experts(x), balance._replace(rounds=rounds)
