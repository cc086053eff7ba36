"""The Hopper kernels in the GPU interpreter, with race detection."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from omni_jax.ops.ssd import supports
from tests.ops.accelerators import mma_as_a_dot
from tests.ops.test_ssd_oracle import actual, draw, expected, segments
from tests.support import assert_trees_close

# Five chunks and four heads a group go round every ring of buffers. Boundaries fall on and beside the halves' edges.
IDS = segments((0, 3), (1, 61), (2, 1), (3, 62), (0, 2), (3, 300), (4, 83), (5, 60), (0, 9))[None]


def interpreted(inputs, ids, cotangents, capfd):
    results = jax.device_get(actual(inputs, ids, cotangents, "pallas_gpu_interpret", recompute=False))
    assert "RACE" not in capfd.readouterr().out
    return results


@pytest.mark.slow
def test_values_and_gradients_equal_the_float64_loop(capfd):
    inputs, cotangents = draw(IDS, groups=2, heads=4, head_size=64, state=128)
    assert_trees_close(interpreted(inputs, IDS, cotangents, capfd), expected(inputs, IDS, cotangents), 1e-5)


@pytest.mark.slow
def test_blackwells_form_equals_the_float64_loop(capfd, monkeypatch):
    """Its matmuls load their operands, so race detection also covers them."""
    monkeypatch.setattr("omni_jax.ops.ssd.hopper.tiles.on_blackwell", lambda: True)
    ids = IDS[:, :250]
    inputs, cotangents = draw(ids, groups=1, heads=4, head_size=64, state=128)
    with mma_as_a_dot():
        assert_trees_close(interpreted(inputs, ids, cotangents, capfd), expected(inputs, ids, cotangents), 1e-5)


@pytest.mark.slow
def test_bfloat16_is_right_head_by_head(capfd):
    inputs, cotangents = draw(IDS, groups=1, heads=8, head_size=64, state=128, dtype=jnp.bfloat16)
    got, want = interpreted(inputs, IDS, cotangents, capfd), expected(inputs, IDS, cotangents)
    assert_trees_close(got, want, 1e-2)
    # A fast head's gradients are small, and the first to drown if the two sums of d_elapsed fail to cancel.
    np.testing.assert_allclose(got[1].a[4:], want[1].a[4:], rtol=2e-2)
    assert_trees_close(list(got[1].dt.T), list(want[1].dt.T), 1e-2)


@pytest.mark.slow
def test_huge_steps_and_an_empty_row_stay_finite_and_right(capfd):
    ids = np.stack([segments((0, 128)), segments((1, 70), (2, 58))])
    inputs, cotangents = draw(ids, groups=1, heads=2, head_size=64, state=128)
    inputs.dt[:, ::2], inputs.a[-1] = 1e-12, -1e9
    results = interpreted(inputs, ids, cotangents, capfd)
    assert all(np.isfinite(v).all() for v in jax.tree.leaves(results))
    want = expected(inputs, ids, cotangents)
    assert_trees_close((results[0], results[1].x), (want[0], want[1].x), 1e-5)


def test_only_the_released_sizes_in_bfloat16_are_served():
    assert supports("pallas_gpu", 8, 64, 128, jnp.bfloat16)
    assert not supports("pallas_gpu", 8, 64, 128, jnp.float32)
    assert not supports("pallas_gpu", 16, 80, 256, jnp.bfloat16)
