"""Rows as APIs and tables really write them train as their plain forms do."""

import json

import pyarrow as pa
import pytest

from omni_jax.errors import UserError
from omni_jax.inputs.messages import MAX_MESSAGES
from tests.data.forms import opened, write_parquet
from tests.data.test_rows import EXCHANGE, PICTURE, SOUND, VIDEO, call, chat, gym, messages, reply, result, seen, user
from tests.inputs.media import row
from tests.support import write_jsonl

ASK, ANSWER = user("a"), reply("b")
CITED = [{"type": "url_citation", "url": "https://example.org", "start_index": 0, "end_index": 1}]
PARSED = {
    "type": "function",
    "index": 0,
    "function": {"name": "gauge", "arguments": "{}", "parsed_arguments": {"n": 1}},
}
OFF = {"chat_template_kwargs": {"enable_thinking": False}}


def picture(**more):
    return messages(user([{"type": "image", "image": PICTURE} | more, "what"]), reply("red"))


@pytest.mark.parametrize(
    ("fields", "meant"),
    [
        (reply("b", refusal=None, audio=None, function_call=None, tool_calls=None, annotations=CITED), ANSWER),
        (reply("b", parsed={"n": 1}, finish_reason="stop", weight=""), ANSWER),
        (reply("b", type="message", id="m", model="any", stop_reason="end_turn", usage={"input_tokens": 3}), ANSWER),
        (reply("b", prompt_token_ids=[1], generation_token_ids=[2], generation_log_probs=[-1.0]), ANSWER),
        (reply([{"type": "output_text", "text": "b", "annotations": CITED, "logprobs": [{}]}], phase="final"), ANSWER),
        (reply([{"type": "text", "text": "b", "index": 0, "image_url": {"url": None}}], type="text"), ANSWER),
        (reply(None, refusal="b"), ANSWER),
        (reply([{"type": "refusal", "refusal": "b"}]), ANSWER),
        (reply(None, tool_calls=[PARSED]), reply("", tool_calls=[call()])),
        (reply("Hm.\n</think>\nb", reasoning_content="Hm."), reply("b", reasoning_content="Hm.")),
    ],
)
def test_what_an_api_adds_to_a_reply_changes_nothing(fields, meant):
    assert chat(messages(ASK, fields)) == chat(messages(ASK, meant))


@pytest.mark.parametrize(
    ("fields", "meant"),
    [
        (picture(metadata={"width": 23, "height": 31, "format": "PNG", "mode": "RGB"}), row(image=PICTURE)),
        (
            messages(user([{"type": "video", "video": VIDEO, "metadata": {"video_fps": 2}}, "what"]), reply("red")),
            row(video=VIDEO),
        ),
        (messages(user([{"type": "image", "detail": "low"}, "what"]), reply("red"), image=PICTURE), row(image=PICTURE)),
        (EXCHANGE | {"system": [{"type": "text", "text": "s", "cache_control": {"a": 1}}]}, EXCHANGE | {"system": "s"}),
        (messages(ASK, {"type": "reasoning", "summary": [], "encrypted_content": "x"}, ANSWER), messages(ASK, ANSWER)),
        ({"prompt": "a ", "chosen": [{"value": "a", "from": "human"}, ANSWER]}, messages(ASK, ANSWER)),
        (
            messages(ASK, reply("", tool_calls=[call("f", "1")]), reply("", tool_calls=[call("g", "2")])),
            messages(ASK, reply("", tool_calls=[call("f", "1"), call("g", "2")])),
        ),
        (gym(ASK, metadata={"audio_paths": json.dumps([SOUND])}), gym(ASK, metadata={"audio_path": SOUND})),
        *(
            (fields, messages(ASK) | OFF)
            for fields in (
                messages(ASK, extra_body=OFF),
                gym(ASK, **OFF),
                gym(ASK, extra_body=OFF),
                gym(ASK, metadata={"extra_body": json.dumps(OFF)}),
                gym(ASK, metadata={"enable_thinking": "false"}),
                gym(ASK) | {"enable_thinking": False},
            )
        ),
    ],
)
def test_other_spellings_of_a_row_give_the_same_chat(fields, meant):
    assert chat(fields) == chat(meant) and not chat(fields).unused


def test_a_results_id_outranks_its_name():
    calls = reply("", tool_calls=[call("f", "1"), call("g", "2")])
    results = [result("two", tool_call_id="2", name="functions.g"), result("one", tool_call_id="1")]
    assert [turn["content"] for turn in chat(messages(ASK, calls, *results)).messages[2:]] == ["one", "two"]


