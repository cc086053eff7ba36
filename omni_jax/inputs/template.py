"""The checkpoint's chat template: a chat's text, and which of its tokens the model itself would generate."""

import functools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from jaxtyping import Bool
from transformers.utils.chat_template_utils import render_jinja_template

from omni_jax.config import Json, read_json
from omni_jax.errors import UserError
from omni_jax.inputs.chat import Chat
from omni_jax.inputs.drops import NAME, REASONING, Drops, require_texts
from omni_jax.inputs.fields import LEAVE_OUT
from omni_jax.inputs.options import THINKING_OPTIONS
from omni_jax.inputs.reasoning import END_THINK, THINK, split_reasoning
from omni_jax.inputs.source import MEDIA_TAGS
from omni_jax.inputs.tokenizer import Tokenizer, live_pattern

TEMPLATE_FILE = "chat_template.jinja"
_ASSISTANT_TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
MAX_CHARACTERS = 2**23  # 32 for each token of the released context. Tokenising takes about 60 bytes for each.
_KEEP_REASONING = {"truncate_history_thinking": False}


def stored_template(folder: Path) -> str | None:
    """A model's own, from its file or from tokenizer_config.json."""
    if (file := folder / TEMPLATE_FILE).exists():
        return read_template(file)
    settings = read_json(file) if (file := folder / "tokenizer_config.json").exists() else {}
    return text if isinstance(text := settings.get("chat_template"), str) else None


def read_template(file: Path) -> str:
    try:
        return file.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"The chat template {file} is not UTF-8 text.") from None


