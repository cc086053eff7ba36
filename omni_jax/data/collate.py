"""Lay rows of examples out as one global Batch on the host, and place it on the devices."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from einops import rearrange
from jax.sharding import Mesh, NamedSharding

from omni_jax.batch import (
    FRAMES_PER_TOKEN,
    LANE_FRAMES,
    MERGE,
    NO_MEDIA,
    PATCHES_PER_TOKEN,
    Batch,
    Bucket,
    Patches,
    Pruning,
    Sounds,
)
from omni_jax.config import OmniConfig
from omni_jax.data.buckets import covers, rows_footprint
from omni_jax.data.lazy import Block, LazyArray, Seat
from omni_jax.errors import UserError
from omni_jax.inputs.example import (
    Clip,
    Example,
    Span,
    Tubelet,
    count_outputs,
    count_tokens,
    is_pruned,
    lane_frames,
    lane_start,
    patch_slots,
)
from omni_jax.sharding import batch_shardings

type Seated = list[tuple[Seat, int, Example]]  # each example's seat and first position


def batch_shapes(config: OmniConfig, rows: int, bucket: Bucket) -> Batch:
    """A Batch of jax.ShapeDtypeStruct."""

    def array(*shape: int, dtype: type = np.int32) -> Any:
        return jax.ShapeDtypeStruct((rows, *shape), dtype)

    time, patches, sounds = bucket.tokens, None, None
    if slots := bucket.patches:
        if not config.vision or slots % PATCHES_PER_TOKEN:
            raise UserError(f"{bucket} needs a vision tower, and patches in multiples of {PATCHES_PER_TOKEN}.")
        values = config.vision.patch_values * (config.vision.tubelet_frames if bucket.video else 1)
        patches = Patches(
            pixels=array(slots, values, dtype=np.float32),
            segment_ids=array(slots),
            prefix_index=array(slots),
            positions=array(slots, 3),
            is_video=array(slots, dtype=np.bool_),
            output_index=array(time),
            pruning=Pruning(*[array(slots // PATCHES_PER_TOKEN)] * 3)
            if bucket.video and config.video_pruning
            else None,
        )
    if frames := min(bucket.audio_frames, LANE_FRAMES):
        if not config.audio or frames % FRAMES_PER_TOKEN or bucket.audio_frames % frames:
            raise UserError(f"{bucket} needs an audio tower, and whole lanes of whole outputs.")
        lanes = bucket.audio_frames // frames
        mel = array(lanes, frames, config.audio.mel_bands, dtype=np.float32)
        sounds = Sounds(mel=mel, segment_ids=array(lanes, frames), output_index=array(time))
    return Batch(array(time), array(time), array(time), array(time, dtype=np.bool_), patches, sounds)


def placed_batch_shapes(config: OmniConfig, rows: int, bucket: Bucket, mesh: Mesh) -> Batch:
    """With the shardings that `place` gives."""
    shapes = batch_shapes(config, rows, bucket)
    return jax.tree.map(lambda like, sharding: like.update(sharding=sharding), shapes, batch_shardings(shapes, mesh))


def collate(
    rows: Sequence[Sequence[Example]], bucket: Bucket, config: OmniConfig, *, dropped: Collection[Seat] = ()
) -> Batch:
    """Each row's examples in order from position 0. Nothing is decoded yet.

    An example in `dropped` keeps its positions, but as padding.
    """
    if not covers(bucket, needed := rows_footprint(rows)):
        raise UserError(f"These rows take {needed}, which does not fit in {bucket}.")
    seated: Seated = []
    for row, examples in enumerate(rows):
        start = 0
        for place_in_row, example in enumerate(examples):
            _check(example, config)
            if (row, place_in_row) not in dropped:
                seated.append(((row, place_in_row), start, example))
            start += len(example)

    shapes = batch_shapes(config, len(rows), bucket)
    token_ids, segment_ids, targets, loss_mask = map(
        _filled, (shapes.token_ids, shapes.segment_ids, shapes.targets, shapes.loss_mask)
    )
    for (row, place_in_row), start, example in seated:
        end = start + len(example)
        token_ids[row, start:end] = example.token_ids
        segment_ids[row, start:end] = place_in_row + 1
        targets[row, start : end - 1] = example.token_ids[1:]
        loss_mask[row, start : end - 1] = example.loss_mask[1:]
    patches = _lay_out_patches(seated, shapes.patches, config) if shapes.patches else None
    sounds = _lay_out_sounds(seated, shapes.sounds, config) if shapes.sounds else None
    return Batch(token_ids, segment_ids, targets, loss_mask, patches, sounds)


def _check(example: Example, config: OmniConfig) -> None:
    """A gather on the device would take a wrong count without complaint, so each item is checked here."""

    def require(holds: bool, problem: str) -> None:
        if not holds:
            raise UserError(f"Example {example.id!r} {problem}.")

    require(len(example) > 0, "has no tokens")
    require(
        len(example.loss_mask) == len(example), f"has {len(example)} tokens but {len(example.loss_mask)} mask entries"
    )
    vocabulary = config.language.vocabulary
    require(
        0 <= np.min(example.token_ids) <= np.max(example.token_ids) < vocabulary,
        f"has ids outside 0 to {vocabulary - 1}",
    )
    end = 0
    for span in example.spans:
        outputs = count_tokens(span.item)
        require(span.tokens == outputs, f"has {span.tokens} placeholders at {span.start} for {outputs} outputs")
        require(end <= span.start <= len(example) - outputs, f"has a span at {span.start} that overlaps or overruns")
        if config.vision and not isinstance(span.item, Clip):
            require(span.item.prefix_tokens == config.vision.prefix_tokens, "was prepared for another vision tower")
            require(patch_slots(span.item) <= config.vision.longest_item, f"has a picture of {span.item.grid} patches")
            require(bool(config.video_pruning) or not is_pruned(span.item), "was prepared for video pruning")
        end = span.start + outputs


def _filled(like: Any, value: int = 0) -> Any:
    return np.full(like.shape, value, like.dtype)


def _lay_out_patches(seated: Seated, shapes: Patches, config: OmniConfig) -> Patches:
    segment_ids, positions, is_video = map(_filled, (shapes.segment_ids, shapes.positions, shapes.is_video))
    prefix_index, output_index = _filled(shapes.prefix_index, NO_MEDIA), _filled(shapes.output_index, NO_MEDIA)
    used, segments, blocks, placed = [0] * len(segment_ids), [0] * len(segment_ids), [], []
    for seat, offset, example in seated:
        row = seat[0]
        for span in example.spans:
            if isinstance(item := span.item, Clip):
                continue
            used[row] = end = used[row] + patch_slots(item)
            segments[row] += 1
            first_patch = end - item.grid.patches
            first_prefix = first_patch - item.prefix_tokens
            segment_ids[row, first_prefix:end] = segments[row]
            is_video[row, first_prefix:end] = isinstance(item, Tubelet)
            prefix_index[row, first_prefix:first_patch] = np.arange(item.prefix_tokens)
            positions[row, first_patch:end, :2] = rearrange(
                np.indices(item.grid), "pair (down y) (across x) -> (down across y x) pair", y=MERGE, x=MERGE
            )
            positions[row, first_patch:end, 2] = max(item.grid)
            at = offset + span.start
            output_index[row, at : at + span.tokens] = first_patch // PATCHES_PER_TOKEN + np.arange(span.tokens)
            placed.append((row, replace(span, start=at), first_patch // PATCHES_PER_TOKEN))
            blocks.append(Block(item, seat, (row,), first_patch, item.grid.patches))
    pixels: Any = LazyArray(shapes.pixels.shape, blocks, config)
    pruning = shapes.pruning and _lay_out_pruning(placed, shapes.pruning, output_index)
    return Patches(pixels, segment_ids, prefix_index, positions, is_video, output_index, pruning)


def _lay_out_pruning(placed: list[tuple[int, Span, int]], shapes: Pruning, output_index: np.ndarray) -> Pruning:
    """`placed` has each picture's row, its span in that row, and its first output. Pruned placeholders are moved."""
    earlier, closing = _filled(shapes.earlier, NO_MEDIA), _filled(shapes.closing)
    video = _filled(shapes.video) + np.arange(shapes.video.shape[1], dtype=np.int32)
    ranked_from = taken = 0
    for (_, before, first_before), (row, span, first) in itertools.pairwise(placed):
        if not is_pruned(span.item):
            continue
        count = count_outputs(span.item)
        if not is_pruned(before.item):
            ranked_from, taken = first, 0
        earlier[row, first : first + count] = first_before + np.arange(count)
        closing[row, first : first + count] = span.start + span.tokens
        video[row, ranked_from : first + count] = ranked_from
        output_index[row, span.start : span.start + span.tokens] = ranked_from + taken + np.arange(span.tokens)
        taken += span.tokens
    return Pruning(earlier, video, closing)


