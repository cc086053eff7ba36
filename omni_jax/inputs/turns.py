"""A turn of a chat while its row is being read, and how neighbouring turns belong together."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from omni_jax.config import Json
from omni_jax.errors import UserError
from omni_jax.inputs.reasoning import split_reasoning
from omni_jax.inputs.source import Media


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


def paragraphs(first: str, second: str) -> str:
    return f"{first}\n\n{second}" if first and second and first != second else first or second


def is_one_reply(first: Turn, second: Turn) -> bool:
    """Some layouts state a reply's reasoning, its text and each of its calls as a message of its own."""
    if first.role != "assistant":
        return False
    if second.continues or (first.calls and second.calls and not second.text.strip()):
        return True
    inline, answer = split_reasoning(first.text)
    return bool((first.reasoning or inline) and not answer.strip() and not first.calls)


def join_reply(first: Turn, second: Turn) -> None:
    # Reasoning and calls share the weight of their reply's text. It is unclear whether text shares theirs.
    weights = {turn.learned for turn in (first, second) if turn.learned is not None}
    if any(turn.learned is None and split_reasoning(turn.text)[1].strip() for turn in (first, second)):
        weights.add(True)
    if len(weights) > 1:
        raise UserError("it goes on with the reply before it, but with another weight")
    inline, answer = split_reasoning(second.text)
    if inline or second.reasoning:
        earlier, said = split_reasoning(first.text)
        first.reasoning = paragraphs(first.reasoning or earlier, second.reasoning or inline)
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
            if (id_ == result.call_id if id_ and result.call_id else result.name in ("", name))
        ]
        # Some traces have their calls in the reply's text.
        if not matching and (reply.calls or result.name not in reply.text):
            called = " ".join(str(key) for key in (result.name, result.call_id) if key)
            raise UserError(f"a tool's result answers {called!r:.80}, which the reply before it does not call")
        places.append(next((place for place in matching if place not in places), max(matching, default=0)))
    if skipped := [names[place] for place in range(max(places)) if place not in places]:
        raise UserError(f"the call of {skipped[0]!r:.60} has no result, so a later call's would be taken for it")
    return [result for _, result in sorted(zip(places, results, strict=True), key=lambda pair: pair[0])]
