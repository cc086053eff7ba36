"""Tell a row's layout from its fields, and take its messages out of it. What stays in the row has not been read."""

import string
from typing import Any, NamedTuple

from omni_jax.config import Json
from omni_jax.errors import UserError
from omni_jax.inputs.fields import (
    LEAVE_OUT,
    expect,
    expect_nested,
    first_of,
    refuse_rest,
    take,
    take_first,
    without_nulls,
)
from omni_jax.inputs.finder import MediaFinder
from omni_jax.inputs.messages import is_reply, role_of
from omni_jax.inputs.options import take_options
from omni_jax.inputs.tools import as_tool

_CHATS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "question", "instruction")
_REPLIES = ("completion", "response", "output", "chosen")
_ADDITIONS, _CHOICES = ("input", "context"), ("choices", "options")
_VERDICTS = ("label", "kto_tag", "desirable", "weight", "loss_weight", "loss_scale")  # on the row's reply
_SWITCHES = ("train", "training", "loss")  # verdicts only as false: a `loss` of 0 may be a metric
_REFUSALS = ("false", "undesirable")
_LOW_CLASSES = ("0", "0.0", "-1", "-1.0", "bad", "rejected")  # as a `label`, these may also be the right answer
_GYM = "responses_create_params"
_GYM_SOUNDS = ("audio_data", "audio_path", "audio_paths", "audio_url")
LAYOUT_KEYS = frozenset((*_CHATS, *_PROMPTS, _GYM, "texts", "query", "ground_truth"))  # every row has one of these
_CORD_PROMPT = "Describe this image."  # NeMo Automodel's, so that losses compare


class Layout(NamedTuple):
    messages: list[Any]
    prompt_length: int = 0  # replies among so many messages are context
    uses_tags: bool = False  # media always need their tags, as in ShareGPT
    settings: Json | None = None  # holds the tools and the template's options, where the row itself does not


def take_layout(row: Json, finder: MediaFinder) -> Layout:
    """`row` has no nulls."""
    if name := next((name for name in _CHATS if row.get(name)), None):
        layout = _conversation(row, name)
    elif _GYM in row:
        layout = _nemo_gym(row)
    elif "texts" in row:
        layout = Layout(_pairs(row, "texts", expect(row.pop("texts"), list, "`texts`")))
        _require_desirable(row, classes_count=False)
    elif row.keys() >= {"video_id", "question", "options"}:
        layout = _valor(row, finder)
    elif row.keys() & _PROMPTS or "query" in row:
        layout = _prompt_and_completion(row)
    elif row.keys() >= {"image", "ground_truth"}:
        layout = Layout([_turn("user", _CORD_PROMPT), _turn("assistant", _cord_target(row.pop("ground_truth")))])
    else:
        fields = ", ".join(map(str, row)) or "none"
        raise UserError(f"the row has no `messages`, `conversations` or `prompt`; its fields are {fields:.200}")
    return layout


def _turn(role: str, content: Any) -> Json:
    return {"role": role, "content": content}


def _is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    return bool(first_of(value, "role", "from")) or value.get("type") in ("function_call", "function_call_output")


def _turns(role: str, value: Any) -> list[Any]:
    """`value` is a list of messages, one message, or the content of one."""
    listed = value if isinstance(value, list) else [value]
    if any(map(_is_message, listed)):
        return listed
    return [_turn(role, str(value) if isinstance(value, int | float) else value)]


def _conversation(row: Json, name: str) -> Layout:
    messages = expect_nested(row.pop(name), list, "`messages`")
    first = messages[0] if messages and isinstance(messages[0], dict) else {}
    if first.get("human") is not None:
        messages = _pairs(row, name, messages)
    uses_tags = any(isinstance(message, dict) and message.get("from") for message in messages)
    if messages and not is_reply(messages[-1]):  # here `answer` is only for rewards
        return _with_reply(row, messages, _REPLIES)._replace(uses_tags=uses_tags)
    _require_desirable(row, classes_count=True)
    if (unasked := row.keys() & _PROMPTS) and all(map(is_reply, messages)):
        raise UserError(f"`{name}` has only replies, and the model would not see `{min(unasked)}`; move it there")
    return Layout(messages, uses_tags=uses_tags)


def _pairs(row: Json, name: str, pairs: list[Any]) -> list[Any]:
    messages = []
    for pair in pairs:
        fields = without_nulls(expect(pair, dict, f"an entry of `{name}`"))
        if system := fields.pop("system", None):
            messages.append(_turn("system", system))
        messages += [_turn("user", take(fields, "user", "human")), _turn("assistant", fields.pop("assistant", None))]
        if "source" in fields:  # the dataset that The Cauldron took the pair from
            row[f"{name}.source"] = fields.pop("source")
        refuse_rest(fields, f"an entry of `{name}`")
    return messages