class ChatTemplate:
    def __init__(self, folder: Path, tokenizer: Tokenizer, text: str | None = None) -> None:
        """`text` takes the place of the folder's own template."""
        settings = read_json(file) if (file := folder / "tokenizer_config.json").exists() else {}
        if not (text := text or stored_template(folder)):
            raise UserError(f"{folder} has no chat template. Give --chat_template a file, or a model that has one.")
        self.text = text
        self.named_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token")
        }
        self._tokenizer = tokenizer
        self._drops = Drops(self._apply)
        self._learn_turn_markers(folder)

    def _learn_turn_markers(self, folder: Path) -> None:
        """Ask the template how a reply opens and ends. It has no markers of its own for that."""
        question, answer = {"role": "user", "content": "\N{COMET}"}, {"role": "assistant", "content": "\N{SNOWMAN}"}
        control = live_pattern(self._tokenizer.controls)
        prompts = []
        for thinking in (True, False):
            bare, prompted = (self._apply([question], add, {"enable_thinking": thinking}) for add in (False, True))
            # Nemotron-H's templates open a reply after every question, asked or not.
            unasked = control.split(prompted.partition(question["content"])[2], maxsplit=1)[1:]
            prompts.append(prompted.removeprefix(bare) or "".join(unasked))
        self._prompts = [self._tokenizer.encode(prompt) for prompt in prompts]
        # Trailing white space could merge with the reply's first token.
        self._header = self._tokenizer.encode(prompts[0].partition("<think>")[0].rstrip())
        controls = set(self._tokenizer.controls.values())
        at_end, before_next = (
            self._apply([question, answer, *more], False, {}).partition(answer["content"])[2]
            for more in ([], [question])
        )
        end = control.search(at_end) or control.search(before_next)
        if not (end and self._header and self._header[0] in controls):
            raise UserError(f"The chat template in {folder} does not open and end a reply with control tokens.")
        self.end_of_turn = self._tokenizer.controls[end[0]]
        # There a reply ends only where the next turn opens. Left open, the last would never teach the model to stop.
        self._missing_end = end.string[: end.end()].removeprefix(at_end) if not control.search(at_end) else ""

    def _apply(self, messages: Sequence[Json], generation_prompt: bool, variables: Json) -> str:
        try:
            (text,), _ = render_jinja_template(
                [list(messages)],
                chat_template=self.text,
                add_generation_prompt=generation_prompt,
                **(self.named_tokens | variables),
            )
        except Exception as error:  # a template is a program, and can fail in any way on an odd row
            raise UserError(f"the chat template failed: {error}") from None
        return text

    @functools.cached_property
    def _names(self) -> set[str]:
        """Those in its code, as opposed to the words that it prints."""
        return {value for _, kind, value in jinja2.Environment().lex(self.text) if kind == "name"}

    @functools.cached_property
    def _takes_parts(self) -> bool:
        """A template for text alone prints a list of parts as its Python repr, or fails on it."""
        question = {"role": "user", "content": [{"type": "text", "text": "\N{COMET}"}]}
        try:
            text = self._apply([question], False, {})
        except UserError:
            return False
        return "\N{COMET}" in text and "'\N{COMET}'" not in text and '"\N{COMET}"' not in text

    @functools.cached_property
    def _adds_think_tags(self) -> bool:
        """Whether it writes its own even before a reply that starts with them."""
        messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": f"{THINK}b{END_THINK}c"}]
        return self._apply(messages, False, {}).rpartition(f"{THINK}b")[0].rstrip().endswith(END_THINK)

    def fitted(self, chat: Chat, generation_prompt: bool) -> Chat:
        """The chat as this template can render it whole. One that would lose anything raises UserError.

        Templates drop earlier reasoning. A prompt goes without, as it is served. To learn a reply, its reasoning is
        kept if the template can do that; otherwise the reply becomes context.
        """
        for name in chat.chat_template_kwargs:
            # A template that cannot think has nothing to switch.
            if name not in THINKING_OPTIONS and name not in self._names:
                raise UserError(f"the chat template does not read `{name!s:.60}` of `chat_template_kwargs`")
        if self._adds_think_tags and any(THINK in message["content"] for message in chat.messages):
            chat = replace(chat, messages=tuple(map(_with_reasoning_apart, chat.messages)))
        drops = self._drops.of(chat.messages, bool(chat.tools), chat.chat_template_kwargs, generation_prompt)
        if not generation_prompt and (drops or any(map(_quotes_think_tags, chat.messages[:-1]))):
            chat = replace(chat, chat_template_kwargs=_KEEP_REASONING | chat.chat_template_kwargs)
            drops = self._drops.of(chat.messages, bool(chat.tools), chat.chat_template_kwargs, generation_prompt)
        for drop in drops:
            if drop.place is None or drop.what != REASONING or drop.place == len(chat.messages) - 1:
                raise UserError(f"{drop}; {LEAVE_OUT} as messages.name" if drop.what == NAME else str(drop))
        places = {drop.place for drop in drops if drop.place is not None}
        return replace(chat, context=chat.context | places) if places else chat

    def render(self, chat: Chat, generation_prompt: bool) -> str:
        """The chat's text, with one live tag for each media item and with users' control strings escaped."""
        variables = self._escape(chat.chat_template_kwargs | ({"tools": chat.tools} if chat.tools else {}))
        messages = [self._escape_message(message) for message in chat.messages]
        text = self._apply(messages, generation_prompt, variables)
        _require_short(text)
        require_texts(messages, text)
        return text + self._missing_end if chat.messages[-1]["role"] == "assistant" and not generation_prompt else text

    def _escape_message(self, message: Json) -> Json:
        content, kept = message["content"], list(_ASSISTANT_TAGS) if message["role"] == "assistant" else []
        if isinstance(content, list):
            text = "".join(part.get("text", "") for part in content)
            for kind, tag in MEDIA_TAGS.items():
                if items := sum(part["type"] == kind for part in content):
                    kept.append(tag)
                    if text.count(tag) not in (0, items):
                        raise UserError(f"a message has {text.count(tag)} {tag} tags for {items} {kind} parts")
        escaped = {
            key: self._escape(value, kept if key in ("content", "reasoning_content") else ())
            for key, value in message.items()
        }
        if isinstance(content, list) and not (message["role"] == "user" and self._takes_parts):
            escaped["content"] = _as_text(escaped["content"], media_first=message["role"] == "user")
        return escaped

    def _escape(self, value: Any, keep: Collection[str] = ()) -> Any:
        if isinstance(value, str):
            _require_short(value)
            return self._tokenizer.escape(value, keep)
        if isinstance(value, dict):
            return {self._escape(key): self._escape(entry, keep) for key, entry in value.items()}
        if isinstance(value, list | tuple):
            return [self._escape(entry, keep) for entry in value]
        return value

    def loss_mask(self, ids: list[int], chat: Chat) -> Bool[np.ndarray, " time"]:
        """Each reply that is learned, from after what a generation prompt supplies through its end-of-turn token."""
        replies = list(self._replies(ids))
        if chat.context:
            places = [place for place, message in enumerate(chat.messages) if message["role"] == "assistant"]
            if len(places) != len(replies):
                raise UserError(
                    f"the chat template wrote {len(replies)} replies for {len(places)}, so none can be context"
                )
            replies = [reply for place, reply in zip(places, replies, strict=True) if place not in chat.context]
        mask = np.zeros(len(ids), np.bool_)
        for reply in replies:
            mask[reply] = True
        return mask

    def _replies(self, ids: list[int]) -> Iterator[slice]:
        """Found in the finished text, because a template may rewrite earlier turns as later ones are added.

        Only the template can have written their headers.
        """
        at = _find(ids, self._header[0], 0)
        while at is not None:
            if ids[at : at + len(self._header)] == self._header:
                start = at + max(_shared_length(prompt, ids[at : at + len(prompt)]) for prompt in self._prompts)
                if (end := _find(ids, self.end_of_turn, start)) is not None:  # a closing generation prompt has none
                    yield slice(start, end + 1)
            at = _find(ids, self._header[0], at + 1)


def _find(ids: list[int], token: int, start: int) -> int | None:
    try:
        return ids.index(token, start)
    except ValueError:
        return None


def _require_short(text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise UserError(f"its text has {len(text):,} characters or more, and the limit is {MAX_CHARACTERS:,}")


def _quotes_think_tags(message: Json) -> bool:
    """A template would take the words around them for reasoning, and drop those."""
    content = message["content"]
    return message["role"] == "assistant" and "think>" in content and "think>" in split_reasoning(content)[1]


def _with_reasoning_apart(message: Json) -> Json:
    if message["role"] != "assistant":
        return message
    reasoning, answer = split_reasoning(message["content"])
    return message | {"content": answer} | ({"reasoning_content": reasoning} if reasoning else {})


def _as_text(parts: Sequence[Json], *, media_first: bool) -> str:
    """Each media part becomes its tag and a line break, unless the text has its tag already."""
    text = "".join(part.get("text", "") for part in parts)
    live = set(live_pattern(MEDIA_TAGS.values()).findall(text))
    tags = {kind: "" if tag in live else f"{tag}\n" for kind, tag in MEDIA_TAGS.items()}
    ordered = sorted(parts, key=lambda part: part["type"] == "text") if media_first else parts
    return "".join(part["text"] if part["type"] == "text" else tags[part["type"]] for part in ordered)


def _shared_length(first: list[int], second: list[int]) -> int:
    return next((at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(second))
