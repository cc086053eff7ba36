"""Reading the fields of a row, with messages that say what is wrong with them."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from omni_jax.config import Json
from omni_jax.errors import UserError

LEAVE_OUT = "to leave it out, name it in --ignore_fields"
# Keys that an API adds to what it returns or takes, and that say nothing to a model.
BOOKKEEPING = ("id", "index", "cache_control")
REPLY_BOOKKEEPING = (
    *BOOKKEEPING,
    *("signature", "encrypted_content"),  # only their server can read these
    *("model", "usage", "phase", "stop_sequence", "annotations", "citations", "logprobs"),
    *("parsed", "parsed_arguments"),  # the copies that OpenAI's client adds
    *("prompt_token_ids", "generation_token_ids", "generation_log_probs"),  # NeMo Gym's
)
_SWITCHES = dict.fromkeys(("true", "1", "1.0"), True) | dict.fromkeys(("false", "0", "0.0"), False)
_KIND_NAMES: dict[type, str] = {dict: "an object", list: "a list", str: "a string"}


def expect[T](value: Any, kind: type[T], what: str) -> T:
    if not isinstance(value, kind):
        raise UserError(f"{what} must be {_KIND_NAMES[kind]}, not {value!r:.60}")
    return value


def expect_nested[T](value: Any, kind: type[T], what: str) -> T:
    """A list or an object, which tables and APIs often keep as a string of JSON."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{what} must be {_KIND_NAMES[kind]}, and its text is not JSON: {error}") from None
    return expect(value, kind, what)


def as_switch(value: Any) -> bool | None:
    """True or false, also as 1 or 0 and as text. Anything else gives None."""
    return _SWITCHES.get(str(value).strip().lower())


def first_of(fields: Json, *keys: str) -> Any:
    """The first of these that is neither absent nor null."""
    for key in keys:
        if (value := fields.get(key)) is not None:
            return value
    return None


def without_nulls(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value is not None}


def is_empty(value: Any) -> bool:
    """Tables fill their gaps with these. Zero and false are values."""
    return value is None or (isinstance(value, str | bytes | list | dict) and not value)


def take(fields: Json, *spellings: str) -> Any:
    """Remove a field and return its value. Readers take what they understand, so what is left was not read."""
    found, found_as = None, ""
    for key in spellings:
        if (value := fields.pop(key, None)) is None:
            continue
        if is_empty(found):
            found, found_as = value, key
        elif not is_empty(value) and value != found:
            raise UserError(f"`{found_as}` and `{key}` differ, and only one can be used")
    return found


def take_first(fields: Json, *keys: str) -> Any:
    """Remove and return the first of these that is there. The others stay."""
    for key in keys:
        if key in fields:
            return fields.pop(key)
    return None


def refuse_rest(fields: Json, what: str, bookkeeping: Sequence[str] = ()) -> None:
    """Refuse the keys that no reader took, apart from those that say nothing to a model."""
    for key, value in fields.items():
        if key not in bookkeeping and not is_empty(without_nulls(value) if isinstance(value, dict) else value):
            raise UserError(
                f"{what} has `{key!s:.60}`, which is not understood; "
                "to leave it out, give its path to --ignore_fields, as in messages.KEY or messages.content.KEY"
            )


def without_path(value: Any, path: Sequence[str]) -> Any:
    """A copy that lacks the field at the end of these keys. A list on the way stands for each of its entries."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        with suppress(ValueError):  # a table may keep nested values as text
            parsed = json.loads(value)
            return value if (kept := without_path(parsed, path)) == parsed else json.dumps(kept, ensure_ascii=False)
    if isinstance(value, list):
        return [without_path(entry, path) for entry in value]
    if not isinstance(value, dict):
        return value
    kept = {key: entry for key, entry in value.items() if key != ".".join(path)}
    if len(path) > 1 and path[0] in kept:
        kept[path[0]] = without_path(kept[path[0]], path[1:])
    return kept
