"""The order of the loop's events, with a stand-in for the devices that takes a known time a step."""

import itertools
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from omni_jax.data.dataset import DataChanged
from omni_jax.data.plans import Position
from omni_jax.errors import Interrupted, UserError
from omni_jax.train import loop
from omni_jax.train.loop import Cadence, Work, fit
from omni_jax.train.resume import Progress

TOKENS = 100
LOADED = SimpleNamespace(
    plan=SimpleNamespace(bucket=None, next_position=Position()),
    batch=SimpleNamespace(token_ids=np.zeros(TOKENS)),
    real_tokens=TOKENS,
    examples=(),
    broken=(),
)


class Run:
    """It is the trainer, the checkpoints and the reporter."""

    def __init__(self, seconds=0.0, skipped=False):
        self.events, self.lines, self.dispatched = [], [], 0
        self._seconds, self._skipped, self._device = seconds, skipped, ThreadPoolExecutor(1)
        self.model, self.state, self.sync, self.wait = None, mock.Mock(), mock.Mock(), mock.Mock()
        self.newest, self.raise_if_failed = 0, mock.Mock()

    def dispatch(self, batch, learning_rate):
        self.dispatched += 1
        self.events.append(f"dispatch {self.dispatched}")
        figures = {"loss": self.dispatched, "grad_norm": 1.0, "skipped": self._skipped}
        return self._device.submit(lambda: time.sleep(self._seconds) or figures)

    def report(self, step, figures):
        assert figures["loss"] == step
        self.events.append(f"report {step}")
        self.lines.append(figures)

    def save(self, progress):
        assert progress.step == self.dispatched
        self.events.append(f"save {progress.step}")
        self.newest = progress.step

    def fit(self, steps, feed=None, cadence=Cadence(100, 100)):  # noqa: B008 (frozen)
        with mock.patch.multiple(loop, FlopCounter=mock.Mock(), read_figures=lambda queued: queued.result()):
            fit(
                self,
                feed or itertools.repeat(Work(LOADED)),
                [0.1] * steps,
                Progress(),
                cadence,
                self,
                self,
                mock.Mock(),
            )
        return ", ".join(self.events)


def test_the_host_is_a_step_ahead_except_where_a_steps_own_weights_are_needed():
    run = Run()
    assert run.fit(6, cadence=Cadence(3, 5, lambda: {"evaluated": run.dispatched})) == (
        "dispatch 1, report 1, dispatch 2, dispatch 3, report 2, report 3, save 3, "
        "dispatch 4, dispatch 5, report 4, report 5, dispatch 6, report 6, save 6"
    )
    assert [line.get("evaluated") for line in run.lines] == [None] * 4 + [5, 6]


def test_on_policy_steps_are_reported_before_the_next_is_sampled():
    events = Run().fit(3, itertools.repeat(Work(LOADED, on_policy=True)))
    assert events == "dispatch 1, report 1, dispatch 2, report 2, dispatch 3, report 3, save 3"


def test_failing_data_loses_no_line():
    run = Run()
    with pytest.raises(ZeroDivisionError):
        run.fit(9, (Work(LOADED, {"share": 1 / left}) for left in (3, 2, 1, 0)))
    assert len(run.lines) == run.dispatched == 3


@pytest.mark.parametrize("cadence", [Cadence(3, 9), Cadence(9, 9)])
def test_changed_data_saves_the_last_step_once(cadence):
    def feed():
        yield from [Work(LOADED)] * 3
        raise DataChanged("chats.jsonl has changed")

    run = Run()
    with pytest.raises(UserError, match=r"chats\.jsonl has changed\. Step 3 is saved"):
        run.fit(9, feed(), cadence)
    assert run.events[-2:] == ["report 3", "save 3"]


def test_a_save_that_has_failed_stops_the_next_step():
    run = Run()
    run.raise_if_failed.side_effect = [None, None, None, UserError("Cannot save")]
    with pytest.raises(UserError, match="Cannot save"):
        run.fit(9, cadence=Cadence(2, 9))
    assert len(run.lines) == run.dispatched == 3


def test_a_signal_saves_the_last_step_that_was_dispatched():
    run = Run()
    with pytest.raises(Interrupted):
        run.fit(9, ((step == 4 and signal.raise_signal(signal.SIGTERM)) or Work(LOADED) for step in range(1, 10)))
    assert run.events[-4:] == ["dispatch 4", "report 3", "report 4", "save 4"]


def test_no_step_runs_past_the_limit_of_skipped_ones():
    run = Run(skipped=True)
    with pytest.raises(UserError, match="20 steps in a row"):
        run.fit(30)
    assert len(run.lines) == run.dispatched == 20


def test_rates_add_up_to_the_runs_time_and_a_wait_counts_for_the_step_that_waited():
    run, started = Run(seconds=0.05), time.perf_counter()
    run.fit(6, (time.sleep(0.5 * (step == 4)) or Work(LOADED) for step in range(1, 7)))
    elapsed = time.perf_counter() - started
    seconds = [TOKENS / line["tokens_per_second"] for line in run.lines]
    assert 0.5 + 4 * 0.05 <= sum(seconds) <= elapsed
    assert seconds[3] >= 0.25  # a busy machine may lengthen any other step too
