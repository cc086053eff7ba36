"""Multi-token prediction: a small head that sees each hidden state with the next token, and predicts the one after."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from omni_jax.batch import Batch
from omni_jax.config import LanguageConfig
from omni_jax.model.language import LanguageModel, Layer, run_layers
from omni_jax.model.layers import Execution, Linear, RMSNorm
from omni_jax.model.moe import Balance
from omni_jax.sharding import ROWS, TOKENS, shard


class Lookahead(NamedTuple):
    logprobs: Float[Array, "rows time"]  # of the token after each target; 0 outside the mask
    balances: dict[int, Balance]  # by the head's layer


def _next(values: Array) -> Array:
    return shard(jnp.pad(shard(values, ROWS)[:, 1:], ((0, 0), (0, 1))), TOKENS)


def one_token_on(batch: Batch) -> tuple[Int[Array, "rows time"], Int[Array, "rows time"], Bool[Array, "rows time"]]:
    """The head's segment ids, targets and mask. A document's last token has no next one, so it becomes padding."""
    segment_ids = jnp.where(_next(batch.segment_ids) == batch.segment_ids, batch.segment_ids, 0)
    return segment_ids, _next(batch.targets), _next(batch.loss_mask) & (segment_ids > 0)


class MultiTokenPrediction(nnx.Module):
    def __init__(self, config: LanguageConfig, execution: Execution) -> None:
        self.layers = nnx.List([Layer(kind, config, execution) for kind in config.mtp_pattern])
        self.enorm, self.hnorm = RMSNorm(config.width, config.norm_eps), RMSNorm(config.width, config.norm_eps)
        self.eh_proj = Linear(2 * config.width, config.width)
        # Checkpoints name this norm after the last layer.
        self.final_layernorm = nnx.Dict({str(len(self.layers) - 1): RMSNorm(config.width, config.norm_eps)})

    def __call__(
        self, language: LanguageModel, hidden: Float[Array, "rows time width"], batch: Batch, summed: bool = False
    ) -> Lookahead:
        """It shares the language model's embeddings and output head."""
        segment_ids, targets, mask = one_token_on(batch)
        x = self.eh_proj(jnp.concatenate([self.enorm(language.embed(batch.targets)), self.hnorm(hidden)], -1))
        x, balances = run_layers(self.layers, language.execution, x, segment_ids)
        (norm,) = self.final_layernorm.values()
        return Lookahead(language.predict(norm(x), targets, mask, summed=summed).logprobs, balances)
