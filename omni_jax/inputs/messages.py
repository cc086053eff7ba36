"""Messages, in any of their spellings, as turns. Each key is understood, or the row is bad."""

from collections.abc import Sequence
from typing import Any

from omni_jax.config import Json
from omni_jax.errors import UserError
from omni_jax.inputs.fields import (
    BOOKKEEPING,
    REPLY_BOOKKEEPING,
    as_switch,
    expect,
    first_of,
    is_empty,
    refuse_rest,
    take,
    without_nulls,
)
from omni_jax.inputs.finder import MediaFinder
from omni_jax.inputs.items import read_item, refuse_undescriptive
from omni_jax.inputs.reasoning import opened, split_reasoning, untagged
from omni_jax.inputs.source import MEDIA_KINDS
from omni_jax.inputs.tools import read_call, read_calls, require_finished
from omni_jax.inputs.turns import Slot, Turn, is_one_reply, join_reply, paragraphs

MAX_MESSAGES = 2**16  # each takes at least 4 of the released context's 262,144 tokens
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
_WEIGHTS = ("weight", "train", "training", "loss", "loss_scale", "loss_weight")
_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
_REASONING_TYPES = ("reasoning", "thinking", "reasoning_text", "summary_text")
MEDIA_TYPES = {name: kind for kind in MEDIA_KINDS for name in (kind, f"{kind}_url", f"input_{kind}")}
PART_SOURCE_KEYS = (*MEDIA_TYPES, "url", "path")


def role_of(raw: Any) -> str:
    """Of a message that has not been read yet."""
    named = str(first_of(raw, "role", "from", "type")).strip().lower() if isinstance(raw, dict) else ""
    return "assistant" if named == "reasoning" else _OTHER_ROLE_NAMES.get(named, named)


def is_reply(raw: Any) -> bool:
    return role_of(raw) == "assistant"


def read_turns(messages: Sequence[Any], finder: MediaFinder, prompt_length: int = 0) -> list[Turn]:
    """Replies among the first `prompt_length` messages are context, unless they have a weight."""
    if len(messages) > MAX_MESSAGES:
        raise UserError(f"the row has {len(messages):,} messages, and the limit is {MAX_MESSAGES:,}")
    turns: list[Turn] = []
    prompt_turns = 0
    for at, message in enumerate(messages):
        try:
            for turn in _read_message(without_nulls(expect(message, dict, "it")), finder):
                if turn.role == "assistant" and turns and is_one_reply(turns[-1], turn):
                    join_reply(turns[-1], turn)
                else:
                    turns.append(turn)
        except UserError as error:
            raise UserError(f"message {at + 1}: {error}") from None
        if at < prompt_length:
            prompt_turns = len(turns)
    for turn in turns[:prompt_turns]:
        turn.learned = bool(turn.learned)
    if not turns:
        raise UserError("the row's list of messages is empty")
    return turns


def _read_message(fields: Json, finder: MediaFinder) -> list[Turn]:
    """One turn, unless the message also holds tools' results, as Anthropic's do."""
    kind = fields.pop("type", "message")
    if kind not in ("message", "text", ""):
        return _read_response_item(kind, fields, finder)
    named = expect(take(fields, "role", "from"), str, "`role`").strip().lower()
    turn = Turn(_OTHER_ROLE_NAMES.get(named, named))
    if turn.role not in ROLES:
        raise UserError(f"the role {named!r:.60} is not one of {', '.join(ROLES)}")
    content = take(fields, "content", "value", "refusal")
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
        if fields.get("is_error") is False:
            del fields["is_error"]
    turn.learned = _take_weight(fields)
    if turn.learned and turn.role != "assistant":
        raise UserError(f"its weight asks to learn a {turn.role} message, and only replies are learned")
    refuse_rest(fields, f"this {turn.role} message", _bookkeeping(turn))


def _bookkeeping(turn: Turn) -> tuple[str, ...]:
    return REPLY_BOOKKEEPING if turn.role == "assistant" else BOOKKEEPING


def _take_weight(fields: Json) -> bool | None:
    weights = {name: weight for name in _WEIGHTS if not is_empty(weight := fields.pop(name, None))}
    for name, weight in weights.items():
        if as_switch(weight) is None:
            raise UserError(f"its `{name}` is {weight!r:.60}; a message is learned (1 or true) or not (0 or false)")
    return all(map(as_switch, weights.values())) if weights else None


