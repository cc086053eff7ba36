from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from omni_jax.ops import low_rank
from tests.support import assert_trees_close

SIZES = np.array([3, 0, 7, 1, 0, 9], np.int32)
USED, ROWS, INPUTS, OUTPUTS = int(SIZES.sum()), 24, 10, 14


@pytest.mark.parametrize(("rank", "tile"), [(2, 1), (2, 4), (3, 10), (2, 16), (5, 4)])
def test_experts_that_share_a_tile_keep_their_own_factors(rank, tile, monkeypatch):
    """Alone; two and three to a tile; all in a tile that they do not fill; and wider than a tile."""
    monkeypatch.setattr(low_rank, "served_width", lambda rank, *_: rank + -rank % tile)
    random, owners = np.random.default_rng(0), np.repeat(np.arange(len(SIZES)), SIZES)
    shapes = (ROWS, INPUTS), (len(SIZES), rank, INPUTS), (len(SIZES), OUTPUTS, rank)
    inputs = [random.standard_normal(shape, np.float32) for shape in shapes]

    def outcome(function):
        loss = jax.value_and_grad(lambda *inputs: jnp.sin(function(*inputs)[:USED]).sum(), (0, 1, 2))
        value, (d_rows, d_a, d_b) = jax.jit(loss)(*inputs)
        return value, d_rows[:USED], d_a, d_b

    expected = outcome(lambda rows, a, b: 0.5 * jnp.einsum("ni,nri,nor->no", rows[:USED], a[owners], b[owners]))
    actual = outcome(partial(low_rank.grouped_low_rank, sizes=jnp.asarray(SIZES), scale=0.5, kernel="xla"))
    assert_trees_close(actual, expected, 1e-5)


@pytest.mark.parametrize(
    ("kernel", "rank", "width"), [("xla", 16, 16), ("mosaic_gpu", 16, 64), ("mosaic_gpu", 130, 192)]
)
def test_the_inner_width_is_the_narrowest_that_the_kernel_takes(kernel, rank, width):
    assert low_rank.served_width(rank, 2688, 1856, jnp.bfloat16, kernel) == width
