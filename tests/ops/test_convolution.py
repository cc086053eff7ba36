import jax
import jax.numpy as jnp
import numpy as np
import pytest

from omni_jax.ops.convolution import causal_convolution
from tests.ops.test_ssd_oracle import segments
from tests.support import assert_trees_close, on_mesh

TAPS, CHANNELS = 4, 6
# 16 tokens: context shards of 8 or 4.
ROWS = {
    "one document": [(1, 16)],
    "boundaries on shard edges": [(1, 4), (2, 4), (1, 8)],
    "boundaries beside shard edges": [(1, 3), (2, 6), (3, 6), (4, 1)],
    "a last document shorter than the taps": [(1, 7), (2, 2), (0, 7)],
    "one token": [(1, 1), (0, 15)],
    "left padding": [(0, 5), (3, 9), (0, 2)],
    "padding between documents": [(1, 4), (0, 2), (2, 10)],
    "only padding": [(0, 16)],
}
IDS = np.stack([segments(*runs) for runs in ROWS.values()])


def draw():
    rng = np.random.default_rng(0)
    shapes = (*IDS.shape, CHANNELS), (CHANNELS, TAPS), (CHANNELS,), (len(IDS), TAPS - 1, CHANNELS)
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


def sources():
    """For each tap of each token, and for the new history: its index in [history, x, zero], by a plain loop."""
    zero, reach = TAPS - 1 + IDS.shape[1], TAPS - 1
    taps, last = np.full((*IDS.shape, TAPS), zero), []
    for row, ids in enumerate(IDS):
        past, document = list(range(reach)), None
        for t in np.flatnonzero(ids):
            past = [*(past if document in (None, ids[t]) else [zero] * reach), reach + t]
            taps[row, t], document = past[-TAPS:], ids[t]
        last.append(past[-reach:])
    return taps, np.array(last)


def reference(x, weight, bias, history):
    taps, last = sources()
    table, rows = jnp.concatenate([history, x, jnp.zeros_like(x[:, :1])], axis=1), np.arange(len(x))
    return jnp.einsum("rtkc,ck->rtc", table[rows[:, None, None], taps], weight) + bias, table[rows[:, None], last]


def with_gradients(function, inputs):
    def loss(inputs):
        outputs = function(*inputs)
        return sum(jnp.sin(v).sum() for v in outputs), outputs

    return jax.device_get(jax.jit(jax.grad(loss, has_aux=True))(inputs))


@pytest.mark.parametrize("mesh", [(1, 1, 1), (1, 1, 4), (2, 2, 2), (1, 1, 8)], ids=str)
def test_no_tap_crosses_a_document_on_any_mesh(mesh):
    want = with_gradients(reference, draw())
    with on_mesh(*mesh):
        got = with_gradients(lambda x, weight, bias, past: causal_convolution(x, weight, bias, IDS, past), draw())
    assert_trees_close(got, want, 1e-5)


def test_no_bias_and_no_history_mean_zeros_and_padding_is_never_read():
    x, weight, bias, history = draw()
    got = jax.jit(causal_convolution)(np.where(IDS[..., None] == 0, np.nan, x), weight, None, IDS, None)
    assert_trees_close(got, jax.jit(reference)(x, weight, 0 * bias, 0 * history), 1e-5)


def test_pieces_of_any_length_equal_one_pass():
    x, weight, bias, history = draw()
    (want_y, want_history), pieces = jax.jit(reference)(x, weight, bias, history), []
    history = history[:1]
    for cut in np.split(np.arange(16), [1, 3, 15]):
        y, history = jax.jit(causal_convolution)(x[:1, cut], weight, bias, IDS[:1, cut], history)
        pieces.append(y)
    assert_trees_close((np.concatenate(pieces, axis=1), history), (want_y[:1], want_history[:1]), 1e-5)


def test_an_unused_history_costs_no_communication():
    x, weight, bias, _ = draw()
    with on_mesh(1, 1, 4):
        program = jax.jit(lambda *inputs: causal_convolution(*inputs)[0]).lower(x, weight, bias, IDS).compile()
    assert "collective-permute" in program.as_text()
    assert "all-reduce" not in program.as_text()
