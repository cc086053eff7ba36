"""Messages, in any of their spellings, as turns. Each key is understood, or the row is bad."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from omni_jax.config import Json
from omni_jax.errors import UserError
from omni_jax.inputs.fields import expect, first_of, is_empty, refuse_rest, take, without_nulls
from omni_jax.inputs.finder import MediaFinder
from omni_jax.inputs.items import read_item
from omni_jax.inputs.reasoning import opened, split_reasoning, untagged
from omni_jax.inputs.source import MEDIA_KINDS, Media
from omni_jax.inputs.tools import read_call, read_calls, require_finished

ROLES = ("system", "user", "assistant", "tool")
MEDIA_ROLES = ("user", "tool")
_CALL_ROLES = ("function_call", "tool_call")  # ShareGPT's and ms-swift's, whose text is the call
_OTHER_ROLE_NAMES = {
    "developer": "system",
    "human": "user",
    **dict.fromkeys(("gpt", "model", *_CALL_ROLES), "assistant"),
    **dict.fromkeys(("function", "observation", "tool_response"), "tool"),
}
# OpenAI's, Axolotl's two, ms-swift's two and LLaMA-Factory's.
WEIGHTS = ("weight", "train", "training", "loss", "loss_scale", "loss_weight")
_TEXT_TYPES = ("text", "input_text", "output_text")
_REASONING_TYPES = ("reasoning", "thinking", "reasoning_text", "summary_text")
_MEDIA_TYPES = {name: kind for kind in MEDIA_KINDS for name in (kind, f"{kind}_url", f"input_{kind}")}
PART_SOURCE_KEYS = (*_MEDIA_TYPES, "url", "path")
_BOOKKEEPING = ("id", "cache_control", "signature")


class Slot(NamedTuple):
    """A media part whose source is in one of the row's columns."""

    kind: str
    place: int | None = None  # by default the next


type Part = str | Media | Slot


@dataclass(slots=True)
class Turn:
    role: str
    parts: list[Part] = field(default_factory=list)
    reasoning: str = ""
    calls: list[Json] = field(default_factory=list)
    name: str = ""  # of the speaker, or of the tool that answers
    call_id: Any = None  # of the call that a result answers
    learned: bool | None = None  # None where the row does not say
    continues: bool = False  # a call that is stated apart from the reply before it

    @property
    def text(self) -> str:
        return "".join([part for part in self.parts if isinstance(part, str)])

    @property
    def has_media(self) -> bool:
        return not all(isinstance(part, str) for part in self.parts)

    def message(self) -> Json:
        """As the chat template takes it."""
        # The released template prints a list as its Python repr in all but user turns.
        message: Json = {"role": self.role, "content": self.text}
        if self.has_media:
            message["content"] = [
                {"type": "text", "text": part} if isinstance(part, str) else {"type": part.kind} for part in self.parts
            ]
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.calls:
            message["tool_calls"] = self.calls
        if self.name:
            message["name"] = self.name
        if self.call_id is not None:
            message["tool_call_id"] = self.call_id
        return message


def is_reply(raw: Any) -> bool:
    if not isinstance(raw, dict):
        return False
    named = str(first_of(raw, "role", "from", "type")).strip().lower()
    return _OTHER_ROLE_NAMES.get(named, named) in ("assistant", "reasoning")


def read_turns(messages: Sequence[Any], finder: MediaFinder, prompt_length: int = 0) -> list[Turn]:
    """Replies among the first `prompt_length` messages are context, unless they have a weight."""
    turns: list[Turn] = []
    for at, message in enumerate(messages):
        try:
            for turn in _read_message(without_nulls(expect(message, dict, "it")), finder):
                if turn.role == "assistant" and turns and _is_one_reply(turns[-1], turn):
                    _join(turns[-1], turn)
                else:
                    turns.append(turn)
                if at < prompt_length and turns[-1].learned is None:
                    turns[-1].learned = False
        except UserError as error:
            raise UserError(f"message {at + 1}: {error}") from None
    return turns


