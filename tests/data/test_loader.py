import itertools
import re
import threading
import time

import jax
import numpy as np
import pytest

from omni_jax.data import loader as loader_module
from omni_jax.data.dataset import DataChanged, open_dataset
from omni_jax.data.loader import Loader
from omni_jax.data.plans import Planner, Position
from omni_jax.inputs.example import Limits
from omni_jax.sharding import MeshShape, make_mesh
from tests.inputs.media import CONFIG, processor, row, write_image
from tests.support import write_jsonl

LIMITS = Limits(317)


def loader(dataset, sizes=(1, 1, 1), start=None, rows=2, seed=0):
    planner = Planner(dataset, rows=rows, limits=LIMITS, packing=True, seed=seed)
    return Loader(planner, CONFIG, make_mesh(MeshShape(*sizes)), start or Position())


@pytest.fixture
def three(tmp_path):
    rows = [row(image=write_image(tmp_path / f"{at}.png", 60, 60, seed=at)) for at in range(3)]
    return open_dataset(write_jsonl(tmp_path / "chats.jsonl", rows), processor(), LIMITS)


def test_resuming_on_another_mesh_ignores_what_was_prefetched(mixed):
    with loader(mixed) as steps:
        first, *expected = itertools.islice(steps, 4)
    with loader(mixed, (2, 2, 2), first.plan.next_position) as steps:
        for want, got in zip(expected, steps, strict=False):
            assert got.plan == want.plan and not got.broken
            assert got.real_tokens == np.count_nonzero(got.batch.segment_ids)
            jax.tree.map(np.testing.assert_array_equal, got.batch, want.batch)


@pytest.mark.parametrize("damage", ["truncated", "deleted"])
def test_a_file_that_breaks_mid_run_is_named_and_has_no_weight(three, damage):
    with loader(three, rows=1, seed=None) as steps:
        (whole,) = steps
    image = three.path.with_name("1.png")
    if damage == "truncated":
        image.write_bytes(image.read_bytes()[:500])
    else:
        image.unlink()
    with loader(three, rows=1, seed=None) as steps:
        (step,) = steps
    (message,) = step.broken
    assert message.startswith(f"{three.path}, line 2: ") and "1.png" in message
    kept = np.asarray(whole.batch.segment_ids) != 2
    np.testing.assert_array_equal(step.batch.segment_ids, whole.batch.segment_ids * kept)
    np.testing.assert_array_equal(step.batch.loss_mask, whole.batch.loss_mask & kept)
    assert step.real_tokens == whole.real_tokens * 2 // 3


@pytest.mark.parametrize("edit", ["same size", "shifted", "deleted", "picture", "larger picture"])
def test_data_that_is_edited_mid_run_stops_the_loader_and_is_named(three, edit):
    path, text = three.path, three.path.read_text()
    if edit.endswith("picture"):
        write_image(path := path.with_name("1.png"), *[60 if edit == "picture" else 200] * 2, seed=9)
    elif edit == "deleted":
        path.unlink()
    else:
        path.write_text(text.replace('"role": ', '"role" :' if edit == "same size" else '"role":'))
    with pytest.raises(DataChanged, match=re.escape(str(path))), loader(three, rows=1, seed=None) as steps:
        next(steps)


def test_rows_that_are_written_again_unchanged_stop_nothing(three):
    three.path.write_text(three.path.read_text())
    assert len(three[0]) == three.footprints[0, 0]


def test_an_edit_that_another_host_saw_stops_this_one_too(three, monkeypatch):
    monkeypatch.setattr(loader_module, "gather_news", lambda _: [[[[0, 2], "line 3: torn"]], "a.jsonl was changed"])
    with pytest.raises(DataChanged, match="was changed"), loader(three, rows=1, seed=None) as steps:
        next(steps)


def test_a_failure_on_another_host_drops_the_example_here_too(three, monkeypatch):
    theirs = iter([[[[[0, 2], "line 3: torn"]]], []])  # one host's failures, and then none
    monkeypatch.setattr(loader_module, "gather_news", lambda _: next(theirs))
    with loader(three, rows=1, seed=None) as steps:
        step = next(steps)
    assert step.broken == ("line 3: torn",)
    assert np.unique(step.batch.segment_ids).tolist() == [0, 1, 2]


def test_a_failed_loop_leaves_no_thread_behind(mixed):
    before = set(threading.enumerate())
    with pytest.raises(ZeroDivisionError), loader(mixed) as steps:
        for number, _ in enumerate(steps):
            assert set(threading.enumerate()) - before
            1 / (3 - number)
    deadline = time.monotonic() + 2
    while set(threading.enumerate()) - before and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not set(threading.enumerate()) - before
