import json
import pickle
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest

from omni_jax.errors import UserError
from tests.data.forms import WRITERS, opened, write_parquet, write_tar
from tests.inputs.media import row
from tests.support import REFERENCE

PICTURE = (REFERENCE / "media/0.png").read_bytes()
EXCHANGE = {"prompt": "温度", "completion": "red"}


@pytest.mark.parametrize(
    ("suffix", "place"),
    [
        ("jsonl", "line 2"),
        ("json", "line 6, row 2"),
        ("parquet", "row 2"),
        ("array_record", "row 2"),
        ("tar", "sample 2 (1)"),
    ],
)
def test_a_bad_row_is_named_by_file_place_and_cause(tmp_path, suffix, place):
    path = WRITERS[suffix](tmp_path / f"a.{suffix}", [EXCHANGE, {"prompt": "what"}, EXCHANGE])
    dataset = opened(path, skip_bad_rows=True)
    assert dataset.skipped == (f"{path}, {place}: the chat has no assistant reply to learn from",)
    assert [example.id for example in dataset] == [1, 3]


@pytest.mark.parametrize(
    ("suffix", "end"), [("json", -1), ("parquet", 100), ("array_record", 100), ("tar", 1540), ("tar", 2048)]
)
def test_a_file_cut_short_is_refused_by_name(tmp_path, suffix, end):
    path = WRITERS[suffix](tmp_path / f"a.{suffix}", [EXCHANGE] * 3)
    path.write_bytes(path.read_bytes()[:end])
    with pytest.raises(UserError, match=f"a.{suffix}"):
        opened(path, skip_bad_rows=True)


@pytest.mark.parametrize(
    ("form", "rows"),
    [("{0}\n\n{0}\n", 2), ("{0}", 1), (" [{0},{0}]\n", 2), ("[{0} {0}]", None), ("[{0}]\n[{0}]", None)],
)
def test_a_json_file_holds_an_array_or_rows_one_after_another(tmp_path, form, rows):
    (path := tmp_path / "a.json").write_text(form.format(json.dumps(EXCHANGE, indent=1)))
    if rows:
        assert len(opened(path)) == rows
    else:
        with pytest.raises(UserError, match=r"a\.json, line [45]: not valid JSON"):
            opened(path)


def test_shuffled_access_reads_each_row_group_once(tmp_path, monkeypatch):
    rows = [EXCHANGE | {"id": at, "image": {"bytes": PICTURE + bytes([at])}} for at in range(200)]
    path, groups = write_parquet(tmp_path / "a.parquet", rows, row_group_size=150), []
    read = pq.ParquetFile.iter_batches
    monkeypatch.setattr(
        pq.ParquetFile, "iter_batches", lambda file, size, at, **more: groups.extend(at) or read(file, size, at, **more)
    )
    for dataset in (opened(path), opened(path)):
        for at in np.random.default_rng(0).permutation(200):
            assert dataset.chat(at).row == rows[at]
    assert groups == [0, 1]


@pytest.mark.slow
def test_pyarrow_is_imported_only_for_parquet():
    code = "import sys, omni_jax.data.dataset; sys.exit('pyarrow' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_pickled_member_is_refused_by_name(tmp_path):
    path = write_tar(tmp_path / "a.tar", {"k.json": EXCHANGE, "k.jpgs": pickle.dumps([PICTURE])})
    with pytest.raises(UserError, match=r"sample 1 \(k\): k\.jpgs is a pickle"):
        opened(path)


def test_energon_notes_choose_shards_members_and_samples(tmp_path):
    for shard in range(4):
        files = {}
        for key in "ab":
            files |= {f"{key}.chat.json": row(f"{shard}{key}"), f"{key}.notes.json": {}, f"{key}.thumb.png": PICTURE}
        write_tar(tmp_path / f"shard_{shard:02}.tar", files | {"._b.chat.json": b"macOS"})
    (notes := tmp_path / ".nv-meta").mkdir()
    (notes / "dataset.yaml").write_text(
        "sample_type: {__module__: no.such.module, __class__: Sample}\nfield_map: {conversation: chat.json}"
    )
    (notes / "split.yaml").write_text(
        "split_parts: {train: ['shard_{00..02}.tar'], val: [shard_03.tar]}\nexclude: [shard_01.tar, shard_02.tar/a]"
    )

    def questions(dataset):
        return [dataset.chat(at).messages[0]["content"] for at in range(len(dataset))]

    assert questions(opened(tmp_path)) == ["0a", "0b", "2b"]
    assert questions(opened(f"{tmp_path}:validation")) == ["3a", "3b"]
