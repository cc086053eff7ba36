"""Rows sorted by expert, each times its own expert's matrix. `jax.lax.ragged_dot` would do it densely."""

import importlib
from functools import partial
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from omni_jax.ops.kernels import MatmulKernel


def supports(kernel: MatmulKernel, inputs: int, outputs: int, dtype: DTypeLike) -> bool:
    """`dtype` is that of the rows."""
    whole_tiles = all(width >= 128 and width % 64 == 0 for width in (inputs, outputs))
    return kernel == "xla" or (whole_tiles and jnp.dtype(dtype) == jnp.bfloat16)


def _products(kernel: MatmulKernel) -> ModuleType:
    return importlib.import_module(f"{__name__}.{kernel}")  # only when chosen: Pallas and tokamax are slow to import


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def grouped_matmul(
    rows: Float[Array, "rows inputs"],
    weight: Float[Array, "groups outputs inputs"],
    group_sizes: Int[Array, " groups"],
    kernel: MatmulKernel,
) -> Float[Array, "rows outputs"]:
    """Rows past the last group hold anything, in the result and in the gradient."""
    if not supports(kernel, weight.shape[2], weight.shape[1], rows.dtype):
        raise ValueError(f"The {kernel} grouped matmul does not take {rows.dtype} rows and weights of {weight.shape}.")
    return _products(kernel).rows_by_weight(rows, weight, group_sizes, transpose=True)


def _forward(rows: Array, weight: Array, group_sizes: Array, kernel: MatmulKernel) -> tuple[Array, Any]:
    return grouped_matmul(rows, weight, group_sizes, kernel), (rows, weight, group_sizes)


def _backward(kernel: MatmulKernel, saved: Any, d_outputs: Array) -> tuple[Array, Array, None]:
    rows, weight, group_sizes = saved
    products = _products(kernel)
    d_rows = products.rows_by_weight(d_outputs, weight, group_sizes, transpose=False)
    return d_rows, products.rows_by_rows(d_outputs, rows, group_sizes, weight.dtype), None


grouped_matmul.defvjp(_forward, _backward)
