"""The architecture's facts, read from a checkpoint's JSON files in NVIDIA's spelling or transformers'."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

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
# The released vision_config names its ViT instead of stating these.
_VIT_KEYS = ("hidden_size", "num_hidden_layers", "num_attention_heads")
_VIT_SIZES = {"vit_huge_patch16_224": (1280, 32, 16), "vit_large_patch16_224": (1024, 24, 16)}
_OLD_SPELLINGS = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_dt_limit": "time_step_limit",
    "mamba_conv_bias": "use_conv_bias",
    "mamba_chunk_size": "chunk_size",
}
_CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
_CLIP_STD = (0.26862954, 0.26130258, 0.27577711)


def _require(raw: Json, **supported: object) -> None:
    """Refuse a setting that would change the forward pass in a way that is not implemented."""
    for key, value in supported.items():
        if raw.get(key, value) != value:
            raise UserError(f"config.json sets {key} to {raw[key]!r}; only {value!r} is supported.")


def _pattern(raw: Json, prefix: str = "") -> str:
    """From a string of letters or a list of names."""
    kinds = raw.get(f"{prefix}hybrid_override_pattern") or raw[f"{prefix}layers_block_type"]
    if unknown := set(kinds) - {*_LAYER_LETTERS, *_LAYER_LETTERS.values()}:
        raise UserError(f"config.json has layers of the kinds {sorted(unknown)}; the known ones are M, *, E and -.")
    return "".join(_LAYER_LETTERS.get(kind, kind) for kind in kinds)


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
    latent_width: int | None = None  # of what the routed experts read and write, if not the model's own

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
            latent_width=raw.get("moe_latent_size"),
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
    mtp_pattern: str = ""  # the layers of the multi-token prediction head, if there is one

    @classmethod
    def from_json(cls, raw: Json) -> Self:
        _require(raw, model_type="nemotron_h", block_configs=None, sliding_window=None)
        _require(raw, mlp_hidden_act="relu2", mamba_hidden_act="silu", tie_word_embeddings=False)
        _require(raw, use_bias=False, mlp_bias=False, attention_bias=False)
        raw = raw | {new: raw[old] for old, new in _OLD_SPELLINGS.items() if old in raw}
        pattern, mtp_pattern = _pattern(raw), ""
        if raw.get("num_nextn_predict_layers"):
            mtp_pattern = _pattern(raw | {"mtp_layers_block_type": raw.get("mtp_layers_block_type") or "*E"}, "mtp_")
        head_size = raw.get("head_dim", raw.get("attention_head_dim", 128))
        return cls(
            pattern=pattern,
            width=raw["hidden_size"],
            vocabulary=raw["vocab_size"],
            max_positions=raw["max_position_embeddings"],
            norm_eps=raw.get("layer_norm_epsilon", 1e-5),
            query_heads=raw["num_attention_heads"],
            kv_heads=raw["num_key_value_heads"],
            head_size=head_size or raw["hidden_size"] // raw["num_attention_heads"],
            dense_width=raw["intermediate_size"] if DENSE in pattern + mtp_pattern else None,
            mamba=MambaConfig.from_json(raw),
            experts=ExpertsConfig.from_json(raw) if EXPERTS in pattern + mtp_pattern else None,
            mtp_pattern=mtp_pattern,
        )


@dataclass(frozen=True)
class Tiling:
    """Nano V2 VL cuts images into equal squares, where later models resize them to a grid of any shape."""

    side: int  # in patches
    most: int  # for an image, not counting the thumbnail
    thumbnail: bool

    @classmethod
    def from_json(cls, pixels: Json) -> Self | None:
        """Early Omni checkpoints share that model's name and its keys for tiles, so only their other keys tell."""
        side = pixels.get("force_image_size")
        if not side or "min_num_patches" in pixels or "max_num_patches" in pixels:
            return None
        if "max_num_tiles" not in pixels and pixels.get("video_temporal_patch_size"):
            return None
        return cls(side // pixels["patch_size"], pixels.get("max_num_tiles", 12), pixels.get("use_thumbnail", True))


def _prefix_tokens(raw: Json) -> int:
    """RADIO has a class token for each teacher, and registers up to the next multiple."""
    args = raw.get("args") or {}
    if "num_registers" in raw or not (multiple := args.get("register_multiple")):
        return raw.get("num_cls_tokens", 3) + raw.get("num_registers", 7)
    classes = len({teacher["name"] for teacher in args["teachers"]}) if args.get("cls_token_per_teacher") else 1
    return (classes // multiple + 1) * multiple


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
    tubelet_frames: int  # with 1, there is no video embedder
    final_norm: bool = False
    tiling: Tiling | None = None

    @classmethod
    def from_json(cls, wrapper: Json, preprocessor: Json, *, final_norm: bool = False) -> Self:
        raw = wrapper["vision_config"]
        _require(wrapper, downsample_ratio=0.5, ps_version="v2")
        _require(raw, use_swiglu_ffn=False, hidden_act="gelu", qkv_bias=True, layerscale_value=1.0)
        args = raw.get("args") or {}
        name = args.get("model", "vit_huge_patch16_224")
        sizes = dict(zip(_VIT_KEYS, _VIT_SIZES.get(name, ()), strict=False)) | raw
        if missing := [key for key in _VIT_KEYS if key not in sizes]:
            raise UserError(f"config.json names the unknown ViT {name!r}; state {', '.join(missing)} in vision_config.")
        width, depth, heads = (sizes[key] for key in _VIT_KEYS)
        limits = {key: args[key] for key in ("min_num_patches", "max_num_patches") if key in args}
        pixels = wrapper | limits | raw | preprocessor
        if tiling := Tiling.from_json(pixels):
            pixels |= dict.fromkeys(("min_num_patches", "max_num_patches", "video_target_num_patches"), tiling.side**2)
            pixels["video_maintain_aspect_ratio"] = False
        return cls(
            width=width,
            depth=depth,
            heads=heads,
            mlp_width=int(width * raw.get("mlp_ratio", 4)),
            norm_eps=raw.get("layer_norm_eps", 1e-6),
            projector_width=wrapper["projector_hidden_size"],
            patch_size=raw["patch_size"],
            prefix_tokens=_prefix_tokens(raw),
            table_side=raw.get("max_img_size", raw.get("max_resolution", 2048)) // raw["patch_size"],
            pixel_mean=tuple(pixels.get("image_mean") or pixels.get("norm_mean") or _CLIP_MEAN),
            pixel_std=tuple(pixels.get("image_std") or pixels.get("norm_std") or _CLIP_STD),
            min_patches=pixels.get("min_num_patches", 1024),
            max_patches=pixels.get("max_num_patches", 13312),
            processor_context=pixels.get("max_model_len", 16384),
            video_patches=pixels.get("video_target_num_patches", 1024),
            video_keeps_aspect=pixels.get("video_maintain_aspect_ratio", True),
            tubelet_frames=pixels.get("video_temporal_patch_size") or (1 if tiling else 2),
            final_norm=final_norm,
            tiling=tiling,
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
class FrameRule:
    """Which frames of a video the model sees."""

    fps: float = 2.0
    most: int = 256  # the most that the model card names
    # "even" is vLLM's rule: from the first frame to the last. "nearest" takes the frame nearest to each tick of a
    # clock, and runs whose record states no rule were trained with it.
    spacing: Literal["even", "nearest"] = "even"

    def __post_init__(self) -> None:
        if not 0 < self.fps < math.inf:
            raise UserError(f"--video_fps is {self.fps}; it must be a finite number above 0.")
        if self.most < 1:
            raise UserError(f"--video_frames is {self.most}; it must be above 0.")
        if self.spacing not in ("even", "nearest"):
            raise UserError(f"--video_spacing is {self.spacing!r}; it must be even or nearest.")


@dataclass(frozen=True)
class OmniConfig:
    language: LanguageConfig
    vision: VisionConfig | None
    audio: AudioConfig | None
    # The user's choices, which the host's layout and the model must agree on.
    video_pruning: float = 0.0
    video_sound: bool = False
    frames: FrameRule = FrameRule()

    @classmethod
    def from_json(cls, raw: Json, preprocessor: Json) -> Self:
        text = raw.get("text_config") or raw.get("llm_config") or raw
        if raw.get("quantization_config") or text.get("quantization_config"):
            raise UserError("This checkpoint is quantised (config.json has quantization_config). Use the BF16 release.")
        language, audio = LanguageConfig.from_json(text), raw.get("sound_config") or raw.get("audio_config")
        # Megatron gives the ViT a final norm whenever the language model has a multi-token prediction head.
        final_norm = bool(language.mtp_pattern)
        return cls(
            language=language,
            vision=VisionConfig.from_json(raw, preprocessor, final_norm=final_norm)
            if raw.get("vision_config")
            else None,
            audio=AudioConfig.from_json(audio) if audio else None,
        )

    @classmethod
    def from_folder(cls, folder: Path) -> Self:
        raw = read_json(folder / "config.json")
        if (folder / "hf_quant_config.json").exists():
            raise UserError(f"{folder} is quantised (it has hf_quant_config.json). Use the BF16 release.")
        try:
            return cls.from_json(raw, preprocessor_settings(folder))
        except KeyError as key:
            raise UserError(
                f"{folder / 'config.json'} (model_type {raw.get('model_type')!r}) lacks {key}: "
                "it does not describe a supported Nemotron model."
            ) from None
        except (TypeError, AttributeError, ValueError) as error:
            raise UserError(f"{folder / 'config.json'} has a value of the wrong kind: {error}") from None


def preprocessor_settings(folder: Path) -> Json:
    """transformers saves a whole processor as one file, and its parts as one each."""
    whole, image, video = (
        read_json(path) if (path := folder / f"{name}_config.json").exists() else {}
        for name in ("processor", "preprocessor", "video_preprocessor")
    )
    settings = video | whole.get("video_processor", {}) | image | whole.get("image_processor", {})
    return {key: value for key, value in settings.items() if value is not None}


def read_json(path: Path) -> Json:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"Cannot read {path}: it must hold a JSON object.")
    return content


def flattened(nested: Json, prefix: str = "") -> Json:
    """With dotted keys in place of the objects inside."""
    flat: Json = {}
    for key, value in nested.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat
