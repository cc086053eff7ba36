"""The whole model: two towers whose outputs stand in for tokens of the language model."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from omni_jax.batch import NO_MEDIA, PATCHES_PER_TOKEN, Batch, Patches, Sounds
from omni_jax.config import OmniConfig
from omni_jax.model.audio import AudioTower
from omni_jax.model.language import LanguageModel
from omni_jax.model.layers import Execution, Mlp, RMSNorm
from omni_jax.model.moe import Balance
from omni_jax.model.mtp import Lookahead, MultiTokenPrediction
from omni_jax.model.vision import VisionTower
from omni_jax.ops.gather import take_in_row
from omni_jax.ops.pruning import prune_videos
from omni_jax.sharding import TOKENS, spec


class Forward(NamedTuple):
    targets: Int[Array, "rows time"]  # the batch's own, unless video pruning has moved some
    logprobs: Float[Array, "rows time"]  # of the targets; 0 outside the loss mask
    wrong: Bool[Array, "rows time"]  # in the mask, and not the likeliest token
    balances: dict[int, Balance]  # by layer
    lookahead: Lookahead | None = None  # only if asked for


class Projector(nnx.Module):
    def __init__(self, inputs: int, width: int, outputs: int, *, bias: bool = False) -> None:
        self.norm = RMSNorm(inputs, 1e-5)
        self.mlp = Mlp(inputs, width, outputs, bias=bias)

    def __call__(self, x: Float[Array, "rows items inputs"]) -> Float[Array, "rows items outputs"]:
        return self.mlp(self.norm(x))


def _regroup(x: Array, items: int) -> Float[Array, "rows items width"]:
    return jnp.reshape(x, (len(x), items, -1), out_sharding=spec((len(x), items), TOKENS))


def _insert(x: Array, outputs: Float[Array, "rows items width"], index: Int[Array, "rows time"]) -> Array:
    return jnp.where(index[..., None] == NO_MEDIA, x, take_in_row(outputs, index))


class Omni(nnx.Module):
    """Built without allocating: every weight is a shape until `omni_jax.weights` fills it."""

    def __init__(self, config: OmniConfig, execution: Execution = Execution()) -> None:  # noqa: B008 (frozen)
        self.config, self.execution = config, execution
        width = config.language.width
        self.language = LanguageModel(config.language, execution)
        if config.language.mtp_pattern:
            self.mtp = MultiTokenPrediction(config.language, execution)
        if vision := config.vision:
            self.vision = VisionTower(vision, execution)
            self.vision_projector = Projector(PATCHES_PER_TOKEN * vision.width, vision.projector_width, width)
        if audio := config.audio:
            self.audio = AudioTower(audio, execution)
            self.audio_projector = Projector(audio.width, audio.projector_width, width, bias=audio.projector_bias)

    def see(self, patches: Patches) -> Float[Array, "rows outputs width"]:
        x = self.vision(patches)
        project = self.execution.recomputed(Projector.__call__)
        return project(self.vision_projector, _regroup(x, x.shape[1] // PATCHES_PER_TOKEN))

    def hear(self, sounds: Sounds) -> Float[Array, "rows outputs width"]:
        x = self.audio(sounds.mel, sounds.segment_ids)
        project = self.execution.recomputed(Projector.__call__)
        return project(self.audio_projector, _regroup(x, x.shape[1] * x.shape[2]))

    def embed(self, batch: Batch) -> tuple[Float[Array, "rows time width"], Batch]:
        """Also the batch as video pruning leaves it."""
        seen: Any = batch.patches and self.see(batch.patches)
        if batch.patches and batch.patches.pruning:
            batch = prune_videos(batch, seen)
        x = self.language.embed(batch.token_ids)
        if batch.patches:
            x = _insert(x, seen, batch.patches.output_index)
        if batch.sounds:
            x = _insert(x, self.hear(batch.sounds), batch.sounds.output_index)
        return x, batch

    def __call__(self, batch: Batch, temperature: float = 1.0, *, mtp: bool = False, summed: bool = False) -> Forward:
        """With `summed`, each array of log-probabilities is only its sum, whose gradient costs less."""
        x, batch = self.embed(batch)
        hidden, balances = self.language(x, batch.segment_ids)
        logprobs, wrong = self.language.predict(hidden, batch.targets, batch.loss_mask, temperature, summed)
        lookahead = self.mtp(self.language, hidden, batch, summed) if mtp else None
        return Forward(batch.targets, logprobs, wrong, balances, lookahead)
