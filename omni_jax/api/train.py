"""Supervised fine-tuning."""

import dataclasses
import itertools
import logging
import math
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import numpy as np
from etils import epath

from omni_jax.api.datasets import DataSettings, read_dataset
from omni_jax.api.session import ModelSettings, Session, open_session, required, start_jax
from omni_jax.batch import Bucket
from omni_jax.data.collate import placed_batch_shapes
from omni_jax.data.dataset import Dataset
from omni_jax.data.loader import Loader
from omni_jax.data.plans import Planner, Position
from omni_jax.errors import UserError, require_positive
from omni_jax.inputs.processor import Processor
from omni_jax.model.layers import Recompute
from omni_jax.ops.workload import Workload
from omni_jax.paths import absolute_path
from omni_jax.sharding import filled_rows
from omni_jax.train.checkpoints import Checkpoints, claim_run
from omni_jax.train.compiler import Compiler
from omni_jax.train.loop import Cadence, Figures, Work, fit
from omni_jax.train.metrics import Reporter, read_metrics
from omni_jax.train.optimizer import Optimizer
from omni_jax.train.resume import Progress, run_to_resume
from omni_jax.train.scoring import evaluate
from omni_jax.train.step import Part, Step, score_step
from omni_jax.train.trainer import Trainer
from omni_jax.weights.lora import Lora
from omni_jax.weights.run import RunRecord, saved_steps
from omni_jax.weights.source import Source

log = logging.getLogger(__name__)

# The settings that decide which tokens make which step.
_DATA_ORDER = (
    "seq_len",
    "batch_size",
    "packing",
    "seed",
    "max_image_tokens",
    "max_audio_seconds",
    "video_pruning",
    "video_sound",
)
# A resume says which flags differ from the last start's, but for these: they are places, or the run keeps them.
_UNREMARKED = ("--model", "--data", "--output", "--hosts.", "--video_", "--chat_template", "--thinking", "--keep_")
_USUAL_CHECKPOINTS = 2
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


