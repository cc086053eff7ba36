"""Bucket and Batch: the one contract between host and device.

Every array is global and starts with the rows. A row packs whole documents, and carries their media packed in the same
way. Segment id 0 is padding, and nothing else is. Grids and lengths are data; only the bucket sets shapes.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
from jaxtyping import Array, Bool, Float, Int

MERGE = 2  # a square of MERGE x MERGE patches becomes one token
PATCHES_PER_TOKEN = MERGE**2
FRAMES_PER_TOKEN = 8  # mel frames
LANE_FRAMES = 3072  # the longest audio lane: it holds a 30 s clip
NO_MEDIA = -1


@dataclass(frozen=True, order=True)
class Bucket:
    """What one row has room for. The step compiles once for each bucket."""

    tokens: int
    patches: int = 0  # slots, prefix tokens included; 0 skips the vision tower
    audio_frames: int = 0  # at most LANE_FRAMES or a multiple of it; 0 skips the audio tower
    video: bool = False  # whether a slot holds a whole tubelet's pixels or one frame's


class Pruning(NamedTuple):
    """For each output of the vision tower, what video pruning needs. A video's later tubelets share their placeholders,
    which point at that video's first outputs after its first tubelet; the device picks the outputs and moves them."""

    earlier: Int[Array, "rows outputs"]  # the same place in the tubelet before, or NO_MEDIA if never pruned
    video: Int[Array, "rows outputs"]  # the first output among which this one is ranked; else its own index
    closing: Int[Array, "rows outputs"]  # the position of its tubelet's closing delimiter


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Patches:
    """A row's images and video tubelets, one segment each.

    An item is padding up to a multiple of PATCHES_PER_TOKEN, its prefix slots, then its patches. Patches come square by
    square (both row-major), so slots 4i to 4i + 3 make output i and the pixel shuffle is a reshape.
    """

    pixels: Float[Array, "rows slots values"]  # (frame, channel, y, x); an image fills only the first frame
    segment_ids: Int[Array, "rows slots"]
    prefix_index: Int[Array, "rows slots"]  # which learned prefix token this is, or NO_MEDIA
    positions: Int[Array, "rows slots 3"]  # a patch's row, its column, and the longer side of its grid
    is_video: Bool[Array, "rows slots"]
    output_index: Int[Array, "rows time"]  # the output that stands for each token, or NO_MEDIA
    pruning: Pruning | None = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sounds:
    """A row's audio clips, one segment each, packed into lanes that no clip crosses.

    A clip starts at a multiple of FRAMES_PER_TOKEN, with at least one whole output of padding between it and the last
    clip's final output. Only valid frames have a segment id.
    """

    mel: Float[Array, "rows lanes frames bands"]
    segment_ids: Int[Array, "rows lanes frames"]
    output_index: Int[Array, "rows time"]  # counted through the row's lanes, or NO_MEDIA


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Batch:
    token_ids: Int[Array, "rows time"]
    segment_ids: Int[Array, "rows time"]  # a row's documents count from 1
    targets: Int[Array, "rows time"]  # the next token of the same document, shifted on the host
    loss_mask: Bool[Array, "rows time"]  # whether the target counts; never at a document's last token
    patches: Patches | None = None
    sounds: Sounds | None = None
    values: dict[str, Float[Array, "rows time"]] = field(
        default_factory=dict
    )  # for a caller's loss; shifted as targets
    # (rows, time) when it was made. It survives slicing the arrays, which is how a second slicing is caught.
    extent: tuple[int, ...] = field(default=(), metadata={"static": True})

    def __post_init__(self) -> None:
        object.__setattr__(self, "extent", self.extent or getattr(self.token_ids, "shape", ()))
