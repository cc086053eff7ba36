"""The chunked scan as Pallas TPU kernels.

A program takes one group of one row and walks its chunks with the float32 state in VMEM: forwards for y, then backwards
with the state's gradient. Inside, time lies along the lanes. A head is then a run of sublanes, whatever its size, and
every per-token factor is a row that broadcasts for free. Squares are indexed [s, t]: source, then target.

A group that is too wide for the chip's VMEM is split into several, each with a copy of its b and c.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from einops import rearrange
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Bool, Float

from omni_jax.ops.ssd.chunks import Decays, chunk_decays, in_parts
from omni_jax.ops.ssd.steps import Outputs, State, Steps

LANES, SUBLANES = 128, 16
_MAX_HEAD, _MAX_STATE = 128, 256  # one such head fits every chip
_VMEM_SHARE = 0.9  # the compiler keeps the rest


class Blocks(NamedTuple):
    chunk: int  # tokens
    parts: int  # the fewest programs that share a group's heads


BLOCKS = {"default": Blocks(128, 1), "long": Blocks(256, 1), "halves": Blocks(128, 2)}

type Ref = Any
type Tokens = Float[Array, "rows time groups*width"]  # a group's width is heads * head_size
type Projections = Float[Array, "rows time groups*state"]
type FlatState = Float[Array, "rows groups width state"]
type Inputs = tuple[Tokens, Projections, Projections, Decays]
type ChunkStates = Float[Array, "rows chunks groups width state"]


def supports(head_size: int, state: int) -> bool:
    aligned = head_size % SUBLANES == 0 and state % LANES == 0
    return aligned and head_size <= _MAX_HEAD and state <= _MAX_STATE


def vmem_bytes(heads: int, head_size: int, state: int, chunk: int, itemsize: int) -> int:
    """Of one program of the backward kernel, which is the larger, as if no temporary were reused."""
    width = heads * head_size
    tokens, projections, states = chunk * width, chunk * state, width * state
    blocks = (3 * tokens + 4 * projections + states) * itemsize + 4 * (2 * states + 2 * heads * (4 * chunk + state))
    temporaries = 4 * (13 * tokens + 2 * states + 5 * heads * chunk * chunk)
    return 2 * blocks + temporaries  # blocks are double-buffered


def program_shape(
    heads: int, head_size: int, state: int, itemsize: int, blocks: Blocks, limit: int | None
) -> tuple[int, int]:
    """How many of a group's heads a program takes, and the size that pads them to whole lanes together."""

    def padded(count: int) -> int:
        return head_size + -head_size % max(SUBLANES, LANES // math.gcd(count, LANES))

    def fits(count: int) -> bool:
        return limit is None or vmem_bytes(count, padded(count), state, blocks.chunk, itemsize) <= limit

    counts = [count for count in range(heads // blocks.parts, 0, -1) if heads % count == 0 and fits(count)] or [1]
    count = min(counts, key=padded)  # of those with the least padding, the first
    return count, padded(count)


def _vmem_limit(interpret: bool) -> int | None:
    return None if interpret else int(_VMEM_SHARE * pltpu.get_tpu_info().vmem_capacity_bytes)


def scan(steps: Steps, state: State, chunk_size: int, blocks: Blocks, interpret: bool) -> tuple[Outputs, State]:
    """The interpreter also takes sizes that a TPU does not. It runs those as they are, in chunks of `chunk_size`."""
    heads, head_size, state_size = state.shape[2:]
    if not supports(head_size, state_size):
        return _scan_groups(steps, state, chunk_size, interpret)
    count, padded = program_shape(heads, head_size, state_size, steps.x.dtype.itemsize, blocks, _vmem_limit(interpret))
    parts, unchanged, zeros = heads // count, (0, 0), (0, padded - head_size)

    def split(array: Array) -> Array:
        return rearrange(array, "r t g (p h) ... -> r t (g p) h ...", p=parts)

    steps = steps._replace(
        x=jnp.pad(split(steps.x), (*[unchanged] * 4, zeros)),
        dt=split(steps.dt),
        log_decay=split(steps.log_decay),
        b=jnp.repeat(steps.b, parts, axis=2),
        c=jnp.repeat(steps.c, parts, axis=2),
    )
    initial = jnp.pad(rearrange(state, "r g (p h) d n -> r (g p) h d n", p=parts), (*[unchanged] * 3, zeros, unchanged))
    y, final = _scan_groups(steps, initial, blocks.chunk, interpret)
    y = rearrange(y[..., :head_size], "r t (g p) h d -> r t g (p h) d", p=parts)
    return y, final[..., :head_size, :].reshape(state.shape)


def _scan_groups(steps: Steps, state: State, size: int, interpret: bool) -> tuple[Outputs, State]:
    rows, time, groups, heads, head_size = steps.x.shape
    steps = steps.padded_to(size)
    decays = chunk_decays(steps, size)
    # Mosaic broadcasts along one axis at a time, so these two arrive as rows.
    total = jnp.broadcast_to(decays.total[..., None], (*decays.total.shape, state.shape[-1]))
    decays = decays._replace(total=total, document=decays.document[:, :, None].astype(jnp.int32))
    x, b, c = (v.reshape(*v.shape[:2], -1) for v in (steps.x, steps.b, steps.c))
    y, final = _scan((x, b, c, decays), state.reshape(rows, groups, heads * head_size, -1), interpret)
    return y.reshape(steps.x.shape)[:, :time], final.reshape(state.shape)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _scan(inputs: Inputs, state: FlatState, interpret: bool) -> tuple[Tokens, FlatState]:
    walk = _Walk(inputs, state, interpret, reverse=False)
    return walk(_forward_kernel, (inputs, state), (walk.inputs, walk.state), (inputs[0], state), (walk.x, walk.state))


def _scan_saving_states(
    inputs: Inputs, state: FlatState, interpret: bool
) -> tuple[tuple[Tokens, FlatState], tuple[Inputs, ChunkStates]]:
    x, _, _, decays = inputs
    walk = _Walk(inputs, state, interpret, reverse=False)
    saved = jax.ShapeDtypeStruct((*decays.dt.shape[:3], *state.shape[2:]), x.dtype)
    y, final, entering = walk(
        _forward_kernel, (inputs, state), (walk.inputs, walk.state), (x, state, saved), (walk.x, walk.state, walk.saved)
    )
    return (y, final), (inputs, entering)


def _scan_backward(
    interpret: bool, saved: tuple[Inputs, ChunkStates], cotangents: tuple[Tokens, FlatState]
) -> tuple[Inputs, FlatState]:
    (inputs, entering), (dy, d_final) = saved, cotangents
    walk = _Walk(inputs, d_final, interpret, reverse=True)

    def differentiable(tree: Any) -> Any:
        return (*tree[:3], tree[3]._replace(document=None))

    return walk(
        _backward_kernel,
        (inputs, entering, dy, d_final),
        (walk.inputs, walk.saved, walk.x, walk.state),
        (differentiable(inputs), d_final),
        (differentiable(walk.inputs), walk.state),
    )


_scan.defvjp(_scan_saving_states, _scan_backward)


class _Walk:
    """The (rows, groups, chunks) grid in one direction, and the block that a step takes of each kind of array."""

    def __init__(self, inputs: Inputs, state: FlatState, interpret: bool, *, reverse: bool) -> None:
        rows, chunks, groups, heads, size = inputs[3].dt.shape
        width, state_size = state.shape[2:]

        def chunk(step: Any) -> Any:
            return chunks - 1 - step if reverse else step

        def along_time(columns: int) -> pl.BlockSpec:
            return pl.BlockSpec((None, size, columns), lambda row, group, step: (row, chunk(step), group))

        def per_chunk(*shape: int) -> pl.BlockSpec:
            return pl.BlockSpec((None, None, None, *shape), lambda row, group, step: (row, chunk(step), group, 0, 0))

        document = pl.BlockSpec((None, None, 1, size), lambda row, group, step: (row, chunk(step), 0, 0))
        per_token: Any = per_chunk(heads, size)
        decays = Decays._make([per_token] * 4 + [per_chunk(heads, state_size), document])
        self.x = along_time(width)
        self.inputs = self.x, along_time(state_size), along_time(state_size), decays
        self.saved = per_chunk(width, state_size)
        self.state = pl.BlockSpec((None, None, width, state_size), lambda row, group, step: (row, group, 0, 0))
        self.grid, self.interpret = (rows, groups, chunks), interpret

    def __call__(self, kernel: Callable[..., None], arguments: Any, in_specs: Any, results: Any, out_specs: Any) -> Any:
        return pl.pallas_call(
            kernel,
            grid=self.grid,
            in_specs=in_specs,
            out_specs=out_specs,
            out_shape=jax.tree.map(lambda v: jax.ShapeDtypeStruct(v.shape, v.dtype), results),
            compiler_params=pltpu.CompilerParams(
                dimension_semantics=("parallel", "parallel", "arbitrary"), vmem_limit_bytes=_vmem_limit(self.interpret)
            ),
            interpret=self.interpret,  # the plain interpreter: the one that models a TPU cannot be rematerialised
            name=f"scan{kernel.__name__.removesuffix('_kernel')}",
        )(*arguments)


def _forward_kernel(inputs: Ref, initial_ref: Ref, y_ref: Ref, state_ref: Ref, entering_ref: Ref | None = None) -> None:
    """The final state's block stays in VMEM for the whole walk, so it is the carry."""
    x_ref, b_ref, c_ref, decays = inputs
    dtype = x_ref.dtype

    @pl.when(pl.program_id(2) == 0)
    def _() -> None:
        state_ref[...] = initial_ref[...]

    x, b, c = _transposed(x_ref), b_ref[...], c_ref[...]
    entering = state_ref[...].astype(dtype)
    if entering_ref is not None:
        entering_ref[...] = entering
    visible = _visible(decays.document[...])
    scores, carried = _dot_t(b, c), _dot_t(entering, c)

    y, weighted = [], []
    heads = _heads(decays, x)
    for head, (dt, elapsed, from_start, to_end, _total) in heads:
        mixing = scores * _decay(elapsed, visible)
        y.append(_dot((x[head] * dt).astype(dtype), mixing.astype(dtype)) + from_start * carried[head])
        weighted.append(x[head] * to_end)
    y_ref[...] = jnp.concatenate(y).T.astype(dtype)
    added = _unrounded_dot(jnp.concatenate(weighted), b)
    for head, (*_rows, total) in heads:
        state_ref[head] = total * state_ref[head] + added[head]


def _backward_kernel(
    inputs: Ref, entering_ref: Ref, dy_ref: Ref, d_final_ref: Ref, gradients: Ref, d_state_ref: Ref
) -> None:
    x_ref, b_ref, c_ref, decays = inputs
    dx_ref, db_ref, dc_ref, d_decays = gradients
    dtype = x_ref.dtype

    @pl.when(pl.program_id(2) == 0)
    def _() -> None:
        d_state_ref[...] = d_final_ref[...]

    x, dy, b, c = _transposed(x_ref), _transposed(dy_ref), b_ref[...], c_ref[...]
    entering, d_leaving = entering_ref[...], d_state_ref[...].astype(dtype)
    visible = _visible(decays.document[...])
    scores, carried, d_weighted = _dot_t(b, c), _dot_t(entering, c), _dot_t(d_leaving, b)

    d_scores = jnp.zeros_like(scores)
    dx, weighted, d_carried = [], [], []
    heads = _heads(decays, x)
    for index, (head, (dt, elapsed, from_start, to_end, _total)) in enumerate(heads):
        decay = _decay(elapsed, visible)
        d_mixing = _dot((x[head] * dt).T.astype(dtype), dy[head].astype(dtype))
        d_inputs = _dot_t(dy[head].astype(dtype), (scores * decay).astype(dtype))
        d_scores += d_mixing * decay
        # Both sums of d_elapsed come from this one float32 square: their difference must cancel.
        d_exponent = d_mixing * decay * scores
        d_total = d_state_ref[head] * entering[head].astype(jnp.float32)
        terms = x[head] * d_inputs, d_exponent - d_exponent.T, dy[head] * carried[head], x[head] * d_weighted[head]
        for ref, term in zip(d_decays[:5], (*terms, d_total), strict=True):
            ref[index : index + 1] = term.sum(axis=0, keepdims=True)
        dx.append(dt * d_inputs + to_end * d_weighted[head])
        weighted.append(to_end * x[head])
        d_carried.append(from_start * dy[head])

    all_weighted, all_d_carried = jnp.concatenate(weighted), jnp.concatenate(d_carried)
    dx_ref[...] = jnp.concatenate(dx).T.astype(dtype)
    db_ref[...] = (_dot(d_scores.astype(dtype), c) + _unrounded_dot(all_weighted.T, d_leaving)).astype(dtype)
    dc_ref[...] = (_dot(d_scores.T.astype(dtype), b) + _unrounded_dot(all_d_carried.T, entering)).astype(dtype)
    d_entering = _unrounded_dot(all_d_carried, c)
    for head, (*_rows, total) in heads:
        d_state_ref[head] = total * d_state_ref[head] + d_entering[head]


def _heads(decays: Ref, x: Float[Array, "width size"]) -> list[tuple[slice, list[Float[Array, "1 columns"]]]]:
    """Each head's sublanes, and its row of every float array of the decays."""
    heads = decays.dt.shape[0]
    head_size = x.shape[0] // heads
    return [(slice(h * head_size, (h + 1) * head_size), [ref[h : h + 1] for ref in decays[:5]]) for h in range(heads)]


def _transposed(ref: Ref) -> Float[Array, "width size"]:
    return ref[...].astype(jnp.float32).T


def _target_less_source(row: Float[Array, "1 size"]) -> Float[Array, "size size"]:
    square = jnp.broadcast_to(row, (row.shape[1], row.shape[1]))
    return square - square.T


def _visible(document: Array) -> Bool[Array, "size size"]:
    crossed = _target_less_source(document.astype(jnp.float32))
    source, target = (jax.lax.broadcasted_iota(jnp.int32, crossed.shape, axis) for axis in (0, 1))
    return (source <= target) & (crossed == 0)


def _decay(elapsed: Float[Array, "1 size"], visible: Bool[Array, "size size"]) -> Float[Array, "size size"]:
    return jnp.exp(jnp.where(visible, _target_less_source(elapsed), -jnp.inf))


def _dot(left: Float[Array, "m k"], right: Float[Array, "k n"]) -> Float[Array, "m n"]:
    return jnp.dot(left, right, preferred_element_type=jnp.float32)


def _unrounded_dot(left: Float[Array, "m k"], right: Float[Array, "k n"]) -> Float[Array, "m n"]:
    """`left` is in float32."""
    return sum((_dot(part, right) for part in in_parts(left, right.dtype)), jnp.float32(0))


def _dot_t(left: Float[Array, "m k"], right: Float[Array, "n k"]) -> Float[Array, "m n"]:
    return jax.lax.dot_general(left, right, (((1,), (1,)), ((), ())), preferred_element_type=jnp.float32)
