"""What kernels are written in that multiply with `mma`, the tensor cores' instruction on every GPU since Ampere.

Its operands and sums are in registers. A program is one warpgroup, and two programs on a multiprocessor hide each
other's waits. Pallas loads blocks with cp.async before Hopper, which must not read past an array's edge.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from omni_jax.ops.hopper import swizzled
from omni_jax.ops.kernels import compute_capability

type Ref = Any

_WIDEST_SWIZZLE = 64  # columns; shared memory is sliced only between swizzled tiles


def _has_tma() -> bool:
    return compute_capability() >= (9, 0)


def sum_layout(row_warps: int = 4) -> Any:
    """The four warps split the rows `row_warps` ways, and the columns by what is left. With 4 it is wgmma's layout."""
    return plgpu.Layout.MMA_ACC(jnp.bfloat16, m_warps=row_warps)


def zeros(shape: tuple[int, int], row_warps: int = 4) -> Float[Array, "m n"]:
    return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), sum_layout(row_warps))


def add_product(total: Float[Array, "m n"], left: Any, right: Ref, row_warps: int = 4) -> Float[Array, "m n"]:
    """total + left @ right. `right` is in shared memory; `left` is there too, or in registers laid out as a sum."""
    in_registers = isinstance(left, jax.Array)
    left = _as_left_operand(left) if in_registers else left
    left_layout = plgpu.Layout.MMA_LHS(left.dtype, m_warps=row_warps)
    right_layout = plgpu.Layout.MMA_RHS(right.dtype, m_warps=row_warps)
    depth = math.gcd(right.shape[0], _WIDEST_SWIZZLE)
    for start in range(0, right.shape[0], depth):  # a slice at a time, which takes fewer registers
        part = slice(start, start + depth)
        columns = left[:, part] if in_registers else plgpu.load(left.at[:, part], layout=left_layout)
        total = plgpu.mma(total, columns, plgpu.load(right.at[part], layout=right_layout))
    return total


def _as_left_operand(values: Float[Array, "m k"]) -> Float[Array, "m k"]:
    """Both layouts give each thread the same entries, so no data moves. Pallas has no cast between them."""
    layout = plgpu.Layout.MMA_LHS(values.dtype)

    @plgpu.inline_mgpu(
        arg_types=(sum_layout(),), return_type=plgpu.ShapeDtypeStruct(values.shape, values.dtype, layout)
    )
    def renamed(_: Any, array: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        target = layout.to_mgpu()
        registers = array.registers.reshape(target.registers_shape(array.shape))
        return mgpu.FragmentedArray(_registers=registers, _layout=target, _is_signed=None)

    return renamed(values)


def load(sources: Sequence[Ref], targets: Sequence[Ref]) -> None:
    """Copy from HBM to shared memory, and wait."""

    def copy(*barrier: Ref) -> None:
        for source, target in zip(sources, targets, strict=True):
            plgpu.copy_gmem_to_smem(source, target, *barrier, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)
        plgpu.barrier_wait(*barrier) if barrier else plgpu.wait_gmem_to_smem(0)

    if _has_tma():
        pl.run_scoped(copy, plgpu.Barrier(num_arrivals=len(sources)))
    else:
        copy()


def store(target: Ref, values: Array) -> None:
    """Straight from the registers, to HBM or to shared memory that is not swizzled."""
    if hasattr(plgpu, "store"):
        plgpu.store(target, values, optimized=False)
    else:  # before jax 0.12, assignment did the same
        target[...] = values


def publish() -> None:
    """Order our use of shared memory before that of TMA and the tensor cores, which run beside us since Hopper."""
    if _has_tma():
        plgpu.commit_smem()


def block(shape: tuple[int, int], corner: Callable[..., tuple[Any, Any]], dtype: DTypeLike, **options: Any) -> Any:
    """The block of a matrix that begins at `corner(*step)`. It must lie inside the matrix, at a multiple of 8 rows."""
    return plgpu.BlockSpec(
        tuple(map(pl.Element, shape)),
        corner,
        transforms=swizzled(shape[1], dtype),
        oob_fill_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS,
        **options,
    )


def fold(
    step: Callable[..., Any],
    steps: tuple[Any, ...],
    blocks: Sequence[Any],
    operands: Sequence[Ref],
    stages: int,
    first: Any,
) -> Any:
    """Fold `step(index, *blocks, carry)` over the operands' blocks, which are loaded `stages` steps ahead."""

    def then_release(*arguments: Any) -> Any:
        carry = step(*arguments)
        publish()
        return carry

    run = plgpu.emit_pipeline(then_release, grid=steps, in_specs=blocks, max_concurrent_steps=stages, init_carry=first)
    return run(*operands)


def launch(body: Callable[..., None], name: str, results: Any, grid: dict[str, int], **scratch: Any) -> Any:
    return plgpu.kernel(
        body,
        out_type=results,
        scratch_types=scratch,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane, approx_math=True, reduction_scratch_bytes=0
        ),
    )
