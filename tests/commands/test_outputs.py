"""No command overwrites an input or another job's output, and generate and score go on where they stopped."""

import errno
import shutil
import time

import pytest
from etils import epath

from launch import generate, plan, score
from omni_jax import claims
from omni_jax.api.draft import Draft
from omni_jax.errors import UserError
from tests.support import REFERENCE, mock_bucket, read_jsonl, text_chats, write_jsonl


@pytest.fixture
def workspace(small_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(small_model, "model")
    (tmp_path / "ds").mkdir()
    for name in ("a.jsonl", "b.jsonl", "ds/chats.jsonl"):
        write_jsonl(name, text_chats(12))
    shutil.copy(REFERENCE / "media" / "0.png", "0.png")
    return tmp_path


def test_no_input_is_overwritten(workspace):
    write_jsonl("pictures.jsonl", [{"prompt": "What?", "image": "0.png"}])
    (workspace / "mix.yaml").write_text("mixture: [{data: a.jsonl}]")
    (workspace / "mine.yaml").write_text("seq_len: 64")
    (workspace / "link.jsonl").symlink_to("a.jsonl")
    shutil.copy("a.jsonl", "a.json")
    (workspace / "run").mkdir()
    for name in ("run.json", "metrics.jsonl"):
        (workspace / "run" / name).write_text("{}")
    before = {path: path.read_bytes() for path in workspace.rglob("*") if path.is_file()}
    for command, flags, role in [
        (score, "--data a.jsonl,b.jsonl --output a.jsonl", "the data file"),
        (score, "--data ds --output ds/chats.jsonl", "the data file"),
        (score, "--data *.jsonl --output ./b.jsonl", "the data file"),
        (score, "--data link.jsonl@2,b.jsonl@1 --output a.jsonl", "the data file"),
        (score, "--data mix.yaml --output a.jsonl", "the data file"),
        (score, "--data mix.yaml --output mix.yaml", "the data file"),
        (score, "--data a.jsonl --output model/model.safetensors", "a file of a model"),
        (score, "--data a.jsonl --output model/tokenizer.json", "a file of the model"),
        (score, "--data a.jsonl --output run/metrics.jsonl", "a file of the run"),
        (score, "--data a.jsonl --output ds", "a folder"),
        (score, "--data a.jsonl --config mine.yaml --output mine.yaml", "the --config file"),
        (generate, "--data pictures.jsonl --output 0.png", "a file that the data names"),
        (generate, "--prompt What? --image 0.png --output 0.png", "the --image file"),
        (plan, "--hardware v6e-8 --output model/config.json", "a file of the model"),
        (plan, "--hardware v6e-8 --eval_data a.json --output a.json", "the data file"),
    ]:
        with pytest.raises(UserError, match=f"--output .* is {role}"):
            command.main(["--model", "model", *flags.split()])
    assert before == {path: path.read_bytes() for path in workspace.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        (score, "--seq_len 64 --batch_size 4 --packing false"),
        (generate, "--max_new_tokens 3 --temperature 1 --samples 2"),
    ],
)
def test_an_interrupted_job_goes_on_and_another_job_does_not_take_its_rows(
    command, flags, workspace, monkeypatch, capsys, caplog
):
    added, add = [], Draft.add

    def run(data="a.jsonl", rows=None):
        def add_or_stop(draft, index, text):
            if len(added) == rows:
                raise KeyboardInterrupt
            added.append(index)
            add(draft, index, text)

        added.clear()
        monkeypatch.setattr(Draft, "add", add_or_stop)
        command.main(["--model", "model", "--data", str(data), "--output", "out.jsonl", *flags.split()])
        return read_jsonl("out.jsonl")

    expected = run()
    assert [line["id"] for line in expected] == sorted(line["id"] for line in expected)
    with pytest.raises(KeyboardInterrupt):
        run(rows=5)
    finished = set(added)
    assert read_jsonl("out.jsonl") == expected
    (workspace / "link.jsonl").symlink_to("a.jsonl")
    for line, whole in zip(run(data=workspace / "link.jsonl"), expected, strict=True):
        assert line == whole | {"logprobs": pytest.approx(whole["logprobs"], abs=1e-5)}
    assert set(added) == set(range(12)) - finished and "5/12" in capsys.readouterr().err
    assert [path.name for path in workspace.glob("*out*")] == ["out.jsonl"]

    with pytest.raises(KeyboardInterrupt):
        run(rows=5)
    lines = (workspace / "out.jsonl.partial").read_bytes()
    write_jsonl("a.jsonl", text_chats(12)[::-1])
    assert run()[0]["id"] == 11 and len(added) == 12
    assert (workspace / "out.jsonl.1.partial").read_bytes() == lines and "differs in the data." in caplog.text