def _prompt_and_completion(row: Json) -> Layout:
    stated = [name for name in _PROMPTS if name in row] or ["query"]
    main = next((name for name in stated if row[name] != ""), stated[0])
    prompt = row.pop(main)
    # A `prompt` is often made from the row's other fields, and then holds them already.
    is_made = not isinstance(prompt, str) or len(stated) > 1  # else a short input may match by chance
    for name in (*stated, *_ADDITIONS, *_CHOICES):
        if (value := row.pop(name, None)) is None or not any(texts := _texts(value)):
            continue
        written = "\n".join(_texts(prompt)) if is_made or name in _CHOICES else ""
        if all(text in written for text in texts):
            continue
        if name not in _ADDITIONS or not (isinstance(prompt, str) and isinstance(value, str | int | float)):
            raise UserError(f"the model would not see `{name}`; write it into `{main}` or, {LEAVE_OUT}")
        prompt = f"{prompt}\n{value}"
    history, asked = _history(row), _turns("user", prompt)
    # Alpaca's history is learned, as in LLaMA-Factory. A prompt's own replies are not, as in TRL.
    layout = _with_reply(row, history + asked, (*_REPLIES, "answer"))
    return layout._replace(uses_tags=main == "query" and "</img>" in str(history + asked))


def _texts(value: Any) -> list[str]:
    """With single spaces between their words."""
    if isinstance(value, dict | list):
        return [text for entry in (value.values() if isinstance(value, dict) else value) for text in _texts(entry)]
    return [] if value is None else [" ".join(str(value).split())]


def _history(row: Json) -> list[Any]:
    """Alpaca's earlier exchanges."""
    if not (history := row.pop("history", None)):
        return []
    pairs = expect_nested(history, list, "`history`")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise UserError("`history` must be a list of [question, reply] pairs")
    exchanges = ((_turn("user", question), _turn("assistant", reply) | {"weight": 1}) for question, reply in pairs)
    return [turn for exchange in exchanges for turn in exchange]


def _with_reply(row: Json, asked: list[Any], names: tuple[str, ...]) -> Layout:
    is_unpaired = "completion" in row or "answer" not in names
    reply = take_first(row, *(name for name in names if row.get(name) != ""), *names)
    if reply is None:
        return Layout(asked)
    _require_desirable(row, classes_count=is_unpaired)
    if isinstance(reply, list) and len(reply) > 1 and all(isinstance(entry, str) for entry in reply):
        raise UserError(f"the reply is a list of {len(reply)} texts, {reply!r:.60}; choose one, or join them")
    if reply == []:
        raise UserError("the reply is an empty list")
    answered = _turns("assistant", reply)
    # Preference sets may repeat the prompt in `chosen`.
    for start in range(len(answered) - len(asked) + 1 if len(answered) > 1 else 0):
        if all(map(_says_the_same, asked, answered[start:])):
            return Layout(answered, start + len(asked))
    if role_of(answered[0]) in ("system", "user") and not is_reply(asked[-1]):
        raise UserError("the reply starts with a question, which is not the row's prompt")
    return Layout(asked + answered, len(asked))


def _says_the_same(first: Any, second: Any) -> bool:
    """Apart from white space, nulls, the spelling of keys and whether a text is a part."""

    def said(message: Json) -> list[str]:
        texts = _texts([value for key, value in message.items() if key not in ("role", "from")])
        content = message.get("content")
        for part in content if isinstance(content, list) else ():
            if isinstance(part, dict) and part.get("type") == "text":
                texts.remove("text")
        return sorted(texts)

    are_messages = isinstance(first, dict) and isinstance(second, dict)
    return are_messages and role_of(first) == role_of(second) and said(first) == said(second)


def _require_desirable(row: Json, *, classes_count: bool) -> None:
    """KTO's rows mark the replies to avoid. Outside its layouts a `label` of 0 or "bad" is just a class."""
    for name in (*_VERDICTS, *_SWITCHES):
        if name not in row:
            continue
        verdict = row[name]
        written = str(verdict).strip().lower()
        low_is_harmless = name in _SWITCHES or (name == "label" and not classes_count)
        if written in _REFUSALS or (written in _LOW_CLASSES and not low_is_harmless):
            raise UserError(
                f"its `{name}` is {verdict!r}, which marks the reply as one not to learn. "
                "If it means something else, name it in --ignore_fields"
            )


