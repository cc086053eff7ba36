"""What a chat template leaves out. Templates pass over what they do not know, and say nothing."""

import functools
import json
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from omni_jax.config import Json
from omni_jax.errors import UserError
from omni_jax.inputs.reasoning import END_THINK, THINK, has_reasoning, split_reasoning
from omni_jax.inputs.source import MEDIA_TAGS
from omni_jax.inputs.tokenizer import PLAIN

REASONING, NAME = "reasoning", "`name`"
_FORMS_KEPT = 1024
# What a template may rightly delete or move: the switches of thinking, unless they are part of a path, and media tags.
_INSTRUCTIONS = re.compile(rf"/no_think(?![\w/])|(?<![\w/])/think(?![\w/])|{'|'.join(MEDIA_TAGS.values())}", re.ASCII)

type Render = Callable[[Sequence[Json], bool, Json], str]


class Form(NamedTuple):
    """Which things a message has, without their words."""

    role: str
    has_text: bool
    has_name: bool
    has_reasoning: bool
    reasons_in_text: bool
    calls: int


class Drop(NamedTuple):
    place: int | None  # of the message; None for the tools
    what: str

    def __str__(self) -> str:
        whose = "" if self.place is None else f" of turn {self.place + 1}"
        return f"the chat template leaves out the {self.what}{whose}"


class Drops:
    """Renders a stand-in for each form of chat, with a mark for every text, and looks for the marks.

    A row's own texts would not do: a reply of "4" is found in the question even where the template drops it.
    """

    def __init__(self, render: Render) -> None:
        self._render = render
        self._of_form = functools.lru_cache(_FORMS_KEPT)(self._find)

    def of(self, messages: Sequence[Json], has_tools: bool, options: Json, generation_prompt: bool) -> tuple[Drop, ...]:
        settings = json.dumps(options, default=str) if options else "{}"
        return self._of_form(tuple(map(_form, messages)), has_tools, settings, generation_prompt)

    def _find(self, forms: tuple[Form, ...], has_tools: bool, options: str, prompt: bool) -> tuple[Drop, ...]:
        marks: dict[str, Drop] = {}

        def mark(place: int | None, what: str) -> str:
            marks[text := f"mark{len(marks)}kram"] = Drop(place, what)
            return text

        messages = [_stand_in(form, functools.partial(mark, place)) for place, form in enumerate(forms)]
        variables = json.loads(options) | (
            {"tools": [_stand_in_tool(functools.partial(mark, None))]} if has_tools else {}
        )
        found = set(re.findall(r"mark\d+kram", self._render(messages, prompt, variables)))
        return tuple(drop for text, drop in marks.items() if text not in found)


def _form(message: Json) -> Form:
    role, content = message["role"], message["content"]
    if len(message) == 2 and not (role == "assistant" and THINK in content):
        return Form(role, bool(content), False, False, False, 0)
    reasons = has_reasoning(message)
    in_text = reasons and "reasoning_content" not in message
    has_text = bool(split_reasoning(content)[1] if role == "assistant" else content)
    has_name = "name" in message and role != "tool"  # a result's name repeats that of its call
    return Form(role, has_text, has_name, reasons, in_text, len(message.get("tool_calls", ())))


def _stand_in(form: Form, mark: Callable[[str], str]) -> Json:
    message: Json = {"role": form.role, "content": mark("text") if form.has_text else ""}
    if form.has_name:
        message["name"] = mark(NAME)
    if form.reasons_in_text:
        message["content"] = f"{THINK}\n{mark(REASONING)}\n{END_THINK}\n{message['content']}"
    elif form.has_reasoning:
        message["reasoning_content"] = mark(REASONING)
    if form.role == "tool":
        message |= {"name": "tool", "tool_call_id": "call00000"}
    if form.calls:
        functions = [{"name": mark("tool call"), "arguments": {"key": mark("arguments")}} for _ in range(form.calls)]
        message["tool_calls"] = [{"type": "function", "id": "call00000", "function": one} for one in functions]
    return message


def _stand_in_tool(mark: Callable[[str], str]) -> Json:
    function: Json = {"name": mark("tools"), "description": mark("tools' descriptions")}
    properties = {mark("tools' parameters"): {"type": "string", "description": "A key."}}
    return {"type": "function", "function": function | {"parameters": {"type": "object", "properties": properties}}}


def require_texts(messages: Sequence[Json], rendered: str) -> None:
    """Some deletions depend on the words: the released template takes `/think` out of any path."""
    start = 0  # searching a long chat from its beginning for each text would take quadratic time
    for place, message in enumerate(messages):
        content = message["content"]
        if message["role"] == "assistant":
            texts = [split_reasoning(content)[1]]
        else:
            texts = [content] if isinstance(content, str) else [part.get("text", "") for part in content]
        for text in texts:
            if (found := rendered.find(text.strip(), start)) >= 0:
                start = found
            elif not all(_is_in(piece, rendered) for piece in _INSTRUCTIONS.split(text)):
                hint = ", which has /think or /no_think in a word" if re.search("/(no_)?think(?!>)", text) else ""
                raise UserError(f"the chat template deletes part of the text of turn {place + 1}{hint}")


def _is_in(text: str, rendered: str) -> bool:
    """As it is or, as some templates write a tool's result, in a string of JSON."""
    text = text.removesuffix(PLAIN).strip()
    return text in rendered or json.dumps(text, ensure_ascii=False)[1:-1] in rendered
