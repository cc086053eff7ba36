import dataclasses
import math

import jax
import numpy as np
import pytest

from omni_jax.api.check import RlCheckSettings
from omni_jax.api.plan import RlPlanSettings
from omni_jax.api.rl import RlSettings, reinforce
from omni_jax.batch import Batch
from omni_jax.demo.questions import write_questions
from omni_jax.errors import UserError
from omni_jax.rl.grpo import Grpo
from omni_jax.sharding import MeshShape
from omni_jax.train.optimizer import Optimizer
from omni_jax.weights.lora import Lora
from tests.support import read_jsonl, write_jsonl


def test_the_loss_of_a_case_worked_on_paper():
    """Ratios 1.5 and 0.5 under advantages +2 and -1, clipped to [0.8, 1.2]. The last token is masked.

    The four terms are min(3, 2.4), min(1, 1.6), min(-1.5, -1.2) and min(-0.5, -0.8), which sum to 1.1.
    Only the first token differs from the reference, by a factor of 2: its divergence is 2 - ln 2 - 1.
    """
    logprobs = np.log([[0.3, 0.1, 0.3, 0.1, 0.9]])
    values = {
        "advantages": np.array([[2, 2, -1, -1, 50.0]]),
        "old_logprobs": np.log([[0.2, 0.2, 0.2, 0.2, 1e-30]]),
        "reference_logprobs": np.log([[0.6, 0.1, 0.3, 0.1, 0.01]]),
    }
    batch, grpo = Batch(None, None, None, np.array([[1, 1, 1, 1, 0]], bool), values=values), Grpo(kl_weight=0.1)
    divergence = 1 - math.log(2)
    expected = {"loss": -1.1 + 0.1 * divergence, "kl": divergence, "clipped_share": 2, "logprob_gap": math.log(2)}
    assert jax.tree.map(float, grpo(logprobs, batch)) == pytest.approx(expected, rel=1e-5)
    gradient = jax.grad(lambda logprobs: grpo(logprobs, batch)["loss"])(logprobs)
    np.testing.assert_allclose(gradient, [[-0.1, -1, 1.5, 0, 0]], atol=1e-6)


def test_advantages_are_standardised_in_groups_and_equal_rewards_give_zero():
    np.testing.assert_allclose(
        Grpo(group_size=3).advantages(np.array([1, 2, 3, 0.1, 0.1, 0.1])), [-1, 0, 1, 0, 0, 0], rtol=1e-5
    )


def test_the_samplers_gap_is_a_capped_weight_and_clips_nothing():
    """The trainer finds the tokens 1.5, 0.5 and 4 times as likely as the sampler did. The cap is 2."""
    logprobs = np.log([[0.3, 0.1, 0.8]])
    values = {"advantages": np.array([[2, -1, 1.0]]), "sampler_logprobs": np.log([[0.2, 0.2, 0.2]])}
    batch = Batch(None, None, None, np.ones((1, 3), bool), values=values)
    expected = {"loss": -4.5, "clipped_share": 0, "logprob_gap": math.log(4)}
    assert jax.tree.map(float, Grpo()(logprobs, batch)) == pytest.approx(expected, rel=1e-5)
    gradient = jax.grad(lambda logprobs: Grpo()(logprobs, batch)["loss"])(logprobs)
    np.testing.assert_allclose(gradient, [[-3, 0.5, -2]], atol=1e-6)


def length(reply, row):
    return len(reply)


def constant(reply, row):
    return 0.1


def raises(reply, row):
    return row["missing"]


@pytest.fixture
def settings(small_model, tmp_path):
    questions = write_questions(tmp_path, "train", ["image", "video", "audio"], each=1, seed=0)
    return RlSettings(
        model=small_model,
        data=str(write_jsonl(tmp_path / "prompts.jsonl", [question.prompt() for question in questions])),
        output=str(tmp_path / "run"),
        reward=f"{__name__}:length",
        steps=4,
        batch_size=8,
        grpo=Grpo(group_size=4),
        max_new_tokens=12,
        temperature=0.7,
        top_p=0.9,
        learning_rate=3e-3,
        optimizer=Optimizer(warmup_share=0, final_share=1),
    )


@pytest.mark.parametrize(
    "changes",
    [
        {},
        pytest.param(
            {"lora": Lora(rank=2), "grpo": Grpo(group_size=4, kl_weight=0.1), "accumulation": 2}, marks=pytest.mark.slow
        ),
        pytest.param({"mesh": MeshShape(1, 2, 2)}, marks=pytest.mark.rehearsal),
        pytest.param({"mesh": MeshShape(2, 1, 1), "video_pruning": 0.5}, marks=pytest.mark.rehearsal),
    ],
)
def test_sampler_and_trainer_agree_before_and_after_updates(settings, changes):
    history = reinforce(dataclasses.replace(settings, **changes))
    assert all(line["logprob_gap"] < 1e-4 and line["grad_norm"] > 0 for line in history)
    if "lora" in changes:
        assert history[0]["kl"] < 1e-9 < 1e-6 < history[-1]["kl"]


@pytest.mark.slow
def test_nothing_is_clipped_in_bfloat16(settings, tmp_path):
    text = write_jsonl(tmp_path / "text.jsonl", [{"prompt": "What is this?"}] * 2)  # towers take long to compile
    narrow = Grpo(group_size=4, clip_low=1e-4, clip_high=1e-4)  # this small model's gap is far below the real one's
    (line,) = reinforce(dataclasses.replace(settings, data=str(text), dtype="bfloat16", grpo=narrow, steps=1))
    assert line["logprob_gap"] > 1e-3 and line["grad_norm"] > 0 and line["clipped_share"] == 0


def test_a_resumed_run_samples_the_same(settings, tmp_path):
    reinforce(dataclasses.replace(settings, steps=1))
    whole = reinforce(dataclasses.replace(settings, output=str(tmp_path / "whole")))
    assert [(line["reward"], line["grad_norm"]) for line in reinforce(settings)] == [
        (w["reward"], w["grad_norm"]) for w in whole
    ]


def test_rewards_add_up_and_equal_ones_give_a_zero_gradient(settings):
    (line,) = reinforce(dataclasses.replace(settings, reward=(f"{__name__}:constant",) * 2, steps=1))
    assert (line["loss"], line["grad_norm"], line["reward"]) == (0, 0, pytest.approx(0.2))


def test_a_reward_that_raises_names_its_sample(settings):
    with pytest.raises(UserError, match=r"prompts.jsonl, line \d.*'train-\w+-0', sample 0.*KeyError"):
        reinforce(dataclasses.replace(settings, reward=f"{__name__}:raises"))


def test_a_file_that_breaks_mid_run_costs_only_its_group(settings, tmp_path, caplog):
    picture = tmp_path / "media" / "train-image-0.png"
    picture.write_bytes(picture.read_bytes()[:200])
    last = reinforce(dataclasses.replace(settings, eval_data=settings.data, skip_bad_rows=True))[-1]
    assert last["broken_examples"] == 2 and last["eval_reward"] > 0
    assert f"Left out of the evaluation: {settings.data}, line 1" in caplog.text
    only_broken = write_jsonl(tmp_path / "broken.jsonl", read_jsonl(settings.data)[:1])
    with pytest.raises(UserError, match=r"No row of .* could be evaluated"):
        reinforce(dataclasses.replace(settings, eval_data=str(only_broken), output=str(tmp_path / "other"), steps=1))


@pytest.mark.parametrize("kind", [RlPlanSettings, RlCheckSettings])
def test_plan_and_check_see_the_job_that_rl_would_run(kind):
    assert vars(RlSettings()).items() <= vars(kind()).items()
