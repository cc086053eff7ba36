"""A resume notices what has changed or is damaged, and loses nothing."""

import dataclasses
import json
import resource
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
from etils import epath

from omni_jax.api.export import ExportSettings, export
from omni_jax.api.generate import GenerateSettings, Generator
from omni_jax.api.score import ScoreSettings
from omni_jax.api.train import TrainSettings, fine_tune
from omni_jax.config import FrameRule, read_json
from omni_jax.demo.media import write_sound
from omni_jax.errors import UserError
from omni_jax.inputs.chat import Chat
from omni_jax.paths import files_in
from omni_jax.train.checkpoints import Checkpoints, claim_run
from omni_jax.train.metrics import read_metrics
from omni_jax.train.optimizer import Optimizer
from omni_jax.weights.checksums import write_checksums
from omni_jax.weights.run import RunRecord, saved_steps
from omni_jax.weights.source import Source
from tests.support import CHECKPOINT, edit_json, text_chats, write_jsonl


def job(model, folder, **changes):
    """With the shapes of tests/commands/test_processes.py, so that the two share their compiles."""
    data = write_jsonl(folder / "chats.jsonl", text_chats(50))
    sizes = {"steps": 3, "seq_len": 64, "batch_size": 4, "checkpoint_every": 1, "learning_rate": 1e-3}
    return TrainSettings(model=str(model), data=str(data), output=str(folder / "run"), **sizes | changes)


@pytest.fixture(scope="module")
def finished(small_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    fine_tune(job(small_model, folder, keep_checkpoints=10, video_fps=3))
    return folder / "run"


@pytest.fixture
def settings(finished, small_model, tmp_path):
    """They name copies of the run and of its model, and repeat neither of the run's last two flags."""
    model = shutil.copytree(small_model, tmp_path / "model")
    edit_json(shutil.copytree(finished, tmp_path / "run") / "run.json", base=str(model))
    return job(model, tmp_path)


def changed(settings, **changes):
    return dataclasses.replace(settings, **changes)


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in files_in(epath.Path(folder))}


def largest_file(folder):
    return Path(max(files_in(epath.Path(folder)), key=lambda file: file.stat().length))


def flip_a_bit(file, share=0.5):
    content = bytearray(file.read_bytes())
    content[int(share * len(content))] ^= 1
    file.write_bytes(content)


