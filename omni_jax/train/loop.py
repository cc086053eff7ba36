"""The training loop. Supervised and reinforcement learning differ only in where its batches come from.

The host stays a step ahead of the devices: it dispatches a step, and only then reports the one before. It lets the
devices catch up when something needs that step's own weights, as a checkpoint or an evaluation does.
"""

import contextlib
import logging
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Self

import jax

from omni_jax.data.dataset import DataChanged
from omni_jax.data.loader import LoadedStep
from omni_jax.errors import Interrupted, UserError
from omni_jax.hardware import peak_flops
from omni_jax.hosts import gather_news
from omni_jax.train.checkpoints import Checkpoints
from omni_jax.train.compiler import Compiler
from omni_jax.train.flops import FlopCounter
from omni_jax.train.metrics import Reporter
from omni_jax.train.resume import Progress
from omni_jax.train.step import Metrics
from omni_jax.train.trainer import Trainer, read_figures

log = logging.getLogger(__name__)

type Figures = dict[str, float]

_MOST_SKIPPED_IN_A_ROW = 20
_BROKEN_ALLOWANCE, _BROKEN_SHARE = 10, 0.01
_PROFILED_STEPS = range(3, 6)  # counted from this start, so after the first compile


@dataclass(frozen=True)
class Cadence:
    checkpoint_every: int
    evaluate_every: int
    evaluate: Callable[[], Figures] | None = None
    profile_folder: str | None = None


@dataclass(frozen=True)
class Work:
    """One step's batch, with any figures that making it gave."""

    loaded: LoadedStep
    figures: Figures = field(default_factory=dict)
    on_policy: bool = False  # the next batch is sampled from the weights that this step leaves


@contextlib.contextmanager
def _stop_requests() -> Iterator[Callable[[], int]]:
    """Yields a function that gives the signal that any host has had, or 0. A second Ctrl-C acts at once."""
    received = 0

    def note(number: int, _: object) -> None:
        nonlocal received
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received = number

    def on_any_host() -> int:
        return max(gather_news(received), default=0)

    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                restore.callback(signal.signal, number, signal.signal(number, note) or signal.SIG_DFL)
        yield on_any_host


class _TooManyBroken(UserError):
    """Every host finds this at the same step."""


def _advance(progress: Progress, loaded: LoadedStep, learning_rate: float) -> Progress:
    for message in loaded.broken:
        log.warning("Step %d gives weight zero to %s", progress.step + 1, message)
    examples = progress.examples + sum(map(len, loaded.examples))
    broken = progress.broken_examples + len(loaded.broken)
    if loaded.broken and broken > _BROKEN_ALLOWANCE + _BROKEN_SHARE * examples:
        raise _TooManyBroken(f"{broken} of {examples} examples could not be decoded. The last: {loaded.broken[-1]}")
    return Progress(progress.step + 1, loaded.plan.next_position, examples, broken, learning_rate)


@dataclass(frozen=True)
class _Dispatched:
    number: int
    loaded: LoadedStep
    figures: Figures  # those that the host knows
    started: float  # when the host asked for its batch
    outcome: Future[tuple[Figures, float]]  # the devices' figures, and when they came