def _nemo_gym(row: Json) -> Layout:
    """The request holds all that the model is sent. The row's other fields, even `tools`, are for the verifier."""
    request = without_nulls(expect_nested(row.pop(_GYM), dict, f"`{_GYM}`"))
    metadata = without_nulls(expect_nested(request.pop("metadata", None) or {}, dict, "`metadata`"))
    if not (given := request.pop("input", None)):
        raise UserError(f"`{_GYM}.input` is empty, so the row asks nothing")
    for name in ("previous_response_id", "conversation", "prompt"):
        if request.get(name):
            raise UserError(f"the chat starts in the request's `{name}`, which only a server can look up")
    messages = _turns("user", given)
    if instructions := request.pop("instructions", None):
        messages = [_turn("system", instructions), *messages]
    if sounds := take(metadata, *_GYM_SOUNDS):
        if isinstance(sounds, str) and sounds.startswith('["'):  # a request's metadata holds only text
            sounds = expect_nested(sounds, list, "`audio_paths`")
        messages = _with_sounds(messages, sounds if isinstance(sounds, list) else [sounds])
    options = take_options(row) | take_options(request) | take_options(metadata)
    tools = [expect_nested(tool, dict, "a tool") for tool in expect_nested(request.pop("tools", []), list, "`tools`")]
    tools = [as_tool({key: value for key, value in tool.items() if key != "strict"}) for tool in tools]  # as Gym does
    for prefix, rest in ((_GYM, request), (f"{_GYM}.metadata", metadata)):
        row |= {f"{prefix}.{key}": value for key, value in rest.items()}
    prompt_length = 0 if is_reply(messages[-1]) else len(messages)
    return Layout(messages, prompt_length, settings={"tools": tools, "chat_template_kwargs": options})


def _with_sounds(messages: list[Any], sounds: list[Any]) -> list[Any]:
    """Gym puts them first in the last question."""
    parts = [{"type": "audio", "audio": sound} for sound in sounds]
    for at, message in reversed(list(enumerate(messages))):
        if isinstance(message, dict) and message.get("role") == "user":
            content = message.get("content") or []
            heard = message | {"content": parts + (content if isinstance(content, list) else [content])}
            return [*messages[:at], heard, *messages[at + 1 :]]
    return [*messages, _turn("user", parts)]


def _cord_target(ground_truth: Any) -> str:
    truth = expect_nested(ground_truth, dict, "`ground_truth`")
    # Donut's question sets list several right parses. Taking the first keeps a row the same on every host.
    parses = [truth["gt_parse"]] if truth.get("gt_parse") is not None else truth.get("gt_parses")
    if not (parses and isinstance(parses, list)):
        raise UserError("`ground_truth` has neither `gt_parse` nor `gt_parses`")
    return _tagged(parses[0])


def _tagged(value: Any) -> str:
    """Donut's spelling of JSON, with keys in Automodel's reverse order."""
    if isinstance(value, dict):
        fields = without_nulls(value)
        return "".join(f"<s_{key}>{_tagged(fields[key])}</s_{key}>" for key in sorted(fields, reverse=True))
    return "<sep/>".join(map(_tagged, value)) if isinstance(value, list) else str(value)


def _valor(row: Json, finder: MediaFinder) -> Layout:
    video = row.pop("video_id")
    if len(clips := finder.clips.get(str(video), [])) != 1:
        raise UserError(f"{finder.folder / 'videos'} has {len(clips) or 'no'} clips of the video {video!r}")
    choices = expect(row.pop("options"), list, "`options`")
    if len(choices) > len(string.ascii_uppercase):
        raise UserError(f"there are {len(choices)} options, and only {len(string.ascii_uppercase)} letters")
    options = [f"{letter}. {text}" for letter, text in zip(string.ascii_uppercase, choices, strict=False)]
    text = "\n".join([expect(row.pop("question"), str, "`question`"), *options, "Answer with the option's letter."])
    media = [{"type": "video", "video": clips[0]}, {"type": "audio", "audio": f"audio/{clips[0].stem}.wav"}]
    turns = [_turn("user", [*media, text])]
    if (index := row.pop("correct_answer_idx", None)) is not None:
        if index not in range(len(options)):
            raise UserError(f"`correct_answer_idx` is {index!r:.60}, and there are {len(options)} options")
        turns.append(_turn("assistant", string.ascii_uppercase[int(index)]))
    return Layout(turns)
