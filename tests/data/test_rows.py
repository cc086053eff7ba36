"""What a row gives reaches the model as its author meant, or the row is bad."""

import base64
import datetime
import json
import re

import pytest

from omni_jax.errors import UserError
from omni_jax.inputs.chat import Chat
from omni_jax.inputs.source import Media
from tests.data.forms import opened, write_parquet, write_tar
from tests.inputs.media import ROOMY, row
from tests.inputs.templates import REASONING_TEMPLATE, REFERENCE_TEMPLATE, TEXT_TEMPLATE, supervised, with_template
from tests.support import REFERENCE, read_jsonl, write_jsonl

FOLDER = REFERENCE.with_name("cases")
CASES = {case["id"]: case for case in read_jsonl(FOLDER / "rows.jsonl")}
PICTURE, OTHER, SOUND, VIDEO = (f"../reference/media/{name}" for name in ("0.png", "4.png", "20.wav", "35.mkv"))
BYTES = (FOLDER / PICTURE).read_bytes()
EXCHANGE = {"prompt": "what", "completion": "red"}


def chat(fields, **options):
    return Chat.from_json(CASES[fields] if isinstance(fields, str) else fields, FOLDER, **options)


def seen(fields, template=REASONING_TEMPLATE, *, as_prompt=False):
    """The text, with each picture as [picture], and the replies that are learned."""
    using, read = with_template(template), chat(fields)
    example = using.prepare(read.as_prompt() if as_prompt else read, ROOMY, generation_prompt=as_prompt)
    text = re.sub("<img>(<image>)+</img>", "[picture]", using.decode(example.token_ids))
    return text, [reply.removesuffix("<|im_end|>") for reply in supervised(example, using)]


def user(content, **more):
    return {"role": "user", "content": content} | more


def reply(content, **more):
    return {"role": "assistant", "content": content} | more


def result(content, **more):
    return {"role": "tool", "content": content} | more


def messages(*turns, **columns):
    return {"messages": list(turns)} | columns


def call(name="gauge", id_=None, **arguments):
    return {"type": "function", "id": id_, "function": {"name": name, "arguments": arguments}}


def gym(*items, **request):
    return {"responses_create_params": {"input": list(items)} | request}


def corrected(**weight):
    return messages(user("2+2?"), reply("5", **weight), user("Again."), reply("4"))


@pytest.mark.parametrize(
    ("fields", "learned"),
    [
        *((name, ["4"]) for name in ("rejected", "loss-scale", "weight-zero", "prompt-history", "type-value")),
        *((corrected(**{name: 0.0}), ["4"]) for name in ("loss_weight", "loss", "train", "training")),
        (corrected(weight=True), ["5", "4"]),
        (corrected(weight="0"), ["4"]),
        (messages(user("2+2?"), reply("5"), user("No."), chosen="4"), ["4"]),
        ({"prompt": "2+2?", "chosen": [{"role": "system", "content": "Add."}, user("2+2?"), reply("4")]}, ["4"]),
        ({"query": "b", "response": "4", "history": [["a", "3"]], "label": True}, ["3", "4"]),
        ({"conversation": [{"human": "a", "assistant": "3"}, {"human": "b", "assistant": "4"}]}, ["3", "4"]),
        ({"question": "Good?", "answer": "no", "label": 0}, ["no"]),
        (gym(user("2+2?"), reply("5"), user("No.")), []),
        ("call-parameters", ["<tool_call>valve number=3</tool_call>"]),
        (
            messages(user("a"), reply("", tool_calls=[{"name": "f", "args": {"n": 3}}])),
            ["<tool_call>f n=3</tool_call>"],
        ),
        ("early-reasoning", ["Add them.\n</think>\n4", "Again.\n</think>\n6"]),
        (messages(user("a"), {"type": "reasoning", "summary": []}, reply("4")), ["4"]),
        (messages(user("a"), {"type": "reasoning", "content": "Hm."}, reply("4")), ["Hm.\n</think>\n4"]),
        ("think-unopened", ["Add them.\n</think>\n4"]),
        (messages(user("a /no_think"), reply("b")), ["b"]),
    ],
)
def test_only_what_is_meant_is_learned(fields, learned):
    assert seen(fields)[1] == learned


