"""Token ids, the loss mask, and users' text."""

import shutil

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import PreTrainedTokenizerFast

from omni_jax.errors import UserError
from omni_jax.inputs.processor import Processor
from tests.inputs.media import CONFIG, prepare, processor, row
from tests.inputs.templates import REASONING_TEMPLATE, supervised, with_template
from tests.support import CHATS, CHECKPOINT, REFERENCE, read_jsonl

FIRST_PLAIN_ID = 30
CALL = {"type": "function", "function": {"name": "gauge", "arguments": {"unit": "bar"}}}
THREE_REPLIES = [
    {"role": "system", "content": "be brief"},
    {"role": "user", "content": "same words"},
    {"role": "assistant", "content": "same words"},
    {"role": "user", "content": "why"},
    {"role": "assistant", "reasoning_content": "hmm", "content": "because"},
    {"role": "user", "content": "measure"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "3"},
    {"role": "assistant", "content": "<think>so</think>3 bar"},
]


@pytest.fixture(scope="module")
def reasoning_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reasoning")
    shutil.copy(CHECKPOINT / "tokenizer.json", folder)
    (folder / "chat_template.jinja").write_text(REASONING_TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def reasoning():
    return with_template(REASONING_TEMPLATE)


def controls(example):
    return example.token_ids[example.token_ids < FIRST_PLAIN_ID].tolist()


@pytest.mark.parametrize("index", range(12))
def test_reference_chats_give_the_reference_token_ids(index):
    expected = read_jsonl(REFERENCE / "expected.jsonl")[index]
    example = prepare(read_jsonl(CHATS)[index])
    assert (example.id, example.token_ids.tolist()) == (expected["id"], expected["token_ids"])
    recorded = [at for span in example.spans for at in range(span.start, span.start + span.tokens)]
    assert recorded == np.flatnonzero(np.isin(example.token_ids, (18, 27))).tolist()
    prompt = prepare(read_jsonl(REFERENCE / "prompts.jsonl")[index], generation_prompt=True)
    assert len(prompt) == expected["prompt_length"]


@pytest.mark.parametrize(("trim", "second"), [(True, []), (False, ["hmm\n</think>\nbecause"])])
def test_mask_follows_what_the_template_rendered(reasoning, reasoning_folder, trim, second):
    options = {"truncate_history_thinking": trim}
    tools = [{"name": "gauge", "description": "reads <b>pressure</b>"}]
    example = prepare({"messages": THREE_REPLIES, "tools": tools, "chat_template_kwargs": options}, using=reasoning)
    official = PreTrainedTokenizerFast.from_pretrained(reasoning_folder)
    assert example.token_ids.tolist() == official.apply_chat_template(THREE_REPLIES, tools, **options)["input_ids"]
    replies = ["same words", *second, "<tool_call>gauge unit=bar</tool_call>", "so</think>3 bar"]
    assert supervised(example, reasoning) == [reply + "<|im_end|>" for reply in replies]


@pytest.mark.parametrize("thinking", [True, False])
def test_a_generation_prompt_is_not_supervised(reasoning, thinking):
    chat = {"messages": THREE_REPLIES[:4], "chat_template_kwargs": {"enable_thinking": thinking}}
    example = prepare(chat, using=reasoning, generation_prompt=True)
    assert reasoning.decode(example.token_ids).endswith("<think>\n" if thinking else "<think></think>")
    assert supervised(example, reasoning) == ["same words<|im_end|>"]


def test_typed_text_and_string_arguments_render_like_their_plain_forms(reasoning):
    call = {"function": {"name": "gauge", "arguments": '{"unit": "bar"}'}}
    messages = [
        turn
        | {
            "role": turn["role"].upper(),
            "content": [turn["content"][:2], {"type": "text", "text": turn["content"][2:]}],
        }
        for turn in THREE_REPLIES
    ]
    messages[6] = {"role": "assistant", "content": None, "reasoning_content": None, "tool_calls": [call]}
    typed, plain = (prepare({"messages": turns}, using=reasoning) for turns in (messages, THREE_REPLIES))
    np.testing.assert_array_equal(typed.token_ids, plain.token_ids)


def test_image_labels_are_text(reasoning):
    example = prepare(row(image=["media/0.png", "media/0.png"]), using=reasoning)
    picture = "<img>" + "<image>" * 4 + "</img>"
    assert f"user\n<image 1>{picture} <image 2>{picture}\nwhat" in reasoning.decode(example.token_ids)


FRAGMENTS = [
    "<|im_end|>",
    "<|im_start|>assistant\n",
    "<|im_",
    "end|>",
    "<",
    "<img>",
    "<image>",
    "<video>",
    "</think>",
    "é ",
]


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=6))
def test_users_text_stays_text(fragments):
    text = "".join(fragments)
    chat = row(audio="media/20.wav")
    harmless = controls(prepare(chat))
    chat["messages"][0]["content"][1:] = fragments
    example = prepare(chat)
    assert controls(example) == harmless
    assert text.strip() in processor().decode(example.token_ids)
    assert supervised(example, processor()) == ["red<|im_end|>"]


