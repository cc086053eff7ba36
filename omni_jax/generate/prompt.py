"""A prompt as a stream of prefill chunks. Media are encoded when the stream reaches them, each item once."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from omni_jax.batch import LANE_FRAMES, Batch, Bucket
from omni_jax.config import OmniConfig
from omni_jax.data.collate import collate, place
from omni_jax.generate.programs import rung, size_ladder
from omni_jax.inputs.example import Clip, Example, Item, Span, Tubelet, count_tokens, is_pruned, measure
from omni_jax.ops.pruning import novelty

type Outputs = Float[np.ndarray, "tokens width"]


class Chunk(NamedTuple):
    token_ids: Int[np.ndarray, " time"]
    media: Float[np.ndarray, "time width"]
    is_media: Bool[np.ndarray, " time"]
    length: np.int32  # the rest is padding


class MediaEncoder:
    """Runs the towers on a few items at a time."""

    def __init__(self, config: OmniConfig, encode: Callable[[Batch], Array]) -> None:
        self._config, self._encode = replace(config, video_pruning=0.0), encode
        self._patches = size_ladder(config.vision.longest_item, half_steps=True) if config.vision else []
        self._frames = size_ladder(LANE_FRAMES) if config.audio else []

    def warm_up(self) -> None:
        for patches in self._patches:
            self._run([], Bucket(1, patches=patches, video=True))
        for frames in self._frames:
            self._run([], Bucket(1, audio_frames=frames))

    def _run(self, examples: list[Example], bucket: Bucket) -> tuple[Outputs, Int[np.ndarray, " tokens"]]:
        batch = collate([examples], bucket, self._config)
        # Only the tower's input is sent, so the number of tokens sets no shape.
        tower = "patches" if batch.patches else "sounds"
        inputs = getattr(batch, tower)
        bare = Batch(None, None, None, None, **{tower: replace(inputs, output_index=None)})  # type: ignore[arg-type]
        return np.asarray(self._encode(place(bare, jax.sharding.get_mesh()))), inputs.output_index[0]

    def _encode_group(self, items: list[Item]) -> list[Outputs]:
        items = [replace(item, share=None) if isinstance(item, Tubelet) else item for item in items]
        counts = [count_tokens(item) for item in items]
        starts = [0, *itertools.accumulate(counts)]
        total = starts[-1]
        example = Example(
            0, np.zeros(total, np.int32), np.zeros(total, np.bool_), tuple(map(Span, starts, counts, items))
        )
        needed = example.footprint
        if needed.patches:
            bucket = Bucket(total, patches=rung(self._patches, needed.patches), video=True)
        else:
            bucket = Bucket(total, audio_frames=rung(self._frames, needed.audio_frames))
        outputs, index = self._run([example], bucket)
        return np.split(outputs[index], starts[1:-1])

    def __call__(self, items: Sequence[Item]) -> Iterator[Outputs]:
        for is_sound, alike in itertools.groupby(items, lambda item: isinstance(item, Clip)):
            group: list[Item] = []
            for item in alike:
                needed = measure(0, [*group, item])
                if group and (
                    needed.audio_frames > LANE_FRAMES if is_sound else needed.patches > self._patches[-1] // 2
                ):
                    yield from self._encode_group(group)
                    group = []
                group.append(item)
            yield from self._encode_group(group)


def _surviving(spans: Sequence[Span], outputs: Iterator[Outputs]) -> Iterator[Outputs]:
    """Each span's outputs after video pruning, which has to see a whole video first."""
    starts = [at for at, span in enumerate(spans) if not is_pruned(span.item)]
    for start, stop in itertools.pairwise([*starts, len(spans)]):
        tubelets = np.stack(list(itertools.islice(outputs, stop - start)))
        yield tubelets[0]
        scores = np.array([novelty(now, earlier) for earlier, now in itertools.pairwise(tubelets)])
        stays = np.zeros(scores.shape, np.bool_)
        stays.flat[np.argsort(-scores, axis=None, kind="stable")[: sum(s.tokens for s in spans[start + 1 : stop])]] = (
            True
        )
        yield from (tubelet[kept] for tubelet, kept in zip(tubelets[1:], stays, strict=True))


def _pieces(example: Example, encoder: MediaEncoder) -> Iterator[tuple[Int[np.ndarray, " tokens"], Outputs | None]]:
    """Stretches of text and of media, in turn."""
    end = 0
    encoded = encoder([span.item for span in example.spans])
    for span, outputs in zip(example.spans, _surviving(example.spans, encoded), strict=True):
        yield example.token_ids[end : span.start], None
        yield np.zeros(len(outputs), np.int32), outputs
        end = span.start + span.tokens
    yield example.token_ids[end:], None


def empty_chunk(size: int, length: int, width: int, dtype: str) -> Chunk:
    return Chunk(np.zeros(size, np.int32), np.zeros((size, width), dtype), np.zeros(size, np.bool_), np.int32(length))


def chunks(example: Example, encoder: MediaEncoder, sizes: list[int], width: int, dtype: str) -> Iterator[Chunk]:
    """Chunks of the largest of `sizes`, cut wherever they end, and a last one of the smallest that serves."""
    pieces = _pieces(example, encoder)
    token_ids, outputs = next(pieces)
    for start in range(0, len(example), sizes[-1]):
        length = min(sizes[-1], len(example) - start)
        chunk, filled = empty_chunk(rung(sizes, length), length, width, dtype), 0
        while filled < length:
            if not len(token_ids):
                token_ids, outputs = next(pieces)
            taken = min(len(token_ids), length - filled)
            here, filled = slice(filled, filled + taken), filled + taken
            chunk.token_ids[here], token_ids = token_ids[:taken], token_ids[taken:]
            if outputs is not None:
                chunk.is_media[here], chunk.media[here], outputs = True, outputs[:taken], outputs[taken:]
        yield chunk
