"""The chunked scan in plain XLA: matmuls within a chunk, the recurrence between chunks.

A loop walks blocks of chunks and recomputes each in the backward pass, so only a state a block is kept.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Float

from omni_jax.ops.ssd.chunks import Decays, chunk_decays, visible
from omni_jax.ops.ssd.steps import Outputs, State, Steps
from omni_jax.sharding import on_cpu

# A CPU wants a block that stays in its cache, an accelerator one that is worth a launch.
CPU_CHUNK_SIZE, CPU_CHUNKS_PER_BLOCK = 64, 2
ACCELERATOR_CHUNKS_PER_BLOCK = 16

type Tokens = Float[Array, "rows chunks size groups heads head_size"]
type Projections = Float[Array, "rows chunks size groups state"]
type Carry = Float[Array, "rows groups state heads head_size"]  # a group's heads then share one matmul

_einsum = partial(jnp.einsum, preferred_element_type=jnp.float32)


def scan(steps: Steps, state: State, chunk_size: int) -> tuple[Outputs, State]:
    rows, time = steps.x.shape[:2]
    size = min(chunk_size, time, CPU_CHUNK_SIZE if on_cpu() else time)
    per_block = min(CPU_CHUNKS_PER_BLOCK if on_cpu() else ACCELERATOR_CHUNKS_PER_BLOCK, math.ceil(time / size))
    steps = steps.padded_to(size * per_block)
    tokens, decays = (steps.x, steps.b, steps.c), chunk_decays(steps, size)
    blocks = decays.total.shape[1] // per_block

    def by_block(array: Array) -> Float[Array, "blocks rows values"]:
        """Flat, or XLA would copy each whole array into the layout that the loop's matmuls like."""
        return array.reshape(rows, blocks, -1).swapaxes(0, 1)

    @partial(jax.checkpoint, prevent_cse=False)
    def advance(state: Carry, flat: tuple[Array, Array, Array, Decays]) -> tuple[Carry, Array]:
        x, b, c = (v.reshape(rows, per_block, size, *like.shape[2:]) for v, like in zip(flat[:3], tokens, strict=True))
        state, y = _block(state, x, b, c, flat[3])
        return state, y.reshape(rows, -1)

    decays = jax.tree.map(lambda v: rearrange(v, "r (j k) ... -> j r k ...", j=blocks), decays)
    carry, y = jax.lax.scan(advance, jnp.moveaxis(state, -1, 2), (*map(by_block, tokens), decays))
    return y.swapaxes(0, 1).reshape(steps.x.shape)[:, :time], jnp.moveaxis(carry, 2, -1)


def _block(state: Carry, x: Tokens, b: Projections, c: Projections, decays: Decays) -> tuple[Carry, Tokens]:
    dt, elapsed, from_start, to_end, total, document = decays
    dtype = x.dtype
    # Every rounding on the way into or out of the state counts in full for a head that forgets little.
    x, b, c = (v.astype(jnp.float32) for v in (x, b, c))

    weighted = x.swapaxes(2, 3) * rearrange(to_end, "r k g h s -> r k g s h 1")
    added = _einsum("rksgn,rkgshp->rkgnhp", b, weighted)
    entering = []
    for k in range(x.shape[1]):
        entering.append(state)
        state = total[:, k, :, None, :, None] * state + added[:, k]
    carried = _einsum("rktgn,rkgnhp->rkgthp", c, jnp.stack(entering, axis=1))
    carried *= rearrange(from_start, "r k g h t -> r k g t h 1")

    seen = visible(document)[:, :, None, None]
    decay = jnp.exp(jnp.where(seen, elapsed[..., :, None] - elapsed[..., None, :], -jnp.inf))
    mixing = _einsum("rktgn,rksgn->rkgts", c, b)[:, :, :, None] * decay
    inputs = jnp.moveaxis(x, 2, 4) * dt[..., None]
    within = _einsum("rkghts,rkghsp->rkghtp", mixing.astype(dtype), inputs.astype(dtype))
    return state, (jnp.moveaxis(within, 4, 2) + carried.swapaxes(2, 3)).astype(dtype)
