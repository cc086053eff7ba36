"""What --data may name, and media behind addresses."""

import collections
import dataclasses
import fnmatch
import http.server
import itertools
import json
import threading

import huggingface_hub
import pytest

from omni_jax.api.datasets import InputSettings, read_dataset
from omni_jax.api.train import fine_tune
from omni_jax.data.buckets import bucket_for, covers
from omni_jax.data.plans import Planner
from omni_jax.errors import UserError
from omni_jax.inputs import download
from omni_jax.inputs.example import Limits
from tests.data.forms import assert_same_inputs, model_inputs, opened, write_parquet, write_tar
from tests.inputs.media import prepare, processor, row
from tests.support import REFERENCE, read_jsonl, write_jsonl
from tests.train.test_resume import job

PICTURE = (REFERENCE / "media/0.png").read_bytes()


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """A stand-in with one dataset. Tests run in an empty folder."""

    def snapshot_download(repository, *, repo_type, allow_patterns, ignore_patterns):
        if (repository, repo_type) != ("owner/set", "dataset"):
            raise OSError("no such dataset")
        for name in ("data/train-0-of-1.parquet", "data/validation-0-of-1.parquet", "other/train-0-of-1.parquet"):
            if any(fnmatch.fnmatch(name, pattern) for pattern in allow_patterns or ["*"]) and not any(
                fnmatch.fnmatch(name, pattern) for pattern in ignore_patterns
            ):
                (path := tmp_path / "snapshot" / name).parent.mkdir(parents=True, exist_ok=True)
                write_parquet(path, [{"id": name.partition("-")[0], "prompt": "a", "completion": "b"}])
        return str(tmp_path / "snapshot")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.chdir(tmp_path)


def ids(dataset):
    return [dataset.chat(at).id for at in range(len(dataset))]


@pytest.mark.parametrize("data", ["set", "set/*.jsonl", "set/p{0..1}.jsonl", "set/p0.jsonl, set/p1.jsonl"])
def test_several_files_keep_their_order_and_have_distinct_ids(tmp_path, data):
    (tmp_path / "set").mkdir()
    (tmp_path / "set/notes.json").write_text("{}")
    for name in ("p1", "p0"):
        write_jsonl(tmp_path / f"set/{name}.jsonl", [row(), row()])
    assert ids(opened(data)) == ["p0.jsonl:1", "p0.jsonl:2", "p1.jsonl:1", "p1.jsonl:2"]
    assert len(set(ids(opened(f"{data},set/p0.jsonl")))) == 6


def test_the_splits_of_a_folder_are_never_mixed(tmp_path):
    for name in ("a_train", "a_val", "pretrained_test"):
        write_jsonl(tmp_path / f"{name}.jsonl", [row() | {"id": name}])
    settings = InputSettings(data=".")
    assert ids(read_dataset(settings, processor())) == ["a_train"]
    assert ids(read_dataset(settings, processor(), ".")) == ["a_val"]
    assert ids(opened(".:test")) == ["pretrained_test"]
    with pytest.raises(UserError, match=r"no extra split\. It has: train, validation, test"):
        opened(".:extra")


def test_a_hub_dataset_is_read_by_split_and_folder(tmp_path):
    assert ids(opened("hf://owner/set:val")) == ["data/validation"]
    assert not list(tmp_path.glob("snapshot/*/train*"))
    assert ids(opened("hf://datasets/owner/set/other")) == ["other/train"]
    assert ids(opened("owner/set")) == ["data/train", "other/train"]


@pytest.fixture
def downloaded(tmp_path, monkeypatch):
    """A dataset as the Hub's cache holds it, with a private picture in the user's home."""
    repository = tmp_path / "hub/datasets--owner--set"
    snapshot = repository / "snapshots/abc"
    for file in ("private.png", "hub/blobs/12/1234", "mine/b.png"):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_bytes(PICTURE)
    links = {
        repository / "blobs/etag": "../../blobs/12/1234",
        snapshot / "a.png": "../../blobs/etag",
        snapshot / "link.png": tmp_path / "private.png",
        snapshot / "home": tmp_path,
    }
    for link, target in links.items():
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(target)
    (snapshot / "data").mkdir()
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: str(snapshot))
    monkeypatch.setenv("HOME", str(tmp_path))
    return snapshot