def cut_short(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def as_format_1(run):
    record = read_json(run / "run.json")
    kept = ("base", "base_fingerprint", "lora", "trained", "inherited", "identity")
    (run / "run.json").write_text(json.dumps({"format_version": 1} | {key: record[key] for key in kept}))
    for file in run.glob("checkpoints/*/checksums.*"):
        file.unlink()
    for file in run.glob("checkpoints/*/progress/*.json"):
        file.write_text(json.dumps({key: value for key, value in read_json(file).items() if key != "learning_rate"}))


def test_a_flipped_bit_in_any_file_of_the_weights_is_an_error_that_names_the_checkpoint(settings, tmp_path):
    checkpoint = tmp_path / "run" / "checkpoints" / "3"
    files = [Path(file) for file in files_in(epath.Path(checkpoint / "weights"))]
    for file, share in zip(files, np.random.default_rng(0).random(len(files)), strict=True):
        flip_a_bit(file, share)
        with pytest.raises(UserError, match=f"{checkpoint} is damaged"):
            export(ExportSettings(model=settings.output, output=str(tmp_path / "export")))
        flip_a_bit(file, share)
    assert len(files) > 4 and Source.open(settings.output).run.step == 3


@pytest.mark.parametrize(
    ("format_", "damage"),
    [
        (2, lambda checkpoint: cut_short(largest_file(checkpoint / "weights"))),
        (2, lambda checkpoint: flip_a_bit(largest_file(checkpoint / "moments"))),
        (2, lambda checkpoint: flip_a_bit(largest_file(checkpoint / "progress"))),
        (2, lambda checkpoint: cut_short(checkpoint / "_CHECKPOINT_METADATA")),
        (1, lambda checkpoint: cut_short(largest_file(checkpoint / "moments"))),
        (1, lambda checkpoint: cut_short(largest_file(checkpoint / "progress"))),
    ],
)
def test_a_damaged_checkpoint_is_passed_over_and_kept(format_, damage, settings, tmp_path, caplog):
    run = tmp_path / "run"
    expected = read_metrics(epath.Path(run))
    if format_ == 1:
        as_format_1(run)
    damage(run / "checkpoints" / "3")
    damaged = contents(run / "checkpoints" / "3")
    assert [line["loss"] for line in fine_tune(settings)] == [line["loss"] for line in expected]
    assert "checkpoints/3 is damaged" in caplog.text and "Resuming from step 2" in caplog.text
    assert contents(run / "damaged" / "3.1") == damaged
    assert saved_steps(epath.Path(run)) == [3, 2, 1]


def test_a_cut_file_is_found_if_a_crash_cost_its_hosts_list(settings, tmp_path):
    checkpoint = tmp_path / "run" / "checkpoints" / "3"
    others = {name: entry for name, entry in read_json(checkpoint / "checksums.0").items() if "process_0" not in name}
    (checkpoint / "checksums.0").write_bytes(b"")
    (checkpoint / "checksums.1").write_text(json.dumps(others))
    assert Source.open(settings.output).run.step == 3
    cut_short(largest_file(checkpoint / "weights"))
    with pytest.raises(UserError, match="checkpoints/3 is damaged"):
        Source.open(settings.output)


def test_slow_checksums_hold_up_no_save_and_failed_ones_stop_no_run(settings, monkeypatch, caplog):
    saved, save = threading.Event(), Checkpoints.save

    def save_and_tell(checkpoints, progress):
        save(checkpoints, progress)
        if progress.step == 5:
            saved.set()

    def write_late_or_fail(checkpoint):
        if not saved.wait(20) or checkpoint.name == "5":
            raise OSError("Stale file handle")
        write_checksums(checkpoint)

    monkeypatch.setattr(Checkpoints, "save", save_and_tell)
    monkeypatch.setattr("omni_jax.train.checkpoints.write_checksums", write_late_or_fail)
    fine_tune(changed(settings, steps=5, keep_checkpoints=2))
    lists = Path(settings.output).glob("checkpoints/*/checksums.0")
    assert [file.parent.name for file in lists] == ["4"] and "5 is saved without checksums" in caplog.text


def test_half_deleted_checkpoints_do_not_hinder_a_resume(settings, tmp_path):
    checkpoints = tmp_path / "run" / "checkpoints"
    cut_short(checkpoints / "1" / "_CHECKPOINT_METADATA")
    (checkpoints / "2" / "_CHECKPOINT_METADATA").unlink()
    shutil.rmtree(checkpoints / "2" / "weights")
    (checkpoints / "4").mkdir()
    assert fine_tune(changed(settings, steps=4))[-1]["step"] == 4
    assert Source.open(settings.output).run.step == 4


def test_a_run_with_no_whole_checkpoint_is_left_alone(settings, tmp_path):
    for weights in (tmp_path / "run").glob("checkpoints/*/weights"):
        shutil.rmtree(weights)
    before = contents(tmp_path / "run")
    with pytest.raises(UserError, match="no whole checkpoint"):
        fine_tune(settings)
    assert contents(tmp_path / "run") == before


def another_scale(model):
    config = read_json(model / "config.json")
    edit_json(model / "config.json", llm_config=config["llm_config"] | {"routed_scaling_factor": 2.5})


def another_template(model):
    template = model / "chat_template.jinja"
    template.write_text(template.read_text().replace("<think></think>", "</think><think>"))


def another_tokenizer(model):
    """Every row keeps its length."""
    tokenizer = read_json(model / "tokenizer.json")
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["1"], vocabulary["2"] = vocabulary["2"], vocabulary["1"]
    edit_json(model / "tokenizer.json", **tokenizer)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (another_scale, "routed_scaling_factor"),
        (another_tokenizer, "another tokenizer"),
        (lambda model: edit_json(model / "preprocessor_config.json", norm_mean=[0, 0, 0]), "norm_mean"),
    ],
)
def test_a_changed_base_is_refused_by_name_on_resume_and_in_use(change, named, settings, tmp_path):
    before = contents(tmp_path / "run")
    change(tmp_path / "model")
    with pytest.raises(UserError, match=f"Cannot resume .*{named}"):
        fine_tune(changed(settings, steps=4))
    with pytest.raises(UserError, match=named):
        Source.open(settings.output)
    assert contents(tmp_path / "run") == before


