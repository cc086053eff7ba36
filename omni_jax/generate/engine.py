"""Continuous batching: a slot takes the next prompt as soon as its reply ends."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import jax
import numpy as np

from omni_jax.errors import UserError
from omni_jax.generate import programs
from omni_jax.generate.cache import Cache, copy_into, keep_slots
from omni_jax.generate.completion import Completion, Request
from omni_jax.generate.programs import blueprint_of, size_ladder
from omni_jax.generate.prompt import Chunk, MediaEncoder, chunks, empty_chunk
from omni_jax.generate.sampling import NO_TOKEN, Draw
from omni_jax.inputs.example import Example
from omni_jax.inputs.tokenizer import Tokenizer
from omni_jax.model.omni import Omni
from omni_jax.model.state import Weights, weights_of
from omni_jax.sharding import on_cpu

PREFILL_CHUNK = 4096
# On a CPU an idle slot costs nearly as much as a busy one, so a draining batch shrinks: by this factor, as each size is
# a compile, and only if some reply may go on for this many tokens. An accelerator's time goes into reading weights.
_SHRINKING, _WORTH_SHRINKING = 4, 16
_IDLE = (False, 0.0, 0, 1.0, 0.0, NO_TOKEN, 1.0)
_DRAW_DTYPES = (np.bool_, np.float32, np.int32, np.float32, np.float32, np.int32, np.float32)


def _is_draining(running: list[Completion | None]) -> bool:
    left = [reply.tokens_left for reply in running if reply]
    return on_cpu() and len(left) <= len(running) // _SHRINKING and max(left) >= _WORTH_SHRINKING


def _shrunk(cache: Cache, running: list[Completion | None]) -> tuple[Cache, list[Completion | None]]:
    kept = sorted(range(len(running)), key=lambda slot: running[slot] is None)[: len(running) // _SHRINKING]
    return keep_slots(cache, np.array(kept, np.int32)), [running[slot] for slot in kept]


class Engine:
    """Generates on the mesh that is current when it is made. `context` bounds a prompt and its reply together."""

    def __init__(
        self, model: Omni, tokenizer: Tokenizer, *, slots: int, context: int, prefill_chunk: int = PREFILL_CHUNK
    ) -> None:
        self.weights: Weights = weights_of(model)  # a trainer may put its live arrays here
        self.slots, self.context = slots, context
        self._tokenizer, self._mesh, self._execution = tokenizer, jax.sharding.get_mesh(), model.execution
        self._blueprint, self._width = blueprint_of(model), model.config.language.width
        self._encoder = MediaEncoder(model.config, lambda batch: programs.encode(self._blueprint, self.weights, batch))
        self._chunk_sizes = size_ladder(min(prefill_chunk, context), half_steps=True)

    @contextmanager
    def _active(self) -> Iterator[None]:
        with jax.set_mesh(self._mesh), self._execution.precision():
            yield

    def warm_up(self) -> None:
        """Compile every program now. Otherwise each compiles when it is first needed."""
        with self._active():
            self._encoder.warm_up()
            prompt = self._prefill(
                empty_chunk(size, 1, self._width, self._execution.dtype) for size in self._chunk_sizes
            )
            cache = copy_into(
                programs.new_cache(self._blueprint, self.slots, self.context), prompt, np.ones(self.slots, np.bool_)
            )
            idle: list[Completion | None] = [None] * self.slots
            cache, _ = self._decode(cache, idle)
            while on_cpu() and len(idle) >= _SHRINKING:
                cache, idle = _shrunk(cache, idle)
                cache, _ = self._decode(cache, idle)

    def _prefill(self, chunks: Iterable[Chunk]) -> Cache:
        cache = programs.new_cache(self._blueprint, 1, self.context)
        for chunk in chunks:
            # Waiting here lets the host prepare one chunk ahead, and no more.
            cache = programs.prefill(self._blueprint, self.weights, jax.block_until_ready(cache), *chunk)
        return cache

    def _read(self, prompt: Example) -> Cache:
        if len(prompt) >= self.context:
            raise UserError(
                f"The prompt {prompt.id!r} takes {len(prompt)} tokens, which leaves none of {self.context}."
            )
        try:
            return self._prefill(chunks(prompt, self._encoder, self._chunk_sizes, self._width, self._execution.dtype))
        except UserError as error:
            raise UserError(f"The prompt {prompt.id!r}: {error}") from None

    def _decode(self, cache: Cache, running: list[Completion | None]) -> tuple[Cache, list[tuple[int, float]]]:
        columns = zip(*(completion.next_draw() if completion else _IDLE for completion in running), strict=True)
        draw = Draw._make(map(np.array, columns, _DRAW_DTYPES))
        cache, (tokens, logprobs) = programs.decode(self._blueprint, self.weights, cache, draw)
        return cache, list(zip(tokens.tolist(), logprobs.tolist(), strict=True))

    def stream(self, requests: Iterable[Request]) -> Iterator[Completion]:
        """Yields a completion each time that it gains a token. Requests are read only as slots come free."""
        waiting = (
            Completion(request, number, sample, self._tokenizer, self.context)
            for number, request in enumerate(requests)
            for sample in range(request.samples)
        )
        running: list[Completion | None] = [None] * self.slots
        with self._active():
            cache = programs.new_cache(self._blueprint, self.slots, self.context)
        while True:
            with self._active():
                free = [slot for slot, completion in enumerate(running) if completion is None]
                for _, group in itertools.groupby(zip(free, waiting, strict=False), lambda pair: pair[1].number):
                    taken = np.zeros(len(running), np.bool_)
                    for slot, completion in group:
                        running[slot], taken[slot] = completion, True
                        if completion.sample == 0:
                            prompt = self._read(completion.request.prompt)
                    cache = copy_into(cache, prompt, taken)
                if not any(running):
                    return
                while _is_draining(running):  # a slot is free here only if no request is left
                    cache, running = _shrunk(cache, running)
                cache, drawn = self._decode(cache, running)
            for slot, reply in enumerate(running):
                if reply:
                    reply.append(*drawn[slot])
                    running[slot] = None if reply.finish_reason else reply
                    yield reply

    def complete(self, requests: Iterable[Request]) -> Iterator[Completion]:
        """Finished completions, in the order of the requests and their samples."""
        finished, following = {}, (0, 0)
        for completion in self.stream(requests):
            if completion.finish_reason:
                finished[completion.number, completion.sample] = completion
            while following in finished:
                yield (done := finished.pop(following))
                following = (
                    (done.number, done.sample + 1) if done.sample + 1 < done.request.samples else (done.number + 1, 0)
                )
