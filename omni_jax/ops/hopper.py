"""The frame of a Hopper kernel in which one warpgroup loads blocks and two multiply them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

MULTIPLIERS = 2
WARPGROUP_ROWS = 64  # of one tensor-core product
ALIGNMENT = 8  # a block that feeds the tensor cores begins at a multiple of this many rows


def swizzled(columns: int, dtype: DTypeLike, row_unit: int = ALIGNMENT) -> tuple[Any, ...]:
    """A layout of shared memory without bank conflicts, which can be sliced at multiples of `row_unit` rows."""
    size = jnp.dtype(dtype).itemsize
    swizzle = plgpu.find_swizzle(columns * size * 8)
    return plgpu.TilingTransform((row_unit, swizzle // size)), plgpu.SwizzleTransform(swizzle)  # type: ignore[abstract]


def pipeline(
    step: Callable[..., Any],
    multiplier: Callable[..., None],
    steps: tuple[Any, ...],
    blocks: Sequence[plgpu.BlockSpec],
    stages: int,
    loader_registers: int = 24,  # leaves each multiplier 240
) -> Any:
    """Each multiplying warpgroup runs `multiplier(run_steps)`; `run_steps(carry)` folds `step` over the blocks."""
    return plgpu.emit_pipeline_warp_specialized(
        step,
        grid=steps,
        in_specs=blocks,
        max_concurrent_steps=stages,
        compute_context=multiplier,  # type: ignore[arg-type]
        num_compute_wgs=MULTIPLIERS,
        wg_axis="warpgroup",
        memory_registers=loader_registers,
    )


def launch(body: Callable[..., None], name: str, results: Any, grid: dict[str, int], **scratch: Any) -> Any:
    return plgpu.kernel(
        body,
        out_type=results,
        scratch_types=scratch,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        num_threads=MULTIPLIERS + 1,
        thread_name="warpgroup",
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane, approx_math=True, reduction_scratch_bytes=0
        ),
    )
