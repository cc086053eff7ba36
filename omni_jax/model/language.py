"""Nemotron-H: a stack of layers with one mixer each."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from omni_jax.config import ATTENTION, EXPERTS, MAMBA, LanguageConfig
from omni_jax.model.attention import Attention
from omni_jax.model.layers import Execution, Mlp, RMSNorm, gathered, parameter
from omni_jax.model.mamba import Mamba, MambaMemory
from omni_jax.model.moe import Balance, MixtureOfExperts
from omni_jax.ops.gather import embed
from omni_jax.ops.logprobs import Predictions, target_logprobs


def _mixer(kind: str, config: LanguageConfig, execution: Execution) -> Mamba | Attention | MixtureOfExperts | Mlp:
    if kind == MAMBA:
        return Mamba(config, execution)
    if kind == ATTENTION:
        return Attention(config, execution)
    if kind == EXPERTS and config.experts:
        return MixtureOfExperts(config.width, config.experts, execution)
    assert config.dense_width
    return Mlp(config.width, config.dense_width, config.width)


class Layer(nnx.Module):
    def __init__(self, kind: str, config: LanguageConfig, execution: Execution) -> None:
        self.norm = RMSNorm(config.width, config.norm_eps)
        self.mixer = _mixer(kind, config, execution)

    def __call__(
        self, x: Float[Array, "rows time width"], segment_ids: Int[Array, "rows time"]
    ) -> tuple[Float[Array, "rows time width"], Balance | None]:
        normed, balance = self.norm(x), None
        match self.mixer:
            case Mamba():
                mixed, _ = self.mixer(normed, segment_ids, MambaMemory())
            case Attention():
                mixed = self.mixer(normed, segment_ids)
            case MixtureOfExperts():
                mixed, balance = self.mixer(normed, segment_ids)
            case Mlp():
                mixed = self.mixer(normed)
        return x + mixed, balance


def _logits(
    head: Float[Array, "vocabulary width"], hidden: Float[Array, "... width"]
) -> Float[Array, "... vocabulary"]:
    return jnp.einsum("...w,vw->...v", hidden, head, preferred_element_type=jnp.float32)


class LanguageModel(nnx.Module):
    def __init__(self, config: LanguageConfig, execution: Execution) -> None:
        self.config, self.execution = config, execution
        self.embeddings = parameter(config.vocabulary, config.width, split=(-1, -2))
        self.layers = nnx.List([Layer(kind, config, execution) for kind in config.pattern])
        self.norm_f = RMSNorm(config.width, config.norm_eps)
        self.lm_head = parameter(config.vocabulary, config.width, split=(-2, -1))

    def embed(self, token_ids: Int[Array, "rows time"]) -> Float[Array, "rows time width"]:
        return embed(self.embeddings[...], token_ids).astype(self.execution.dtype)

    def __call__(
        self, x: Float[Array, "rows time width"], segment_ids: Int[Array, "rows time"]
    ) -> tuple[Float[Array, "rows time width"], dict[int, Balance]]:
        """The final hidden states, and each expert layer's balance by its index."""
        apply = self.execution.recomputed(Layer.__call__)
        balances = {}
        for index, layer in enumerate(self.layers):
            x, balance = apply(layer, x, segment_ids)
            if balance is not None:
                balances[index] = balance
        return self.norm_f(x), balances

    def predict(
        self, hidden: Float[Array, "rows time width"], targets: Int[Array, "rows time"], mask: Bool[Array, "rows time"]
    ) -> Predictions:
        # Each chunk reads and writes the whole head's gradient, so a larger vocabulary wants larger chunks.
        chunk_size = min(2048, max(64, self.config.vocabulary // 64))
        head = gathered(self.lm_head, hidden.dtype)
        return target_logprobs(_logits, head, hidden, targets, mask, chunk_size=chunk_size)
