"""Pixel and mel arrays that decode an item only when a slice needs it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from omni_jax.config import OmniConfig
from omni_jax.errors import UserError
from omni_jax.inputs.audio import read_clips
from omni_jax.inputs.example import Clip, Item, Still, Tubelet
from omni_jax.inputs.tiles import read_stills
from omni_jax.inputs.video import read_tubelets

type Slices = tuple[slice, ...]
type Seat = tuple[int, int]  # an example's row, and its place in that row

_DECODING_THREADS = 8


class BrokenMedia(UserError):
    """Files whose headers could be read, but not their content."""

    def __init__(self, causes: Mapping[Seat, str]) -> None:
        super().__init__("\n".join(causes.values()))
        self.causes = causes


class Block(NamedTuple):
    """Where an item's decoded [length, values] array lies in a lazy array."""

    item: Item
    seat: Seat
    leading: tuple[int, ...]  # its row, and for sound its lane
    start: int
    length: int


class LazyArray:
    """Zeros of shape [..., length, values], with blocks of decoded media."""

    dtype = np.dtype(np.float32)

    def __init__(self, shape: tuple[int, ...], blocks: Sequence[Block], config: OmniConfig) -> None:
        self.shape, self.ndim, self.size = shape, len(shape), math.prod(shape)
        self._blocks, self._config = blocks, config
        self._decoded: dict[Item, Float[np.ndarray, "length values"]] = {}

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __getitem__(self, index: slice | Slices) -> np.ndarray:
        index = index if isinstance(index, tuple) else (index,)
        self.decode([index])
        *leading, along, values = ranges = self._ranges(index)
        out = np.zeros([len(span) for span in ranges], self.dtype)
        for block in self._overlapping(index):
            low, high = max(block.start, along.start), min(block.start + block.length, along.stop)
            part = self._decoded[block.item][low - block.start : high - block.start, values.start : values.stop]
            line = out[tuple(span.index(at) for span, at in zip(leading, block.leading, strict=True))]
            line[low - along.start : high - along.start, : part.shape[1]] = part
        return out

    def decode(self, indices: Iterable[Slices]) -> None:
        """Decode what these slices need and has not been decoded: files in parallel, each in one pass."""
        blocks = [block for index in indices for block in self._overlapping(index) if block.item not in self._decoded]
        files: dict[tuple[Any, ...], list[Item]] = {}
        for item in dict.fromkeys(block.item for block in blocks):
            files.setdefault((type(item), item.source, None if isinstance(item, Clip) else item.grid), []).append(item)
        causes: dict[Seat, str] = {}

        def decode_file(items: list[Item]) -> None:
            try:
                self._decoded.update(zip(items, read_items(items, self._config), strict=True))
            except UserError as error:
                causes.update({block.seat: str(error) for block in blocks if block.item in items})

        with ThreadPoolExecutor(_DECODING_THREADS) as pool:
            list((pool.map if len(files) > 1 else map)(decode_file, files.values()))
        if causes:
            raise BrokenMedia(dict(sorted(causes.items())))

    def _ranges(self, index: Slices) -> list[range]:
        if len(index) > self.ndim or not all(isinstance(part, slice) and part.step in (None, 1) for part in index):
            raise IndexError(f"A lazy array takes only slices without a step, not {index}.")
        index += (slice(None),) * (self.ndim - len(index))
        return [range(size)[part] for size, part in zip(self.shape, index, strict=True)]

    def _overlapping(self, index: Slices) -> list[Block]:
        *leading, along, _ = self._ranges(index)
        return [
            block
            for block in self._blocks
            if max(block.start, along.start) < min(block.start + block.length, along.stop)
            and all(at in span for at, span in zip(block.leading, leading, strict=True))
        ]


def read_items(items: Sequence[Any], config: OmniConfig) -> list[Float[np.ndarray, "length values"]]:
    """Decode items of one kind that share a source and a grid."""
    match items[0]:
        case Still() if config.vision:
            return read_stills(items, config.vision)
        case Tubelet() if config.vision:
            return read_tubelets(items, config.vision)
        case Clip() if config.audio:
            return read_clips(items, config.audio.mel_bands)
    raise ValueError(f"This model has no tower for {items[0]}.")
