"""Undo what a table does to a tool's schema and to a call's arguments.

A table gives a field one type and one set of keys in all rows. So one row's 0.5 makes another's 3 into 3.0, and each
object gets a null for every key that only other rows have.
"""

from typing import Any

from omni_jax.config import Json
from omni_jax.errors import UserError
from omni_jax.inputs.fields import without_nulls

_MAY_BE_NULL = ("default", "const")
_VALUES = (*_MAY_BE_NULL, "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_LISTS_OF_VALUES = ("enum", "examples")


def restored_schema(schema: Any) -> Any:
    if isinstance(schema, list):
        return [restored_schema(entry) for entry in schema]
    if not isinstance(schema, dict):
        return schema
    restored = {}
    for key, value in schema.items():
        if value is None and key not in _MAY_BE_NULL:
            continue
        if key == "properties" and isinstance(value, dict):  # its keys are names, not keywords
            restored[key] = {name: restored_schema(entry) for name, entry in without_nulls(value).items()}
        elif key in _VALUES:
            restored[key] = restored_value(value, schema)
        elif key in _LISTS_OF_VALUES:
            restored[key] = restored_value(value, {"items": schema})
        else:
            restored[key] = restored_schema(value)
    return restored


def restored_value(value: Any, schema: Any, root: Any = None) -> Any:
    """With integers where `schema` asks for them, and without the nulls that it rules out.

    References start at `root`, which by default is `schema`.
    """
    if value is None or isinstance(value, str | int):
        return value
    root = root or schema
    forms = _forms(schema, root)
    if isinstance(value, float):
        types = _types(forms)
        return int(value) if value.is_integer() and types & {"integer", "int"} and "number" not in types else value
    if isinstance(value, list):
        items = next((form["items"] for form in forms if "items" in form), None)
        return [restored_value(entry, items, root) for entry in value]
    if not isinstance(value, dict):  # Arrow reads "2025-01-31" as a time, for one
        raise UserError(f"a tool call's argument is {value!r:.60}, which JSON cannot hold; store `arguments` as text")
    listed = [form["properties"] for form in forms if isinstance(form.get("properties"), dict)]
    properties = {name: entry for one in listed for name, entry in one.items()}
    other = next((form["additionalProperties"] for form in forms if "additionalProperties" in form), None)

    def is_filler(key: str) -> bool:
        if key not in properties:
            return bool(listed) and not other
        is_required = any(isinstance(names := form.get("required"), list) and key in names for form in forms)
        return not (is_required or _allows_null(_forms(properties[key], root)))

    return {
        key: restored_value(entry, properties.get(key, other), root)
        for key, entry in value.items()
        if entry is not None or not is_filler(key)
    }


def _forms(schema: Any, root: Any) -> list[Json]:
    """The schema, and those that it refers to or offers."""
    if not isinstance(schema, dict):
        return []
    listed = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
    others = list(listed) if isinstance(listed, list) else []
    if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#/"):
        target = root
        for key in reference.split("/")[1:]:
            target = target.get(key) if isinstance(target, dict) else None
        others.append(target)
    return [schema, *(form for other in others for form in _forms(other, root))]


def _types(forms: list[Json]) -> set[str]:
    stated = [form["type"] for form in forms if "type" in form]
    return {str(name) for entry in stated for name in (entry if isinstance(entry, list) else [entry])}


def _allows_null(forms: list[Json]) -> bool:
    types = _types(forms)
    return not types or "null" in types or any(form.get("nullable") or form.get("default", 0) is None for form in forms)
