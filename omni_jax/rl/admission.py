"""The one door for a batch that someone else made, on the host or already sharded."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Bool

from omni_jax.batch import FRAMES_PER_TOKEN, NO_MEDIA, PATCHES_PER_TOKEN, Batch, Bucket
from omni_jax.config import OmniConfig
from omni_jax.data.collate import batch_shapes, place
from omni_jax.errors import UserError
from omni_jax.sharding import REPLICATED, batch_shardings, shard


def _check_shapes(batch: Batch, config: OmniConfig) -> None:
    rows, tokens = batch.extent
    patches, sounds = batch.patches, batch.sounds
    bucket = Bucket(
        tokens,
        patches=patches.segment_ids.shape[1] if patches else 0,
        audio_frames=math.prod(sounds.segment_ids.shape[1:]) if sounds else 0,
        video=bool(patches and config.vision and patches.pixels.shape[-1] > config.vision.patch_values),
    )
    values = dict.fromkeys(batch.values, jax.ShapeDtypeStruct(batch.extent, jnp.float32))
    expected = dataclasses.replace(batch_shapes(config, rows, bucket), values=values)  # type: ignore[arg-type]
    if len({jax.tree.structure(batch), jax.tree.structure(expected)}) > 1:
        raise UserError("The batch lacks an array, or was laid out for another --video_pruning.")
    for (path, array), like in zip(jax.tree.leaves_with_path(batch), jax.tree.leaves(expected), strict=True):
        name = f"batch{jax.tree_util.keystr(path)}"
        if array.shape != like.shape:
            raise UserError(
                f"{name} has shape {array.shape}, but a batch of {rows} rows of {tokens} tokens needs {like.shape}. "
                "Pass global arrays, never one device's slice."
            )
        if jax.dtypes.canonicalize_dtype(array.dtype) != like.dtype:
            raise UserError(f"{name} is {array.dtype}; it must be {like.dtype}.")


def _misplaced(index: Array, is_output: Bool[Array, "rows outputs"], real: Array) -> Bool[Array, " rows"]:
    """Whether the placeholders fail to name each real output exactly once."""
    used = jax.vmap(
        lambda index: jnp.zeros(is_output.shape[1], int).at[index].add(1, mode="drop", wrap_negative_indices=False)
    )
    stray = (index != NO_MEDIA) & ((index < 0) | (index >= is_output.shape[1]) | ~real)
    return stray.any(1) | (used(index) != is_output).any(1)


@jax.jit
def _faults(batch: Batch, vocabulary: int) -> dict[str, Bool[Array, " rows"]]:
    def whole(array: Array) -> Array:
        return shard(array, REPLICATED)

    ids, segments, targets, mask = map(whole, (batch.token_ids, batch.segment_ids, batch.targets, batch.loss_mask))
    real = segments > 0
    continues = real & (jnp.pad(segments[:, 1:], ((0, 0), (0, 1))) == segments)
    before = jax.lax.cummax(jnp.pad(segments[:, :-1], ((0, 0), (1, 0))), axis=1)
    starts = real & ~jnp.roll(continues, 1, axis=1)
    faults = {
        "token ids outside the vocabulary": (real & ((ids < 0) | (ids >= vocabulary))).any(1),
        "segment ids that do not rise from one document to the next": (
            (segments < 0) | starts & (segments <= before)
        ).any(1),
        "a loss mask on padding or on a document's last token": (mask & ~continues).any(1),
        "targets that are not the next tokens": (mask & (targets != jnp.roll(ids, -1, axis=1))).any(1),
    }
    faults |= {
        f"{name} that are not finite": ~jnp.isfinite(whole(value)).all(1) for name, value in batch.values.items()
    }
    if (patches := batch.patches) and not patches.pruning:
        is_patch = whole((patches.segment_ids > 0) & (patches.prefix_index == NO_MEDIA))
        faults["image placeholders that do not match its patches"] = _misplaced(
            whole(patches.output_index), is_patch[:, ::PATCHES_PER_TOKEN], real
        )
    if sounds := batch.sounds:
        is_frame = whole(sounds.segment_ids).reshape(len(ids), -1) > 0
        faults["audio placeholders that do not match its frames"] = _misplaced(
            whole(sounds.output_index), is_frame[:, ::FRAMES_PER_TOKEN], real
        )
    return faults


def admit(batch: Batch, config: OmniConfig, mesh: Mesh) -> Batch:
    """The batch as the step takes it. An array that already lies in place is not moved or sliced."""
    _check_shapes(batch, config)
    on_host = jax.tree.map(lambda array: None if isinstance(array, jax.Array) else array, batch)
    batch = jax.tree.map(
        lambda array, placed, sharding: jax.device_put(array, sharding) if placed is None else placed,
        batch,
        place(on_host, mesh),
        batch_shardings(batch, mesh),
    )
    for fault, rows in jax.device_get(_faults(batch, config.language.vocabulary)).items():
        if rows.any():
            raise UserError(f"Row {rows.argmax()} of the batch has {fault}.")
    return batch
