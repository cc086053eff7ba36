"""In loss and in the gradient of every weight, nothing about a batch's arrangement matters."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from omni_jax.batch import Bucket
from omni_jax.data.buckets import bucket_for
from omni_jax.data.collate import collate, place
from omni_jax.model.layers import Execution
from omni_jax.model.state import weights_of, with_weights
from omni_jax.ops.kernels import Kernels
from omni_jax.train.step import Step, trainable_paths
from omni_jax.weights.source import Source
from tests.support import CHECKPOINT, assert_trees_close, on_mesh, reference_examples

TOLERANCE = 1e-4
STEP = Step(auxiliary_loss_weight=0.01)
# The second row has no media, the last no document, and their supervised counts differ widely.
ROWS = [
    ["images-three", "audio-two", "text-short"],
    ["text-long"],
    ["video-audio", "image-small", "text-turns"],
    [],
]
gradients_of = jax.jit(Step.gradients, static_argnums=0)


def examples(rows=ROWS):
    return [[reference_examples()[name] for name in row] for row in rows]


BUCKET = bucket_for(examples())


def outcome(rows, bucket=BUCKET, mesh=(1, 1, 1), step=STEP, execution=Execution(), bias=None, edit=None):  # noqa: B008
    with on_mesh(*mesh):
        source, mesh = Source.open(str(CHECKPOINT)), jax.sharding.get_mesh()
        model = source.build(execution)
        weights = source.read(source.targets(model, mesh, float32=set(weights_of(model))))
        if bias is not None:
            weights |= {path: weights[path] + bias for path in weights if path.endswith("correction_bias")}
        trained = {path: weights[path] for path in trainable_paths(model, ())}
        batch = collate(rows, bucket, model.config)
        batch = place(edit(batch) if edit else batch, mesh)
        gradients, metrics, loads = jax.device_get(gradients_of(step, with_weights(model, weights), trained, batch))
    rounds = metrics.pop("exchange_rounds")
    assert rounds == 1 or mesh.size > 1
    return {"gradients": gradients, "metrics": metrics, "loads": loads}


@functools.cache
def baseline():
    return outcome(examples())


def assert_same(actual, expected=None):
    expected = expected or baseline()
    np.testing.assert_equal(actual["loads"], expected["loads"])
    assert_trees_close(actual, expected, TOLERANCE)


def test_every_weight_gets_a_finite_gradient():
    for path, gradient in baseline()["gradients"].items():
        assert np.isfinite(gradient).all() and gradient.any(), path


def test_packed_equals_alone():
    everyone = [example for row in examples() for example in row]
    step = dataclasses.replace(STEP, auxiliary_loss_weight=0.0)
    alone = [outcome([[example], [], [], []], step=step) for example in everyone]
    shares = np.array([example.loss_mask.sum() for example in everyone]) / sum(e.loss_mask.sum() for e in everyone)
    expected = jax.tree.map(lambda *parts: np.tensordot(shares, parts, 1), *alone)
    expected["loads"] = jax.tree.map(lambda *parts: sum(parts), *(result["loads"] for result in alone))
    assert_same(outcome(examples(), step=step), expected)


def test_the_auxiliary_loss_is_a_mean_over_documents():
    alone = [outcome([[example], [], [], []])["metrics"]["auxiliary_loss"] for row in examples() for example in row]
    assert baseline()["metrics"]["auxiliary_loss"] == pytest.approx(np.mean(alone), rel=1e-5)
    assert 3 < np.mean(alone) < 6  # three expert layers, each 1 when even


@pytest.mark.slow
def test_padding_changes_nothing_whatever_it_holds():
    def fill_padding(batch):
        noise = np.random.default_rng(0).integers(0, 384, batch.token_ids.shape, np.int32)
        return dataclasses.replace(batch, token_ids=np.where(batch.segment_ids > 0, batch.token_ids, noise))

    larger = Bucket(BUCKET.tokens + 192, BUCKET.patches + 64, 2 * 3072, video=True)
    assert_same(outcome([*examples(), []], larger, edit=fill_padding))


def test_routers_count_real_tokens_only():
    tokens = sum(len(example) for row in examples() for example in row)
    assert {int(load.sum()) for load in baseline()["loads"].values()} == {3 * tokens}


def test_accumulated_equals_one_batch():
    assert_same(outcome(examples(), step=dataclasses.replace(STEP, accumulation=4)))


@pytest.mark.parametrize(
    "mesh",
    [
        (1, 1, 4),
        pytest.param((2, 2, 2), marks=pytest.mark.slow),
        pytest.param((1, 4, 1), marks=pytest.mark.rehearsal),
        pytest.param((1, 4, 4), marks=pytest.mark.rehearsal),
    ],
)
def test_a_mesh_equals_one_device(mesh):
    assert_same(outcome(examples(), mesh=mesh))


@pytest.mark.parametrize("mesh", [(1, 1, 4), pytest.param((1, 4, 4), marks=pytest.mark.rehearsal)])
def test_no_token_is_dropped_when_all_choose_the_same_experts(mesh):
    bias = np.float32([10] * 3 + [0] * 13)
    expected = outcome(examples(), bias=bias)
    assert all(np.count_nonzero(load) == 3 for load in expected["loads"].values())
    assert_same(outcome(examples(), mesh=mesh, bias=bias), expected)


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [(3, 1, 1), pytest.param((1, 2, 3), marks=pytest.mark.rehearsal)])
def test_a_mesh_that_divides_little_with_accumulation(mesh):
    assert_same(outcome(examples(), mesh=mesh, step=dataclasses.replace(STEP, accumulation=2)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "execution",
    [
        pytest.param(Execution(recompute="none"), marks=pytest.mark.rehearsal),
        Execution(recompute="selective", kernels=Kernels(scan="pallas_tpu_interpret")),
    ],
)
def test_recomputation_and_kernels_change_nothing(execution):
    assert_same(outcome(examples(), execution=execution))
