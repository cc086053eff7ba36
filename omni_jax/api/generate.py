"""Generation: a file of prompts, or one prompt as a stream."""

import dataclasses
import itertools
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from omni_jax.api.datasets import InputSettings, read_dataset
from omni_jax.api.results import RowJob, RowResult, skip_or_refuse, write_lines, write_rows
from omni_jax.api.session import ModelSettings, Session, SourceSettings, open_session, start_jax
from omni_jax.config import Json, read_json
from omni_jax.data.dataset import Dataset
from omni_jax.data.survey import decodable
from omni_jax.errors import UserError, require_positive
from omni_jax.generate.completion import Completion, Request
from omni_jax.generate.engine import PREFILL_CHUNK, Engine
from omni_jax.generate.programs import rung, size_ladder
from omni_jax.generate.sampling import Sampling
from omni_jax.inputs.chat import Chat
from omni_jax.inputs.example import Example
from omni_jax.inputs.source import MEDIA_KINDS
from omni_jax.model.omni import Omni
from omni_jax.ops.workload import Workload
from omni_jax.weights.conventions import Conventions
from omni_jax.weights.source import Source


@dataclass(frozen=True, kw_only=True)
class SamplingSettings(SourceSettings):
    max_new_tokens: int | None = None
    """This and the next four default to the checkpoint's generation_config.json."""
    temperature: float | None = None
    """0 is greedy."""
    top_k: int | None = None
    top_p: float | None = None
    reasoning_budget: int | None = None
    """After this many tokens of thought, </think> is forced."""
    stop: tuple[str, ...] = ()
    """Strings that end a reply."""
    stop_token_ids: tuple[int, ...] = ()
    """Tokens that end a reply, besides the checkpoint's own."""
    thinking: bool | None = None
    """Whether the model reasons before it answers. By default as it was trained here, or else as the chat template
    decides. A row's own chat_template_kwargs come first."""
    prefill_chunk: int = PREFILL_CHUNK
    """The most prompt tokens in one pass. Memory follows this, not the prompt."""

    def conventions(self, kept: Conventions) -> Conventions:
        thinking = kept.thinking if self.thinking is None else self.thinking
        return dataclasses.replace(super().conventions(kept), thinking=thinking)

    def sampling(self, session: Session, seed: int) -> Sampling:
        require_positive(self, "prefill_chunk")
        file = session.source.folder / "generation_config.json"
        stored = read_json(file) if file.exists() else {}
        if not stored.get("do_sample"):
            stored["temperature"] = 0.0
        names = ("max_new_tokens", "temperature", "top_k", "top_p", "reasoning_budget")
        values = {name: stored.get(name) if getattr(self, name) is None else getattr(self, name) for name in names}
        ends = stored.get("eos_token_id") or []
        ends = (*(ends if isinstance(ends, list) else [ends]), session.processor.template.end_of_turn)
        given = {name: value for name, value in values.items() if value is not None}
        return Sampling(**given, stop_token_ids=(*ends, *self.stop_token_ids), stop=self.stop, seed=seed)

    def engine(self, session: Session, model: Omni, *, slots: int, longest_prompt: int) -> Engine:
        """With a cache no longer than needed, rounded up so that other runs can reuse the compiled programs."""
        most = session.config.language.max_positions
        needed = min(most, longest_prompt + self.sampling(session, 0).max_new_tokens)
        context = rung(size_ladder(most, half_steps=True), needed)
        with session.active():
            return Engine(
                model, session.processor.tokenizer, slots=slots, context=context, prefill_chunk=self.prefill_chunk
            )


