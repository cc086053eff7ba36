"""The name table: which tensors of a checkpoint make up each of the model's weights. It drives import and export."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from omni_jax.config import OmniConfig
from omni_jax.model.state import Weights

_RADIO = "vision_model.radio_model.model."

# Every rule that matches applies, in order. `{}` marks a weight whose first axis counts tensors.
_RULES = (
    (r"^language\.lm_head$", "language_model.lm_head.weight"),
    (r"^language\.embeddings$", "language.embeddings.weight"),
    (r"^language\.", "language_model.backbone."),
    (r"^mtp\.(enorm|hnorm|eh_proj)\.", r"mtp.layers.0.\1."),
    (r"^mtp\.final_layernorm\.(\d+)\.", r"mtp.layers.\1.final_layernorm."),
    (r"\.norm_weight$", ".norm.weight"),
    (r"\.experts\.", ".experts.{}."),
    (r"^vision\.blocks\.(qkv|proj)\.", r"vision.blocks.attn.\1."),
    (r"^vision\.blocks\.(fc\d)\.", r"vision.blocks.mlp.\1."),
    (r"^vision\.blocks\.", "vision.blocks.{}."),
    (r"\.prefix$", ".cls_token.token"),
    (r"^vision\.final_norm\.", "vision_projector.vision_final_layernorm."),
    (r"^vision\.", _RADIO),
    (r"^vision_projector\.norm\.", "mlp1.0."),
    (r"^vision_projector\.mlp\.up_proj\.", "mlp1.1."),
    (r"^vision_projector\.mlp\.down_proj\.", "mlp1.3."),
    (r"\.subsampling\.first\.", ".subsampling.layers.0."),
    (r"\.subsampling\.depthwise\.0\.", ".subsampling.layers.2."),
    (r"\.subsampling\.pointwise\.0\.", ".subsampling.layers.3."),
    (r"\.subsampling\.depthwise\.1\.", ".subsampling.layers.5."),
    (r"\.subsampling\.pointwise\.1\.", ".subsampling.layers.6."),
    (r"^audio\.layers\.", "audio.layers.{}."),
    (r"^audio\.", "sound_encoder.encoder."),
    (r"^audio_projector\.mlp\.up_proj\.", "sound_projection.linear1."),
    (r"^audio_projector\.mlp\.down_proj\.", "sound_projection.linear2."),
    (r"^audio_projector\.", "sound_projection."),
)

# The start of a name in the released Omni layout, and in transformers' modules. The first that matches applies.
_IN_TRANSFORMERS = (
    ("language_model.backbone.", "language_model.model."),
    (f"{_RADIO}patch_generator.embedder.", "vision_model.embeddings.patch_projection."),
    (f"{_RADIO}patch_generator.video_embedder.", "vision_model.embeddings.video_patch_projection."),
    (f"{_RADIO}blocks.", "vision_model.encoder.layer."),
    ("mlp1.0.", "multi_modal_projector.layer_norm."),
    ("mlp1.1.", "multi_modal_projector.linear_1."),
    ("mlp1.3.", "multi_modal_projector.linear_2."),
    ("sound_encoder.encoder.", "audio_tower."),
    ("sound_projection.norm.", "embed_audio.layer_norm."),
    ("sound_projection.linear1.", "embed_audio.linear_1."),
    ("sound_projection.linear2.", "embed_audio.linear_2."),
)

# transformers adds these to the ViT. RADIO has none, so they must be ones.
LAYER_SCALE = re.compile(rf"{re.escape(_RADIO)}blocks\.\d+\.layer_scale[12]\.lambda1")
# Tensors that checkpoints carry and no forward pass reads.
UNUSED = re.compile(
    r"vision_model\.(radio_model\.)?(input_conditioner\.norm_(mean|std)|summary_idxs)"
    rf"|{LAYER_SCALE.pattern}"
    r"|sound_encoder\.encoder\.feature_extractor\.featurizer\.(fb|window)"
    r"|sound_encoder\.encoder\.layers\.\d+\.conv\.norm\.num_batches_tracked"
)


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    path: str
    layer: int | None  # its place along the weight's first axis, if that counts tensors

    def of(self, weight: np.ndarray) -> np.ndarray:
        """A view of this tensor's part of its weight, or of that weight's adapter."""
        return weight if self.layer is None else weight[self.layer]


def tensor_name(path: str) -> str:
    for pattern, replacement in _RULES:
        path = re.sub(pattern, replacement, path)
    return path


def released_name(name: str) -> str:
    """A text-only checkpoint's name, or one of transformers', as the released Omni layout spells it."""
    name = re.sub(r"^(?=(backbone|model|lm_head)\.)", "language_model.", name)
    name = re.sub(r"^language_model\.(?=mtp\.)", "", name).replace(".attention.o_proj.", ".attn.proj.")
    return next(
        (ours + name.removeprefix(theirs) for ours, theirs in _IN_TRANSFORMERS if name.startswith(theirs)), name
    )


def transformers_name(name: str) -> str:
    name = name.replace(".attn.proj.", ".attention.o_proj.")
    return next((theirs + name.removeprefix(ours) for ours, theirs in _IN_TRANSFORMERS if name.startswith(ours)), name)


def unwrapped(name: str, config: OmniConfig) -> str:
    """A text-only checkpoint has no wrapper around its language model."""
    return name if config.vision or config.audio else name.removeprefix("language_model.")


def tensors(weights: Weights) -> Iterator[Tensor]:
    for path, weight in weights.items():
        name = tensor_name(path)
        if "{}" in name:
            yield from (Tensor(name.format(layer), weight.shape[1:], path, layer) for layer in range(weight.shape[0]))
        else:
            yield Tensor(name, weight.shape, path, None)
