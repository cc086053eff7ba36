"""From prompts to their caches: long ones alone, short ones side by side to share each pass over the weights."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import jax
import numpy as np

from omni_jax.errors import UserError
from omni_jax.generate import programs
from omni_jax.generate.cache import Cache, copy_into, keep_slots
from omni_jax.generate.programs import blueprint_of, size_ladder
from omni_jax.generate.prompt import Chunk, MediaEncoder, chunks, empty_chunk
from omni_jax.inputs.example import Example
from omni_jax.model.omni import Omni
from omni_jax.model.state import Weights

# Each lane takes the next prompt as soon as its own ends, so one program serves them all.
_LANES, _LANE_CHUNK = 8, 64
_SHORT = 512  # a longer prompt makes good use of a pass by itself


class Prefiller:
    def __init__(self, model: Omni, weights: Callable[[], Weights], context: int, chunk: int) -> None:
        self._blueprint, self._weights, self._context = blueprint_of(model), weights, context
        self._width, self._dtype = model.config.language.width, model.execution.dtype
        self._encoder = MediaEncoder(model.config, lambda batch: programs.encode(self._blueprint, weights(), batch))
        self._sizes = size_ladder(min(chunk, context), half_steps=True)
        self._short = min(_SHORT, context) if chunk >= _LANES * _LANE_CHUNK else 0

    def warm_up(self, slots: int) -> Iterator[Cache]:
        """Compile all that waves of up to `slots` prompts need. Yields a cache of each kind that they give."""
        self._encoder.warm_up()
        yield self._alone(empty_chunk(size, 1, self._width, self._dtype) for size in self._sizes)
        if self._short and slots >= _LANES:
            blank = Example(0, np.zeros(1, np.int32), np.zeros(1, np.bool_))
            yield dict(self([blank] * _LANES))[0]

    def __call__(self, prompts: Sequence[Example]) -> Iterator[tuple[int, Cache]]:
        """Each prompt's place with its cache of one row, in any order."""
        for prompt in prompts:
            if len(prompt) >= self._context:
                raise UserError(
                    f"The prompt {prompt.id!r} takes {len(prompt)} tokens, which leaves none of {self._context}."
                )
        passes = {at: -(-len(prompt) // _LANE_CHUNK) for at, prompt in enumerate(prompts) if len(prompt) <= self._short}
        short = sorted(passes, key=passes.__getitem__)
        while short and passes[short[-1]] * _LANES > sum(map(passes.__getitem__, short)):
            short.pop()  # the other lanes would stand idle beside it
        for at, prompt in enumerate(prompts):
            if at not in short:
                yield at, self._alone(self._chunks(prompt, self._sizes))
        if short:
            yield from self._in_lanes([(at, passes[at], self._chunks(prompts[at], [_LANE_CHUNK])) for at in short])

    def _chunks(self, prompt: Example, sizes: list[int]) -> Iterator[Chunk]:
        try:
            yield from chunks(prompt, self._encoder, sizes, self._width, self._dtype)
        except UserError as error:
            raise UserError(f"The prompt {prompt.id!r}: {error}") from None

    def _advance(self, cache: Cache, rows: Sequence[Chunk]) -> Cache:
        stacked = map(np.stack, zip(*rows, strict=True))
        # Waiting here lets the host prepare one chunk ahead, and no more.
        return programs.prefill(self._blueprint, self._weights(), jax.block_until_ready(cache), *stacked)

    def _alone(self, chunks: Iterable[Chunk]) -> Cache:
        cache = programs.new_cache(self._blueprint, 1, self._context)
        for chunk in chunks:
            cache = self._advance(cache, [chunk])
        return cache

    def _in_lanes(self, waiting: list[tuple[int, int, Iterator[Chunk]]]) -> Iterator[tuple[int, Cache]]:
        """`waiting` has each prompt's place, its number of chunks and those chunks. It is taken from the end."""
        cache, blank = (programs.new_cache(self._blueprint, rows, self._short) for rows in (_LANES, 1))
        idle = empty_chunk(_LANE_CHUNK, 0, self._width, self._dtype)
        places, left, streams = [0] * _LANES, np.zeros(_LANES, int), [iter(list[Chunk]())] * _LANES
        while waiting or left.max() > 0:
            cache = copy_into(cache, blank, left <= 0)
            for lane in np.flatnonzero(left <= 0)[: len(waiting)]:
                places[lane], left[lane], streams[lane] = waiting.pop()
            cache = self._advance(cache, [next(stream, idle) for stream in streams])
            left -= 1
            for lane in np.flatnonzero(left == 0):
                yield places[lane], keep_slots(cache, np.array([lane], np.int32))