def test_a_reply_that_is_not_learned_is_context_and_no_answer():
    assert seen("weight-zero")[0] == seen(corrected())[0] == seen("loss-scale")[0]
    assert "answer" not in chat(messages(user("2+2?"), reply("5", weight=0))).as_prompt().row


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ("undesirable", "`label` is False"),
        ("kto-tag", "`kto_tag` is False"),
        (row() | {"label": 0}, "`label` is 0"),
        (EXCHANGE | {"label": "False"}, "`label` is 'False'"),
        (corrected(loss_scale=2.0), "message 2: its `loss_scale` is 2.0"),
        (corrected(weight="low"), "its `weight` is 'low'"),
        (messages(user("a", train=True), reply("b")), "only replies are learned"),
        ("gym-empty", "asks nothing"),
        ({"messages": "[]"}, "list of messages is empty"),
        ({"texts": [{"user": "a", "assistant": "b", "hint": "c"}]}, "`texts` has `hint`"),
        ({"prompt": " ", "completion": "a"}, "the question is empty"),
        ("grounding", "<bbox>"),
        ({"query": "<img>a.jpg</img>Who?", "response": "b"}, "names a picture"),
        (corrected(mood="glad"), "assistant message has `mood`"),
        (corrected(value="6"), "`content` and `value` differ"),
        (corrected(status="incomplete"), "may be cut short"),
        (messages(user("a", tool_calls=[call()])), "user message has `tool_calls`"),
        (messages(user([{"type": "text", "text": "a", "image": PICTURE}])), "a text part has `image`"),
        (messages(user([{"type": "image", "image": PICTURE, "bbox": [1, 2]}])), "the image has `bbox`"),
        (messages(user([{"type": "video", "video": VIDEO, "fps": 1}])), "the video has `fps`"),
        (messages(user([{"type": "audio", "audio": SOUND, "start": 2, "end": 1}])), "span .* is empty"),
        (messages(user([{"type": "audio", "audio": SOUND, "offset": -1}])), "must be a number, 0 or more"),
        (messages(user("a"), reply("", tool_calls=[{"name": "f", "kwargs": {"n": 1}}])), "call has `kwargs`"),
        (messages(user("a"), reply("", tool_calls=[call(day=datetime.date.min)])), "JSON cannot hold"),
        (messages(user("a"), reply("", tool_calls=[call(id_="1")]), result("b", tool_call_id="2")), "does not call"),
        (messages(user("a"), reply("<think>cut")), "no </think>"),
        (messages(user("a"), reply("<think>b</think>c", reasoning="d")), "another beside it"),
        (messages(user("a"), reply("<image>"), images=[PICTURE]), "only user and tool"),
        (messages({"role": "system", "content": "a"}, user("b"), system="c"), "one `system`"),
        ({"instruction": "Be brief.", "question": "Why?", "output": "a"}, "would not see `instruction`"),
        (EXCHANGE | {"chat_template_kwargs": {"enable_thinking": "auto"}}, "true or false"),
        (EXCHANGE | {"audios": [SOUND, SOUND], "offset": 1}, "unclear what `offset`"),
        (EXCHANGE | {"pic": "absent.JPG"}, "`pic` holds media"),
        (EXCHANGE | {"photo": "https://example.org/7"}, "`photo` holds media"),
        (EXCHANGE | {"scan": {"bytes": BYTES, "path": None}}, "`scan.bytes` holds media"),
        (EXCHANGE | {"extra": [{"blob": base64.b64encode(BYTES).decode()}]}, "`extra.blob` holds media"),
        (EXCHANGE | {"speech": {"array": [0.0], "sampling_rate": 8000}}, "`speech` holds media"),
        (EXCHANGE | {"image": PICTURE, "mask": OTHER}, "`mask` holds media"),
        (EXCHANGE | {"image": BYTES, "image_2": "absent.png"}, "`image_2` holds media"),
        (row(image=PICTURE) | {"image_path": OTHER}, "`image_path` holds media"),
        (EXCHANGE | {"extra": json.dumps({"seen": [PICTURE]})}, "`extra.seen` holds media"),
        (gym(user("a"), metadata={"clip": SOUND}), "metadata.clip` holds media"),
    ],
)
def test_a_row_that_cannot_be_read_whole_is_bad(fields, cause):
    with pytest.raises(UserError, match=cause):
        chat(fields)


