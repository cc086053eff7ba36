"""What every form of the scan promises. Most tests share one shape, and so one compile a form."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from omni_jax.ops.ssd import selective_scan, supports, xla
from omni_jax.sharding import SCAN, SCAN_STATE, spec
from tests.ops.test_ssd_oracle import actual, draw, expected, segments
from tests.support import assert_trees_close, on_mesh

CHUNKED = ["xla", "pallas_tpu_interpret"]
FORMS = ["recurrence", *CHUNKED]
FLOAT32, BFLOAT16 = 1e-5, 2e-2

# 44 tokens: five and a half chunks of 8, and context shards of 22 or 11.
ROWS = {
    "one document": [(1, 44)],
    "packed": [(1, 1), (2, 2), (3, 5), (4, 13), (5, 23)],
    "padding everywhere": [(0, 12), (1, 5), (0, 3), (1, 2), (0, 11), (2, 7), (0, 4)],
    "only padding": [(0, 44)],
    "ids in any order": [(7, 9), (3, 9), (7, 26)],
    "boundaries on shard edges": [(1, 11), (2, 11), (3, 11), (4, 11)],
    "boundaries beside shard edges": [(1, 10), (2, 13), (3, 9), (4, 2), (5, 10)],
    "a document over three shards": [(1, 5), (2, 25), (0, 14)],
}
IDS = np.stack([segments(*runs) for runs in ROWS.values()])
PACKED = list(ROWS).index("packed")


@pytest.mark.parametrize("kernel", FORMS)
def test_values_and_gradients_equal_the_float64_loop(kernel):
    inputs, cotangents = draw(IDS)
    assert_trees_close(actual(inputs, IDS, cotangents, kernel), expected(inputs, IDS, cotangents), FLOAT32)


@pytest.mark.parametrize("kernel", FORMS)
def test_slow_decay_carries_the_state_over_many_chunks(kernel):
    inputs, cotangents = draw(IDS)
    inputs, ids = inputs._replace(a=inputs.a * 1e-3), np.ones_like(IDS)
    assert_trees_close(actual(inputs, ids, cotangents, kernel), expected(inputs, ids, cotangents), FLOAT32)


@pytest.mark.parametrize("kernel", FORMS)
def test_packed_documents_share_nothing(kernel):
    inputs, (dy, d_final) = draw(IDS)
    own = IDS[PACKED] == 4
    cotangents = dy * own[:, None, None], np.zeros_like(d_final)
    (y, _), gradients = jax.device_get(actual(inputs, IDS, cotangents, kernel))
    changed = inputs._replace(x=np.where(own[:, None, None], 1e6, inputs.x), dt=np.where(own[:, None], 3, inputs.dt))
    (other_y, _), _ = jax.device_get(actual(changed, IDS, cotangents, kernel))
    np.testing.assert_array_equal(y[PACKED, ~own], other_y[PACKED, ~own])
    assert not gradients.state[PACKED].any()
    assert not any(v[PACKED, ~own].any() for v in (gradients.x, gradients.dt, gradients.b, gradients.c))


@pytest.mark.parametrize("kernel", FORMS)
def test_huge_steps_among_tiny_ones_stay_finite_and_right(kernel):
    inputs, cotangents = draw(IDS)
    dt = inputs.dt.copy()
    dt[:, 1::3, -1], dt[:, ::7, -1] = 1e-9, 1.0
    dt[:, 2::3, -1] *= 1e-8
    inputs = inputs._replace(dt=dt, a=np.append(inputs.a[:-1], np.float32(-1e8)))
    outputs, gradients = actual(inputs, IDS, cotangents, kernel)
    assert all(np.isfinite(v).all() for v in gradients)
    want, want_gradients = expected(inputs, IDS, cotangents)
    assert_trees_close((outputs, gradients.x), (want, want_gradients.x), FLOAT32)


@pytest.mark.parametrize("kernel", CHUNKED)
def test_bfloat16_keeps_the_state_in_float32(kernel):
    inputs, cotangents = draw(IDS, dtype=jnp.bfloat16)
    (y, final), _ = results = actual(inputs, IDS, cotangents, kernel)
    assert (y.dtype, final.dtype) == (jnp.bfloat16, jnp.float32)
    assert_trees_close(results, expected(inputs, IDS, cotangents), BFLOAT16)


@pytest.mark.parametrize(
    ("kernel", "mesh"),
    [("xla", (1, 1, 2)), ("xla", (1, 1, 4)), ("xla", (2, 4, 2)), ("pallas_tpu_interpret", (1, 2, 4))],
)
def test_documents_stay_apart_across_context_shards(kernel, mesh):
    inputs, cotangents = draw(IDS)
    with on_mesh(*mesh):
        assert_trees_close(actual(inputs, IDS, cotangents, kernel), expected(inputs, IDS, cotangents), FLOAT32)


def test_pieces_of_any_length_equal_one_pass():
    inputs, cotangents = draw(IDS[:1])
    x, dt, a, b, c, state = inputs
    scan, pieces = jax.jit(partial(selective_scan, kernel="xla", chunk_size=8)), []
    with on_mesh(2, 2, 2):
        for cut in np.split(np.arange(44), [1, 4, 43]):
            y, state = scan(x[:, cut], dt[:, cut], a, b[:, cut], c[:, cut], IDS[:1, cut], state)
            assert jax.typeof(y).sharding.spec[:3] == spec(y.shape, SCAN)[:3]
            assert jax.typeof(state).sharding.spec[:2] == spec(state.shape, SCAN_STATE)[:2]
            pieces.append(np.asarray(y))
    assert_trees_close((np.concatenate(pieces, axis=1), state), expected(inputs, IDS[:1], cotangents)[0], FLOAT32)


def test_no_initial_state_means_zeros():
    inputs, cotangents = draw(IDS[:1])
    outputs = jax.jit(partial(selective_scan, kernel="xla", chunk_size=8))(*inputs[:5], IDS[:1], None)
    assert_trees_close(outputs, expected(inputs._replace(state=0 * inputs.state), IDS[:1], cotangents)[0], FLOAT32)


def test_the_blocks_that_accelerators_use_give_the_same(monkeypatch):
    monkeypatch.setattr(xla, "CPU_CHUNKS_PER_BLOCK", 4)
    inputs, cotangents = draw(IDS)
    assert_trees_close(actual(inputs, IDS, cotangents, "xla", 7), expected(inputs, IDS, cotangents), FLOAT32)


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(8, 64, 128), (8, 80, 256)], ids=["released", "sibling"])
def test_the_tpu_kernel_at_real_sizes(sizes):
    ids = segments((0, 3), (1, 150), (2, 1), (3, 120), (0, 6))[None]
    inputs, cotangents = draw(ids, 1, *sizes)
    results = actual(inputs, ids, cotangents, "pallas_tpu_interpret", 128)
    assert_trees_close(results, expected(inputs, ids, cotangents), 3e-5)


def test_a_kernel_refuses_sizes_that_it_does_not_serve():
    assert supports("pallas_tpu", 8, 64, 128, jnp.bfloat16)
    assert not supports("pallas_tpu", 2, 4, 6, jnp.float32)
    with pytest.raises(ValueError, match=r"pallas_tpu.*\(2, 4, 6"):
        selective_scan(*draw(IDS)[0][:5], IDS, None, kernel="pallas_tpu", chunk_size=8)