@pytest.mark.parametrize("by_id", [True, False])
def test_downloaded_rows_reach_only_their_folder_and_the_media_folder(tmp_path, downloaded, by_id):
    private = tmp_path / "private.png"
    outside = ["../../../../../private.png", private, "~/private.png", private.as_uri(), "../link.png"]
    outside += ["../home/private.png", "../home/mine/../private.png", tmp_path / "mine/b.png", tmp_path / "absent.png"]
    rows = [row(image=name) for name in ("../a.png", *outside)] + [row() | {"video": [str(private)] * 2}]
    path = write_jsonl(downloaded / "data/rows.jsonl", rows)
    data = "hf://owner/set/data" if by_id else path
    dataset = opened(data, skip_bad_rows=True)
    assert ids(dataset) == [1] and all("leads outside the downloaded" in message for message in dataset.skipped)
    write_jsonl(path, [row(image=name) for name in ("b.png", "../private.png", downloaded / "a.png")])
    assert ids(opened(data, skip_bad_rows=True, media_dir=tmp_path / "mine")) == [1, 3]
    assert ids(opened(write_jsonl(tmp_path / "mine/own.jsonl", [row(image="../private.png")]))) == [1]


def test_a_download_cannot_link_to_other_rows(tmp_path, downloaded):
    (downloaded / "data/rows.jsonl").symlink_to(write_jsonl(tmp_path / "private.jsonl", [row()]))
    with pytest.raises(UserError, match="leads outside the downloaded"):
        opened("hf://owner/set/data")


@pytest.mark.parametrize("listing", ["energon", "data", "media_dir"])
def test_a_downloaded_listing_cannot_name_other_folders(tmp_path, downloaded, listing):
    write_jsonl(downloaded / "data/rows.jsonl", [row(image="b.png")])
    private = str(write_tar(tmp_path / "private.tar", {"0.json": row()}))
    (downloaded / ".nv-meta").mkdir()
    (downloaded / ".nv-meta/split.yaml").write_text(json.dumps({"split_parts": {"train": [private]}}))
    source = {"data": private} if listing == "data" else {"data": "data", "media_dir": "~/mine"}
    (downloaded / "mix.yaml").write_text(json.dumps({"mixture": [source]}))
    with pytest.raises(UserError, match="leads outside the downloaded"):
        opened(downloaded if listing == "energon" else downloaded / "mix.yaml")


@pytest.mark.parametrize("data", ["ds", "ds/**/*.json*"])
def test_what_jobs_write_into_a_folder_of_data_is_not_data(tmp_path, data):
    (tmp_path / "ds/theirs").mkdir(parents=True)
    write_jsonl(tmp_path / "ds/theirs/run.json", [row()])
    distilled = {"id": 1, "question": "a", "answer": "b", "token_ids": [1], "logprobs": [0.0]}
    write_jsonl(tmp_path / "ds/chats.json", [distilled])
    before = opened(data)
    written = {
        "run/run.json": json.dumps({"format_version": 1, "base_fingerprint": "a"}, indent=1),
        "run/metrics.jsonl": "",
        "run/checkpoints/1/weights/index.json": "{}",
        "replies.jsonl": json.dumps({"id": 1, "text": "a", "token_ids": [1], "logprobs": [0.0]}) + "\n",
        "export/config.json": "{}",
        "export/model.safetensors": "",
    }
    for name, text in written.items():
        (tmp_path / "ds" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "ds" / name).write_text(text)
    assert len(before) == 2 and (opened(data).files, opened(data).fingerprint) == (before.files, before.fingerprint)