def _read_message(fields: Json, finder: MediaFinder) -> list[Turn]:
    """One turn, unless the message also holds tools' results, as Anthropic's do."""
    kind = fields.pop("type", "message")
    if kind != "message":
        return [_read_response_item(kind, fields, finder)]
    named = expect(take(fields, "role", "from"), str, "`role`").strip().lower()
    turn = Turn(_OTHER_ROLE_NAMES.get(named, named))
    if turn.role not in ROLES:
        raise UserError(f"the role {named!r:.60} is not one of {', '.join(ROLES)}")
    content = take(fields, "content", "value")
    if named in _CALL_ROLES and not is_empty(content):
        turn.calls, turn.continues, content = read_calls(content), True, None
    if fields:
        _read_other_keys(fields, turn)
    if content is None and not (turn.calls or turn.reasoning):
        raise UserError("it has no `content`")
    results = _read_content(content, turn, finder)
    if turn.role == "assistant":
        _settle_reasoning(turn)
    return [*results, turn] if turn.parts or not results else results


def _read_other_keys(fields: Json, turn: Turn) -> None:
    require_finished(fields)
    turn.name = expect(take(fields, "name", "tool_name") or "", str, "`name`")
    if turn.role == "assistant":
        reasoning = take(fields, "reasoning_content", "reasoning", "thinking")
        turn.reasoning = untagged(expect(reasoning or "", str, "`reasoning_content`"))
        if calls := take(fields, "tool_calls", "function_call"):
            turn.calls += read_calls(calls)
    elif turn.role == "tool":
        turn.call_id = take(fields, "tool_call_id", "tool_use_id", "call_id")
    turn.learned = _take_weight(fields)
    if turn.learned and turn.role != "assistant":
        raise UserError(f"its weight asks to learn a {turn.role} message, and only replies are learned")
    refuse_rest(fields, f"this {turn.role} message", _BOOKKEEPING)


def _take_weight(fields: Json) -> bool | None:
    weights = {name: fields.pop(name) for name in WEIGHTS if name in fields}
    for name, weight in weights.items():
        if weight not in (0, 1):
            raise UserError(f"its `{name}` is {weight!r:.60}; a message is learned (1 or true) or not (0 or false)")
    return all(weights.values()) if weights else None


def _read_response_item(kind: Any, fields: Json, finder: MediaFinder) -> Turn:
    """The items of OpenAI's Responses API that are no messages."""
    if kind == "function_call":
        return Turn("assistant", learned=_take_weight(fields), calls=[read_call(fields)], continues=True)
    if kind == "function_call_output":
        turn = Turn("tool")
        _read_content(fields.pop("output", ""), turn, finder)
    elif kind == "reasoning":
        turn = Turn("assistant")
        whole, summary = fields.pop("content", None), fields.pop("summary", None)
        _read_content(whole or summary, turn, finder)
        fields["reasoning_content"] = turn.reasoning
    else:
        raise UserError(f"its type {kind!r:.60} is not one of message, reasoning, function_call, function_call_output")
    _read_other_keys(fields, turn)
    return turn


def _read_content(content: Any, turn: Turn, finder: MediaFinder) -> list[Turn]:
    """Add the parts to `turn`. Returns those that are tools' results, as turns."""
    if isinstance(content, str):
        turn.parts.append(content)
        return []
    results = []
    listed = [] if content is None else [content] if isinstance(content, dict) else content
    for part in expect(listed, list, "`content` that is not a string"):
        fields = (
            {"type": "text", "text": part} if isinstance(part, str) else without_nulls(expect(part, dict, "a part"))
        )
        name = expect(fields.pop("type", None), str, "a part's `type`").lower()
        if name == "tool_result" and turn.role in MEDIA_ROLES:
            results.append(_read_result(fields, finder))
        else:
            _read_part(name, fields, turn, finder)
    return results


def _read_result(fields: Json, finder: MediaFinder) -> Turn:
    result = Turn("tool")
    if _read_content(fields.pop("content", ""), result, finder):
        raise UserError("a tool's result holds another")
    if fields.get("is_error") is False:
        del fields["is_error"]
    _read_other_keys(fields, result)
    return result


