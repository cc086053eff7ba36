"""Tools and their calls, in any of their spellings, as the chat template takes them."""

from typing import Any

from omni_jax.config import Json
from omni_jax.errors import UserError
from omni_jax.inputs.fields import expect, expect_nested, refuse_rest, take, without_nulls

_CALL_TYPES = (None, "function", "function_call", "tool_call", "tool_use")
_VALUE_KEYWORDS = ("default", "const", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")


def take_tools(row: Json) -> tuple[Json, ...]:
    """From `tools`, or from `functions`, as OpenAI first called them."""
    if "tools" not in row and "functions" not in row:
        return ()
    tools, functions = (
        [expect_nested(tool, dict, "a tool") for tool in expect_nested(row.pop(name, None) or [], list, f"`{name}`")]
        for name in ("tools", "functions")
    )
    listed = [tool.get("function", tool) for tool in tools]
    tools += [as_tool(function) for function in functions if function.get("function", function) not in listed]
    return tuple(map(_read_tool, tools))


def as_tool(function: Json) -> Json:
    if "function" in function:
        return function
    return {"type": "function", "function": {key: value for key, value in function.items() if key != "type"}}


def _read_tool(tool: Json) -> Json:
    if "function" in tool:
        return tool | {"function": _read_tool(expect_nested(tool["function"], dict, "a tool's `function`"))}
    expect(tool.get("name"), str, "a tool's `name`")
    tool = {"parameters" if key == "input_schema" else key: value for key, value in tool.items()}  # Anthropic's
    if tool.get("parameters"):
        tool["parameters"] = _with_integers(expect_nested(tool["parameters"], dict, "a tool's `parameters`"))
    return tool


def read_calls(calls: Any) -> list[Json]:
    """`calls` is one call or a list of them, perhaps as text."""
    if isinstance(calls, str):
        calls = expect_nested(calls if calls.lstrip().startswith("[") else f"[{calls}]", list, "`tool_calls`")
    listed = [calls] if isinstance(calls, dict) else expect(calls, list, "`tool_calls`")
    return [read_call(without_nulls(expect_nested(call, dict, "a tool call"))) for call in listed]


def read_call(fields: Json) -> Json:
    if (kind := fields.pop("type", None)) not in _CALL_TYPES:
        raise UserError(f"a tool call has the type {kind!r:.60}, and only functions can be called")
    require_finished(fields)
    id_ = fields.pop("call_id", None) or take(fields, "id", "tool_call_id")  # beside `call_id`, `id` names the item
    inner = without_nulls(expect_nested(fields.pop("function", None) or {}, dict, "a tool call's `function`"))
    # Both levels are read as one, so that they cannot disagree.
    fields |= {f"function.{key}": value for key, value in inner.items()}

    def take_either(*spellings: str) -> Any:
        return take(fields, *spellings, *(f"function.{key}" for key in spellings))

    name = expect(take_either("name"), str, "a tool call's `name`")
    # OpenAI keeps them as text; templates iterate over an object.
    arguments = take_either("arguments", "parameters", "args", "input") or {}
    function = {"name": name, "arguments": expect_nested(arguments, dict, "a tool call's `arguments`")}
    refuse_rest(fields, "a tool call", ("id", "index", "cache_control"))
    return {"type": "function", "function": function} | ({} if id_ is None else {"id": id_})


def require_finished(fields: Json) -> None:
    if (status := fields.pop("status", None)) not in (None, "", "completed"):
        raise UserError(f"its `status` is {status!r:.60}, so it may be cut short")


def typed_call(call: Json, tools: tuple[Json, ...]) -> Json:
    """With whole numbers as integers where the tool's schema says so.

    A table gives an argument one type in all rows, so one row's 0.5 makes another's 3 into 3.0.
    """
    function = call["function"]
    definitions = (tool.get("function", tool) for tool in tools)
    schema = next((tool.get("parameters") for tool in definitions if tool["name"] == function["name"]), None)
    return call | {"function": function | {"arguments": _typed(function["arguments"], schema)}}


def _alternatives(schema: Any) -> list[Json]:
    if not isinstance(schema, dict):
        return []
    listed = schema.get("anyOf") or schema.get("oneOf")
    return [schema, *(one for entry in (listed if isinstance(listed, list) else ()) for one in _alternatives(entry))]


def _wants_integer(schema: Any) -> bool:
    stated = [one.get("type") for one in _alternatives(schema)]
    types = [name for entry in stated for name in (entry if isinstance(entry, list) else [entry])]
    return ("integer" in types or "int" in types) and "number" not in types


def _typed(value: Any, schema: Any) -> Any:
    if isinstance(value, float):
        return int(value) if value.is_integer() and _wants_integer(schema) else value
    if isinstance(value, list):
        items = next((one["items"] for one in _alternatives(schema) if "items" in one), None)
        return [_typed(entry, items) for entry in value]
    if isinstance(value, dict):
        return {key: _typed(entry, _property(schema, key)) for key, entry in value.items()}
    if not (value is None or isinstance(value, str | int)):  # Arrow reads "2025-01-31" as a time, for one
        raise UserError(f"a tool call's argument is {value!r:.60}, which JSON cannot hold; store `arguments` as text")
    return value


def _property(schema: Any, key: str) -> Any:
    for one in _alternatives(schema):
        if isinstance(properties := one.get("properties"), dict) and key in properties:
            return properties[key]
    return schema.get("additionalProperties") if isinstance(schema, dict) else None


def _with_integers(schema: Any) -> Any:
    """A schema's own numbers are widened as arguments are."""
    if isinstance(schema, list):
        return [_with_integers(entry) for entry in schema]
    if not isinstance(schema, dict):
        return schema
    restored = {key: _with_integers(value) for key, value in schema.items()}
    if _wants_integer(schema):
        restored |= {key: _typed(schema[key], schema) for key in _VALUE_KEYWORDS if key in schema}
        restored |= {"enum": _typed(schema["enum"], {"items": schema})} if "enum" in schema else {}
    return restored
