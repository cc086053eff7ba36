"""One reply in the making: its next draw, its text, and when it ends."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from tokenizers.decoders import DecodeStream

from omni_jax.errors import UserError
from omni_jax.generate.sampling import NO_TOKEN, Sampling
from omni_jax.inputs.example import Example
from omni_jax.inputs.tokenizer import Tokenizer


@dataclass(frozen=True)
class Request:
    prompt: Example
    sampling: Sampling
    samples: int = 1  # they share one prefill

    def __post_init__(self) -> None:
        if self.samples < 1:
            raise UserError(f"A request has samples={self.samples}; it must ask for at least 1.")


class Completion:
    """`token_ids` are all that were sampled. `text` leaves out a stop token, or a stop string and what follows it."""

    def __init__(self, request: Request, number: int, sample: int, tokenizer: Tokenizer, context: int) -> None:
        self.request, self.number, self.sample = request, number, sample
        self.token_ids: list[int] = []
        self.logprobs: list[float] = []
        self.forced: list[int] = []  # places in `token_ids` that the reasoning budget filled
        self.text = ""
        self.finish_reason: Literal["stop", "length"] | None = None
        self._sampling, self._tokenizer = request.sampling, tokenizer
        self._most = min(request.sampling.max_new_tokens, context - len(request.prompt))
        self._random = np.random.default_rng([request.sampling.seed, sample])
        self._decoder = DecodeStream(skip_special_tokens=False)
        self._end_of_thought = tokenizer.encode("</think>")
        self.opens_in_thought = tokenizer.decode(request.prompt.token_ids[-8:]).rstrip().endswith("<think>")
        self._is_thinking = self.opens_in_thought
        self._to_force: list[int] = []

    @property
    def tokens_left(self) -> int:
        """At most."""
        return self._most - len(self.token_ids)

    @property
    def settled_text(self) -> str:
        """The part of `text` that no stop string can still take back."""
        held = 0 if self.finish_reason else max(map(len, self._sampling.stop), default=1) - 1
        return self.text[: max(0, len(self.text) - held)]

    def next_draw(self) -> tuple[bool, float, int, float, float, int, float]:
        """This slot's entries of a Draw."""
        sampling = self._sampling
        if self._is_thinking and len(self.token_ids) == sampling.reasoning_budget:
            self._to_force = list(self._end_of_thought)
        forced = NO_TOKEN
        if self._to_force:
            forced = self._to_force.pop(0)
            self.forced.append(len(self.token_ids))
        top_k = min(sampling.top_k, np.iinfo(np.int32).max)
        return (
            True,
            sampling.temperature,
            top_k,
            sampling.top_p,
            self._random.random(),
            forced,
            sampling.logprob_temperature,
        )

    def append(self, token: int, logprob: float) -> None:
        self.token_ids.append(token)
        self.logprobs.append(logprob)
        if token in self._sampling.stop_token_ids:
            self._finish("stop", self._tokenizer.decode(self.token_ids[:-1]))
            return
        searched = len(self.text)
        self.text += self._decoder.step(self._tokenizer.whole, token) or ""
        self._is_thinking &= "</think>" not in self.text[max(0, searched - len("</think>")) :]
        found = [self.text.find(stop, max(0, searched - len(stop))) for stop in self._sampling.stop]
        if places := [place for place in found if place >= 0]:
            self._finish("stop", self.text[: min(places)])
        elif not self.tokens_left:
            self._finish("length", self._tokenizer.decode(self.token_ids))

    def _finish(self, reason: Literal["stop", "length"], text: str) -> None:
        self.finish_reason, self.text = reason, text
