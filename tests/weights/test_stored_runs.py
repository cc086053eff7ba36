"""Runs that release 0.1.0 stored keep their frames, and give the figures that it gave."""

import dataclasses

import numpy as np
import pytest

from omni_jax import ExportSettings, GenerateSettings, Generator, ScoreSettings, export, fine_tune, score
from omni_jax.errors import UserError
from omni_jax.inputs.chat import Chat
from tests.support import read_jsonl
from tests.weights.stored_runs import STORED_RUNS, stored_run

BOTH = ["full", pytest.param("lora", marks=pytest.mark.slow)]


def assert_scores(model, run):
    settings = ScoreSettings(model=str(model), data=run.settings.data, seq_len=run.settings.seq_len, max_buckets=1)
    for ours, stored in zip(score(settings), run.scores, strict=True):
        assert (ours["token_ids"], ours["loss_mask"]) == (stored["token_ids"], stored["loss_mask"])
        np.testing.assert_allclose(ours["logprobs"][1:], stored["logprobs"][1:], rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", BOTH)
def test_a_stored_run_and_its_exports_score_the_same(tmp_path, name):
    run = stored_run(tmp_path, name)
    assert_scores(run.settings.output, run)
    for kind in ("hf", "peft") if name == "lora" else ("hf",):
        export(ExportSettings(model=run.settings.output, output=str(tmp_path / kind), format=kind, dtype="float32"))
        assert_scores(tmp_path / kind, run)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["full", "lora"])
def test_a_stored_run_resumes_as_if_it_had_never_stopped(tmp_path, name):
    run = stored_run(tmp_path, name)
    with pytest.raises(UserError, match="video_"):
        fine_tune(dataclasses.replace(run.settings, video_spacing="even"))
    assert [line["loss"] for line in fine_tune(run.settings)] == pytest.approx(run.losses, rel=1e-4)
    assert_frames_kept(run)


def assert_frames_kept(run):
    chat = Chat.from_json(read_jsonl(run.settings.data)[0], STORED_RUNS)
    prompts = [
        Generator(GenerateSettings(model=model, thinking=False)).prepare(chat).token_ids.tolist()
        for model in (run.settings.output, run.settings.model)
    ]
    assert [prompt == run.scores[0]["token_ids"][: len(prompt)] for prompt in prompts] == [True, False]


def test_a_stored_run_generates_from_its_own_frames_and_its_base_from_vllms(tmp_path):
    assert_frames_kept(stored_run(tmp_path, "lora"))
