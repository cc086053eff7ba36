"""Small checkpoints of each sibling, with weights from a seed, so that none is committed. NumPy only."""

import json
import shutil
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

GOLDENS = Path(__file__).parent
REFERENCE = GOLDENS.parent / "fixtures" / "reference"
_OMNI = json.loads((REFERENCE / "checkpoint" / "config.json").read_text())


def _without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


def _language(pattern, **changes):
    return _OMNI["llm_config"] | {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)} | changes


_LATENT_WITH_MTP = {"moe_latent_size": 20, "num_nextn_predict_layers": 1, "n_routed_experts": 8}

CONFIGS = {
    "other_sizes": _OMNI
    | {
        "vit_hidden_size": 36,
        "projector_hidden_size": 52,
        "llm_config": _language(
            "*M-EM-",
            hidden_size=54,
            mamba_num_heads=9,
            mamba_head_dim=6,
            n_groups=3,
            ssm_state_size=10,
            conv_kernel=3,
            chunk_size=8,
            num_attention_heads=9,
            num_key_value_heads=3,
            head_dim=10,
            n_routed_experts=5,
            num_experts_per_tok=2,
            routed_scaling_factor=1.5,
            layer_norm_epsilon=1e-3,
        ),
        "vision_config": _OMNI["vision_config"]
        | {"hidden_size": 36, "num_attention_heads": 3, "num_hidden_layers": 3, "mlp_ratio": 2.5, "max_img_size": 112},
        "sound_config": _OMNI["sound_config"]
        | {"hidden_size": 36, "num_attention_heads": 3, "conv_kernel_size": 5, "num_mel_bins": 80}
        | dict.fromkeys(("attention_bias", "convolution_bias", "projection_bias", "scale_input"), True),
    },
    "nemotron_h": _without(_language("M-M*-"), "head_dim", "n_groups", "conv_kernel", "time_step_limit", "chunk_size")
    | {"attention_head_dim": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    | {"mamba_n_groups": 2, "mamba_d_conv": 3, "mamba_dt_limit": [0.0, float("inf")], "mamba_chunk_size": 32},
    "nano_3": _language("ME*E"),
    "super": _language("ME", mtp_hybrid_override_pattern="*E", **_LATENT_WITH_MTP),
    "super_vl": _OMNI
    | {
        "model_type": "nemotron_h_omni",
        "sound_config": None,
        "llm_config": _without(_language("", **_LATENT_WITH_MTP), "hybrid_override_pattern", "num_hidden_layers")
        | {"layers_block_type": ["linear_attention", "moe"], "mtp_layers_block_type": ["full_attention", "moe"]},
    },
    "nano_v2_vl": _without(_OMNI, "sound_config", "video_temporal_patch_size")
    | {
        "model_type": "NemotronH_Nano_VL_V2",
        "force_image_size": 64,
        "use_thumbnail": True,
        "llm_config": _language("M*-"),
        "vision_config": {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
        | {"patch_size": 16, "max_resolution": 256, "max_img_size": 256},
    },
}

# Shaped like Nano V2's: a line break comes before the token that ends a reply.
TURN_MARKER_TEMPLATE = r"""
{{- '<SPECIAL_10>System\n' ~ (messages[0].content if messages[0].role == 'system' else '') ~ '\n' -}}
{%- for turn in messages if turn.role != 'system' -%}
  {%- if turn.role == 'assistant' -%}
    {{- '<SPECIAL_11>Assistant\n<think></think>' ~ turn.content ~ '\n<SPECIAL_12>\n' -}}
  {%- else -%}
    {{- '<SPECIAL_11>User\n' -}}
    {%- for part in ([{'text': turn.content}] if turn.content is string else turn.content) -%}
      {{- part.text if 'text' in part else '<' ~ part.type ~ '>\n' -}}
    {%- endfor -%}
    {{- '\n' -}}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}
  {{- '<SPECIAL_11>Assistant\n' ~ ('<think></think>' if enable_thinking is false else '<think>\n') -}}
{%- endif -%}"""


def exchange(question, *videos):
    content = [
        *({"type": "video", "video": f"../../goldens/{name}"} for name in videos),
        {"type": "text", "text": question},
    ]
    return [{"role": "user", "content": content if videos else question}, {"role": "assistant", "content": "red bell"}]


def read_chats():
    """The reference chats, and three more. Paths are relative to REFERENCE."""
    rows = map(json.loads, (REFERENCE / "chats.jsonl").read_text().splitlines())
    chats = {row["id"]: row["messages"] for row in rows}
    return chats | {
        "text-2000": exchange(" ".join([chats["text-long"][1]["content"]] * 13)),
        "late-motion": exchange("what", "late_motion.mkv"),
        "two-videos": exchange("what", "steady_motion.mkv", "late_motion.mkv"),
    }


def _generator(name):
    return np.random.default_rng(zlib.crc32(name.encode()))


def _seeded(name, shape, groups):
    """Decay is slow, and no norm or bias is trivial: default-like values hide most faults."""
    random = _generator(name)
    noise = random.standard_normal(shape)
    if name.endswith("A_log"):
        return np.log(random.uniform(0.01, 0.3, shape))
    if name.endswith("dt_bias"):  # the last two heads lie outside any usual clamp
        return np.log(np.expm1([*random.uniform(0.01, 0.5, shape[0] - 2), 1e-5, 5]))
    if name.endswith(".D"):  # the first group is a hundred times the others
        return noise * np.where(np.arange(shape[0]) < shape[0] // groups, 100, 1)
    if name.endswith(("bias", "running_mean", "bias_u", "bias_v")):
        return 0.2 * noise
    if len(shape) == 1:
        return np.exp(0.3 * noise)
    is_table = name.endswith(("embeddings.weight", "pos_embed", "token"))
    return noise if is_table else noise / np.sqrt(np.prod(shape[1:]))


def write_side_files(folder, name, config=None):
    shutil.copytree(
        REFERENCE / "checkpoint", folder, ignore=shutil.ignore_patterns("model*"), copy_function=shutil.copyfile
    )
    folder.chmod(0o755)
    (folder / "config.json").write_text(json.dumps(config or CONFIGS[name]))
    if "vision_config" not in CONFIGS[name]:
        (folder / "preprocessor_config.json").unlink()
    if name == "nano_v2_vl":
        (folder / "preprocessor_config.json").write_text(json.dumps({"image_size": 64, "max_num_tiles": 6}))
        (folder / "chat_template.jinja").write_text(TURN_MARKER_TEMPLATE)
        tokenizer = (folder / "tokenizer.json").read_text("utf-8")
        for old, new in {"<|im_start|>": 10, "<|im_end|>": 11, "<think>": 12, "</think>": 13}.items():
            tokenizer = tokenizer.replace(old, f"<SPECIAL_{new}>")
        (folder / "tokenizer.json").write_text(tokenizer, "utf-8")
        (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<SPECIAL_12>"}))


def seeded_tensors(name, shapes):
    language = CONFIGS[name].get("llm_config", CONFIGS[name])
    groups = language.get("mamba_n_groups") or language["n_groups"]
    return {tensor: _seeded(tensor, shape, groups).astype(np.float32) for tensor, shape in shapes.items()}


def write_tensors(folder, tensors):
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def read_golden(name):
    return json.loads((GOLDENS / f"{name}.json").read_text())


def write_sibling(folder, name, *, resaved=False):
    """As NVIDIA publishes it, or with the config and tensor names that transformers' save_pretrained wrote."""
    golden = read_golden(name)
    tensors, saved = seeded_tensors(name, golden["shapes"]), golden["resaved"]
    write_side_files(folder, name, saved["config"] if resaved else None)
    if resaved:
        tensors = {tensor: value for tensor, value in tensors.items() if tensor not in saved["dropped"]}
        tensors |= {tensor: np.array(values, dtype) for tensor, (dtype, values) in saved["added"].items()}
    return write_tensors(folder, tensors)


def sketch(name, gradient):
    """A tensor's norm and 16 random projections. The distance between two sketches estimates that between tensors."""
    flat = np.asarray(gradient, np.float64).ravel()
    return np.append(np.linalg.norm(flat), _generator(name).standard_normal((16, len(flat))) @ flat / 4)
