"""The kernel of `backward` for any GPU since Ampere: a program is one warpgroup, which holds 64 tokens."""

from functools import partial
from typing import NamedTuple

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from omni_jax.ops import mma
from omni_jax.ops.attention.backward import Heads, Pass, Program, Ref, load_vector
from omni_jax.ops.hopper import WARPGROUP_ROWS, swizzled


class Streaming(NamedTuple):
    tokens: int  # a step
    stages: int  # steps in flight

    def run(self, work: Pass) -> list[Heads]:
        (time, heads, size), dtype = work.results[0].shape, work.results[0].dtype
        kernel = mma.launch(
            partial(_kernel, work, *self),
            f"attention_gradient_of_{work.side}",
            work.results,
            {"tile": time // WARPGROUP_ROWS, "head": heads},
            tiles=[plgpu.SMEM((WARPGROUP_ROWS, size), dtype, transforms=swizzled(size, dtype))] * 2,
        )
        # cp.async copies from matrices, so a head is a span of columns.
        matrices = jax.tree.map(lambda array: array.reshape(time, -1), (work.held, work.streamed))
        return kernel(*matrices, work.statistics, work.ranges)


def _kernel(work: Pass, block: int, stages: int, *refs: Ref, tiles: list[Ref]) -> None:
    held, streamed, statistics, ranges, *results = refs
    of_keys, size, dtype = work.side == "keys", tiles[0].shape[-1], tiles[0].dtype
    program = Program(work, ranges, WARPGROUP_ROWS, block)
    own = pl.ds(program.first_row, WARPGROUP_ROWS)
    mma.load([source.at[own, pl.ds(program.held_head * size, size)] for source in held], tiles)
    own_statistics = [] if of_keys else [load_vector(ref.at[program.head, own], 0) for ref in statistics]

    def corner(head: Array, step: Array) -> tuple[Array, Array]:
        return (program.first_block + step) * block, (program.first_head + head) * size

    def step(index: tuple[Array, Array], first: Ref, second: Ref, totals: list[Array]) -> list[Array]:
        def product(which: int) -> Array:
            return mma.add_product(mma.zeros((WARPGROUP_ROWS, block)), tiles[which], (first, second)[which].T)

        def statistic(which: int) -> Array:
            if of_keys:
                queries = pl.ds(corner(*index)[0], block)
                return load_vector(statistics[which].at[program.first_head + index[0], queries], 1)
            return own_statistics[which]

        gradients = program.score_gradients(index[1], own, product, statistic)
        return [mma.add_product(*terms) for terms in zip(totals, gradients, (first, second), strict=False)]

    zeros = [mma.zeros((WARPGROUP_ROWS, size)) for _ in results]
    totals = mma.fold(step, program.steps, [mma.block((block, size), corner, dtype)] * 2, streamed, stages, zeros)
    for total, factor, result in zip(totals, (program.scale, 1.0), results, strict=False):
        mma.store(result.at[own, program.head], (total * factor).astype(dtype))
