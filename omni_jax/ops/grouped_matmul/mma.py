"""The grouped products for any GPU since Ampere, summed in registers."""

from typing import NamedTuple

from jaxtyping import Array

from omni_jax.ops import mma
from omni_jax.ops.grouped_matmul.tile_programs import PART_COLUMNS, Blocks, Ref, Sum, rows_by_rows, rows_by_weight

__all__ = ["BLOCKS", "rows_by_rows", "rows_by_weight"]

_ROW_WARPS = 2  # a square for each warp reads shared memory least


class Tiling(NamedTuple):
    rows: int
    depth: int
    stages: int
    columns: int = 128  # a wider sum does not fit the registers

    def sum_products(self, tile: Sum) -> None:
        def step(index: tuple[Array], left: Ref, right: Ref, total: Array) -> Array:
            return mma.add_product(total, *tile.factors(index[0], left, right), _ROW_WARPS)

        zeros = mma.zeros(tile.shape, _ROW_WARPS)
        total = mma.fold(step, (tile.steps,), tile.blocks(), tile.operands, self.stages, zeros)
        for column in range(0, self.columns, PART_COLUMNS):
            tile.store(total[:, column : column + PART_COLUMNS], column)


# In training, two programs fit a multiprocessor of an A100 with "default", and of an L4 too with "shallow".
BLOCKS = {
    "default": Blocks(Tiling(rows=128, depth=32, stages=4), Tiling(rows=32, depth=64, stages=4)),
    "shallow": Blocks(Tiling(rows=128, depth=32, stages=3), Tiling(rows=32, depth=64, stages=2)),
}
