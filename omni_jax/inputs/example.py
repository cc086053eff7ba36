"""A tokenised chat with its recorded media spans, and the one place that counts what media take."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from omni_jax.batch import FRAMES_PER_TOKEN, LANE_FRAMES, PATCHES_PER_TOKEN, Bucket
from omni_jax.errors import UserError

if TYPE_CHECKING:  # counting needs no decoder installed
    from omni_jax.inputs.source import Source

HOP = 160  # samples from one mel frame to the next


class Grid(NamedTuple):
    """A picture's size in patches."""

    rows: int
    columns: int

    @property
    def patches(self) -> int:
        return self.rows * self.columns


class Frame(NamedTuple):
    """Where a video frame is, in its stream's time base."""

    timestamp: int
    keyframe: int | None  # where to seek for it; None means decoding from the start
    picture: "Source | None" = None  # its own file, in a video given as pictures; `timestamp` is then its number


class Tile(NamedTuple):
    """One of the equal parts of a picture. By default the whole of it."""

    rows: int = 1
    columns: int = 1
    place: int = 0  # row by row


@dataclass(frozen=True)
class Still:
    source: "Source" = field(repr=False)
    grid: Grid
    prefix_tokens: int  # that the vision tower puts before the patches
    tile: Tile = field(default=Tile())


@dataclass(frozen=True)
class Tubelet:
    source: "Source" = field(repr=False)
    grid: Grid
    prefix_tokens: int
    frames: tuple[Frame, ...]  # always whole: a video's odd last frame is repeated
    share: int | None = None  # under pruning, its even share of the tokens that stay; a video's first is never pruned


@dataclass(frozen=True)
class Clip:
    source: "Source" = field(repr=False)
    start: int  # in samples at 16 kHz
    samples: int
    silence: int = 0  # samples of it that follow

    @property
    def frames(self) -> int:
        return (self.samples + self.silence) // HOP


type Item = Still | Tubelet | Clip


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def count_outputs(item: Item) -> int:
    """What its tower gives for an item."""
    if isinstance(item, Clip):
        return -(-item.frames // FRAMES_PER_TOKEN)
    return item.grid.patches // PATCHES_PER_TOKEN


def is_pruned(item: Item) -> bool:
    return isinstance(item, Tubelet) and item.share is not None


def count_tokens(item: Item) -> int:
    """The placeholders that stand for an item, without their delimiters."""
    return item.share if isinstance(item, Tubelet) and item.share is not None else count_outputs(item)


def patch_slots(item: Still | Tubelet) -> int:
    return round_up(item.prefix_tokens, PATCHES_PER_TOKEN) + item.grid.patches


def lane_frames(clip: Clip) -> int:
    """A clip's frames, and the output of padding that parts it from the next."""
    return (count_tokens(clip) + 1) * FRAMES_PER_TOKEN


def lane_start(used: int, frames: int) -> int:
    """Where `frames` go after `used`: in the same lane if they fit, else at the start of the next.

    Clips follow this rule within an example, and examples within a row, so a row's size follows from its examples'.
    """
    return used if used % LANE_FRAMES + frames <= LANE_FRAMES else round_up(used, LANE_FRAMES)


def measure(tokens: int, items: Iterable[Item]) -> Bucket:
    """The exact room that so many tokens and these items take."""
    patches, audio_frames, video = 0, 0, False
    for item in items:
        if isinstance(item, Clip):
            audio_frames = lane_start(audio_frames, lane_frames(item)) + lane_frames(item)
        else:
            patches += patch_slots(item)
            video |= isinstance(item, Tubelet)
    return Bucket(tokens, patches, audio_frames, video)


@dataclass(frozen=True)
class Span:
    """A run of placeholders and the item whose outputs replace them."""

    start: int
    tokens: int
    item: Item


@dataclass(frozen=True, eq=False)
class Example:
    id: str | int
    token_ids: Int[np.ndarray, " time"]
    loss_mask: Bool[np.ndarray, " time"]  # entry i: whether token i is supervised
    spans: tuple[Span, ...] = ()  # in order

    def __len__(self) -> int:
        return len(self.token_ids)

    @property
    def footprint(self) -> Bucket:
        return measure(len(self), (span.item for span in self.spans))


@dataclass(frozen=True)
class Limits:
    """The most that one row may hold. None leaves a tower bound only by the tokens."""

    tokens: int
    patches: int | None = None
    audio_frames: int | None = None

    def __post_init__(self) -> None:
        if self.tokens < 1 or (self.patches or 0) < 0 or (self.audio_frames or 0) < 0:
            raise UserError(f"A row needs room for at least one token, and no limit can be negative: {self}.")

    def excess(self, footprint: Bucket) -> str | None:
        """What of `footprint` does not fit, in words."""
        for unit, needed, room in (
            ("tokens", footprint.tokens, self.tokens),
            ("patches", footprint.patches, self.patches),
            ("audio frames", footprint.audio_frames, self.audio_frames),
        ):
            if room is not None and needed > room:
                return f"{needed} {unit}, but a row has room for {room}"
        return None
