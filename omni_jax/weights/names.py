"""The name table: which tensors of a checkpoint make up each of the model's weights. It drives import and export."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from omni_jax.model.state import Weights

_RADIO = "vision_model.radio_model.model."

# Every rule that matches applies, in order. `{}` marks a weight whose first axis counts tensors.
_RULES = (
    (r"^language\.lm_head$", "language_model.lm_head.weight"),
    (r"^language\.embeddings$", "language.embeddings.weight"),
    (r"^language\.", "language_model.backbone."),
    (r"\.norm_weight$", ".norm.weight"),
    (r"\.experts\.", ".experts.{}."),
    (r"^vision\.blocks\.(qkv|proj)\.", r"vision.blocks.attn.\1."),
    (r"^vision\.blocks\.(fc\d)\.", r"vision.blocks.mlp.\1."),
    (r"^vision\.blocks\.", "vision.blocks.{}."),
    (r"\.prefix$", ".cls_token.token"),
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

# Tensors that checkpoints carry and no forward pass reads.
UNUSED = re.compile(
    r"vision_model\.radio_model\.(input_conditioner\.norm_(mean|std)|summary_idxs)"
    r"|sound_encoder\.encoder\.feature_extractor\.featurizer\.(fb|window)"
    r"|sound_encoder\.encoder\.layers\.\d+\.conv\.norm\.num_batches_tracked"
)


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    path: str
    layer: int | None  # its place along the weight's first axis, if that counts tensors


def tensor_name(path: str) -> str:
    for pattern, replacement in _RULES:
        path = re.sub(pattern, replacement, path)
    return path


def tensors(weights: Weights) -> Iterator[Tensor]:
    for path, weight in weights.items():
        name = tensor_name(path)
        if "{}" in name:
            yield from (Tensor(name.format(layer), weight.shape[1:], path, layer) for layer in range(weight.shape[0]))
        else:
            yield Tensor(name, weight.shape, path, None)
