import dataclasses
import functools
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

from omni_jax import Chat, Example, Policy, Request, Sampling, TrainSettings, Trajectory
from omni_jax.batch import Bucket
from omni_jax.errors import UserError
from omni_jax.sharding import MeshShape
from tests.rl import presharded
from tests.rl.presharded import as_a_producer_would, multimodal_batch, outcome, weighted_loss
from tests.support import REFERENCE, assert_trees_close, compiles, read_jsonl

policy_on = functools.cache(presharded.policy_on)


@pytest.fixture
def policy(small_model):
    return policy_on(small_model, 1)


@pytest.mark.parametrize(
    "context", [1, pytest.param(2, marks=pytest.mark.rehearsal), pytest.param(4, marks=pytest.mark.slow)]
)
def test_host_and_presharded_batches_reach_the_same_step(small_model, policy, context):
    sharded, batch = policy_on(small_model, context), multimodal_batch(policy)
    from_host = outcome(sharded, batch)
    with compiles() as names:
        np.testing.assert_equal(outcome(sharded, as_a_producer_would(sharded, batch)), from_host)
    assert not [name for name in names if "_step" in name]
    assert_trees_close(from_host, outcome(policy, batch), 1e-4)
    assert from_host["loss"] == pytest.approx(
        -(from_host["logprobs"] * batch.values["advantages"]).sum() / 12, rel=1e-5
    )


