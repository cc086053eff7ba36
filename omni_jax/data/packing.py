"""Put examples into rows, knowing only their footprints."""

import bisect
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from omni_jax.batch import Bucket
from omni_jax.inputs.example import lane_start

# What a patch and a mel frame cost in tokens of the language model, from the released model's active parameters.
PATCH_WORK, FRAME_WORK = 0.2, 0.025
_WORK_HALVINGS = 10


class Entry(NamedTuple):
    """An example's index and footprint."""

    example: int
    tokens: int
    patches: int
    audio_frames: int
    video: int


class Row:
    """Entries in order, and the room that they take together."""

    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self.entries: list[Entry] = []
        self.tokens = self.patches = self.audio_frames = 0
        for entry in entries:
            self.add(entry)

    def _grown(self, entry: Entry) -> tuple[int, int, int]:
        audio_frames = lane_start(self.audio_frames, entry.audio_frames) + entry.audio_frames
        return self.tokens + entry.tokens, self.patches + entry.patches, audio_frames

    def add(self, entry: Entry) -> None:
        self.entries.append(entry)
        self.tokens, self.patches, self.audio_frames = self._grown(entry)

    def takes(self, entry: Entry, room: Bucket, most_work: float) -> bool:
        tokens, patches, audio_frames = self._grown(entry)
        fits = tokens <= room.tokens and patches <= room.patches and audio_frames <= room.audio_frames
        return fits and work(tokens, patches, audio_frames) <= most_work

    @property
    def work(self) -> float:
        return work(self.tokens, self.patches, self.audio_frames)


type Packer = Callable[[Sequence[Entry], Bucket, float], list[Row]]


def work(tokens: float, patches: float, audio_frames: float) -> float:
    return tokens + PATCH_WORK * patches + FRAME_WORK * audio_frames


def footprint(rows: Sequence[Row]) -> Bucket:
    """The exact room that the fullest of `rows` take."""
    return Bucket(
        tokens=max(row.tokens for row in rows),
        patches=max(row.patches for row in rows),
        audio_frames=max(row.audio_frames for row in rows),
        video=any(entry.video for row in rows for entry in row.entries),
    )


def one_a_row(entries: Sequence[Entry], room: Bucket, most_work: float = math.inf) -> list[Row]:
    return [Row([entry]) for entry in entries]


def in_order(entries: Sequence[Entry], room: Bucket, most_work: float = math.inf) -> list[Row]:
    """Fill each row before starting the next, so that reading the rows gives the entries' order."""
    rows: list[Row] = []
    for entry in entries:
        if not (rows and rows[-1].takes(entry, room, most_work)):
            rows.append(Row())
        rows[-1].add(entry)
    return rows


def best_fit(entries: Sequence[Entry], room: Bucket, most_work: float = math.inf) -> list[Row]:
    """Longest first, each into the fullest row that takes it."""
    rows: list[Row] = []  # fullest first

    def free_tokens(row: Row) -> int:
        return room.tokens - row.tokens

    for entry in sorted(entries, key=lambda entry: -entry.tokens):
        roomy = range(bisect.bisect_left(rows, entry.tokens, key=free_tokens), len(rows))
        at = next((at for at in roomy if rows[at].takes(entry, room, most_work)), None)
        row = Row() if at is None else rows.pop(at)
        row.add(entry)
        bisect.insort(rows, row, key=free_tokens)
    return rows


def spread(rows: list[Row], count: int, room: Bucket, pack: Packer) -> list[Row]:
    """Repack too few rows as `count`, with the fullest as small as `pack` can make it. Empty rows come last."""
    entries = [entry for row in rows for entry in row.entries]
    low, high = sum(row.work for row in rows) / count, max(row.work for row in rows)
    for _ in range(_WORK_HALVINGS):
        middle = (low + high) / 2
        if len(trial := pack(entries, room, middle)) <= count:
            rows, high = trial, middle
        else:
            low = middle
    while len(rows) < min(count, len(entries)):
        at = max((at for at, row in enumerate(rows) if len(row.entries) > 1), key=lambda at: rows[at].work)
        crowded = rows[at].entries
        half = len(crowded) // 2
        rows = [*rows[:at], Row(crowded[:half]), Row(crowded[half:]), *rows[at + 1 :]]
    return rows + [Row() for _ in range(count - len(rows))]
