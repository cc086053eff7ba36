"""One global plan a step: which examples go in which row, and in which bucket.

Plans follow from the index and the seed alone, so every host makes the same ones without talking.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import astuple, dataclass

import grain
import numpy as np
from jaxtyping import Int

from omni_jax.batch import Bucket
from omni_jax.data.buckets import choose_buckets, covers, envelope, fullest_row, round_bucket, row_room
from omni_jax.data.dataset import Dataset
from omni_jax.data.packing import Entry, Packer, Row, best_fit, footprint, in_order, one_a_row, spread
from omni_jax.errors import UserError
from omni_jax.inputs.example import Limits

# A window holds examples for about _WINDOW_ROWS rows, so its one ragged row wastes little.
_WINDOW_ROWS, _SMALLEST_WINDOW, _LARGEST_WINDOW = 128, 1024, 65_536
# Buckets are chosen from the first steps, up to whichever of these comes first.
_SAMPLE_STEPS, _SAMPLE_EPOCHS, _SAMPLE_EXAMPLES = 256, 8, 32_768
_SHORTEST_RUN = 100  # steps assumed of a run that repeats its data


@dataclass(frozen=True)
class Position:
    """The next row to use. Each window is packed by itself, so resuming reads nothing before it."""

    epoch: int = 0
    window: int = 0
    row: int = 0


@dataclass(frozen=True)
class StepPlan:
    rows: tuple[tuple[int, ...], ...]  # indices into the dataset
    bucket: Bucket
    next_position: Position


def _order(dataset: Dataset, seed: int | None) -> grain.MapDataset[int]:
    """Each source of a mixture repeats by itself, so an epoch is just as many draws as there are examples."""
    examples = grain.MapDataset.range(len(dataset))
    if seed is None:
        return examples
    if len(dataset.shares) < 2:
        return examples.shuffle(seed).repeat()
    sources = [_reshuffled(share.examples, [seed, number]) for number, share in enumerate(dataset.shares)]
    return grain.MapDataset.mix(sources, [share.weight for share in dataset.shares])


def _reshuffled(examples: range, seed: list[int]) -> grain.MapDataset[int]:
    """For ever. Grain's own shuffle takes tens of milliseconds a pass, and a small source makes thousands of passes."""
    order = functools.lru_cache(1)(lambda number: np.random.default_rng([*seed, number]).permutation(len(examples)))
    places = grain.MapDataset.range(len(examples)).repeat()
    return places.map_with_index(lambda draw, place: examples[order(draw // len(examples))[place]])


def _as_often_as_fits(footprints: Int[np.ndarray, "examples 4"], tokens: int) -> Int[np.ndarray, "examples 4"]:
    return footprints.astype(np.int64) * -(-tokens // footprints[:, :1])


class Planner:
    """With a seed: shuffled, and repeating for ever. Without: one pass, whose rows read in the input's order."""

    def __init__(
        self, dataset: Dataset, *, rows: int, limits: Limits, packing: bool, seed: int | None, max_buckets: int = 8
    ) -> None:
        if rows < 1 or max_buckets < 1:
            raise UserError(f"A run needs at least one row a step and one bucket, not {rows} and {max_buckets}.")
        largest = envelope(dataset.footprints)
        if excess := limits.excess(largest):
            raise UserError(f"An example of {dataset.path} takes {excess}. Open it with the same limits.")
        self.dataset, self.rows, self.limits = dataset, rows, limits
        self._seed = None if seed is None else seed % 2**32
        self._room = envelope(np.array([astuple(row_room(dataset.config, limits)), astuple(largest)]))
        self._pack: Packer = one_a_row if not packing else in_order if seed is None else best_fit
        self._order = _order(dataset, self._seed)
        examples_a_row = limits.tokens / dataset.footprints[:, 0].mean() if packing else 1
        self._window = int(np.clip(_WINDOW_ROWS * examples_a_row, _SMALLEST_WINDOW, _LARGEST_WINDOW))
        drawn = dataset.footprints
        if dataset.shares and seed is not None:  # a row may then hold one example many times
            drawn = _as_often_as_fits(drawn, limits.tokens)
        bound = fullest_row(drawn, self._room) if packing else largest
        self.buckets = self._choose_buckets(round_bucket(bound, limits), max_buckets)

    def plans(self, start: Position = Position()) -> Iterator[StepPlan]:
        for rows, following in self._steps(start):
            needed = footprint(rows)
            bucket = next(bucket for bucket in self.buckets if covers(bucket, needed))
            yield StepPlan(tuple(tuple(entry.example for entry in row.entries) for row in rows), bucket, following)

    def buckets_ahead(self, start: Position, steps: int | None = None) -> list[Bucket]:
        """Those that so many steps may use, the first needed first. What lies too far off to plan may use any."""
        needed: dict[Bucket, None] = {}
        examples = 0
        for number, plan in enumerate(itertools.islice(self.plans(start), steps)):
            if len(needed) == len(self.buckets) or number == _SAMPLE_STEPS or examples >= _SAMPLE_EXAMPLES:
                return list(needed | dict.fromkeys(self.buckets))
            needed[plan.bucket] = None
            examples += sum(map(len, plan.rows))
        return list(needed)

    def _steps(self, start: Position) -> Iterator[tuple[list[Row], Position]]:
        while self._seed is not None or start.epoch == 0:
            for step in itertools.batched(self._rest_of_epoch(start), self.rows):
                rows = [row for row, _ in step]
                if len(rows) < self.rows:
                    rows = spread(rows, self.rows, self._room, self._pack)
                yield rows, step[-1][1]
            start = Position(start.epoch + 1)

    def _rest_of_epoch(self, start: Position) -> Iterator[tuple[Row, Position]]:
        """Each row, and the position after it."""
        windows = math.ceil(len(self.dataset) / self._window)
        for window in range(start.window, windows):
            rows = self._packed_window(start.epoch, window)
            end = Position(start.epoch, window + 1) if window + 1 < windows else Position(start.epoch + 1)
            for at in range(start.row if window == start.window else 0, len(rows)):
                yield rows[at], Position(start.epoch, window, at + 1) if at + 1 < len(rows) else end

    def _packed_window(self, epoch: int, window: int) -> list[Row]:
        count = len(self.dataset)
        places = range(epoch * count, (epoch + 1) * count)[window * self._window : (window + 1) * self._window]
        examples = np.array([self._order[place] for place in places])
        entries = np.column_stack([examples, self.dataset.footprints[examples]]).tolist()
        rows = self._pack([Entry(*entry) for entry in entries], self._room, math.inf)
        if self._seed is None:
            return rows
        # Packing sorted the rows by length.
        return [rows[at] for at in np.random.default_rng([self._seed, epoch, window]).permutation(len(rows))]

    def _choose_buckets(self, cover: Bucket, most: int) -> tuple[Bucket, ...]:
        sample, examples = [], 0
        for rows, following in self._steps(Position()):
            sample.append(round_bucket(footprint(rows), self.limits))
            examples += sum(len(row.entries) for row in rows)
            if len(sample) == _SAMPLE_STEPS or following.epoch == _SAMPLE_EPOCHS or examples >= _SAMPLE_EXAMPLES:
                break
        steps = len(sample) * len(self.dataset) / examples
        if self._seed is not None:
            steps = max(steps, _SHORTEST_RUN)
        elif examples == len(self.dataset):  # every step is known
            cover = envelope(np.array([astuple(step) for step in sample]))
        return choose_buckets(sample, cover, steps * self.rows, most)
