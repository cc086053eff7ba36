"""Multi-token prediction, on a small checkpoint shaped like Nemotron 3 Super."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from omni_jax.api.export import ExportSettings, export
from omni_jax.api.train import TrainSettings, fine_tune
from omni_jax.batch import Batch
from omni_jax.model.layers import Execution
from omni_jax.model.mtp import one_token_on
from omni_jax.model.state import weights_of, with_weights
from omni_jax.train.step import Step, trainable_paths
from omni_jax.train.trainer import Trainer
from omni_jax.weights.source import Source
from tests.goldens.family import read_golden, write_sibling
from tests.goldens.ours import batch_of, load_float32, write_chats
from tests.support import assert_trees_close, on_mesh

PACKED = [["text-short", "text-long", "text-turns"]]
APART = [["text-long"], [], ["text-short"], ["text-turns"]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_sibling(tmp_path_factory.mktemp("mtp") / "super", "super")


def differentiate(folder, rows, accumulation=1):
    model, step = load_float32(folder), Step(accumulation=accumulation, mtp_loss_weight=0.3)
    weights = {path: weights_of(model)[path] for path in trainable_paths(model, ())}
    return jax.device_get(jax.jit(step.gradients)(model, weights, batch_of(folder, rows)))


@pytest.fixture(scope="module")
def packed(folder):
    with on_mesh():
        return differentiate(folder, PACKED)


def test_both_losses_of_a_packed_row_match_transformers_layers_on_each_chat_alone(folder, packed):
    golden, (gradients, metrics, _) = read_golden("super"), packed
    logprobs = np.concatenate([[*golden["chats"][id_]["logprobs"][1:], 0] for id_ in PACKED[0]])
    mask = jax.device_get(batch_of(folder, PACKED).loss_mask)[0, : len(logprobs)]
    assert metrics["loss"] == pytest.approx(-logprobs[mask].mean(), abs=2e-5)
    assert metrics["mtp_loss"] == pytest.approx(golden["mtp_loss"], abs=2e-5)
    assert all(gradient.any() for gradient in gradients.values())


@pytest.mark.parametrize("context", [1, 4])
def test_targets_and_mask_stop_at_the_end_of_a_document(context):
    segment_ids = np.array([[1, 1, 1, 1, 2, 3, 3, 4, 4, 4, 0, 0]])
    targets = np.array([[11, 12, 13, 0, 0, 31, 0, 41, 42, 0, 0, 0]])
    with on_mesh(context=context):
        ids, ahead, mask = jax.device_get(jax.jit(one_token_on)(Batch(targets, segment_ids, targets, targets > 0)))
    assert np.where(mask, ahead, -1).tolist() == [[12, 13, -1, -1, -1, -1, -1, 42, -1, -1, -1, -1]]
    assert ids.tolist() == [[1, 1, 1, 0, 0, 3, 0, 4, 4, 0, 0, 0]]


@pytest.mark.rehearsal
@pytest.mark.parametrize(("mesh", "rows", "accumulation"), [((2, 2, 2), APART, 2), ((1, 1, 4), PACKED, 1)])
def test_losses_gradients_and_loads_are_the_same_on_a_mesh_and_in_parts(folder, packed, mesh, rows, accumulation):
    with on_mesh(*mesh):
        assert_trees_close(differentiate(folder, rows, accumulation), packed, 1e-4)


def test_scoring_never_reads_the_head(folder):
    model = load_float32(folder)
    without = with_weights(model, {path: None for path in weights_of(model) if path.startswith("mtp.")})
    assert jax.eval_shape(without, batch_of(folder, PACKED)).lookahead is None


@pytest.mark.parametrize(("weight", "freeze", "trains"), [(0.1, (), True), (0, (), False), (0.1, ("mtp",), False)])
def test_the_head_changes_only_when_its_loss_is_on(folder, weight, freeze, trains):
    source, step = Source.open(str(folder)), replace(Step(), mtp_loss_weight=weight)
    trainer = Trainer.abstract(source, source.build(Execution()), jax.sharding.get_mesh(), step, freeze)
    assert any(path.startswith("mtp.") for path in trainer.changing) == trains


@pytest.mark.slow
def test_training_lowers_the_mtp_loss_and_the_export_holds_the_new_head(folder, tmp_path):
    run, data = str(tmp_path / "run"), write_chats(tmp_path, PACKED[0])
    lines = fine_tune(
        TrainSettings(model=str(folder), data=data, output=run, steps=3, batch_size=1, learning_rate=3e-3)
    )
    assert lines[-1]["mtp_loss"] < lines[0]["mtp_loss"]
    export(ExportSettings(model=run, output=str(tmp_path / "export")))
    before, after = (load_file(place / "model.safetensors") for place in (folder, tmp_path / "export"))
    assert before.keys() == after.keys()
    assert all((before[name] != after[name]).any() for name in before if name.startswith("mtp."))
