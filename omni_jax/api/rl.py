"""GRPO on prompts with images, video and audio."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from omni_jax.api.datasets import read_dataset
from omni_jax.api.generate import SamplingSettings
from omni_jax.api.session import required, start_jax
from omni_jax.api.train import TrainSettings, open_run, run_training
from omni_jax.data.dataset import Dataset
from omni_jax.data.loader import Loader
from omni_jax.data.plans import Planner
from omni_jax.errors import UserError, require_positive
from omni_jax.inputs.processor import Processor
from omni_jax.model.state import with_weights
from omni_jax.ops.workload import Workload
from omni_jax.rl.grpo import Grpo
from omni_jax.rl.rewards import AnswerCheck, load_reward
from omni_jax.rl.rollouts import Rollouts
from omni_jax.sharding import filled_rows
from omni_jax.train.loop import Figures, Work
from omni_jax.train.resume import Progress
from omni_jax.train.step import Step
from omni_jax.train.trainer import Trainer
from omni_jax.weights.source import Source


@dataclass(frozen=True, kw_only=True)
class RlSettings(SamplingSettings, TrainSettings):
    reward: tuple[str, ...] | str | None = None
    """exact_match, multiple_choice, number, or MODULE:FUNCTION taking (reply, row). Several add up."""
    grpo: Grpo = field(default_factory=Grpo)
    batch_size: int = 64
    """Replies a step, one a row."""
    slots: int = 64
    """The most replies in progress at once."""
    max_new_tokens: int | None = 512
    """Prompts are fitted into what this leaves of seq_len."""
    temperature: float | None = 1.0
    """Sampler and trainer both take log-probabilities at this temperature."""
    top_k: int | None = 0
    top_p: float | None = 1.0
    learning_rate: float | None = 1e-6
    router_bias_rate: float = 0.0
    mtp_loss_weight: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "temperature", "slots", "max_new_tokens")
        if self.batch_size % self.grpo.group_size:
            raise UserError(f"--grpo.group_size {self.grpo.group_size} does not divide --batch_size {self.batch_size}.")
        if required(self.max_new_tokens, "max_new_tokens") >= required(self.seq_len, "seq_len"):
            raise UserError(f"--max_new_tokens {self.max_new_tokens} leaves a prompt none of --seq_len {self.seq_len}.")

    @property
    def reward_names(self) -> tuple[str, ...]:
        return (self.reward,) if isinstance(self.reward, str) else tuple(self.reward or ())

    def workload(self, source: Source) -> Workload:
        slots = min(self.slots, self.batch_size)
        return dataclasses.replace(super().workload(source), slots=slots, prefill_chunk=self.prefill_chunk)

    def step(self) -> Step:
        return dataclasses.replace(
            super().step(), loss=self.grpo, temperature=required(self.temperature, "temperature")
        )

    def _for_prompts(self) -> TrainSettings:
        assert self.seq_len and self.max_new_tokens
        shared: dict[str, Any] = {field.name: getattr(self, field.name) for field in dataclasses.fields(TrainSettings)}
        shared.update(batch_size=self.batch_size // self.grpo.group_size, seq_len=self.seq_len - self.max_new_tokens)
        shared.update(packing=False, accumulation=1)
        return TrainSettings(**shared)

    def dataset(self, processor: Processor, data: str | None = None) -> Dataset:
        processor = processor.with_row_check(AnswerCheck(self.reward_names))
        return read_dataset(self._for_prompts(), processor, data, need_targets=False, generation_prompt=True)

    def planner(self, dataset: Dataset, seed: int | None = None) -> Planner:
        """Of prompts. Their one bucket sizes the towers; the replies set the tokens."""
        return dataclasses.replace(self._for_prompts(), max_buckets=1).planner(dataset, seed)


def reinforce(settings: RlSettings) -> list[Figures]:
    """Raise a reward with GRPO. Returns the lines of metrics.jsonl."""
    start_jax(settings)  # a reward's module may use JAX as it is imported
    rewards = [load_reward(name) for name in required(settings.reward_names or None, "reward")]
    with open_run(settings, for_prompts=True) as session:
        planner = settings.planner(settings.dataset(session.processor), settings.seed)
        held_out = settings.dataset(session.processor, settings.eval_data) if settings.eval_data else None
        sampling = dataclasses.replace(
            settings.sampling(session, settings.seed), logprob_temperature=settings.step().temperature
        )
        longest = max(int(dataset.footprints[:, 0].max()) for dataset in (planner.dataset, held_out) if dataset)
        started: list[Rollouts] = []

        @contextmanager
        def feed(trainer: Trainer, progress: Progress) -> Iterator[Iterator[Work]]:
            reference = None
            if settings.grpo.kl_weight:  # it shares the frozen weights
                targets = session.source.targets(trainer.model, session.mesh)
                start = session.source.read({path: targets[path] for path in trainer.changing}, settings.seed)
                reference = with_weights(trainer.frozen, start)
            engine = settings.engine(
                session, trainer.model, slots=min(settings.slots, settings.batch_size), longest_prompt=longest
            )
            started.append(Rollouts(trainer, engine, sampling, rewards, settings.grpo, reference))
            rows = filled_rows(settings.batch_size, session.mesh, settings.accumulation)
            # Loading the prompts ahead finds broken files, on which all hosts then agree.
            with Loader(planner, session.config, session.mesh, progress.position) as prompts:
                yield started[0].work(
                    prompts, planner.dataset, progress.step, rows, settings.limits(session.config).tokens
                )

        evaluator = (lambda *_: started[0].evaluate(settings.planner(held_out))) if held_out else None
        identity = {
            "--grpo.group_size": settings.grpo.group_size,
            "--grpo.shuffle_rewards": settings.grpo.shuffle_rewards,
            "--max_new_tokens": settings.max_new_tokens,
            "--reward": " + ".join(settings.reward_names),
        }
        return run_training(settings, session, settings.step(), planner, feed, evaluator, identity)
