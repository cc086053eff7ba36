"""Paths and helpers that several test folders share."""

import json
from pathlib import Path

import jax
import numpy as np

from omni_jax.sharding import MeshShape, make_mesh

FIXTURES = Path(__file__).parent / "fixtures"
REFERENCE = FIXTURES / "reference"
CHECKPOINT = REFERENCE / "checkpoint"
CHATS = REFERENCE / "chats.jsonl"
RELEASED = FIXTURES / "released"


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def on_mesh(data=1, tensor=1, context=1):
    return jax.set_mesh(make_mesh(MeshShape(data, tensor, context)))


def assert_trees_close(actual, expected, tolerance):
    """Leaf by leaf, relative to the largest expected value of that leaf."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, got), want in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        want = np.asarray(want, np.float64)
        bound = tolerance * max(np.abs(want).max(initial=0), 1e-6)
        np.testing.assert_allclose(
            np.asarray(got, np.float64), want, rtol=0, atol=bound, equal_nan=False, err_msg=jax.tree_util.keystr(path)
        )
