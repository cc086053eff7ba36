"""The chunked scan as Mosaic GPU kernels for Hopper. Blackwell runs them too, with `mma` for `wgmma`.

Only the state is sequential, and it is cheap, so each pass is two kernels. `states` walks the chunks and leaves the
state that enters each; then `outputs` takes all chunks at once. Backwards, `states` walks the other way with the
state's gradient, and `gradients` takes all chunks at once. No square of tokens x tokens reaches HBM.
"""

from functools import partial
from typing import NamedTuple

import jax
from einops import rearrange

from omni_jax.ops.ssd.chunks import chunk_decays
from omni_jax.ops.ssd.hopper.gradients import chunk_gradients
from omni_jax.ops.ssd.hopper.outputs import chunk_outputs
from omni_jax.ops.ssd.hopper.states import walk_states
from omni_jax.ops.ssd.hopper.tiles import CHUNK, ChunkStates, Inputs, Tokens
from omni_jax.ops.ssd.steps import Outputs, State, Steps


class Blocks(NamedTuple):
    """How many steps ahead each kernel loads. Shared memory holds no more for `outputs`."""

    states: int
    outputs: int


BLOCKS = {"default": Blocks(4, 3), "deep": Blocks(6, 3), "shallow": Blocks(2, 2)}


def scan(steps: Steps, state: State, blocks: Blocks, interpret: bool) -> tuple[Outputs, State]:
    time = steps.x.shape[1]
    steps = steps.padded_to(CHUNK)
    x, b, c = (rearrange(v, "r t ... -> r t (...)") for v in (steps.x, steps.b, steps.c))
    y, final = _scan((x, b, c, chunk_decays(steps, CHUNK)), state, blocks, interpret)
    return y.reshape(steps.x.shape)[:, :time], final


def _forward(
    inputs: Inputs, state: State, blocks: Blocks, interpret: bool
) -> tuple[tuple[Tokens, State], tuple[Inputs, ChunkStates]]:
    x, b, _, decays = inputs
    entering, final = walk_states(
        x, decays.to_end, b, decays.total, state, reverse=False, depth=blocks.states, interpret=interpret
    )
    return (chunk_outputs(inputs, entering, blocks.outputs, interpret), final), (inputs, entering)


def _backward(
    blocks: Blocks, interpret: bool, saved: tuple[Inputs, ChunkStates], cotangents: tuple[Tokens, State]
) -> tuple[Inputs, State]:
    (inputs, entering), (dy, d_final) = saved, cotangents
    _, _, c, decays = inputs
    d_leaving, d_initial = walk_states(
        dy, decays.from_start, c, decays.total, d_final, reverse=True, depth=blocks.states, interpret=interpret
    )
    return chunk_gradients(inputs, entering, dy, d_leaving, interpret), d_initial


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _scan(inputs: Inputs, state: State, blocks: Blocks, interpret: bool) -> tuple[Tokens, State]:
    return _forward(inputs, state, blocks, interpret)[0]


_scan.defvjp(_forward, _backward)
