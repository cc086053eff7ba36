"""What takes a device's memory, and what to change when it is too much."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from omni_jax.batch import FRAMES_PER_TOKEN, PATCHES_PER_TOKEN, Batch
from omni_jax.generate.cache import empty_cache
from omni_jax.model.omni import Omni
from omni_jax.train.trainer import Trainer

WORKING = "gradients, activations and buffers"


def bytes_a_device(tree: Any) -> int:
    return sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def resident_bytes(trainer: Trainer, batch: Batch) -> dict[str, int]:
    """Exact, from shapes and shardings."""
    return {
        "trained weights": bytes_a_device(trainer.changing),
        "optimiser moments": bytes_a_device(trainer.state.moments),
        "frozen weights": bytes_a_device(trainer.frozen),
        "batch": bytes_a_device(batch),
    }


def sampler_bytes(trainer: Trainer, slots: int, context: int, has_reference: bool) -> dict[str, int]:
    """What reinforcement learning adds. The cache is freed before each step, so counting it errs on the safe side."""
    model = trainer.model
    memory = {"sampler's cache": bytes_a_device(jax.eval_shape(lambda: empty_cache(model.language, slots, context)))}
    if has_reference:
        memory["reference weights"] = bytes_a_device(trainer.changing) * jnp.dtype(model.execution.dtype).itemsize // 4
    return memory


def estimated_working_bytes(trainer: Trainer, batch: Batch) -> int:
    """Where there is no compiler to ask: gradients, what each layer saves, and the largest layer's scratch."""
    model: Omni = trainer.model
    config, language = model.config, model.config.language
    size, parts = jnp.dtype(model.execution.dtype).itemsize, trainer.definition.accumulation
    tokens = bytes_a_device(batch.token_ids) // 4 // parts
    inner = language.mamba.heads * language.mamba.head_size
    routed = language.experts.per_token * (language.width + language.experts.width) if language.experts else 0
    saved_widths = {"all": language.width, "selective": language.width + 3 * inner, "none": 8 * inner + routed}
    saved = len(language.pattern) * tokens * saved_widths[model.execution.recompute] * size
    head = language.vocabulary * (language.width * (size + 8) + min(tokens, 2048) * 12)
    scratch = [
        tokens * max(8 * routed, 24 * inner) * size
        + 3 * bytes_a_device(max(model.language.layers, key=bytes_a_device)),
        head,
    ]
    trained = {path.partition(".")[0] for path in trainer.state.weights}
    if batch.patches and (vision := config.vision):
        slots = bytes_a_device(batch.patches.segment_ids) // 4 // parts
        saved += slots * vision.width * size * (1 + vision.depth * ("vision" in trained))
        scratch.append(slots * max(4 * vision.mlp_width, 4 * vision.projector_width // PATCHES_PER_TOKEN) * size)
    if batch.sounds and (audio := config.audio):
        frames = bytes_a_device(batch.sounds.segment_ids) // 4 // parts
        saved += frames // FRAMES_PER_TOKEN * audio.width * size * (1 + audio.depth * ("audio" in trained))
        scratch.append(frames * audio.mel_bands * audio.subsampling_channels // 2 * size)
    return bytes_a_device(trainer.state.weights) * min(parts, 2) + saved + max(scratch)


def advice(memory: Mapping[str, int], capacity: int, trainer: Trainer, batch: Batch) -> list[str]:
    """Settings to change, the least intrusive first."""
    excess = sum(memory.values()) - capacity
    if excess <= 0:
        return []
    gradients = memory["trained weights"]
    rows = batch.token_ids.sharding.shard_shape(batch.token_ids.shape)[0]
    changes = []
    if excess < memory[WORKING] - gradients + memory["batch"]:  # activations alone could make the difference
        if trainer.model.execution.recompute != "all":
            changes.append("Set --recompute all.")
        if rows > trainer.definition.accumulation:
            changes.append(f"Set --accumulation {rows}, so that a device takes one row at a time.")
        if batch.patches or batch.sounds:
            changes.append("Lower --max_image_tokens or --max_audio_seconds.")
        changes.append("Lower --seq_len, or raise --mesh.context and lower --batch_size by the same factor.")
    if gradients > memory["frozen weights"]:
        changes.append("Train adapters with --lora.rank 16, or add parts to --freeze.")
    return [*changes, "Use more devices (--hardware)."]
