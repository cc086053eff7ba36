import dataclasses
import json
import shutil

import jax
import numpy as np
import optax
import pytest
from etils import epath

from omni_jax.api.score import ScoreSettings, score
from omni_jax.api.train import TrainSettings, fine_tune
from omni_jax.data.buckets import bucket_for
from omni_jax.data.collate import collate, place
from omni_jax.errors import UserError
from omni_jax.inputs.chat import Chat
from omni_jax.inputs.example import Limits
from omni_jax.inputs.processor import Processor
from omni_jax.model.layers import Execution
from omni_jax.model.state import weights_of
from omni_jax.ops.selection import KernelRequest
from omni_jax.sharding import MeshShape
from omni_jax.train.metrics import Reporter
from omni_jax.train.optimizer import Optimizer
from omni_jax.train.step import Step
from omni_jax.train.trainer import Trainer
from omni_jax.weights.lora import Lora
from omni_jax.weights.random import write_random_weights
from omni_jax.weights.run import SavedRun
from omni_jax.weights.source import Source
from tests.support import assert_trees_close, mock_bucket, on_mesh, read_jsonl, text_chats, write_jsonl

CONSTANT = Optimizer(warmup_share=0, final_share=1)  # so that a run's first steps do not depend on its length


@pytest.fixture
def settings(small_model, tmp_path):
    data = write_jsonl(tmp_path / "chats.jsonl", text_chats(22))
    return TrainSettings(
        model=small_model,
        data=str(data),
        output=str(tmp_path / "run"),
        steps=6,
        seq_len=64,
        batch_size=4,
        learning_rate=3e-3,
        optimizer=CONSTANT,
    )


def changed(settings, **changes):
    return dataclasses.replace(settings, **changes)


def losses(history):
    return [line["loss"] for line in history]


def saved_weights(model):
    return jax.device_get(weights_of(Source.open(model).load(Execution())))


def test_a_run_learns_and_reports(settings, tmp_path):
    history = fine_tune(changed(settings, steps=12, eval_data=settings.data, eval_every=8, profile=True))
    assert read_jsonl(tmp_path / "run" / "metrics.jsonl") == history
    assert [line["step"] for line in history] == list(range(1, 13))
    assert [line["step"] for line in history if "eval_loss" in line] == [8, 12]
    assert history[-1]["loss"] < history[0]["loss"] - 1
    assert all(line["grad_norm"] > 0 and line["tokens_per_second"] > 0 for line in history)
    assert all(line["expert_load"] >= 1 and line["exchange_rounds"] == 1 for line in history)
    assert list((tmp_path / "run" / "tensorboard").glob("events.*"))
    assert list((tmp_path / "run" / "tensorboard").rglob("*.xplane.pb"))

    rows = list(score(ScoreSettings(model=settings.output, data=settings.data, seq_len=64, batch_size=4)))
    supervised = [p for row in rows for p, counts in zip(row["logprobs"], row["loss_mask"], strict=True) if counts]
    assert history[-1]["eval_loss"] == pytest.approx(-np.mean(supervised), rel=1e-5)


def test_eval_accuracy_counts_replies_that_are_right_in_every_token(settings, tmp_path):
    def chat(*answers):
        turns = [({"role": "user", "content": "?"}, {"role": "assistant", "content": text}) for text in answers]
        return {"messages": [message for turn in turns for message in turn]}

    data = write_jsonl(tmp_path / "red.jsonl", [chat("red", "red")] * 8)
    held_out = write_jsonl(tmp_path / "test.jsonl", [chat("red", "red1"), chat("red", "red")])
    history = fine_tune(changed(settings, data=str(data), eval_data=str(held_out), steps=25))
    assert history[-1]["eval_accuracy"] == 0.75


def test_by_default_a_run_is_one_pass(settings):
    assert len(fine_tune(changed(settings, steps=None, packing=False))) == 6


@pytest.mark.parametrize("stop", [2, 3])  # within an epoch, and at its end
def test_a_resumed_run_repeats_an_uninterrupted_one_exactly(settings, tmp_path, stop):
    whole = changed(settings, output=str(tmp_path / "whole"))
    fine_tune(changed(settings, steps=stop))
    assert losses(fine_tune(settings)) == losses(fine_tune(whole))
    np.testing.assert_equal(saved_weights(settings.output), saved_weights(whole.output))
    assert losses(fine_tune(settings)) == losses(read_jsonl(tmp_path / "whole" / "metrics.jsonl"))  # nothing left to do


