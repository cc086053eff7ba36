import json
import os
import shutil

import pytest

from omni_jax.data import index
from omni_jax.data.dataset import open_dataset
from omni_jax.errors import UserError
from omni_jax.inputs.example import Limits
from omni_jax.inputs.processor import Processor
from tests.inputs.media import CONFIG, processor, row, write_image
from tests.support import CHECKPOINT, write_jsonl

LIMITS = Limits(256)


def opened(path, limits=LIMITS, **options):
    return open_dataset(path, processor(), limits, **options)


@pytest.fixture
def chats(tmp_path):
    (folder := tmp_path / "data").mkdir()
    write_image(folder / "a.png", 60, 60)
    return write_jsonl(folder / "chats.jsonl", [row(image="a.png"), row()])


def test_bom_crlf_and_blank_lines_change_nothing(tmp_path):
    lines = [
        json.dumps(row("温度\u2028a"), ensure_ascii=False),
        "",
        "  ",
        json.dumps(row() | {"id": "b"}),
        json.dumps(row()),
    ]
    (path := tmp_path / "a.jsonl").write_text("\ufeff" + "\r\n".join(lines), "utf-8")
    dataset = opened(path)
    assert [example.id for example in dataset] == [1, "b", 5]
    assert "温度\u2028a" in processor().decode(dataset[0].token_ids)


def test_bad_rows_are_named_or_skipped(tmp_path):
    rows = [row(), row(image="gone.png"), row("red " * 999), {"messages": row()["messages"][:1]}]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    path.write_text(path.read_text() + "{oops\n")
    with pytest.raises(UserError, match="4 bad rows of 5") as refusal:
        opened(path)
    dataset = opened(path, skip_bad_rows=True)
    causes = ["gone.png", "room for 256", "no assistant reply", "not valid JSON"]
    for line, (message, cause) in enumerate(zip(dataset.skipped, causes, strict=True), 2):
        assert message.startswith(f"{path}, line {line}: ") and cause in message and message in str(refusal.value)
    assert len(dataset) == 1
    assert len(opened(path, skip_bad_rows=True, need_targets=False)) == 2


@pytest.mark.parametrize(("text", "cause"), [(None, "No such file"), ("\n", "no rows"), ("[\n", "1 bad row of 1")])
def test_a_file_with_nothing_usable_is_refused(tmp_path, text, cause):
    if text:
        (tmp_path / "a.jsonl").write_text(text)
    with pytest.raises(UserError, match=cause):
        opened(tmp_path / "a.jsonl", skip_bad_rows=True)


def test_the_index_is_cached(chats, monkeypatch):
    first = opened(chats)
    monkeypatch.delattr(index, "_build")
    assert opened(chats).footprints.tolist() == first.footprints.tolist()


def test_the_cache_notices_media_limits_and_template(chats, tmp_path):
    def tokens(limits=LIMITS, using=None):
        return open_dataset(chats, using or processor(), limits).footprints[0, 0]

    small = tokens()
    write_image(chats.with_name("a.png"), 250, 250)
    assert tokens() == small + 60
    assert tokens(Limits(60)) <= 60
    shutil.copy(CHECKPOINT / "tokenizer.json", tmp_path)
    (tmp_path / "chat_template.jinja").write_text("x" + (CHECKPOINT / "chat_template.jinja").read_text())
    assert tokens(using=Processor(tmp_path, CONFIG)) == small + 61


def test_the_fingerprint_follows_content_not_place_or_time(chats):
    original = opened(chats).fingerprint
    moved = chats.parent.rename(chats.parent.with_name("moved")) / chats.name
    os.utime(moved.with_name("a.png"), (0, 0))
    assert opened(moved).fingerprint == original
    write_image(moved.with_name("a.png"), 61, 60)
    resized = opened(moved).fingerprint
    write_jsonl(moved, [row(image="a.png"), row("else")])
    assert len({original, resized, opened(moved).fingerprint}) == 3
