"""The chat template's options, wherever a row or a request states them."""

from omni_jax.config import Json
from omni_jax.errors import UserError
from omni_jax.inputs.fields import as_switch, expect_nested, without_nulls

THINKING_OPTIONS = ("enable_thinking", "truncate_history_thinking")


def take_options(fields: Json) -> Json:
    options: Json = {}
    if extra := fields.get("extra_body"):  # where OpenAI's client takes a server's own settings
        fields["extra_body"] = without_nulls(expect_nested(extra, dict, "`extra_body`"))
        options |= take_options(fields["extra_body"])
    if (thinking := fields.pop("enable_thinking", None)) not in (None, ""):
        options["enable_thinking"] = thinking
    if stated := fields.pop("chat_template_kwargs", None):
        options |= without_nulls(expect_nested(stated, dict, "`chat_template_kwargs`"))
    for name in THINKING_OPTIONS:
        if name in options:
            if (switch := as_switch(options[name])) is None:
                raise UserError(f"`{name}` must be true or false, not {options[name]!r:.60}")
            options[name] = switch  # to a template, "false" is true
    return options