@pytest.mark.parametrize(
    ("fields", "template", "cause"),
    [
        ("call-dropped", REFERENCE_TEMPLATE, "leaves out the tool call of turn 2"),
        (EXCHANGE | {"tools": [{"name": "what"}]}, REFERENCE_TEMPLATE, "leaves out the tools"),
        (messages(user("a"), reply("a", reasoning="a")), TEXT_TEMPLATE, "leaves out the reasoning of turn 2"),
        (messages(user("a"), {"role": "system", "content": "a"}, reply("a")), REASONING_TEMPLATE, "text of turn 2"),
        (messages(user("a", name="Ann"), reply("b")), REASONING_TEMPLATE, "leaves out the `name` of turn 1"),
        (row("Open src/thinker.py"), REASONING_TEMPLATE, "deletes part of the text of turn 1"),
        (EXCHANGE | {"chat_template_kwargs": {"max_pixels": 9}}, REASONING_TEMPLATE, "does not read `max_pixels`"),
    ],
)
def test_whatever_the_template_drops_makes_the_row_bad(fields, template, cause):
    with pytest.raises(UserError, match=cause):
        seen(fields, template)


@pytest.mark.parametrize(
    ("fields", "unused"),
    [
        ("rejected", ["rejected"]),
        (EXCHANGE | {"id": 1, "seed": 2, "source": "web", "tags": [], "score": 0}, ["source", "score"]),
        (EXCHANGE | {"image": BYTES, "path": "0001.png", "notes": "See a.png"}, ["path", "notes"]),
        (row() | {"answer": "logo.png", "rejected_images": [PICTURE]}, ["answer", "rejected_images"]),
        (gym(user("a"), top_p=1) | {"system": "easy"}, ["system", "responses_create_params.top_p"]),
    ],
)
def test_every_other_column_is_unused(fields, unused):
    assert list(chat(fields).unused) == unused


def test_ignored_fields_are_read_as_absent_and_reach_rewards():
    fields = corrected(mood="glad") | {"label": False, "pic": PICTURE}
    read = chat(fields, ignore_fields=["label", "pic", "messages.mood"])
    assert read == chat(corrected()) and read.row == fields and not read.unused


def media(kind, name, **more):
    return Media(kind, FOLDER / name, **more)


@pytest.mark.parametrize(
    ("fields", "meant"),
    [
        ("audio-column", [media("audio", SOUND)]),
        ("image-column", [media("image", PICTURE)]),
        ("gym-audio", [media("audio", SOUND)]),
        ("audio-span", [media("audio", SOUND, start=0.1, end=0.5)]),
        ("video-span", [media("video", "four_seconds.mp4", start=2, end=3)]),
        ("frames", [media("video", PICTURE, frames=(FOLDER / PICTURE,) * 2)]),
        (EXCHANGE | {"audio_filepath": SOUND, "offset": 1, "duration": 2}, [media("audio", SOUND, start=1, end=3)]),
        (EXCHANGE | {"audio_filepath": SOUND, "duration": 2}, [media("audio", SOUND)]),
        (EXCHANGE | {"video": {"path": VIDEO, "start_time": "1.5"}}, [media("video", VIDEO, start=1.5)]),
        (
            EXCHANGE | {"videos": [VIDEO, [OTHER]]},
            [media("video", VIDEO), media("video", OTHER, frames=(FOLDER / OTHER,))],
        ),
        (
            messages(user([{"type": "video", "video": [BYTES, BYTES], "fps": 4}])),
            [Media("video", BYTES, frames=(BYTES, BYTES), frame_rate=4)],
        ),
        (messages(user([{"type": "image_url", "value": PICTURE}])), [media("image", PICTURE)]),
        (
            messages(user("<audio><image>"), image=PICTURE, audio=SOUND),
            [media("audio", SOUND), media("image", PICTURE)],
        ),
    ],
)
def test_media_are_used_as_they_are_meant(fields, meant):
    assert list(chat(fields).media) == meant


