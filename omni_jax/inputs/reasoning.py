"""Reasoning that is written into a reply's text, between think tags."""

from omni_jax.config import Json
from omni_jax.errors import UserError

THINK, END_THINK = "<think>", "</think>"


def opened(text: str) -> str:
    """A reply that was generated after a prompt's `<think>` has only the closing tag."""
    reasoning, closed, _ = text.partition(END_THINK)
    return f"{THINK}\n{text.lstrip()}" if closed and THINK not in reasoning else text


def split_reasoning(text: str) -> tuple[str, str]:
    """The reasoning that a reply's text starts with, and the rest."""
    if not text.lstrip().startswith(THINK):
        return "", text
    reasoning, closed, answer = text.lstrip().removeprefix(THINK).partition(END_THINK)
    if not closed:
        raise UserError(f"its reasoning has no {END_THINK}, so it may be cut short")
    return reasoning.strip(), answer.lstrip()


def untagged(reasoning: str) -> str:
    """Reasoning that is stated apart gets its tags from the template."""
    bare = reasoning.strip().removeprefix(THINK).removesuffix(END_THINK).strip()
    return reasoning if bare and bare == reasoning.strip() else bare


def has_reasoning(message: Json) -> bool:
    if message["role"] != "assistant":
        return False
    return bool(message.get("reasoning_content") or split_reasoning(message["content"])[0])