def _read_part(name: str, fields: Json, turn: Turn, finder: MediaFinder) -> None:
    is_reply = turn.role == "assistant"
    if name in _TEXT_TYPES:
        turn.parts.append(expect(take(fields, "text", "value"), str, "a part's `text`"))
    elif kind := _MEDIA_TYPES.get(name):
        if turn.role not in MEDIA_ROLES:
            raise UserError(f"only user and tool messages may hold media, and this {turn.role} message does")
        value = take(fields, name, kind, f"{kind}_url", "url", "path", "value", "source")
        place = fields.pop("index", None)
        if not is_empty(value):
            return turn.parts.append(read_item(kind, value, finder, fields))
        if place is not None and not (isinstance(place, int | float) and place % 1 == 0):
            raise UserError(f"a part's `index` must be a whole number, not {place!r:.60}")
        turn.parts.append(Slot(kind, None if place is None else int(place)))
    elif name in _REASONING_TYPES and is_reply:
        if turn.text.strip():
            raise UserError("its reasoning follows some of its text, and a reply reasons first")
        reasoning = expect(take(fields, "text", "value", name), str, "a part's reasoning")
        turn.reasoning = _paragraphs(turn.reasoning, untagged(reasoning))
    elif name == "tool_use" and is_reply:
        return turn.calls.append(read_call(fields))
    elif name == "tool_call" and is_reply:
        if (calls := take(fields, "value", name)) is None:
            return turn.calls.append(read_call(fields))
        turn.calls += read_calls(calls)
    else:
        raise UserError(f"the part type {name!r:.60} is not understood in a message of the role {turn.role}")
    refuse_rest(fields, f"a {name} part", _BOOKKEEPING)


def _paragraphs(first: str, second: str) -> str:
    return f"{first}\n\n{second}" if first and second and first != second else first or second


def _settle_reasoning(turn: Turn) -> None:
    """Afterwards reasoning is stated once: apart, or between think tags at the start of the text."""
    if "think>" not in (text := turn.text):
        return
    if not turn.reasoning:
        text = opened(text)
    inline, answer = split_reasoning(text)
    if turn.reasoning and inline not in ("", turn.reasoning.strip()):
        raise UserError("it has one reasoning in its text and another beside it")
    turn.parts = [answer if turn.reasoning else text]


def _is_one_reply(first: Turn, second: Turn) -> bool:
    """Some layouts state a reply's reasoning, its text and each of its calls as a message of its own."""
    if first.role != "assistant":
        return False
    inline, answer = split_reasoning(first.text)
    return second.continues or bool((first.reasoning or inline) and not answer.strip() and not first.calls)


def _join(first: Turn, second: Turn) -> None:
    if {first.learned, second.learned} == {True, False}:
        raise UserError("it goes on with the reply before it, but with another weight")
    inline, answer = split_reasoning(second.text)
    if inline or second.reasoning:
        earlier, said = split_reasoning(first.text)
        first.reasoning = _paragraphs(first.reasoning or earlier, second.reasoning or inline)
        first.parts = [said]
    first.parts.append(answer)
    first.calls += second.calls
    first.name = first.name or second.name
    first.learned = second.learned if first.learned is None else first.learned


def in_call_order(turns: Sequence[Turn]) -> list[Turn]:
    """Templates show neither ids nor names, so only its place tells which call a result answers."""
    ordered: list[Turn] = []
    for are_results, group in itertools.groupby(turns, lambda turn: turn.role == "tool"):
        run = list(group)
        ordered += _ordered_results(run, ordered[-1] if ordered else Turn("user")) if are_results else run
    return ordered


def _ordered_results(results: list[Turn], reply: Turn) -> list[Turn]:
    ids, names = [call.get("id") for call in reply.calls], [call["function"]["name"] for call in reply.calls]
    places: list[int] = []
    for result in results:
        matching = [
            place
            for place, (id_, name) in enumerate(zip(ids, names, strict=True))
            if (not id_ or not result.call_id or id_ == result.call_id) and result.name in ("", name)
        ]
        # Some traces have their calls in the reply's text.
        if not matching and (reply.calls or result.name not in reply.text):
            called = " ".join(str(key) for key in (result.name, result.call_id) if key)
            raise UserError(f"a tool's result answers {called!r:.80}, which the reply before it does not call")
        places.append(next((place for place in matching if place not in places), max(matching, default=0)))
    return [result for _, result in sorted(zip(places, results, strict=True), key=lambda pair: pair[0])]
