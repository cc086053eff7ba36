"""Rows sorted by expert, each times its own expert's matrix. `jax.lax.ragged_dot` would do it densely."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from omni_jax.ops.kernels import Kernel, KernelTable, has_mma, on_blackwell, on_hopper, on_tpu


def _whole_tiles(inputs: int, outputs: int, dtype: DTypeLike) -> bool:
    return all(width >= 128 and width % 64 == 0 for width in (inputs, outputs)) and jnp.dtype(dtype) == jnp.bfloat16


def _half_tiles(inputs: int, outputs: int, dtype: DTypeLike) -> bool:
    """One side may be as narrow as 64, as an adapter's rank is."""
    narrow, wide = sorted((inputs, outputs))
    return _whole_tiles(128 if narrow == 64 else narrow, wide, dtype)


KERNELS = KernelTable(
    __name__,
    {
        "mosaic_gpu": Kernel("mosaic_gpu", on_hopper, _half_tiles),
        "tcgen05": Kernel("tcgen05", on_blackwell, _whole_tiles),
        "mma": Kernel("mma", has_mma, _whole_tiles),
        "mosaic_tpu": Kernel("mosaic_tpu", on_tpu, _whole_tiles),
        "xla": Kernel("xla"),
    },
)


def supports(kernel: str, inputs: int, outputs: int, dtype: DTypeLike) -> bool:
    """`dtype` is that of the rows."""
    return KERNELS.supports(kernel, inputs, outputs, dtype)


def candidates(inputs: int, outputs: int, dtype: DTypeLike) -> list[str]:
    return KERNELS.candidates(inputs, outputs, dtype)


def _product(kernel: str, name: str) -> Callable[..., Array]:
    product, blocks = getattr(KERNELS.module(kernel), name), KERNELS.blocks(kernel)
    return product if blocks is None else partial(product, blocks=blocks)


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def grouped_matmul(
    rows: Float[Array, "rows inputs"],
    weight: Float[Array, "groups outputs inputs"],
    group_sizes: Int[Array, " groups"],
    kernel: str,
) -> Float[Array, "rows outputs"]:
    """Rows past the last group hold anything, in the result and in the gradient."""
    if not supports(kernel, weight.shape[2], weight.shape[1], rows.dtype):
        raise ValueError(f"The {kernel} grouped matmul does not take {rows.dtype} rows and weights of {weight.shape}.")
    return _product(kernel, "rows_by_weight")(rows, weight, group_sizes, transpose=True)


def _forward(rows: Array, weight: Array, group_sizes: Array, kernel: str) -> tuple[Array, Any]:
    return grouped_matmul(rows, weight, group_sizes, kernel), (rows, weight, group_sizes)


def _backward(kernel: str, saved: Any, d_outputs: Array) -> tuple[Array, Array, None]:
    rows, weight, group_sizes = saved
    d_rows = _product(kernel, "rows_by_weight")(d_outputs, weight, group_sizes, transpose=False)
    return d_rows, _product(kernel, "rows_by_rows")(d_outputs, rows, group_sizes, weight.dtype), None


grouped_matmul.defvjp(_forward, _backward)
