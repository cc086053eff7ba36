"""The kernel of `backward` for Hopper: one warpgroup loads, and two hold 64 tokens each."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from omni_jax.ops.attention.backward import Heads, Pass, Program, Ref, load_vector
from omni_jax.ops.hopper import MULTIPLIERS, WARPGROUP_ROWS, launch, pipeline, swizzled

_TILE = MULTIPLIERS * WARPGROUP_ROWS


class Streaming(NamedTuple):
    tokens: int  # a step
    stages: int  # steps in flight

    def run(self, work: Pass) -> list[Heads]:
        (time, heads, size), dtype = work.results[0].shape, work.results[0].dtype
        return launch(
            partial(_kernel, work, *self),
            f"attention_gradient_of_{work.side}",
            work.results,
            {"tile": time // _TILE, "head": heads},
            tiles=plgpu.SMEM((MULTIPLIERS, 2, WARPGROUP_ROWS, size), dtype, transforms=swizzled(size, dtype)),
            loaded=plgpu.Barrier(num_arrivals=2, num_barriers=MULTIPLIERS),
        )(work.held, work.streamed, work.statistics, work.ranges)


def _kernel(work: Pass, block: int, stages: int, *refs: Ref, tiles: Ref, loaded: Ref) -> None:
    held, streamed, statistics, ranges, *results = refs
    of_keys, size, dtype = work.side == "keys", tiles.shape[-1], tiles.dtype
    program, warpgroup = Program(work, ranges, _TILE, block), jax.lax.axis_index("warpgroup")
    own = pl.ds(program.first_row + warpgroup * WARPGROUP_ROWS, WARPGROUP_ROWS)
    own_tiles = [tiles.at[warpgroup, index] for index in range(2)]

    def step(index: tuple[Array, Array], first: Ref, second: Ref, *rest: Any) -> Any:
        *streamed_statistics, carry = rest
        totals, own_statistics = carry

        def product(which: int) -> Array:
            def multiply(total: Ref) -> Array:
                plgpu.wgmma(total, own_tiles[which], (first, second)[which].T)
                return total[...]

            return pl.run_scoped(multiply, plgpu.ACC((WARPGROUP_ROWS, block)))

        def statistic(which: int) -> Array:
            return load_vector(streamed_statistics[which], 1) if of_keys else own_statistics[which]

        gradients = program.score_gradients(index[1], own, product, statistic)
        if of_keys:
            plgpu.commit_smem()  # orders the reads of the statistics before the copy that replaces them
        for total, left, right in zip(totals, gradients, (first, second), strict=False):
            plgpu.wgmma(total, left, right)
        plgpu.wgmma_wait(0)
        return carry

    def sum_and_store(run_steps: Callable[[Any], Any], *totals: Ref) -> None:
        for source, target in zip(held, own_tiles, strict=True):
            plgpu.copy_gmem_to_smem(source.at[own, program.held_head], target, loaded.at[warpgroup])
        own_statistics = [] if of_keys else [load_vector(ref.at[program.head, own], 0) for ref in statistics]
        plgpu.barrier_wait(loaded.at[warpgroup])
        run_steps((totals, own_statistics))
        for total, factor, staging, result in zip(totals, (program.scale, 1.0), own_tiles, results, strict=False):
            staging[...] = (total[...] * factor).astype(dtype)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(staging, result.at[own, program.head])
        plgpu.wait_smem_to_gmem(0)

    def multiplier(run_steps: Callable[[Any], Any]) -> None:
        pl.run_scoped(partial(sum_and_store, run_steps), *[plgpu.ACC((WARPGROUP_ROWS, size))] * len(results))

    first_block, first_head = program.first_block, program.first_head
    tokens = plgpu.BlockSpec(
        (block, None, size), lambda h, b: (first_block + b, first_head + h, 0), transforms=swizzled(size, dtype)
    )
    vector = plgpu.BlockSpec((None, block), lambda h, b: (first_head + h, first_block + b))
    operands = (*streamed, *statistics) if of_keys else streamed
    pipeline(step, multiplier, program.steps, (tokens, tokens, vector, vector)[: len(operands)], stages)(*operands)