class _Meter:
    """Reads the figures of steps, in order, and adds their rates.

    A thread of its own notes when each step ends, since the loop may then be waiting for data or inside a dispatch.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.skipped_in_a_row = 0
        self._count_flops = FlopCounter(trainer.model, trainer.state.weights)
        self._peak = peak_flops(jax.sharding.get_mesh())
        self._watcher = ThreadPoolExecutor(1, "metrics")
        self._last_end = -math.inf

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._watcher.shutdown(wait=False, cancel_futures=True)

    def watch(self, metrics: Metrics) -> Future[tuple[Figures, float]]:
        return self._watcher.submit(lambda: (read_figures(metrics), time.perf_counter()))

    def read(self, step: _Dispatched) -> Figures:
        figures, end = step.outcome.result()
        seconds = end - max(step.started, self._last_end)  # no moment counts for two steps
        self._last_end = end
        figures |= step.figures | {"tokens_per_second": step.loaded.real_tokens / seconds}
        if self._peak:
            flops = self._count_flops(example for row in step.loaded.examples for example in row)
            figures["mfu"] = flops / seconds / self._peak
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if figures["skipped"] else 0
        if figures["skipped"]:
            log.warning("Step %d had %s and changed nothing.", step.number, _cause_of_skip(figures))
        return figures


def _cause_of_skip(figures: Figures) -> str:
    return "no supervised token" if math.isfinite(figures["grad_norm"] + figures["loss"]) else "a non-finite gradient"


@contextlib.contextmanager
def _saving_if_data_fails(
    progress: Callable[[], Progress], checkpoints: Checkpoints, reporter: Reporter
) -> Iterator[None]:
    """The steps so far are good. A save needs every host, so it follows only the errors that all of them raise."""
    try:
        yield
    except (DataChanged, _TooManyBroken) as error:
        if progress().step > checkpoints.newest:
            reporter.sync()
            checkpoints.save(progress())
        checkpoints.wait()
        saved = f" Step {checkpoints.newest} is saved. Restore the data, and run the same command again to resume."
        raise UserError(str(error).rstrip(".") + "." + (saved if checkpoints.newest else "")) from None


def fit(
    trainer: Trainer,
    feed: Iterator[Work],
    learning_rates: Sequence[float],
    progress: Progress,
    cadence: Cadence,
    checkpoints: Checkpoints,
    reporter: Reporter,
    compiler: Compiler,
) -> None:
    """Take the steps after `progress`, one for each remaining learning rate."""
    unreported: _Dispatched | None = None
    with (
        _stop_requests() as stop_requested,
        _saving_if_data_fails(lambda: progress, checkpoints, reporter),
        _Meter(trainer) as meter,
        contextlib.ExitStack() as profiling,
    ):
        for since_start, learning_rate in enumerate(learning_rates[progress.step :], 1):
            if cadence.profile_folder and since_start == _PROFILED_STEPS.start:
                profiling.enter_context(jax.profiler.trace(cadence.profile_folder))
            try:
                checkpoints.raise_if_failed()
                started = time.perf_counter()
                work = next(feed)
                loaded, waited = work.loaded, time.perf_counter() - started
                progress = _advance(progress, loaded, learning_rate)
                compiler.wait_for(loaded.plan.bucket)
                outcome = meter.watch(trainer.dispatch(loaded.batch, learning_rate))
            finally:  # a step that fails to start must not cost the line of the one before
                if unreported:
                    reporter.report(unreported.number, meter.read(unreported))
            known = work.figures | {
                "learning_rate": learning_rate,
                "packing_efficiency": loaded.real_tokens / loaded.batch.token_ids.size,
                "data_wait_seconds": waited,
                "broken_examples": progress.broken_examples,
            }
            step = _Dispatched(progress.step, loaded, known, started, outcome)

            stop_signal, is_last = stop_requested(), progress.step == len(learning_rates)
            saves = stop_signal or is_last or progress.step % cadence.checkpoint_every == 0
            evaluation_due = is_last or (progress.step % cadence.evaluate_every == 0 and not stop_signal)
            evaluate = cadence.evaluate if evaluation_due else None
            borders_profile = cadence.profile_folder and since_start in (_PROFILED_STEPS[0] - 1, _PROFILED_STEPS[-1])
            may_fail = since_start == 1 or meter.skipped_in_a_row == _MOST_SKIPPED_IN_A_ROW - 1
            if not (saves or evaluate or work.on_policy or borders_profile or may_fail):
                unreported = step
                continue

            unreported, figures = None, meter.read(step)
            if since_start == _PROFILED_STEPS[-1]:
                profiling.close()
            if meter.skipped_in_a_row == _MOST_SKIPPED_IN_A_ROW:
                reporter.report(progress.step, figures)
                cause = _cause_of_skip(figures)
                raise UserError(f"{_MOST_SKIPPED_IN_A_ROW} steps in a row changed nothing; the last had {cause}.")
            try:
                if evaluate:
                    figures |= evaluate()
            finally:  # a failed evaluation must not cost the training
                reporter.report(progress.step, figures)
                if saves:
                    reporter.sync()
                    checkpoints.save(progress)
            if stop_signal or is_last:
                checkpoints.wait()  # while signals are still held off
            if stop_signal and not is_last:
                raise Interrupted(stop_signal, f"Saved step {progress.step}. Run the same command again to resume.")
