"""Turn plans into batches on the devices, ahead of the step that needs them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Self

import grain
import numpy as np
from jax.sharding import Mesh

from omni_jax.batch import Batch
from omni_jax.config import OmniConfig
from omni_jax.data.collate import collate, place
from omni_jax.data.dataset import DataChanged
from omni_jax.data.lazy import BrokenMedia, Seat
from omni_jax.data.plans import Planner, Position, StepPlan
from omni_jax.errors import UserError
from omni_jax.hosts import gather_news
from omni_jax.inputs.example import Example
from omni_jax.sharding import filled_rows

_STEPS_AHEAD = 2

type Rows = tuple[tuple[Example, ...], ...]


@dataclass(frozen=True)
class LoadedStep:
    plan: StepPlan
    examples: Rows  # each row's, in order from position 0; a broken one has no supervised token
    batch: Batch
    real_tokens: int
    broken: tuple[str, ...]  # a message for each example that is padding in `batch`
    broken_seats: frozenset[Seat] = frozenset()


@dataclass(frozen=True)
class _Attempt:
    plan: StepPlan
    examples: Rows
    batch: Batch | None
    failures: Mapping[Seat, str]  # seen by this host
    change: str = ""  # of the data, seen by this host


class _Plans(grain.IterDataset):
    def __init__(self, planner: Planner, start: Position) -> None:
        super().__init__()
        self._planner, self._start = planner, start

    def __iter__(self) -> "_PlanIterator":
        return _PlanIterator(self._planner, self._start)


class _PlanIterator(grain.DatasetIterator):
    def __init__(self, planner: Planner, start: Position) -> None:
        super().__init__()
        self._planner = planner
        self.set_state({"position": start})

    def __next__(self) -> StepPlan:
        plan = next(self._plans)
        self._position = plan.next_position
        return plan

    def get_state(self) -> dict[str, Position]:
        return {"position": self._position}

    def set_state(self, state: dict[str, Position]) -> None:
        self._position = state["position"]
        self._plans: Iterator[StepPlan] = self._planner.plans(self._position)


class Loader:
    """Iterate inside `with`, which stops the prefetching however the loop ends."""

    def __init__(
        self,
        planner: Planner,
        config: OmniConfig,
        mesh: Mesh,
        start: Position = Position(),  # noqa: B008 (frozen)
        accumulation: int = 1,
    ) -> None:
        self._rows = filled_rows(planner.rows, mesh, accumulation)
        self._dataset, self._config, self._mesh = planner.dataset, config, mesh
        attempts = _Plans(planner, start).map(lambda plan: self._attempt(plan, {}))
        self._attempts = iter(grain.experimental.ThreadPrefetchIterDataset(attempts, prefetch_buffer_size=_STEPS_AHEAD))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._attempts.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> LoadedStep:
        attempt: _Attempt = next(self._attempts)
        broken: dict[Seat, str] = {}
        while failures := _on_any_host(attempt):
            broken |= failures
            attempt = self._attempt(attempt.plan, broken)
        assert attempt.batch is not None
        lengths = (self._dataset.footprints[index, 0] for seat, index in _seats(attempt.plan) if seat not in broken)
        messages = tuple(broken[seat] for seat in sorted(broken))
        return LoadedStep(attempt.plan, attempt.examples, attempt.batch, int(sum(lengths)), messages, frozenset(broken))

    def _attempt(self, plan: StepPlan, broken: Mapping[Seat, str]) -> _Attempt:
        """Load a step with the examples known to be `broken` as padding."""
        rows: list[list[Example]] = [[] for _ in range(self._rows)]
        failures = {}
        for seat, index in _seats(plan):
            try:
                example = self._dataset[index]
            except DataChanged as error:
                return _Attempt(plan, (), None, {}, str(error))
            except UserError as error:
                example = self._dataset.blank(index)
                if seat not in broken:
                    failures[seat] = str(error)
            if seat in broken:
                example = replace(example, loss_mask=np.zeros_like(example.loss_mask), spans=())
            rows[seat[0]].append(example)
        batch = None
        try:
            if not failures:
                batch = place(collate(rows, plan.bucket, self._config, dropped=broken), self._mesh)
        except BrokenMedia as error:
            failures = {
                (row, at): self._dataset.blame(plan.rows[row][at], cause) for (row, at), cause in error.causes.items()
            }
        return _Attempt(plan, tuple(map(tuple, rows)), batch, failures)


def _seats(plan: StepPlan) -> list[tuple[Seat, int]]:
    return [((row, at), index) for row, indices in enumerate(plan.rows) for at, index in enumerate(indices)]


def _on_any_host(attempt: _Attempt) -> Mapping[Seat, str]:
    """The failures. A change of the data stops every host at the same step."""
    by_host = gather_news(attempt.change or list(attempt.failures.items()))
    if change := next((news for news in by_host if isinstance(news, str)), None):
        raise DataChanged(change)
    return {(row, at): message for failures in by_host for (row, at), message in failures}