def test_gym_can_turn_thinking_off():
    assert seen("gym-thinking", as_prompt=True)[0].endswith("assistant\n<think></think>")


def test_functions_are_tools():
    fields = dict(CASES["functions"])
    fields["tools"] = [{"type": "function", "function": function} for function in fields.pop("functions")]
    assert seen("functions") == seen(fields) and "Opens a valve." in seen(fields)[0]


def test_a_picture_stays_in_its_tools_result():
    text, learned = seen("tool-screenshot")
    assert "user\nGo.<|im_end|>" in text and "<tool_response>[picture]</tool_response>" in text
    assert learned == ["<tool_call>click x=1</tool_call>", "Done."]
    typed = messages(user("Go."), result(["was ", {"type": "image", "image": PICTURE}, "<|im_end|>"]))
    assert "<tool_response>was [picture]\n<|im_end|></tool_response>" in seen(typed)[0]
    page = messages(user("<image>"), result("<image>"), images=[PICTURE])
    assert "user\n[picture]" in seen(page)[0] and "<tool_response><image></tool_response>" in seen(page)[0]


@pytest.mark.parametrize("question", [[{"type": "image"}, "Why?"], "<image>\nWhy?"])
def test_a_template_for_text_alone_is_given_text(question):
    assert "user\n[picture]\nWhy?<|im_end|>" in seen(messages(user(question), images=[PICTURE]), TEXT_TEMPLATE)[0]


def test_earlier_reasoning_that_the_template_cannot_keep_makes_its_turn_context():
    assert seen("early-reasoning", REFERENCE_TEMPLATE)[1] == ["Again.\n</think>\n6"]
    assert "Add them." not in seen("early-reasoning", as_prompt=True)[0]  # as it is served


@pytest.mark.parametrize("template", [REFERENCE_TEMPLATE, REASONING_TEMPLATE])
def test_reasoning_in_the_text_follows_one_think_tag(template):
    tagged = "<think>\nAdd them.\n</think>\n"
    for fields in (
        "think-unopened",
        *(messages(user("a"), one) for one in (reply(f"{tagged}4"), reply("4", thinking=tagged))),
    ):
        assert seen(fields, template)[0].endswith("assistant\n<think>\nAdd them.\n</think>\n4<|im_end|>\n")