@pytest.mark.slow
def test_bfloat16_moments_learn_alike_and_resume_exactly_or_as_float32(settings, tmp_path):
    expected = losses(fine_tune(changed(settings, output=str(tmp_path / "float32"))))
    narrow = changed(settings, optimizer=changed(CONSTANT, moments_dtype="bfloat16"))
    whole = losses(fine_tune(changed(narrow, output=str(tmp_path / "whole"))))
    assert whole != expected and whole == pytest.approx(expected, rel=2e-3)
    fine_tune(changed(narrow, steps=2))
    assert losses(fine_tune(changed(narrow, steps=4))) == whole[:4]
    assert losses(fine_tune(settings)) == pytest.approx(expected, rel=2e-3)


@pytest.mark.slow
def test_a_run_resumes_on_another_mesh_in_that_meshs_layout(settings, tmp_path):
    expected = fine_tune(changed(settings, output=str(tmp_path / "whole")))
    fine_tune(changed(settings, steps=2, mesh=MeshShape(2, 1, 4), accumulation=4))
    with on_mesh(8):
        source, run = Source.open(settings.model), SavedRun.open(epath.Path(settings.output))
        frozen = settings.frozen_parts(())
        shapes = Trainer.abstract(source, source.build(Execution()), jax.sharding.get_mesh(), Step(), frozen)
        state = shapes.loaded(source, 0, run).state
        assert jax.tree.all(jax.tree.map(lambda array, like: array.sharding == like.sharding, state, shapes.state))
        assert state.moments.nu["language.lm_head"].addressable_shards[0].data.shape == (384 // 8, 64)
    assert losses(fine_tune(settings)) == pytest.approx(losses(expected), rel=1e-5)


def test_resuming_with_other_data_model_or_order_is_refused_and_loses_nothing(settings, tmp_path):
    fine_tune(changed(settings, steps=1))
    before = {path: path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()}
    other_model = shutil.copytree(settings.model, tmp_path / "other")
    write_random_weights(other_model, seed=1)
    cases = {
        "other data": {"data": str(write_jsonl(tmp_path / "other.jsonl", text_chats(22, seed=1)))},
        "another model": {"model": str(other_model)},
        "--seed": {"seed": 1},
        "--batch_size": {"batch_size": 2},
        "LoRA": {"lora": Lora(rank=2)},
        "trained parts": {"freeze": ("embeddings",)},
    }
    for cause, change in cases.items():
        with pytest.raises(UserError, match=cause):
            fine_tune(changed(settings, **change))
    assert before == {path: path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()}


def test_a_folder_that_is_not_a_run_is_left_alone(settings):
    with pytest.raises(UserError, match="not a run"):
        fine_tune(changed(settings, output=settings.model))


def test_a_newer_format_is_refused(settings, tmp_path):
    fine_tune(changed(settings, steps=1))
    record = tmp_path / "run" / "run.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 99}))
    with pytest.raises(UserError, match="format version 99"):
        Source.open(settings.output)


def test_frozen_and_unreached_parts_stay_as_they_were(settings):
    fine_tune(changed(settings, steps=2, freeze=("embeddings",)))
    before, after = saved_weights(settings.model), saved_weights(settings.output)
    moved = {path for path in before if not np.array_equal(before[path], after[path])}
    assert moved == {path for path in before if path.startswith("language.") and path != "language.embeddings"}


@pytest.mark.slow
def test_a_run_on_top_of_a_run_outlives_it(settings, tmp_path):
    fine_tune(changed(settings, steps=2))
    first = saved_weights(settings.output)
    second = changed(settings, model=settings.output, output=str(tmp_path / "second"), lora=Lora(rank=2), steps=2)
    fine_tune(second)
    shutil.rmtree(settings.output)
    weights = saved_weights(second.output)
    np.testing.assert_equal({path: weights[path] for path in first}, first)


def test_a_flag_trains_through_the_tpu_kernel(settings, tmp_path, caplog):
    caplog.set_level("INFO")
    kernel = changed(settings, output=str(tmp_path / "kernel"), kernels=KernelRequest(scan="pallas_tpu_interpret"))
    assert losses(fine_tune(kernel)) == pytest.approx(losses(fine_tune(settings)), rel=1e-5)
    assert "scan pallas_tpu_interpret" in caplog.text


def test_a_tensor_axis_that_does_not_divide_the_groups_is_refused(settings):
    with pytest.raises(UserError, match=r"tensor 8 .* 4 Mamba groups"):
        fine_tune(changed(settings, mesh=MeshShape(tensor=8)))


@pytest.fixture
def trainer_and_batch(small_model):
    source, mesh = Source.open(small_model), jax.sharding.get_mesh()
    trainer = Trainer.abstract(
        source,
        source.build(Execution()),
        mesh,
        Step(CONSTANT),
        ("vision", "audio", "vision_projector", "audio_projector"),
    )
    processor = Processor(source.folder, source.config)
    rows = [[processor.prepare(Chat.from_json(row, source.folder), Limits(64))] for row in text_chats(4)]
    return trainer.loaded(source, 0), place(collate(rows, bucket_for(rows), source.config), mesh)


def test_a_step_is_optaxs_adamw_and_the_bias_update(trainer_and_batch):
    trainer, batch = trainer_and_batch
    weights, biases = jax.device_get(trainer.state[:2])
    decayed = {path: weight.ndim > 1 and "conv1d" not in path for path, weight in weights.items()}
    adamw = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.01, 0.9, 0.95, weight_decay=0.033, mask=decayed))
    moments, gradients_of, update = adamw.init(weights), jax.jit(trainer.definition.gradients), jax.jit(adamw.update)
    for _ in range(2):
        gradients, _, loads = gradients_of(trainer.model, trainer.state.weights, batch)
        updates, moments = update(gradients, moments, weights)
        weights = jax.tree.map(np.add, weights, jax.device_get(updates))
        biases = {path: biases[path] + 1e-3 * np.sign(np.mean(loads[path]) - loads[path]) for path in biases}
        assert trainer.step(batch, 0.01)["grad_norm"] > 1  # so clipping acts
    assert biases
    assert_trees_close(trainer.state[:2], (weights, biases), 1e-4)


