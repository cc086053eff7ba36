"""Sample from the live weights, reward the replies, and make them the next step's batch."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from omni_jax.batch import Batch, Bucket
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
from omni_jax.train.loop import Figures, Work
from omni_jax.train.scoring import held_out_steps
from omni_jax.train.step import score_step
from omni_jax.train.trainer import Trainer


@dataclass(frozen=True)
class Rollouts:
    trainer: Trainer
    engine: Engine
    sampling: Sampling
    rewards: Sequence[Reward]  # they add up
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
            reply = "<think>" * done.opens_in_thought + done.text
            rewards.append(sum(checked_reward(reward, reply, rows[done.number], sample) for reward in self.rewards))
        # Hosts must agree even if the function is not deterministic.
        return completions, np.asarray(multihost_utils.broadcast_one_to_all(np.float32(rewards)), np.float64)

    def evaluate(self, planner: Planner) -> Figures:
        """A pass through the loader first finds the broken files, on which all hosts then agree."""
        steps = held_out_steps(planner, self.trainer.frozen.config)
        indices = [step.plan.rows[row][0] for step in steps for row in _usable_rows(step)]
        dataset, greedy = planner.dataset, replace(self.sampling, temperature=0.0)
        _, rewards = self._play(dataset, indices, (Request(dataset[index], greedy) for index in indices))
        return {"eval_reward": rewards.mean()}

    def work(
        self, prompts: Iterable[LoadedStep], dataset: Dataset, first_step: int, rows_a_step: int, seq_len: int
    ) -> Iterator[Work]:
        """A row is one reply. What is sampled depends on the seed and the step alone, so a resume repeats it."""
        sizes = size_ladder(min(seq_len, self.engine.context))
        for step, loaded in enumerate(prompts, first_step):
            random = np.random.default_rng([self.sampling.seed, step])
            usable = _usable_rows(loaded)
            requests = (
                Request(
                    loaded.examples[row][0],
                    replace(self.sampling, seed=int(random.integers(2**63))),
                    self.grpo.group_size,
                )
                for row in usable
            )
            completions, rewards = self._play(dataset, [loaded.plan.rows[row][0] for row in usable], requests)
            advantages = self.grpo.advantages(random.permutation(rewards) if self.grpo.shuffle_rewards else rewards)
            rows = [[trajectory] for trajectory in map(_trajectory, completions, advantages)]
            lengths = [len(row[0].example) for row in rows]
            bucket = replace(loaded.plan.bucket, tokens=rung(sizes, max(lengths, default=1)))
            batch = self._batch(rows + [[]] * (rows_a_step - len(rows)), bucket)
            examples = tuple((row[0].example,) for row in rows)
            figures = {"reward": rewards.mean(), "reply_tokens": np.mean([len(done.token_ids) for done in completions])}
            sampled = replace(loaded, examples=examples, batch=batch, real_tokens=sum(lengths))
            yield Work(sampled, figures, on_policy=True)

    def _batch(self, rows: list[list[Trajectory]], bucket: Bucket) -> Batch:
        batch = make_batch(rows, self.trainer.frozen.config, bucket)
        zeros: Any = dict.fromkeys(self.grpo.value_names, np.zeros(batch.extent, np.float32))  # all rows may be empty
        batch = place(replace(batch, values=zeros | batch.values), jax.sharding.get_mesh())
        if self.reference is None:
            return batch
        logprobs = score_step(self.reference, batch, self.trainer.definition.temperature).logprobs
        return replace(batch, values=batch.values | {"reference_logprobs": shard(logprobs, TOKENS)})


def _usable_rows(prompts: LoadedStep) -> list[int]:
    return [row for row, held in enumerate(prompts.examples) if held and (row, 0) not in prompts.broken_seats]


def _trajectory(done: Completion, advantage: float) -> Trajectory:
    prompt = done.request.prompt
    trajectory = Trajectory.of_reply(prompt, done.token_ids, advantages=advantage, sampler_logprobs=done.logprobs)
    not_chosen = [len(prompt) + place for place in done.forced]
    trajectory.example.loss_mask[not_chosen] = False
    return trajectory
