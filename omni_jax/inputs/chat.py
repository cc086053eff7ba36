"""A validated conversation, with its media sources set apart from its messages."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from omni_jax.config import Json
from omni_jax.errors import UserError
from omni_jax.inputs.source import Source

IMAGE, VIDEO, AUDIO = MEDIA_KINDS = ("image", "video", "audio")
ROLES = ("system", "user", "assistant", "tool")
_MEDIA_COLUMNS = ("image", "images", "video", "videos", "audio", "audios", "sound")


@dataclass(frozen=True)
class Media:
    kind: str
    source: Source


@dataclass(frozen=True)
class Chat:
    id: str | int
    messages: tuple[Json, ...]  # content is a string, or typed parts in a user turn with media
    media: tuple[Media, ...] = ()  # in the order of their parts
    tools: tuple[Json, ...] = ()
    chat_template_kwargs: Json = field(default_factory=dict)
    seed: int | None = None  # for sampling its reply
    row: Json = field(default_factory=dict, repr=False, compare=False)  # as it was read, for reward functions

    @classmethod
    def from_json(cls, row: Any, base_folder: Path, default_id: str | int = 0) -> Self:
        """Read a row of `messages`. Relative media paths start at `base_folder`."""
        _expect(row, dict, "the row")
        if not row.get("messages"):
            raise UserError("the row has no `messages`")
        for column in _MEDIA_COLUMNS:
            if row.get(column):
                raise UserError(f"the row has media in `{column}`; give them as typed parts of a user message")
        messages, media = [], []
        for number, raw in enumerate(_expect(row["messages"], list, "`messages`"), 1):
            try:
                message, attached = _read_message(_expect(raw, dict, "it"), base_folder)
            except UserError as error:
                raise UserError(f"message {number}: {error}") from None
            messages.append(message)
            media += attached
        tools = _expect(row.get("tools") or [], list, "`tools`")
        return cls(
            id=default_id if row.get("id") is None else row["id"],
            messages=tuple(messages),
            media=tuple(media),
            tools=tuple(_expect(tool, dict, "a tool") for tool in tools),
            chat_template_kwargs=_expect(row.get("chat_template_kwargs") or {}, dict, "`chat_template_kwargs`"),
            seed=seed % 2**64 if isinstance(seed := row.get("seed"), int) else None,
            row=row,
        )


def _expect[T](value: Any, kind: type[T], what: str) -> T:
    if not isinstance(value, kind):
        names: dict[type, str] = {dict: "an object", list: "a list", str: "a string"}
        raise UserError(f"{what} must be {names[kind]}, not {value!r:.60}")
    return value


def _read_message(raw: Json, base_folder: Path) -> tuple[Json, list[Media]]:
    message = {key: value for key, value in raw.items() if value is not None}
    role = message["role"] = _expect(raw.get("role"), str, "`role`").lower()
    if role not in ROLES:
        raise UserError(f"the role {role!r} is not one of {', '.join(ROLES)}")
    if "reasoning_content" in message:
        _expect(message["reasoning_content"], str, "`reasoning_content`")
    if "tool_calls" in message:
        message["tool_calls"] = [_read_tool_call(call) for call in _expect(raw["tool_calls"], list, "`tool_calls`")]
    if "content" not in message and not (message.get("tool_calls") or message.get("reasoning_content")):
        raise UserError("it has no `content`")

    content = message.get("content", "")
    listed = [content] if isinstance(content, str) else _expect(content, list, "`content` that is not a string")
    parts = [_read_part(part, base_folder) for part in listed]
    media = [part for part in parts if isinstance(part, Media)]
    if not media:
        # The released template prints a list as its Python repr in all but user turns.
        message["content"] = "".join(part for part in parts if isinstance(part, str))
    elif role == "user":
        message["content"] = [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": part.kind} for part in parts
        ]
    else:
        raise UserError(f"only user messages may hold media, and this {role} message does")
    return message, media


def _read_part(part: Any, base_folder: Path) -> str | Media:
    if isinstance(part, str):
        return part
    kind = _expect(part, dict, "a part").get("type")
    if kind == "text":
        return _expect(part.get("text"), str, "a part's `text`")
    if kind not in MEDIA_KINDS:
        raise UserError(f"the part type {kind!r} is not one of text, {', '.join(MEDIA_KINDS)}")
    source = part.get(kind)
    if isinstance(source, bytes):
        return Media(kind, source)
    if not isinstance(source, str | Path) or any(mark in str(source) for mark in ("://", "\0")):
        raise UserError(f"a part's `{kind}` must be the path of a local file, not {source!r:.60}")
    return Media(kind, base_folder / source)


def _read_tool_call(call: Any) -> Json:
    function = _expect(_expect(call, dict, "a tool call").get("function") or call, dict, "a tool call's `function`")
    _expect(function.get("name"), str, "a tool call's `name`")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):  # OpenAI's spelling; templates iterate over an object
        try:
            arguments = json.loads(arguments)
        except ValueError as error:
            raise UserError(f"a tool call's `arguments` are not JSON: {error}") from None
    function = function | {"arguments": _expect(arguments, dict, "a tool call's `arguments`")}
    return call | {"function": function} if call.get("function") else function