@pytest.mark.rehearsal
def test_across_two_processes(small_model, policy, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        command = [sys.executable, "-m", "tests.rl.presharded", small_model, f"127.0.0.1:{probe.getsockname()[1]}"]
    hosts = [subprocess.Popen([*command, str(index), tmp_path / f"{index}.npz"]) for index in range(2)]
    try:
        assert [host.wait(500) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    assert_trees_close(dict(np.load(tmp_path / "1.npz")), outcome(policy, multimodal_batch(policy)), 1e-4)


@pytest.mark.rehearsal
def test_a_presharded_row_of_65536_tokens_on_sixteen_devices(small_model, policy):
    sharded = Policy(TrainSettings(model=small_model, mesh=MeshShape(1, 4, 4)), weighted_loss)
    prompt = policy.prepare(Chat.from_json(read_jsonl(REFERENCE / "prompts.jsonl")[3], REFERENCE))
    reply = np.random.default_rng(0).integers(20, 300, 2999 - len(prompt))
    one = Trajectory.of_reply(prompt, reply, advantages=1.0)
    batch = as_a_producer_would(sharded, sharded.batch([[one] * 21], Bucket(65536, patches=2048)))
    alone = np.asarray(policy.logprobs(policy.batch([[one]])))[0, :2999]
    documents = np.asarray(sharded.logprobs(batch))[0, : 21 * 2999].reshape(21, 2999)
    assert (
        np.quantile(np.abs(documents - alone), 0.999) < 1e-4
    )  # among so many tokens a few lie on a tie between experts
    assert sharded.step(batch, 1e-3)["loss"] == pytest.approx(-alone.sum() / len(reply), rel=1e-4)


def test_a_context_local_slice_is_refused_with_both_lengths(policy):
    batch = multimodal_batch(policy)
    time = batch.token_ids.shape[1]
    everything = jax.tree.map(lambda array: array[:, : time // 4] if array.shape[1] == time else array, batch)
    for sliced in (dataclasses.replace(batch, token_ids=batch.token_ids[:, : time // 4]), everything):
        for use in (policy.logprobs, lambda batch: policy.step(batch, 0.0)):
            with pytest.raises(UserError, match=rf"\(2, {time // 4}\).* {time} tokens"):
                use(sliced)


@pytest.mark.parametrize(
    ("array_of", "place", "value", "cause"),
    [
        (lambda batch: batch.token_ids, (1, 0), 384, "outside the vocabulary"),
        (lambda batch: batch.segment_ids, (0, 2), 3, "segment ids"),
        (lambda batch: batch.loss_mask, (1, -1), True, "loss mask on padding"),
        (lambda batch: batch.targets, (1, slice(None)), 9, "not the next tokens"),
        (lambda batch: batch.values["advantages"], (0, 0), np.nan, "advantages that are not finite"),
        (lambda batch: batch.patches.output_index, (0, 0), 3, "image placeholders"),
        (lambda batch: batch.sounds.output_index, (0, slice(None)), -1, "audio placeholders"),
    ],
)
def test_an_inconsistent_batch_is_refused(policy, array_of, place, value, cause):
    batch = multimodal_batch(policy)
    array_of(batch)[place] = value
    for form in (batch, as_a_producer_would(policy, batch)):
        with pytest.raises(UserError, match=cause):
            policy.step(form, 0.0)


def test_values_of_the_wrong_length_are_refused():
    with pytest.raises(UserError, match=r"shape \(2,\) for 3 tokens"):
        Trajectory.of_reply(Example(0, np.array([5]), np.array([False])), [1, 2, 3], advantages=[1, 2])


def test_padding_on_both_sides_filled_with_noise_changes_nothing(policy):
    batch, shift = multimodal_batch(policy), 5
    assert not batch.segment_ids[:, -shift:].any()
    moved = jax.tree.map_with_path(
        lambda path, array: (
            np.roll(array, shift, 1)
            if len(path) == 1 or "output_index" in str(path) or "values" in str(path)
            else array
        ),
        batch,
    )
    noise = np.random.default_rng(0).integers(0, 384, batch.token_ids.shape, np.int32)
    moved = dataclasses.replace(moved, token_ids=np.where(moved.segment_ids > 0, moved.token_ids, noise))
    np.testing.assert_allclose(policy.logprobs(moved), np.roll(policy.logprobs(batch), shift, 1), atol=1e-5)


def test_a_policy_samples_from_its_live_weights_saves_and_resumes(small_model, tmp_path):
    settings = TrainSettings(model=small_model, output=str(tmp_path), seq_len=512)
    policy = Policy(settings, weighted_loss)
    batch = multimodal_batch(policy)
    request = Request(Example(0, np.array([5, 6]), np.zeros(2, bool)), Sampling(max_new_tokens=2))
    (before,) = policy.sample([request])
    policy.step(batch, 1e-2)
    assert policy.sample([request])[0].logprobs != before.logprobs
    policy.save()
    resumed = Policy(settings, weighted_loss)
    assert (resumed.steps, resumed.step(batch, 1e-2)) == (1, policy.step(batch, 1e-2))
    resumed.save()
    with pytest.raises(UserError, match="Another job has saved"):
        policy.save()


def pairwise_loss(logprobs, batch):
    totals = logprobs.sum(axis=1).reshape(-1, 2, out_sharding=jax.P())
    margins = totals[:, 0] - totals[:, 1]
    return {"loss": -jax.nn.log_sigmoid(margins).sum(), "margin": margins.sum(), "margin_gap": margins.max()}


def text_batch(policy):
    prompt = Example(0, np.array([5, 6]), np.zeros(2, bool))
    return policy.batch([[Trajectory.of_reply(prompt, [70 + row, 90 - row])] for row in range(4)])


@functools.cache
def pairwise_policy(model, accumulation, data=1):
    return Policy(TrainSettings(model=model, accumulation=accumulation, mesh=MeshShape(data, 1, 1)), pairwise_loss)


@pytest.mark.slow
@pytest.mark.parametrize(("accumulation", "data"), [(4, 1), pytest.param(2, 2, marks=pytest.mark.rehearsal)])
def test_a_pairwise_loss_does_not_depend_on_accumulation(small_model, accumulation, data):
    whole, split = pairwise_policy(small_model, 1), pairwise_policy(small_model, accumulation, data)
    expected = outcome(whole, text_batch(whole))
    assert abs(expected["margin"]) > 1e-3
    assert_trees_close(outcome(split, text_batch(split)), expected, 1e-4)


@pytest.mark.slow
def test_a_step_on_text_leaves_both_projectors_as_they_are(small_model):
    policy = pairwise_policy(small_model, 1)
    with policy.session.active():
        before = jax.tree.map(lambda array: array.copy(), policy.trainer.state)
    policy.step(text_batch(policy), 0.1)
    after, policy.trainer.state = policy.trainer.state.weights, before
    parts = {path.partition(".")[0] for path in after}
    changed = {path.partition(".")[0] for path in after if not np.array_equal(after[path], before.weights[path])}
    assert (changed, parts) == ({"language"}, {"language", "vision_projector", "audio_projector"})
