"""A validated conversation, with its media sources set apart from its messages. Every layout becomes one."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from omni_jax.config import Json
from omni_jax.errors import UserError
from omni_jax.inputs.columns import place_columns
from omni_jax.inputs.fields import expect, expect_nested, first_of, without_nulls
from omni_jax.inputs.finder import MediaFinder
from omni_jax.inputs.layouts import restate
from omni_jax.inputs.messages import Turn, read_turn
from omni_jax.inputs.source import Media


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
    def from_json(cls, row: Any, finder: MediaFinder | Path, default_id: str | int = 0) -> Self:
        """Read a row in any layout. `finder` may be just the folder where relative media paths start."""
        finder = MediaFinder(finder) if isinstance(finder, Path) else finder
        fields = restate(expect(row, dict, "the row"), finder)
        turns = []
        for number, message in enumerate(fields["messages"], 1):
            try:
                turns.append(read_turn(message, finder))
            except UserError as error:
                raise UserError(f"message {number}: {error}") from None
        if fields.get("system") and turns[0].fields["role"] != "system":
            turns.insert(0, Turn({"role": "system"}, [expect(fields["system"], str, "`system`")]))
        place_columns(fields, turns, finder)
        tools = expect_nested(fields.get("tools") or [], list, "`tools`")
        options = expect_nested(fields.get("chat_template_kwargs") or {}, dict, "`chat_template_kwargs`")
        id_ = fields.get("id", default_id)
        return cls(
            id=id_ if isinstance(id_, str | int) else str(id_),
            messages=tuple(turn.message() for turn in turns),
            media=tuple(part for turn in turns for part in turn.parts if isinstance(part, Media)),
            tools=tuple(expect_nested(tool, dict, "a tool") for tool in tools),
            chat_template_kwargs=without_nulls(options),
            seed=seed % 2**64 if isinstance(seed := fields.get("seed"), int) else None,
            row=row,
        )

    @property
    def is_answered(self) -> bool:
        return self.messages[-1]["role"] == "assistant"

    def as_prompt(self) -> Self:
        """Without a closing reply, which becomes the row's `answer` if it has none."""
        if not self.is_answered:
            return self
        if len(self.messages) == 1:
            raise UserError("the chat has only a reply, and nothing to ask")
        row, reply = self.row, self.messages[-1]["content"]
        if first_of(row, "answer", "expected_answer") in (None, [reply]):  # rewards compare with a text, not a list
            row = row | {"answer": reply.rpartition("</think>")[2].strip()}
        return replace(self, messages=self.messages[:-1], row=row).as_prompt()
