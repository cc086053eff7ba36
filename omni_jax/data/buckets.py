"""The short list of shapes that a run compiles."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import astuple, replace

import numpy as np
from jaxtyping import Float, Int

from omni_jax.batch import FRAMES_PER_TOKEN, LANE_FRAMES, PATCHES_PER_TOKEN, Bucket
from omni_jax.config import OmniConfig
from omni_jax.data.packing import FRAME_WORK, PATCH_WORK, Entry, Row, footprint
from omni_jax.inputs.example import Example, Limits, round_up

_FINEST, _COARSEST = 64, 2048
_VIDEO_PATCH_WORK = 0.02  # for carrying a second frame in every slot
# A bucket is worth its compile if it saves this share of the work, and this many tokens' worth in all.
_LEAST_SHARE, _LEAST_WORK = 0.03, 2**16
_SIZES_TRIED = 12  # along each dimension


def _round_size(size: int) -> int:
    """Up by at most an eighth, once that is more than 64, to a size that divides over meshes."""
    return round_up(size, min(max(2 ** (size - 1).bit_length() // 16, _FINEST), _COARSEST))


def round_bucket(exact: Bucket, limits: Limits | None = None) -> Bucket:
    tokens = _round_size(max(exact.tokens, 1))
    lanes = -(-exact.audio_frames // LANE_FRAMES)
    lanes = round_up(lanes, 1 if lanes <= 2 else 4 if lanes <= 16 else 16)  # lanes are what a mesh splits
    return Bucket(
        tokens=min(tokens, round_up(limits.tokens, _FINEST)) if limits else tokens,
        patches=_round_size(exact.patches),
        audio_frames=lanes * LANE_FRAMES if lanes > 1 else _round_size(exact.audio_frames),
        video=exact.video,
    )


def covers(bucket: Bucket, needed: Bucket) -> bool:
    return all(room >= size for room, size in zip(astuple(bucket), astuple(needed), strict=True))


def rows_footprint(rows: Sequence[Sequence[Example]]) -> Bucket:
    return footprint([Row(Entry(0, *astuple(example.footprint)) for example in row) for row in rows])


def bucket_for(rows: Sequence[Sequence[Example]]) -> Bucket:
    """The smallest bucket that holds these rows."""
    return round_bucket(rows_footprint(rows))


def row_room(config: OmniConfig, limits: Limits) -> Bucket:
    """`limits`, with the towers bound also by what so many tokens could bring."""
    patches = audio_frames = 0
    if vision := config.vision:
        # Small items take the most slots a token: each has its prefix, against two delimiters that tiles lack.
        smallest = max(1, min(vision.min_patches, vision.video_patches) // (4 * PATCHES_PER_TOKEN))
        delimiters = 0 if vision.tiling else 2
        spare = max(0, round_up(vision.prefix_tokens, PATCHES_PER_TOKEN) - delimiters * PATCHES_PER_TOKEN)
        patches = PATCHES_PER_TOKEN * limits.tokens + spare * (limits.tokens // (smallest + delimiters))
        patches = math.ceil(patches / (1 - config.video_pruning))
    if config.audio:
        audio_frames = _with_lane_waste(FRAMES_PER_TOKEN * limits.tokens)
    patches = patches if limits.patches is None else min(patches, limits.patches)
    audio_frames = audio_frames if limits.audio_frames is None else min(audio_frames, limits.audio_frames)
    return Bucket(limits.tokens, patches, audio_frames, video=patches > 0)


def _with_lane_waste(frames: int) -> int:
    """The gap left at a lane's end is shorter than whatever did not fit there."""
    return frames if frames <= LANE_FRAMES else 2 * frames


def largest_bucket(config: OmniConfig, limits: Limits) -> Bucket:
    """A bucket that covers every step of any dataset."""
    return round_bucket(row_room(config, limits), limits)


def fullest_row(footprints: Int[np.ndarray, "examples 4"], room: Bucket) -> Bucket:
    """An upper bound on any row packed from these examples."""
    tokens, patches, audio_frames, video = footprints.T.astype(np.int64)

    def most(sizes: Int[np.ndarray, " examples"]) -> int:
        densest = np.argsort(-sizes / tokens)
        spent, gained = (np.append(0, values[densest].cumsum()) for values in (tokens, sizes))
        return math.ceil(np.interp(room.tokens, spent, gained))

    return Bucket(
        tokens=min(room.tokens, int(tokens.sum())),
        patches=min(room.patches, most(patches)),
        audio_frames=min(room.audio_frames, _with_lane_waste(most(audio_frames))),
        video=bool(video.any()),
    )


def envelope(sizes: Int[np.ndarray, "count 4"]) -> Bucket:
    """The smallest bucket that covers each of `sizes`."""
    return _as_bucket(sizes.max(axis=0))


def _as_bucket(sizes: Int[np.ndarray, " 4"]) -> Bucket:
    return replace(Bucket(*sizes.tolist()), video=bool(sizes[3]))


def _work(sizes: Int[np.ndarray, "*buckets 4"]) -> Float[np.ndarray, "*buckets"]:
    return sizes @ np.array([1, PATCH_WORK, FRAME_WORK, 0]) + _VIDEO_PATCH_WORK * sizes[..., 1] * sizes[..., 3]


def choose_buckets(steps: Sequence[Bucket], cover: Bucket, rows_run: float, most: int) -> tuple[Bucket, ...]:
    """Up to `most` buckets, cheapest first, for a run of `rows_run` rows of which `steps` is a sample.

    Starting from `cover`, add the bucket that saves the most work for as long as that is worth a compile.
    """
    needs = np.array([astuple(step) for step in steps])
    tried = np.quantile(needs, np.linspace(0, 1, _SIZES_TRIED), axis=0, method="higher")
    candidates = np.array([astuple(cover), *itertools.product(*map(np.unique, tried.T))])
    # What each step would cost in each candidate.
    costs = np.where((candidates[:, None] >= needs).all(axis=-1), _work(candidates)[:, None], np.inf)
    chosen = [0]
    while len(chosen) < most:
        current = costs[chosen].min(axis=0)
        savings = (current - np.minimum(current, costs)).mean(axis=1)
        # A bucket that leaves the cover unused takes over its compile.
        free = np.isfinite(costs).all(axis=1) & (len(chosen) == 1)
        worthwhile = (savings >= _LEAST_SHARE * current.mean()) & (free | (savings * rows_run >= _LEAST_WORK))
        if not worthwhile.any():
            break
        chosen.append(int(np.argmax(savings * worthwhile)))
    return tuple(_as_bucket(sizes) for sizes in sorted(candidates[chosen], key=lambda sizes: float(_work(sizes))))