@dataclass(frozen=True, kw_only=True)
class GenerateSettings(SamplingSettings, InputSettings, ModelSettings):
    output: str | None = None
    """A JSONL file. By default standard output."""
    prompt: str = ""
    """One prompt instead of --data. Without --output its reply is streamed."""
    system: str = ""
    image: tuple[str, ...] = ()
    """Files for --prompt."""
    video: tuple[str, ...] = ()
    audio: tuple[str, ...] = ()
    samples: int = 1
    """Replies to each prompt."""
    seed: int = 0
    """Combined with each row's id. A row's own "seed" comes first."""
    batch_size: int = 32
    """The most replies in progress at once."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "samples", "batch_size", "prefill_chunk")
        if self.data and (self.prompt or self.system or self.image or self.video or self.audio):
            raise UserError("Give either --data, or --prompt with its --system and media.")

    def workload(self, source: Source) -> Workload:
        slots = 1 if self.prompt and self.samples == 1 else self.batch_size
        return Workload(adapter_rank=source.lora.rank, slots=slots, prefill_chunk=self.prefill_chunk)

    def chat(self) -> Chat:
        if not (self.prompt or self.image or self.video or self.audio):
            raise UserError("--prompt or --data is required.")
        media = [{"type": kind, kind: Path(file).expanduser()} for kind in MEDIA_KINDS for file in getattr(self, kind)]
        system = [{"role": "system", "content": self.system}] if self.system else []
        return Chat.from_json({"messages": [*system, {"role": "user", "content": [*media, self.prompt]}]}, Path.cwd())


class Generator:
    """A loaded model that answers chats. Keep one, to load and compile once."""

    def __init__(self, settings: GenerateSettings) -> None:
        self.settings = settings
        with open_session(settings, for_prompts=True) as self.session:
            self.sampling = settings.sampling(self.session, settings.seed)
        self._engine: Engine | None = None
        self._model: Omni | None = None

    def prepare(self, chat: Chat) -> Example:
        limits = self.settings.limits(self.session.config, for_prompts=True)
        return self.session.processor.prepare(chat.as_prompt(), limits, generation_prompt=True)

    def engine(self, slots: int, longest_prompt: int) -> Engine:
        """The last one, if it is large enough."""
        if self._model is None:
            with self.session.active():
                self._model = self.session.source.load(self.session.execution)
        slots = min(slots, self.settings.batch_size)
        fresh = self.settings.engine(self.session, self._model, slots=slots, longest_prompt=longest_prompt)
        if self._engine is None or self._engine.slots < fresh.slots or self._engine.context < fresh.context:
            self._engine = fresh
        return self._engine

    def request(self, prompt: Example, seed: int | None = None) -> Request:
        if seed is None:
            seed = self.sampling.seed << 32 | zlib.crc32(str(prompt.id).encode())
        return Request(prompt, dataclasses.replace(self.sampling, seed=seed), self.settings.samples)

    def complete(self, chats: Iterable[Chat]) -> Iterator[Json]:
        requests = [self.request(self.prepare(chat), chat.seed) for chat in chats]
        longest = max((len(request.prompt) for request in requests), default=0)
        return map(as_json, self.engine(len(requests) * self.settings.samples or 1, longest).complete(requests))

    def stream(self, chat: Chat) -> Iterator[str]:
        """One reply, in pieces as it is sampled."""
        request, shown = dataclasses.replace(self.request(self.prepare(chat), chat.seed), samples=1), 0
        for completion in self.engine(1, len(request.prompt)).stream([request]):
            if piece := completion.settled_text[shown:]:
                shown += len(piece)
                yield piece


def as_json(completion: Completion) -> Json:
    return {
        "id": completion.request.prompt.id,
        **({"sample": completion.sample} if completion.request.samples > 1 else {}),
        "text": completion.text,
        "token_ids": completion.token_ids,
        "logprobs": completion.logprobs,
        "prompt_length": len(completion.request.prompt),
        "finish_reason": completion.finish_reason,
    }


def _job(settings: GenerateSettings) -> RowJob:
    generator = Generator(settings)
    dataset = read_dataset(settings, generator.session.processor, need_targets=False, generation_prompt=True)

    def results(done: Collection[int]) -> Iterator[RowResult]:
        engine = generator.engine(len(dataset) * settings.samples, int(dataset.footprints[:, 0].max()))
        asked: list[int] = []  # the row of each request
        skipped: list[RowResult] = []

        def requests() -> Iterator[Request]:
            for index in itertools.filterfalse(done.__contains__, range(len(dataset))):
                # A prompt that fails in the engine would end the replies beside it, so its media are tried first.
                if settings.skip_bad_rows and (problem := _decoding_problem(dataset, index)):
                    skip_or_refuse(settings, problem)
                    skipped.append((index, []))
                else:
                    asked.append(index)
                    yield generator.request(dataset[index], dataset.chat(index).seed)

        finished = defaultdict[int, list[Completion]](list)
        for completion in engine.stream(requests()):
            while skipped:
                yield skipped.pop()
            if completion.finish_reason:
                finished[completion.number].append(completion)
                if len(finished[completion.number]) == settings.samples:
                    samples = sorted(finished.pop(completion.number), key=lambda reply: reply.sample)
                    yield asked[completion.number], [as_json(reply) for reply in samples]
        yield from skipped

    return RowJob(generator.session, dataset, results, {"the sampling": dataclasses.asdict(generator.sampling)})


def _decoding_problem(dataset: Dataset, index: int) -> str | None:
    problems: list[str] = []
    if dataset.footprints[index, 1:3].any():
        list(decodable(dataset, [index], problems))
    return next(iter(problems), None)


def generate_replies(settings: GenerateSettings) -> Iterator[Json]:
    """Reply to every prompt, in input order: id, text, token_ids, logprobs, prompt_length and finish_reason."""
    if settings.data:
        return _job(settings).in_order()
    chat = settings.chat()
    return Generator(settings).complete([chat])


def write_replies(settings: GenerateSettings) -> None:
    """To `settings.output`. The same call again goes on from the rows that an interrupted one finished."""
    if settings.data:
        write_rows(settings, settings.output, lambda: _job(settings))
    else:
        start_jax(settings)
        write_lines(settings, settings.output, lambda: generate_replies(settings))
