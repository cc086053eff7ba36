"""The checkpoint's chat template: a chat's text, and which of its tokens the model itself would generate."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool
from transformers.utils.chat_template_utils import render_jinja_template

from omni_jax.config import Json, read_json
from omni_jax.errors import UserError
from omni_jax.inputs.chat import Chat
from omni_jax.inputs.source import MEDIA_TAGS
from omni_jax.inputs.tokenizer import Tokenizer, live_pattern

_ASSISTANT_TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")


class ChatTemplate:
    def __init__(self, folder: Path, tokenizer: Tokenizer) -> None:
        settings_file, template_file = folder / "tokenizer_config.json", folder / "chat_template.jinja"
        settings = read_json(settings_file) if settings_file.exists() else {}
        self.text = template_file.read_text("utf-8") if template_file.exists() else settings.get("chat_template")
        if not isinstance(self.text, str):
            raise UserError(f"{folder} has no chat template, in {template_file.name} or in {settings_file.name}.")
        self.named_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token")
        }
        self._tokenizer = tokenizer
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

    def render(self, chat: Chat, generation_prompt: bool) -> str:
        """The chat's text, with one live tag for each media item and with users' control strings escaped."""
        variables = self._escape(chat.chat_template_kwargs | ({"tools": chat.tools} if chat.tools else {}))
        text = self._apply([self._escape_message(message) for message in chat.messages], generation_prompt, variables)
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
        return {
            key: self._escape(value, kept if key in ("content", "reasoning_content") else ())
            for key, value in message.items()
        }

    def _escape(self, value: Any, keep: Collection[str] = ()) -> Any:
        if isinstance(value, str):
            return self._tokenizer.escape(value, keep)
        if isinstance(value, dict):
            return {self._escape(key): self._escape(entry, keep) for key, entry in value.items()}
        if isinstance(value, list | tuple):
            return [self._escape(entry, keep) for entry in value]
        return value

    def loss_mask(self, ids: list[int]) -> Bool[np.ndarray, " time"]:
        """Each reply, from after what a generation prompt would have supplied through its end-of-turn token.

        Replies are found in the finished text, because a template may rewrite earlier turns as later ones are added.
        Only the template can have written their headers.
        """
        mask, array = np.zeros(len(ids), np.bool_), np.array(ids)
        ends = np.flatnonzero(array == self.end_of_turn)
        for start in np.flatnonzero(array == self._header[0]).tolist():
            if ids[start : start + len(self._header)] != self._header:
                continue
            start += max(_shared_length(prompt, ids[start : start + len(prompt)]) for prompt in self._prompts)
            if (turn := ends.searchsorted(start)) < len(ends):  # a closing generation prompt has no end
                mask[start : ends[turn] + 1] = True
        return mask


def _shared_length(first: list[int], second: list[int]) -> int:
    return next((at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(second))
