"""The reference chats are the same to the model however they are stated and stored."""

import json

import numpy as np
import pytest

from omni_jax.api.score import ScoreSettings, score
from omni_jax.errors import UserError
from omni_jax.inputs.chat import Chat
from tests.data import forms
from tests.data.forms import assert_same_inputs, model_inputs, opened, restated, write_parquet, write_tar
from tests.inputs.media import prepare, processor, row
from tests.inputs.templates import REASONING_TEMPLATE, with_template
from tests.support import CHATS, CHECKPOINT, REFERENCE, read_jsonl, write_jsonl

PICTURE, OTHER = (str(REFERENCE / f"media/{name}.png") for name in (0, 4))


@pytest.fixture(scope="module")
def reference():
    return {example.id: model_inputs(example) for example in opened(CHATS)}


def assert_is_reference(dataset, reference):
    assert len(dataset) == len(reference)
    for example, expected in zip(dataset, reference.values(), strict=True):
        assert_same_inputs(example, expected)


@pytest.mark.parametrize("layout", forms.LAYOUTS)
def test_every_layout_gives_the_reference_inputs(tmp_path, reference, layout):
    assert_is_reference(opened(write_jsonl(tmp_path / "a.jsonl", restated(layout))), reference)


@pytest.mark.parametrize("layout", [forms.openai, forms.tagged])
@pytest.mark.parametrize("suffix", forms.WRITERS)
def test_every_container_gives_the_reference_inputs(tmp_path, reference, suffix, layout):
    dataset = opened(forms.WRITERS[suffix](tmp_path / f"a.{suffix}", restated(layout)))
    assert_is_reference(dataset, reference)
    assert [dataset.chat(at).id for at in range(len(dataset))] == list(reference)


def test_media_embedded_in_parquet_give_the_reference_inputs(tmp_path, reference):
    assert_is_reference(opened(write_parquet(tmp_path / "a.parquet", restated(forms.embedded))), reference)


@pytest.mark.slow
def test_media_embedded_in_parquet_give_the_reference_scores(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", restated(forms.embedded))
    scored = score(ScoreSettings(model=str(CHECKPOINT), data=str(path), batch_size=1, max_buckets=1))
    for got, want in zip(scored, read_jsonl(REFERENCE / "expected.jsonl"), strict=True):
        assert (got["id"], got["token_ids"]) == (want["id"], want["token_ids"])
        np.testing.assert_allclose(got["logprobs"][1:], want["logprobs"][1:], rtol=0, atol=2e-3)


@pytest.mark.parametrize("named", [True, False])
def test_media_in_shards_give_the_reference_inputs(tmp_path, reference, named):
    files = {}
    for key, chat in enumerate(read_jsonl(CHATS)):
        paths = [path for column in forms.columns(chat, lambda path: path).values() for path in column]
        names = {path: f"{key}.{9 + at}{path.suffix}" for at, path in enumerate(paths)}
        files |= {f"part/{names[path]}": path.read_bytes() for path in reversed(paths)}
        messages = forms.bare_parts(chat)["messages"]
        if named:
            messages = forms.with_parts(chat, lambda kind, path, names=names: {"type": kind, kind: names[path]})
        elif chat["id"].endswith("-audio"):  # as in Energon's shards, no part stands for the sound
            messages[0]["content"].remove({"type": "audio"})
        files[f"part/{key}.conversation.json"] = messages
    assert_is_reference(opened(write_tar(tmp_path / "a.tar", files)), reference)


def test_media_in_tars_beside_the_rows_are_found_by_name(tmp_path, reference):
    write_tar(tmp_path / "media/0.tar", {path.name: path.read_bytes() for path in (REFERENCE / "media").iterdir()})
    (tmp_path / "a.jsonl").write_text(CHATS.read_text().replace("media/", ""))
    assert_is_reference(opened(tmp_path), reference)
    write_tar(tmp_path / "media/1.tar", {"0.png": b""})
    with pytest.raises(UserError, match=r"line 4: .*0\.png could be .*0\.tar or .*1\.tar"):
        opened(tmp_path / "a.jsonl", need_targets=False)


def chat(fields, folder=REFERENCE):
    return Chat.from_json(fields, folder)


def sharegpt(*values, **fields):
    turns = [{"from": ("human", "gpt")[at % 2], "value": value} for at, value in enumerate(values)]
    return {"conversations": turns} | fields


def test_tags_stay_where_they_were_put_and_take_media_in_order():
    example = prepare(sharegpt("first <image> then <image>!", "a <image>", images=[OTHER, PICTURE]))
    assert [str(span.item.source) for span in example.spans] == [OTHER, PICTURE]
    assert "user\nfirst <img></img> then <img></img>!<|im_end|>" in processor().decode(
        example.token_ids[example.token_ids != 18]
    )


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (sharegpt("<image><image>", "a", image=PICTURE), "2 <image> tags for 1 image"),
        (sharegpt("what", "a", image=PICTURE), "0 <image> tags for 1 image"),
        (sharegpt("<video>", "a"), "1 <video> tags for 0 video"),
        ({"messages": [{"role": "user", "content": "<image>"}], "images": []}, "1 <image> tags for 0 image"),
        ({"conversations": [{"from": "narrator", "value": "a"}]}, "the role 'narrator'"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "image 1, but the row has 0"),
        ({"prompt": [{"type": "image"}], "images": [PICTURE, OTHER]}, "no part stands for 1"),
        ({"prompt": "a", "image": {"width": 3}}, "must be a path"),
        ({"prompt": "a", "image": "data:image/png;base64,abcde"}, "not valid base64"),
        ({"prompt": "a", "images": [PICTURE], "image": OTHER}, "`images` and `image` hold different files"),
        ({"image": PICTURE, "ground_truth": "{}"}, "neither `gt_parse`"),
        ({"caption": "a", "label": 1}, "its fields are caption, label"),
    ],
)
def test_a_row_that_could_be_misread_is_refused(fields, cause):
    with pytest.raises(UserError, match=cause):
        chat(fields)


