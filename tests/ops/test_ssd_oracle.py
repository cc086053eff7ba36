"""The float64 loop that judges every form of the scan. It shares no code with them, and is itself checked here."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from omni_jax.ops.ssd import selective_scan


class Inputs(NamedTuple):
    x: np.ndarray
    dt: np.ndarray
    a: np.ndarray
    b: np.ndarray
    c: np.ndarray
    state: np.ndarray


def segments(*runs):
    """A row from (id, length) pairs."""
    return np.concatenate([np.full(length, id_, np.int32) for id_, length in runs])


def draw(ids, groups=2, heads=2, head_size=4, state=6, dtype=np.float32, seed=0):
    """Inputs and cotangents. Heads range from nearly no decay to a memory of a few tokens."""
    rng, (rows, time), heads = np.random.default_rng(seed), ids.shape, groups * heads

    def normal(*shape, dtype=dtype):
        return rng.normal(size=shape).astype(dtype)

    tokens, states = (rows, time, heads, head_size), (rows, heads, head_size, state)
    dt = rng.uniform(0.01, 0.3, tokens[:3]).astype(np.float32)
    a = -np.geomspace(0.01, 8, heads, dtype=np.float32)
    b, c = normal(rows, time, groups, state), normal(rows, time, groups, state)
    dy = normal(*tokens) * (ids != 0)[..., None, None].astype(dtype)
    inputs = Inputs(normal(*tokens), dt, a, b, c, normal(*states, dtype=np.float32))
    return inputs, (dy, normal(*states, dtype=np.float32))


def expected(inputs, ids, cotangents):
    """((y, final state), gradients), with y zero at padding."""
    x, dt, a, b, c, initial = inputs = Inputs(*(np.asarray(v, np.float64) for v in inputs))
    dy, d_final = (np.asarray(v, np.float64) for v in cotangents)
    heads, groups = x.shape[2], b.shape[2]
    b, c = (np.repeat(v, heads // groups, axis=2) for v in (b, c))
    y, final = np.zeros_like(x), initial.copy()
    d = Inputs(*map(np.zeros_like, (x, dt, a, b, c, initial)))
    for row in range(len(x)):
        state, document, tape = initial[row], None, []
        for t in np.flatnonzero(ids[row]):
            at = row, t
            decay = np.exp(dt[at] * a)[:, None, None] * (document in (None, ids[at]))
            kept, document = decay * state, ids[at]
            state = kept + np.einsum("h,hp,hn->hpn", dt[at], x[at], b[at])
            y[at] = np.einsum("hpn,hn->hp", state, c[at])
            tape.append((at, decay, kept, state))
        final[row], d_state = state, d_final[row]
        for at, decay, kept, state in reversed(tape):
            d_state = d_state + np.einsum("hp,hn->hpn", dy[at], c[at])
            d_log_decay, d_input = (d_state * kept).sum((1, 2)), np.einsum("hpn,hn->hp", d_state, b[at])
            d.x[at] = dt[at][:, None] * d_input
            d.dt[at] = a * d_log_decay + (d_input * x[at]).sum(1)
            d.a[:] += dt[at] * d_log_decay
            d.b[at] = np.einsum("hpn,h,hp->hn", d_state, dt[at], x[at])
            d.c[at] = np.einsum("hpn,hp->hn", state, dy[at])
            d_state = decay * d_state
        d.state[row] = d_state
    db, dc = (v.reshape(*v.shape[:2], groups, heads // groups, -1).sum(3) for v in (d.b, d.c))
    return (y, final), d._replace(b=db, c=dc)


@partial(jax.jit, static_argnames=("kernel", "chunk_size", "recompute"))
def actual(inputs, ids, cotangents, kernel, chunk_size=8, recompute=True):
    """The same from `selective_scan`."""

    def loss(inputs):
        y, final = selective_scan(*inputs[:5], ids, inputs.state, kernel=kernel, chunk_size=chunk_size)
        total = jnp.sum(y.astype(jnp.float32) * cotangents[0]) + jnp.sum(final * cotangents[1])
        return total, (jnp.where((ids != 0)[..., None, None], y, 0), final)

    gradients, outputs = jax.grad(jax.checkpoint(loss) if recompute else loss, has_aux=True)(inputs)
    return outputs, gradients


def test_the_loops_gradients_match_its_finite_differences():
    ids = segments((0, 1), (1, 4), (0, 2), (1, 2), (2, 5), (0, 1))[None]
    inputs, cotangents = draw(ids)
    _, gradients = expected(inputs, ids, cotangents)

    def loss(name, step):
        outputs, _ = expected(inputs._replace(**{name: getattr(inputs, name) + step}), ids, cotangents)
        return sum(np.vdot(*pair) for pair in zip(outputs, cotangents, strict=True))

    for name, gradient in gradients._asdict().items():
        step = 1e-6 * np.random.default_rng(1).normal(size=gradient.shape)
        np.testing.assert_allclose(np.vdot(gradient, step), (loss(name, step) - loss(name, -step)) / 2, rtol=1e-6)
