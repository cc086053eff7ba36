"""y from the states that enter the chunks. A program takes one chunk of one group, so its heads share c . b.

Each of two warpgroups makes half of the chunk's outputs. Tiles are indexed [t, s]: target, then source. Of a square's
four tiles three are causal; they are kept at source + target.
"""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from omni_jax.ops.ssd.hopper import tiles
from omni_jax.ops.ssd.hopper.tiles import CHUNK, STATE, TILE, Index, Ref, Stream, matmul, span, spread


def chunk_outputs(inputs: tiles.Inputs, entering: tiles.ChunkStates, depth: int, interpret: bool) -> tiles.Tokens:
    x, b, c, decays = inputs
    rows, chunks, groups, _ = decays.total.shape
    dtype = x.dtype
    return tiles.launch(
        scan_outputs,
        {"row": rows, "chunk": chunks, "group": groups},
        warpgroups=2,
        interpret=interpret,
        out_type=jax.ShapeDtypeStruct(x.shape, dtype),
        scratch_types={
            "group_ring": tiles.group_ring(dtype),
            "head_ring": Stream.scratch(
                tiles.matrices(depth, CHUNK, TILE, dtype=dtype),
                tiles.matrices(depth, TILE, STATE, dtype=dtype),
                *[tiles.vectors(depth, CHUNK)] * 3,
                shared=True,
            ),
            "mixing": tiles.matrices(3, TILE, TILE, dtype=dtype),
            "outgoing": tiles.matrices(2, TILE, TILE, dtype=dtype),
        },
    )(x, b, c, entering, tiles.ranks(decays.document), decays.dt, decays.elapsed, decays.from_start)


def scan_outputs(*refs: Ref, group_ring: Ref, head_ring: Ref, mixing: Ref, outgoing: Ref) -> None:
    x_ref, b_ref, c_ref, entering_ref, rank_ref, *per_token_refs, y_ref = refs
    row, chunk, group = map(jax.lax.axis_index, ("row", "chunk", "group"))
    heads, time = entering_ref.shape[3], span(chunk, CHUNK)

    def head_sources(head: Index) -> list[Ref]:
        by_chunk = (ref.at[row, chunk, group, head] for ref in (entering_ref, *per_token_refs))
        return [x_ref.at[row, time, span(group * heads + head)], *by_chunk]

    projections = tiles.group_stream(b_ref, c_ref, rank_ref, group_ring)
    stream = Stream(head_sources, heads, *head_ring)

    @tiles.on_own_half
    def _(target: int) -> None:
        sources = range(target + 1)
        fetches = target == 0  # it has one tile to the other's two
        if fetches:
            projections.start()
            stream.start()
        b, c, rank = projections.wait(0)
        c = c.at[span(target)]
        scores = [jnp.where(tiles.visible(rank, s, target, 1), matmul((c, b.at[span(s)].T)), 0.0) for s in sources]

        @pl.loop(0, heads)
        def _(head: Index) -> None:
            x, entering, dt, elapsed, from_start = stream.wait(head)
            for s in sources:
                mixing[s + target] = (scores[s] * tiles.decay(elapsed, s, target, 1) * spread(dt, s, 1)).astype(x.dtype)
            plgpu.commit_smem()
            y = matmul(*[(mixing.at[s + target], x.at[span(s)]) for s in sources])
            y += spread(from_start, target, 0) * matmul((c, entering.T))
            stream.release(head, refill=fetches)
            tiles.send(y, outgoing.at[target], y_ref.at[row, span(2 * chunk + target), span(group * heads + head)])

        plgpu.wait_smem_to_gmem(0)
