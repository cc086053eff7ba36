"""The recurrence between chunks: S <- total S + (weights * tokens)^T projections.

With (x, to_end, b) it gives the state that enters each chunk. Reversed, with (dy, from_start, c), it gives the gradient
of the state that leaves each. The state's columns are independent, so a program takes half of one head's.
"""

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from omni_jax.ops.ssd.chunks import PerToken
from omni_jax.ops.ssd.hopper import tiles
from omni_jax.ops.ssd.hopper.tiles import CHUNK, HALVES, TILE, Index, Ref, Stream, Tile, span
from omni_jax.ops.ssd.steps import State


def walk_states(
    tokens: tiles.Tokens,
    weights: PerToken,
    projections: tiles.Projections,
    total: Float[Array, "rows chunks groups heads"],
    first: State,
    *,
    reverse: bool,
    depth: int,
    interpret: bool,
) -> tuple[tiles.ChunkStates, State]:
    """The state as each chunk is reached, in the tokens' dtype, and the float32 state after them all."""
    rows, chunks, groups, heads = total.shape
    dtype = tokens.dtype

    def scan_states(*refs: Ref) -> None:
        tokens_ref, weights_ref, projections_ref, total_ref, first_ref, reached_ref, last_ref = refs[:7]
        outgoing, remainder, ring = refs[7:]
        row, group, head, part = map(jax.lax.axis_index, ("row", "group", "head", "part"))
        own = row, group, head, slice(None), span(part)

        def chunk(step: Index) -> Index:
            return chunks - 1 - step if reverse else step

        def sources(step: Index) -> list[Ref]:
            time = span(chunk(step), CHUNK)
            return [
                tokens_ref.at[row, time, span(group * heads + head)],
                weights_ref.at[row, chunk(step), group, head],
                projections_ref.at[row, time, span(group * len(HALVES) + part)],
            ]

        stream = Stream(sources, chunks, *ring)

        def advance(step: Index, state: Tile) -> Tile:
            kept = total_ref[row, chunk(step), group, head]
            tiles.send(state, outgoing, reached_ref.at[row, chunk(step), *own[1:]])
            x, weight, projection = stream.wait(step)
            for half in HALVES:
                x[span(half)], remainder[span(half)] = tiles.scaled(x, weight, half)
            plgpu.commit_smem()
            added = tiles.matmul((x.T, projection), (remainder.T, projection))
            stream.release(step)
            return kept * state + added

        stream.start()
        state = plgpu.load(first_ref.at[own], layout=plgpu.Layout.WGMMA, optimized=False)
        last_ref[own] = jax.lax.fori_loop(0, chunks, advance, state)
        plgpu.wait_smem_to_gmem(0)

    block = tiles.matrices(depth, CHUNK, TILE, dtype=dtype)
    return tiles.launch(
        scan_states,
        {"row": rows, "group": groups, "head": heads, "part": len(HALVES)},
        warpgroups=1,
        interpret=interpret,
        out_type=[
            jax.ShapeDtypeStruct((*total.shape, *first.shape[-2:]), dtype),
            jax.ShapeDtypeStruct(first.shape, jnp.float32),
        ],
        scratch_types=[
            tiles.matrices(TILE, TILE, dtype=dtype),
            tiles.matrices(CHUNK, TILE, dtype=dtype),
            Stream.scratch(block, tiles.vectors(depth, CHUNK), block, shared=False),
        ],
    )(tokens, weights, projections, total, first)
