"""Tell a row's layout from its fields, and restate it as `messages`, with `images`, `videos` and `audios` beside."""

import string
from typing import Any

from omni_jax.config import Json
from omni_jax.errors import UserError
from omni_jax.inputs.fields import expect, expect_nested, first_of, without_nulls
from omni_jax.inputs.finder import MediaFinder
from omni_jax.inputs.messages import is_reply

_PROMPTS = ("prompt", "question", "instruction")
_REPLIES = ("completion", "response", "output", "chosen")
_ADDITIONS, _CHOICES = ("input", "context"), ("choices", "options")
_CORD_PROMPT = "Describe this image."  # NeMo Automodel's, so that losses compare


def restate(raw: Json, finder: MediaFinder) -> Json:
    row = without_nulls(raw)
    if turns := row.get("messages") or row.get("conversations") or row.get("conversation"):
        row["messages"] = expect_nested(turns, list, "`messages`")
        if row["messages"] and not is_reply(row["messages"][-1]):  # here `answer` is only for rewards
            row["messages"] = _with_reply(row["messages"], first_of(row, *_REPLIES))
    elif "responses_create_params" in row:
        row |= _nemo_gym(expect_nested(row["responses_create_params"], dict, "`responses_create_params`"))
    elif "texts" in row:
        pairs = [expect(pair, dict, "an entry of `texts`") for pair in expect(row["texts"], list, "`texts`")]
        row["messages"] = [_turn(role, pair.get(role)) for pair in pairs for role in ("user", "assistant")]
    elif row.keys() >= {"video_id", "question", "options"}:
        row |= _valor(row, finder)
    elif row.keys() & _PROMPTS:
        row["messages"] = _prompt_and_completion(row)
    elif row.keys() >= {"image", "ground_truth"}:
        row["messages"] = [_turn("user", _CORD_PROMPT), _turn("assistant", _cord_target(row["ground_truth"]))]
    if not row.get("messages"):
        fields = ", ".join(map(str, raw)) or "none"
        raise UserError(f"the row has no `messages`, `conversations` or `prompt`; its fields are {fields:.200}")
    return row


def _turn(role: str, content: Any) -> Json:
    return {"role": role, "content": content}


def _turns(role: str, value: Any) -> list[Any]:
    """`value` is a list of messages, one message, or the content of one."""
    listed = value if isinstance(value, list) else [value]
    if any(isinstance(entry, dict) and first_of(entry, "role", "from") for entry in listed):
        return listed
    return [_turn(role, str(value) if isinstance(value, int | float) else value)]


def _prompt_and_completion(row: Json) -> list[Any]:
    prompt = first_of(row, *_PROMPTS)
    # A `prompt` is often made from the row's other fields, and then holds them already.
    written = "\n".join(_texts(row.get("prompt", "")))
    is_made = not isinstance(prompt, str) or len(row.keys() & _PROMPTS) > 1  # else a short input may match by chance
    for name in (*_ADDITIONS, *_CHOICES):
        if all(text.strip() in (written if is_made or name in _CHOICES else "") for text in _texts(row.get(name))):
            continue
        if name in _CHOICES or not (isinstance(prompt, str) and isinstance(row[name], str | int | float)):
            raise UserError(f"the model would not see `{name}`; write it into `prompt`, or rename it to leave it out")
        prompt = f"{prompt}\n{row[name]}"
    return _with_reply(_history(row) + _turns("user", prompt), first_of(row, *_REPLIES, "answer"))


def _texts(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        return [text for entry in (value.values() if isinstance(value, dict) else value) for text in _texts(entry)]
    return [] if value is None else [str(value)]


def _history(row: Json) -> list[Any]:
    """Alpaca's earlier exchanges."""
    pairs = expect_nested(row.get("history") or [], list, "`history`")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise UserError("`history` must be a list of [question, reply] pairs")
    return [turn for question, reply in pairs for turn in (_turn("user", question), _turn("assistant", reply))]


def _with_reply(asked: list[Any], reply: Any) -> list[Any]:
    if isinstance(reply, list) and len(reply) > 1 and all(isinstance(entry, str) for entry in reply):
        raise UserError(f"the reply is a list of {len(reply)} texts, {reply!r:.60}; choose one, or join them")
    answered = [] if reply is None else _turns("assistant", reply)
    # Preference sets may repeat the prompt at the start of `chosen`.
    return answered if answered[: len(asked)] == asked else asked + answered


def _nemo_gym(request: Json) -> Json:
    turns = _turns("user", request.get("input"))
    return without_nulls({"messages": turns, "system": request.get("instructions"), "tools": request.get("tools")})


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


def _valor(row: Json, finder: MediaFinder) -> Json:
    clips = finder.clips.get(str(row["video_id"]), [])
    if len(clips) != 1:
        raise UserError(f"{finder.folder / 'videos'} has {len(clips) or 'no'} clips of the video {row['video_id']!r}")
    options = dict(zip(string.ascii_uppercase, expect(row["options"], list, "`options`"), strict=False))
    lines = [expect(row["question"], str, "`question`"), *(f"{letter}. {text}" for letter, text in options.items())]
    turns = [_turn("user", "\n".join([*lines, "Answer with the option's letter."]))]
    if (index := row.get("correct_answer_idx")) is not None:
        if index not in range(len(options)):
            raise UserError(f"`correct_answer_idx` is {index!r:.60}, and there are {len(options)} options")
        turns.append(_turn("assistant", string.ascii_uppercase[int(index)]))
    return {"messages": turns, "videos": clips, "audios": [f"audio/{clips[0].stem}.wav"]}