def test_generate_skips_a_picture_that_is_cut_short(workspace, caplog):
    (workspace / "cut.png").write_bytes((workspace / "0.png").read_bytes()[:-200])
    rows = text_chats(12)
    write_jsonl("a.jsonl", [*rows[:5], {"id": "cut", "prompt": "What?", "image": "cut.png"}, *rows[5:]])
    flags = [
        "--model",
        "model",
        "--data",
        "a.jsonl",
        "--output",
        "out.jsonl",
        "--max_new_tokens",
        "3",
        "--samples",
        "2",
    ]
    with pytest.raises(UserError, match="cut"):
        generate.main(flags)
    generate.main([*flags, "--skip_bad_rows", "true"])
    assert [line["id"] for line in read_jsonl("out.jsonl")] == sorted([*range(12)] * 2)
    assert "a.jsonl, line 6" in caplog.text


def test_generate_writes_to_a_bucket_and_into_its_own_data_folder(workspace, monkeypatch):
    monkeypatch.setattr(claims, "_POLL_SECONDS", 0)
    flags = "--model model --data ds --max_new_tokens 3 --temperature 1 --samples 2 --output"
    with mock_bucket(workspace):
        for output in ["gs://bucket/out.jsonl", "ds/out.jsonl"] * 2:
            generate.main([*flags.split(), output])
    assert [path.name for path in (workspace / "bucket").iterdir()] == ["out.jsonl"]
    assert read_jsonl("bucket/out.jsonl") == read_jsonl("ds/out.jsonl") and len(read_jsonl("ds/out.jsonl")) == 24


def interrupted_draft(output, rows, seed=0):
    with pytest.raises(KeyboardInterrupt), Draft(output, {"seed": seed}) as draft:
        for index, text in rows.items():
            draft.add(index, text)
        raise KeyboardInterrupt


@pytest.mark.parametrize("name", ["out.partial", ".out.journal"])
@pytest.mark.parametrize("tail", [b"", bytes(3), bytes(50) + b"\n"])
def test_a_row_that_a_crash_spoilt_is_done_again(name, tail, tmp_path):
    interrupted_draft(epath.Path(tmp_path / "out"), {2: b"two\n", 1: b"", 0: b"zero\n"})
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-3] + tail)
    with Draft(epath.Path(tmp_path / "out"), {"seed": 0}) as draft:
        assert set(draft.rows) == {1, 2}
        draft.add(0, b"again\n")
        assert b"".join(draft.in_order()) == b"again\ntwo\n"


@pytest.mark.parametrize("in_bucket", [False, True])
def test_a_start_with_a_mistyped_flag_costs_no_finished_row(in_bucket, tmp_path, caplog):
    (tmp_path / "bucket").mkdir()
    with mock_bucket(tmp_path):
        output = epath.Path("gs://bucket/out" if in_bucket else tmp_path / "bucket" / "out")
        interrupted_draft(output, {1: b"one\n"})
        interrupted_draft(output, {0: b"other\n"}, seed=1)
        interrupted_draft(output, {0: b"zero\n"})
        for seed, text in enumerate([b"zero\none\n", b"other\n"]):
            with Draft(output, {"seed": seed}) as draft:
                assert b"".join(draft.in_order()) == text
    assert "differs in seed" in caplog.text and not list((tmp_path / "bucket").iterdir())


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_takes_a_lease(code, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(code, "no locks")

    monkeypatch.setattr("fcntl.flock", refuse)
    for name, seconds in (("_RENEWAL_SECONDS", 0.02), ("_POLL_SECONDS", 0.01)):
        monkeypatch.setattr(claims, name, seconds)
    output, marker = epath.Path(tmp_path / "run"), epath.Path(tmp_path / "run" / ".claim")
    with claims.claim(output, marker), pytest.raises(UserError, match="Another job"), claims.claim(output, marker):
        pass
    assert not output.exists()


def test_in_a_bucket_a_living_claim_refuses_a_second_job_and_a_dead_one_expires(tmp_path, monkeypatch):
    for name, seconds in (("_RENEWAL_SECONDS", 0.02), ("_POLL_SECONDS", 0.01), ("_EXPIRY_SECONDS", 60)):
        monkeypatch.setattr(claims, name, seconds)
    output, marker = epath.Path("gs://bucket/run"), epath.Path("gs://bucket/run/.claim")
    with mock_bucket(tmp_path):
        with claims.claim(output, marker), pytest.raises(UserError, match="Another job"), claims.claim(output, marker):
            pass
        assert not marker.exists()
        marker.write_text("of a job that was killed")
        monkeypatch.setattr(claims, "_EXPIRY_SECONDS", 0.1)
        started = time.monotonic()
        with claims.claim(output, marker):
            assert time.monotonic() - started > 0.1
