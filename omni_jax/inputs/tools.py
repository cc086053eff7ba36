"""Tools and their calls, in any of their spellings, as the chat template takes them."""

from typing import Any

from omni_jax.config import Json
from omni_jax.errors import UserError
from omni_jax.inputs.fields import REPLY_BOOKKEEPING, expect, expect_nested, refuse_rest, take, without_nulls
from omni_jax.inputs.schema import restored_schema, restored_value

_CALL_TYPES = (None, "function", "function_call", "tool_call", "tool_use")
# OpenAI's two APIs and Anthropic's.
_FINISHED = {
    "status": ("completed",),
    "finish_reason": ("stop", "tool_calls", "function_call"),
    "stop_reason": ("end_turn", "tool_use", "stop_sequence"),
}
_CALL_BOOKKEEPING = (*REPLY_BOOKKEEPING, "function.parsed_arguments")


class _FromText(dict[str, Any]):
    """Arguments that were kept as text, so that no table has changed them."""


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
    if "function" in (tool := without_nulls(tool)):
        return tool | {"function": _read_tool(expect_nested(tool["function"], dict, "a tool's `function`"))}
    expect(tool.get("name"), str, "a tool's `name`")
    tool = {"parameters" if key == "input_schema" else key: value for key, value in tool.items()}  # Anthropic's
    if tool.get("parameters"):
        tool["parameters"] = restored_schema(expect_nested(tool["parameters"], dict, "a tool's `parameters`"))
    return tool


def read_calls(calls: Any) -> list[Json]:
    """`calls` is one call or a list of them, perhaps as text."""
    if is_text := isinstance(calls, str):
        calls = expect_nested(calls if calls.lstrip().startswith("[") else f"[{calls}]", list, "`tool_calls`")
    listed = [calls] if isinstance(calls, dict) else expect(calls, list, "`tool_calls`")
    return [
        read_call(without_nulls(expect_nested(call, dict, "a tool call")), is_text=is_text or isinstance(call, str))
        for call in listed
    ]


def read_call(fields: Json, *, is_text: bool = False) -> Json:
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
    stated = take_either("arguments", "parameters", "args", "input") or {}
    arguments = expect_nested(stated, dict, "a tool call's `arguments`")
    function = {"name": name, "arguments": _FromText(arguments) if is_text or isinstance(stated, str) else arguments}
    refuse_rest(fields, "a tool call", _CALL_BOOKKEEPING)
    return {"type": "function", "function": function} | ({} if id_ is None else {"id": id_})


def require_finished(fields: Json) -> None:
    for key, finished in _FINISHED.items():
        if (state := fields.pop(key, None)) and state not in finished:
            raise UserError(f"its `{key}` is {state!r:.60}, so it may be cut short")


def typed_call(call: Json, tools: tuple[Json, ...]) -> Json:
    """With its arguments as the tool's schema says."""
    function = call["function"]
    if isinstance(function["arguments"], _FromText):
        return call
    definitions = (tool.get("function", tool) for tool in tools)
    schema = next((tool.get("parameters") for tool in definitions if tool["name"] == function["name"]), None)
    return call | {"function": function | {"arguments": restored_value(function["arguments"], schema)}}