@pytest.mark.parametrize(
    "fields",
    [
        {"instruction": "add", "input": "2 and 2", "output": "4"},
        {"question": "add\n2 and 2", "answer": 4},
        {"prompt": "add\n2 and 2", "chosen": row("", "4")["messages"][1:], "rejected": "5"},
        {"texts": [{"user": "add\n2 and 2", "assistant": "4", "source": "x"}]},
        {"messages": json.dumps(row("add\n2 and 2", "4")["messages"])},
    ],
)
def test_single_exchanges_are_recognised(fields):
    assert chat(fields) == chat(row("add\n2 and 2", "4"))


def test_tools_and_calls_survive_sharegpt_and_arrow(tmp_path):
    def exchange(**arguments):
        call = {"type": "function", "function": {"name": "gauge", "arguments": arguments}}
        messages = [{"role": "system", "content": "be brief"}, {"role": "user", "content": "measure"}]
        messages += [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "3"}]
        return {
            "id": 0,
            "messages": messages,
            "tools": [{"name": "gauge", "parameters": dict.fromkeys(arguments, "x")}],
        }

    rows = [exchange(unit="bar"), exchange(depth=3)]
    table = opened(write_parquet(tmp_path / "a.parquet", rows), with_template(REASONING_TEMPLATE))
    assert [table.chat(0), table.chat(1)] == [chat(fields) for fields in rows]
    turns = {"human": "measure", "function_call": '{"name": "gauge", "arguments": {"unit": "bar"}}', "observation": "3"}
    fields = {"conversations": [{"from": name, "value": value} for name, value in turns.items()]}
    assert chat(fields | {"system": "be brief", "tools": json.dumps(rows[0]["tools"])}) == chat(rows[0])


def test_a_cord_receipt_becomes_tagged_fields():
    parse = {"menu": [{"nm": "TEA", "price": "4"}, {"nm": "BUN", "price": "3"}], "total": {"total_price": "7"}}
    target = (
        "<s_total><s_total_price>7</s_total_price></s_total><s_menu><s_price>4</s_price><s_nm>TEA</s_nm><sep/>"
        "<s_price>3</s_price><s_nm>BUN</s_nm></s_menu>"
    )
    for truth in ({"gt_parse": parse}, {"gt_parses": [parse]}):
        receipt = chat({"image": {"bytes": b"scan", "path": None}, "ground_truth": json.dumps(truth)})
        assert receipt == chat(row("Describe this image.", target, image=b"scan"))


def test_a_valor_question_finds_its_clip_once_that_is_there(tmp_path):
    question = {"video_id": "a_B-1", "question": "What rings?", "options": ["dog", "bell"], "correct_answer_idx": 1}
    path = forms.write_array(tmp_path / "combined_dataset_train_flattened.json", [question])
    with pytest.raises(UserError, match=r"line 2, row 1: .* no clips of the video 'a_B-1'"):
        opened(path)
    files = {"videos/a_B-1_30.000_40.000.mp4": "42.mkv", "audio/a_B-1_30.000_40.000.wav": "43.wav"}
    for name, original in (files | {"videos/a_B-1_2_0.000_10.000.mp4": "35.mkv"}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).symlink_to(REFERENCE / "media" / original)
    text = "What rings?\nA. dog\nB. bell\nAnswer with the option's letter."
    expected = prepare(row(text, "B", video="media/42.mkv", audio="media/43.wav"))
    assert_same_inputs(opened(tmp_path)[0], model_inputs(expected))
    assert opened(path, need_targets=False, generation_prompt=True).chat(0).row == question | {"answer": "B"}


def test_a_prompt_is_asked_without_its_reply(tmp_path):
    asked, plain = (
        opened(path, need_targets=False, generation_prompt=True) for path in (CHATS, REFERENCE / "prompts.jsonl")
    )
    assert [example.token_ids.tolist() for example in asked] == [example.token_ids.tolist() for example in plain]
    assert chat(row(answer="<think>hm</think> 4")).as_prompt().row["answer"] == "4"
    assert chat(row() | {"answer": 0}).as_prompt().row["answer"] == 0
    assert "answer" not in chat(row() | {"expected_answer": "B"}).as_prompt().row
