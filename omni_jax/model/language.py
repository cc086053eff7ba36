"""Nemotron-H: a stack of layers with one mixer each."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from omni_jax.config import ATTENTION, EXPERTS, MAMBA, LanguageConfig
from omni_jax.model.attention import Attention
from omni_jax.model.layers import Execution, Mlp, RMSNorm, matrix, parameter
from omni_jax.model.mamba import Mamba, MambaMemory
from omni_jax.model.moe import Balance, MixtureOfExperts
from omni_jax.ops.attention.cached import KeyValues
from omni_jax.ops.deadline import gradients_together
from omni_jax.ops.gather import embed
from omni_jax.ops.linear import linear
from omni_jax.ops.logprobs import Predictions, target_logprobs
from omni_jax.sharding import FIRST_AXIS, REPLICATED, shard

type Memory = MambaMemory | KeyValues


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
        self, x: Float[Array, "rows time width"], segment_ids: Int[Array, "rows time"], memory: Any = None
    ) -> tuple[Float[Array, "rows time width"], Memory | None, Balance | None]:
        normed, balance = self.norm(x), None
        with jax.named_scope(type(self.mixer).__name__):  # for profiles and plans
            match self.mixer:
                case Mamba() | Attention():
                    mixed, memory = self.mixer(normed, segment_ids, memory)
                case MixtureOfExperts():
                    mixed, balance = self.mixer(normed, segment_ids)
                case Mlp():
                    mixed = self.mixer(normed)
        return x + mixed, memory, balance


def run_layers(
    layers: Iterable[Layer],
    execution: Execution,
    x: Float[Array, "rows time width"],
    segment_ids: Int[Array, "rows time"],
) -> tuple[Float[Array, "rows time width"], dict[int, Balance]]:
    """Also each expert layer's balance, by its index."""
    apply = jax.jit(execution.recomputed(Layer.__call__))  # like layers are differentiated and lowered once
    layers, balances = list(layers), {}
    for index in range(len(layers)):
        # The next layer's gradients are due with this one's input's, so that their reduction overlaps this layer.
        x, layers[index + 1 : index + 2] = gradients_together((x, layers[index + 1 : index + 2]))
        is_last = index == len(layers) - 1  # its backward pass comes first, so recomputing it would free nothing
        x, _, balance = (Layer.__call__ if is_last else apply)(layers[index], x, segment_ids)
        if balance is not None:
            balances[index] = balance
    return x, balances


class LanguageModel(nnx.Module):
    def __init__(self, config: LanguageConfig, execution: Execution) -> None:
        self.config, self.execution = config, execution
        self.embeddings = parameter(config.vocabulary, config.width, split=(-1, -2))
        self.layers = nnx.List([Layer(kind, config, execution) for kind in config.pattern])
        self.norm_f = RMSNorm(config.width, config.norm_eps)
        self.lm_head = matrix(config.vocabulary, config.width, split=(-2, -1))

    def embed(self, token_ids: Int[Array, "rows time"]) -> Float[Array, "rows time width"]:
        return embed(self.embeddings[...], token_ids).astype(self.execution.dtype)

    def __call__(
        self, x: Float[Array, "rows time width"], segment_ids: Int[Array, "rows time"]
    ) -> tuple[Float[Array, "rows time width"], dict[int, Balance]]:
        """The final hidden states, and each expert layer's balance by its index."""
        x, balances = run_layers(self.layers, self.execution, x, segment_ids)
        return self.norm_f(x), balances

    def extend(
        self, x: Float[Array, "rows time width"], segment_ids: Int[Array, "rows time"], memories: list[Memory | None]
    ) -> tuple[Float[Array, "rows time width"], list[Memory | None]]:
        """The same, for tokens that follow what each layer remembers."""
        updated = []
        for layer, memory in zip(self.layers, memories, strict=True):
            x, memory, _ = jax.jit(Layer.__call__)(layer, x, segment_ids, memory)  # like layers are traced once
            updated.append(memory)
        return self.norm_f(x), updated

    def logits(self, hidden: Float[Array, "rows width"]) -> Float[Array, "rows vocabulary"]:
        """For a few tokens it is cheaper to gather the result than the head."""
        head = shard(self.lm_head[...].astype(hidden.dtype), FIRST_AXIS)
        return shard(linear(shard(hidden, REPLICATED), head, jnp.float32), REPLICATED)

    def predict(
        self,
        hidden: Float[Array, "rows time width"],
        targets: Int[Array, "rows time"],
        mask: Bool[Array, "rows time"],
        temperature: float = 1.0,
        summed: bool = False,
    ) -> Predictions:
        # Each chunk reads and writes the head's gradient, so a larger vocabulary wants larger chunks.
        chunk_size = min(2048, max(64, self.config.vocabulary // 32))
        return target_logprobs(
            self.lm_head[...], hidden, targets, mask, chunk_size=chunk_size, temperature=temperature, summed=summed
        )