def _lay_out_sounds(seated: Seated, shapes: Sounds, config: OmniConfig) -> Sounds:
    segment_ids, output_index = _filled(shapes.segment_ids), _filled(shapes.output_index, NO_MEDIA)
    used, segments, blocks = [0] * len(segment_ids), [0] * len(segment_ids), []
    for seat, offset, example in seated:
        row = seat[0]
        used[row] = lane_start(used[row], example.footprint.audio_frames)
        for span in example.spans:
            if not isinstance(clip := span.item, Clip):
                continue
            first = lane_start(used[row], lane_frames(clip))
            used[row] = first + lane_frames(clip)
            segments[row] += 1
            lane, start = divmod(first, LANE_FRAMES)
            segment_ids[row, lane, start : start + clip.frames] = segments[row]
            at = offset + span.start
            output_index[row, at : at + span.tokens] = first // FRAMES_PER_TOKEN + np.arange(span.tokens)
            blocks.append(Block(clip, seat, (row, lane), start, clip.frames))
    mel: Any = LazyArray(shapes.mel.shape, blocks, config)
    return Sounds(mel, segment_ids, output_index)


def place(batch: Batch, mesh: Mesh) -> Batch:
    """Put a global batch on the devices. This is the only slicing on the host, which decodes just its own part."""

    def put(array: Any, sharding: NamedSharding) -> jax.Array:
        if isinstance(array, LazyArray):  # all shards together, so that their files are decoded in parallel
            array.decode(index or () for index in sharding.addressable_devices_indices_map(array.shape).values())
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    with jax.set_mesh(mesh):  # the caller may be under another
        return jax.tree.map(put, batch, batch_shardings(batch, mesh))
