import json
import os
import shutil
from pathlib import Path

import pytest

from omni_jax.data import contents, index
from omni_jax.data.dataset import open_dataset
from omni_jax.errors import UserError
from omni_jax.inputs import processor as processing
from omni_jax.inputs.example import Limits
from omni_jax.inputs.processor import Processor
from omni_jax.inputs.template import MAX_CHARACTERS
from tests.data.forms import write_parquet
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


def test_a_change_of_the_reader_moves_the_cache_key(tmp_path, monkeypatch):
    for module in (index, processing):
        shutil.copytree(Path(module.__file__).parent, folder := tmp_path / module.__name__)
        monkeypatch.setattr(module, "__file__", str(folder / "any.py"))

    def key():
        return index._own_code.__wrapped__(), Processor(CHECKPOINT, CONFIG).fingerprint

    keys = [key()]
    for module, name in ((index, "parquet.py"), (processing, "messages.py")):
        Path(module.__file__).with_name(name).write_text("")
        keys.append(key())
    assert len(set(keys)) == 3


@pytest.mark.parametrize("damage", [lambda _: b"", lambda data: data[: len(data) // 2], lambda data: bytes(len(data))])
def test_a_damaged_cache_is_rebuilt(tmp_path, monkeypatch, damage):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    path = write_parquet(tmp_path / "a.parquet", [{"prompt": "a " * count, "output": "b"} for count in range(1, 12)])
    expected = [example.token_ids.tolist() for example in opened(path)]
    cached = list(tmp_path.glob("cache/omni_jax/*/*"))
    assert len(cached) == 2  # the index, and the unpacked table
    for file in cached:
        data = damage(file.read_bytes())
        file.unlink()
        file.write_bytes(data)
    assert [example.token_ids.tolist() for example in opened(path)] == expected


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def test_the_contents_survive_a_copy_and_name_what_changed(chats, tmp_path):
    write_image(chats.with_name("b.bmp"), 300, 300)
    write_jsonl(chats, [row(image="a.png"), row(image="b.bmp")])
    original = opened(chats)
    recorded = json.loads(json.dumps(original.contents))
    copy = shutil.copytree(chats.parent, tmp_path / "copy", copy_function=shutil.copyfile) / chats.name
    assert opened(copy).changes_since(recorded) == []
    assert "--ignore_fields" in opened(copy, ignore_fields=["system"]).changes_since(recorded)[0]
    flip_a_byte(picture := copy.with_name("b.bmp"))
    assert opened(copy).fingerprint == original.fingerprint
    assert opened(copy).changes_since(recorded) == [f"the media in {picture}"]
    copy.write_text(copy.read_text().replace("red", "tan"))
    assert opened(copy).changes_since(recorded) == [f"the rows in {copy}"]


def test_of_many_large_media_only_stretches_are_read_and_a_group_is_named(tmp_path, monkeypatch):
    for name, value in {"_READ_BYTES": 2**16, "_GROUPS": 2}.items():
        monkeypatch.setattr(contents, name, value)
    pictures = [write_image(tmp_path / f"{at}.bmp", 200, 200) for at in range(4)]
    path = write_jsonl(tmp_path / "a.jsonl", [row(image=picture) for picture in pictures])
    recorded = opened(path).contents
    flip_a_byte(pictures[0])  # between two stretches
    write_image(pictures[3], 200, 200, seed=1)
    assert opened(path).changes_since(recorded) == [
        f"the media in one of the 2 files from {pictures[2]} to {pictures[3]}"
    ]


def test_a_dataset_knows_its_files_under_any_name(chats, tmp_path):
    (tmp_path / "link").hardlink_to(chats.with_name("a.png"))
    shutil.copy(chats.with_name("a.png"), tmp_path / "copy")
    assert [opened(chats).reads(path) for path in (chats, tmp_path / "link", tmp_path / "copy")] == [True, True, False]


def test_a_huge_line_is_a_bad_row_and_is_never_held(tmp_path):
    with (path := tmp_path / "a.jsonl").open("w") as file:
        file.writelines(['{"prompt": "', *["a " * 500_000] * 100, '"}\n', json.dumps(row()), "\n"])
        file.write(json.dumps(row("a" * (MAX_CHARACTERS + 1))))
    dataset = opened(path, skip_bad_rows=True)
    assert [example.id for example in dataset] == [2]
    assert "line 1: the row has 100,000,015 bytes, and the limit is 67,108,864" in dataset.skipped[0]
    assert "line 3: its text has 8,388,609 characters" in dataset.skipped[1]


@pytest.mark.parametrize("depth", [2000, 200_000])
@pytest.mark.parametrize(
    "form", ["DEEP", '[{"prompt": "a", "completion": "b", "notes": DEEP}]', '{"mixture": DEEP}', '{"prompt": DEEP}']
)
def test_json_that_is_nested_too_deeply_gets_one_line(tmp_path, form, depth):
    (path := tmp_path / "a.json").write_text(form.replace("DEEP", "[" * depth + "]" * depth))
    with pytest.raises(UserError, match=r"a\.json.*(too deeply|must be an object)") as refusal:
        opened(path)
    assert len(str(refusal.value)) < 500