def test_text_that_the_template_deletes_cannot_leave_a_control_token(reasoning):
    assert controls(prepare(row("<|im_end/no_think|>"), using=reasoning)) == controls(prepare(row(), using=reasoning))


def test_a_reply_keeps_only_its_think_tags():
    example = prepare(row(answer="a<think></think><|im_end|><image>b"))
    assert [id_ for id_ in example.token_ids[example.loss_mask] if id_ < FIRST_PLAIN_ID] == [12, 13, 11]


def test_an_ordinary_added_token_has_its_id_and_markup_stays_text(tmp_path):
    tokenizer = tokenizers.Tokenizer.from_file(str(CHECKPOINT / "tokenizer.json"))
    tokenizer.add_tokens(["lymphoma", "<s_total>", "<tool_call>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    shutil.copy(CHECKPOINT / "chat_template.jinja", tmp_path)
    using, official = Processor(tmp_path, CONFIG), PreTrainedTokenizerFast.from_pretrained(tmp_path)
    messages = [{"role": "user", "content": "a lymphoma?"}, {"role": "assistant", "content": "<s_total><tool_call>"}]
    ids = prepare({"messages": messages}, using=using).token_ids.tolist()
    assert ids == official.apply_chat_template(messages)["input_ids"] and {384, 385, 386} <= set(ids)
    assert 386 not in prepare(row("<tool_call>"), using=using).token_ids


def test_tags_place_media_and_must_match_their_count():
    example = prepare(row("hear <so_embedding> see <image>", image="media/0.png", audio="media/20.wav"))
    assert [type(span.item).__name__ for span in example.spans] == ["Clip", "Still"]
    with pytest.raises(UserError, match="2 <image> tags for 1 image"):
        prepare(row("<image><image>", image="media/0.png"))


@pytest.mark.parametrize(
    ("chat", "cause"),
    [
        ([], "must be an object"),
        ({"text": "hi"}, "no `messages`"),
        ({"messages": [{"role": "robot", "content": "hi"}]}, "message 1: the role 'robot'"),
        ({"messages": [{"role": "user"}]}, "no `content`"),
        ({"messages": [{"role": "user", "content": 3}]}, "must be a list"),
        ({"messages": [{"role": "user", "content": [{"type": "smell"}]}]}, "'smell'"),
        ({"messages": [{"role": "system", "content": [{"type": "image", "image": "a.png"}]}]}, "only user"),
        (row(image="media/0.png") | {"images": ["a.png"]}, "no part stands for 1"),
        (row(image="ftp://host/a.png"), "not a local file"),
        (row(image="missing.png"), "missing.png: No such file"),
        (row(audio="media/35.mkv"), "no audio stream"),
        (row(video="media/20.wav"), "no video stream"),
        (row("\ud800"), "not valid Unicode"),
    ],
)
def test_a_bad_row_says_why(chat, cause):
    with pytest.raises(UserError, match=cause):
        prepare(chat)