@dataclass(frozen=True, kw_only=True)
class TrainSettings(DataSettings, ModelSettings):
    output: str | None = None
    """The run's folder, local or gs://. The same command again resumes it."""
    steps: int | None = None
    """Optimiser steps; the data repeats as needed. By default one pass over it."""
    seq_len: int | None = 4096
    """The most tokens in a row. A longer example has its images shrunk, then its video thinned."""
    learning_rate: float | None = None
    """The peak rate. By default 1e-5, or 1e-4 under LoRA."""
    optimizer: Optimizer = field(default_factory=Optimizer)
    accumulation: int = 1
    """Take the batch in this many parts, to save memory. The result is the same."""
    recompute: Recompute = "all"
    """What the backward pass computes again: all of each layer, all but its projections (selective), or none."""
    freeze: tuple[Part, ...] = ("vision", "audio")
    """Parts that full fine-tuning leaves alone. So is any part that the data never reaches."""
    lora: Lora = field(default_factory=Lora)
    router_bias_rate: float = 1e-3
    """How far each router's bias moves towards an even load each step. 0 turns that off."""
    auxiliary_loss_weight: float = 0.0
    """Of the per-document balancing loss, which is reported apart from the loss."""
    mtp_loss_weight: float = 0.1
    """Of the multi-token prediction loss, if the checkpoint has such a head. It is reported apart from the loss."""
    eval_data: str | None = None
    eval_every: int = 100
    """Steps between evaluations. The last step has one too."""
    checkpoint_every: int = 100
    keep_checkpoints: int | None = None
    """How many of the newest stay. By default 2, or as many as the run kept so far."""
    seed: int = 0
    """Of the data's order and new adapters."""
    profile: bool = False
    """Write a trace of three early steps to OUTPUT/tensorboard."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "steps", "accumulation", "eval_every", "checkpoint_every", "keep_checkpoints")
        if self.batch_size % self.accumulation:
            raise UserError(f"--accumulation {self.accumulation} does not divide --batch_size {self.batch_size}.")
        for name in ("learning_rate", "router_bias_rate", "auxiliary_loss_weight", "mtp_loss_weight", "seed"):
            if not 0 <= (getattr(self, name) or 0) < _LARGEST_FLOAT32:
                raise UserError(f"--{name} is {getattr(self, name)}; it must be 0 or more, and finite.")

    def default_compile_cache(self) -> str | None:
        """Only the first host writes it, so with several it goes where all can read."""
        if self.output and jax.process_count() > 1:
            return str(absolute_path(self.output) / "xla")
        return super().default_compile_cache()

    def run_folder(self) -> epath.Path | None:
        return absolute_path(self.output) if self.output else None

    def workload(self, source: Source) -> Workload:
        rows, tokens = self.batch_size // self.accumulation, self.limits(source.config).tokens
        return Workload(rows, tokens, gradients=True, adapter_rank=self.adapters(source).rank)

    def step(self) -> Step:
        return Step(
            self.optimizer,
            accumulation=self.accumulation,
            router_bias_rate=self.router_bias_rate,
            auxiliary_loss_weight=self.auxiliary_loss_weight,
            mtp_loss_weight=self.mtp_loss_weight,
        )

    def dataset(self, processor: Processor, data: str | None = None) -> Dataset:
        return read_dataset(self, processor, data)

    def adapters(self, source: Source) -> Lora:
        """A source that has adapters goes on training them."""
        if source.lora.rank and self.lora.rank and self.lora != source.lora:
            raise UserError(f"{self.model} has adapters ({source.lora}). Leave --lora out, or export it first.")
        return source.lora if source.lora.rank else self.lora

    def record(self, source: Source, trainer: Trainer, identity: dict[str, Any]) -> RunRecord:
        earlier = source.run
        return RunRecord(
            base=source.base,
            base_fingerprint=source.fingerprint,
            lora=self.adapters(source),
            trained=tuple(sorted(trainer.changing)),
            inherited=tuple(sorted(set(earlier.paths if earlier else ()) - set(trainer.changing))),
            identity={"weights to start from": earlier and f"{earlier.folder.name}, step {earlier.step}"} | identity,
            conventions=source.conventions,
            base_files=source.base_files,
            keep_checkpoints=self.keep_checkpoints or self._checkpoints_kept_so_far(),
            flags={flag: value for flag, value in self.flags().items() if not flag.startswith(_UNREMARKED)},
        )

    def _checkpoints_kept_so_far(self) -> int:
        folder, resumed = self.run_folder(), self.resumed_record()
        if not (folder and resumed):
            return _USUAL_CHECKPOINTS
        return resumed.keep_checkpoints or max(_USUAL_CHECKPOINTS, len(saved_steps(folder)))

    def frozen_parts(self, buckets: Collection[Bucket]) -> set[Part]:
        """Weight decay alone would erode a tower that the data never reaches."""
        frozen = set(self.freeze)
        if not any(bucket.patches for bucket in buckets):
            frozen |= {"vision", "vision_projector"}
        if not any(bucket.audio_frames for bucket in buckets):
            frozen |= {"audio", "audio_projector"}
        return frozen


def _steps_in_one_pass(planner: Planner) -> int:
    return 1 + sum(1 for _ in itertools.takewhile(lambda plan: plan.next_position.epoch == 0, planner.plans()))


def _thinking_as(dataset: Dataset, session: Session) -> Session:
    """A model that learns to answer without reasoning should later be asked that way."""
    conventions = dataclasses.replace(session.source.conventions, thinking=dataset.thinks)
    return dataclasses.replace(session, source=dataclasses.replace(session.source, conventions=conventions))


@contextmanager
def open_run(settings: TrainSettings, *, for_prompts: bool = False) -> Iterator[Session]:
    """A session that holds the claim to `settings.output`."""
    folder = absolute_path(required(settings.output, "output"))
    start_jax(settings)
    with claim_run(folder), open_session(settings, settings.recompute, for_prompts=for_prompts) as session:
        yield session


def run_training(
    settings: TrainSettings,
    session: Session,
    step: Step,
    planner: Planner,
    feed: Callable[[Trainer, Progress], AbstractContextManager[Iterator[Work]]],
    evaluator: Callable[[Trainer, Compiler], Figures] | None,
    identity: dict[str, Any] | None = None,
    compile_ahead: Callable[[Compiler, Trainer, Position, int], None] | None = None,
) -> list[Figures]:
    """Start or resume the run in `settings.output`. `identity` adds to what a resume must leave unchanged.

    `session` comes from `open_run`.
    `compile_ahead` is called before any weight is read, with the data's position and the number of steps left.
    """
    source, folder = session.source, absolute_path(required(settings.output, "output"))
    if source.run and source.run.folder == folder:
        raise UserError(f"--model and --output are both {folder}. To resume it, give --model {source.base}.")
    lora = settings.adapters(source)
    model = source.build(session.execution, lora)
    trainer = Trainer.abstract(source, model, session.mesh, step, settings.frozen_parts(planner.buckets))
    facts = {"data": planner.dataset.fingerprint} | {f"--{name}": getattr(settings, name) for name in _DATA_ORDER}
    record = settings.record(source, trainer, facts | (identity or {}))
    record = dataclasses.replace(record, data_contents=planner.dataset.contents)
    resume = run_to_resume(folder, record, planner.dataset)
    progress, steps = Progress.of(resume), settings.steps or _steps_in_one_pass(planner)
    if progress.step >= steps:
        log.info("%s has already reached step %d.", folder, progress.step)
        return read_metrics(folder)

    size = sum(math.prod(weight.shape) for weight in trainer.state.weights.values())
    log.info("Training %s parameters from step %d to %d. Buckets:", f"{size:,}", progress.step + 1, steps)
    for bucket in planner.buckets:
        log.info("  %s", bucket)
    if empty := filled_rows(settings.batch_size, session.mesh, settings.accumulation) - settings.batch_size:
        log.warning("Each step gets %d empty rows: --batch_size is no multiple of --mesh.data x --accumulation.", empty)
    peak = (1e-4 if lora.rank else 1e-5) if settings.learning_rate is None else settings.learning_rate
    with Compiler(session.mesh.devices.flat[0].platform, session.active) as compiler:
        if compile_ahead:
            compile_ahead(compiler, trainer, progress.position, steps - progress.step)
        trainer = trainer.loaded(source, settings.seed, resume)
        learning_rates = settings.optimizer.learning_rates(peak, steps, progress.step, progress.learning_rate).tolist()
        cadence = Cadence(
            settings.checkpoint_every,
            settings.eval_every,
            evaluate=(lambda: evaluator(trainer, compiler)) if evaluator else None,
            profile_folder=str(folder / "tensorboard") if settings.profile else None,
        )
        with (
            feed(trainer, progress) as work,
            Checkpoints(folder, record, trainer, progress.step) as checkpoints,
            Reporter(folder, progress.step + 1, steps) as reporter,
        ):
            compiler.clear_devices()
            fit(trainer, work, learning_rates, progress, cadence, checkpoints, reporter, compiler)
    return reporter.history


def fine_tune(settings: TrainSettings) -> list[Figures]:
    """Fine-tune a model on chats. Returns the lines of metrics.jsonl."""
    with open_run(settings) as session:
        planner = settings.planner(settings.dataset(session.processor), settings.seed)
        session = _thinking_as(planner.dataset, session)
        one_part = dataclasses.replace(
            settings, batch_size=settings.batch_size // settings.accumulation, accumulation=1
        )
        held_out = settings.eval_data and one_part.planner(settings.dataset(session.processor, settings.eval_data))
        held_out_buckets = held_out.buckets_ahead(Position()) if held_out else []

        def compile_ahead(compiler: Compiler, trainer: Trainer, start: Position, steps: int) -> None:
            rows = filled_rows(settings.batch_size, session.mesh, settings.accumulation)
            for bucket in planner.buckets_ahead(start, steps):
                batch = placed_batch_shapes(session.config, rows, bucket, session.mesh)
                compiler.start(bucket, partial(trainer.trace, batch))
            rows = filled_rows(one_part.batch_size, session.mesh)
            for bucket in held_out_buckets:
                batch = placed_batch_shapes(session.config, rows, bucket, session.mesh)
                compiler.start(("evaluation", bucket), partial(score_step.trace, trainer.model, batch))

        @contextmanager
        def feed(_: Trainer, progress: Progress) -> Iterator[Iterator[Work]]:
            with Loader(planner, session.config, session.mesh, progress.position, settings.accumulation) as loader:
                yield map(Work, loader)

        def evaluator(trainer: Trainer, compiler: Compiler) -> Figures:
            assert held_out
            for bucket in held_out_buckets:
                compiler.wait_for(("evaluation", bucket))
            return evaluate(trainer.model, held_out)

        return run_training(
            settings,
            session,
            settings.step(),
            planner,
            feed,
            evaluator if held_out else None,
            compile_ahead=compile_ahead,
        )