def test_a_non_finite_gradient_changes_nothing(trainer_and_batch):
    trainer, batch = trainer_and_batch
    assert not trainer.step(batch, 0.01)["skipped"]
    trainer.state.weights["language.norm_f.weight"] = trainer.state.weights["language.norm_f.weight"] * np.inf
    before = jax.tree.map(np.array, trainer.state)
    assert trainer.step(batch, 0.01)["skipped"]
    np.testing.assert_equal(jax.device_get(trainer.state), before)


def test_skipped_steps_are_reported_and_too_many_stop_the_run(settings, tmp_path, caplog):
    with pytest.raises(UserError, match="20 steps in a row"):
        fine_tune(changed(settings, learning_rate=1e30, steps=40))
    last = read_jsonl(tmp_path / "run" / "metrics.jsonl")[-1]
    assert last["skipped"] and last["grad_norm"] is None
    assert "non-finite gradient" in caplog.text


def test_the_schedule_warms_up_then_falls_to_its_floor():
    rates = Optimizer(warmup_share=0.1).learning_rates(1.0, 40)
    assert rates[[0, 3, 21, 39]] == pytest.approx([0.25, 1.0, 0.55, 0.1], rel=1e-5)
    assert Optimizer().learning_rates(1.0, 1) == pytest.approx([1.0])


def test_metrics_reach_a_bucket_by_upload(tmp_path):
    with mock_bucket(tmp_path):
        for first, last in ((1, 3), (3, 4)):
            with Reporter(epath.Path("gs://bucket/run"), first, last) as reporter:
                for step in range(first, last + 1):
                    reporter.report(step, {"loss": float(first)})
    assert losses(read_jsonl(tmp_path / "bucket/run/metrics.jsonl")) == [1, 1, 3, 3]
    assert list((tmp_path / "bucket/run/tensorboard").iterdir())


def test_a_failed_evaluation_keeps_the_training(settings, monkeypatch):
    monkeypatch.setattr("omni_jax.api.train.evaluate", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fine_tune(changed(settings, steps=2, eval_data=settings.data))
    assert SavedRun.open(epath.Path(settings.output)).step == 2
