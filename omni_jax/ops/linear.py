"""Tokens times a matrix that is stored as [outputs, inputs]."""

import math

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from omni_jax.sharding import on_cpu

_FEW_TOKENS = 32


def linear(
    x: Float[Array, "... inputs"],
    weight: Float[Array, "*stack outputs inputs"],
    dtype: DTypeLike | None = None,
) -> Float[Array, "... outputs"]:
    """With a `stack`, each entry of `x` has its own matrix. `dtype` is that of the result."""
    stack = "s" * (weight.ndim - 2)
    if not (on_cpu() and 1 < math.prod(x.shape[len(stack) : -1]) <= _FEW_TOKENS):
        return jnp.einsum(f"{stack}...i,{stack}oi->{stack}...o", x, weight, preferred_element_type=dtype)
    # A CPU repacks a product's right side, so that should be the small one. Without barriers XLA would swap them back.
    x = jax.lax.optimization_barrier(jnp.moveaxis(x, -1, len(stack)))
    y = jnp.einsum(f"{stack}oi,{stack}i...->{stack}o...", weight, x, preferred_element_type=dtype)
    return jnp.moveaxis(jax.lax.optimization_barrier(y), len(stack), -1)
