"""The training loop. Supervised and reinforcement learning differ only in where its batches come from."""

import contextlib
import logging
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import jax
import numpy as np
from jax.experimental import multihost_utils

from omni_jax.data.loader import LoadedStep
from omni_jax.errors import Interrupted, UserError
from omni_jax.hardware import peak_flops
from omni_jax.train.checkpoints import Checkpoints, Progress
from omni_jax.train.flops import FlopCounter
from omni_jax.train.metrics import Reporter
from omni_jax.train.trainer import Trainer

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
        return (
            received if jax.process_count() == 1 else int(multihost_utils.process_allgather(np.int32(received)).max())
        )

    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                restore.callback(signal.signal, number, signal.signal(number, note) or signal.SIG_DFL)
        yield on_any_host


def _advance(progress: Progress, loaded: LoadedStep) -> Progress:
    for message in loaded.broken:
        log.warning("Step %d gives weight zero to %s", progress.step + 1, message)
    examples = progress.examples + sum(map(len, loaded.examples))
    broken = progress.broken_examples + len(loaded.broken)
    if loaded.broken and broken > _BROKEN_ALLOWANCE + _BROKEN_SHARE * examples:
        raise UserError(f"{broken} of {examples} examples could not be decoded. The last: {loaded.broken[-1]}")
    return Progress(progress.step + 1, loaded.plan.next_position, examples, broken)


def fit(
    trainer: Trainer,
    feed: Iterator[Work],
    learning_rates: Sequence[float],
    progress: Progress,
    cadence: Cadence,
    checkpoints: Checkpoints,
    reporter: Reporter,
) -> None:
    """Take the steps after `progress`, one for each remaining learning rate."""
    count_flops = FlopCounter(trainer.model, trainer.state.weights)
    peak = peak_flops(jax.sharding.get_mesh())
    skipped_in_a_row = 0
    with _stop_requests() as stop_requested, contextlib.ExitStack() as profiling:
        for since_start, learning_rate in enumerate(learning_rates[progress.step :], 1):
            if cadence.profile_folder and since_start == _PROFILED_STEPS.start:
                profiling.enter_context(jax.profiler.trace(cadence.profile_folder))
            started = time.perf_counter()
            work = next(feed)
            loaded, waited = work.loaded, time.perf_counter() - started
            progress = _advance(progress, loaded)
            figures = trainer.step(loaded.batch, learning_rate)
            seconds = time.perf_counter() - started
            if since_start == _PROFILED_STEPS[-1]:
                profiling.close()

            figures |= work.figures | {
                "learning_rate": learning_rate,
                "tokens_per_second": loaded.real_tokens / seconds,
                "packing_efficiency": loaded.real_tokens / loaded.batch.token_ids.size,
                "data_wait_seconds": waited,
                "broken_examples": progress.broken_examples,
            }
            if peak:
                figures["mfu"] = count_flops(example for row in loaded.examples for example in row) / seconds / peak
            skipped_in_a_row = skipped_in_a_row + 1 if figures["skipped"] else 0
            if figures["skipped"]:
                cause = (
                    "no supervised token"
                    if math.isfinite(figures["grad_norm"] + figures["loss"])
                    else "a non-finite gradient"
                )
                log.warning("Step %d had %s and changed nothing.", progress.step, cause)

            stop_signal, is_last = stop_requested(), progress.step == len(learning_rates)
            if skipped_in_a_row == _MOST_SKIPPED_IN_A_ROW:
                reporter.report(progress.step, figures)
                raise UserError(f"{skipped_in_a_row} steps in a row changed nothing; the last had {cause}.")
            try:
                if cadence.evaluate and (is_last or (progress.step % cadence.evaluate_every == 0 and not stop_signal)):
                    figures |= cadence.evaluate()
            finally:  # a failed evaluation must not cost the training
                reporter.report(progress.step, figures)
                if stop_signal or is_last or progress.step % cadence.checkpoint_every == 0:
                    reporter.sync()
                    checkpoints.save(progress)
            if stop_signal or is_last:
                checkpoints.wait()  # while signals are still held off
            if stop_signal and not is_last:
                raise Interrupted(stop_signal, f"Saved step {progress.step}. Run the same command again to resume.")
