"""One message, in any of its spellings, as the chat template takes it."""

import json
from typing import Any, NamedTuple

from omni_jax.config import Json
from omni_jax.errors import UserError
from omni_jax.inputs.fields import expect, expect_nested, first_of, without_nulls
from omni_jax.inputs.finder import MediaFinder
from omni_jax.inputs.source import MEDIA_KINDS, Media

ROLES = ("system", "user", "assistant", "tool")
_OTHER_ROLE_NAMES = {
    "developer": "system",
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "function": "tool",
    "observation": "tool",
}
_LEARNING_SWITCHES = ("weight", "train", "training", "loss")  # OpenAI's, Axolotl's two and ms-swift's
_TEXT_TYPES = ("text", "input_text", "output_text")
_MEDIA_TYPES = {name: kind for kind in MEDIA_KINDS for name in (kind, f"{kind}_url", f"input_{kind}")}
PART_SOURCE_KEYS = (*_MEDIA_TYPES, "url", "path")


class Slot(NamedTuple):
    """A media part whose source is in one of the row's columns."""

    kind: str
    place: int | None = None  # by default the next


type Part = str | Media | Slot


class Turn(NamedTuple):
    fields: Json  # the role, and all else but the content
    parts: list[Part]

    def message(self) -> Json:
        if all(isinstance(part, str) for part in self.parts):
            # The released template prints a list as its Python repr in all but user turns.
            return self.fields | {"content": "".join(map(str, self.parts))}
        typed = [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": part.kind} for part in self.parts
        ]
        return self.fields | {"content": typed}


def is_reply(raw: Any) -> bool:
    named = str(first_of(raw, "role", "from")).strip().lower() if isinstance(raw, dict) else ""
    return _OTHER_ROLE_NAMES.get(named, named) == "assistant"


def read_turn(raw: Any, finder: MediaFinder) -> Turn:
    fields = without_nulls(expect(raw, dict, "it"))
    named = expect(fields.pop("role", fields.pop("from", None)), str, "`role`").strip().lower()
    role = fields["role"] = _OTHER_ROLE_NAMES.get(named, named)
    if role not in ROLES:
        raise UserError(f"the role {named!r} is not one of {', '.join(ROLES)}")
    for name in _LEARNING_SWITCHES:
        if role == "assistant" and fields.get(name) == 0:
            raise UserError(f"it has `{name}` {json.dumps(fields[name])}, but every assistant turn is learned from")
    content = fields.pop("content", fields.pop("value", None))
    if (reasoning := first_of(fields, "reasoning_content", "reasoning", "thinking")) is not None:
        fields["reasoning_content"] = expect(reasoning, str, "`reasoning_content`")

    calls = first_of(fields, "tool_calls", "function_call")
    if named == "function_call":  # ShareGPT's, whose text is the call
        calls, content = content, None
    fields.pop("tool_calls", None)
    if calls:
        fields["tool_calls"] = _read_tool_calls(calls)
    if content is None and not (calls or reasoning):
        raise UserError("it has no `content`")

    listed = [] if content is None else [content] if isinstance(content, str | dict) else content
    parts = [_read_part(part, finder) for part in expect(listed, list, "`content` that is not a string")]
    if role != "user" and not all(isinstance(part, str) for part in parts):
        raise UserError(f"only user messages may hold media, and this {role} message does")
    return Turn(fields, parts)


def _read_part(part: Any, finder: MediaFinder) -> Part:
    if isinstance(part, str):
        return part
    name = expect(expect(part, dict, "a part").get("type"), str, "a part's `type`").lower()
    if name in _TEXT_TYPES:
        return expect(part.get("text"), str, "a part's `text`")
    if not (kind := _MEDIA_TYPES.get(name)):
        raise UserError(f"the part type {name!r} is not one of text, {', '.join(_MEDIA_TYPES)}")
    if (value := first_of(part, name, kind, f"{kind}_url", "url", "path")) is not None:
        return Media(kind, finder.source(value))
    return Slot(kind, index if isinstance(index := part.get("index"), int) else None)


def _read_tool_calls(calls: Any) -> list[Json]:
    if isinstance(calls, str):
        calls = expect_nested(calls if calls.lstrip().startswith("[") else f"[{calls}]", list, "`tool_calls`")
    listed = [calls] if isinstance(calls, dict) else expect(calls, list, "`tool_calls`")
    return [_read_tool_call(without_nulls(expect_nested(call, dict, "a tool call"))) for call in listed]


def _read_tool_call(call: Json) -> Json:
    function = expect(call.get("function") or call, dict, "a tool call's `function`")
    name = expect(function.get("name"), str, "a tool call's `name`")
    # OpenAI keeps them as text; templates iterate over an object.
    arguments = expect_nested(function.get("arguments") or {}, dict, "a tool call's `arguments`")
    envelope = {key: value for key, value in call.items() if key not in ("name", "arguments")}
    return {"type": "function"} | envelope | {"function": {"name": name, "arguments": arguments}}
