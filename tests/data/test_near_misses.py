"""Rows and files that are nearly in a known form are read in full, or refused with the cause."""

import os
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from omni_jax.data.files import find_containers
from omni_jax.errors import UserError
from tests.data.forms import opened, write_tar
from tests.data.test_layouts import PICTURE, chat, sharegpt
from tests.inputs.media import row
from tests.support import REFERENCE, write_jsonl

EXCHANGE = {"prompt": "what", "completion": "red"}
ASKED, SOUND = row()["messages"][:1], str(REFERENCE / "media/20.wav")


@pytest.mark.parametrize(
    ("fields", "meant"),
    [
        (EXCHANGE | {"file_name": PICTURE}, row(image=PICTURE)),
        (EXCHANGE | {"file_name": SOUND}, row(audio=SOUND)),
        (EXCHANGE | {"file_name": "main.py"}, row()),
        (EXCHANGE | {"image_url": PICTURE, "audio_path": SOUND}, row(image=PICTURE, audio=SOUND)),
        (row(image=PICTURE) | {"image_path": "scans/9.png", "file_name": "0.png"}, row(image=PICTURE)),
        ({"instruction": "a", "context": "b", "response": "red"}, row("a\nb")),
        ({"prompt": "a", "input": "b", "completion": "red"}, row("a\nb")),
        (EXCHANGE | {"input": "a"}, row("what\na")),
        (EXCHANGE | {"prompt": "a b: x, y", "question": "a", "input": "b", "choices": ["x", "y"]}, row("a b: x, y")),
        (EXCHANGE | {"history": [["a", "b"]]}, sharegpt("a", "b", "what", "red")),
        ({"messages": ASKED, "completion": "red"}, row()),
        ({"messages": ASKED, "chosen": row()["messages"]}, row()),
        (sharegpt("what", chosen={"from": "gpt", "value": "red"}), row()),
        (row() | {"chosen": "blue"}, row()),
    ],
)
def test_no_part_of_a_row_is_lost(fields, meant):
    assert chat(fields) == chat(meant)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": [{"role": "user", "content": "a", "images": [PICTURE]}]}, "message 1: .* has `images`"),
        ({"question": "a", "answer": ["cat", "a cat"]}, "a list of 2 texts"),
        ({"question": "a", "choices": ["x", "y"], "answer": 1}, "would not see `choices`"),
        ({"prompt": ASKED, "input": "more"}, "would not see `input`"),
        (EXCHANGE | {"history": ["a", "b"]}, "`history` must be"),
    ],
)
def test_an_ambiguous_row_is_refused(fields, cause):
    with pytest.raises(UserError, match=cause):
        chat(fields)


def test_a_list_of_one_answer_is_a_text_for_rewards():
    assert chat({"question": "a", "answer": ["cat"]}).as_prompt().row["answer"] == "cat"


def test_nan_is_an_empty_cell(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"instruction": "what", "input": NaN, "output": "red"}')
    assert opened(path).chat(0).messages == chat(row()).messages


def test_nanosecond_times_do_not_stop_a_table(tmp_path):
    times = {"at": pa.array([10**18 + 1], pa.timestamp("ns")), "for": pa.array([1], pa.duration("ns"))}
    pq.write_table(pa.table({"prompt": ["what"], "completion": ["red"]} | times), tmp_path / "a.parquet")
    assert opened(tmp_path / "a.parquet").chat(0).row["at"].year == 2001


def test_links_and_rare_members_of_a_shard_are_read_or_refused(tmp_path):
    picture, folder = (REFERENCE / "media/0.png").read_bytes(), tmp_path / "samples"
    folder.mkdir()
    for name in ("0.png", "3.jfif", "5.xyz"):
        (folder / name).write_bytes(picture)
    (folder / "1.png").hardlink_to(folder / "0.png")
    (folder / "2.png").symlink_to("1.png")
    (folder / "4.png").symlink_to("../absent.png")
    for key in range(6):
        write_jsonl(folder / f"{key}.json", [EXCHANGE])
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        tar.add(folder, "./samples")
    dataset = opened(tmp_path / "a.tar", skip_bad_rows=True)
    assert [dataset.chat(at).media[0].source.open().read() for at in range(len(dataset))] == [picture] * 4
    assert "is a link to ../absent.png" in dataset.skipped[0] and "5.xyz is of no known kind" in dataset.skipped[1]
    assert opened(write_tar(tmp_path / "b.tar", {"0.json": row(image="0.xyz"), "0.xyz": picture})).chat(0).media


def found(base, files, name=".", split="train"):
    for file in files:
        (base / file).parent.mkdir(parents=True, exist_ok=True)
        (base / file).touch()
    return [os.path.relpath(container.path, base) for container in find_containers(name, base, split)]


@pytest.mark.parametrize(
    ("files", "name", "split", "cause"),
    [
        (["chats.jsonl", "eval.jsonl"], ".", "train", "no train split. It has: validation"),
        (["train.jsonl"], ".", "validation", "Write .*:train"),
        (["test.jsonl"], ".", "train", "Write .*:test"),
        (["a.jsonl", "b.jsonl.gz"], ".", "train", "b.jsonl.gz .* compressed"),
        (["a.tar", "b.tgz"], "*", "train", "b.tgz .* compressed"),
    ],
)
def test_a_folder_that_could_be_misread_is_refused(tmp_path, files, name, split, cause):
    with pytest.raises(UserError, match=cause):
        found(tmp_path, files, name, split)


def test_files_are_found_through_links_and_brackets(tmp_path):
    (base := tmp_path / "set[1]").mkdir()
    found(tmp_path, ["elsewhere/b.jsonl"])
    for name, target in {"linked": "../elsewhere", "loop": ".", "up": ".."}.items():
        (base / name).symlink_to(target)
    assert found(base, ["a.jsonl", "a.jsonl.gz", "images.tar.gz"]) == ["a.jsonl", "linked/b.jsonl"]
    assert found(base, [], "*.jsonl") == ["a.jsonl"]
