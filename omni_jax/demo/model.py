"""A small untrained checkpoint in the released layout."""

import json
from importlib import resources
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from omni_jax.demo.media import TASKS
from omni_jax.weights.random import write_random_weights

_CONTROLS = "<|im_start|> <|im_end|> <think> </think> <image> <img> </img> <so_embedding> <so_start> <so_end>"
_VOCABULARY = 384
_CONFIG = {
    "model_type": "NemotronH_Nano_Omni_Reasoning_V3",
    "vit_hidden_size": 32,
    "projector_hidden_size": 128,
    "img_context_token_id": 4,
    "sound_context_token_id": 7,
    "llm_config": {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "M*E",
        "hidden_size": 64,
        "vocab_size": _VOCABULARY,
        "max_position_embeddings": 4096,
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "n_groups": 4,
        "ssm_state_size": 16,
        "conv_kernel": 4,
        "chunk_size": 16,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "moe_shared_expert_intermediate_size": 64,
    },
    "vision_config": {
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "patch_size": 16,
        "max_img_size": 128,
        "min_num_patches": 16,
        "max_num_patches": 36,
        "video_target_num_patches": 16,
        "video_temporal_patch_size": 2,
        "separate_video_embedder": True,
    },
    "sound_config": {
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 64,
        "conv_kernel_size": 9,
        "convolution_bias": False,
        "subsampling_conv_channels": 8,
        "num_mel_bins": 64,
        "projection_hidden_size": 64,
    },
}


def _tokenizer() -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    texts = ["user", "assistant", "Frame 1 sampled at 0.00 seconds and frame 2 sampled at 0.50 seconds"]
    texts += [text for task in TASKS.values() for text in (task.question, *task.answers)]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=_VOCABULARY, special_tokens=_CONTROLS.split(), initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def write_model(folder: Path) -> str:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(_CONFIG, indent=1))
    (folder / "chat_template.jinja").write_bytes((resources.files(__package__) / "chat_template.jinja").read_bytes())
    _tokenizer().save(str(folder / "tokenizer.json"))
    write_random_weights(folder)
    return str(folder)