def _read_response_item(kind: Any, fields: Json, finder: MediaFinder) -> list[Turn]:
    """The items of OpenAI's Responses API that are no messages."""
    if kind == "function_call":
        return [Turn("assistant", learned=_take_weight(fields), calls=[read_call(fields)], continues=True)]
    if kind == "function_call_output":
        return [_read_result(fields, fields.pop("output", ""), finder)]
    if kind != "reasoning":
        raise UserError(f"its type {kind!r:.60} is not one of message, reasoning, function_call, function_call_output")
    whole, summary = fields.pop("content", None), fields.pop("summary", None)
    _read_other_keys(fields, turn := Turn("assistant"))
    _read_content(whole or summary, turn, finder)
    turn.reasoning, turn.parts = paragraphs(turn.reasoning, untagged(turn.text)), []
    return [turn] if turn.reasoning or turn.calls else []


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
        if "type" not in fields:
            raise UserError(f"its content holds {part!r:.60}, a part with no `type`; write data as a string of JSON")
        name = expect(fields.pop("type"), str, "a part's `type`").lower()
        if name == "tool_result" and turn.role in MEDIA_ROLES:
            results.append(_read_result(fields, fields.pop("content", ""), finder))
        else:
            _read_part(name, fields, turn, finder)
    return results


def read_system(content: Any, finder: MediaFinder) -> Turn:
    """A row's `system`: text, or parts as in Anthropic's API."""
    if not isinstance(content, list):
        expect(content, str, "`system`")
    _read_content(content, turn := Turn("system"), finder)
    return turn


def _read_result(fields: Json, content: Any, finder: MediaFinder) -> Turn:
    result = Turn("tool")
    if _read_content(content, result, finder):
        raise UserError("a tool's result holds another")
    _read_other_keys(fields, result)
    return result


def _read_part(name: str, fields: Json, turn: Turn, finder: MediaFinder) -> None:
    is_reply = turn.role == "assistant"
    if name in _TEXT_TYPES:
        turn.parts.append(expect(take(fields, "text", "value", "refusal"), str, "a part's `text`"))
    elif kind := MEDIA_TYPES.get(name):
        if turn.role not in MEDIA_ROLES:
            raise UserError(f"only user and tool messages may hold media, and this {turn.role} message does")
        value = take(fields, name, kind, f"{kind}_url", "url", "path", "value", "source")
        place = fields.pop("index", None)
        if not is_empty(value):
            return turn.parts.append(read_item(kind, value, finder, fields))
        if place is not None and not (isinstance(place, int | float) and place % 1 == 0):
            raise UserError(f"a part's `index` must be a whole number, not {place!r:.60}")
        turn.parts.append(Slot(kind, None if place is None else int(place)))
        return refuse_undescriptive(fields, f"a bare {kind} part")
    elif name in _REASONING_TYPES and is_reply:
        if turn.text.strip():
            raise UserError("its reasoning follows some of its text, and a reply reasons first")
        reasoning = expect(take(fields, "text", "value", name), str, "a part's reasoning")
        turn.reasoning = paragraphs(turn.reasoning, untagged(reasoning))
    elif name == "tool_use" and is_reply:
        return turn.calls.append(read_call(fields))
    elif name == "tool_call" and is_reply:
        if (calls := take(fields, "value", name)) is None:
            return turn.calls.append(read_call(fields))
        turn.calls += read_calls(calls)
    else:
        raise UserError(f"the part type {name!r:.60} is not understood in a message of the role {turn.role}")
    refuse_rest(fields, f"a {name} part", _bookkeeping(turn))


def _settle_reasoning(turn: Turn) -> None:
    """Afterwards reasoning is stated once: apart, or between think tags at the start of the text."""
    if "think>" not in (text := turn.text):
        return
    if not turn.reasoning or split_reasoning(opened(text))[0] in ("", turn.reasoning.strip()):
        text = opened(text)
    inline, answer = split_reasoning(text)
    if turn.reasoning and inline not in ("", turn.reasoning.strip()):
        raise UserError("it has one reasoning in its text and another beside it")
    turn.parts = [answer if turn.reasoning else text]
