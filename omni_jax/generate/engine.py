"""Continuous batching: a slot takes the next prompt as soon as its reply ends."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import jax
import numpy as np
from jaxtyping import Bool

from omni_jax.errors import UserError
from omni_jax.generate import programs
from omni_jax.generate.cache import Cache, copy_into, keep_slots
from omni_jax.generate.completion import Completion, Request
from omni_jax.generate.prefill import Prefiller
from omni_jax.generate.programs import blueprint_of
from omni_jax.generate.sampling import NO_TOKEN, Draw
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
        if min(slots, prefill_chunk) < 1:
            raise UserError(
                f"An engine needs at least one slot and one token a chunk, not {slots} and {prefill_chunk}."
            )
        self.weights: Weights = weights_of(model)  # a trainer may put its live arrays here
        self.slots, self.context = slots, context
        self._tokenizer, self._mesh, self._execution = tokenizer, jax.sharding.get_mesh(), model.execution
        self._blueprint = blueprint_of(model)
        self._prefiller = Prefiller(model, lambda: self.weights, context, prefill_chunk)

    @contextmanager
    def _active(self) -> Iterator[None]:
        with jax.set_mesh(self._mesh), self._execution.precision():
            yield

    def warm_up(self) -> None:
        """Compile every program now. Otherwise each compiles when it is first needed."""
        with self._active():
            cache = programs.new_cache(self._blueprint, self.slots, self.context)
            for prompt in self._prefiller.warm_up(self.slots):
                cache = copy_into(cache, prompt, np.ones(self.slots, np.bool_))
            idle: list[Completion | None] = [None] * self.slots
            cache, _ = self._decode(cache, idle)
            while on_cpu() and len(idle) >= _SHRINKING:
                cache, idle = _shrunk(cache, idle)
                cache, _ = self._decode(cache, idle)

    def _admit(
        self, cache: Cache, seated: list[tuple[int, Completion]], latest: Cache | None
    ) -> tuple[Cache, Cache | None]:
        """Put each slot's prompt in `cache`. `latest` is the last request's, for any samples that it has left."""
        slots_of: dict[int, Bool[np.ndarray, " slots"]] = defaultdict(lambda: np.zeros(len(cache.logits), np.bool_))
        for slot, completion in seated:
            slots_of[completion.number][slot] = True
        if seated and seated[0][1].sample:
            cache = copy_into(cache, latest, slots_of[seated[0][1].number])
        firsts = [completion for _, completion in seated if completion.sample == 0]
        for at, prompt in self._prefiller([first.request.prompt for first in firsts]):
            cache = copy_into(cache, prompt, slots_of[firsts[at].number])
            if at == len(firsts) - 1:
                latest = prompt
        return cache, latest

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
            cache, latest = programs.new_cache(self._blueprint, self.slots, self.context), None
        while True:
            with self._active():
                free = [slot for slot, completion in enumerate(running) if completion is None]
                seated = list(zip(free, waiting, strict=False))
                cache, latest = self._admit(cache, seated, latest)
                for slot, completion in seated:
                    running[slot] = completion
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