@pytest.mark.slow
def test_a_run_in_its_datas_folder_resumes(small_model, tmp_path):
    settings = dataclasses.replace(job(small_model, tmp_path), data=str(tmp_path))
    fine_tune(settings)
    fine_tune(dataclasses.replace(settings, steps=4))
    assert [line["step"] for line in read_jsonl(tmp_path / "run/metrics.jsonl")] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("owner/absent", "the Hub did not provide it"),
        ("typo/a.jsonl", "No such file"),
        ("a.jsonl.gz", "must not be compressed"),
        ("a.jsonl@1,a.jsonl", "every source a weight"),
        ("a.jsonl@0,a.jsonl@1", "above 0"),
        ("a.jsonl@1,empty.jsonl@1", "empty.jsonl has no rows"),
        ("mix.yaml", "source 1: it needs `data`"),
    ],
)
def test_a_mistaken_source_says_why(tmp_path, data, cause):
    files = {
        "a.jsonl": json.dumps(row()),
        "a.jsonl.gz": "",
        "empty.jsonl": "",
        "mix.yaml": "mixture: [{data: a, w: 1}]",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=cause):
        opened(data)


@pytest.fixture
def mixture(tmp_path):
    (folder := tmp_path / "mix").mkdir()
    write_jsonl(folder / "small.jsonl", [row(image="0.png")] * 2)
    write_parquet(folder / "large.parquet", [{"prompt": "what", "completion": "red"}] * 198)
    sources = [
        {"data": "small.jsonl", "weight": 3, "media_dir": str(REFERENCE / "media")},
        {"data": "large.parquet", "weight": 1},
    ]
    for name in ("mix.yaml", "mix.json"):
        (folder / name).write_text(json.dumps({"mixture": sources}, indent=1))
    return opened("mix/mix.yaml")


def test_a_mixture_is_the_same_inline_and_in_a_file(mixture):
    def inline(weight):
        return opened(f"mix/small.jsonl@{weight},mix/large.parquet@0.25", media_dir=REFERENCE / "media").fingerprint

    assert inline(0.75) == opened("mix/mix.json").fingerprint == mixture.fingerprint != inline(0.5)


def test_a_mixture_follows_its_weights_past_its_shortest_source_and_resumes(mixture):
    planner = Planner(mixture, rows=4, limits=Limits(512), packing=True, seed=0)
    plans = list(itertools.takewhile(lambda plan: plan.next_position.epoch < 5, planner.plans()))
    drawn = collections.Counter(index for plan in plans for seats in plan.rows for index in seats)
    assert (drawn[0] + drawn[1]) / drawn.total() == pytest.approx(0.75, abs=0.01)
    assert set(drawn) == set(range(200)) and max(drawn[index] for index in range(2, 200)) == 2
    assert list(itertools.islice(planner.plans(plans[6].next_position), 5)) == plans[7:12]
    assert covers(plans[0].bucket, bucket_for([[mixture[at] for at in seats] for seats in plans[0].rows]))
    in_order = Planner(mixture, rows=4, limits=Limits(512), packing=True, seed=None).plans()
    assert [index for plan in in_order for seats in plan.rows for index in seats] == list(range(200))


@pytest.fixture
def server(monkeypatch):
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(404 if self.path == "/gone" else 200)
            if self.path != "/unsized":
                self.send_header("Content-Length", str(len(PICTURE) + (self.path == "/torn")))
            self.end_headers()
            self.wfile.write(PICTURE)

        def log_message(self, *arguments):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}", asked
        running.shutdown()


def test_an_address_is_fetched_only_when_allowed_and_only_once(tmp_path, server):
    address, asked = server
    path = write_jsonl(tmp_path / "a.jsonl", [row(image=f"{address}/a.png")])
    with pytest.raises(UserError, match=r"line 1: .* --fetch_urls true"):
        opened(path)
    assert not asked
    assert_same_inputs(opened(path, fetch_urls=True)[0], model_inputs(prepare(row(image=PICTURE))))
    assert asked == ["/a.png"]


@pytest.mark.parametrize(
    ("name", "spare", "cause"),
    [("gone", 0, "404"), ("torn", 1, "only .* bytes came"), ("sized", -1, "the limit"), ("unsized", -1, "the limit")],
)
def test_a_download_that_fails_is_a_bad_row(tmp_path, server, monkeypatch, name, spare, cause):
    monkeypatch.setattr(download, "MAX_DOWNLOAD_BYTES", len(PICTURE) + spare)
    path = write_jsonl(tmp_path / "a.jsonl", [row(image=f"{server[0]}/{name}")])
    for _ in range(2):  # nothing of it is kept
        with pytest.raises(UserError, match=f"line 1: .*cannot fetch .*{cause}"):
            opened(path, fetch_urls=True)