def test_another_template_or_frame_rule_is_refused_on_resume_and_the_run_keeps_its_own(settings, tmp_path):
    with pytest.raises(UserError, match="other --video_fps"):
        fine_tune(changed(settings, video_fps=2))
    trained_with = (tmp_path / "model" / "chat_template.jinja").read_text()
    another_template(tmp_path / "model")
    with pytest.raises(UserError, match="another chat template"):
        fine_tune(settings)
    scoring = ScoreSettings(model=settings.output)
    processor = scoring.processor(scoring.source())
    assert (processor.template.text, processor.config.frames) == (trained_with, FrameRule(fps=3))


def test_another_hub_revision_is_refused_and_the_run_keeps_its_own(small_model, tmp_path, monkeypatch):
    """The Hub is a mock. The revisions differ only where a fingerprint does not look."""
    snapshots = {name: shutil.copytree(small_model, tmp_path / name) for name in ("first", "second")}
    branches = {None: "first"}
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda _, revision, **__: snapshots[branches.get(revision, revision)]
    )
    settings = job("owner/model", tmp_path, steps=1)
    fine_tune(settings)
    branches[None] = "second"
    with pytest.raises(UserError, match=r"another Hub revision .*@first"):
        fine_tune(settings)
    assert Source.open(settings.output).folder == snapshots["first"]
    assert len(fine_tune(changed(settings, model="owner/model@first"))) == 1


def test_a_media_file_changed_at_the_same_size_is_refused(small_model, tmp_path, monkeypatch):
    def save_untrained(trainer, feed, rates, progress, cadence, checkpoints, *_):
        checkpoints.save(dataclasses.replace(progress, step=1))

    monkeypatch.setattr("omni_jax.api.train.fit", save_untrained)  # so that no tower compiles
    monkeypatch.setattr("omni_jax.train.compiler.Compiler.start", lambda *_: None)
    settings = job(small_model, tmp_path)
    write_sound(tmp_path / "a.wav", "rising", np.random.default_rng(0))
    write_jsonl(settings.data, [{"prompt": "What?", "audio": "a.wav", "completion": "rising"}])
    fine_tune(settings)
    flip_a_bit(tmp_path / "a.wav")
    with pytest.raises(UserError, match=r"Cannot resume .*media"):
        fine_tune(settings)


@pytest.mark.parametrize("format_", [1, 2])
def test_more_steps_warm_up_again_and_a_resume_deletes_no_checkpoint(format_, settings, tmp_path, caplog):
    if format_ == 1:
        as_format_1(tmp_path / "run")
    edit_json(tmp_path / "model" / "config.json", transformers_version="9")
    with (tmp_path / "run" / "metrics.jsonl").open("ab") as file:
        file.write(b'{"step": 4, "lo' + bytes(100) + b"\n\xff\n[]\n")
    history = fine_tune(changed(settings, steps=6, checkpoint_every=6))
    assert [line["learning_rate"] for line in history[2:4]] == pytest.approx([1e-4, 2e-4])
    assert [line["step"] for line in history] == [1, 2, 3, 4, 5, 6]
    kept, frames = {1: ([6, 3, 2], FrameRule(spacing="nearest")), 2: ([6, 3, 2, 1], FrameRule(fps=3))}[format_]
    assert saved_steps(epath.Path(settings.output)) == kept
    assert RunRecord.read(epath.Path(settings.output)).conventions.frames == frames
    assert ("--steps was 3, and is now 6" in caplog.text) == (format_ == 2)


def test_the_second_warm_up_meets_the_schedule_and_survives_a_resume():
    rates, plain = Optimizer().learning_rates(1.0, 1000, 100, 0.1), Optimizer().learning_rates(1.0, 1000)
    assert rates[100:103] == pytest.approx([0.12, 0.14, 0.16])
    np.testing.assert_array_equal(rates[150:], plain[150:])
    for done in (110, 500):
        assert Optimizer().learning_rates(1.0, 1000, done, rates[done - 1])[done:] == pytest.approx(rates[done:], 1e-12)
    np.testing.assert_array_equal(Optimizer().learning_rates(1.0, 1000, 5, plain[4]), plain)


