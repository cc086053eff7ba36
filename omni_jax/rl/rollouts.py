"""Sample from the live weights, reward the replies, and make them the next step's batch."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import jax
import numpy as np
from jax.experimental import multihost_utils

from omni_jax.data.collate import place
from omni_jax.data.dataset import Dataset
from omni_jax.data.loader import LoadedStep
from omni_jax.data.plans import Planner
from omni_jax.generate.completion import Completion, Request
from omni_jax.generate.engine import Engine
from omni_jax.generate.programs import rung, size_ladder
from omni_jax.generate.sampling import Sampling
from omni_jax.model.omni import Omni
from omni_jax.model.state import weights_of
from omni_jax.rl.grpo import Grpo
from omni_jax.rl.rewards import Reward, checked_reward
from omni_jax.rl.trajectories import Trajectory, make_batch
from omni_jax.sharding import TOKENS, shard
from omni_jax.train.checkpoints import Progress
from omni_jax.train.loop import Figures, Work
from omni_jax.train.step import score_step
from omni_jax.train.trainer import Trainer


@dataclass(frozen=True)
class Rollouts:
    trainer: Trainer
    engine: Engine
    sampling: Sampling
    reward: Reward
    grpo: Grpo
    reference: Omni | None  # for the KL term

    def _play(
        self, dataset: Dataset, indices: Sequence[int], requests: Iterator[Request]
    ) -> tuple[list[Completion], np.ndarray]:
        self.engine.weights = weights_of(self.trainer.model)
        completions, rewards = list(self.engine.complete(requests)), []
        rows = [dataset.chat(index).row for index in indices]
        for done in completions:
            sample = dataset.blame(indices[done.number], f"prompt {done.request.prompt.id!r}, sample {done.sample}")
            # With the tag that the prompt opened, so that unfinished reasoning is not taken for an answer.
            rewards.append(
                checked_reward(self.reward, "<think>" * done.opens_in_thought + done.text, rows[done.number], sample)
            )
        # Hosts must agree even if the function is not deterministic.
        return completions, np.asarray(multihost_utils.broadcast_one_to_all(np.float32(rewards)), np.float64)

    def evaluate(self, dataset: Dataset) -> Figures:
        greedy = dataclasses.replace(self.sampling, temperature=0.0)
        _, rewards = self._play(
            dataset, range(len(dataset)), (Request(dataset[index], greedy) for index in range(len(dataset)))
        )
        return {"eval_reward": rewards.mean()}

    def work(self, planner: Planner, progress: Progress) -> Iterator[Work]:
        """A row is one reply. What is sampled depends on the seed and the step alone, so a resume repeats it."""
        config, group = self.trainer.frozen.config, self.grpo.group_size
        for step, plan in enumerate(planner.plans(progress.position), progress.step):
            random, indices = np.random.default_rng([self.sampling.seed, step]), [i for row in plan.rows for i in row]
            requests = (
                Request(
                    planner.dataset[index], dataclasses.replace(self.sampling, seed=int(random.integers(2**63))), group
                )
                for index in indices
            )
            completions, rewards = self._play(planner.dataset, indices, requests)
            advantages = self.grpo.advantages(random.permutation(rewards) if self.grpo.shuffle_rewards else rewards)
            rows = [[_trajectory(done, advantage)] for done, advantage in zip(completions, advantages, strict=True)]
            lengths = [len(row[0].example) for row in rows]
            rows += [[]] * (planner.rows * group - len(rows))
            bucket = dataclasses.replace(plan.bucket, tokens=rung(size_ladder(self.engine.context), max(lengths)))
            batch = place(make_batch(rows, config, bucket), jax.sharding.get_mesh())
            if self.reference is not None:
                logprobs = score_step(self.reference, batch, self.trainer.definition.temperature).logprobs
                batch = dataclasses.replace(
                    batch, values=batch.values | {"reference_logprobs": shard(logprobs, TOKENS)}
                )
            examples = tuple(tuple(trajectory.example for trajectory in row) for row in rows)
            figures = {"reward": rewards.mean(), "reply_tokens": np.mean([len(done.token_ids) for done in completions])}
            yield Work(LoadedStep(plan, examples, batch, sum(lengths), ()), figures)


def _trajectory(done: Completion, advantage: float) -> Trajectory:
    prompt = done.request.prompt
    trajectory = Trajectory.of_reply(prompt, done.token_ids, advantages=advantage, old_logprobs=done.logprobs)
    trajectory.example.loss_mask[[len(prompt) + place for place in done.forced]] = (
        False  # the policy did not choose these
    )
    return trajectory
