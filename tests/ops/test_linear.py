import jax
import jax.numpy as jnp
import numpy as np

from omni_jax.ops.linear import float32_linear
from tests.support import assert_trees_close


def test_bfloat16_tokens_meet_every_bit_of_a_float32_weight():
    random = np.random.default_rng(0)
    x, weight = random.standard_normal((40, 64)).astype(jnp.bfloat16), random.standard_normal((8, 64), np.float32)
    d_outputs = random.standard_normal((40, 8), np.float32)
    outputs, pull_back = jax.vjp(jax.jit(float32_linear), x, weight)
    exact = x.astype(np.float64)
    assert_trees_close(outputs, exact @ weight.T, 3e-7)
    assert_trees_close(pull_back(d_outputs), (d_outputs @ weight, d_outputs.T @ exact), 2**-7)
