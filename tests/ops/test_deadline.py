import jax
import jax.numpy as jnp
import numpy as np

from omni_jax.ops.deadline import gradients_together


def test_only_gradients_that_are_asked_for_wait_for_each_other():
    def loss(x, trained, frozen):
        x, trained, frozen = gradients_together((x, trained, frozen))
        return (x @ trained @ frozen).sum()

    inputs = jnp.ones((2, 3)), jnp.ones((3, 4)), jnp.ones((4, 5))
    gradient = jax.grad(loss, (0, 1))
    (barrier,) = (eqn for eqn in jax.make_jaxpr(gradient)(*inputs).eqns if "barrier" in eqn.primitive.name)
    assert [value.aval.shape for value in barrier.invars] == [(2, 3), (3, 4)]
    d_x, d_trained = gradient(*inputs)
    np.testing.assert_array_equal(d_x, np.full((2, 3), 20))
    np.testing.assert_array_equal(d_trained, np.full((3, 4), 10))
