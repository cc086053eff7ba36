"""Every gradient but the state's. A program takes one chunk of one group, and sums db and dc over its heads on chip.

Each of two warpgroups owns half of the chunk's tokens. Tiles are indexed [s, t]: source, then target, and a warpgroup
has those of its sources. Of a square's four tiles three are causal; they are kept at source + target.

db and dc fill half of the registers and the inputs most of shared memory. That is why the scores and their gradient are
held in the inputs' dtype, and why the states have one buffer, refilled while the next head's tiles are made.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from omni_jax.ops.ssd.chunks import Decays
from omni_jax.ops.ssd.hopper import tiles
from omni_jax.ops.ssd.hopper.tiles import (
    CHUNK,
    HALVES,
    STATE,
    TILE,
    Index,
    Ref,
    Stream,
    Sum,
    Tile,
    matmul,
    span,
    spread,
)

DEPTH = 2


class _Results(NamedTuple):
    dx: Ref
    db: Ref
    dc: Ref
    # Sums of mixing[s, t] (x_s . dy_t): over a source's targets, and over a target's sources in each tile.
    as_source: Ref
    as_target: Ref
    d_from_start: Ref
    d_to_end: Ref
    d_total: Ref  # still to be summed over the head


class _Scratch(NamedTuple):
    group_ring: Ref
    token_ring: Ref
    state_ring: Ref
    mixing: Ref  # a warpgroup's diagonal tile also carries its results out
    d_scores: Ref
    summed: Ref


def chunk_gradients(
    inputs: tiles.Inputs, entering: tiles.ChunkStates, dy: tiles.Tokens, d_leaving: tiles.ChunkStates, interpret: bool
) -> tiles.Inputs:
    x, b, c, decays = inputs
    rows, chunks, groups, _ = per_head = decays.total.shape
    matrices = partial(tiles.matrices, dtype=x.dtype)
    scratch = _Scratch(
        group_ring=tiles.group_ring(x.dtype),
        token_ring=Stream.scratch(*[matrices(DEPTH, CHUNK, TILE)] * 2, *[tiles.vectors(DEPTH, CHUNK)] * 4, shared=True),
        state_ring=Stream.scratch(*[matrices(1, TILE, STATE)] * 2, shared=True),
        mixing=matrices(3, TILE, TILE),
        d_scores=matrices(3, TILE, TILE),
        summed=plgpu.Barrier(num_arrivals=2),
    )
    kernel = tiles.launch(
        scan_gradients,
        {"row": rows, "chunk": chunks, "group": groups},
        warpgroups=2,
        interpret=interpret,
        out_type=[jax.ShapeDtypeStruct(v.shape, v.dtype) for v in (x, b, c)]
        + [jax.ShapeDtypeStruct((*per_head, size), jnp.float32) for size in (CHUNK, 3 * TILE, CHUNK, CHUNK, TILE)],
        scratch_types=[scratch],
    )
    per_token = decays.dt, decays.elapsed, decays.from_start, decays.to_end
    out = _Results(*kernel(x, dy, b, c, entering, d_leaving, tiles.ranks(decays.document), *per_token))
    first, second, third = jnp.split(out.as_target, 3, axis=-1)
    d_elapsed = jnp.concatenate([first, second + third], axis=-1) - out.as_source
    d_dt = out.as_source / jnp.where(decays.dt > 0, decays.dt, 1)  # where a softplus is 0, so is its slope
    d_decays = Decays._make([d_dt, d_elapsed, out.d_from_start, out.d_to_end, out.d_total.sum(-1), None])
    return out.dx, out.db, out.dc, d_decays


def scan_gradients(*refs: Ref) -> None:
    x_ref, dy_ref, b_ref, c_ref, entering_ref, d_leaving_ref, rank_ref, *per_token_refs = refs[:11]
    out, scratch = _Results(*refs[11:-1]), refs[-1]
    row, chunk, group = map(jax.lax.axis_index, ("row", "chunk", "group"))
    heads, dtype = entering_ref.shape[3], x_ref.dtype

    def of_head(head: Index, *refs: Ref) -> list[Ref]:
        return [ref.at[row, chunk, group, head] for ref in refs]

    def token_sources(head: Index) -> list[Ref]:
        tokens = [ref.at[row, span(chunk, CHUNK), span(group * heads + head)] for ref in (x_ref, dy_ref)]
        return tokens + of_head(head, *per_token_refs)

    projections = tiles.group_stream(b_ref, c_ref, rank_ref, scratch.group_ring)
    tokens = Stream(token_sources, heads, *scratch.token_ring)
    states = Stream(lambda head: of_head(head, entering_ref, d_leaving_ref), heads, *scratch.state_ring)

    def run(half: int, db: Sum, dc: Sum) -> None:
        targets, own, own_time = HALVES[half:], span(half), span(2 * chunk + half)
        fetches = half == 1  # it has one tile to the other's two
        if fetches:
            for stream in (projections, tokens, states):
                stream.start()
        b, c, rank = projections.wait(0)
        for t in targets:
            scratch.mixing[half + t] = _masked(matmul((b.at[own], c.at[span(t)].T)), rank, half, t).astype(dtype)
            scratch.d_scores[half + t] = tiles.zeros(dtype)
        # Read back, they come two to a register. ptxas would give each converted value its own.
        scores = {t: scratch.mixing[half + t] for t in targets}

        def add_head(head: Index, db: Sum, dc: Sum) -> tuple[Sum, Sum]:
            x, dy, dt, elapsed, from_start, to_end = tokens.wait(head)
            b, c, _ = projections.blocks(0)
            d_scores, mixing = (
                {t: v.at[tiles.here(half + t)] for t in targets} for v in (scratch.d_scores, scratch.mixing)
            )
            at = row, chunk, group, head

            # Within the chunk.
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            for t in targets:
                d_mixing = matmul((x.at[own], dy.at[span(t)].T))
                weight = tiles.decay(elapsed, half, t, 0) * spread(dt, half, 0)
                d_scores[t][...] = (d_scores[t][...].astype(jnp.float32) + d_mixing * weight).astype(dtype)
                mixing[t][...] = (tiles.here(scores[t]).astype(jnp.float32) * weight).astype(dtype)
            plgpu.commit_smem()
            # d_elapsed is as_target less as_source. They cancel because both take the same rounded tiles and stay in
            # float32. Matmuls also spare us sums down a column, for which Pallas gives all warpgroups one scratch area.
            for t in targets:
                out.as_target[*at, span(half + t)] = _row_dots(matmul((mixing[t].T, x.at[own])), dy[span(t)])
            dx = matmul(*[(mixing[t], dy.at[span(t)]) for t in targets])
            out.as_source[*at, own] = _row_dots(dx, x[own])

            # Into the leaving state.
            entering, d_leaving = states.wait(head)
            d_weighted = matmul((b.at[own], d_leaving.T))
            dx += spread(to_end, half, 0) * d_weighted
            tiles.send(dx, mixing[half], out.dx.at[row, own_time, span(group * heads + head)])
            out.d_to_end[*at, own] = _row_dots(d_weighted, x[own])
            for part in tiles.scaled(x, to_end, half):
                db = tiles.add_product(db, part, d_leaving)

            # Out of the entering state.
            out.d_from_start[*at, own] = _row_dots(matmul((c.at[own], entering.T)), dy[own])
            for part in tiles.scaled(dy, from_start, half):
                dc = tiles.add_product(dc, part, entering)
            if fetches:
                first, second = (tiles.here(_row_dots(entering[:, span(n)], d_leaving[:, span(n)])) for n in HALVES)
                out.d_total[at] = first + second
            tiles.await_products()
            states.release(head, refill=fetches)
            tokens.release(head, refill=fetches)
            return db, dc

        db, dc = tiles.fold_sums(add_head, heads, (db, dc))
        db, dc = _add_through_scores(db, dc, projections, scratch, half)
        for total, ref in ((db[...], out.db), (dc[...], out.dc)):
            for n in HALVES:
                tile = total[:, n * TILE : (n + 1) * TILE]
                tiles.send(tile, scratch.mixing.at[2 * half], ref.at[row, own_time, span(2 * group + n)])
        plgpu.wait_smem_to_gmem(0)

    tiles.on_own_half(lambda half: tiles.with_sums(partial(run, half), (TILE, STATE), (TILE, STATE)))


def _add_through_scores(db: Sum, dc: Sum, projections: Stream, scratch: _Scratch, half: int) -> tuple[Sum, Sum]:
    """Once all heads are in d_scores. The second half's dc needs a tile of the first's, so they meet here."""
    (b, c, rank), d_scores = projections.blocks(0), scratch.d_scores
    for t in HALVES[half:]:
        d_scores[half + t] = _masked(d_scores[half + t], rank, half, t).astype(d_scores.dtype)
    plgpu.commit_smem()
    plgpu.barrier_arrive(scratch.summed)
    plgpu.barrier_wait(scratch.summed)
    for t in HALVES[half:]:
        db = tiles.add_product(db, d_scores.at[half + t], c.at[span(t)])
    for s in HALVES[: half + 1]:
        dc = tiles.add_product(dc, d_scores.at[s + half].T, b.at[span(s)])
    return db, dc


def _masked(tile: Tile, rank: Ref, source: int, target: int) -> Tile:
    return jnp.where(tiles.visible(rank, source, target, 0), tile.astype(jnp.float32), 0.0)


def _row_dots(left: Tile, right: Tile) -> Float[Array, " tile"]:
    return (left.astype(jnp.float32) * right.astype(jnp.float32)).sum(1)