def test_think_tags_that_an_earlier_reply_quotes_stay():
    assert seen(messages(ASK, reply("Use <think> and </think>."), ASK, ANSWER))[1][0].endswith("<think> and </think>.")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (messages(ASK, reply("b", finish_reason="length")), "may be cut short"),
        (messages(ASK, reply("b", stop_reason="max_tokens")), "may be cut short"),
        (picture(metadata={"crop": [0, 0, 4, 4]}), "`metadata.crop`"),
        (picture(annotations=[{"box": [0, 0, 4, 4]}]), "the image has `annotations`"),
        (messages(ASK, reply("<think>c</think>", loss=False), ANSWER), "another weight"),
        (messages(ASK, ANSWER, {"type": "function_call", "name": "f", "weight": 0}), "another weight"),
        (
            messages(ASK, reply("", tool_calls=[call("f", "1"), call("g", "2")]), result("c", tool_call_id="2")),
            "'f' has no result",
        ),
        (messages(ASK, result({"degrees": 3})), "write data as a string of JSON"),
        (EXCHANGE | {"tool_calls": [call()]}, "would not see `tool_calls`"),
        (EXCHANGE | {"files": [{"type": "image_url", "image_url": {"url": "https://example.org/7"}}]}, "holds media"),
        (EXCHANGE | {"label": "Undesirable"}, "not to learn"),
        (EXCHANGE | {"kto_tag": -1}, "not to learn"),
        ({"texts": [{"user": "a", "assistant": "b"}], "label": False}, "not to learn"),
        ({"system": "Be brief.", "prompt": "", "completion": "b"}, "the question is empty"),
        (messages(ANSWER, prompt="a"), "would not see `prompt`"),
        ({"prompt": "c", "chosen": [ASK, ANSWER]}, "not the row's prompt"),
        (gym(ASK, prompt={"id": "stored"}), "only a server can look up"),
        (messages(ASK, chat_template_kwargs={"thinking": False}), "does not read `thinking`"),
        (messages(user("a", name="Ann")), "--ignore_fields as messages.name"),
        (messages(*[ASK] * (MAX_MESSAGES + 1)), "65,537 messages, and the limit is 65,536"),
    ],
)
def test_what_would_change_the_meaning_is_refused(fields, cause):
    with pytest.raises(UserError, match=cause):
        seen(fields)


def test_a_field_is_ignored_within_json_that_is_kept_as_text():
    fields = {"messages": json.dumps([user("[1]", sent=3), ANSWER])}
    assert chat(fields, ignore_fields=["messages.sent"]) == chat(messages(user("[1]"), ANSWER))


def calling(parameters, **arguments):
    tool = {"type": "function", "function": {"name": "gauge", "parameters": parameters}}
    return messages(ASK, reply("", tool_calls=[call(**arguments)]), tools=[tool])


def test_json_that_passed_through_a_table_trains_as_it_did_before():
    number, text = {"type": "integer", "minimum": 1}, {"type": "string", "description": "Where."}
    rows = [
        calling({"properties": {"n": number, "to": text}}, n=3),
        calling({"properties": {"n": {"type": "number", "minimum": 0.5}, "to": text}}, n=0.5, to="left"),
        calling({"properties": {"default": text}}, default="x"),
    ]
    filled = pa.Table.from_pylist(rows).to_pylist()
    assert filled != rows and list(map(seen, filled)) == list(map(seen, rows))


@pytest.mark.parametrize(
    "parameters",
    [
        {"properties": {"n": {"type": ["integer", "null"]}}},
        {"properties": {"n": {"anyOf": [{"type": "integer"}, {"type": "null"}]}}},
        {"properties": {"n": {"type": "integer", "default": None}}},
        {"properties": {"n": {"type": "integer"}}, "required": ["n"]},
        {"type": "object"},
    ],
)
def test_a_null_that_may_be_meant_stays(parameters):
    assert seen(calling(parameters, n=None))[1] == ["<tool_call>gauge n=None</tool_call>"]


def test_arguments_that_are_text_stay_as_they_are_written():
    fields = calling({"properties": {"n": {"type": "integer"}, "to": {"type": "string"}}})
    written = {"n": 3.0, "to": None}
    for calls in ([{"name": "gauge", "arguments": json.dumps(written)}], json.dumps([call(**written)])):
        fields["messages"][1]["tool_calls"] = calls
        assert seen(fields)[1] == ["<tool_call>gauge n=3.0 to=None</tool_call>"]


def test_a_schemas_references_are_followed():
    node = {"properties": {"n": {"type": "integer"}, "next": {"$ref": "#/$defs/Node"}}}
    parameters = {"properties": {"at": {"allOf": [{"$ref": "#/$defs/Node"}]}}, "$defs": {"Node": node}}
    assert seen(calling(parameters, at={"next": {"n": 3.0}}))[1] == [
        "<tool_call>gauge at={'next': {'n': 3}}</tool_call>"
    ]


def test_nan_in_a_table_is_an_empty_cell(tmp_path):
    rows = [{"question": "a", "answer": answer} for answer in (0.5, float("nan"))]
    dataset = opened(write_parquet(tmp_path / "a.parquet", rows), skip_bad_rows=True)
    assert len(dataset) == 1 and "no assistant reply" in dataset.skipped[0]


def test_infinity_is_no_empty_cell(tmp_path):
    with pytest.raises(UserError, match="`weight` is -inf"):
        opened(write_jsonl(tmp_path / "a.jsonl", [messages(ASK, reply("b", weight=float("-inf")))]))
