"""Against transformers' values in tests/goldens."""

import jax
import numpy as np
import pytest

from omni_jax.api.generate import GenerateSettings, generate_replies
from omni_jax.model.state import weights_of
from omni_jax.train.step import Step, trainable_paths
from omni_jax.weights.names import tensors
from tests.goldens.family import CONFIGS, GOLDENS, read_golden, sketch, write_sibling
from tests.goldens.ours import CHATS, TOLERANCE, assert_same_scores, batch_of, load_float32, scores, write_chats
from tests.support import CHECKPOINT


def test_the_gradient_of_every_tensor_matches_transformers():
    golden, model = read_golden("gradients"), load_float32(CHECKPOINT)
    # On transformers' own mel features: in float32, theirs and ours are each up to 4e-4 from the exact ones.
    batch = batch_of(CHECKPOINT, [list(CHATS)[:12]], np.load(GOLDENS / "mel_frames.npy"))
    weights = {path: weights_of(model)[path] for path in trainable_paths(model, ())}
    gradients, metrics, _ = jax.device_get(jax.jit(Step().gradients)(model, weights, batch))

    assert np.sum(jax.device_get(batch.loss_mask)) == golden["supervised"]
    assert metrics["loss"] == pytest.approx(golden["loss"], abs=1e-5)
    sketches = {part.name: sketch(part.name, part.of(gradients[part.path])) for part in tensors(gradients)}
    assert sketches.keys() == golden["sketches"].keys()
    for name, expected in golden["sketches"].items():
        assert np.linalg.norm(sketches[name] - expected) <= 2e-4 * expected[0], name


@pytest.mark.parametrize("name", CONFIGS)
def test_a_sibling_gives_the_log_probabilities_of_transformers(name, tmp_path):
    expected = read_golden(name)["chats"]
    unread = ["messages.reasoning_content"] if name == "nano_v2_vl" else []  # by its template
    assert_same_scores(scores(write_sibling(tmp_path / name, name), expected, ignore_fields=unread), expected)


@pytest.mark.slow
def test_tiny_and_huge_time_steps_stay_unclamped_through_a_long_prefill_and_decoding(tmp_path):
    expected, folder = read_golden("nemotron_h")["greedy"], write_sibling(tmp_path / "model", "nemotron_h")
    data, count = write_chats(tmp_path, ["text-2000"], prompts=True), len(expected["token_ids"])
    (row,) = generate_replies(
        GenerateSettings(model=str(folder), data=data, temperature=0, max_new_tokens=count, prefill_chunk=512)
    )
    assert row["prompt_length"] > 2000
    assert row["token_ids"] == expected["token_ids"]
    np.testing.assert_allclose(row["logprobs"], expected["logprobs"], rtol=0, atol=TOLERANCE)
