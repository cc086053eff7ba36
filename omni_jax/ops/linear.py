"""Tokens times a matrix that is stored as [outputs, inputs]."""

import math
from typing import Any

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


@jax.custom_vjp
def float32_linear(
    x: Float[Array, "tokens inputs"], weight: Float[Array, "outputs inputs"]
) -> Float[Array, "tokens outputs"]:
    """To float32's precision, whatever the dtype of `x`. Its gradients are products in that dtype, like any other.

    A float32 number is the sum of three bfloat16 numbers. So for bfloat16 tokens the matrix units can do this in one
    product of three times the width, where a float32 product would first copy the tokens and then run ten times slower.
    """
    if x.dtype == jnp.float32:
        return jnp.einsum("ti,oi->to", x, weight, precision="highest")
    parts = []
    for _ in range(3):
        parts.append(jax.lax.reduce_precision(weight, exponent_bits=8, mantissa_bits=7))  # XLA would drop a cast
        weight -= parts[-1]
    products = jnp.einsum("ti,poi->tpo", x, jnp.stack(parts).astype(x.dtype), preferred_element_type=jnp.float32)
    return products.sum(1)


def _float32_linear_backward(saved: Any, d_outputs: Float[Array, "tokens outputs"]) -> tuple[Array, Array]:
    x, weight = saved
    d_outputs = d_outputs.astype(x.dtype)
    return d_outputs @ weight.astype(x.dtype), jnp.matmul(d_outputs.T, x, preferred_element_type=jnp.float32)


float32_linear.defvjp(lambda x, weight: (float32_linear(x, weight), (x, weight)), _float32_linear_backward)
