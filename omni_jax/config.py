"""The architecture's facts, read from a checkpoint's JSON files in NVIDIA's spelling or transformers'."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from omni_jax.errors import UserError

type Json = dict[str, Any]

MAMBA, ATTENTION, EXPERTS, DENSE = "M", "*", "E", "-"
_LAYER_LETTERS = {
    "mamba": MAMBA,
    "linear_attention": MAMBA,
    "attention": ATTENTION,
    "full_attention": ATTENTION,
    "moe": EXPERTS,
    "mlp": DENSE,
}
# The released vision_config names its ViT instead of stating (width, depth, heads).
_VIT_SIZES = {"vit_huge_patch16_224": (1280, 32, 16), "vit_large_patch16_224": (1024, 24, 16)}
_CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
_CLIP_STD = (0.26862954, 0.26130258, 0.27577711)


def _require(raw: Json, **supported: object) -> None:
    """Refuse a setting that would change the forward pass in a way that is not implemented."""
    for key, value in supported.items():
        if raw.get(key, value) != value:
            raise UserError(f"config.json sets {key} to {raw[key]!r}; only {value!r} is supported.")


@dataclass(frozen=True)
class MambaConfig:
    heads: int
    head_size: int
    groups: int
    state_size: int
    conv_taps: int
    conv_bias: bool
    chunk_size: int
    step_limit: tuple[float, float]

    @classmethod
    def from_json(cls, raw: Json) -> Self:
        # time_step_min and time_step_floor only steer initialisation. transformers writes inf as {"__float__": ...}.
        limit = raw.get("time_step_limit") or (0.0, math.inf)
        low, high = (float(bound["__float__"] if isinstance(bound, dict) else bound) for bound in limit)
        return cls(
            heads=raw["mamba_num_heads"],
            head_size=raw["mamba_head_dim"],
            groups=raw["n_groups"],
            state_size=raw["ssm_state_size"],
            conv_taps=raw["conv_kernel"],
            conv_bias=raw.get("use_conv_bias", True),
            chunk_size=raw.get("chunk_size", 128),
            step_limit=(low, high),
        )


@dataclass(frozen=True)
class ExpertsConfig:
    count: int
    per_token: int
    width: int
    shared_width: int
    scale: float
    normalize: bool

    @classmethod
    def from_json(cls, raw: Json) -> Self:
        _require(raw, n_group=1)
        return cls(
            count=raw["n_routed_experts"],
            per_token=raw["num_experts_per_tok"],
            width=raw["moe_intermediate_size"],
            shared_width=raw["moe_shared_expert_intermediate_size"],
            scale=raw.get("routed_scaling_factor", 1.0),
            normalize=raw.get("norm_topk_prob", True),
        )


@dataclass(frozen=True)
class LanguageConfig:
    pattern: str
    width: int
    vocabulary: int
    max_positions: int
    norm_eps: float
    query_heads: int
    kv_heads: int
    head_size: int
    dense_width: int | None
    mamba: MambaConfig
    experts: ExpertsConfig | None

    @classmethod
    def from_json(cls, raw: Json) -> Self:
        _require(raw, mlp_hidden_act="relu2", mamba_hidden_act="silu", tie_word_embeddings=False)
        _require(raw, use_bias=False, mlp_bias=False, attention_bias=False)
        pattern = raw.get("hybrid_override_pattern") or "".join(
            _LAYER_LETTERS.get(kind, "?") for kind in raw["layers_block_type"]
        )
        if set(pattern) - set(_LAYER_LETTERS.values()):
            raise UserError(f"config.json has the layer pattern {pattern!r}; the known layers are M, *, E and -.")
        return cls(
            pattern=pattern,
            width=raw["hidden_size"],
            vocabulary=raw["vocab_size"],
            max_positions=raw["max_position_embeddings"],
            norm_eps=raw.get("layer_norm_epsilon", 1e-5),
            query_heads=raw["num_attention_heads"],
            kv_heads=raw["num_key_value_heads"],
            head_size=raw.get("head_dim") or raw["hidden_size"] // raw["num_attention_heads"],
            dense_width=raw["intermediate_size"] if DENSE in pattern else None,
            mamba=MambaConfig.from_json(raw),
            experts=ExpertsConfig.from_json(raw) if EXPERTS in pattern else None,
        )


@dataclass(frozen=True)
class VisionConfig:
    width: int
    depth: int
    heads: int
    mlp_width: int
    norm_eps: float
    projector_width: int
    patch_size: int
    prefix_tokens: int
    table_side: int  # of the square position table, in patches
    pixel_mean: tuple[float, ...]
    pixel_std: tuple[float, ...]
    min_patches: int
    max_patches: int  # an image; 0 means no cap
    processor_context: int  # max_model_len, which also caps an image's patches
    video_patches: int  # a frame
    video_keeps_aspect: bool
    tubelet_frames: int

    @classmethod
    def from_json(cls, wrapper: Json, preprocessor: Json) -> Self:
        raw = wrapper["vision_config"]
        _require(wrapper, downsample_ratio=0.5)
        _require(raw, use_swiglu_ffn=False, hidden_act="gelu", qkv_bias=True)
        sizes = _VIT_SIZES[raw.get("args", {}).get("model", "vit_huge_patch16_224")]
        width = raw.get("hidden_size", sizes[0])
        pixels = wrapper | raw | preprocessor
        return cls(
            width=width,
            depth=raw.get("num_hidden_layers", sizes[1]),
            heads=raw.get("num_attention_heads", sizes[2]),
            mlp_width=int(width * raw.get("mlp_ratio", 4)),
            norm_eps=raw.get("layer_norm_eps", 1e-6),
            projector_width=wrapper["projector_hidden_size"],
            patch_size=raw["patch_size"],
            prefix_tokens=raw.get("num_cls_tokens", 3) + raw.get("num_registers", 7),
            table_side=raw.get("max_img_size", raw.get("max_resolution", 2048)) // raw["patch_size"],
            pixel_mean=tuple(pixels.get("image_mean") or pixels.get("norm_mean") or _CLIP_MEAN),
            pixel_std=tuple(pixels.get("image_std") or pixels.get("norm_std") or _CLIP_STD),
            min_patches=pixels.get("min_num_patches", 1024),
            max_patches=pixels.get("max_num_patches", 13312),
            processor_context=pixels.get("max_model_len", 16384),
            video_patches=pixels.get("video_target_num_patches", 1024),
            video_keeps_aspect=pixels.get("video_maintain_aspect_ratio", True),
            tubelet_frames=pixels.get("video_temporal_patch_size") or 2,
        )

    @property
    def patch_values(self) -> int:
        return 3 * self.patch_size**2

    @property
    def longest_item(self) -> int:
        """A bound on one image's or tubelet's slots. Rounding a sliver's short side up can double its patches."""
        most = max(self.max_patches or 4 * self.processor_context, self.min_patches, self.video_patches)
        return -(-(2 * most + self.prefix_tokens) // 256) * 256


@dataclass(frozen=True)
class AudioConfig:
    width: int
    depth: int
    heads: int
    mlp_width: int
    conv_taps: int
    subsampling_channels: int
    mel_bands: int
    sample_rate: int
    linear_bias: bool
    conv_bias: bool
    scale_input: bool
    projector_width: int
    projector_bias: bool

    @classmethod
    def from_json(cls, raw: Json) -> Self:
        _require(raw, subsampling_factor=8, subsampling_conv_kernel_size=3, subsampling_conv_stride=2)
        _require(raw, hidden_act="silu", sampling_rate=16000)
        return cls(
            width=raw["hidden_size"],
            depth=raw["num_hidden_layers"],
            heads=raw["num_attention_heads"],
            mlp_width=raw["intermediate_size"],
            conv_taps=raw["conv_kernel_size"],
            subsampling_channels=raw["subsampling_conv_channels"],
            mel_bands=raw["num_mel_bins"],
            sample_rate=16000,
            # The released config omits these two. They are off there, though on in a stand-alone Parakeet.
            linear_bias=raw.get("attention_bias", False),
            scale_input=raw.get("scale_input", False),
            conv_bias=raw.get("convolution_bias", True),
            projector_width=raw.get("projection_hidden_size", 4096),
            projector_bias=raw.get("projection_bias", False),
        )


@dataclass(frozen=True)
class OmniConfig:
    language: LanguageConfig
    vision: VisionConfig | None
    audio: AudioConfig | None
    # The user's choices, which the host's layout and the model must agree on.
    video_pruning: float = 0.0
    video_sound: bool = False

    @classmethod
    def from_json(cls, raw: Json, preprocessor: Json) -> Self:
        if "quantization_config" in raw:
            raise UserError("This checkpoint is quantised (config.json has quantization_config). Use the BF16 release.")
        audio = raw.get("sound_config") or raw.get("audio_config")
        return cls(
            language=LanguageConfig.from_json(raw.get("text_config") or raw["llm_config"]),
            vision=VisionConfig.from_json(raw, preprocessor) if raw.get("vision_config") else None,
            audio=AudioConfig.from_json(audio) if audio else None,
        )

    @classmethod
    def from_folder(cls, folder: Path) -> Self:
        preprocessor = folder / "preprocessor_config.json"
        raw = read_json(folder / "config.json")
        try:
            return cls.from_json(raw, read_json(preprocessor) if preprocessor.exists() else {})
        except KeyError as key:
            raise UserError(
                f"{folder / 'config.json'} (model_type {raw.get('model_type')!r}) lacks {key}: "
                "it does not describe a supported Nemotron model."
            ) from None


def read_json(path: Path) -> Json:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}") from None
