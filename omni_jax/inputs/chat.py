"""A validated conversation, with its media sources set apart from its messages. Every layout becomes one."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from omni_jax.config import Json
from omni_jax.errors import UserError
from omni_jax.inputs.columns import place_columns
from omni_jax.inputs.fields import expect, first_of, take, without_nulls, without_path
from omni_jax.inputs.finder import MediaFinder
from omni_jax.inputs.layouts import take_layout
from omni_jax.inputs.messages import read_system, read_turns
from omni_jax.inputs.options import take_options
from omni_jax.inputs.reasoning import END_THINK, has_reasoning
from omni_jax.inputs.source import Media
from omni_jax.inputs.tools import take_tools, typed_call
from omni_jax.inputs.turns import Turn, in_call_order
from omni_jax.inputs.unused import unused_columns


@dataclass(frozen=True)
class Chat:
    id: str | int
    messages: tuple[Json, ...]  # content is a string, or typed parts in a turn with media
    media: tuple[Media, ...] = ()  # in the order of their parts
    tools: tuple[Json, ...] = ()
    chat_template_kwargs: Json = field(default_factory=dict)
    seed: int | None = None  # for sampling its reply
    row: Json = field(default_factory=dict, repr=False, compare=False)  # as it was read, for reward functions
    context: frozenset[int] = frozenset()  # the places in `messages` of the replies that are not learned
    unused: tuple[str, ...] = field(default=(), compare=False)  # the row's columns that the model does not see

    @classmethod
    def from_json(
        cls, row: Any, finder: MediaFinder | Path, default_id: str | int = 0, ignore_fields: Sequence[str] = ()
    ) -> Self:
        """Read a row in any layout. `finder` may be just the folder where relative media paths start.

        `ignore_fields` are read as if they were absent. Dots lead into a field, as in `messages.timestamp`.
        """
        finder = MediaFinder(finder) if isinstance(finder, Path) else finder
        try:
            return cls._read(expect(row, dict, "the row"), finder, default_id, ignore_fields)
        except RecursionError:
            raise UserError("the row is nested too deeply") from None

    @classmethod
    def _read(cls, row: Json, finder: MediaFinder, default_id: str | int, ignore_fields: Sequence[str]) -> Self:
        """Each step takes the fields that it understands out of `rest`."""
        rest = without_nulls(row)
        for name in ignore_fields:
            rest = without_path(rest, name.split("."))
        layout = take_layout(rest, finder)
        turns = read_turns(layout.messages, finder, layout.prompt_length)
        settings = rest if layout.settings is None else layout.settings
        _take_system(settings, turns, finder)
        place_columns(rest, layout, turns, finder)
        _require_question(turns)
        tools, options = take_tools(settings), take_options(settings)
        if any(turn.calls or turn.role == "tool" for turn in turns):
            turns = in_call_order(turns)
            for turn in turns:
                turn.calls = [typed_call(call, tools) for call in turn.calls]
        id_ = rest.pop("id", default_id)
        media = tuple([part for turn in turns for part in turn.parts if isinstance(part, Media)])
        return cls(
            id=id_ if isinstance(id_, str | int) else str(id_),
            messages=tuple([turn.message() for turn in turns]),
            media=media,
            tools=tools,
            chat_template_kwargs=options,
            seed=rest.pop("seed") % 2**64 if isinstance(rest.get("seed"), int) else None,
            row=row,
            context=frozenset(
                at for at, turn in enumerate(turns) if turn.learned is False and turn.role == "assistant"
            ),
            unused=unused_columns(rest, turns, media, finder) if rest else (),
        )

    @property
    def is_answered(self) -> bool:
        return self.messages[-1]["role"] == "assistant"

    @property
    def thinks(self) -> bool:
        """Whether a reply that is learned has reasoning."""
        return any(has_reasoning(message) and at not in self.context for at, message in enumerate(self.messages))

    def as_prompt(self) -> Self:
        """Without a closing reply. One that would be learned becomes the row's `answer` if it has none."""
        if not self.is_answered:
            return self
        if len(self.messages) == 1:
            raise UserError("the chat has only a reply, and nothing to ask")
        row, reply, last = self.row, self.messages[-1]["content"], len(self.messages) - 1
        # Rewards compare with a text, not a list.
        if last not in self.context and first_of(row, "answer", "expected_answer") in (None, [reply]):
            row = row | {"answer": reply.rpartition(END_THINK)[2].strip()}
        return replace(self, messages=self.messages[:-1], row=row, context=self.context - {last}).as_prompt()


def _take_system(row: Json, turns: list[Turn], finder: MediaFinder) -> None:
    if not (stated := take(row, "system", "system_prompt")):
        return
    system = read_system(stated, finder)
    if turns[0].role != "system":
        turns.insert(0, system)
    elif system.text.strip() not in turns[0].text:
        raise UserError("the row has one `system`, and its first message is another")


def _require_question(turns: Sequence[Turn]) -> None:
    asked = [turn for turn in turns if turn.role in ("user", "tool")]
    asked = asked or [turn for turn in turns if turn.role == "system"]
    if asked and not any(turn.text.strip() or turn.has_media for turn in asked):
        raise UserError("the question is empty")