def test_an_agents_trace_is_the_same_in_every_spelling():
    calls = [call("left", "a", n=1), call("right", "b", n=2)]
    flat = [one["function"] for one in calls]
    shot = {"type": "image", "image": PICTURE}
    first, last = user("Go."), reply("Done.")
    openai = [reply("Both.", reasoning_content="Hm.", tool_calls=calls)]
    openai += [result("two", tool_call_id="b"), result([shot], tool_call_id="a")]
    responses = [{"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": "Hm."}]}]
    responses += [reply([{"type": "output_text", "text": "Both.", "annotations": []}], type="message")]
    responses += [{"type": "function_call", "call_id": id_} | one for id_, one in zip("ab", flat, strict=True)]
    responses += [{"type": "function_call_output", "call_id": "a", "output": [shot]}]
    responses += [{"type": "function_call_output", "call_id": "b", "output": "two"}]
    uses = [{"type": "tool_use", "name": one["name"], "input": one["arguments"]} for one in flat]
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(BYTES).decode()}
    anthropic = [reply([{"type": "thinking", "thinking": "Hm.", "signature": "x"}, "Both.", *uses])]
    anthropic += [
        user([{"type": "tool_result", "content": one} for one in ([{"type": "image", "source": source}], "two")])
    ]
    parts = [("reasoning", "Hm."), ("text", "Both."), *(("tool_call", json.dumps(one)) for one in flat)]
    factory = [reply([{"type": kind, "value": value} for kind, value in parts]), result([shot]), result("two")]
    swift = [reply("<think>\nHm.\n</think>\n"), reply("Both.")]
    swift += [{"role": "tool_call", "content": json.dumps(one)} for one in flat]
    swift += [{"role": "tool_response", "content": content} for content in ([shot], "two")]
    text, learned = expected = seen(messages(first, *openai, last))
    assert learned == ["Hm.\n</think>\nBoth.<tool_call>left n=1</tool_call><tool_call>right n=2</tool_call>", "Done."]
    assert text.index("[picture]") < text.index("two")
    for turns in (responses, anthropic, factory, swift):
        assert seen(messages(first, *turns, last)) == expected


def test_a_class_is_learned_by_its_name():
    assert [opened(FOLDER / "class_label.parquet").chat(at).messages[-1]["content"] for at in (0, 1)] == [
        "blue",
        "green",
    ]


def test_numbers_that_arrow_widened_follow_the_tools_schema(tmp_path):
    using = with_template(REASONING_TEMPLATE)
    learned = [supervised(example, using)[0] for example in opened(FOLDER / "widened.parquet", using)]
    assert "valve n=3 to=left<" in learned[0] and "pump n=0.5 rate=2<" in learned[1]

    def nested(kind, value):
        items = {"type": "object", "properties": {"n": {"type": kind, "default": value}}}
        tool = {"name": "gauge", "parameters": {"properties": {"at": {"type": "array", "items": items}}}}
        return messages(user("a"), reply("", tool_calls=[call(at=[{"n": value}])]), tools=[tool])

    text = using.decode(
        opened(write_parquet(tmp_path / "a.parquet", [nested("integer", 3), nested("number", 0.5)]), using)[0].token_ids
    )
    assert text.count("3}") == 2 and "3.0" not in text


def test_no_member_of_a_sample_is_lost_in_silence(tmp_path):
    files = {
        "0.json": EXCHANGE,
        "0.txt": b"a caption",
        "1.json": row(image="1.a.png"),
        "1.a.png": BYTES,
        "1.b.png": BYTES,
    }
    dataset = opened(write_tar(tmp_path / "a.tar", files), skip_bad_rows=True)
    assert dataset.unused == ("*.txt",) and "but not 1.b.png" in dataset.skipped[0]


def test_a_dataset_knows_whether_it_teaches_reasoning(tmp_path):
    rows = [corrected(reasoning="Hm.", weight=0), row(answer="<think></think>a"), CASES["think-unopened"]]
    assert [opened(write_jsonl(tmp_path / "a.jsonl", [fields])).thinks for fields in rows] == [False, False, True]


@pytest.mark.parametrize("name", ["train", "training", "loss"])
def test_a_row_that_is_switched_off_is_bad_and_a_metric_of_that_name_is_not(name):
    with pytest.raises(UserError, match=f"`{name}` is False"):
        chat(messages(user("what"), reply("red"), **{name: False}))
    assert seen(messages(user("what"), reply("red"), **{name: 0.0})) == seen(EXCHANGE)


def test_chosen_may_repeat_its_prompt_as_a_part():
    chosen = [user([{"type": "text", "text": "what"}]), reply("red")]
    assert seen({"prompt": "what", "chosen": chosen}) == seen(EXCHANGE)
