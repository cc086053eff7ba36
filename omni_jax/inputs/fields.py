"""Reading the fields of a row, with messages that say what is wrong with them."""

import json
from typing import Any

from omni_jax.config import Json
from omni_jax.errors import UserError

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


def first_of(fields: Json, *keys: str) -> Any:
    """The first of these that is neither absent nor null."""
    for key in keys:
        if (value := fields.get(key)) is not None:
            return value
    return None


def without_nulls(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value is not None}
