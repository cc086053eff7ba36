"""The whole model: two towers whose outputs stand in for tokens of the language model."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from omni_jax.batch import NO_MEDIA, PATCHES_PER_TOKEN, Batch, Patches, Sounds
from omni_jax.config import OmniConfig
from omni_jax.model.audio import AudioTower
from omni_jax.model.language import LanguageModel
from omni_jax.model.layers import Execution, Mlp, RMSNorm
from omni_jax.model.moe import Balance
from omni_jax.model.vision import VisionTower
from omni_jax.ops.gather import take_in_row
from omni_jax.sharding import TOKENS, spec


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

    def embed(self, batch: Batch) -> Float[Array, "rows time width"]:
        x = self.language.embed(batch.token_ids)
        if batch.patches is not None:
            x = _insert(x, self.see(batch.patches), batch.patches.output_index)
        if batch.sounds is not None:
            x = _insert(x, self.hear(batch.sounds), batch.sounds.output_index)
        return x

    def __call__(self, batch: Batch) -> tuple[Float[Array, "rows time width"], dict[int, Balance]]:
        return self.language(self.embed(batch), batch.segment_ids)
