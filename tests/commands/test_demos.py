import re
from statistics import mean

import pytest

from tests.support import read_jsonl, run_command

pytestmark = pytest.mark.slow


def test_the_demo_learns_every_modality_from_its_media(tmp_path, optimised_commands):
    accuracies = re.findall(r"(image|video|audio) +(\d+)% +(\d+)%", run_command("train", "--output", tmp_path))
    assert [kind for kind, _, _ in accuracies] == ["image", "video", "audio"]
    assert all(int(true) >= 90 and int(shuffled) <= 35 for _, true, shuffled in accuracies), accuracies


def reward_gains(folder, *flags):
    before, after = re.search(
        r"([\d.]+) before, ([\d.]+) after", run_command("rl", "--output", folder, *flags)
    ).groups()
    lines = read_jsonl(folder / "metrics.jsonl")
    assert max(line["logprob_gap"] for line in lines) < 1e-4
    rewards = [line["reward"] for line in lines]
    return float(after) - float(before), mean(rewards[-5:]) - mean(rewards[:3])


@pytest.mark.parametrize(
    "seed", [0, pytest.param(1, marks=pytest.mark.rehearsal), pytest.param(2, marks=pytest.mark.rehearsal)]
)
def test_the_rl_demo_raises_its_reward(tmp_path, seed, optimised_commands):
    assert min(reward_gains(tmp_path, "--seed", seed)) >= 0.3


@pytest.mark.rehearsal
def test_shuffled_rewards_teach_nothing(tmp_path, optimised_commands):
    assert max(reward_gains(tmp_path, "--grpo.shuffle_rewards", "true")) < 0.3
