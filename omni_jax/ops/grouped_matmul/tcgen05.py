"""The grouped products for Blackwell, summed in tensor memory while the warpgroup loads the next blocks."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from omni_jax.ops.grouped_matmul import mma
from omni_jax.ops.grouped_matmul.tile_programs import PART_COLUMNS, Blocks, Ref, Sum, rows_by_rows, rows_by_weight

__all__ = ["BLOCKS", "rows_by_rows", "rows_by_weight"]


class Tiling(NamedTuple):
    columns: int
    stages: int
    rows: int = 128  # the lanes of tensor memory
    depth: int = 64

    def sum_products(self, tile: Sum) -> None:
        def run(total: Ref, multiplied: Ref) -> None:
            def await_step(step: Array) -> None:
                pl.when(step >= 0)(lambda: plgpu.barrier_wait(multiplied.at[jax.lax.rem(step, 2)]))

            def multiply(index: tuple[Array], left: Ref, right: Ref) -> None:
                (step,) = index
                factors = tile.factors(step, left, right)
                plgpu.tcgen05_mma(total, *factors, multiplied.at[jax.lax.rem(step, 2)], accumulate=step > 0)
                await_step(step - 1)  # its blocks are released next

            blocks, steps = tile.blocks(delay_release=1), jnp.int32(tile.steps)
            plgpu.emit_pipeline(multiply, grid=(steps,), in_specs=blocks, max_concurrent_steps=self.stages)(
                *tile.operands
            )
            await_step(steps - 1)
            for column in range(0, tile.shape[1], PART_COLUMNS):
                part = plgpu.async_load_tmem(total.at[:, column : column + PART_COLUMNS], layout=plgpu.Layout.TCGEN05)
                plgpu.wait_load_tmem()
                tile.store(jnp.where(steps > 0, part, 0), column)  # without a step, nothing was written

        pl.run_scoped(run, plgpu.TMEM(tile.shape, jnp.float32), plgpu.Barrier(num_barriers=2, orders_tensor_core=True))


# Two programs of "default" fit a multiprocessor, so one stores while the other multiplies. "wide" loads less.
BLOCKS = {
    "default": Blocks(Tiling(columns=128, stages=3), mma.BLOCKS["default"].decoding),
    "wide": Blocks(Tiling(columns=256, stages=4), mma.BLOCKS["shallow"].decoding),
}
