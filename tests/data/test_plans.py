import itertools
from dataclasses import astuple
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omni_jax.batch import Bucket
from omni_jax.data.buckets import bucket_for, covers, largest_bucket, round_bucket
from omni_jax.data.dataset import open_dataset
from omni_jax.data.packing import Entry, Row, footprint
from omni_jax.data.plans import Planner, Position
from omni_jax.inputs.example import Limits
from tests.inputs.media import CONFIG, RELEASED_CONFIG, processor
from tests.support import CHATS


class Footprints(SimpleNamespace):
    """All that a planner reads of a dataset."""

    def __init__(self, tokens, patches=0, audio_frames=0):
        columns = np.broadcast_arrays(tokens, patches, audio_frames, 0)
        super().__init__(footprints=np.column_stack(columns), config=CONFIG, path="footprints", shares=())

    def __len__(self):
        return len(self.footprints)


def plan(dataset, tokens=317, **options):
    return Planner(dataset, **{"rows": 4, "limits": Limits(tokens), "packing": True, "seed": 0} | options)


def epoch(planner, number=0):
    plans = []
    for step in planner.plans(Position(number)):
        plans.append(step)
        if step.next_position.epoch > number:
            return plans


def examples(plans):
    return [index for step in plans for row in step.rows for index in row]


def needed(dataset, step):
    return footprint([Row(Entry(at, *dataset.footprints[at].tolist()) for at in row) for row in step.rows])


LONG = Footprints(np.random.default_rng(0).integers(10, 200, 2500))  # three windows


@pytest.mark.parametrize("packing", [True, False])
def test_an_epoch_holds_each_example_once_in_a_new_order(packing):
    planner = plan(LONG, packing=packing)
    first, second, other = epoch(planner), epoch(planner, 1), epoch(plan(LONG, packing=packing, seed=1))
    assert sorted(examples(first)) == sorted(examples(second)) == list(range(len(LONG)))
    assert examples(second) != examples(first) != examples(other)
    assert all(row for step in first[:-1] for row in step.rows)
    assert packing or max(len(row) for step in first for row in step.rows) == 1


@pytest.mark.parametrize("packing", [True, False])
def test_without_a_seed_there_is_one_pass_in_order(packing):
    assert examples(plan(LONG, seed=None, packing=packing, rows=7).plans()) == list(range(len(LONG)))


def test_packing_is_tight():
    assert LONG.footprints[:, 0].sum() / (len(epoch(plan(LONG))) * 4 * 317) > 0.97


def test_resuming_anywhere_gives_the_same_steps():
    planner = plan(LONG, rows=100)
    steps = list(itertools.islice(planner.plans(), 22))
    assert {step.next_position.window for step in steps} == {0, 1, 2} and steps[-1].next_position.epoch >= 2
    for at, step in enumerate(steps[:-2]):
        assert list(itertools.islice(planner.plans(step.next_position), 2)) == steps[at + 1 : at + 3]


def test_resuming_late_packs_only_the_current_window(monkeypatch):
    planner, packed = plan(LONG), []
    pack = planner._packed_window
    monkeypatch.setattr(planner, "_packed_window", lambda *where: packed.append(where) or pack(*where))
    next(planner.plans(Position(10_000, 2, 5)))
    assert packed == [(10_000, 2)]


@pytest.mark.parametrize("seed", [0, None])
def test_a_short_step_is_spread_over_all_rows(seed):
    (step,) = epoch(plan(Footprints([30] * 9), tokens=4096, seed=seed))
    assert sorted(map(len, step.rows))[0] >= 1 and step.bucket == Bucket(128)
    (step,) = epoch(plan(Footprints([30]), seed=seed))
    assert step.rows == ((0,), (), (), ())


@pytest.mark.parametrize("packing", [True, False])
def test_random_sizes_and_modalities_stay_within_the_declared_shapes(mixed, packing):
    planner = plan(mixed, packing=packing, max_buckets=3, rows=2)
    assert len(planner.buckets) <= 3
    assert all(covers(largest_bucket(CONFIG, Limits(317)), bucket) for bucket in planner.buckets)
    assert all(bucket.tokens % 64 == bucket.patches % 64 == 0 for bucket in planner.buckets)
    for step in epoch(planner, 50):
        assert step.bucket in planner.buckets
        assert covers(step.bucket, bucket_for([[mixed[at] for at in row] for row in step.rows]))


def test_buckets_waste_little_and_never_change_the_rows():
    dataset = Footprints(np.random.default_rng(0).lognormal(7, 1, 2000).astype(int).clip(1, 16_384))
    several, single = (epoch(plan(dataset, tokens=16_384, packing=False, max_buckets=most)) for most in (8, 1))
    assert [step.rows for step in several] == [step.rows for step in single]
    assert len({step.bucket for step in several}) <= 8
    assert sum(needed(dataset, step).tokens for step in several) > 0.75 * sum(step.bucket.tokens for step in several)


SIZES = st.tuples(st.integers(1, 900), st.floats(0, 1), st.floats(0, 1))


@settings(derandomize=True, deadline=None, max_examples=15, database=None)
@given(st.lists(SIZES, min_size=8, max_size=40), st.sampled_from([Limits(2000), Limits(2000, 3600, 7200)]))
def test_every_step_fits_the_limits_and_its_bucket(sizes, limits):
    tokens, seen, heard = np.array(sizes).T
    dataset = Footprints(
        tokens.astype(int), 4 * (tokens * seen * (1 - heard)).astype(int), 8 * (tokens * heard).astype(int)
    )
    for step in epoch(plan(dataset, limits=limits, rows=3), 99):
        assert covers(step.bucket, needed(dataset, step)) and not limits.excess(needed(dataset, step))
        assert covers(largest_bucket(CONFIG, limits), step.bucket)


@pytest.mark.parametrize("limits", [Limits(1000, patches=200), Limits(1000, audio_frames=160)])
def test_a_tower_limit_alone_ends_a_row(limits):
    steps = epoch(plan(Footprints([50] * 16, 100, 80), limits=limits))
    assert [len(row) for step in steps for row in step.rows] == [2] * 8


def test_text_steps_skip_the_towers_when_that_saves_work():
    dataset = Footprints(np.full(500, 1000), np.where(np.arange(500) % 10, 0, 3000))
    assert plan(dataset, tokens=1024, packing=False, rows=1).buckets == (Bucket(1024), Bucket(1024, 3072))


@pytest.mark.parametrize(("packing", "seed"), [(True, 0), (True, None), (False, 0), (False, None)])
def test_a_tiny_dataset_compiles_little(packing, seed):
    dataset = open_dataset(CHATS, processor(), Limits(512))
    assert len(plan(dataset, tokens=512, packing=packing, seed=seed).buckets) <= 2


def test_buckets_grow_coarser():
    assert astuple(round_bucket(Bucket(16_385, 1025, 3080))) == (18_432, 1152, 6144, False)
    assert round_bucket(Bucket(5000), Limits(5000)).tokens == 5056
    assert largest_bucket(RELEASED_CONFIG, Limits(65_536, 131_072, 0)) == Bucket(65_536, 131_072, 0, True)