@pytest.mark.parametrize("text", ['{"experiment": 7}', "[]", "notes", "[" * 100_000])
def test_another_programs_run_json_is_left_alone(text, small_model, tmp_path):
    settings = job(small_model, tmp_path)
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "run.json").write_text(text)
    with pytest.raises(UserError, match="another program's"):
        fine_tune(settings)
    assert contents(tmp_path / "run") == {"run.json": text.encode()}


@pytest.mark.parametrize("name", ["config.json", "adapter_config.json", "metrics.jsonl"])
def test_the_folder_of_a_model_or_of_another_trainer_is_left_alone(name, small_model, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / name).write_text("{}")
    with pytest.raises(UserError, match=f"holds {name}"):
        fine_tune(job(small_model, tmp_path))
    assert contents(tmp_path / "run") == {name: b"{}"}


def test_a_save_that_fails_is_one_line_and_costs_no_checkpoint(settings, monkeypatch, caplog):
    """A limit on the size of files stands in for a full disk."""
    usual, save = resource.getrlimit(resource.RLIMIT_FSIZE), Checkpoints.save

    def save_on_a_full_disk(checkpoints, progress):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, usual[1]))
        save(checkpoints, progress)

    monkeypatch.setattr(Checkpoints, "save", save_on_a_full_disk)
    try:
        with pytest.raises(UserError, match=r"^Cannot save \S+/checkpoints/4: [^\n]*File too large[^\n]*$"):
            fine_tune(changed(settings, steps=1000, keep_checkpoints=1))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert all(record.name.startswith("omni_jax") for record in caplog.records)
    assert saved_steps(epath.Path(settings.output)) == [3, 2, 1]


def test_a_second_job_on_a_run_is_refused(settings):
    with claim_run(epath.Path(settings.output)), pytest.raises(UserError, match="Another job is writing"):
        fine_tune(changed(settings, steps=4))


def test_a_base_model_takes_a_template_which_its_run_and_export_keep_with_both_end_tokens(small_model, tmp_path):
    base = shutil.copytree(small_model, tmp_path / "base")
    template = (base / "chat_template.jinja").rename(tmp_path / "mine.jinja").read_text()
    edit_json(base / "generation_config.json", eos_token_id=300, top_p=0.5)
    settings = job(base, tmp_path, steps=1)
    with pytest.raises(UserError, match="--chat_template"):
        fine_tune(settings)
    fine_tune(changed(settings, chat_template=str(tmp_path / "mine.jinja")))
    (tmp_path / "mine.jinja").unlink()
    assert len(fine_tune(settings)) == 1
    export(ExportSettings(model=settings.output, output=str(tmp_path / "export")))
    assert (tmp_path / "export" / "chat_template.jinja").read_text() == template
    assert read_json(tmp_path / "export" / "generation_config.json") == {"eos_token_id": [300, 1], "top_p": 0.5}
    for lender in (small_model, settings.output):
        assert ScoreSettings(model=str(base), chat_template=lender).source().conventions.chat_template == template


def test_a_run_and_its_export_are_asked_as_they_were_trained(settings, tmp_path):
    def prompt(model, **flags):
        template = str(CHECKPOINT / "chat_template.jinja")  # unlike the small model's, it has both modes
        generator = Generator(GenerateSettings(model=str(model), chat_template=template, **flags))
        tokens = generator.prepare(Chat.from_json({"prompt": "Why?"}, tmp_path)).token_ids
        return generator.session.processor.decode(tokens).rpartition("assistant\n")[2], generator.session.config.frames

    export(ExportSettings(model=settings.output, output=str(tmp_path / "export")))
    assert prompt(settings.model) == ("<think>\n", FrameRule())
    assert prompt(settings.output) == prompt(tmp_path / "export") == ("<think></think>", FrameRule(fps=3))
    assert prompt(settings.output, thinking=True, video_frames=4) == ("<think>\n", FrameRule(fps=3, most=4))
