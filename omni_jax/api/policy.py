"""The model and its optimiser, for other people's reinforcement-learning loops."""

import dataclasses
from collections.abc import Sequence

import jax

from omni_jax.api.generate import SamplingSettings
from omni_jax.api.session import open_session, required
from omni_jax.api.train import TrainSettings
from omni_jax.batch import Batch, Bucket
from omni_jax.errors import UserError
from omni_jax.generate.completion import Completion, Request
from omni_jax.generate.engine import PREFILL_CHUNK, Engine
from omni_jax.hosts import on_first_host
from omni_jax.inputs.chat import Chat
from omni_jax.inputs.example import Example
from omni_jax.model.state import weights_of
from omni_jax.ops.workload import Workload
from omni_jax.paths import absolute_path
from omni_jax.rl.admission import admit
from omni_jax.rl.grpo import Grpo
from omni_jax.rl.trajectories import Trajectory, make_batch
from omni_jax.rl.whole_batch import linear_loss, linearise
from omni_jax.sharding import batch_shardings
from omni_jax.train.checkpoints import Checkpoints, claim_run
from omni_jax.train.resume import Progress, run_to_resume
from omni_jax.train.step import Loss, cross_entropy, score_step
from omni_jax.train.trainer import Trainer, read_figures
from omni_jax.weights.run import latest_step
from omni_jax.weights.source import Source


class _PolicySettings(TrainSettings):
    def workload(self, source: Source) -> Workload:
        """A policy also samples."""
        return dataclasses.replace(super().workload(source), slots=self.batch_size, prefill_chunk=PREFILL_CHUNK)


class Policy:
    """`loss(logprobs, batch)` returns {"loss": a sum, ...}; a step divides each by its supervised tokens.

    The loss always sees the whole batch. With `settings.accumulation`, that costs one more forward pass.
    Router biases stay fixed. With `settings.output`, `save` writes there and a new Policy resumes from there.
    """

    def __init__(self, settings: TrainSettings, loss: Loss = cross_entropy, temperature: float = 1.0) -> None:
        self.settings = settings
        self._engine: Engine | None = None
        # Only the built-in losses are known to be sums over tokens, which micro-batches can share.
        is_a_sum = loss is cross_entropy or type(loss) is Grpo
        self._whole_batch_loss = None if is_a_sum or settings.accumulation == 1 else loss
        step = dataclasses.replace(
            settings.step(),
            loss=linear_loss if self._whole_batch_loss else loss,
            temperature=temperature,
            router_bias_rate=0.0,
            mtp_loss_weight=0.0,
        )
        shared = {field.name: getattr(settings, field.name) for field in dataclasses.fields(TrainSettings)}
        with open_session(_PolicySettings(**shared), settings.recompute, for_prompts=True) as self.session:
            source = self.session.source
            model = source.build(self.session.execution, settings.adapters(source))
            trainer = Trainer.abstract(source, model, self.session.mesh, step, settings.freeze)
            self._record = settings.record(source, trainer, {})
            resume = run_to_resume(absolute_path(settings.output), self._record) if settings.output else None
            self.steps = self._saved_step = Progress.of(resume).step
            self._newest_step = self._stored_step() if resume else None  # a damaged one may follow the saved
            self.trainer = trainer.loaded(source, settings.seed, resume)

    def prepare(self, chat: Chat, *, generation_prompt: bool = True) -> Example:
        """Token ids and the media layout, within `settings.seq_len`."""
        limits = self.settings.limits(self.session.config, for_prompts=generation_prompt)
        return self.session.processor.prepare(chat, limits, generation_prompt=generation_prompt)

    def sample(self, requests: Sequence[Request]) -> list[Completion]:
        """From the live weights, up to the checkpoint's end tokens, with log-probabilities as `logprobs` gives them.

        A prompt and its reply together get `settings.seq_len` tokens.
        """
        if self._engine is None:
            context = self.settings.limits(self.session.config).tokens
            with self.session.active():
                tokenizer, slots = self.session.processor.tokenizer, self.settings.batch_size
                self._engine = Engine(self.trainer.model, tokenizer, slots=slots, context=context)
        self._engine.weights = weights_of(self.trainer.model)
        ends, temperature = (
            SamplingSettings().sampling(self.session, 0).stop_token_ids,
            self.trainer.definition.temperature,
        )

        def as_this_policy(request: Request) -> Request:
            stops = request.sampling.stop_token_ids + ends
            sampling = dataclasses.replace(request.sampling, stop_token_ids=stops, logprob_temperature=temperature)
            return dataclasses.replace(request, sampling=sampling)

        return list(self._engine.complete(map(as_this_policy, requests)))

    def batch(self, rows: Sequence[Sequence[Trajectory]], bucket: Bucket | None = None) -> Batch:
        """A global batch on the host. A fixed `bucket` avoids new compiles."""
        return make_batch(rows, self.session.config, bucket)

    def shardings(self, batch: Batch) -> Batch:
        """Where a producer should put each array, for it not to move again."""
        with self.session.active():
            return batch_shardings(batch, self.session.mesh)

    def logprobs(self, batch: Batch) -> jax.Array:
        """[rows, time]: of `batch.targets` under the loss mask, and 0 elsewhere."""
        with self.session.active():
            return score_step(self.trainer.model, self._admit(batch), self.trainer.definition.temperature).logprobs

    def step(self, batch: Batch, learning_rate: float) -> dict[str, float]:
        with self.session.active():
            if len(batch.token_ids) % self.settings.accumulation:
                raise UserError(
                    f"accumulation {self.settings.accumulation} does not divide {len(batch.token_ids)} rows."
                )
            batch, own_figures = self._admit(batch), dict[str, jax.Array]()
            if loss := self._whole_batch_loss:
                step = self.trainer.definition
                slopes, own_figures = linearise(self.trainer.model, batch, loss, step.temperature, step.accumulation)
                batch = dataclasses.replace(batch, values={"slopes": slopes})
            figures = self.trainer.step(batch, learning_rate) | read_figures(own_figures)
        self.steps += 1
        return figures

    def save(self) -> None:
        """As a run's folder, which every command takes as its model."""
        folder = absolute_path(required(self.settings.output, "output"))
        with claim_run(folder), self.session.active():
            if self._stored_step() != self._newest_step:
                raise UserError(f"Another job has saved in {folder} since this Policy read it. Choose another output.")
            if self._newest_step is not None and self.steps == self._saved_step:
                return
            with Checkpoints(folder, self._record, self.trainer, self._saved_step) as saver:
                saver.save(Progress(self.steps))
        self._saved_step = self._newest_step = self.steps

    def _stored_step(self) -> int | None:
        """The newest, as the first host sees it. The others' listings of a bucket may be stale."""
        return on_first_host(lambda: latest_step(absolute_path(required(self.settings.output, "output"))))

    def _admit(self, batch: Batch) -> Batch:
        return admit(batch, self.session.config, self.session.mesh)
